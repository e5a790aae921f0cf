"""A conformance check for mixers, ours and yours."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import ArrayLike

from jaxattn.layers.mixer import Activations, AuxLosses, Context, Mixer, Phase, mixer_config
from jaxattn.layers.size import Size
from jaxattn.ops.documents import positions

__all__ = ["check_mixer"]

_SIZE = Size(width=16, depth=2, heads=4, kv_heads=2, head_dim=8, mlp_width=16, window=4, top_k=5, dtype="float32")
_LENGTH, _CUT = 40, 17
_TOLERANCE = 1e-4


def check_mixer(mixer: type[Mixer], **settings: Any) -> None:
    """Raises `AssertionError` unless a tiny `mixer`, with these config keys and perturbed weights, keeps the rules.

    It must be causal, let nothing cross from one document or from padding to another, and state positive FLOPs. If
    it has a cache, any split into pieces must give the full pass's output, and the cache must have the declared bytes.
    """
    rng = np.random.default_rng(0)
    config = mixer_config(mixer.kind, {"kind": mixer.kind} | settings, _SIZE)
    layer = mixer(config, _SIZE, rngs=nnx.Rngs(jax.random.key(0, impl="rbg")))  # compiles faster than the default
    layer = jax.tree.map(lambda weight: weight + rng.normal(0, 0.1, weight.shape).astype(weight.dtype), layer)
    x, other = rng.normal(size=(2, 2, _LENGTH, _SIZE.width)).astype(np.float32)

    phases: list[Phase] = ["dense", "train"] if layer.has_dense_phase else ["train"]
    for phase in phases:
        _check_isolation(layer, phase, x, other)
        flops = layer.train_flops(np.arange(1.0, _LENGTH + 1), phase)
        _require(np.shape(flops) == (_LENGTH,) and np.all(flops > 0), "its FLOPs aren't one positive number a token")
    if mixer.extend is not Mixer.extend:
        _check_cache(layer, x)


def _check_isolation(layer: Mixer, phase: Phase, x: np.ndarray, other: np.ndarray) -> None:
    @jax.jit
    def run(layer: Mixer, x: Activations, segment_ids: jax.Array) -> tuple[Activations, AuxLosses]:
        return layer(x, Context(segment_ids, positions(segment_ids), phase))

    def results(x: np.ndarray, first_id: int = 0) -> np.ndarray:
        """The output and the losses, side by side. The tokens before the cut have `first_id`, and the rest 0."""
        y, losses = run(layer, x, np.tile(np.where(np.arange(_LENGTH) < _CUT, first_id, 0), (2, 1)))
        _require(y.shape == x.shape, f"its output has shape {y.shape}, but its input {x.shape}")
        _require(all(loss.shape == x.shape[:2] for loss in losses.values()), "a loss isn't [batch, time]")
        return np.dstack([y, *losses.values()])

    alone = results(x)
    _require(np.isfinite(alone).all(), "its output isn't finite")
    changed = results(np.concatenate([x[:, :_CUT], other[:, _CUT:]], axis=1))
    _require(np.array_equal(changed[:, :_CUT], alone[:, :_CUT]), "it isn't causal: later tokens change earlier outputs")
    late = np.concatenate([other[:, :_CUT], x[:, :-_CUT]], axis=1)
    _require(_close(results(late, 1)[:, _CUT:], alone[:, :-_CUT]), "one document leaks into the next")
    padded = results(late, -1)
    _require(np.isfinite(padded).all() and _close(padded[:, _CUT:], alone[:, :-_CUT]), "padding leaks into a document")


def _check_cache(layer: Mixer, x: np.ndarray) -> None:
    for length in (1, 6, _LENGTH):
        real = sum(leaf.nbytes for leaf in jax.tree.leaves(layer.init_cache(2, length))) // 2
        declared = layer.cache_bytes(length, 4)
        _require(real == declared, f"its cache for {length} tokens has {real} bytes, but it declares {declared}")

    @jax.jit
    def extend(layer: Mixer, x: Activations, cache: Any, starts: jax.Array, counts: jax.Array) -> tuple:
        steps = jnp.arange(x.shape[1])
        context = Context(jnp.where(steps < counts[:, None], 0, -1), starts[:, None] + steps, "inference")
        return layer.extend(x, context, cache)

    whole = jax.jit(lambda layer, x: layer(x, Context(None, jnp.arange(_LENGTH)[None], "inference"))[0])(layer, x)
    cache, starts = layer.init_cache(2, _LENGTH), np.zeros(2, np.int32)
    # The piece's width, and each row's real tokens in it. The wide ones are longer than the window.
    pieces = itertools.cycle([(9, (3, 0)), (9, (9, 2)), (1, (1, 1)), (1, (0, 1)), (9, (5, 9)), (1, (1, 1))])
    while starts.min() < _LENGTH:
        width, wanted = next(pieces)
        counts, places = np.minimum(wanted, _LENGTH - starts), (starts[:, None] + np.arange(width)) % _LENGTH
        y, cache = extend(layer, x[[[0], [1]], places], cache, starts, counts)
        kept = np.arange(width) < counts[:, None]
        expected = np.asarray(whole)[[[0], [1]], places]
        _require(
            _close(np.asarray(y)[kept], expected[kept]), f"extend differs from the full pass after {starts} tokens"
        )
        starts = starts + counts


def _close(actual: ArrayLike, expected: ArrayLike) -> bool:
    return bool(np.linalg.norm(np.subtract(actual, expected)) <= _TOLERANCE * np.linalg.norm(expected))


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(f"the mixer fails: {problem}")
