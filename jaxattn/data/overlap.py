"""Finds the long passages of a held-out text that also stand in another, in one pass over that other.

The held-out text is cut into blocks of half a passage, so a shared passage holds at least one whole. A rolling hash
looks for every block at every place of the other text, and each match is then followed to both sides, token by token.
"""

import math
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int, UInt64

from jaxattn.data.store import cached_folder, digest_of
from jaxattn.data.token_cache import Stream
from jaxattn.runtime.terminal import Progress

Edges = Int[np.ndarray, " edges"]  # where each passage begins and ends, in order

_BASE = 0x9E3779B97F4A7C15  # odd, so it has an inverse modulo 2**64
_TOKENS_AT_ONCE = 1 << 17
_SMALLEST_BLOCK = 4
_SAMPLE_TOKENS = 1 << 20


def mark_overlap(streams: list[Stream], other: Stream, least_bytes: int, cache_dir: str | None) -> list[Stream]:
    """Returns the streams, with the passages of `least_bytes` or more that they share with `other` left unscored."""

    def write(folder: Path) -> None:
        bytes_per_token = max(other.tokens["bytes"][:_SAMPLE_TOKENS].mean(), 1)
        block = max(math.ceil(least_bytes / bytes_per_token / 2), _SMALLEST_BLOCK)
        passages = shared_passages([stream.tokens["id"] for stream in streams], other.tokens["id"], block)
        np.savez(folder / "edges.npz", *passages)

    digest = digest_of(other.digest, str(least_bytes), *(stream.digest for stream in streams))
    folder = cached_folder(cache_dir, f"{digest}-overlap", write)
    marked = []
    with np.load(folder / "edges.npz") as passages:
        for stream, new_edges in zip(streams, passages.values(), strict=True):
            edges = np.append(stream.unscored, new_edges)
            marked.append(stream._replace(unscored=_union(begins=edges[::2], ends=edges[1::2])))
    return marked


def shared_passages(texts: list[np.ndarray], other: np.ndarray, block: int) -> list[Edges]:
    """Returns, for each text, the passages of two blocks or more that are also in `other`."""
    hasher = _BlockHasher(block)
    hashes_by_text = [hasher.of_blocks(text) for text in texts]
    all_hashes = np.unique(np.concatenate(hashes_by_text))
    places = _find_hashes(all_hashes, other, hasher)

    passages = []
    for text, hashes in zip(texts, hashes_by_text, strict=True):
        block_places = places[all_hashes.searchsorted(hashes)]
        passages.append(_extend_matches(text, other, block_places, block))
    return passages


class _BlockHasher:
    """Hashes `block` tokens to the sum of each one times a power of the base, modulo 2**64."""

    def __init__(self, block: int) -> None:
        self.block = block
        size = _TOKENS_AT_ONCE + block
        self._powers = np.full(size, _BASE, np.uint64).cumprod()
        self._inverse_powers = np.full(size, pow(_BASE, -1, 1 << 64), np.uint64).cumprod()

    def rolling(self, ids: np.ndarray) -> UInt64[np.ndarray, " places"]:
        """Returns the hash of the block that starts at each place."""
        prefix_sums = np.zeros(len(ids) + 1, np.uint64)
        np.cumsum(ids * self._powers[: len(ids)], out=prefix_sums[1:])
        block_sums = prefix_sums[self.block :] - prefix_sums[: -self.block]
        # The sum at place p has p factors of the base too many. The inverse powers start at the first, not the zeroth.
        return block_sums * self._inverse_powers[: len(block_sums)] * np.uint64(_BASE)

    def of_blocks(self, ids: np.ndarray) -> UInt64[np.ndarray, " blocks"]:
        """Returns the hash of each block that the text is cut into."""
        hashes = []
        for starts in np.array_split(_block_starts(len(ids), self.block), len(ids) // _TOKENS_AT_ONCE + 1):
            blocks = ids[starts[:, None] + np.arange(self.block)]
            hashes.append(blocks @ self._powers[: self.block])
        return np.concatenate(hashes)


def _block_starts(length: int, block: int) -> Int[np.ndarray, " blocks"]:
    """Returns where each block of a text starts. The last block is moved back, so that it ends where the text does."""
    if length < block:
        return np.arange(0)
    return np.arange(0, length, block).clip(max=length - block)


def _find_hashes(
    wanted: UInt64[np.ndarray, " hashes"], other: np.ndarray, hasher: _BlockHasher
) -> Int[np.ndarray, " hashes"]:
    """Returns, for each of the sorted hashes, a place where `other` has a block with that hash, or -1."""
    # A table of the hashes' first bits spares most places the search.
    filter_bits = min(len(wanted).bit_length() + 6, 28)
    shift = np.uint64(64 - filter_bits)
    may_match = np.zeros(1 << filter_bits, bool)
    may_match[wanted >> shift] = True

    places = np.full(len(wanted), -1)
    with Progress("Looking for held-out passages in the training text", len(other)) as progress:
        for begin in range(0, len(other) - hasher.block + 1, _TOKENS_AT_ONCE):
            hashes = hasher.rolling(other[begin : begin + _TOKENS_AT_ONCE + hasher.block - 1])
            candidates = np.flatnonzero(may_match[(hashes >> shift).view(np.int64)])
            indices = wanted.searchsorted(hashes[candidates]).clip(max=len(wanted) - 1)
            is_match = wanted[indices] == hashes[candidates]
            places[indices[is_match]] = begin + candidates[is_match]
            progress.advance(len(hashes))
    return places


def _extend_matches(text: np.ndarray, other: np.ndarray, places: Int[np.ndarray, " blocks"], block: int) -> Edges:
    """Follows each matching block by up to a block to either side, and returns the passages of two blocks or more.

    Args:
        places: For each block of `text`, where `other` has its hash, or -1.
    """
    starts = _block_starts(len(text), block)
    matched = np.flatnonzero(places >= 0)
    offsets = np.arange(-block, 2 * block)
    begins = []
    ends = []
    for blocks in np.array_split(matched, len(matched) * block // _TOKENS_AT_ONCE + 1):
        in_text = starts[blocks, None] + offsets
        in_other = places[blocks, None] + offsets
        is_inside = (in_text >= 0) & (in_text < len(text)) & (in_other >= 0) & (in_other < len(other))
        is_equal = is_inside & (text[in_text % len(text)] == other[in_other % len(other)])
        equal_before, equal_within, equal_after = np.hsplit(is_equal, 3)

        is_true_match = equal_within.all(axis=1)  # two different blocks can have the same hash
        reach_back = _count_leading_true(equal_before[:, ::-1])
        reach_on = _count_leading_true(equal_after)
        begins.append((starts[blocks] - reach_back)[is_true_match])
        ends.append((starts[blocks] + block + reach_on)[is_true_match])

    passages = _union(np.concatenate(begins), np.concatenate(ends)).reshape(-1, 2)
    lengths = passages[:, 1] - passages[:, 0]
    return passages[lengths >= 2 * block].ravel()


def _count_leading_true(mask: Bool[np.ndarray, "rows columns"]) -> Int[np.ndarray, " rows"]:
    return mask.cumprod(axis=1).sum(axis=1)


def _union(begins: Int[np.ndarray, " passages"], ends: Int[np.ndarray, " passages"]) -> Edges:
    """Returns the edges of the passages, after joining those that overlap or touch."""
    begins = np.sort(begins)
    ends = np.sort(ends)
    gaps = np.flatnonzero(begins[1:] > ends[:-1])
    return np.sort(np.concatenate([begins[:1], ends[gaps], begins[gaps + 1], ends[-1:]]))
