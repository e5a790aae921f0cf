"""A conformance check for mixers, ours and yours."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import ArrayLike

from jaxattn.config.mixers import build_mixer, read_mixer
from jaxattn.config.model import ModelSettings
from jaxattn.errors import InputError
from jaxattn.layers import declarations
from jaxattn.layers.capturing import call_and_collect
from jaxattn.layers.mixer import Activations, Mixer, Phase, SeqLengths
from jaxattn.layers.roles import dotted

__all__ = ["check_mixer"]

_MODEL = ModelSettings(width=16, depth=2, heads=4, kv_heads=2, head_dim=8, mlp_width=16, window=4, top_k=5)
_BATCH = 2
_LENGTH = 300
# Where the tokens change, and where a document starts: inside blocks of 64, 128 and 256 tokens, and at their edges.
_CUTS = 1, 17, 64, 100, 128, 200, 256, 280
_DOCUMENT_STARTS = 17, 64, 129, 255
_TOLERANCE = 1e-4
_BFLOAT16_TOLERANCE = 0.1
_STRETCH = 30  # so many tokens in a row are judged together in bfloat16
# For `extend`: a piece's length, and each sequence's real tokens in it. The long ones cross a window, or a block.
_PIECES = (80, (3, 0)), (80, (9, 2)), (1, (1, 1)), (1, (0, 1)), (80, (50, 80)), (1, (1, 1))


class _Passes(NamedTuple):
    """The results of a forward and a backward pass."""

    outputs: np.ndarray  # the layer's output, with each of its losses as one more channel
    weight_gradients: nnx.State
    input_gradient: np.ndarray


def check_mixer(mixer: type[Mixer], **settings: Any) -> None:
    """Raises `AssertionError` unless a tiny `mixer`, with perturbed weights, keeps the rules.

    - It is causal, and lets nothing cross from one document, or from padding, to another, even if that is NaN.
    - Its output depends on its input, and every parameter gets a finite gradient.
    - It declares at least half of the FLOPs that its projections cost.
    - It holds no RNG state, and doesn't change its own variables.
    - If it has a cache, any split into pieces gives the full pass's output, and the cache has the declared bytes.
    - In a bfloat16 model its results are finite, and near those in float32.

    The sequences have 300 tokens, so they cross blocks of 64, 128 and 256.

    Args:
        mixer: The class.
        **settings: Its config keys. Those that it shares with `model`, such as `heads`, have small defaults.
    """
    rng = np.random.default_rng(0)
    layer = _perturbed(_tiny_layer(mixer, settings, "float32"), rng)
    x, other = rng.normal(size=(2, _BATCH, _LENGTH, _MODEL.width)).astype(np.float32)
    phases: list[Phase] = ["dense", "train"] if layer.has_dense_phase else ["train"]
    try:
        declarations.check_state(layer)
        declarations.check_flops(layer, _MODEL.width, _LENGTH)
        for phase in phases:
            _check_training(layer, phase, x, other)
        full_pass = np.asarray(jax.jit(_whole_sequences)(layer, x))
        if _can_decode(layer):
            _check_cache_bytes(layer)
            _check_extend(layer, x, full_pass)
        in_bfloat16 = nnx.eval_shape(lambda: _tiny_layer(mixer, settings, "bfloat16"))
        nnx.update(in_bfloat16, nnx.state(layer))
        _check_bfloat16(in_bfloat16, x, other, full_pass)
    except InputError as error:
        raise AssertionError(f"the mixer fails: {error}") from None


def _tiny_layer(mixer: type[Mixer], settings: dict[str, Any], dtype_name: str) -> Mixer:
    keys = read_mixer(mixer.kind, {"kind": mixer.kind} | settings, _MODEL)
    rngs = nnx.Rngs(jax.random.key(0, impl="rbg"))  # compiles faster than the default
    dtype = jnp.dtype(dtype_name)
    return build_mixer(
        mixer, keys, _MODEL.width, rngs=rngs, dtype=dtype, depth=_MODEL.depth, layer=0, norm_eps=_MODEL.norm_eps
    )


def _perturbed(layer: Mixer, rng: np.random.Generator) -> Mixer:
    """Adds noise to every parameter, so that one that starts at zero hides nothing."""
    structure, weights, *buffers = nnx.split(layer, nnx.Param, ...)
    weights = jax.tree.map(lambda x: (np.asarray(x) + rng.normal(0, 0.1, x.shape)).astype(x.dtype), weights)
    return nnx.merge(structure, jax.device_put(weights), *buffers)


def _outputs_and_losses(layer: Mixer, x: Activations, segment_ids: jax.Array, phase: Phase) -> jax.Array:
    (y, losses), _ = call_and_collect(lambda layer: layer.with_losses(x, segment_ids, phase), layer)
    _require(isinstance(y, jax.Array), f"its output is a {type(y).__name__}, not one array")
    _require(y.shape == x.shape, f"its output has shape {y.shape}, but its input {x.shape}")
    _require(all(loss.shape == x.shape[:2] for loss in losses.values()), "a loss isn't [batch, time]")
    return jnp.dstack([y, *losses.values()])


def _whole_sequences(layer: Mixer, x: Activations) -> Activations:
    y, _ = call_and_collect(lambda layer: layer(x), layer)
    return y


def _next_tokens(layer: Mixer, x: Activations, cache: Any, seq_lengths: SeqLengths) -> tuple[Activations, Any]:
    results, _ = call_and_collect(lambda layer: layer.extend(x, cache, seq_lengths), layer)
    return results


def _can_decode(layer: Mixer) -> bool:
    return type(layer).extend is not Mixer.extend


def _both_passes(layer: Mixer, phase: Phase) -> Callable[..., _Passes]:
    """Returns a function of the input, the segment ids and the gradient of each token's outputs."""
    structure, weights, *buffers = nnx.split(layer, nnx.Param, ...)

    @jax.jit
    def run(weights: nnx.State, x: Activations, segment_ids: jax.Array, cotangent: jax.Array) -> tuple:
        def forward(weights: nnx.State, x: Activations) -> jax.Array:
            layer = nnx.merge(structure, weights, *buffers, copy=True)
            return _outputs_and_losses(layer, x, segment_ids, phase).astype(jnp.float32)

        outputs, backward = jax.vjp(forward, weights, x)
        cotangent = jnp.where(segment_ids[..., None] >= 0, cotangent, 0) * jnp.ones_like(outputs)
        return outputs, *backward(cotangent)

    return lambda *arrays: _Passes(*jax.device_get(run(weights, *arrays)))


