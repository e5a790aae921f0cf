"""`init_cache` and `extend` of whole models. Each mixer's own are in tests/layers/test_conformance.py."""

import functools

import jax
import numpy as np
import pytest

from jaxattn.cli.arguments import parse_overrides
from jaxattn.config import presets
from jaxattn.config.run import read_run_config
from jaxattn.errors import InputError
from jaxattn.model.cost import cost
from jaxattn.model.decoder import Model
from tests.models import KINDS, random_tokens, relative_error, tiny_model

ARCHITECTURES = presets.preset_names("architecture")
# Between them they have every kind of cache, and a local layer first.
PATTERNS = ["local-global", pytest.param("every other kind", marks=pytest.mark.slow)]


@functools.cache
def subject(name):
    """A model, its tokens, and the full pass's logits. A fault in any one layer reaches those."""
    if name in ARCHITECTURES:
        model = tiny_model(name)
    else:
        others = [kind for kind in KINDS if kind != "attention"]
        mixers = [f"mixers.{kind}.kind={kind}" for kind in others]
        lasting = "mixers.window.sink_tokens=2", "mixers.window.global_every=5"
        model = tiny_model(
            "full", *mixers, *lasting, f"pattern={others}", "architecture=none", f"model.depth={len(others)}"
        )
    return model, (tokens := random_tokens(2, 41)), np.asarray(model(tokens))


def lowered_after_a_draft(model, tokens):
    """Returns the cache after 16 tokens, whose lengths say that one sequence has 12 of them."""
    _, cache = model.extend(tokens[:, :16], model.init_cache(2, 48))
    return cache.replace(lengths=cache.lengths - np.int32([4, 0]))


@pytest.mark.parametrize("name", ["full", pytest.param("glm-5.2", marks=pytest.mark.slow)])
def test_lowering_the_lengths_takes_tokens_back_where_each_has_its_own_slot(name):
    model, tokens, expected = subject(name)
    lowered = lowered_after_a_draft(model, np.where(np.arange(41) < [[12], [16]], tokens, 0))
    logits, cache = model.extend(np.stack([tokens[0, 12:28], tokens[1, 16:32]]), lowered)
    assert relative_error(logits, np.stack([expected[0, 12:28], expected[1, 16:32]])) < 1e-4
    assert cache.lengths.tolist() == [28, 32]
    with pytest.raises(InputError, match=r"from \[28, 32\] to \[29, 33\], but they can only be lowered"):
        model.extend(tokens[:, :1], cache.replace(lengths=cache.lengths + 1))


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [("local-global",), ("full", "mixers.global.canon_taps=2")], ids=str)
def test_lowering_the_lengths_is_refused_for_any_other_model(overrides):
    model, tokens = tiny_model(*overrides), random_tokens(2, 16)
    cache = lowered_after_a_draft(model, tokens)
    with pytest.raises(InputError, match="can't give tokens back; to roll back, keep the earlier cache"):
        model.extend(tokens, cache)
    extend = jax.jit(Model.extend)
    for _ in range(2):
        logits, cache = extend(model, tokens, cache)
        assert np.isnan(logits[0]).all() and np.isfinite(logits[1]).all()


def in_pieces(model, tokens, sizes, cache=None, mask=None):
    cache, logits = cache or model.init_cache(*tokens.shape), []
    for end, size in zip(np.cumsum(sizes), sizes, strict=True):
        piece = np.s_[:, end - size : end]
        out, cache = model.extend(tokens[piece], cache, None if mask is None else mask[piece])
        logits.append(out)
    return np.concatenate(logits, axis=1), cache


@pytest.mark.parametrize("name", PATTERNS)
def test_any_pieces_give_the_full_pass(name):
    """With a local first layer of window 4, this also decodes far past what that layer holds."""
    model, tokens, whole = subject(name)
    logits, cache = in_pieces(model, tokens, [1, 2, 5] + [1] * 13 + [5] * 4)
    assert relative_error(logits, whole) < 1e-4
    assert cache.lengths.tolist() == [41, 41]


