"""Every backend of `attention` against the reference, and against answers known by hand."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import ops
from tests.ops.harness import (
    TOLERANCE,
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
)

# What each backend must refuse. It has to pass every case that uses none of these.
REFUSES = {
    "reference": set(),
    "xla": set(),
    "cudnn": {"sink_logits", "softcap", "return_lse"},
    "mosaic_gpu": {"global_every"},
    "mosaic_mma": {"global_every"},
    "mosaic_tpu": {"q_offset", "return_lse", "sink_tokens with segment_ids", "global_every with segment_ids"},
}
DTYPE = {name: "float32" if name in ("reference", "xla") else "bfloat16" for name in REFUSES}

CASES = {
    "causal": dict(length=200),
    "one token": dict(length=1, return_lse=True),
    "window": dict(length=330, window=70),
    "grouped heads of 128": dict(length=140, heads=4, key_heads=2, dim=128, window=100),
    "packed": dict(length=260, segment_ids=segments([-3, 125, 1, 100, -31], [64, 196]), return_lse=True),
    "packed window": dict(length=300, heads=2, window=40, segment_ids=segments([150, 20, 130])),
    "offset": dict(length=70, keys=200, q_offset=130, window=90),
    "offset by row": dict(
        length=5, keys=150, q_offset=np.array([145, 8]), segment_ids=segments([100, 50], [-10, 140]), return_lse=True
    ),
    "a decoding step": dict(
        length=1, keys=90, heads=4, key_heads=2, q_offset=70, window=9, sink_tokens=2, softcap=2, sink_logits=True
    ),
    "sink logits": dict(length=70, heads=2, sink_logits=True, segment_ids=segments([60, -10]), return_lse=True),
    "sink tokens": dict(length=450, window=20, sink_tokens=3, segment_ids=segments([-126, 280, 44])),
    "global tokens": dict(length=300, window=20, global_every=50, segment_ids=segments([33, 267])),
    "lasting tokens, unpacked": dict(length=400, window=20, sink_tokens=3, global_every=150),
    "packed, capped, with sink logits": dict(
        length=300, heads=2, window=40, softcap=3, sink_logits=True, segment_ids=segments([-3, 99, 70, 98, -30], [300])
    ),
    "softcap": dict(length=100, softcap=1.5, scale=0.3, sink_logits=True),
    "latent attention's sizes": dict(length=200, dim=192, value=128),
    "latent attention's sizes at 25M": dict(length=70, dim=96, value=64),
    "heads of 256": dict(length=140, heads=2, dim=256, softcap=2.0),
    "everything at once": dict(
        length=300, heads=2, window=20, sink_tokens=2, sink_logits=True, softcap=3, segment_ids=segments([-3, 270, 27])
    ),
}
# The cases in the default tests, by backend and type. The others are slow tests.
FAST = {
    ("xla", "float32"): ["offset by row", "everything at once"],
    ("mosaic_gpu", "bfloat16"): ["everything at once"],
    ("mosaic_mma", "bfloat16"): ["everything at once"],
    ("mosaic_tpu", "bfloat16"): ["packed, capped, with sink logits"],
}
# The cases that take no path through a backend that its other cases don't take. `xla` has one for every size of head.
REPEATS = {
    "xla": ["latent attention's sizes", "heads of 256", "packed, capped, with sink logits", "packed window"],
    "cudnn": [],
    "mosaic_gpu": ["window", "packed, capped, with sink logits"],
    "mosaic_mma": ["window", "packed, capped, with sink logits"],
    "mosaic_tpu": ["window", "packed window"],
}
# In bfloat16 `xla` only casts what it does in float32: in whole passes, with the log-sum-exp, and in decoding.
XLA_IN_BFLOAT16 = "everything at once", "sink logits", "a decoding step"


def backends(*needs):
    return pytest.mark.parametrize(
        "backend", [case(name) for name, refused in REFUSES.items() if not refused & {*needs}]
    )


def arguments(dtype, length, keys=None, heads=1, key_heads=1, dim=64, value=None, sink_logits=False, **keywords):
    batch, keys = len(keywords.get("segment_ids", [0])), keys or length
    inputs = {
        "q": normal(0, batch, length, heads, dim, dtype=dtype),
        "k": normal(1, batch, keys, key_heads, dim, dtype=dtype),
        "v": normal(2, batch, keys, key_heads, value or dim, dtype=dtype),
    }
    if sink_logits:
        inputs["sink_logits"] = 1 + normal(3, heads)
    return inputs, keywords


def attend(backend, inputs, **keywords):
    with running(backend):
        return values(ops.attention, inputs, **keywords, backend=backend)


def ramp(backend, length):
    v = np.broadcast_to(np.arange(length).astype(DTYPE[backend])[:, None, None], (1, length, 1, 64))
    return {"q": np.zeros_like(v), "k": np.ones_like(v), "v": v}


def cases_of(backend):
    return [name for name in CASES if name not in REPEATS[backend]]


def each_path():
    """Returns a backend, a type and a case's name for each path through each backend."""
    rows = [("xla", "bfloat16", name) for name in XLA_IN_BFLOAT16]
    for backend in REPEATS:
        rows += [(backend, DTYPE[backend], name) for name in cases_of(backend)]
    return [slow_unless(name in FAST.get((backend, dtype), []), backend, dtype, name) for backend, dtype, name in rows]