def _segment_ids(first_id: int = 0, cut: int = 0) -> np.ndarray:
    """The tokens before the cut have the segment id `first_id`, and the rest 0."""
    return np.tile(np.where(np.arange(_LENGTH) < cut, first_id, 0), (_BATCH, 1))


def _check_training(layer: Mixer, phase: Phase, x: np.ndarray, other: np.ndarray) -> None:
    """Checks causality, documents, padding and gradients. `other` is a second input like `x`."""
    run = _both_passes(layer, phase)
    cotangent = other[..., :1]
    alone = run(x, _segment_ids(), cotangent)
    _require(np.isfinite(alone.outputs).all(), "its output isn't finite")

    for cut in _CUTS:
        with_other_end = run(np.concatenate([x[:, :cut], other[:, cut:]], axis=1), _segment_ids(), cotangent)
        is_unchanged = with_other_end.outputs == alone.outputs
        _require(is_unchanged[:, :cut].all(), f"it isn't causal: the tokens from {cut} on change earlier outputs")
        _require(not is_unchanged[..., : _MODEL.width].all(), "its output doesn't depend on its input")

    for cut in _DOCUMENT_STARTS:
        # Here `x` starts at the cut, after another document or after padding.
        delayed = np.concatenate([other[:, :cut], x[:, :-cut]], axis=1)
        expected = alone.outputs[:, :-cut]
        after_document = run(delayed, _segment_ids(1, cut), cotangent)
        leak = f"one document leaks into the next, which starts at token {cut}"
        _require(_close(after_document.outputs[:, cut:], expected), leak)
        delayed[:, :cut] = np.resize([np.nan, np.inf, -np.inf], (cut, 1))
        after_padding = run(delayed, _segment_ids(-1, cut), cotangent)
        leak = f"padding leaks into a document that starts at token {cut}"
        _require(np.isfinite(after_padding.outputs).all(), leak)
        _require(_close(after_padding.outputs[:, cut:], expected), leak)
        _require(_has_finite_gradients(after_padding), "a gradient isn't finite")

    _require(alone.input_gradient.any(), "no gradient reaches its input")
    # A gradient can be zero by chance, but NaN reaches every parameter that the results depend on.
    with_nan = run(x, _segment_ids(), np.full_like(cotangent, np.nan))
    for path, gradient in nnx.to_flat_state(with_nan.weight_gradients):
        _require(np.isnan(gradient.get_value()).any(), f"no gradient reaches {dotted(path)}")


