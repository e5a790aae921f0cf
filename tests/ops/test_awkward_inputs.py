"""Padding that holds NaN, narrow integers, and higher derivatives."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import ops
from tests.ops.harness import assert_close, assert_finite, normal, running, segments, values, values_and_gradients

IDS = segments([-3, 30, -2, 20, -9])
SHAPES = {"q": (1, 64), "k": (1, 64), "v": (1, 64), "index_q": (2, 16), "index_k": (16,), "index_w": (2,)}
SHAPES |= {"beta": (1,), "log_decay": (1,)}
INDEXER = ["index_q", "index_k", "index_w"]
# Each query's last five tokens, if they are of its document.
_SLOTS = np.arange(64)[:, None] - np.arange(5)
INDICES = np.where((_SLOTS >= 0) & (IDS[0, _SLOTS] == IDS[0, :, None]) & (IDS[0, :, None] >= 0), _SLOTS, -1)[None]
CALLS = {
    "attention": (ops.attention, ["q", "k", "v"], {"segment_ids": IDS, "window": 9}),
    "linear_attention": (ops.linear_attention, ["q", "k", "v", "log_decay"], {"segment_ids": IDS}),
    "delta_rule": (ops.delta_rule, ["q", "k", "v", "beta", "log_decay"], {"segment_ids": IDS}),
    "select_tokens": (ops.select_tokens, INDEXER, {"segment_ids": IDS, "top_k": 5}),
    "sparse_attention": (ops.sparse_attention, ["q", "k", "v"], {"indices": INDICES}),
    "dense indexer_loss": (ops.indexer_loss, [*INDEXER, "q", "k"], {"segment_ids": IDS}),
    "sparse indexer_loss": (ops.indexer_loss, [*INDEXER, "q", "k"], {"indices": INDICES}),
}


def inputs_of(names, dtype="float32"):
    drawn = {name: normal(seed, 1, 64, *SHAPES[name]) / 8 for seed, name in enumerate(names)}
    return {name: (-abs(x) if name == "log_decay" else x).astype(dtype) for name, x in drawn.items()}


@pytest.mark.parametrize(
    "name, backend, options",
    [(name, "xla", None) for name in ("attention", "sparse_attention")]
    + [
        pytest.param(*row, marks=pytest.mark.slow)
        for row in (
            *((name, "xla", None) for name in CALLS if name not in ("attention", "sparse_attention")),
            *((name, backend, None) for name in CALLS for backend in ("reference", "mosaic_gpu")),
            *((name, "mosaic_mma", None) for name in list(CALLS)[:3]),
            *((name, "mosaic_tpu", None) for name in list(CALLS)[:4]),
            ("sparse_attention", "mosaic_gpu", {"masked": True}),
        )
    ],
)
def test_what_padding_holds_changes_no_bit(name, backend, options):
    op, names, keywords = CALLS[name]
    clean = inputs_of(names, "bfloat16" if "mosaic" in backend else "float32")
    dirty = jax.tree.map(np.copy, clean)
    for x in dirty.values():
        x[IDS < 0] = np.nan
    run = values if op is ops.select_tokens else values_and_gradients
    with running(backend):
        found, expected = (run(op, x, **keywords, backend=backend, backend_options=options) for x in (dirty, clean))
    assert_finite(found)
    chex.assert_trees_all_equal(found, expected)


def test_what_padding_holds_changes_no_bit_of_a_decoding_step():
    ids = segments([-300, 290, -10])
    clean = {name: normal(seed, 1, 600 if seed else 1, 1, 8) for seed, name in enumerate("qkv")}
    dirty = clean | {name: np.where(ids[..., None, None] < 0, np.nan, clean[name]) for name in "kv"}
    found, expected = (values(ops.attention, x, segment_ids=ids, q_offset=589) for x in (dirty, clean))
    assert found.all()
    chex.assert_trees_all_equal(found, expected)


@pytest.mark.parametrize("dtype, keys", [("int16", 32768), ("uint8", 256), ("int8", 1000)])
def test_narrow_indices_give_what_int32_does(dtype, keys):
    inputs = {name: normal(seed, 1, keys if seed else 1, 1, 4) for seed, name in enumerate("qkv")}
    indices = np.array([[[0, 100, min(keys - 1, np.iinfo(dtype).max)]]])
    found, expected = (values(ops.sparse_attention, inputs | {"indices": indices.astype(x)}) for x in (dtype, "int32"))
    assert found.any()
    chex.assert_trees_all_equal(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CALLS if name != "select_tokens"])
def test_the_reference_has_forward_and_second_derivatives(name):
    op, names, keywords = CALLS[name]
    with jax.enable_x64():
        inputs, step = inputs_of(names, "float64"), 1e-6
        first, direction = names[0], normal(9, *inputs[names[0]].shape, dtype="float64")

        def loss(x):
            return jnp.square(jax.tree.leaves(op(**inputs | {first: x}, **keywords, backend="reference"))[0]).sum()

        gradient, x = jax.jit(jax.grad(loss)), inputs[first]
        expected = (gradient(x + step * direction) - gradient(x - step * direction)) / (2 * step)
        assert_close(jax.jit(lambda x: jax.jvp(loss, (x,), (direction,))[1])(x), (gradient(x) * direction).sum(), 1e-9)
        assert_close(jax.jit(jax.grad(lambda x: (gradient(x) * direction).sum()))(x), expected, 1e-5)
