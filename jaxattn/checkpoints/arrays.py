"""Orbax checkpoints: written in the background, visible only once they are whole, and checked when read."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import Array, PyTree

from jaxattn.checkpoints.orbax_paths import indexed, plainly_named
from jaxattn.errors import RunError
from jaxattn.runtime import hosts
from jaxattn.runtime.files import AnyPath, read_json

log = logging.getLogger(__name__)
# Each of orbax's threads logs a failed save's traceback. The failure itself is raised, and told in one line.
logging.getLogger("absl").addFilter(lambda record: not (record.exc_info and "orbax" in record.pathname))


class Damaged(RunError):
    pass


class Checkpoints:
    """A folder with one for each step, which holds named trees of arrays. This only reads."""

    def __init__(self, folder: AnyPath) -> None:
        self._in_bucket = not isinstance(folder, Path)
        self.folder = epath.Path(folder.resolve())
        self.damaged: list[int] = []

    def steps(self) -> list[int]:
        # On a disk a checkpoint gets its name last. In a bucket it has it from the start.
        named = [path for path in self.folder.iterdir() if path.name.isdigit()] if self.folder.exists() else []
        whole = filter(ocp.path.step.is_path_finalized, named) if self._in_bucket else named
        return sorted(int(path.name) for path in whole)

    def restore_latest(self, **shapes: PyTree) -> tuple[int, dict[str, Any]] | None:
        """The newest that is sound, and its step. None if there has never been one."""
        problems: dict[int, str] = {}
        # Listed anew each time: a trainer may have replaced the one that failed.
        while untried := set(steps := hosts.run_on_process_zero(self.steps)) - set(problems):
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
        if steps:
            self.damaged = steps
            raise Damaged(f"no checkpoint in {self.folder} can be read: {problems[steps[-1]]}")
        return None

    def restore(self, step: int, **shapes: PyTree) -> dict[str, Any]:
        def read(name: str, path: epath.Path) -> PyTree:
            return ocp.StandardCheckpointHandler().restore(path, args=ocp.args.StandardRestore(shapes[name]))

        return self._checked(step, list(shapes), read)

    def problem(self, step: int, *names: str) -> str | None:
        """What is wrong with those trees of a checkpoint, or with all. It needs no model, and no device."""

        def read(name: str, path: epath.Path) -> PyTree:
            handler = ocp.PyTreeCheckpointHandler()
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), handler.metadata(path).tree)
            return handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))

        try:
            self._checked(step, list(names), read, order=sorted)  # a tree's leaves lose their order with its classes
        except Damaged as error:
            return str(error)
        return None

    def _checked(
        self, step: int, names: list[str], read: Callable[[str, epath.Path], PyTree], order: Callable = list
    ) -> dict[str, Any]:
        path, problem, trees = self.folder / str(step), "", {}
        try:
            stored = read_json(path / "checksums" / "metadata")
            for name in names or stored:
                with indexed(path / name) as readable:
                    trees[name] = read(name, readable)
        except Exception as error:  # orbax passes on whatever its storage raises
            problem = _one_line(error)
        if hosts.all_reduce_max(bool(problem)):
            raise Damaged(f"{path} is damaged ({problem or "another host can't read it"})")
        if hosts.all_reduce_max(
            any(order(found) != order(stored.get(name, [])) for name, found in checksums(trees).items())
        ):
            raise Damaged(f"{path} is damaged (its checksums differ)")
        return trees


class CheckpointWriter(Checkpoints):
    """For the one trainer that holds the run folder."""

    def __init__(self, folder: AnyPath, keep: int, always_kept: Container[int] = ()) -> None:
        super().__init__(folder)
        self._always_kept = always_kept
        self._keep, self._stack = keep, contextlib.ExitStack()
        self._for_orbax = self._stack.enter_context(plainly_named(self.folder))
        # Were the folders made in the background too, a failure there would leave the writers waiting for them.
        options = ocp.AsyncOptions(create_directories_asynchronously=False)
        self._saver = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), async_options=options)

    def tidy(self) -> None:
        """Removes what interrupted saves left, and frees the names of damaged checkpoints, which are kept."""

        def run() -> None:
            self.folder.mkdir(parents=True, exist_ok=True)
            for path in list(self.folder.iterdir()):
                if ".orbax-checkpoint-tmp" in path.name:
                    path.rmtree()
            for step in self.damaged:
                names = (self.folder / f"{step}.damaged-{number}" for number in itertools.count(1))
                kept = (self.folder / str(step)).rename(next(name for name in names if not name.exists()))
                log.warning("Kept it as %s", kept)

        hosts.run_on_process_zero(run)
        self.damaged = []

    def save(self, step: int, **trees: PyTree) -> None:
        # Old ones go only now, when the last is known to be whole and to have given a finite loss.
        self.prune()
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        arguments = ocp.args.Composite(checksums=ocp.args.JsonSave(checksums(trees)), **items)
        with self._saving():
            self._saver.save(self._for_orbax / str(step), args=arguments, force=True)

    def prune(self) -> None:
        def run() -> None:
            for step in self.steps()[: -self._keep]:
                if step not in self._always_kept:
                    (self.folder / str(step)).rmtree()

        with self._saving():
            self._saver.wait_until_finished()
        hosts.run_on_process_zero(run)

    def close(self) -> None:
        """Waits for the last save, whose failure would otherwise go unseen."""
        with self._stack, self._saving():
            self._saver.close()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            problem = f"saving a checkpoint in {self.folder} failed; earlier ones are whole ({_one_line(error)})"
            raise RunError(problem) from error


def checksums(trees: dict[str, PyTree]) -> dict[str, list[int]]:
    """Orbax checks its indexes, but not the arrays' bytes."""
    sums = {name: [_checksum(array) for array in jax.tree.leaves(tree)] for name, tree in trees.items()}
    return jax.tree.map(int, sums)


def _checksum(array: Array) -> Array:
    """NumPy can read a CPU's array where it lies, and has nothing to compile."""
    on_this_cpu = not isinstance(array, jax.Array) or (
        array.is_fully_addressable and all(device.platform == "cpu" for device in array.devices())
    )
    return _sum_of_bits(np.asarray(array)) if on_this_cpu else jax.jit(_sum_of_bits)(array)


def _sum_of_bits(array: Any) -> Array:
    """Modulo 2**32, so that it doesn't depend on how the array is sharded."""
    return array.view(f"uint{8 * array.dtype.itemsize}").sum(dtype=np.uint32)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
