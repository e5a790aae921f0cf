"""Orbax checkpoints: written in the background, visible only once they are whole, and checked when read."""

import contextlib
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Container, Iterator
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

log = logging.getLogger(__name__)


def _is_not_orbax_traceback(record: logging.LogRecord) -> bool:
    return not (record.exc_info and "orbax" in record.pathname)


# Each of orbax's threads logs a failed save's traceback. The failure itself is raised, and told in one line.
logging.getLogger("absl").addFilter(_is_not_orbax_traceback)


class Damaged(RunError):
    """A checkpoint can't be read, or its arrays are not those that were saved."""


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

        def read_tree(name: str, path: epath.Path) -> PyTree:
            return ocp.StandardCheckpointHandler().restore(path, args=ocp.args.StandardRestore(shapes[name]))

        return self._read_and_check(step, list(shapes), read_tree)

    def problem(self, step: int, *names: str) -> str | None:
        """Returns what is wrong with the named trees of a checkpoint, or with any if none is named, or else None.

        It needs no model, and no device.
        """

        def read_tree(name: str, path: epath.Path) -> PyTree:
            handler = ocp.PyTreeCheckpointHandler()
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), handler.metadata(path).tree)
            return handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))

        try:
            # Read without its classes, a tree has its leaves in another order.
            self._read_and_check(step, list(names), read_tree, in_any_order=True)
        except Damaged as error:
            return str(error)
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

    def _read_and_check(
        self, step: int, names: list[str], read_tree: Callable[[str, epath.Path], PyTree], in_any_order: bool = False
    ) -> dict[str, Any]:
        """Returns the named trees, or all if none is named. If any host finds them damaged, every host raises."""
        path = self.folder / str(step)
        trees = {}
        cause = None
        try:
            stored = _read_checksums(path)
            for name in names or stored:
                with with_index(path / name) as readable:
                    trees[name] = read_tree(name, readable)
        except Exception as error:  # orbax passes on whatever its storage raises
            cause = _one_line(error)
        if hosts.all_reduce_max(cause is not None):
            cause = cause or "another host can't read it"
            raise Damaged(f"{path} is damaged ({cause})")

        if hosts.all_reduce_max(_checksums_differ(checksums(trees), stored, in_any_order)):
            raise Damaged(f"{path} is damaged (its checksums differ)")
        return trees


class CheckpointWriter(Checkpoints):
    """Saves checkpoints, for the one trainer that holds the run folder.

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

    def tidy(self) -> None:
        """Removes what interrupted saves left, and frees the names of damaged checkpoints, which are kept."""

        def tidy_folder() -> None:
            self.folder.mkdir(parents=True, exist_ok=True)
            for path in list(self.folder.iterdir()):
                if ".orbax-checkpoint-tmp" in path.name:
                    path.rmtree()
            for step in self.damaged:
                self._set_aside(step)

        hosts.run_on_process_zero(tidy_folder)
        self.damaged = []

    def _set_aside(self, step: int) -> None:
        candidates = (self.folder / f"{step}.damaged-{number}" for number in itertools.count(1))
        unused = next(path for path in candidates if not path.exists())
        renamed = (self.folder / str(step)).rename(unused)
        log.warning("Kept it as %s", renamed)

    def save(self, step: int, **trees: PyTree) -> None:
        """Starts to save the trees and their checksums, and returns before they are written."""
        # Old ones go only now, when the last is known to be whole and to have given a finite loss.
        self.prune()
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        arguments = ocp.args.Composite(checksums=ocp.args.JsonSave(checksums(trees)), **items)
        with self._failures_reported():
            self._saver.save(self._folder_for_orbax / str(step), args=arguments, force=True)

    def prune(self) -> None:
        """Waits for the last save, and then removes the checkpoints that are not to be kept."""

        def remove_old() -> None:
            for step in self.steps()[: -self._keep]:
                if step not in self._always_kept:
                    (self.folder / str(step)).rmtree()

        with self._failures_reported():
            self._saver.wait_until_finished()
        hosts.run_on_process_zero(remove_old)

    def close(self) -> None:
        """Waits for the last save, whose failure would otherwise go unseen."""
        with self._exit_stack, self._failures_reported():
            self._saver.close()

    @contextlib.contextmanager
    def _failures_reported(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            problem = f"saving a checkpoint in {self.folder} failed; earlier ones are whole ({_one_line(error)})"
            raise RunError(problem) from error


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


def _checksums_differ(computed: Checksums, stored: Checksums, in_any_order: bool) -> bool:
    arrange: Callable[[list[int]], list[int]] = sorted if in_any_order else list
    return any(arrange(sums) != arrange(stored.get(name, [])) for name, sums in computed.items())


def _one_line(error: Exception) -> str:
    message = " ".join(str(error).split())
    return message[:_LONGEST_CAUSE] or type(error).__name__
