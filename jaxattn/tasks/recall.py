"""Tasks of recall: a model must give back what it saw earlier in the sequence."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt

from jaxattn.tasks.task import Draws, Task, Tokens, require_at_least

VocabSize = Annotated[int, Field(ge=4, le=1 << 24)]

# Passkey's vocabulary. The ten digits come first.
_DIGITS = 10
_MARKER = 10
_QUESTION = 11
_FIRST_FILLER = 12


class MQAR(Task):
    """Multi-query associative recall (Arora et al., Zoology).

    A sequence starts with pairs of a key and a value. Each key then comes once more, and the model must give its value.
    """

    name = "mqar"

    vocab_size: VocabSize = 8192
    pairs: PositiveInt = 16
    power: float = Field(0.01, gt=0, le=1)
    random_filler: bool = True

    def make(self, length: int, draws: Draws) -> tuple[Tokens, Tokens]:
        pairs = self.pairs
        require_at_least("train.length", length, 4 * pairs, f"data.task.pairs={pairs}")
        require_at_least("data.task.vocab_size", self.vocab_size, 2 * pairs + 2, f"data.task.pairs={pairs}")

        # Keys come from the lower half of the vocabulary, without 0, and values from the upper half.
        half = self.vocab_size // 2
        keys = 1 + draws.distinct(half - 1, pairs)
        values = half + draws.distinct(self.vocab_size - half, pairs)

        # The first to finish a race of exponential clocks are a weighted draw without replacement.
        slot_weights = np.arange(1, length // 2 - pairs + 1) ** (self.power - 1)
        finish_times = -np.log(draws.uniform(len(slot_weights))) / slot_weights
        query_slots = finish_times.argsort(1)[:, :pairs]
        query_positions = 2 * pairs + 2 * query_slots

        inputs = draws.below(self.vocab_size if self.random_filler else 1, length)
        inputs[:, 0 : 2 * pairs : 2] = keys
        inputs[:, 1 : 2 * pairs : 2] = values
        np.put_along_axis(inputs, query_positions, keys, axis=1)
        targets = np.full_like(inputs, -1)
        np.put_along_axis(targets, query_positions, values, axis=1)
        return inputs, targets

    def bits(self, length: int) -> float:
        pair_bits = 2 * math.log2(math.perm(self.vocab_size // 2 - 1, self.pairs))
        if not self.random_filler:
            return pair_bits
        return pair_bits + (length - 3 * self.pairs) * math.log2(self.vocab_size)


class SelectiveCopy(Task):
    """Selective copying.

    Tokens are strewn among blanks (0). A marker (the last id) follows for each, and there the model must give them back
    in order.
    """

    name = "selective-copy"

    vocab_size: VocabSize = 16
    tokens: PositiveInt = 16

    def make(self, length: int, draws: Draws) -> tuple[Tokens, Tokens]:
        count = self.tokens
        require_at_least("train.length", length, 2 * count, f"data.task.tokens={count}")

        marker = self.vocab_size - 1
        tokens = 1 + draws.below(marker - 1, count)
        positions = np.sort(draws.distinct(length - count, count))

        inputs = np.zeros((draws.batch, length), np.int32)
        np.put_along_axis(inputs, positions, tokens, axis=1)
        inputs[:, -count:] = marker
        targets = np.full_like(inputs, -1)
        targets[:, -count:] = tokens
        return inputs, targets

    def bits(self, length: int) -> float:
        token_bits = self.tokens * math.log2(self.vocab_size - 2)
        position_bits = math.log2(math.comb(length - self.tokens, self.tokens))
        return token_bits + position_bits


class Passkey(Task):
    """Passkey retrieval.

    A marker (10) and some digits lie at any depth in random filler (12 up). The sequence ends with a question (11),
    after which the model must give the digits.
    """

    name = "passkey"

    vocab_size: VocabSize = 64
    digits: PositiveInt = 5

    def make(self, length: int, draws: Draws) -> tuple[Tokens, Tokens]:
        count = self.digits
        require_at_least("train.length", length, 2 * count + 1, f"data.task.digits={count}")
        require_at_least("data.task.vocab_size", self.vocab_size, _FIRST_FILLER + 1, "passkey")

        digits = draws.below(_DIGITS, count)
        inputs = _FIRST_FILLER + draws.below(self.vocab_size - _FIRST_FILLER, length)
        depth = draws.below(self._filler_length(length) + 1, 1)

        needle = np.insert(digits, 0, _MARKER, axis=1)
        np.put_along_axis(inputs, depth + np.arange(count + 1), needle, axis=1)
        inputs[:, -count:] = np.insert(digits[:, :-1], 0, _QUESTION, axis=1)
        targets = np.full_like(inputs, -1)
        targets[:, -count:] = digits
        return inputs, targets

    def bits(self, length: int) -> float:
        filler_bits = self._filler_length(length) * math.log2(self.vocab_size - _FIRST_FILLER)
        return self.digits * math.log2(_DIGITS) + filler_bits

    def _filler_length(self, length: int) -> int:
        return length - 2 * self.digits - 1
