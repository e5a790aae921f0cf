"""What the layers show of their insides to `nnx.capture`, and how a model collects what a user's layer sows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxattn.errors import InputError
from jaxattn.layers.roles import dotted

# By the path inside the layer, such as "mean_gate" or "router.entropy".
SownScalars = dict[str, Float[Array, ""]]


class AttentionWeights(nnx.Variable):
    """Asks `nnx.capture` for each head's attention, as `[batch, heads, queries, keys]`.

    It isn't an `nnx.Intermediate`, since no layer computes that matrix otherwise, and it grows with the length squared.
    """


def captured_types(module: nnx.Module) -> set[type]:
    """Returns the types that `nnx.capture` is collecting from the module. Flax has no public way to ask."""
    return {type(variable) for variable in getattr(module, "__captures__", ())}


def show[Value](module: nnx.Module, name: str, value: Value) -> Value:
    """Sows the value as an `nnx.Intermediate` if that is being captured, and returns it."""
    module.sow(nnx.Intermediate, name, value, capture_noop=True)
    return value


def call_and_collect[Result](run: Callable[[Any], Result], layer: nnx.Module) -> tuple[Result, SownScalars]:
    """Returns `run(layer)`, and the mean of each scalar that the layer has sown as an `nnx.Intermediate`.

    Raises if the layer has changed its variables. A model calls a copy of it, so the change would be lost.
    """
    if captured_types(layer):  # then what it sows is the caller's
        return run(layer), {}
    layer = jax.tree.map(lambda array: array, layer)  # capturing changes the module, which may be a closure's
    arrays_before = jax.tree.leaves(layer)
    result, sown = nnx.capture(run, nnx.Intermediate)(layer)
    if list(map(id, jax.tree.leaves(layer))) != list(map(id, arrays_before)):
        raise InputError(
            f"{type(layer).__name__} changes its own variables when called, and training wouldn't keep that"
        )

    scalars = {}
    for path, variable in nnx.to_flat_state(sown):
        value = variable.get_value()
        values = value if isinstance(value, tuple) else (value,)  # by default, `sow` appends to a tuple
        if values and all(map(_is_scalar, values)):
            scalars[dotted(path)] = jax.lax.stop_gradient(jnp.array(values, jnp.float32).mean())
    return result, scalars


def _is_scalar(value: object) -> bool:
    return isinstance(value, ArrayLike) and jnp.ndim(value) == 0
