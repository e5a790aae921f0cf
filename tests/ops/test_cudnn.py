"""What cuDNN is asked for. Without a GPU, a dense stand-in reads the arguments as JAX's wrapper documents them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused

from jaxattn import ops
from jaxattn.ops import backends, hardware
from tests.ops.harness import assert_close, case, normal, segments, values_and_gradients
from tests.ops.test_attention import arguments

PACKED = segments([-3, 20, 1, 13, -4], [41])
# The card, the call, and the argument that must carry its documents.
CALLS = {
    "a window": (8.0, dict(length=41, heads=4, key_heads=2, window=5, scale=0.5), None),
    "documents on Hopper": (9.0, dict(length=41, heads=4, key_heads=2, window=9, segment_ids=PACKED), "q_offsets"),
    "documents on Ampere": (8.0, dict(length=41, window=9, segment_ids=PACKED), "mask"),
    "as many documents as fit": (9.0, dict(length=64, segment_ids=segments([2] * 32)), "q_offsets"),
    "more documents than fit": (9.0, dict(length=66, segment_ids=segments([2] * 33)), "q_offsets"),
    "sink tokens": (9.0, dict(length=41, window=4, sink_tokens=2, segment_ids=PACKED), "mask"),
    "an offset": (8.9, dict(length=7, keys=41, q_offset=30, window=9), "mask"),
    "heads of 256": (9.0, dict(length=10, dim=256), None),
    "latent attention": (9.0, dict(length=10, dim=192, value=128), None),
    "packed latent attention": (9.0, dict(length=41, dim=192, value=128, segment_ids=PACKED), "q_offsets"),
    "packed latent attention on a B200": (10.0, dict(length=41, dim=192, value=128, segment_ids=PACKED), "mask"),
    "latent attention on Ampere": (8.0, dict(length=10, dim=96, value=64), None),
}
FAST = "documents on Hopper", "documents on Ampere"


def dense_cudnn(q, k, v, *, scale, mask_type, sliding_window_length, mask=None, **packing):
    i, j = np.indices((q.shape[1], k.shape[1]))
    visible = (j <= i) | (mask_type == fused.MaskType.NO_MASK)
    visible = visible & (i - j < (sliding_window_length or k.shape[1])) & (True if mask is None else mask)
    if packing:
        assert q.shape[-1] == v.shape[-1], "JAX scales the values' offsets by the keys' size"
        start, size = packing["q_offsets"][:, :-1, None], packing["q_seqlen"][..., None]
        inside = (start >= 0) & (start <= j[0]) & (j[0] < start + size)
        visible = visible & (inside[..., None] & inside[:, :, None]).any(1)[:, None]
    k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2).astype("float32") for x in (k, v))
    scores = jnp.where(visible, scale * jnp.einsum("bthd,bshd->bhts", q.astype("float32"), k), -jnp.inf)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v).astype(q.dtype)  # NaN where nothing is written


@pytest.fixture
def card(monkeypatch):
    """Makes us, and JAX's wrapper, believe in a GPU."""

    def plug_in(capability, version=91200):
        monkeypatch.setattr(hardware, "compute_capability", lambda: capability)
        monkeypatch.setattr(fused, "check_cudnn_version", lambda: version)
        monkeypatch.setattr(fused, "check_compute_capability", lambda least: capability >= float(least))

    yield plug_in
    backends._run.clear_cache()


@pytest.mark.parametrize("name", [case(name, slow=name not in FAST) for name in CALLS])
def test_what_cudnn_is_asked_for_is_the_same_attention(card, monkeypatch, name):
    (capability, call, carrier), asked = CALLS[name], set()
    card(capability)
    monkeypatch.setattr(
        fused, "dot_product_attention", lambda *x, **named: asked.update(named) or dense_cudnn(*x, **named)
    )
    inputs, keywords = arguments("bfloat16", **call)
    # A function of its own, so that no other test takes the stand-in's program for cuDNN's.
    found = values_and_gradients(functools.partial(ops.attention, backend="cudnn"), inputs, **keywords)
    assert_close(found, values_and_gradients(ops.attention, inputs, backend="reference", **keywords), 2e-2)
    assert asked & {"mask", "q_offsets"} == {carrier} - {None}


