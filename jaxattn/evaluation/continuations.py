"""How likely a model finds given answers to given prompts."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxattn.evaluation.score import Scorer
from jaxattn.model.batch import Batch
from jaxattn.model.decoder import Weights

# A prompt of at least one token, and its answer.
Pair = tuple[Sequence[int], Sequence[int]]


class Likelihood(NamedTuple):
    log_likelihood: float  # in nats
    greedy: bool  # whether greedy decoding gives the answer


def likelihoods(scorer: Scorer, weights: Weights, pairs: Sequence[Pair], length: int = 0) -> list[Likelihood]:
    """Returns how likely each pair's answer is after its prompt. An empty answer is certain.

    The pairs are packed as documents, to `length` or the longest pair's, so that one compiled shape serves all.
    """
    assert scorer.packed
    sizes = {}
    for number, (prompt, answer) in enumerate(pairs):
        if len(answer):
            sizes[number] = len(prompt) + len(answer) - 1  # the last token is only a target
    length = max([length, *sizes.values()])

    weights = scorer.placed(weights)
    nats = np.zeros(len(pairs))
    misses = np.zeros(len(pairs))
    for sequences in itertools.batched(_pack(sizes, length), scorer.batch):
        batch = _batch_of(pairs, sequences, length)
        losses, hits = scorer.tokens(weights, batch)
        pair_numbers = batch.segment_ids[batch.scored]
        np.add.at(nats, pair_numbers, losses[batch.scored])
        np.add.at(misses, pair_numbers, ~hits[batch.scored])
    return [Likelihood(-float(loss), greedy=not missed) for loss, missed in zip(nats, misses, strict=True)]


def _pack(sizes: dict[int, int], length: int) -> list[list[int]]:
    """Fills sequences of `length` tokens with pairs, the longest first. Returns the pairs' numbers in each."""
    sequences: list[list[int]] = []
    room = 0
    for number in sorted(sizes, key=lambda number: sizes[number], reverse=True):
        if not sequences or sizes[number] > room:
            sequences.append([])
            room = length
        sequences[-1].append(number)
        room -= sizes[number]
    return sequences


def _batch_of(pairs: Sequence[Pair], sequences: Sequence[list[int]], length: int) -> Batch:
    """Lays out the packed pairs, with only their answers as targets. A pair's segment id is its number."""
    inputs, targets, segment_ids = np.full((3, len(sequences), length), -1, np.int32)
    for row, numbers in enumerate(sequences):
        begin = 0
        for number in numbers:
            prompt, answer = pairs[number]
            end = begin + len(prompt) + len(answer) - 1
            inputs[row, begin:end] = [*prompt, *answer[:-1]]
            targets[row, end - len(answer) : end] = answer
            segment_ids[row, begin:end] = number
            begin = end
    return Batch(inputs, targets, segment_ids)
