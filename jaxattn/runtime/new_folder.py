"""Fills a new or empty folder with all of some files, or with none."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from jaxattn.errors import InputError
from jaxattn.runtime import signals

# Only a kill that no program can catch leaves it behind. It is in plain sight, and the next attempt removes it.
UNFINISHED = "unfinished-by-jaxattn"


@contextlib.contextmanager
def filling(folder: Path, last: str) -> Iterator[Path]:
    """Yields a place to write files. They move into `folder` if the block ends well, and are removed if it doesn't.

    The folder itself is never replaced, so it keeps its mode and owner, and may be a link or a mount point.

    Args:
        folder: Where the files go.
        last: The file by which a reader knows that the others are there.

    Raises:
        InputError: The folder isn't empty, or can't be written to. The block has not begun then.
    """
    staging = folder / UNFINISHED
    with signals.raise_on_sigterm(), contextlib.ExitStack() as cleanup:
        try:
            _claim(folder, cleanup)
        except Timeout:
            raise InputError(f"another process is writing to {folder}") from None
        except OSError as error:
            raise InputError(f"{folder} can't be written to ({error.strerror}); choose another --out") from None
        files = staging / "files"
        shutil.rmtree(files, ignore_errors=True)
        files.mkdir()
        yield files

        written = sorted(files.iterdir(), key=lambda path: path.name == last)
        for path in filter(Path.is_file, files.rglob("*")):
            with path.open("ab") as file:
                os.fsync(file.fileno())
        _check_is_empty(folder)  # again, since the writing may have taken long
        with signals.defer_signals():
            for path in written:
                path.rename(folder / path.name)


def _claim(folder: Path, cleanup: contextlib.ExitStack) -> None:
    """Makes the folder and the staging folder in it, and tells `cleanup` how to undo that."""
    target = Path(os.path.realpath(folder))  # a link may point to a folder that is yet to be made
    for path in (*reversed(target.parents), target):
        if not path.exists():
            path.mkdir()
            cleanup.callback(_remove_if_empty, path)
    _check_is_empty(folder)
    staging = folder / UNFINISHED
    staging.mkdir(exist_ok=True)
    cleanup.callback(_remove_if_empty, staging)
    lock = FileLock(staging / "lock", blocking=False)
    lock.acquire()
    cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
    cleanup.callback(lock.release)  # runs first, since NFS can't remove a folder in which a file is open


def _check_is_empty(folder: Path) -> None:
    if not folder.is_dir() or any(path.name != UNFINISHED for path in folder.iterdir()):
        raise InputError(f"{folder} is not empty; choose another --out")


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
