"""Tokenises a source once, into files that are then memory-mapped."""

import array
import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from jaxtyping import Int

from jaxattn.data.sources import Part
from jaxattn.data.tasks import Examples
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import InputError

log = logging.getLogger(__name__)

_LAYOUT = "1"
_CHARACTERS_AT_ONCE = 1 << 22


class Stream(NamedTuple):
    """Documents end to end."""

    tokens: np.ndarray  # of the tokenizer's records
    starts: Int[np.ndarray, " documents"]
    digest: str
    examples: Examples | None = None  # a synthetic task's, which are made on demand and take the place of `tokens`

    def cut(self, begin: int, end: int) -> "Stream":
        inside = self.starts[(self.starts > begin) & (self.starts < end)]
        return Stream(self.tokens[begin:end], np.append(0, inside - begin), f"{self.digest}[{begin}:{end}]")


def tokenised(key: str, parts: list[Part], tokenizer: Tokenizer, cache_dir: str | None) -> Stream:
    digest = hashlib.sha256(" ".join([tokenizer.json, *(part.digest for part in parts)]).encode()).hexdigest()[:32]
    root = Path(cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxattn")).expanduser()
    root.mkdir(parents=True, exist_ok=True)
    folder = root / f"{digest}-v{_LAYOUT}"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            log.info("Tokenising %s into %s", key, folder)
            _write(parts, tokenizer, folder)
    if not (folder / "tokens.bin").stat().st_size:
        raise InputError(f"{key} holds no text")
    return Stream(np.memmap(folder / "tokens.bin", tokenizer.record, "r"), np.load(folder / "starts.npy"), digest)


def _write(parts: list[Part], tokenizer: Tokenizer, folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    starts, count = array.array("q"), 0
    with (partial / "tokens.bin").open("wb") as file:
        for pieces in _batches(parts):
            for (first, _), records in zip(pieces, tokenizer.encode([text for _, text in pieces]), strict=True):
                if first:
                    starts.append(count)
                file.write(records.tobytes())
                count += len(records)
    unique = np.unique(starts)  # an empty document starts where the next does
    np.save(partial / "starts.npy", unique[unique < count])
    partial.rename(folder)


def _batches(parts: list[Part]) -> Iterator[list[tuple[bool, str]]]:
    """Pieces of text, each with whether it begins a document: enough at once to keep all cores busy."""
    batch, size = [], 0
    for document in (document for part in parts for document in part.documents()):
        for index, piece in enumerate(document):
            batch.append((index == 0, piece))
            size += len(piece)
            if size >= _CHARACTERS_AT_ONCE:
                yield batch
                batch, size = [], 0
    yield batch
