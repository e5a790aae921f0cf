"""Orbax checkpoints: written and read back in the background, and checked whenever they are read."""

import contextlib
import hashlib
import itertools
import json
import logging
import math
from collections.abc import Container, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import Array, PyTree

from jaxattn.checkpoints.orbax_paths import plainly_named, with_index
from jaxattn.errors import RunError
from jaxattn.runtime import hosts
from jaxattn.runtime.files import AnyPath, read_json

# One number for each array, by the name of its tree.
Checksums = dict[str, list[int]]

_LONGEST_CAUSE = 300  # characters
_BYTES_READ_AT_ONCE = 1 << 27  # by a check, unless one array is larger
_TRIAL = ".trial-checkpoint"

log = logging.getLogger(__name__)


def _is_not_orbax_traceback(record: logging.LogRecord) -> bool:
    return not (record.exc_info and "orbax" in record.pathname)


# Each of orbax's threads logs a failed save's traceback. The failure itself is raised, and told in one line.
logging.getLogger("absl").addFilter(_is_not_orbax_traceback)


class Damaged(RunError):
    """A checkpoint can't be read, or its arrays are not those that were saved."""


class SaveFailed(RunError):
    """A checkpoint can't be written, or can't be read back."""

    def __init__(self, folder: epath.Path, cause: str) -> None:
        super().__init__(f"saving a checkpoint in {folder} failed; earlier ones are whole ({cause})")
        self.cause = cause


class Checkpoints:
    """Reads a folder that has a checkpoint for each saved step. A checkpoint holds named trees of arrays.

    Attributes:
        damaged: The steps that `restore_latest` could not read.
    """

    def __init__(self, folder: AnyPath) -> None:
        self._in_bucket = not isinstance(folder, Path)
        self.folder = epath.Path(folder.resolve())
        self.damaged: list[int] = []

    def steps(self) -> list[int]:
        """Returns the steps whose checkpoints have been written to the end, in order."""
        if not self.folder.exists():
            return []
        paths = [path for path in self.folder.iterdir() if path.name.isdigit()]
        # On a disk a checkpoint gets its name last. In a bucket it has it from the start.
        if self._in_bucket:
            paths = [path for path in paths if ocp.path.step.is_path_finalized(path)]
        return sorted(int(path.name) for path in paths)

    def restore_latest(self, **shapes: PyTree) -> tuple[int, dict[str, Any]] | None:
        """Returns the step and the trees of the newest sound checkpoint, or None if there has never been one."""
        problems: dict[int, str] = {}
        while True:
            # The steps are listed anew each time, since a trainer may have replaced the one that failed.
            steps = hosts.run_on_process_zero(self.steps)
            if not steps:
                return None
            untried = [step for step in steps if step not in problems]
            if not untried:
                self.damaged = steps
                raise Damaged(f"no checkpoint in {self.folder} can be read: {problems[steps[-1]]}")

            step = max(untried)
            try:
                trees = self.restore(step, **shapes)
            except Damaged as error:
                problems[step] = str(error)
                continue
            self.damaged = [failed for failed in problems if failed in steps]
            for failed in self.damaged:
                log.warning("%s; using step %d", problems[failed], step)
            return step, trees

    def restore(self, step: int, **shapes: PyTree) -> dict[str, Any]:
        """Returns the named trees of one step, with the shapes and shardings that are given for them."""
        path = self.folder / str(step)
        trees = {}
        cause = None
        try:
            stored = _read_checksums(path)
            for name, tree in shapes.items():
                with with_index(path / name) as readable:
                    trees[name] = ocp.StandardCheckpointHandler().restore(readable, args=ocp.args.StandardRestore(tree))
        except Exception as error:  # orbax passes on whatever its storage raises
            cause = _one_line(error)
        # If any host finds them damaged, every host raises.
        if hosts.all_reduce_max(cause is not None):
            cause = cause or "another host can't read it"
            raise Damaged(f"{path} is damaged ({cause})")

        differ = any(sums != stored.get(name, []) for name, sums in checksums(trees).items())
        if hosts.all_reduce_max(differ):
            raise Damaged(f"{path} is damaged (its checksums differ)")
        return trees

    def problem(self, step: int, *names: str) -> str | None:
        """Returns what is wrong with the named trees of a checkpoint, or with any if none is named, or else None.

        It needs no model, no device and little memory. One host may call it without the others.
        """
        path = self.folder / str(step)
        try:
            stored = _read_checksums(path)
            for name in names or stored:
                with with_index(path / name) as readable:
                    sums = _checksums_of_saved(readable)
                # Read without its classes, a tree has its leaves in another order.
                if sorted(sums) != sorted(stored.get(name, [])):
                    return f"{path} is damaged (its checksums differ)"
        except Exception as error:  # orbax passes on whatever its storage raises
            return f"{path} is damaged ({_one_line(error)})"
        return None

    def weights_digest(self, step: int) -> str:
        """Returns a digest of the checksums that were stored for a step's weights.

        It reads no array, and is the same however many devices saved them. One host may call it without the others.

        Raises:
            Damaged: The checksums can't be read.
        """
        path = self.folder / str(step)
        try:
            stored = _read_checksums(path)
        except Exception as error:  # a bucket's client passes on whatever its transport raises
            raise Damaged(f"{path} is damaged ({_one_line(error)})") from error
        if not isinstance(stored, dict) or not stored.get("weights"):
            raise Damaged(f"{path} is damaged (it has no checksums for its weights)")
        return hashlib.sha256(json.dumps(stored["weights"]).encode()).hexdigest()


