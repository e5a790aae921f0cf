"""Masks and ring caches, against their definitions, on inputs that hypothesis chooses."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxattn import ops
from tests.models import random_tokens, relative_error, tiny_model

quick = settings(max_examples=40, derandomize=True, database=None, deadline=None)
LENGTH = 40
# Each is compiled once, so that hypothesis can vary the rest freely.
PATTERNS = [{"window": None}, {"window": 5, "sink_tokens": 2, "global_every": 7}]


@functools.cache
def weights_under(number):
    zeros, identity = np.zeros((1, LENGTH, 1, 1), np.float32), np.eye(LENGTH, dtype=np.float32)[None, :, None]
    return jax.jit(lambda ids: ops.attention(zeros, zeros, identity, segment_ids=ids, **PATTERNS[number])[0, :, 0])


@quick
@given(st.lists(st.tuples(st.integers(-1, 2), st.integers(1, 25)), min_size=1), st.sampled_from(range(len(PATTERNS))))
def test_a_query_sees_what_the_definition_says(runs, number):
    ids, pattern = np.resize(np.repeat(*zip(*runs, strict=True)), LENGTH).astype(np.int32), PATTERNS[number]
    expected, start = np.zeros((LENGTH, LENGTH), bool), 0
    for i in range(LENGTH):
        start = start if i and ids[i] == ids[i - 1] else i
        for j in range(start, i + 1):
            lasts = pattern["window"] is None or j - start < 2 or (j - start) % 7 == 0
            expected[i, j] = ids[i] >= 0 and (lasts or i - j < pattern["window"])
    np.testing.assert_array_equal(weights_under(number)(ids[None]) > 0, expected)


@functools.cache
def streaming():
    model, tokens = tiny_model("streaming", "mixers.local.sink_tokens=2"), random_tokens(1, LENGTH)
    return model, tokens[0], np.asarray(model(tokens))[0]


@pytest.mark.slow
@quick
@given(st.lists(st.just([True]) | st.lists(st.booleans(), min_size=7, max_size=7), min_size=1, max_size=5))
def test_a_ring_gives_the_full_pass_in_any_pieces_with_any_padding(masks):
    model, tokens, whole = streaming()
    cache, done = model.init_cache(1, 6), 0
    for mask in map(np.array, masks):
        places = done + mask.cumsum() - mask
        logits, cache = model.extend(np.where(mask, tokens[places], 9)[None], cache, mask[None])
        done += mask.sum()
        assert not mask.any() or relative_error(np.asarray(logits)[0, mask], whole[places[mask]]) < 1e-5
    assert cache.lengths.tolist() == [done]
