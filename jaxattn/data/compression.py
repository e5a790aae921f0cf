"""Opens a file, whatever its compression. All of it is read, or reading fails."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import IO, Any, cast

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ERRORS = OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError
_READ_BYTES = 1 << 16


def _zstd_decompressor() -> Any:
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})  # for `zstd --long=31`


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    ".xz": lzma.LZMADecompressor,
    ".bz2": bz2.BZ2Decompressor,
    ".zst": _zstd_decompressor,
    ".zstd": _zstd_decompressor,
}


def is_compressed(path: PurePath) -> bool:
    return path.suffix.lower() in (".gz", *_DECOMPRESSORS)


def open_bytes(path: Path) -> IO[bytes]:
    """Opens a file for reading, and decompresses it as its extension says."""
    suffix = path.suffix.lower()
    if suffix == ".gz":
        if path.stat().st_size == 0:  # which `gzip` would take for an empty text
            raise EOFError("it is cut short")
        return cast(IO[bytes], gzip.open(path, "rb"))
    if suffix in _DECOMPRESSORS:
        return io.BufferedReader(_ConcatenatedStreams(path.open("rb"), _DECOMPRESSORS[suffix]))
    return path.open("rb")


class _ConcatenatedStreams(io.RawIOBase):
    """Reads compressed streams that lie end to end in one file.

    `bz2.open` and `lzma.open` do that too, but take a stream that they can't start for the end of the file.
    """

    def __init__(self, file: IO[bytes], new_decompressor: Callable[[], Any]) -> None:
        self._file = file
        self._new_decompressor = new_decompressor
        self._decompressor = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            compressed = b""
            if self._decompressor.eof:
                compressed = self._start_of_next_stream()
                if not compressed:
                    return 0
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input:
                compressed = self._file.read(_READ_BYTES)
                if not compressed:
                    raise EOFError("it is cut short")

            data = self._decompressor.decompress(compressed, len(buffer))
            if data:
                buffer[: len(data)] = data
                return len(data)

    def _start_of_next_stream(self) -> bytes:
        """Skips the zeros that may pad a stream. Returns the bytes after them, or none at the end of the file."""
        start = self._decompressor.unused_data.lstrip(b"\0")
        while not start:
            chunk = self._file.read(_READ_BYTES)
            if not chunk:
                break
            start = chunk.lstrip(b"\0")
        return start

    def close(self) -> None:
        self._file.close()
        super().close()
