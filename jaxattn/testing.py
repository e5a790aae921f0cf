"""A conformance check for mixers, ours and yours."""

import functools
import itertools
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
from jaxattn.layers.mixer import Activations, Mixer, Phase
from jaxattn.layers.roles import dotted

__all__ = ["check_mixer"]

_MODEL = ModelSettings(width=16, depth=2, heads=4, kv_heads=2, head_dim=8, mlp_width=16, window=4, top_k=5)
_BATCH = 2
_LENGTH = 40
_CUT = 17  # where the tokens change, or a document starts
_TOLERANCE = 1e-4
# For `extend`: a piece's length, and each sequence's real tokens in it. The long ones are longer than the window.
_PIECES = (9, (3, 0)), (9, (9, 2)), (1, (1, 1)), (1, (0, 1)), (9, (5, 9)), (1, (1, 1))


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

    Args:
        mixer: The class.
        **settings: Its config keys. Those that it shares with `model`, such as `heads`, have small defaults.
    """
    rng = np.random.default_rng(0)
    layer = _perturbed(_tiny_layer(mixer, settings), rng)
    x, other = rng.normal(size=(2, _BATCH, _LENGTH, _MODEL.width)).astype(np.float32)
    phases: list[Phase] = ["dense", "train"] if layer.has_dense_phase else ["train"]
    try:
        declarations.check_state(layer)
        declarations.check_flops(layer, _MODEL.width, _LENGTH)
        for phase in phases:
            _check_training(layer, phase, x, other)
    except InputError as error:
        raise AssertionError(f"the mixer fails: {error}") from None
    if mixer.extend is not Mixer.extend:
        _check_cache_bytes(layer)
        _check_extend(layer, x)


def _tiny_layer(mixer: type[Mixer], settings: dict[str, Any]) -> Mixer:
    keys = read_mixer(mixer.kind, {"kind": mixer.kind} | settings, _MODEL)
    rngs = nnx.Rngs(jax.random.key(0, impl="rbg"))  # compiles faster than the default
    dtype = jnp.dtype("float32")
    return build_mixer(
        mixer, keys, _MODEL.width, rngs=rngs, dtype=dtype, depth=_MODEL.depth, layer=0, norm_eps=_MODEL.norm_eps
    )


def _perturbed(layer: Mixer, rng: np.random.Generator) -> Mixer:
    """Adds noise to every parameter, so that one that starts at zero hides nothing."""
    structure, weights, *buffers = nnx.split(layer, nnx.Param, ...)
    weights = jax.tree.map(lambda x: (np.asarray(x) + rng.normal(0, 0.1, x.shape)).astype(x.dtype), weights)
    return nnx.merge(structure, jax.device_put(weights), *buffers)


def _outputs_and_losses(layer: Mixer, x: Activations, segment_ids: jax.Array, phase: Phase) -> jax.Array:
    arrays_before = jax.tree.leaves(layer)
    y, losses = layer.with_losses(x, segment_ids, phase)
    declarations.check_unchanged(layer, arrays_before)
    _require(isinstance(y, jax.Array), f"its output is a {type(y).__name__}, not one array")
    _require(y.shape == x.shape, f"its output has shape {y.shape}, but its input {x.shape}")
    _require(all(loss.shape == x.shape[:2] for loss in losses.values()), "a loss isn't [batch, time]")
    return jnp.dstack([y, *losses.values()])


def _check_training(layer: Mixer, phase: Phase, x: np.ndarray, other: np.ndarray) -> None:
    """Checks causality, documents, padding and gradients. `other` is a second input like `x`."""
    structure, weights, *buffers = nnx.split(layer, nnx.Param, ...)

    @jax.jit
    def both_passes(weights: nnx.State, x: Activations, segment_ids: jax.Array, cotangent: jax.Array) -> tuple:
        def forward(weights: nnx.State, x: Activations) -> jax.Array:
            layer = nnx.merge(structure, weights, *buffers, copy=True)
            return _outputs_and_losses(layer, x, segment_ids, phase)

        outputs, backward = jax.vjp(forward, weights, x)
        cotangent = jnp.where(segment_ids[..., None] >= 0, cotangent, 0) * jnp.ones_like(outputs)
        return outputs, *backward(cotangent)

    def run(x: np.ndarray, first_id: int = 0, cotangent_scale: float = 1) -> _Passes:
        """The tokens before the cut have the segment id `first_id`, and the rest 0."""
        segment_ids = np.tile(np.where(np.arange(_LENGTH) < _CUT, first_id, 0), (_BATCH, 1))
        cotangent = np.float32(cotangent_scale) * other[..., :1]
        return _Passes(*jax.device_get(both_passes(weights, x, segment_ids, cotangent)))

    alone = run(x)
    _require(np.isfinite(alone.outputs).all(), "its output isn't finite")
    with_other_end = run(np.concatenate([x[:, :_CUT], other[:, _CUT:]], axis=1))
    is_unchanged = with_other_end.outputs == alone.outputs
    _require(is_unchanged[:, :_CUT].all(), "it isn't causal: later tokens change earlier outputs")
    _require(not is_unchanged[..., : _MODEL.width].all(), "its output doesn't depend on its input")

    # Here `x` starts at the cut, after another document or after padding.
    delayed = np.concatenate([other[:, :_CUT], x[:, :-_CUT]], axis=1)
    expected = alone.outputs[:, :-_CUT]
    after_document = run(delayed, first_id=1)
    _require(_close(after_document.outputs[:, _CUT:], expected), "one document leaks into the next")
    delayed[:, :_CUT] = np.resize([np.nan, np.inf, -np.inf], (_CUT, 1))
    after_padding = run(delayed, first_id=-1)
    _require(np.isfinite(after_padding.outputs).all(), "padding leaks into a document")
    _require(_close(after_padding.outputs[:, _CUT:], expected), "padding leaks into a document")

    for gradient in jax.tree.leaves((after_padding.weight_gradients, after_padding.input_gradient)):
        _require(np.isfinite(gradient).all(), "a gradient isn't finite")
    _require(alone.input_gradient.any(), "no gradient reaches its input")
    # A gradient can be zero by chance, but NaN reaches every parameter that the results depend on.
    with_nan = run(x, cotangent_scale=np.nan)
    for path, gradient in nnx.to_flat_state(with_nan.weight_gradients):
        _require(np.isnan(gradient.get_value()).any(), f"no gradient reaches {dotted(path)}")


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


def _check_extend(layer: Mixer, x: np.ndarray) -> None:
    """Feeds `x` in uneven pieces, and compares each piece's output with the full pass's."""
    full_pass = np.asarray(jax.jit(type(layer).__call__)(layer, x))
    extend = jax.jit(type(layer).extend)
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
