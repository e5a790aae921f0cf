"""One training step: gradients summed over micro-batches and devices, clipped, and applied."""

import concurrent.futures
import functools
import json
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, UInt32

from jaxattn.config.model import ModelConfig
from jaxattn.config.run import RunConfig
from jaxattn.config.train import CUSTOM, StepConfig
from jaxattn.errors import InputError
from jaxattn.evaluation.score import Scorer
from jaxattn.layers.mixer import MIXERS, Phase
from jaxattn.model.batch import Batch
from jaxattn.model.decoder import Model, Weights
from jaxattn.model.devices import AXES, DATA, Devices
from jaxattn.model.loss import SOWN, summed_losses
from jaxattn.ops.record import Verdicts
from jaxattn.training.custom_optimizer import Optimizer, with_learning_rate
from jaxattn.training.fsdp import from_shards
from jaxattn.training.optimizers import auxiliary_weights, optimizer_for

Metrics = dict[str, Float[Array, ""]]


class State(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


class TrainStep:
    """Holds all that a run compiles: the step of each phase, the first state, and the scorers."""

    def __init__(self, config: RunConfig, devices: Devices, optimizer: Optimizer | None = None) -> None:
        if optimizer is None and config.train.optimizer.startswith(CUSTOM):
            raise InputError("this run has an optimiser of your own; pass the same one to jaxattn.train")
        self._custom_optimizer = optimizer
        self._architecture, self._config = _compiled_in(config)
        self.devices = devices
        self.model = Model.abstract(self._architecture)
        self.batch = devices.padded_batch(self._config.batch, self._config.micro_batches)
        self.scorer = Scorer(self.model, devices, self._config.micro_batch, packed=self._config.packed)
        self.packing_scorer = (
            self.scorer if self._config.packed else Scorer(self.model, devices, self._config.micro_batch, packed=True)
        )
        self._compiled: dict[Phase, jax.stages.Compiled] = {}

        def placed(x: Array) -> jax.ShapeDtypeStruct:
            sharding = devices.split(x.shape) if self._config.shard_weights else devices.everywhere
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        weights = self.model.weights()
        self.shapes: State = jax.tree.map(placed, State(weights, jax.eval_shape(self._new_moments, weights)))
        self._shardings = jax.tree.map(lambda x: x.sharding, self.shapes)
        self._start_in_place = jax.jit(self._start, out_shardings=self._shardings)

    def compiled(self, phase: Phase) -> jax.stages.Compiled:
        if phase not in self._compiled:
            self._compiled[phase] = self.lower(phase).compile()
        return self._compiled[phase]

    def compile_side_by_side(self, phases: list[Phase]) -> None:
        """Compiles the steps and the scorer in threads, since one compilation leaves cores idle."""
        # A GPU's compiler times kernels on the card, and several hosts' must go in step.
        if jax.default_backend() != "cpu" or jax.process_count() > 1:
            return
        with concurrent.futures.ThreadPoolExecutor() as pool:
            steps = {phase: pool.submit(self.lower(phase).compile) for phase in phases if phase not in self._compiled}
            if steps:
                self.scorer.lower(self.model.weights(), self._config.length).compile()
        self._compiled |= {phase: step.result() for phase, step in steps.items()}

    def start(self, seed: int) -> State:
        """Returns a fresh state. With sharded weights, each device draws only its own shards."""
        if self._config.shard_weights or jax.process_count() > 1:
            return self._start_in_place(np.uint32(seed))
        return jax.device_put(self._start(np.uint32(seed)), self._shardings)  # which has far less to compile

    def start_from(self, weights: Weights) -> State:
        """Returns a state with a copy of these weights, since a step reuses its state's memory."""
        return jax.device_put(State(weights, self._new_moments(weights)), self._shardings, may_alias=False)

    def placed(self, state: State) -> State:
        """Returns the state as this step shards it. An earlier stage may have sharded it otherwise."""
        return jax.device_put(state, self._shardings)

    def _start(self, seed: UInt32[Array | np.uint32, ""]) -> State:
        weights = Model(self._architecture, rngs=nnx.Rngs(jax.random.key(seed))).weights()
        return State(weights, self._new_moments(weights))

    def _new_moments(self, weights: Weights) -> optax.OptState:
        return self._optimizer(0).init(_floats(weights))

    def _optimizer(self, learning_rate: float | Float[Array, ""]) -> optax.GradientTransformation:
        if self._custom_optimizer is not None:
            return with_learning_rate(self._custom_optimizer, learning_rate)
        return optimizer_for(self._config, self.model, learning_rate, list(_floats(self.model.weights())))

    def lower(self, phase: Phase) -> jax.stages.Lowered:
        """Lowers the step, which maps `(state, batch, learning_rate)` to `(state, metrics)` in the state's memory."""
        sequences = jax.ShapeDtypeStruct(
            (self.batch, self._config.length), jnp.int32, sharding=self.devices.by_sequence
        )
        learning_rate = jax.ShapeDtypeStruct((), jnp.float32, sharding=self.devices.everywhere)
        results = self._shardings, self.devices.everywhere
        step = jax.jit(functools.partial(self._step, phase), donate_argnums=0, out_shardings=results)
        return step.lower(self.shapes, Batch(*[sequences] * 3), learning_rate)  # type: ignore[arg-type]

    def gradients(self, phase: Phase, weights: Weights, batch: Batch) -> tuple[Weights, Metrics]:
        """Returns the gradients, the mean loss of the scored tokens, and each auxiliary loss's mean over real ones."""
        devices = self.devices
        parameters = self.model.parameters()
        specs = {name: sharding.spec for name, sharding in self._shardings.weights.items()}

        def on_device(shards: Weights, batch: Batch) -> tuple[Weights, Metrics]:
            scored_tokens = jnp.maximum(jax.lax.psum(batch.scored.sum(), DATA), 1)
            real_tokens = jnp.maximum(jax.lax.psum((batch.segment_ids >= 0).sum(), DATA), 1)
            gradients, losses = self._summed_gradients(phase, shards, batch, aux_weight=scored_tokens / real_tokens)
            # A sharded weight's gradient has been summed over the devices as it was scattered.
            unsharded = {name: gradients[name] for name in parameters if shards[name].shape == parameters[name].shape}
            summed, losses = jax.lax.psum((unsharded, losses), AXES)
            means = {name: loss / (scored_tokens if name == "loss" else real_tokens) for name, loss in losses.items()}
            return optax.tree.scale(1 / scored_tokens, gradients | summed), means

        arguments = specs, devices.by_sequence.spec
        results = {name: specs[name] for name in parameters}, devices.everywhere.spec
        run = jax.shard_map(on_device, mesh=devices.mesh, in_specs=arguments, out_specs=results, check_vma=False)
        return run(weights, batch)

    def _summed_gradients(
        self, phase: Phase, weights: Weights, batch: Batch, aux_weight: Array
    ) -> tuple[Weights, Metrics]:
        config = self._config
        parameters = {name: weights[name] for name in self.model.parameters()}

        @functools.partial(jax.grad, has_aux=True)
        def differentiate(parameters: Weights, batch: Batch) -> tuple[Float[Array, ""], Metrics]:
            both = weights | parameters
            model = from_shards(self.model, both) if config.shard_weights else self.model.with_weights(both)
            shard = self.devices.sequence_shard(batch)
            losses = summed_losses(model, batch, phase=phase, packed=config.packed, remat=config.remat, shard=shard)
            auxiliary = [loss for name, loss in losses.items() if name != "loss" and not name.startswith(SOWN)]
            return losses["loss"] + aux_weight * sum(auxiliary), losses

        def accumulate(total: Weights, batch: Batch) -> tuple[Weights, Metrics]:
            gradients, losses = differentiate(parameters, batch)
            return optax.tree.add(total, gradients), losses

        count = self.devices.micro_batches(config.batch, config.micro_batches)
        if count == 1:
            return differentiate(parameters, batch)
        pieces = jax.tree.map(lambda x: x.reshape(count, -1, x.shape[1]), batch)
        gradients, losses = jax.lax.scan(accumulate, optax.tree.zeros_like(parameters), pieces)
        return gradients, jax.tree.map(jnp.sum, losses)

    def _step(self, phase: Phase, state: State, batch: Batch, learning_rate: Float[Array, ""]) -> tuple[State, Metrics]:
        gradients, metrics = self.gradients(phase, state.weights, batch)
        # Clipped together, an auxiliary loss would shrink the language loss's steps.
        auxiliary = auxiliary_weights(self.model)
        clipped: Weights = {}
        for key, names in (("gradient_norm", gradients.keys() - auxiliary), ("aux_gradient_norm", auxiliary)):
            if names:
                group = {name: gradients[name] for name in sorted(names)}
                metrics[key] = optax.tree.norm(group)
                clipped |= optax.tree.scale(jnp.minimum(1, self._config.clip_norm / metrics[key]), group)
        floats = _floats(state.weights)
        updates, moments = self._optimizer(learning_rate).update(
            optax.tree.zeros_like(floats) | clipped, state.optimizer, floats
        )
        trained = {name: optax.apply_updates(floats[name], updates[name]) for name in gradients}
        # Of the new weights, so that an update that overflows is seen before it is saved.
        return State(state.weights | trained, moments), metrics | {"weight_norm": optax.tree.norm(trained)}


_in_use: weakref.WeakValueDictionary[object, TrainStep] = weakref.WeakValueDictionary()


def shared_train_step(
    config: RunConfig, devices: Devices, verdicts: Verdicts, optimizer: Optimizer | None = None
) -> TrainStep:
    """Returns one `TrainStep` for all runs that differ only in seed, rate, budget or data, so they compile once."""
    settings = (part.model_dump_json() for part in _compiled_in(config))
    classes = (MIXERS[config.mixer(name).kind] for name in config.pattern)  # a notebook may define one anew
    key = *settings, *classes, json.dumps(verdicts, sort_keys=True), devices.mesh, id(optimizer)
    return _in_use.get(key) or _in_use.setdefault(key, TrainStep(config, devices, optimizer))


def _compiled_in(config: RunConfig) -> tuple[ModelConfig, StepConfig]:
    """Returns all of a config that a `TrainStep` keeps, and so all that it can depend on."""
    return ModelConfig.part_of(config), StepConfig.part_of(config.train)


def _floats(weights: Weights) -> Weights:
    """Returns the weights that a checkpoint has the optimiser's moments for, though a buffer's stay zero."""
    return {name: weight for name, weight in weights.items() if jnp.issubdtype(weight.dtype, jnp.floating)}
