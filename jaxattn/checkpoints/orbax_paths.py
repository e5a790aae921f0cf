"""Paths that orbax can use. It takes brackets for wildcards and a backslash for a slash, and so loses its files."""

import asyncio
import contextlib
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import orbax.checkpoint as ocp
from etils import epath

_PLAIN = re.compile(r"[\w./-]+", re.ASCII)


@contextlib.contextmanager
def plainly_named(folder: epath.Path) -> Iterator[epath.Path]:
    """Yields the folder itself, or a link to it if its path has any but the plainest characters."""
    if _PLAIN.fullmatch(str(folder)) or _is_in_bucket(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "link")
        link.symlink_to(folder, target_is_directory=True)
        yield epath.Path(link)


@contextlib.contextmanager
def with_index(tree: epath.Path) -> Iterator[epath.Path]:
    """Yields a path from which orbax can read a saved tree of arrays.

    A tree that orbax saved under a path with wildcards lacks the index that joins its hosts' parts. That index is then
    built in a temporary folder of links, since the run itself may be read-only.
    """
    has_index = (tree / "manifest.ocdbt").exists()
    if has_index or _is_in_bucket(tree):
        with plainly_named(tree) as path:
            yield path
        return
    with tempfile.TemporaryDirectory() as view:
        for part in tree.iterdir():
            Path(view, part.name).symlink_to(part, target_is_directory=part.is_dir())
        _build_index(epath.Path(view))
        yield epath.Path(view)


def _build_index(tree: epath.Path) -> None:
    context = ocp.type_handlers.get_ts_context()
    merge = ocp.type_handlers.merge_ocdbt_per_process_files(tree, context, use_zarr3=False)
    # It gets a thread of its own, since a notebook's thread already runs an event loop.
    with ThreadPoolExecutor(max_workers=1) as pool:
        pool.submit(asyncio.run, merge).result()


def _is_in_bucket(path: epath.Path) -> bool:
    return "://" in str(path)