@pytest.mark.parametrize("backend, dtype, name", each_path())
def test_matches_the_reference_or_names_what_it_cannot_do(backend, dtype, name):
    inputs, keywords = arguments(dtype, **CASES[name])
    if refused := {need for need in REFUSES[backend] if {*need.split(" with ")} <= CASES[name].keys()}:
        with pytest.raises(ValueError, match=f"{backend} backend of attention can't do .*{min(refused)}"):
            values(ops.attention, inputs, **keywords, backend=backend)
    else:
        result = assert_matches_reference(ops.attention, backend, inputs, **keywords)
        assert jax.tree.leaves(result["outputs"])[0].dtype == dtype


@pytest.mark.parametrize("name", [slow_unless(name == "everything at once", name) for name in cases_of("xla")])
def test_the_gpu_branch_of_xla_matches_the_reference(name):
    inputs, keywords = arguments("float32", **CASES[name])
    assert_matches_reference(ops.attention, "xla", inputs, {"tile": 128}, as_on_a_gpu, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keywords",
    [
        dict(segment_ids=segments([-3, 700, 1, 500, -96], [1300])),
        dict(length=90, q_offset=np.array([1250, -20]), segment_ids=segments([30, 1270], [1300])),
        dict(window=1030, sink_tokens=2, global_every=100, segment_ids=segments([-20, 1280])),
    ],
    ids=["documents", "offsets that run over both ends", "a wide window"],
)
def test_long_sequences_in_which_xla_skips_tiles(keywords):
    inputs, keywords = arguments("float32", **{"length": 1300, "keys": 1300, "dim": 8} | keywords)
    assert_matches_reference(ops.attention, "xla", inputs, **keywords)


ONE_QUERY = {
    "in the last tile, which overlaps": dict(q_offset=np.array([599, 11]), segment_ids=segments([600], [600])),
    "at a tile's first key": dict(q_offset=256, return_lse=True),
    "outside the keys": dict(q_offset=np.array([-1, 600]), segment_ids=segments([600], [600]), sink_logits=True),
    "after tiles that it can't see": dict(q_offset=590, segment_ids=segments([300, 300]), softcap=2, value=4),
    "with a window and sinks": dict(q_offset=530, window=30, sink_tokens=2, sink_logits=True),
}


@pytest.mark.parametrize("name", [slow_unless("overlaps" in name, name) for name in ONE_QUERY])
def test_one_query_over_several_tiles(name):
    inputs, keywords = arguments("float32", 1, keys=600, heads=4, key_heads=2, dim=8, **ONE_QUERY[name])
    assert_matches_reference(ops.attention, "xla", inputs, **keywords)
    # A gradient takes another path than the values alone.
    tiled, expected = (ops.attention(**inputs, **keywords, backend=backend) for backend in ("xla", "reference"))
    jax.tree.map(lambda got, wanted: np.testing.assert_allclose(got, wanted, atol=1e-5), tiled, expected)


@pytest.mark.slow
@pytest.mark.parametrize("backend, tile", [("mosaic_gpu", 64), ("mosaic_mma", 128), ("mosaic_tpu", 256)])
def test_a_kernel_with_another_tile(backend, tile):
    inputs, keywords = arguments("bfloat16", 250, window=100, segment_ids=segments([200, 50]))
    assert_matches_reference(ops.attention, backend, inputs, {"tile": tile}, **keywords)


