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
    batch: Batch
    positions: PerToken  # of each target, in the part of its document that its sequence holds
    sizes: PerToken  # each target's bytes


@dataclasses.dataclass(frozen=True)
class EvalSubset:
    """Some of the sequences. Whatever the start token does, number `n` has the text from token `n * length` on."""

    sequences: Sequences
    most_tokens: int | None = None  # an even sample of about this many
    first: int | None = None  # or the first so many
    score_from: int = 0  # a sequence's earlier tokens are only read

    def __post_init__(self) -> None:
        if self.most_tokens and self.first:
            raise InputError("--tokens and --sequences both choose what to score; give only one")
        if self.score_from >= (length := self.sequences.length):
            raise InputError(f"--score-from {self.score_from} leaves none of a sequence's {length} tokens")

    @property
    def chosen(self) -> Int[np.ndarray, " sequences"]:
        if self.first:
            return np.arange(min(self.first, len(self.sequences)))
        return self.sequences.sample(self.most_tokens)

    @property
    def first_column(self) -> int:
        """No earlier one has a target."""
        return max(0, self.score_from - self.sequences.ahead)

    def passages(self, batch: int) -> Iterator[Passage]:
        chosen, scored = self.chosen, False
        for numbers in np.split(chosen, range(batch, len(chosen), batch)):
            if (passage := self._read(numbers)).batch.scored.any():
                scored = True
                yield passage
        if not scored:
            raise InputError(f"nothing to score: no sequence has a token to predict from place {self.score_from} on")

    def _read(self, numbers: Int[np.ndarray, " batch"]) -> Passage:
        inputs, targets, segment_ids = self.sequences.read(numbers)
        length, ahead = self.sequences.length, self.sequences.ahead
        columns, sizes = np.arange(length), self.sequences.target_bytes(numbers)
        targets = np.where((columns + ahead) % length >= self.score_from, targets, -1)
        begins = np.maximum.accumulate(columns * (segment_ids != np.roll(segment_ids, 1, axis=1)), axis=1)
        return Passage(Batch(inputs, targets, segment_ids), columns - begins + ahead, sizes)
