"""The cache folder. An entry is there whole or not at all, however many processes want it and whenever they die."""

import hashlib
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from jaxattn.runtime.user_cache import make_private, user_cache

_LAYOUT = "3"
# Every run checks the cache as it starts, so of a larger file than these blocks make, it reads only so many.
_CHECKED_BLOCKS = 1024
_BLOCK_BYTES = 1 << 16


def digest_of(*words: str) -> str:
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:32]


def cache_root(cache_dir: str | None) -> Path:
    return Path(cache_dir or user_cache(), f"tokens-v{_LAYOUT}").expanduser().absolute()


def cached_folder(cache_dir: str | None, name: str, write: Callable[[Path], object]) -> Path:
    """Returns the cache's folder of that name. If no process has filled it yet, `write` does."""
    folder = cache_root(cache_dir) / name
    if cache_dir is None:
        make_private()
    if _is_complete(folder):  # without the lock, so that a finished cache may be read-only
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_complete(folder):
                _build(folder, write)
    except OSError as error:
        raise OSError(f"can't make {folder}: {error}; data.cache_dir moves the cache") from error
    return folder


def _build(folder: Path, write: Callable[[Path], object]) -> None:
    """Fills a folder beside the real one, and renames it once all its files are on the disk."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(folder, ignore_errors=True)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        write(partial)
        (partial / ".sizes").write_text(_file_sizes(partial))
        (partial / ".checksums").write_text(_checksums(partial))
        for path in partial.iterdir():
            with path.open("ab") as file:
                os.fsync(file)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _file_sizes(folder: Path) -> str:
    return repr(sorted((path.name, path.stat().st_size) for path in folder.glob("[!.]*")))


def _checksums(folder: Path) -> str:
    checksums = {}
    for path in sorted(folder.glob("[!.]*")):
        size = path.stat().st_size
        stride = max(size // _CHECKED_BLOCKS, _BLOCK_BYTES)
        checksum = 0
        with path.open("rb") as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                checksum = zlib.crc32(file.read(_BLOCK_BYTES), checksum)
        checksums[path.name] = checksum
    return repr(checksums)


def _is_complete(folder: Path) -> bool:
    """Says whether every file has the size that it was written with, and the checksum if one was written.

    Clusters purge old scratch files one by one, copies get cut short, and a crash can leave zeros.
    """
    written_sizes = folder / ".sizes"
    if not written_sizes.is_file() or written_sizes.read_text() != _file_sizes(folder):
        return False
    written_checksums = folder / ".checksums"
    return not written_checksums.exists() or written_checksums.read_text() == _checksums(folder)
