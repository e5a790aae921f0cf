"""Which tokens of a text are scored, and what the model reads before each."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxattn.data.batches import Sequences
from jaxattn.errors import InputError
from jaxattn.model.batch import Batch

PerToken = Int[np.ndarray, "batch time"]


class Passage(NamedTuple):
    """A batch to score, with what is needed to sum its losses by position and by byte."""

    batch: Batch
    positions: PerToken  # of each target, in the part of its document that its sequence holds
    sizes: PerToken  # each target's bytes


@dataclasses.dataclass(frozen=True)
class EvalSubset:
    """The sequences of a text that are scored.

    Whatever the start token does, sequence number `n` has the text from token `n * length` on.
    """

    sequences: Sequences
    most_tokens: int | None = None  # an even sample of about this many
    first: int | None = None  # or the first so many
    score_from: int = 0  # a sequence's earlier tokens are only read

    def __post_init__(self) -> None:
        if self.most_tokens and self.first:
            raise InputError("--tokens and --sequences both choose what to score; give only one")
        length = self.sequences.length
        if self.score_from >= length:
            raise InputError(f"--score-from {self.score_from} leaves none of a sequence's {length} tokens")

    @property
    def chosen(self) -> Int[np.ndarray, " sequences"]:
        """Returns the numbers of the sequences."""
        if self.first:
            return np.arange(min(self.first, len(self.sequences)))
        return self.sequences.sample(self.most_tokens)

    @property
    def first_column(self) -> int:
        """Returns the first column of a batch that can have a target."""
        return max(0, self.score_from - self.sequences.ahead)

    def passages(self, batch: int) -> Iterator[Passage]:
        """Yields the chosen sequences, `batch` at a time. A batch with nothing to score is skipped."""
        chosen = self.chosen
        has_scored_any = False
        for numbers in np.split(chosen, range(batch, len(chosen), batch)):
            passage = self._read(numbers)
            if passage.batch.scored.any():
                has_scored_any = True
                yield passage
        if not has_scored_any:
            raise InputError(f"nothing to score: no sequence has a token to predict from place {self.score_from} on")

    def _read(self, numbers: Int[np.ndarray, " batch"]) -> Passage:
        inputs, targets, segment_ids = self.sequences.read(numbers)
        length = self.sequences.length
        ahead = self.sequences.ahead
        columns = np.arange(length)
        places_of_targets = (columns + ahead) % length
        targets = np.where(places_of_targets >= self.score_from, targets, -1)

        starts_a_document = segment_ids != np.roll(segment_ids, 1, axis=1)
        document_starts = np.maximum.accumulate(np.where(starts_a_document, columns, 0), axis=1)
        positions = columns - document_starts + ahead
        return Passage(Batch(inputs, targets, segment_ids), positions, self.sequences.target_bytes(numbers))
