"""A run's files, on a disk or in a bucket."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from jaxattn.errors import InputError

# A bucket has no locks, and its objects are written whole or not at all.
type AnyPath = Path | epath.Path


def any_path(path: str | os.PathLike[str]) -> AnyPath:
    """Returns a bucket's path for a name that starts with `gs://`, and otherwise a local one."""
    if isinstance(path, epath.Path) or os.fspath(path).startswith("gs://"):
        return epath.Path(path)
    if "://" in os.fspath(path):
        raise InputError(f"a run folder is a local path or starts with gs://, unlike {os.fspath(path)!r}")
    return Path(path).expanduser()


def atomic_write(path: AnyPath, content: str | bytes) -> None:
    """Writes a file so that a reader finds the old content or the new, never a part."""
    data = content.encode() if isinstance(content, str) else content
    if not isinstance(path, Path):
        path.write_bytes(data)
        return
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: AnyPath, value: object) -> None:
    atomic_write(path, json.dumps(value, indent=2) + "\n")


def read_json(path: AnyPath) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None


@contextlib.contextmanager
def on_disk(path: AnyPath) -> Iterator[Path]:
    """Yields a local path to read: the file's own, or that of a temporary copy if the file is in a bucket."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        if path.exists():
            copy.write_bytes(path.read_bytes())
        yield copy
