"""Finds what held-out texts share with other texts, at a cost that grows linearly with both.

A shared document is found by its hash. For passages, the held-out texts are cut into blocks of half a passage, so a
shared passage holds at least one whole. A rolling hash looks for every block at every place of the other texts, and
each match is then followed to both sides, token by token. A short document is also found where it is part of a longer
one, or has other whitespace.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt64

from jaxattn.data.short_documents import HASH_BASE, find_reformatted
from jaxattn.data.store import cached_folder, digest_of
from jaxattn.data.token_cache import Stream
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.runtime.terminal import Progress

Edges = Int[np.ndarray, " edges"]  # where each passage begins and ends, in order

_TOKENS_AT_ONCE = 1 << 17
_HASHES_AT_ONCE = 1 << 22
_SMALLEST_BLOCK = 4
_SAMPLE_TOKENS = 1 << 20
# A document with this share of a passage's length counts if it stands whole in another.
_SHORT_DOCUMENT_SHARE = 0.25
_SHARE_WITHOUT_WHITESPACE = 0.8  # of the bytes of English prose


def mark_overlap(
    streams: Sequence[Stream],
    others: Sequence[Stream],
    tokenizer: Tokenizer,
    least_bytes: int | None,
    cache_dir: str | None,
) -> list[Stream]:
    """Returns the streams, with all that they share with `others` left unscored. None of them may be a mix.

    Args:
        least_bytes: The length from which a shared passage counts. With None, only shared documents do.
    """
    if not streams or not others:
        return list(streams)

    def write(folder: Path) -> None:
        found = [_shared_documents(streams, others)]
        if least_bytes is not None:
            groups = _by_block_size(others, least_bytes)
            # Half a passage more is allowed, since a document's first and last tokens may differ from its copy's.
            longest = 3 * max(groups)
            least_size = least_bytes * _SHORT_DOCUMENT_SHARE * _SHARE_WITHOUT_WHITESPACE
            reformatted = find_reformatted(streams, others, tokenizer, longest, least_size)
            found.append([_union(spans.begins, spans.ends) for spans in reformatted])
            for block, group in groups.items():
                found.append(shared_passages([stream.tokens["id"] for stream in streams], group, block))
                found.append(_quoted_documents(streams, group, 2 * block))
        np.savez(folder / "edges.npz", *(_joined(*edges) for edges in zip(*found, strict=True)))

    digest = digest_of(*(other.digest for other in others), str(least_bytes), *(stream.digest for stream in streams))
    folder = cached_folder(cache_dir, f"{digest}-shared", write)
    with np.load(folder / "edges.npz") as stored:
        return [
            stream._replace(unscored=_joined(stream.unscored, edges))
            for stream, edges in zip(streams, stored.values(), strict=True)
        ]


def _by_block_size(others: Sequence[Stream], least_bytes: int) -> dict[int, list[np.ndarray]]:
    """Groups the streams' ids by how many of their tokens make half a passage."""
    groups = collections.defaultdict(list)
    for other in others:
        bytes_per_token = max(other.tokens["bytes"][:_SAMPLE_TOKENS].mean(), 1)
        block = max(math.ceil(least_bytes / bytes_per_token / 2), _SMALLEST_BLOCK)
        groups[block].append(other.tokens["id"])
    return groups


# Documents


def _shared_documents(streams: Sequence[Stream], others: Sequence[Stream]) -> list[Edges]:
    """Returns, for each stream, the documents that one of `others` has too."""
    hashes = np.concatenate([stream.hashes for stream in streams])
    is_shared = is_among(hashes, [other.whole_hashes for other in others])
    document_counts = [len(stream.starts) for stream in streams]
    by_stream = np.split(is_shared, np.cumsum(document_counts)[:-1])
    return [_edges_of_documents(stream, chosen) for stream, chosen in zip(streams, by_stream, strict=True)]


