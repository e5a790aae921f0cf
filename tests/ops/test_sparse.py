"""The sparse ops against the reference, and against answers known by hand."""

import contextlib

import chex
import jax
import numpy as np
import pytest

from jaxattn import ops
from tests.ops.harness import (
    as_on_a_gpu,
    assert_close,
    assert_finite,
    assert_matches_reference,
    case,
    normal,
    running,
    scaled,
    segments,
    slow_unless,
    values,
    values_and_gradients,
    widened,
)

backends = pytest.mark.parametrize("backend", [case("reference", slow=True), "xla"])

CASES = {
    "few": dict(length=14, segment_ids=segments([-1, 11, 1, -1], [14])),  # the interpreter takes a query at a time
    "packed": dict(length=100, segment_ids=segments([-3, 29, 1, 60, -7], [-100])),
    "plain": dict(length=70),
    "offset": dict(length=5, keys=550, q_offset=np.array([545, 8]), segment_ids=segments([30, 520], [-10, 540])),
}


def arguments(dtype, length, keys=None, **keywords):
    keys = keys or length
    index = {
        "index_q": normal(0, 2, length, 2, 8, dtype=dtype),
        "index_k": normal(1, 2, keys, 8, dtype=dtype),
        "index_w": 0.3 * normal(2, 2, length, 2),
    }
    qk = {"q": normal(3, 2, length, 4, 16, dtype=dtype), "k": normal(4, 2, keys, 2, 16, dtype=dtype)}
    return index, qk, normal(5, 2, keys, 2, 12, dtype=dtype), keywords


def selection(name):
    index, _, _, keywords = arguments("float32", **CASES[name])
    return values(ops.select_tokens, index, top_k=9, **keywords, backend="xla")


def every_case(backend):
    """In bfloat16 these backends only cast what they do in float32, so one case is enough for that type."""
    in_float32 = [slow_unless(name == "packed", backend, name, "float32") for name in CASES]
    return [*in_float32, case(backend, "packed", "bfloat16")]


def on_hopper(*names):
    return [case("mosaic_gpu", name, "bfloat16") for name in names]


@pytest.mark.parametrize(
    "backend, name, dtype", [*every_case("xla"), *every_case("mosaic_tpu"), *on_hopper("few", "offset")]
)
def test_selection_matches_the_reference(backend, name, dtype):
    index, _, _, keywords = arguments(dtype, **CASES[name])
    # Small whole numbers sum exactly in any order, and tie often, at zeros of both signs too.
    index = {key: np.round(3 * x if key == "index_w" else x).astype(x.dtype) for key, x in index.items()}
    with running(backend):
        found = values(ops.select_tokens, index, top_k=9, **keywords, backend=backend)
    expected = values(ops.select_tokens, widened(index), top_k=9, **keywords, backend="reference")
    chex.assert_type(found, np.int32)
    np.testing.assert_array_equal(np.sort(found), np.sort(expected))


@pytest.mark.parametrize("branch", [contextlib.nullcontext, as_on_a_gpu], ids=["here", "as on a GPU"])
def test_selection_in_stages_among_scores_of_any_size(branch):
    """With one channel, a score is the key times the query's weight. Many tie, at infinities too."""
    sizes = np.float32([0, 1e-30, 1, 1 + 2**-23, 7, 3e38, np.inf])
    index_k = np.random.default_rng(0).choice(sizes, (1, 600, 1))
    index_w = np.resize(np.float32([1, -1, 0.5]), (1, 600, 1))
    index = {"index_q": np.ones((1, 600, 1, 1), np.float32), "index_k": index_k, "index_w": index_w}
    with branch():
        found = values(ops.select_tokens, index, top_k=70, backend="xla")
    expected = values(ops.select_tokens, index, top_k=70, backend="reference")
    np.testing.assert_array_equal(np.sort(found), np.sort(expected))


@pytest.mark.parametrize("backend, name, dtype", [*every_case("xla"), *on_hopper("few")])
def test_attention_matches_the_reference(backend, name, dtype):
    _, qk, v, _ = arguments(dtype, **CASES[name])
    indices = selection(name)
    result = assert_matches_reference(ops.sparse_attention, backend, qk | {"v": v}, indices=indices, return_lse=True)
    assert_finite(result["gradients"])
    assert not result["outputs"][0][np.all(indices < 0, axis=-1)].any()


@pytest.mark.parametrize("selected", [False, True])
@pytest.mark.parametrize("backend, name, dtype", [*every_case("xla"), *on_hopper("few", "offset")])
def test_loss_matches_the_reference_and_trains_the_indexer_alone(backend, name, dtype, selected):
    index, qk, _, keywords = arguments(dtype, **CASES[name])
    indices = selection(name) if selected else None
    result = assert_matches_reference(ops.indexer_loss, backend, index | qk, indices=indices, **keywords)
    assert_finite(result)
    assert {key for key, gradient in result["gradients"].items() if gradient.any()} == index.keys()