class CheckpointWriter(Checkpoints):
    """Saves checkpoints, for the one trainer that holds the run folder. A save counts once it has been read back.

    Args:
        keep: How many of the newest checkpoints are kept.
        always_kept: Steps that are kept however old they are.
    """

    def __init__(self, folder: AnyPath, keep: int, always_kept: Container[int] = ()) -> None:
        super().__init__(folder)
        self._keep = keep
        self._always_kept = always_kept
        self._exit_stack = contextlib.ExitStack()
        self._folder_for_orbax = self._exit_stack.enter_context(plainly_named(self.folder))
        # Were the folders made in the background too, a failure there would leave the writers waiting for them.
        options = ocp.AsyncOptions(create_directories_asynchronously=False)
        self._saver = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), async_options=options)
        self._reader = self._exit_stack.enter_context(ThreadPoolExecutor(max_workers=1))
        self._last_save: Future[str | None] | None = None

    def tidy(self) -> None:
        """Removes what interrupted saves left, and frees the names of damaged checkpoints, which are kept."""

        def tidy_folder() -> None:
            self.folder.mkdir(parents=True, exist_ok=True)
            for path in list(self.folder.iterdir()):
                if ".orbax-checkpoint-tmp" in path.name:
                    path.rmtree()
            for step in self.damaged:
                log.warning("Kept it as %s", self._set_aside(step))

        hosts.run_on_process_zero(tidy_folder)
        self.damaged = []

    def _set_aside(self, step: int) -> epath.Path:
        candidates = (self.folder / f"{step}.damaged-{number}" for number in itertools.count(1))
        unused = next(path for path in candidates if not path.exists())
        return (self.folder / str(step)).rename(unused)

    def save(self, step: int, **trees: PyTree) -> None:
        """Starts to save the trees and their checksums, and returns before they are written."""
        # Old ones go only now, when the last is known to be whole and to have given a finite loss.
        self.prune()
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        arguments = ocp.args.Composite(checksums=ocp.args.JsonSave(checksums(trees)), **items)
        try:
            self._saver.save(self._folder_for_orbax / str(step), args=arguments, force=True)
        except Exception as error:
            raise SaveFailed(self.folder, _one_line(error)) from error
        self._last_save = self._reader.submit(self._read_back, step)

    def _read_back(self, step: int) -> str | None:
        """Waits until the step is written, and returns what is wrong with it, if it can't be read as it was saved."""
        try:
            self._saver.wait_until_finished()
        except Exception as error:
            raise SaveFailed(self.folder, _one_line(error)) from error
        problem = self.problem(step) if hosts.is_first() else None
        if problem and step in self.steps():
            self._set_aside(step)
        return problem

    def wait(self) -> None:
        """Waits until the last save has been read back. If it failed, `prune` or `close` says so."""
        if self._last_save:
            self._last_save.exception()

    def _wait_for_last_save(self) -> str | None:
        last_save = self._last_save
        self._last_save = None
        return last_save.result() if last_save else None

    def prune(self) -> None:
        """Waits until the last save has been read back, and then removes the checkpoints that are not to be kept."""
        problem = self._wait_for_last_save()

        def remove_old() -> None:
            if problem:
                raise SaveFailed(self.folder, problem)
            for step in self.steps()[: -self._keep]:
                if step not in self._always_kept:
                    (self.folder / str(step)).rmtree()

        hosts.run_on_process_zero(remove_old)

    def close(self) -> None:
        """Waits for the last save, whose failure would otherwise go unseen."""
        with self._exit_stack, contextlib.closing(self._saver):
            problem = self._wait_for_last_save()
        if problem:
            raise SaveFailed(self.folder, problem)


