"""Lists in the cache what `prepare` found in a source, so that the cache can stand in for files that aren't there.

A name such as `data` means other text in each project. So a listing serves the path that it was made from, and only in
a copy of the cache does it serve another path of the same name.
"""

import contextlib
import os
from typing import Any

from jaxattn.data.reading import Reading
from jaxattn.data.store import cache_root, digest_of
from jaxattn.runtime.files import read_json, write_json


class Listing:
    """The cache's list of the files of one source."""

    def __init__(self, name: str, path: str, reading: Reading, cache_dir: str | None) -> None:
        """Takes the source's `name` as the config has it, and its absolute `path`."""
        self._path = path
        self._is_default_cache = cache_dir is None
        self._folder = cache_root(cache_dir) / "prepared"
        self._file = self._folder / f"{digest_of(os.path.normpath(path), reading.identity)}.json"
        # This has an empty file for each listing that was made under the name.
        self._namesakes = self._folder / digest_of(os.path.normpath(name), reading.identity)

    def write(self, files: Any) -> None:
        self._namesakes.mkdir(parents=True, exist_ok=True)
        write_json(self._file, {"path": self._path, "cache": self._cache_identity(), "files": files})
        (self._namesakes / self._file.name).touch()

    def read(self, *, by_name: bool) -> dict[str, Any] | None:
        """Returns the `files` and the `path` that they were read from, or None if no listing is surely this source's.

        Args:
            by_name: Whether a listing of another path may serve.
        """
        if self._file.exists():
            return read_json(self._file)
        namesakes = list(self._namesakes.glob("*.json"))
        if not by_name or len(namesakes) != 1:
            return None
        listing = read_json(self._folder / namesakes[0].name)
        is_a_copy = listing["cache"] != self._cache_identity()
        return listing if is_a_copy and self._claim_name() else None

    def _cache_identity(self) -> list[str | int]:
        """Returns what a copy of the cache doesn't keep. Hosts that mount the same folder agree on it."""
        return [str(self._folder.resolve()), self._folder.stat().st_ino]

    def _claim_name(self) -> bool:
        """Says whether the name is this project's. All projects share the default cache, so the first keeps it."""
        if not self._is_default_cache:
            return True
        this_copy = digest_of(repr(self._cache_identity()))
        claim = self._namesakes / f"{self._file.stem}.{this_copy}"
        if any(other != claim for other in self._namesakes.glob(f"*.{this_copy}")):
            return False
        with contextlib.suppress(OSError):  # a finished cache may be read-only
            claim.touch()
        return True
