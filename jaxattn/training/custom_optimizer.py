"""An optimiser that is given in Python, and how a run tells whether it is given the same one again."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jaxattn.config.train import CUSTOM
from jaxattn.errors import InputError
from jaxattn.model.decoder import Model, Weights

# One that is ready has its own learning rate. A function is given the schedule's at each step.
type Optimizer = optax.GradientTransformation | Callable[[Any], optax.GradientTransformation]

_TOY_LEARNING_RATE = 0.01
# The steps at which a schedule is sampled: all of the first 2,048, and then 1,024 in each doubling up to 16 million.
_DOUBLINGS = 24
_STEPS_IN_A_DOUBLING = 1024


def with_learning_rate(optimizer: Any, learning_rate: Any) -> optax.GradientTransformation:
    return optimizer if isinstance(optimizer, optax.GradientTransformation) else optimizer(learning_rate)


def name_for(optimizer: Optimizer, model: Model) -> str:
    """Returns what a run records as `train.optimizer`. It comes from 16 steps on toy weights."""
    if not isinstance(optimizer, optax.GradientTransformation) and not callable(optimizer):
        raise InputError(
            "optimizer must be optax's, or a function from the learning rate to one; for a name, set train.optimizer"
        )
    weights = _toy_weights(model)
    transform = with_learning_rate(optimizer, _TOY_LEARNING_RATE)

    def step(state: optax.OptState, scale: Any) -> tuple[optax.OptState, Float[Array, ""]]:
        updates, state = transform.update(optax.tree.scale(scale, weights), state, weights)
        return state, optax.tree.norm(updates)

    scales = np.array([1, -0.3, 2, 0.1] * 4, np.float32)
    _, sizes = jax.jit(lambda: jax.lax.scan(step, transform.init(weights), scales))()
    summary = f"{sizes.sum():.4g} {sizes[-1]:.4g}"
    return f"{CUSTOM}-{hashlib.sha256(summary.encode()).hexdigest()[:8]}"


def schedule_fingerprint(optimizer: Optimizer, model: Model) -> list[float]:
    """Returns the mean size of the optimiser's update in each doubling of the step, which shows its whole schedule.

    Optax's schedules read a count of steps in the state, so a late step is reached by setting that count.
    """
    weights = _toy_weights(model)
    transform = with_learning_rate(optimizer, _TOY_LEARNING_RATE)

    def update_size(step: Int[Array, ""]) -> Float[Array, ""]:
        def at_step(path: tuple, leaf: Any) -> Any:
            is_count = getattr(path[-1], "name", None) in ("count", "gradient_step")
            return jnp.asarray(step, jnp.result_type(leaf)) if is_count else leaf

        # An optimiser that accumulates gradients gives no update at its first calls, so a few are made.
        def call(state: optax.OptState, _: None) -> tuple[optax.OptState, Float[Array, ""]]:
            updates, state = transform.update(weights, state, weights)
            return state, optax.tree.norm(updates)

        state = jax.tree.map_with_path(at_step, transform.init(weights))
        return jax.lax.scan(call, state, length=4)[1].sum()

    starts = 2 ** np.arange(_DOUBLINGS)
    steps = np.linspace(starts, 2 * starts, _STEPS_IN_A_DOUBLING, endpoint=False, axis=1).astype(np.int32)
    sizes = jax.jit(lambda steps: jax.lax.map(jax.vmap(update_size), steps))(steps)
    return np.nan_to_num(np.asarray(sizes, np.float64)).mean(1).tolist()


def _toy_weights(model: Model) -> Weights:
    """Returns tiny weights with the names and ranks of the model's, so that an optimiser's masks apply to them."""
    weights: dict[str, Any] = {}
    for name, weight in model.parameters().items():
        weights[name] = np.linspace(0.5, 2, 2**weight.ndim, dtype=np.float32).reshape((2,) * weight.ndim)
    return weights
