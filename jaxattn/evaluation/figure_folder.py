"""Writes figures and tables into a folder that may hold the user's own.

A file is ours only while it has the bytes that we wrote. No other is replaced or removed.
"""

import hashlib
import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import pydantic

from jaxattn.config import migrate
from jaxattn.errors import InputError
from jaxattn.runtime.files import atomic_write

log = logging.getLogger(__name__)

Command = Literal["report", "eval", "cost"]
# For each command, the digest of each file that it last wrote.
_Listing = pydantic.TypeAdapter(dict[str, dict[str, str]])
_LISTING = ".jaxattn.json"


def check_can_hold_figures(folder: Path) -> None:
    """Refuses, before any work is done, a name that can't become a folder."""
    path = folder.expanduser().absolute()
    nearest = next(part for part in (path, *path.parents) if part.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, so figures can't go to {folder}")


def has_files_of(command: Command, folder: Path) -> bool:
    return bool(_read_listing(folder).get(command))


def write_files(files: Mapping[str, bytes], folder: Path, command: Command) -> None:
    """Writes the files by name, in place of all that the same command wrote there before.

    Where the user has a file of that name, ours goes beside it, as `table.jaxattn.tex` does beside `table.tex`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    listing = _read_listing(folder)
    for path in list(folder.iterdir()):
        _clear_if_ours(path, listing, command, files)

    paths = {}
    for name, content in files.items():
        path = _free_path(folder / name)
        if path.name != name:
            log.warning("%s is not as jaxattn wrote it, so it stays, and the new one is %s", folder / name, path.name)
        paths[path] = content
    # The listing comes first, so that a kill leaves no file of ours unlisted.
    listing[command] = {path.name: _digest(content) for path, content in paths.items()}
    atomic_write(folder / _LISTING, _Listing.dump_json(listing, indent=2))
    for path, content in paths.items():
        atomic_write(path, content)


def _clear_if_ours(path: Path, listing: dict[str, dict[str, str]], command: Command, new: Mapping[str, bytes]) -> None:
    """Removes a file that this command wrote before, or that another wrote under a name which is now needed."""
    if path.is_symlink() or not path.is_file():
        return
    writers = {writer: digests[path.name] for writer, digests in listing.items() if path.name in digests}
    if path.name in new and path.read_bytes() == new[path.name]:
        path.unlink(missing_ok=True)
    elif command in writers or (writers and path.name in new):
        if _digest(path.read_bytes()) in writers.values():
            path.unlink(missing_ok=True)
    elif not listing.get(command) and not writers and migrate.looks_like_a_file_of(command, path):
        # Nothing says whether the user has edited it, so it is kept.
        aside = _free_path(path.parent / "superseded" / path.name)
        aside.parent.mkdir(exist_ok=True)
        path.rename(aside)


def _free_path(path: Path) -> Path:
    """Returns the path, or if something is there, the first free one like `NAME.jaxattn.EXT`."""
    marks = itertools.chain(["", ".jaxattn"], (f".jaxattn-{number}" for number in itertools.count(2)))
    candidates = (path.with_stem(path.stem + mark) for mark in marks)
    return next(candidate for candidate in candidates if not candidate.exists(follow_symlinks=False))


def _read_listing(folder: Path) -> dict[str, dict[str, str]]:
    try:
        return _Listing.validate_json((folder / _LISTING).read_bytes())
    except (OSError, pydantic.ValidationError):  # then no file is known to be ours
        return {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