@pytest.mark.oldest_jax
@pytest.mark.parametrize("mapped", [False, case(True, slow=True)], ids=["plain", "vmap"])
@pytest.mark.parametrize("name", [case(name, slow=name not in FAST) for name in CALLS])
def test_jaxs_own_wrapper_takes_the_call_and_lowers_both_passes(card, name, mapped):
    capability, call, _ = CALLS[name]
    card(capability)
    inputs, keywords = arguments("bfloat16", **call)

    def loss(inputs):
        return ops.attention(**inputs, **keywords, backend="cudnn").sum(dtype="float32")

    if mapped:
        inputs = jax.tree.map(lambda x: np.stack([x] * 3), inputs)
    traced = jax.jit(jax.vmap(jax.grad(loss)) if mapped else jax.grad(loss)).trace(inputs)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmha" in text and "SoftmaxBackward" in text


@pytest.mark.parametrize(
    "capability, version, sizes, packed, asked",
    [
        (8.0, 92300, (100, 64), True, (104, 104, "mask")),
        (8.9, 92300, (136, 136), False, "at most 128"),
        (9.0, 91200, (256, 256), True, (256, 256, "q_offsets")),
        (9.0, 91200, (160, 96), False, (192, 128)),
        (9.0, 91200, (192, 128), True, (192, 192, "q_offsets")),
        (9.0, 90800, (192, 128), False, (192, 192)),
        (9.0, 92300, (264, 264), False, "at most 256"),
        (9.0, 91001, (64, 64), False, "anything in cuDNN 9.10"),
        (10.0, 91002, (192, 128), False, "at most 128"),
        (10.0, 92200, (192, 128), True, (192, 128, "mask")),
        (10.0, 92200, (256, 256), False, "at most 128"),
        (10.0, 92300, (192, 128), True, (256, 256, "q_offsets")),
        (10.0, 92300, (192, 192), False, (256, 256)),
        (10.3, 91002, (64, 64), False, "anything in cuDNN 9.10"),
        (12.0, 92300, (128, 128), True, (128, 128, "q_offsets")),
        (12.0, 92300, (192, 128), False, "at most 128"),
        (12.0, 92300, (256, 256), False, "at most 128"),
    ],
)
def test_cudnn_gets_only_head_sizes_that_have_a_backward_pass(
    card, monkeypatch, capability, version, sizes, packed, asked
):
    calls = set()

    def note(q, k, v, **named):
        calls.add((q.shape[-1], v.shape[-1], *named.keys() & {"mask", "q_offsets"}))
        return v

    card(capability, version)
    monkeypatch.setattr(fused, "dot_product_attention", note)
    k, v = (jax.ShapeDtypeStruct((2, 41, 1, size), "bfloat16") for size in sizes)
    attend = functools.partial(ops.attention, segment_ids=PACKED if packed else None, backend="cudnn")
    if isinstance(asked, str):
        with pytest.raises(ValueError, match=asked):
            jax.eval_shape(attend, k, k, v)
    else:
        assert jax.eval_shape(attend, k, k, v).shape == v.shape and calls == {asked}


@pytest.mark.parametrize("version, window", [(90800, None), (91002, 9)])
def test_an_old_cudnn_gets_no_window_beside_a_mask(card, monkeypatch, version, window):
    asked = {}
    card(8.0, version)
    monkeypatch.setattr(fused, "dot_product_attention", lambda q, k, v, **named: asked.update(named) or v)
    x = normal(0, 2, 41, 1, 8, dtype="bfloat16")
    jax.eval_shape(lambda: ops.attention(x, x, x, window=9, segment_ids=PACKED, backend="cudnn"))
    assert asked["sliding_window_length"] == window


@pytest.mark.parametrize(
    "capability, length, dim, reason",
    [(9.0, 1, 64, "can't do a length of 1"), (8.0, 8, 256, "at most 128 on this GPU"), (9.0, 8, 256, "not proved")],
)
def test_auto_sends_cudnn_only_what_is_known_to_work(card, capability, length, dim, reason):
    card(capability)
    x = normal(0, 1, length, 2, dim, dtype="bfloat16")
    with backends.record_choices() as choices:
        jax.eval_shape(lambda: ops.attention(x, x, x))
    assert choices[0].backend == "xla" and reason in choices[0].reason.partition("cudnn: ")[2]
