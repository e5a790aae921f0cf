"""Estimates a run's memory, chooses ways to make it fit, and refuses a run that can't."""

import contextlib
import functools
import itertools
import logging
import math
from typing import NamedTuple

import jax
import psutil
from flax import nnx

from jaxattn.config.key_roles import Role
from jaxattn.config.run import RunConfig
from jaxattn.config.spec import RunSpec
from jaxattn.config.train import StepConfig
from jaxattn.errors import InputError
from jaxattn.layers.roles import describe_parameters
from jaxattn.layers.short_conv import ShortConvolution
from jaxattn.model.decoder import Model
from jaxattn.model.devices import Devices, split_axis
from jaxattn.model.loss import logit_block
from jaxattn.runtime import hosts
from jaxattn.runtime.units import binary_bytes
from jaxattn.training.custom_optimizer import Optimizer, with_learning_rate

log = logging.getLogger(__name__)

# The estimate aims within a fifth of the compiler's count for an H100, and a quarter of a process's peak on a CPU. So a
# choice leaves room, and only a run that is far over is refused before it is compiled.
_ROOM = 1.25
_FAR_OVER = 2
# Fitted to steps that were built for an H100: the numbers that a block keeps for each output of a linear map, and the
# bytes of a logit with its gradient.
_KEPT_AN_OUTPUT = 2.1
_BYTES_A_LOGIT = 9
# What a process holds on a CPU beside its arrays, as measured. Each phase's program has code for every layer.
_LIBRARIES = 500 << 20  # Python with JAX, Flax and Orbax, a tokenizer, and XLA's compiler once it has run
_PROGRAM_A_LAYER = 16 << 20
_COMPILING_A_LAYER = 16 << 20
_COMPILING_ANY_MODEL = 64 << 20  # the kernels that no layer declares in its `compiler_bytes`
_READING_BACK = 256 << 20  # the arrays of a checkpoint that are checked at once, packed and unpacked


class Estimate(NamedTuple):
    """Bytes on each chip. A CPU is one chip, however many devices it is split into."""

    state: int  # weights, their gradients and the optimiser's moments
    activations: int
    process: int = 0  # on a CPU: libraries, programs, and what compiling or saving takes beyond a step


