"""Parity and permutations, mixed difficulties, and a user's task."""

import itertools
from typing import ClassVar

import numpy as np
import pytest

from jaxattn.errors import InputError
from jaxattn.tasks import TASKS, Task
from tests.tasks.test_recall import examples, sequences_of


def test_parity_counts_ones_and_is_tested_on_its_second_half():
    for inputs, targets in examples("parity", 64, 20):
        assert list(targets) == [sum(inputs[: place + 1]) % 2 for place in range(64)]
    scored = sequences_of("parity", 64, "test").read(np.arange(4)).scored
    assert scored[:, 32:].all() and not scored[:, :32].any()


@pytest.mark.parametrize("items", [3, 5])
def test_a_permutation_follows_its_swaps(items):
    swaps = list(itertools.combinations(range(items), 2))
    orders = list(itertools.permutations(range(items)))
    for inputs, targets in examples("permutation", 40, 10, items=items):
        order = list(range(items))
        for token, target in zip(inputs, targets, strict=True):
            first, second = swaps[token]
            order[first], order[second] = order[second], order[first]
            assert orders[target] == tuple(order)


def test_training_mixes_difficulties_and_the_last_is_held_out():
    def pairs(split):
        sequences = sequences_of("mqar", 64, split, pairs=[2, 4, 16], vocab_size=256, random_filler=False)
        return set(sequences.read(np.arange(12)).scored.sum(1))

    assert (pairs("train"), pairs("test")) == ({2, 4, 16}, {16})


def test_a_user_can_add_a_task():
    class Echo(Task):
        name = "echo"
        vocab_size: int = 16
        delay: int = 3

        def make(self, length, draws):
            inputs = draws.below(self.vocab_size, length)
            return inputs, np.pad(inputs[:, : -self.delay], [(0, 0), (self.delay, 0)], constant_values=-1)

    try:
        for inputs, targets in examples("echo", 32, 5, delay=5):
            assert list(targets[5:]) == list(inputs[:-5])
    finally:
        del TASKS["echo"]


class SizeAsKey(Task):
    vocab_size: int = 4


class SizeAsConstant(Task):
    vocab_size: ClassVar[int] = 4


class SizeAsProperty(Task):
    @property
    def vocab_size(self):
        return 4


@pytest.mark.parametrize("base", [SizeAsKey, SizeAsConstant, SizeAsProperty])
def test_a_token_outside_the_vocabulary_is_refused_however_its_size_is_given(base):
    class TooWide(base):
        name = "too-wide"

        def make(self, length, draws):
            inputs = draws.below(5, length)
            return inputs, inputs

    try:
        with pytest.raises(InputError, match="too-wide made a token outside its vocab_size"):
            list(examples("too-wide", 32, 5))
    finally:
        del TASKS["too-wide"]