@pytest.mark.parametrize("name", PATTERNS)
def test_padding_anywhere_changes_nothing(name):
    model, tokens, whole = subject(name)
    mask = np.ones((2, 45), bool)
    mask[0, :4] = mask[1, [5, 7, 8, 44]] = False
    padded = np.full(mask.shape, -1, np.int32)
    padded[mask] = tokens.ravel()
    logits, cache = in_pieces(model, padded, [1, 2, 2] + [5] * 8, model.init_cache(2, 41), mask)
    assert relative_error(logits[mask].reshape(2, 41, -1), whole) < 1e-4
    assert not logits[~mask].any()
    assert cache.lengths.tolist() == [41, 41]


@pytest.mark.slow
def test_last_only_takes_each_rows_last_real_token():
    model, tokens = tiny_model("full"), random_tokens(3, 5)
    mask = np.array([[0, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 0, 0, 0]])
    every, _ = model.extend(tokens, model.init_cache(3, 4), mask)
    last, _ = model.extend(tokens, model.init_cache(3, 4), mask, last_only=True)
    assert relative_error(last, np.asarray(every)[[0, 1, 2], [4, 1, 0], None]) < 1e-6


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_real_bytes_equal_the_formula(architecture):
    model = Model.abstract(
        read_run_config(architecture, parse_overrides(["model.vocab_size=256", "model.dtype=bfloat16"]))
    )
    for length in (5, 35, 1000):
        layers = jax.eval_shape(lambda length=length: model.init_cache(3, length)).layers
        real = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(layers) if leaf.ndim > 1)  # not lengths
        assert real == 3 * cost(model, length, 0).cache_bytes


@pytest.mark.slow
def test_running_past_the_end_raises_or_gives_nan():
    model, tokens, whole = subject("local-global")
    _, cache = model.extend(tokens[:, :5], model.init_cache(2, 7))
    with pytest.raises(InputError, match="10 tokens, but the cache has max_length=7"):
        model.extend(tokens[:, 5:10], cache)
    logits, cache = jax.jit(Model.extend)(model, tokens[:, 5:10], cache)
    assert relative_error(logits[:, :2], whole[:, 5:7]) < 1e-4
    assert np.isnan(logits[:, 2:]).all()
    assert np.isnan(jax.jit(Model.extend)(model, tokens[:, 10:15], cache)[0]).all()


@pytest.mark.slow
def test_caches_of_fixed_size_run_on():
    model, tokens = tiny_model("deltanet-window", "mixers.local.sink_tokens=2"), random_tokens(1, 40)
    logits, _ = in_pieces(model, tokens, [5] * 8, model.init_cache(1, 6))
    assert relative_error(logits, model(tokens)) < 1e-4
    assert model.init_cache(1, 5).max_length == 5  # one slot short of the sinks and the window


def test_a_cache_for_another_batch_is_refused():
    model = tiny_model("full")
    with pytest.raises(ValueError, match="batch"):
        model.extend(random_tokens(2, 3), model.init_cache(1, 8))


@pytest.mark.slow
def test_canon_layers_keep_documents_apart_and_decode_from_their_cache():
    model, tokens = tiny_model("full", "model.canon_taps=4"), random_tokens(1, 12)
    logits = np.asarray(model(tokens))
    pieces, cache = in_pieces(model, tokens, [5, 1, 1, 5])
    assert relative_error(pieces, logits) < 1e-5
    packed = model(np.hstack([tokens[:, :3] + 1, tokens]) % 32, np.array([[0] * 3 + [1] * 12]))
    assert relative_error(packed[:, 3:], logits) < 1e-5
    stored = sum(x.nbytes for x in jax.tree.leaves(cache.layers) if x.dtype == np.float32)
    assert cost(model, 12, 0, entry_bytes=4).cache_bytes == stored
