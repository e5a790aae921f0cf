"""Faults that other implementations' layers and caches have had, each with its right result."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

from jaxattn.layers.mixer import MIXERS
from jaxattn.layers.parts import RMSNorm
from jaxattn.layers.rope import Rope
from jaxattn.layers.short_conv import ShortConvolution

EYE = np.eye(2)


def build(kind, weights, fill=0.0, **keys):
    """A mixer of width 2 with the given weights, by dotted name, and `fill` in all the others."""
    keys = {"heads": 1, "head_dim": 2} | ({"window": 4} if kind == "window" else {}) | keys
    structure, state = nnx.split(nnx.eval_shape(lambda: MIXERS[kind](2, **keys, rngs=nnx.Rngs(0))))

    def filled(path, old):
        return old.replace(np.broadcast_to(weights.get(".".join(path), fill), old.shape).astype(np.float32))

    return nnx.merge(structure, nnx.map_state(filled, state))


@jax.jit
def whole(mixer, x):
    return mixer(x[None])[0]


@jax.jit
def extend(mixer, x, cache, count):
    return mixer.extend(x[None], cache, count[None])


def in_pieces(mixer, x, sizes, max_length=None):
    """A piece of several tokens is padded to nine, so that there are only two shapes to compile."""
    cache, outputs = mixer.init_cache(1, max_length or len(x)), []
    for start, size in zip(np.cumsum([0, *sizes]), sizes, strict=False):
        piece = np.pad(x[start : start + size], [(0, 0 if size == 1 else 9 - size), (0, 0)], constant_values=99)
        y, cache = extend(mixer, piece, cache, size)
        outputs.append(np.asarray(y)[0, :size])
    return np.concatenate(outputs)


def ramp(length, first=0):
    return np.arange(first, first + length, dtype=np.float32)[:, None].repeat(2, axis=1)


def test_the_convolution_stops_at_a_documents_start():
    conv = nnx.eval_shape(lambda: ShortConvolution(1, 4, rngs=nnx.Rngs(0)))
    conv.kernel = nnx.Param(jnp.ones((4, 1)))
    out = jax.jit(lambda: conv(jnp.ones((1, 8, 1)), np.array([[0, 0, 0, 0, 0, 1, 1, 1]])))()
    assert out.ravel().tolist() == [1, 2, 3, 4, 4, 1, 2, 3]


@pytest.mark.parametrize(
    "kind", ["mamba2", *(pytest.param(x, marks=pytest.mark.slow) for x in ("gated-deltanet", "mamba"))]
)
def test_left_padding_stays_out_of_the_state(kind):
    """Mamba's convolution has a bias. The delta rule normalises the padding's q and k, which are zero."""
    mixer, x = build(kind, {}, fill=0.5), np.float32([[0, 0]] * 5 + [[1, -2], [3, 1], [-1, 2]])

    def total(mixer, x):
        y = mixer(x[None], np.array([[-1] * 5 + [0] * 3]))[0]
        return y.sum(), y

    gradients, y = jax.jit(jax.grad(total, (0, 1), has_aux=True))(mixer, x)
    chex.assert_trees_all_close(y[5:], whole(mixer, x[5:]), rtol=1e-5)
    chex.assert_tree_all_finite(gradients)


def test_a_long_piece_keeps_the_ring_slots_that_it_needs():
    out = in_pieces(build("window", {"v.kernel": EYE, "out.kernel": EYE}), ramp(18), [3, 9, 1, 5])
    chex.assert_trees_all_close(out[3:], ramp(18)[3:] - 1.5, atol=1e-5)


@pytest.mark.slow
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=8).filter(any))
def test_a_ring_with_sinks_and_global_tokens_takes_any_pieces(sizes):
    mixer, length = build("window", {"v.kernel": EYE, "out.kernel": EYE}, sink_tokens=2, global_every=5), sum(sizes)
    i, j = np.indices((length, length))
    mask = (j <= i) & ((i - j < 4) | (j < 2) | (j % 5 == 0))
    expected = mask @ ramp(length) / mask.sum(1, keepdims=True)
    np.testing.assert_allclose(in_pieces(mixer, ramp(length), sizes, 72), expected, atol=1e-4)
    np.testing.assert_array_equal(mixer.reads(length), mask)
    np.testing.assert_array_equal(mixer.mask.read(np.arange(1.0, length + 1)), mask.sum(1))


def test_linear_attention_keeps_its_normaliser():
    mixer = build("linear", {"qkv.kernel": np.hstack([0 * EYE, 0 * EYE, EYE]), "out.kernel": EYE})
    np.testing.assert_allclose(in_pieces(mixer, ramp(4, first=1), [2, 2])[:, 0], [1, 1.5, 2, 2.5], rtol=1e-6)


@pytest.mark.parametrize("cache_positions", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sink_cache_keeps_to_one_convention(cache_positions):
    x = np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)
    turning, expected = x[:, 0] + 1j * x[:, 1], []  # with two channels, RoPE multiplies by exp(i * position)
    for t in range(20):
        seen = np.array([j for j in range(t + 1) if j < 2 or t - j < 4])
        keys = turning[seen] * np.exp(1j * (np.arange(len(seen)) if cache_positions else seen))
        weights = np.exp((keys[-1] * keys.conj()).real / 2**0.5)
        expected.append(weights @ x[seen] / weights.sum())

    weights = {f"{name}.kernel": EYE for name in ("q", "k", "v", "out")}
    mixer = build("window", weights, sink_tokens=2, cache_positions=cache_positions)
    np.testing.assert_allclose(whole(mixer, x), expected, atol=1e-5)
    np.testing.assert_allclose(in_pieces(mixer, x, [1] * 8 + [9, 3], max_length=6), expected, atol=1e-5)
    weights = jax.jit(lambda: mixer.attention_rows(x[None], None)(jnp.arange(20)))()
    np.testing.assert_allclose(np.asarray(weights)[0] @ x, expected, atol=1e-5)


def test_rope_angles_are_float32_in_a_bfloat16_model():
    turned = jax.jit(Rope(2))(jnp.array([[[[1, 0]]]], jnp.bfloat16), jnp.array([[2049]]))
    assert turned.dtype == jnp.bfloat16
    assert float(turned[0, 0, 0, 0]) == pytest.approx(0.7766, abs=2**-8)


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [0.5403, 0, 0.8415, 0]), (True, [0.5403, 0.8415, 0, 0])])
def test_rope_layouts(interleaved, expected):
    turned = jax.jit(Rope(4, interleaved=interleaved))(jnp.array([[[[1.0, 0, 0, 0]]]]), jnp.array([[1]]))
    np.testing.assert_allclose(turned.ravel(), expected, atol=1e-4)


def test_mla_scales_by_the_keys_size_in_both_forms():
    second_to_first = np.zeros((32, 16))
    second_to_first[1, 0] = 2  # the second token's query and key, whose product is 4
    weights = {"q.kernel": second_to_first[:2], "k_up.kernel": second_to_first[:, :12], "kv_norm.scale": 32**-0.5}
    weights |= {"kv_down.kernel": np.eye(2, 36), "v_up.kernel": np.eye(32, 12), "out.kernel": np.eye(12, 2)}
    mixer, x = build("mla", weights, head_dim=12, rope_dim=4, latent_dim=32, query_rank=0), EYE.astype(np.float32)
    for out in (whole(mixer, x), in_pieces(mixer, x, [1, 1])):
        np.testing.assert_allclose(out[1], [0.269, 0.731], atol=1e-3)


@pytest.mark.parametrize(
    "kind", ["gated-deltanet", *(pytest.param(k, marks=pytest.mark.slow) for k in ("kda", "mamba2"))]
)
def test_decays_start_in_float32_and_the_same_when_sharded(kind):
    def decay():
        made = MIXERS[kind](2, heads=4096, head_dim=2, dtype="bfloat16", rngs=nnx.Rngs(0)).decay
        return made.log_rate[...], made.step_bias[...]

    by_head = NamedSharding(jax.sharding.Mesh(jax.devices(), "heads"), PartitionSpec("heads"))
    alone, sharded = jax.device_get((jax.jit(decay)(), jax.jit(decay, out_shardings=by_head)()))
    chex.assert_trees_all_equal(alone, sharded)
    chex.assert_type(list(alone), np.float32)
    rates, steps = np.exp(alone[0]), np.logaddexp(alone[1], 0)
    assert 1 <= rates.min() < 1.1 and 15.9 < rates.max() <= 16
    assert 0.999e-3 < steps.min() < 1.1e-3 and 0.09 < steps.max() < 0.1001


def test_mamba2_normalises_each_group_alone():
    norm = build("mamba2", {"norm.scale": 1}, groups=2).norm
    np.testing.assert_allclose(norm(jnp.array([3.0, -3, 500, 500])), [1, -1, 1, 1], atol=1e-5)


def test_a_zero_centred_norm_starts_as_the_plain_one():
    x = jnp.array([3.0, 4.0])
    plain, centred = RMSNorm(2, 1e-6, jnp.float32), RMSNorm(2, 1e-6, jnp.float32, zero_centred=True)
    chex.assert_trees_all_equal(plain(x), centred(x))
    assert not centred.scale[...].any()


def test_lightnings_decay_is_fixed_and_fades_with_depth():
    first, fourth = (build("lightning", {}, heads=8, depth=5, layer=layer) for layer in (0, 3))
    np.testing.assert_allclose(first.rates(), 0.5 ** np.arange(1, 9), rtol=1e-4)
    np.testing.assert_allclose(fourth.rates(), 0.25 * 0.5 ** np.arange(1, 9), rtol=1e-4)
