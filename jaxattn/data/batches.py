"""Packs a stream into sequences. Every token is a target exactly once, predicted from its own document alone.

A sequence's *number* says which stretch of the stream it holds, and a token's *place* is its index in the stream. Where
documents get an end token, those have places too.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxattn.data.token_cache import Stream
from jaxattn.data.tokenizer import Starts
from jaxattn.model.batch import Batch
from jaxattn.tasks.task import Examples


@dataclasses.dataclass(frozen=True)
class Sequences:
    """Cuts a stream into numbered sequences of one length, and reads any of them as a batch.

    For a synthetic task or a mix, the constructor returns the subclass that suits the stream.
    """

    stream: Stream
    length: int
    start_token: int
    packed: bool = True  # otherwise a sequence counts as one document, whatever it holds
    starts: Starts = "documents"
    drawn: Mapping[str, int] = dataclasses.field(default_factory=dict)  # how many earlier stages took, by `key`
    end_tokens: tuple[int, ...] = ()  # the first follows each document, so that a model learns to stop

    def __new__(cls, stream: Stream, *_: Any, **__: Any) -> "Sequences":
        if stream.examples:
            return super().__new__(_ExampleSequences)
        if stream.mix:
            return super().__new__(_MixedSequences)
        return super().__new__(cls)

    def __len__(self) -> int:
        return self._sequences_for(self._size)

    @property
    def key(self) -> str:
        """Returns a string that is equal for two instances in which each number means the same sequence."""
        key = f"{self.stream.digest}/{self.length}"
        return f"{key}/ended" if self.end_tokens else key

    @functools.cached_property
    def parts(self) -> list["Sequences"]:
        """Returns the sequences of each source."""
        if not self.stream.mix:
            return [self]
        return [
            Sequences(stream, self.length, self.start_token, self.packed, self.starts, self.drawn, self.end_tokens)
            for _, stream in self.stream.mix
        ]

    @property
    def shares(self) -> dict[str, float]:
        """Returns each source's share of the tokens, by its `key`."""
        return {part.key: share for part, (share, _) in zip(self.parts, self.stream.parts, strict=True)}

    @property
    def ahead(self) -> int:
        """Returns how many places further on each target lies: 1 if there is no start token, and otherwise 0."""
        return 1 if self.starts == "nothing" else 0

    def with_end_tokens(self, end_tokens: tuple[int, ...]) -> "Sequences":
        """Returns sequences to train on. Held-out text has no end tokens, so that a score is of the text alone."""
        return dataclasses.replace(self, end_tokens=end_tokens)

    def read(self, numbers: Int[np.ndarray, " batch"]) -> Batch:
        """Returns the sequences with those numbers."""
        places, documents, is_real = self._locate(numbers)
        document_starts = self._document_starts

        if self.ahead:  # a token is an input, and the next one is its target, unless that starts a document
            inputs = self._ids_at(places)
            target_places = (places + 1) % self._size
            has_target = document_starts[self._documents_at(target_places)] != target_places
        else:  # a token is a target, and its input is the token before it, or the start token
            starts_document = document_starts[documents] == places
            inputs = np.where(starts_document, self.start_token, self._ids_at(np.maximum(places - 1, 0)))
            target_places = places
            has_target = np.ones_like(is_real)
        if self.starts == "documents and sequences":
            inputs[:, 0] = self.start_token

        is_scored = has_target & self._is_scored(target_places)
        targets = np.where(is_scored, self._ids_at(target_places), -1)
        segments = documents - documents[:, :1] if self.packed else 0
        segment_ids = np.where(is_real, segments, -1).astype(np.int32)
        return Batch(inputs, targets, segment_ids)

    def positions(self, numbers: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " tokens"]:
        """Returns each real token's position in the part of its document that its sequence holds."""
        places, documents, is_real = self._locate(numbers)
        segment_starts = places[:, :1]
        if self.packed:
            segment_starts = np.maximum(self._document_starts[documents], segment_starts)
        return (places - segment_starts)[is_real]

    def position_counts(self, numbers: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " length"]:
        """Returns a histogram of `positions`, at a cost that grows with the documents and not with the tokens."""
        begins = numbers.astype(np.int64) * self.length
        ends = np.minimum(begins + self.length, self._size)
        boundaries = self._document_starts if self.packed else self._document_starts[:0]
        firsts = boundaries.searchsorted(begins, "right")
        lasts = boundaries.searchsorted(ends)
        segment_sizes = [
            np.diff([begin, *boundaries[first:last], end])
            for begin, end, first, last in zip(begins, ends, firsts, lasts, strict=True)
        ]
        # Position p occurs once in every segment that has more than p tokens.
        segments_by_size = np.bincount(np.concatenate(segment_sizes), minlength=self.length + 1)[1:]
        return segments_by_size[::-1].cumsum()[::-1]

    def target_bytes(self, numbers: Int[np.ndarray, " batch"]) -> Int[np.ndarray, "batch time"]:
        """Returns how many bytes of text each target stands for."""
        target_places = (self._places(numbers) + self.ahead) % self._size
        indices, is_end = self._in_stream(target_places)
        return np.where(is_end, 0, self.stream.tokens["bytes"][indices])

    def of_step(self, seed: int, step: int, batch: int) -> Int[np.ndarray, " batch"]:
        """Returns the numbers of the sequences that a training step takes."""
        return self._draw(seed, step * batch, (step + 1) * batch)

    def sample(self, tokens: int | None) -> Int[np.ndarray, " sequences"]:
        """Returns the numbers of evenly spread sequences that hold about that many tokens.

        Sequences with nothing to score are left out. With `tokens=None`, it returns all the others.
        """
        numbers = self._with_scored_tokens()
        count = len(numbers)
        if tokens is not None:
            count = min(count, self._sequences_for(tokens))
        return numbers[np.arange(count) * len(numbers) // count]

    def _draw(self, seed: int, begin: int, end: int) -> Int[np.ndarray, " batch"]:
        """Returns a slice of the order of training. Each pass over the data takes every sequence once, reshuffled."""
        draws = self.drawn.get(self.key, 0) + np.arange(begin, end)
        passes, indices = np.divmod(draws, len(self))
        numbers = np.empty_like(indices)
        for pass_number in np.unique(passes):
            in_pass = passes == pass_number
            numbers[in_pass] = _shuffled(seed, int(pass_number), len(self))[indices[in_pass]]
        return numbers

    def _with_scored_tokens(self) -> Int[np.ndarray, " sequences"]:
        """Returns the numbers of the sequences that don't lie wholly inside an unscored passage."""
        numbers = np.arange(len(self))
        edges = self.stream.unscored
        if len(edges) == 0:
            return numbers
        first_places = numbers * self.length
        last_places = np.minimum(first_places + self.length, len(self.stream.tokens)) - 1
        crosses_edge = edges.searchsorted(first_places, "right") != edges.searchsorted(last_places, "right")
        return numbers[self.stream.is_scored(first_places) | crosses_edge]

    def _sequences_for(self, tokens: int) -> int:
        """Returns how many sequences it takes to hold that many tokens."""
        return (tokens + self.length - 1) // self.length

    def _places(self, numbers: Int[np.ndarray, " batch"]) -> Int[np.ndarray, "batch time"]:
        return numbers.astype(np.int64)[:, None] * self.length + np.arange(self.length)

    def _documents_at(self, places: Int[np.ndarray, "batch time"]) -> Int[np.ndarray, "batch time"]:
        return self._document_starts.searchsorted(places, "right") - 1

    @functools.cached_property
    def _document_starts(self) -> Int[np.ndarray, " documents"]:
        """Returns the place of each document's first token."""
        starts = self.stream.starts
        return starts + np.arange(len(starts)) if self.end_tokens else starts

    @property
    def _size(self) -> int:
        """Returns how many places there are. A document whose end is held out gets no end token."""
        ended_documents = len(self.stream.starts) - self.stream.ends_inside_a_document
        return len(self.stream.tokens) + (ended_documents if self.end_tokens else 0)

    def _in_stream(
        self, places: Int[np.ndarray, "batch time"]
    ) -> tuple[Int[np.ndarray, "batch time"], Bool[np.ndarray, "batch time"]]:
        """Returns each place's index in the stream, and whether it holds an end token, which has the index before."""
        if not self.end_tokens:
            return places, np.zeros_like(places, bool)
        documents = self._documents_at(places)
        indices = places - documents
        is_end = (self._documents_at(places + 1) != documents) | (indices == len(self.stream.tokens))
        return indices - is_end, is_end

    def _ids_at(self, places: Int[np.ndarray, "batch time"]) -> Int[np.ndarray, "batch time"]:
        indices, is_end = self._in_stream(places)
        ids = self.stream.tokens["id"][indices].astype(np.int32)
        if self.end_tokens:
            ids[is_end] = self.end_tokens[0]
        return ids

    def _is_scored(self, places: Int[np.ndarray, "batch time"]) -> Bool[np.ndarray, "batch time"]:
        """Says which places are targets. An end token is none if its document has its own, as a conversation does."""
        indices, is_end = self._in_stream(places)
        is_scored = self.stream.is_scored(indices)
        # A chat template may put a line end after its last end token.
        first = self.stream.starts[self._documents_at(places[is_end])]
        last_two = np.maximum(indices[is_end] - np.arange(2)[:, None], first)
        has_ended = np.isin(self.stream.tokens["id"][last_two], self.end_tokens).any(axis=0)
        is_scored[is_end] &= ~has_ended
        return is_scored

    def _locate(
        self, numbers: Int[np.ndarray, " batch"]
    ) -> tuple[Int[np.ndarray, "batch time"], Int[np.ndarray, "batch time"], Bool[np.ndarray, "batch time"]]:
        """Returns each token's place, its document, and whether it is real, and not padding past the stream's end."""
        places = self._places(numbers)
        is_real = places < self._size
        places = np.minimum(places, self._size - 1)
        return places, self._documents_at(places), is_real


class _ExampleSequences(Sequences):
    """Holds one whole example of a synthetic task in each sequence."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.read(np.arange(len(self._examples.tasks)))  # refuses a length that doesn't suit the task

    @property
    def _examples(self) -> Examples:
        assert self.stream.examples
        return self.stream.examples

    def __len__(self) -> int:
        return len(self._examples)

    def read(self, numbers: Int[np.ndarray, " batch"]) -> Batch:
        inputs, targets = self._examples.make(numbers, self.length)
        return Batch(inputs, targets, np.zeros_like(inputs))

    def positions(self, numbers: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " tokens"]:
        return np.tile(np.arange(self.length), len(numbers))

    def position_counts(self, numbers: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " length"]:
        return np.full(self.length, len(numbers))

    def target_bytes(self, numbers: Int[np.ndarray, " batch"]) -> Int[np.ndarray, "batch time"]:
        """Counts an answer as one byte."""
        return np.ones((len(numbers), self.length), int)

    def sample(self, tokens: int | None) -> Int[np.ndarray, " sequences"]:
        if tokens is None:
            return np.arange(len(self))
        return np.arange(min(len(self), self._sequences_for(tokens)))

    def _draw(self, seed: int, begin: int, end: int) -> Int[np.ndarray, " batch"]:
        """Gives fresh examples at every step, and for every seed."""
        return (seed << 30) + self.drawn.get(self.key, 0) + np.arange(begin, end)


class _MixedSequences(Sequences):
    """Takes each sequence from one source of a mix. The sources' sequences are numbered one source after another."""

    @functools.cached_property
    def _offsets(self) -> Int[np.ndarray, " sources_and_one"]:
        """Returns the number of each source's first sequence, and then the count of all."""
        return np.cumsum([0, *map(len, self.parts)])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def read(self, numbers: Int[np.ndarray, " batch"]) -> Batch:
        batches = [part.read(part_numbers) for part, part_numbers in self._by_source(numbers)]
        return Batch(*(np.concatenate(arrays) for arrays in zip(*batches, strict=True)))

    def positions(self, numbers: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " tokens"]:
        return np.concatenate([part.positions(part_numbers) for part, part_numbers in self._by_source(numbers)])

    def position_counts(self, numbers: Int[np.ndarray, " batch"]) -> Int[np.ndarray, " length"]:
        return np.sum([part.position_counts(part_numbers) for part, part_numbers in self._by_source(numbers)], axis=0)

    def target_bytes(self, numbers: Int[np.ndarray, " batch"]) -> Int[np.ndarray, "batch time"]:
        return np.concatenate([part.target_bytes(part_numbers) for part, part_numbers in self._by_source(numbers)])

    def sample(self, tokens: int | None) -> Int[np.ndarray, " sequences"]:
        """Samples the sources in the mix's shares, as far as each one reaches."""
        samples = []
        for part in self.parts:
            part_tokens = None if tokens is None else math.ceil(tokens * self.shares[part.key])
            samples.append(part.sample(part_tokens))
        return self._renumbered(samples)

    def _draw(self, seed: int, begin: int, end: int) -> Int[np.ndarray, " batch"]:
        begins = apportion(self.shares, begin)
        ends = apportion(self.shares, end)
        return self._renumbered([part._draw(seed, begins[part.key], ends[part.key]) for part in self.parts])

    def _by_source(self, numbers: Int[np.ndarray, " batch"]) -> Iterator[tuple[Sequences, Int[np.ndarray, " some"]]]:
        """Yields each group of neighbours that share a source: the source's sequences, and their numbers in it."""
        if len(numbers) == 0:
            yield self.parts[0], numbers
            return
        sources = self._offsets.searchsorted(numbers, "right") - 1
        changes = np.flatnonzero(np.diff(sources)) + 1
        for begin, end in itertools.pairwise([0, *changes, len(numbers)]):
            source = sources[begin]
            yield self.parts[source], numbers[begin:end] - self._offsets[source]

    def _renumbered(self, numbers_by_source: list[Int[np.ndarray, " _some"]]) -> Int[np.ndarray, " sequences"]:
        """Turns numbers within each source into numbers within the mix."""
        offsets = self._offsets[:-1]
        return np.concatenate([offset + numbers for offset, numbers in zip(offsets, numbers_by_source, strict=True)])


def apportion(shares: Mapping[str, float], count: int) -> dict[str, int]:
    """Returns how many of the first `count` sequences each source gives. One more sequence adds one to one source."""
    counts = {}
    count_left = count
    share_left = sum(map(Fraction, shares.values()))
    for key, share in shares.items():
        exact_count = count_left * Fraction(share) / share_left
        counts[key] = math.floor(exact_count + Fraction(1, 2))
        count_left -= counts[key]
        share_left -= Fraction(share)
    return counts


@functools.lru_cache(maxsize=32)
def _shuffled(seed: int, pass_number: int, count: int) -> Int[np.ndarray, " sequences"]:
    # NumPy promises that this generator, unlike its default, gives the same numbers in every release.
    return np.random.RandomState([seed, pass_number]).permutation(count)