class MemoryEstimator:
    """Estimates a step's memory on a GPU or a TPU.

    It looks at one turn of a model's pattern, so that an absurd depth is refused as quickly as any.

    Args:
        optimizer: One that was given in Python, in place of `train.optimizer`.
    """

    def __init__(self, config: RunConfig, optimizer: Optimizer | None = None) -> None:
        self._size = config.model
        period = len(config.pattern)
        self._model = Model.abstract(config.replace(model=self._size.replace(depth=min(self._size.depth, period))))
        self._repeats = [len(range(index, self._size.depth, period)) for index in range(len(self._model.blocks))]
        self._shapes = [[x.shape for x in jax.tree.leaves(block)] for block in self._model.blocks]
        self._outer_shapes = [x.shape for name, x in self._model.weights().items() if not name.startswith("blocks.")]
        self._kept = list(map(self._kept_for_a_token, self._model.blocks))
        self._moments_a_weight = 2 if optimizer is None else _moments_a_weight(optimizer, Model.abstract(config))

    def estimate(self, train: StepConfig, devices: int) -> Estimate:
        weights, moments = self._weights_and_moments(train, devices)
        gradients = weights * _copies_of_gradients(train, devices)
        return Estimate(weights + moments + gradients, self._activations(train, devices))

    def _weights_and_moments(self, train: StepConfig, devices: int) -> tuple[int, int]:
        """Returns the bytes of the weights on one device, and those of the optimiser's state."""

        def on_a_device(shapes: list[tuple[int, ...]]) -> int:
            parts = [devices if train.shard_weights and split_axis(x, devices) is not None else 1 for x in shapes]
            return 4 * sum(math.prod(shape) // count for shape, count in zip(shapes, parts, strict=True))

        in_blocks = self._over_layers([on_a_device(shapes) for shapes in self._shapes])
        weights = on_a_device(self._outer_shapes) + in_blocks
        moments = int(self._moments_a_weight * weights)
        if train.optimizer == "muon":  # it has only one moment for a block's matrices
            moments -= in_blocks
        return weights, moments

    def _activations(self, train: StepConfig, devices: int) -> int:
        """Returns the bytes that one device keeps for the backward pass, with the most that it needs briefly."""
        size = self._size
        assert size.vocab_size
        tokens = _tokens_on_a_device(train, devices)
        kept = self._kept_by_blocks(train)
        # With recomputation, each block keeps only its float32 input, and one at a time has the rest.
        residual = 4 * size.width * size.residual_streams
        for_a_token = residual * size.depth + max(kept) if train.remat else self._over_layers(kept)
        logits = _BYTES_A_LOGIT * logit_block(tokens) * size.vocab_size
        return tokens * for_a_token + max(logits, self._scratch(train, tokens))

    def _kept_by_blocks(self, train: StepConfig) -> list[int]:
        """Returns the bytes that each block of the pattern keeps of a token, with those of its mixer's op."""
        mixers = self._model.mixers
        return [kept + mixer.kept_bytes(train.length) for kept, mixer in zip(self._kept, mixers, strict=True)]

    def _scratch(self, train: StepConfig, tokens: int) -> int:
        return max(mixer.scratch_bytes(tokens) for mixer in self._model.mixers)

    def _over_layers(self, of_blocks: list[int]) -> int:
        return sum(count * amount for count, amount in zip(self._repeats, of_blocks, strict=True))

    def _kept_for_a_token(self, block: nnx.Module) -> int:
        """Returns the bytes that a block keeps of a token for the backward pass."""
        projected = 0
        for parameter in describe_parameters(block).values():
            if parameter.axes:
                projected += parameter.size // math.prod(parameter.shape[axis] for axis in parameter.axes.inputs)
        parts = [part for _, part in nnx.iter_modules(block)]
        convolved = sum(part.tail_shape[1] for part in parts if isinstance(part, ShortConvolution))
        return int(self._size.compute_dtype.itemsize * (_KEPT_AN_OUTPUT * projected + convolved))

    def fitted(self, config: RunConfig, devices: int, capacity: float) -> RunConfig:
        """Gives each stage that wouldn't fit the cheapest ways to save memory that do, of `train.raise_to_fit`."""
        free = set(config.train.raise_to_fit)
        if not config.stages:
            return config.with_train(**self._changes(config.train, free, devices, capacity))
        stages = []
        for stage, whole in zip(config.stages, config.stage_configs, strict=True):
            changes = self._changes(whole.train, free - stage.train.keys(), devices, capacity)
            stages.append(stage.replace(train=stage.train | changes))
        return config.replace(stages=stages)

    def _changes(self, train: StepConfig, free: set[str], devices: int, capacity: float) -> dict[str, int]:
        """Returns the keys to raise. Accumulation costs least, then FSDP, recomputation and sequence parallelism."""
        lengths = math.gcd(devices, train.length, getattr(train, "test_length", None) or 0)
        choices: dict[str, list] = {
            "sequence_shards": [count for count in range(1, lengths + 1) if lengths % count == 0],
            "remat": [True],
            "shard_weights": [True] if devices > 1 else [],
            "micro_batches": [min(1 << power, train.batch) for power in range(train.batch.bit_length() + 1)],
        }
        for key, values in choices.items():
            current = getattr(train, key)
            higher = [value for value in values if value > current]
            choices[key] = [current, *higher] if key in free else [current]
        needs = {}
        for chosen in itertools.product(*choices.values()):
            needs[chosen] = sum(
                self.estimate(train.model_copy(update=dict(zip(choices, chosen, strict=True))), devices)
            )
            if _ROOM * needs[chosen] <= capacity:
                break
        best = min(needs, key=needs.__getitem__)
        return {key: value for key, value in zip(choices, best, strict=True) if value != getattr(train, key)}


class CpuMemoryEstimator(MemoryEstimator):
    """Estimates the peak resident memory of a process that trains on a CPU, with all of its devices.

    The process compiles, steps and saves in turn, and `Trainer` gives back what each of those has freed.
    """

    def estimate(self, train: StepConfig, devices: int) -> Estimate:
        local_devices = max(devices // jax.process_count(), 1)
        weights, moments = self._weights_and_moments(train, devices)
        whole_weights, whole_moments = self._weights_and_moments(train, devices=1)
        gradients = weights * _copies_of_gradients(train, devices)
        activations = self._activations(train, devices)
        if weights < whole_weights:  # each device gathers them for validation, and without `remat` for a step
            activations += whole_weights
        # XLA has all the updates beside all the gradients, in the memory that the activations had.
        activations = max(activations, 2 * weights - gradients)
        stepping = local_devices * (gradients + activations)

        programs = len(self._model.phases)  # they are compiled side by side
        compiling = programs * (self._compiling_kernels + _COMPILING_A_LAYER * self._size.depth)
        # Orbax packs a whole checkpoint before it writes any. Loading holds one more copy of the state, too.
        checkpoint = whole_weights + whole_moments
        saving = checkpoint + min(checkpoint, _READING_BACK)
        beyond_a_step = max(compiling, saving, stepping) - stepping
        return Estimate(
            state=local_devices * (weights + moments + gradients),
            activations=local_devices * activations,
            process=_LIBRARIES + programs * _PROGRAM_A_LAYER * self._size.depth + beyond_a_step,
        )

    @functools.cached_property
    def _compiling_kernels(self) -> int:
        """Returns the bytes that the compiler takes for the distinct kernels of one program."""
        by_family: dict[str, int] = {}
        for _, part in nnx.iter_modules(self._model):
            by_family |= getattr(part, "compiler_bytes", {})
        return _COMPILING_ANY_MODEL + sum(by_family.values())

    def _kept_by_blocks(self, train: StepConfig) -> list[int]:
        length = train.length // train.sequence_shards
        on_cpu = [mixer.kept_bytes_on_cpu(length) for mixer in self._model.mixers]
        return [sum(parts) for parts in zip(super()._kept_by_blocks(train), on_cpu, strict=True)]

    def _scratch(self, train: StepConfig, tokens: int) -> int:
        """XLA fuses less on a CPU, so a block's backward pass needs half as much again as the block has kept."""
        return max(super()._scratch(train, tokens), tokens * max(self._kept_by_blocks(train)) // 2)


def _moments_a_weight(optimizer: Optimizer, model: Model) -> float:
    """Returns the size of an optimiser's state over that of the weights."""
    weights = model.parameters()
    state = jax.eval_shape(with_learning_rate(optimizer, 0).init, weights)
    state_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    return state_bytes / sum(4 * x.size for x in weights.values())


def _batch_shards(train: StepConfig, devices: int) -> int:
    return max(devices // train.sequence_shards, 1)


def _tokens_on_a_device(train: StepConfig, devices: int) -> int:
    sequences = math.ceil(train.micro_batch / _batch_shards(train, devices))
    return sequences * train.length // train.sequence_shards


def _copies_of_gradients(train: StepConfig, devices: int) -> int:
    """Returns 2 if a device sums the gradients of several micro-batches, and otherwise 1."""
    accumulates = train.micro_batches > 1 and train.batch > _batch_shards(train, devices)
    return 2 if accumulates else 1


def estimator_here(config: RunConfig, optimizer: Optimizer | None = None) -> MemoryEstimator:
    """Returns the estimator for this machine's kind of device."""
    kind = CpuMemoryEstimator if jax.default_backend() == "cpu" else MemoryEstimator
    return kind(config, optimizer)


def capacity(devices: Devices) -> int:
    """Returns the bytes of one chip, which for a CPU are the host's."""
    return (devices.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total


def with_stored_choices(config: RunConfig, stored: RunConfig | None, devices: int) -> RunConfig:
    """Returns the config with the ways to save memory that its folder's run had, where the user has set none."""
    if stored is None:
        return config
    keys = set(config.train.raise_to_fit)
    if any(devices % stage.train.sequence_shards for stage in stored.stage_configs):
        keys.discard("sequence_shards")
    if (stored.train.batch, stored.train.length) == (config.train.batch, config.train.length):
        config = config.with_train(**stored.train.model_dump(include=keys))
    if len(stored.stages) == len(config.stages):
        stages = []
        for old, new in zip(stored.stages, config.stages, strict=True):
            kept = {key: value for key, value in old.train.items() if key in keys}
            stages.append(new.replace(train=kept | new.train))
        with contextlib.suppress(InputError):  # as when a stage's length has changed
            config = config.replace(stages=stages)
    return config


def fitted_here(config: RunConfig, optimizer: Optimizer | None = None, *, quiet: bool = False) -> RunConfig:
    """Fits the run to this machine. All hosts take the choice that the one with the least memory would make."""
    mebibytes = -hosts.all_reduce_max(-(capacity(Devices()) >> 20))
    fitted = estimator_here(config, optimizer).fitted(config, jax.device_count(), mebibytes << 20)
    changes = RunSpec(config).diff(RunSpec(fitted), Role.SPEED)
    if changes and not quiet:
        log.info("To fit in memory, this run takes %s", " and ".join(f"{each.key}={each.new}" for each in changes))
    return fitted


def check_estimate(config: RunConfig, devices: Devices, optimizer: Optimizer | None = None) -> None:
    needed = estimator_here(config, optimizer).estimate(config.train, devices.mesh.size)
    check(needed, config.train, devices.mesh.size, capacity(devices), is_certain=False)


def check_compiled(step: jax.stages.Compiled, config: RunConfig, devices: Devices) -> None:
    counted = step.memory_analysis()
    if counted:
        on_a_chip = len(devices.mesh.local_devices) if jax.default_backend() == "cpu" else 1
        needed = Estimate(on_a_chip * counted.argument_size_in_bytes, on_a_chip * counted.temp_size_in_bytes)
        check(needed, config.train, devices.mesh.size, capacity(devices), is_certain=True)


def check(needed: Estimate, train: StepConfig, devices: int, limit: float, is_certain: bool) -> None:
    if devices % train.sequence_shards:
        raise InputError(f"train.sequence_shards={train.sequence_shards} must divide the {devices} devices")
    if sum(needed) <= limit * (1 if is_certain else _FAR_OVER):
        return
    if needed.state > min(limit, needed.activations):
        remedies = {
            "lower model.width, model.mlp_width or model.depth": True,
            "set train.shard_weights=true": devices > 1 and not train.shard_weights,
        }
    else:
        remedies = {
            "lower train.batch or train.length": True,
            "raise train.micro_batches": train.micro_batch * train.sequence_shards > devices,
            "raise train.sequence_shards": train.micro_batch * train.sequence_shards < devices,
            "set train.remat=true": not train.remat,
        }
    raise InputError(
        f"the run needs about {binary_bytes(sum(needed))} on each chip ({binary_bytes(needed.state)} for weights and "
        f"optimiser), which has {binary_bytes(int(limit))}; {', or '.join(text for text in remedies if remedies[text])}"
    )
