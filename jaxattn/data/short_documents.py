"""Finds short documents that two texts share, whatever their whitespace.

The same records are often saved as JSON Lines, as the lines of one file, or as a file each. That changes the whitespace
around them, and with it their first and last tokens. So documents, and runs of whole lines, are compared by a hash
of their text without its whitespace.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt64

from jaxattn.data.token_cache import Stream
from jaxattn.data.tokenizer import Tokenizer

HASH_BASE = 0x9E3779B97F4A7C15  # odd, so it has an inverse modulo 2**64

_MODULUS = 1 << 64
_TOKENS_AT_ONCE = 1 << 17
_MOST_LINES = 16


class Spans(NamedTuple):
    """Lists stretches of a stream's tokens."""

    begins: Int[np.ndarray, " spans"]
    ends: Int[np.ndarray, " spans"]
    hashes: UInt64[np.ndarray, " spans"]
    sizes: Int[np.ndarray, " spans"]  # in bytes, without whitespace

    @classmethod
    def joined(cls, batches: Iterable["Spans"]) -> "Spans":
        empty = cls(np.arange(0), np.arange(0), np.zeros(0, np.uint64), np.arange(0))
        return cls(*(np.concatenate(columns) for columns in zip(empty, *batches, strict=True)))

    def only(self, is_kept: Bool[np.ndarray, " spans"]) -> "Spans":
        return Spans(*(column[is_kept] for column in self))


def find_reformatted(
    streams: Sequence[Stream], others: Sequence[Stream], tokenizer: Tokenizer, longest: int, least_size: float
) -> list[Spans]:
    """Returns, for each stream, the text that `others` have too, and that is a whole document on at least one side.

    Args:
        longest: The most tokens that such a document has.
        least_size: The bytes, without whitespace, from which it also counts as some lines of a longer document. A
            shorter one, such as "Yes.", could stand there by chance.
    """
    if all(stream.sizes.min() > longest for stream in (*streams, *others)):
        return [Spans.joined([]) for _ in streams]
    hasher = _LineHasher(tokenizer, longest, least_size)
    our_documents = _HashSet(batch for stream in streams for batch in hasher.short_documents(stream))
    their_documents = _HashSet(batch for other in others for batch in hasher.short_documents(other))
    # Their text may be large, so only the lines that match are kept.
    their_lines = _HashSet([])
    if our_documents:
        their_lines = _HashSet(our_documents.among(batch) for other in others for batch in hasher.runs_of_lines(other))

    found = []
    for stream in streams:
        batches = []
        for documents in hasher.short_documents(stream):
            batches += [their_documents.among(documents), their_lines.among(documents)]
        if their_documents:
            batches += [their_documents.among(lines) for lines in hasher.runs_of_lines(stream)]
        found.append(Spans.joined(batches))
    return found


class _HashSet:
    """Keeps the hashes of some spans, in 8 bytes each."""

    def __init__(self, batches: Iterable[Spans]) -> None:
        self._hashes = np.concatenate([np.zeros(0, np.uint64), *(spans.hashes for spans in batches)])
        self._hashes.sort()

    def __len__(self) -> int:
        return len(self._hashes)

    def among(self, spans: Spans) -> Spans:
        """Returns the spans whose hashes it has."""
        if not self:
            return Spans.joined([])
        places = self._hashes.searchsorted(spans.hashes).clip(max=len(self) - 1)
        return spans.only(self._hashes[places] == spans.hashes)


class _LineHasher:
    """Hashes a text to the sum of each byte times a power of the base, which is built up from its tokens' own sums."""

    def __init__(self, tokenizer: Tokenizer, longest: int, least_size: float) -> None:
        self._longest = longest
        self._least_size = least_size
        texts = tokenizer.bytes_of_each_token()
        self._ends_a_line = np.array([b"\n" in text or b"\r" in text for text in texts])
        texts = [b"".join(text.split()) for text in texts]
        self._sizes = np.array([len(text) for text in texts])
        self._hashes = np.array([_hash_of(text) for text in texts], np.uint64)
        self._powers = np.uint64(HASH_BASE) ** self._sizes.astype(np.uint64)
        self._inverse_powers = np.uint64(pow(HASH_BASE, -1, _MODULUS)) ** self._sizes.astype(np.uint64)

    def short_documents(self, stream: Stream) -> Iterator[Spans]:
        """Yields, in batches, the documents that are neither too long nor blank."""
        for first in range(0, len(stream.tokens), _TOKENS_AT_ONCE):
            edges = _document_edges(stream, first, first + _TOKENS_AT_ONCE + self._longest)
            begins = edges[:-1]
            ends = edges[1:]
            is_short = ends - begins <= self._longest
            if is_short.any():
                documents = self._spans(stream, begins[is_short], ends[is_short])
                yield documents.only(documents.sizes > 0)

    def runs_of_lines(self, stream: Stream) -> Iterator[Spans]:
        """Yields, in batches, all runs of a few lines of one document that are neither too long nor too short."""
        for first in range(0, len(stream.tokens), _TOKENS_AT_ONCE):
            last = first + _TOKENS_AT_ONCE + self._longest
            document_edges = _document_edges(stream, first, last)
            line_ends = first + 1 + np.flatnonzero(self._ends_a_line[stream.tokens["id"][first:last]])
            edges = np.union1d(document_edges, line_ends)
            documents = document_edges.searchsorted(edges, "right")  # the one that goes on from each edge

            begins = []
            ends = []
            for lines in range(1, _MOST_LINES + 1):
                is_short = edges[lines:] - edges[:-lines] <= self._longest
                is_in_one_document = documents[:-lines] == documents[lines - 1 : -1]
                begins.append(edges[:-lines][is_short & is_in_one_document])
                ends.append(edges[lines:][is_short & is_in_one_document])
            if any(map(len, begins)):
                runs = self._spans(stream, np.concatenate(begins), np.concatenate(ends))
                yield runs.only(runs.sizes >= self._least_size)

    def _spans(self, stream: Stream, begins: Int[np.ndarray, " spans"], ends: Int[np.ndarray, " spans"]) -> Spans:
        first = begins.min()
        ids = stream.tokens["id"][first : ends.max()].astype(np.intp)
        # Each of these has one more entry than `ids`, and covers the tokens before a place.
        size_before = np.cumulative_sum(self._sizes[ids], include_initial=True)
        power_before = np.cumulative_prod(self._powers[ids], include_initial=True)
        inverse_before = np.cumulative_prod(self._inverse_powers[ids], include_initial=True)
        hash_before = np.cumulative_sum(self._hashes[ids] * power_before[:-1], include_initial=True)

        left = begins - first
        right = ends - first
        hashes = (hash_before[right] - hash_before[left]) * inverse_before[left]
        return Spans(begins, ends, hashes, size_before[right] - size_before[left])


def _hash_of(text: bytes) -> int:
    total = 0
    for byte in reversed(text):
        total = (total + byte + 1) * HASH_BASE % _MODULUS  # with the 1, a zero byte counts too
    return total


def _document_edges(stream: Stream, first: int, last: int) -> Int[np.ndarray, " edges"]:
    """Returns the places from `first` to `last` at which a document begins or ends."""
    edges = stream.starts[stream.starts.searchsorted(first) : stream.starts.searchsorted(last, "right")]
    if last >= len(stream.tokens):
        return np.append(edges, len(stream.tokens))
    return edges