@backends
@pytest.mark.parametrize("selected", [False, True])
def test_the_attentions_lse_gives_the_same_loss(backend, selected):
    index, qk, v, keywords = arguments("float32", **CASES["packed"])
    keywords["indices"] = selection("packed") if selected else None
    if selected:
        _, lse = values(ops.sparse_attention, qk | {"v": v}, indices=keywords["indices"], return_lse=True)
    else:
        _, lse = values(ops.attention, qk | {"v": v}, segment_ids=keywords["segment_ids"], return_lse=True)
    reused = values_and_gradients(ops.indexer_loss, index | qk, **keywords, lse=lse, backend=backend)
    assert_close(reused, values_and_gradients(ops.indexer_loss, index | qk, **keywords, backend=backend), 1e-5)


@backends
def test_top_k_beyond_the_length_is_dense_attention(backend):
    index, qk, v, keywords = arguments("float32", **CASES["packed"])
    indices = values(ops.select_tokens, index, top_k=128, **keywords, backend=backend)
    chex.assert_shape(indices, (2, 100, 128))
    sparse = values_and_gradients(ops.sparse_attention, qk | {"v": v}, indices=indices, backend=backend)
    assert_close(sparse, values_and_gradients(ops.attention, qk | {"v": v}, **keywords, backend="reference"), 1e-5)


@backends
def test_a_window_and_a_soft_cap_are_those_of_attention(backend):
    index, qk, v, keywords = arguments("float32", **CASES["packed"])
    indices = values(ops.select_tokens, index, top_k=9, window=7, **keywords, backend=backend)
    sparse = values_and_gradients(ops.sparse_attention, qk | {"v": v}, indices=indices, softcap=1.5, backend=backend)
    keywords |= {"window": 7, "softcap": 1.5}
    assert_close(sparse, values_and_gradients(ops.attention, qk | {"v": v}, **keywords, backend="reference"), 1e-5)
    _, lse = values(ops.attention, qk | {"v": v}, **keywords, return_lse=True)
    dense = values(ops.indexer_loss, index | qk, **keywords, backend=backend)
    assert_close(
        dense, values(ops.indexer_loss, index | qk, **keywords, indices=indices, lse=lse, backend=backend), 1e-5
    )


@backends
@pytest.mark.parametrize("length, top_k", [(4, 8), (1, 1), (65, 65)])
def test_fewer_tokens_than_top_k(backend, length, top_k):
    index, qk, _, _ = arguments("float32", length)
    indices = values(ops.select_tokens, index, top_k=top_k, backend=backend)
    for t in range(length):
        assert sorted(indices[0, t].tolist()) == [-1] * (top_k - t - 1) + list(range(t + 1))
    v = np.broadcast_to(np.arange(float(length))[:, None, None], qk["k"].shape)
    out = values(ops.sparse_attention, qk | {"q": 0 * qk["q"], "v": v}, indices=indices, backend=backend)
    np.testing.assert_allclose(out[0, :, 0, 0], np.arange(length) / 2, rtol=1e-5)


@backends
def test_ties_go_to_the_latest_tokens_in_decoding_too(backend):
    q, k, w = np.zeros((1, 40, 1, 4)), normal(0, 1, 40, 4), normal(1, 1, 40, 1)
    whole = ops.select_tokens(q, k, w, top_k=2, backend=backend)
    assert np.sort(whole)[0].tolist() == [[t - 1, t] for t in range(40)]
    step = jax.jit(lambda at: ops.select_tokens(q[:, :1], k, w[:, :1], top_k=2, q_offset=at, backend=backend))
    assert sorted(step(17).tolist()[0][0]) == [16, 17]


@backends
def test_the_future_changes_no_bit(backend):
    @jax.jit
    def layer(index, qk, v):
        indices = ops.select_tokens(**index, top_k=3, backend=backend)
        out = ops.sparse_attention(**qk, v=v, indices=indices, backend=backend)
        losses = [ops.indexer_loss(**index, **qk, indices=each, backend=backend) for each in (indices, None)]
        return [x[:, :6] for x in (indices, out, *losses)]

    inputs = arguments("float32", 40)[:3]
    chex.assert_trees_all_equal(layer(*inputs), layer(*scaled(inputs, np.s_[6:], -30)))


@pytest.mark.slow
def test_vmap():
    index, qk, v, _ = arguments("float32", 40)
    inputs = {name: x[:, None] for name, x in (index | qk | {"v": v}).items()}

    def mapped(backend, **inputs):
        def layer(q, k, v, **index):
            indices = ops.select_tokens(**index, top_k=5, backend=backend)
            loss = ops.indexer_loss(**index, q=q, k=k, indices=indices, backend=backend)
            return ops.sparse_attention(q, k, v, indices, backend=backend), loss

        return jax.vmap(layer)(**inputs)

    assert_matches_reference(mapped, "xla", inputs)
