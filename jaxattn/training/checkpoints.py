"""Orbax checkpoints: written in the background, and visible only once they are whole."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
from jaxtyping import PyTree

from jaxattn.errors import RunError


class Checkpoints:
    """Each holds named trees of arrays. Without `keep`, the folder is only read."""

    def __init__(self, folder: Path, keep: int | None = None) -> None:
        self._folder = folder
        writing = keep is not None
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep, read_only=not writing, create=writing, cleanup_tmp_directories=writing
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def latest(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, **trees: PyTree) -> None:
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        with self._explained("saving a checkpoint failed; earlier ones are whole"):
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def restore(self, step: int, **shapes: PyTree) -> dict[str, Any]:
        items = {name: ocp.args.StandardRestore(tree) for name, tree in shapes.items()}
        with self._explained(f"checkpoint {step} can't be read; move it away to use the one before"):
            return dict(self._manager.restore(step, args=ocp.args.Composite(**items)))

    def close(self) -> None:
        """Waits for the last save, whose failure would otherwise go unseen."""
        with self._explained("saving a checkpoint failed; earlier ones are whole"):
            self._manager.close()

    @contextlib.contextmanager
    def _explained(self, problem: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # orbax passes on whatever its storage raises
            raise RunError(f"{self._folder}: {problem} ({' '.join(str(error).split())[:300]})") from error