def check_can_hold_checkpoints(run: AnyPath) -> None:
    """Saves a tiny checkpoint in a run's folder, reads it back and removes it. Every host must call it."""
    trial = run / _TRIAL
    try:
        with contextlib.closing(CheckpointWriter(trial, keep=1)) as writer:
            writer.tidy()
            writer.save(0, weights={"trial": np.arange(4)})
            writer.prune()
    except SaveFailed as error:
        raise RunError(f"{run} can't hold a checkpoint ({error.cause}); choose another --out") from error
    finally:
        if hosts.is_first():
            epath.Path(trial).rmtree(missing_ok=True)


def digest_of_arrays(arrays: Mapping[str, Any]) -> str:
    """Returns a digest of every byte. A checksum finds damage, but misses such edits as negating a matrix."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def checksums(trees: dict[str, PyTree]) -> Checksums:
    """Returns a checksum of each array. Orbax checks its own indexes, but not the arrays' bytes."""
    sums = {}
    for name, tree in trees.items():
        sums[name] = [_checksum(array) for array in jax.tree.leaves(tree)]
    # All the sums are dispatched before the first is waited for.
    return jax.tree.map(int, sums)


def _checksum(array: Array) -> Array:
    if _is_in_local_memory(array):
        # NumPy can read it where it lies, and has nothing to compile.
        return _sum_of_bits(np.asarray(array))
    return jax.jit(_sum_of_bits)(array)


def _is_in_local_memory(array: Array) -> bool:
    if not isinstance(array, jax.Array):
        return True
    return array.is_fully_addressable and all(device.platform == "cpu" for device in array.devices())


def _sum_of_bits(array: Any) -> Array:
    """Sums the array's entries as unsigned integers, modulo 2**32, which doesn't depend on how it is sharded."""
    bits = 8 * array.dtype.itemsize
    return array.view(f"uint{bits}").sum(dtype=np.uint32)


def _read_checksums(checkpoint: epath.Path) -> Checksums:
    return read_json(checkpoint / "checksums" / "metadata")


def _checksums_of_saved(tree: epath.Path) -> list[int]:
    """Returns the checksum of each array of a saved tree. It reads a few at a time, into the host's memory."""
    handler = ocp.PyTreeCheckpointHandler()
    saved, structure = jax.tree.flatten(handler.metadata(tree).tree)
    as_numpy = jax.tree.unflatten(structure, [ocp.RestoreArgs(restore_type=np.ndarray)] * len(saved))
    bytes_so_far = np.cumsum([math.prod(array.shape) * array.dtype.itemsize for array in saved])
    turns = (bytes_so_far // _BYTES_READ_AT_ONCE).tolist()

    def read(turn: int) -> list[int]:
        wanted = jax.tree.unflatten(structure, [0 if array_turn == turn else ocp.PLACEHOLDER for array_turn in turns])
        arrays = handler.restore(tree, args=ocp.args.PyTreeRestore(wanted, restore_args=as_numpy))
        return [int(_sum_of_bits(array)) for array in jax.tree.leaves(arrays) if array is not ocp.PLACEHOLDER]

    return [checksum for turn in set(turns) for checksum in read(turn)]


def _one_line(error: Exception) -> str:
    message = " ".join(str(error).split())
    return message[:_LONGEST_CAUSE] or type(error).__name__