def is_among(
    hashes: UInt64[np.ndarray, " few"], others: Sequence[UInt64[np.ndarray, " _many"]]
) -> Bool[np.ndarray, " few"]:
    """Says of each hash whether one of the other arrays has it."""
    sieve = _Sieve(hashes)
    candidates = []
    for other in others:
        for chunk in np.array_split(other, len(other) // _HASHES_AT_ONCE + 1):
            candidates.append(chunk[sieve.may_hold(chunk)])
    return np.isin(hashes, np.concatenate(candidates))


def _quoted_documents(streams: Sequence[Stream], others: list[np.ndarray], passage: int) -> list[Edges]:
    """Returns, for each stream, the documents of under `passage` tokens that stand whole somewhere in `others`.

    So a short record is found even where it has become the middle of a longer line.
    """
    block = max(math.ceil(passage * _SHORT_DOCUMENT_SHARE), _SMALLEST_BLOCK)
    starts_by_stream = []
    for stream in streams:
        sizes = stream.sizes
        short = np.flatnonzero((sizes >= block) & (sizes < passage))
        # Records often begin or end alike, so blocks from all over a document are looked for.
        offsets = np.minimum(np.arange(0, passage, block), sizes[short, None] - block)
        starts_by_stream.append(np.unique(stream.starts[short, None] + offsets))

    texts = [stream.tokens["id"] for stream in streams]
    edges = []
    for stream, matches in zip(streams, _find_blocks(texts, starts_by_stream, others, block), strict=True):
        is_quoted = np.zeros(len(stream.starts), bool)
        sizes = stream.sizes
        for other, starts, places in matches.by_other(others, passage):
            documents = stream.starts.searchsorted(starts, "right") - 1
            begins = stream.starts[documents]
            is_equal = _compare(stream.tokens["id"], begins, other, places - (starts - begins), passage)
            is_quoted[documents[_count_leading_true(is_equal) >= sizes[documents]]] = True
        edges.append(_edges_of_documents(stream, is_quoted))
    return edges


def _edges_of_documents(stream: Stream, is_chosen: Bool[np.ndarray, " documents"]) -> Edges:
    begins = stream.starts[is_chosen]
    return _union(begins, begins + stream.sizes[is_chosen])


# Passages


def shared_passages(texts: list[np.ndarray], others: list[np.ndarray], block: int) -> list[Edges]:
    """Returns, for each text, the passages of two blocks or more that are also in one of `others`."""
    starts_by_text = [_block_starts(len(text), block) for text in texts]
    matches_by_text = _find_blocks(texts, starts_by_text, others, block)
    return [_extend_matches(text, others, matches, block) for text, matches in zip(texts, matches_by_text, strict=True)]


def _block_starts(length: int, block: int) -> Int[np.ndarray, " blocks"]:
    """Returns where each block of a text starts. The last block is moved back, so that it ends where the text does."""
    if length < block:
        return np.arange(0)
    return np.arange(0, length, block).clip(max=length - block)


def _extend_matches(text: np.ndarray, others: list[np.ndarray], matches: "_Matches", block: int) -> Edges:
    """Follows each matching block by up to a block to either side, and returns the passages of two blocks or more."""
    begins = [np.arange(0)]
    ends = [np.arange(0)]
    for other, starts, places in matches.by_other(others, block):
        is_equal = _compare(text, starts - block, other, places - block, 3 * block)
        equal_before, equal_within, equal_after = np.hsplit(is_equal, 3)

        is_true_match = equal_within.all(axis=1)  # two different blocks can have the same hash
        reach_back = _count_leading_true(equal_before[:, ::-1])
        reach_on = _count_leading_true(equal_after)
        begins.append((starts - reach_back)[is_true_match])
        ends.append((starts + block + reach_on)[is_true_match])

    passages = _union(np.concatenate(begins), np.concatenate(ends)).reshape(-1, 2)
    lengths = passages[:, 1] - passages[:, 0]
    return passages[lengths >= 2 * block].ravel()


def _compare(
    text: np.ndarray,
    text_begins: Int[np.ndarray, " rows"],
    other: np.ndarray,
    other_begins: Int[np.ndarray, " rows"],
    size: int,
) -> Bool[np.ndarray, "rows size"]:
    """Says which of the `size` tokens from each pair of places on are equal. Beyond a text's ends, none is."""
    in_text = text_begins[:, None] + np.arange(size)
    in_other = other_begins[:, None] + np.arange(size)
    is_inside = (in_text >= 0) & (in_text < len(text)) & (in_other >= 0) & (in_other < len(other))
    return is_inside & (text[in_text % len(text)] == other[in_other % len(other)])


def _count_leading_true(mask: Bool[np.ndarray, "rows columns"]) -> Int[np.ndarray, " rows"]:
    return mask.cumprod(axis=1).sum(axis=1)


def _joined(*edges: Edges) -> Edges:
    together = np.concatenate(edges)
    return _union(begins=together[::2], ends=together[1::2])


def _union(begins: Int[np.ndarray, " passages"], ends: Int[np.ndarray, " passages"]) -> Edges:
    """Returns the edges of the passages, after joining those that overlap or touch."""
    begins = np.sort(begins)
    ends = np.sort(ends)
    gaps = np.flatnonzero(begins[1:] > ends[:-1])
    return np.sort(np.concatenate([begins[:1], ends[gaps], begins[gaps + 1], ends[-1:]]))


# Looking for blocks


class _Matches(NamedTuple):
    """Lists the blocks of a text whose hashes stand in other texts, with one such place for each."""

    starts: Int[np.ndarray, " blocks"]
    other_indices: Int[np.ndarray, " blocks"]
    places: Int[np.ndarray, " blocks"]

    def by_other(self, others: list[np.ndarray], size: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields each other text with its matches' starts and places, few enough to compare `size` tokens of each."""
        order = self.other_indices.argsort()
        indices, firsts = np.unique(self.other_indices[order], return_index=True)
        for index, in_other in zip(indices, np.split(order, firsts)[1:], strict=True):
            for chosen in np.array_split(in_other, len(in_other) * size // _TOKENS_AT_ONCE + 1):
                yield others[index], self.starts[chosen], self.places[chosen]


def _find_blocks(
    texts: list[np.ndarray], starts_by_text: list[Int[np.ndarray, " _blocks"]], others: list[np.ndarray], block: int
) -> list[_Matches]:
    """Looks for the blocks that start at those places of the texts, in one pass over the others."""
    hasher = _BlockHasher(block)
    hashes_by_text = [hasher.at(text, starts) for text, starts in zip(texts, starts_by_text, strict=True)]
    wanted = np.unique(np.concatenate(hashes_by_text))
    other_indices, places = _find_hashes(wanted, others, hasher)

    matches = []
    for starts, hashes in zip(starts_by_text, hashes_by_text, strict=True):
        rows = wanted.searchsorted(hashes)
        is_found = places[rows] >= 0
        matches.append(_Matches(starts[is_found], other_indices[rows[is_found]], places[rows[is_found]]))
    return matches


def _find_hashes(
    wanted: UInt64[np.ndarray, " hashes"], others: list[np.ndarray], hasher: "_BlockHasher"
) -> tuple[Int[np.ndarray, " hashes"], Int[np.ndarray, " hashes"]]:
    """Returns, for each of the sorted hashes, which of `others` has a block with that hash, and where, or else -1."""
    other_indices = np.full(len(wanted), -1)
    places = np.full(len(wanted), -1)
    if len(wanted) == 0:
        return other_indices, places
    sieve = _Sieve(wanted)
    with Progress("Looking for held-out passages in the training text", sum(map(len, others))) as progress:
        for index, other in enumerate(others):
            for begin in range(0, len(other) - hasher.block + 1, _TOKENS_AT_ONCE):
                hashes = hasher.rolling(other[begin : begin + _TOKENS_AT_ONCE + hasher.block - 1])
                candidates = np.flatnonzero(sieve.may_hold(hashes))
                rows = wanted.searchsorted(hashes[candidates]).clip(max=len(wanted) - 1)
                is_match = wanted[rows] == hashes[candidates]
                other_indices[rows[is_match]] = index
                places[rows[is_match]] = begin + candidates[is_match]
                progress.advance(len(hashes))
    return other_indices, places


class _Sieve:
    """Keeps a table of some hashes' first bits, which rules out most other hashes without a search."""

    def __init__(self, hashes: UInt64[np.ndarray, " hashes"]) -> None:
        bits = min(len(hashes).bit_length() + 6, 28)
        self._shift = np.uint64(64 - bits)
        self._is_taken = np.zeros(1 << bits, bool)
        self._is_taken[hashes >> self._shift] = True

    def may_hold(self, hashes: UInt64[np.ndarray, " hashes"]) -> Bool[np.ndarray, " hashes"]:
        return self._is_taken[(hashes >> self._shift).view(np.int64)]


class _BlockHasher:
    """Hashes `block` tokens to the sum of each one times a power of the base, modulo 2**64."""

    def __init__(self, block: int) -> None:
        self.block = block
        size = _TOKENS_AT_ONCE + block
        self._powers = np.full(size, HASH_BASE, np.uint64).cumprod()
        self._inverse_powers = np.full(size, pow(HASH_BASE, -1, 1 << 64), np.uint64).cumprod()

    def rolling(self, ids: np.ndarray) -> UInt64[np.ndarray, " places"]:
        """Returns the hash of the block that starts at each place."""
        prefix_sums = np.zeros(len(ids) + 1, np.uint64)
        np.cumsum(ids * self._powers[: len(ids)], out=prefix_sums[1:])
        block_sums = prefix_sums[self.block :] - prefix_sums[: -self.block]
        # The sum at place p has p factors of the base too many. The inverse powers start at the first, not the zeroth.
        return block_sums * self._inverse_powers[: len(block_sums)] * np.uint64(HASH_BASE)

    def at(self, ids: np.ndarray, starts: Int[np.ndarray, " blocks"]) -> UInt64[np.ndarray, " blocks"]:
        """Returns the hash of the block that starts at each of those places."""
        hashes = []
        for chosen in np.array_split(starts, len(starts) * self.block // _TOKENS_AT_ONCE + 1):
            blocks = ids[chosen[:, None] + np.arange(self.block)]
            hashes.append(blocks @ self._powers[: self.block])
        return np.concatenate(hashes)
