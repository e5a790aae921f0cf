"""As the `attention_fn` of Flax's modules, `flax_attention` gives what they give by themselves."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn import ops
from jaxattn.ops.attention import for_flax
from tests.ops.harness import assert_close, normal, segments

LENGTH = 12
X = normal(0, 2, LENGTH, 16)
CAUSAL = np.tri(LENGTH, dtype=bool)
IN_WINDOW = ~np.tri(LENGTH, k=-3, dtype=bool)
IDS = segments([5, 7], [-2, 6, -4])
PACKED = (CAUSAL & (IDS[:, :, None] == IDS[:, None]) & (IDS[:, :, None] >= 0))[:, None]
MASKS = {
    "causal": CAUSAL,
    "documents and padding": PACKED,
    "padded keys": CAUSAL & (IDS[:, None, None] >= 0),
    "a prefix that sees itself": CAUSAL | (np.arange(LENGTH) < 4),
    "each head's own": normal(1, 2, 2, LENGTH, LENGTH) > 0,
}
Q, K, V = normal(2, 3, 2, LENGTH, 2, 8)


@functools.partial(jax.jit, static_argnums=0)
def output_and_gradients(attend, mask):
    sees_something = mask.any(-1).swapaxes(1, 2)[..., None]  # Flax gives the others a mean of all values
    out, pull_back = jax.vjp(lambda *qkv: attend(*qkv, mask=mask) * sees_something, Q, K, V)
    return out, pull_back(out)


WINDOWED = functools.partial(ops.flax_attention, window=3)


@pytest.mark.parametrize("name", MASKS)
def test_any_mask_is_honoured(name):
    mask = np.broadcast_to(MASKS[name], (2, 2, LENGTH, LENGTH))
    expected = output_and_gradients(nn.dot_product_attention, mask & IN_WINDOW)
    assert_close(output_and_gradients(WINDOWED, mask), expected, 1e-5)


@pytest.mark.parametrize("name", ["causal", "documents and padding"])
def test_a_usual_mask_runs_on_a_backend(name, monkeypatch):
    monkeypatch.setattr(for_flax, "_plain_attention", lambda q, *_: jnp.full_like(q, jnp.nan))
    assert np.isfinite(jax.jit(lambda mask: ops.flax_attention(Q, K, V, mask=mask))(MASKS[name])).all()


@pytest.mark.slow
def test_nnx_trains_and_decodes_with_it():
    def module(**keywords):
        return nnx.MultiHeadAttention(4, 16, num_kv_heads=2, decode=False, rngs=nnx.Rngs(0), **keywords)

    expected = module()(X, mask=(CAUSAL & IN_WINDOW)[None, None])
    ours = module(attention_fn=WINDOWED)
    assert_close(ours(X, is_causal=True), expected, 1e-5)
    ours.init_cache(X.shape)
    step = nnx.jit(lambda ours, x: ours(x, decode=True))
    assert_close(np.concatenate([step(ours, X[:, [t]]) for t in range(LENGTH)], axis=1), expected, 1e-5)


def in_linen(mask, **keywords):
    module = nn.MultiHeadAttention(2, deterministic=False, **keywords)
    return module.init_with_output(jax.random.key(0), X, mask=mask)[0]


@pytest.mark.slow
def test_linen_passes_it_the_mask():
    mask = MASKS["a prefix that sees itself"][None, None]
    assert_close(in_linen(mask, attention_fn=ops.flax_attention), in_linen(mask), 1e-5)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("spec", [jax.P("devices"), jax.P(None, None, "devices")], ids=["batch", "heads"])
def test_it_keeps_the_sharding(spec):
    with jax.set_mesh(jax.make_mesh((2,), ("devices",))):
        out = jax.eval_shape(functools.partial(ops.flax_attention, mask=PACKED), *jax.device_put((Q, K, V), spec))
    assert out.sharding.spec[: len(spec)] == tuple(spec)


@pytest.mark.parametrize(
    ("mask", "keywords", "message"),
    [
        (CAUSAL, {"attention_fn": ops.attention}, "takes no mask.*ops.flax_attention"),
        (None, {"attention_fn": WINDOWED}, "with a mask, or with is_causal=True"),
        (CAUSAL, {"attention_fn": WINDOWED, "dropout_rate": 0.1}, "dropout_rate=0.1"),
        (CAUSAL[:5], {"attention_fn": WINDOWED}, r"mask has shape \(5, 12\)"),
    ],
)
def test_what_would_be_dropped_is_refused_by_name(mask, keywords, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: in_linen(mask, **keywords))


def test_nnx_is_told_which_op_to_use():
    def run():
        return nnx.MultiHeadAttention(2, 16, attention_fn=ops.attention, decode=False, rngs=nnx.Rngs(0))(X)

    with pytest.raises(ValueError, match=r"ops\.flax_attention"):
        jax.eval_shape(run)
