"""One training step: gradients summed over micro-batches and devices, clipped, and applied by AdamW."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxattn.data.batches import Batch
from jaxattn.devices import Devices
from jaxattn.layers.mixer import Phase
from jaxattn.loss import summed_losses
from jaxattn.model import Model, Weights
from jaxattn.training.config import TrainConfig

Metrics = dict[str, Float[Array, ""]]


class State(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


class Stepper:
    def __init__(self, model: Model, config: TrainConfig, steps: int, devices: Devices) -> None:
        self._model, self._config, self._devices = model, config, devices
        self.rows = devices.rows_to_hold(config.batch, config.micro_batches)
        warmup = int(config.warmup_fraction * steps)
        self._schedule = optax.warmup_cosine_decay_schedule(
            init_value=config.learning_rate / (warmup + 1),
            peak_value=config.learning_rate,
            warmup_steps=warmup,
            decay_steps=steps,
            end_value=config.learning_rate * config.final_rate_fraction,
        )
        undecayed = _declared(model, "no_decay")
        decays = {name: weight.ndim > 1 and name not in undecayed for name, weight in model.weights().items()}
        self._optimizer = optax.adamw(
            self._schedule, config.beta1, config.beta2, weight_decay=config.weight_decay, mask=decays
        )

    def start(self, weights: Weights) -> State:
        return State(weights, self._optimizer.init(weights))

    def abstract_state(self) -> State:
        shapes = jax.eval_shape(self.start, self._model.weights())
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._devices.everywhere), shapes)

    def lower(self, phase: Phase) -> jax.stages.Lowered:
        """Compiled, it maps `(state, batch)` to `(state, metrics)`, and reuses the state's memory."""
        rows = jax.ShapeDtypeStruct((self.rows, self._config.length), jnp.int32, sharding=self._devices.by_row)
        step = jax.jit(functools.partial(self._step, phase), donate_argnums=0)
        return step.lower(self.abstract_state(), Batch(*[rows] * 3))  # type: ignore[arg-type]

    def gradients(self, phase: Phase, weights: Weights, batch: Batch) -> tuple[Weights, Metrics]:
        """Of the mean over the batch's scored tokens, and each loss's mean."""
        sums = self._devices.on_shares(functools.partial(self._summed_gradients, phase), summed=True)(weights, batch)
        return optax.tree.scale(1 / jnp.maximum(batch.scored.sum(), 1), sums)

    def _summed_gradients(self, phase: Phase, weights: Weights, batch: Batch) -> tuple[Weights, Metrics]:
        config = self._config

        @functools.partial(jax.grad, has_aux=True)
        def differentiate(weights: Weights, batch: Batch) -> tuple[Float[Array, ""], Metrics]:
            model = self._model.with_weights(weights)
            rows = summed_losses(model, batch, phase=phase, packed=config.packed, remat=config.remat)
            losses = jax.tree.map(jnp.sum, rows)
            return optax.tree.sum(losses), losses

        def accumulate(total: Weights, batch: Batch) -> tuple[Weights, Metrics]:
            gradients, losses = differentiate(weights, batch)
            return optax.tree.add(total, gradients), losses

        if config.micro_batches == 1:
            return differentiate(weights, batch)
        pieces = jax.tree.map(lambda x: x.reshape(config.micro_batches, -1, x.shape[1]), batch)
        gradients, losses = jax.lax.scan(accumulate, optax.tree.zeros_like(weights), pieces)
        return gradients, jax.tree.map(jnp.sum, losses)

    def _step(self, phase: Phase, state: State, batch: Batch) -> tuple[State, Metrics]:
        gradients, metrics = self.gradients(phase, state.weights, batch)
        # Clipped together, an auxiliary loss would shrink the language loss's steps.
        auxiliary = _declared(self._model, "auxiliary")
        clipped: Weights = {}
        for key, names in (("gradient_norm", gradients.keys() - auxiliary), ("aux_gradient_norm", auxiliary)):
            if group := {name: gradients[name] for name in sorted(names)}:
                metrics[key] = optax.tree.norm(group)
                clipped |= optax.tree.scale(jnp.minimum(1, self._config.clip_norm / metrics[key]), group)
        metrics["learning_rate"] = self._schedule(state.optimizer[0].count)
        updates, optimizer = self._optimizer.update(clipped, state.optimizer, state.weights)
        return State(optax.apply_updates(state.weights, updates), optimizer), metrics


def _declared(model: Model, declaration: str) -> set[str]:
    """The weights under the attributes that the mixers list in `declaration`."""
    owners = [(index, part) for index, mixer in enumerate(model.mixers) for part in getattr(mixer, declaration)]
    prefixes = tuple(f"blocks.{index}.mixer.{part}." for index, part in owners)
    return {name for name in model.weights() if f"{name}.".startswith(prefixes)}