def _has_finite_gradients(passes: _Passes) -> bool:
    gradients = jax.tree.leaves((passes.weight_gradients, passes.input_gradient))
    return all(np.isfinite(gradient).all() for gradient in gradients)


def _check_bfloat16(layer: Mixer, x: np.ndarray, other: np.ndarray, in_float32: np.ndarray) -> None:
    """Checks a layer that computes in bfloat16 against the output that the same weights give in float32."""
    x = x.astype(jnp.bfloat16)
    passes = _both_passes(layer, "train")(x, _segment_ids(), other[..., :1])
    _require(np.isfinite(passes.outputs).all(), "in bfloat16, its output isn't finite")
    _require(_has_finite_gradients(passes), "in bfloat16, a gradient isn't finite")

    # Rounding can change a sparse layer's choice, and so all of a token's output. A median overlooks such tokens.
    errors = np.linalg.norm(passes.outputs[..., : _MODEL.width] - in_float32, axis=-1)
    for start in range(0, _LENGTH, _STRETCH):
        stretch = slice(start, start + _STRETCH)
        size = np.linalg.norm(in_float32[:, stretch], axis=-1).mean()
        is_near = np.median(errors[:, stretch]) <= _BFLOAT16_TOLERANCE * size
        _require(is_near, f"in bfloat16, its output is far from that in float32, from about token {start} on")

    if _can_decode(layer):
        empty = jax.eval_shape(functools.partial(layer.init_cache, _BATCH, _LENGTH))
        _, extended = jax.eval_shape(_next_tokens, layer, x[:, :1], empty, None)
        types_before, types_after = ([array.dtype for array in jax.tree.leaves(cache)] for cache in (empty, extended))
        _require(types_before == types_after, "in bfloat16, extend changes the type of its cache, which no loop allows")


def _check_cache_bytes(layer: Mixer) -> None:
    for length in (1, 6, _LENGTH):
        arrays = jax.tree.leaves(jax.eval_shape(functools.partial(layer.init_cache, _BATCH, length)))
        actual = sum(array.size * array.dtype.itemsize for array in arrays) // _BATCH
        # A count of each sequence's tokens need not be declared.
        counters = [array for array in arrays if array.shape == (_BATCH,) and array.dtype.kind in "iu"]
        least = actual - sum(counter.dtype.itemsize for counter in counters)
        declared = layer.cache_bytes(length, 4)
        problem = f"its cache for {length} tokens has {actual} bytes, but it declares {declared}"
        _require(least <= declared <= actual, problem)


def _check_extend(layer: Mixer, x: np.ndarray, full_pass: np.ndarray) -> None:
    """Feeds `x` in uneven pieces, and compares each piece's output with the full pass's."""
    extend = jax.jit(_next_tokens)
    cache = layer.init_cache(_BATCH, _LENGTH)
    rows = np.arange(_BATCH)[:, None]
    starts = np.zeros(_BATCH, np.int32)
    pieces = itertools.cycle(_PIECES)
    while starts.min() < _LENGTH:
        piece_length, wanted_tokens = next(pieces)
        seq_lengths = np.minimum(wanted_tokens, _LENGTH - starts)
        columns = (starts[:, None] + np.arange(piece_length)) % _LENGTH
        is_real = np.arange(piece_length) < seq_lengths[:, None]
        y, cache = extend(layer, np.where(is_real[..., None], x[rows, columns], np.nan), cache, seq_lengths)
        agrees = _close(np.asarray(y)[is_real], full_pass[rows, columns][is_real])
        _require(agrees, f"extend differs from the full pass after {starts} tokens")
        starts = starts + seq_lengths


def _close(actual: ArrayLike, expected: ArrayLike) -> bool:
    return bool(np.linalg.norm(np.subtract(actual, expected)) <= _TOLERANCE * np.linalg.norm(expected))


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(f"the mixer fails: {problem}")