@backends()
def test_a_window_includes_the_token_itself(backend):
    inputs = ramp(backend, 12)
    assert attend(backend, inputs, window=4)[0, 9, 0, 0] == 7.5
    chex.assert_trees_all_equal(attend(backend, inputs, window=1), inputs["v"])


@backends()
@pytest.mark.parametrize("length", [1, 63, 65, 192])
def test_any_length(backend, length):
    if (backend, length) == ("cudnn", 1):
        pytest.skip("refused, as test_cudnn.py shows")
    out = attend(backend, ramp(backend, length))
    np.testing.assert_allclose(out[0, :, 0, 0].astype("float32"), np.arange(length) / 2, rtol=1e-5)


@backends()
def test_a_window_wider_than_the_text_is_causal_attention_exactly(backend):
    inputs, _ = arguments(DTYPE[backend], 65)
    with running(backend):  # eagerly, as a user may
        wide, causal = (np.asarray(ops.attention(**inputs, window=window, backend=backend)) for window in (65, None))
    chex.assert_trees_all_equal(wide, causal)


@backends()
def test_tokens_outside_the_window_have_exactly_no_effect(backend):
    inputs, _ = arguments(DTYPE[backend], 100)
    changed = scaled(inputs, np.s_[:50], -30)
    before, after = attend(backend, inputs, window=10), attend(backend, changed, window=10)
    chex.assert_trees_all_equal(before[:, 59:], after[:, 59:])
    assert (before[:, 58] != after[:, 58]).any()


@backends()
def test_the_future_changes_no_bit(backend):
    inputs, _ = arguments(DTYPE[backend], 65)
    changed = scaled(inputs, np.s_[6:], -30)
    chex.assert_trees_all_equal(attend(backend, inputs)[:, :6], attend(backend, changed)[:, :6])


@backends("segment_ids")
def test_a_row_of_padding(backend):
    inputs, keywords = arguments(DTYPE[backend], 63, segment_ids=segments([63], [-63]))
    result = assert_matches_reference(ops.attention, backend, inputs, **keywords)
    assert_finite(result)
    assert not any(x[1].any() for x in jax.tree.leaves(result))
    alone = attend(backend, {name: x[:1] for name, x in inputs.items()})
    assert_close(result["outputs"][:1], alone, 1e-6)


@backends("sink_logits")
def test_sink_logit_gradients(backend):
    one = np.eye(1, 64, dtype=DTYPE[backend])[None, None]

    def first(q, k, sink):
        return ops.attention(q, k, one, sink_logits=sink, scale=1, backend=backend)[0, 0, 0, 0].astype("float32")

    with running(backend):
        out, (dq, dk, dsink) = jax.jit(jax.value_and_grad(first, (0, 1, 2)))(one, one, np.ones(1))
        found = [float(np.asarray(x).flat[0]) for x in (out, dq, dk, dsink)]
    np.testing.assert_allclose(found, [0.5, 0.25, 0.25, -0.25], rtol=1e-5)


@backends("q_offset")
def test_a_traced_offset_gives_the_rows_of_the_full_pass(backend):
    inputs, _ = arguments(DTYPE[backend], 100)
    piece = jax.jit(lambda q, at: ops.attention(q, inputs["k"], inputs["v"], window=30, q_offset=at, backend=backend))
    with running(backend):
        out = jax.block_until_ready(piece(inputs["q"][:, 61:68], 61))
    assert_close(out, attend("reference", inputs, window=30)[:, 61:68], TOLERANCE[DTYPE[backend]])


def mapped(q, k, v, backend):
    return jax.vmap(lambda q, k, v: ops.attention(q, k, v, window=9, backend=backend))(q, k, v)


@backends()
def test_vmap(backend, interpreted_under_vmap):
    inputs = {name: normal(seed, 2, 1, 40, 1, 64, dtype=DTYPE[backend]) for seed, name in enumerate("qkv")}
    assert_matches_reference(mapped, backend, inputs)


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs an accelerator's memory")
@pytest.mark.parametrize("backend", ["xla", "cudnn", "mosaic_gpu", "mosaic_mma"])
def test_offsets_beyond_32_bits(backend):
    x = jnp.tile(normal(0, 1, 65536, 32, 128, dtype="bfloat16"), (9, 1, 1, 1))
    try:
        with running(backend):
            out = ops.attention(x, x, x, window=128, backend=backend).block_until_ready()
    except ValueError as refusal:
        assert "2**31" in str(refusal)
    else:
        assert (out[8] == out[0]).all()
