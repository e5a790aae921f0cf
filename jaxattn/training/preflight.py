"""What can be learned about a run by tracing it, before anything is compiled."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.config.run import RunConfig
from jaxattn.data.batches import Sequences
from jaxattn.data.context import share_beyond
from jaxattn.errors import InputError
from jaxattn.layers.mixer import MIXERS, Activations, Mixer, Phase
from jaxattn.layers.sequence_parallel import SequenceShard
from jaxattn.model.decoder import Model
from jaxattn.model.devices import TIME
from jaxattn.ops import record
from jaxattn.ops.backends import Choice, record_choices
from jaxattn.ops.hardware import missing_hardware

_LEAST_SHARE = 0.1


def check_hardware(config: RunConfig) -> None:
    """An op runs a named backend wherever it is told to, and would fail deep in the compiler."""
    for name in config.pattern:
        backend = getattr(config.mixer(name), "backend", "auto")
        if needed := missing_hardware(backend):
            key = f"mixers.{name}.backend" if "backend" in config.mixers[name] else "model.backend"
            device = jax.local_devices()[0].device_kind
            raise InputError(f"{key}={backend} needs {needed}, but the device here is {device}; use auto")


def is_built_in_on_auto(config: RunConfig) -> bool:
    """Such a model takes any input, on any chip."""
    mixers = [config.mixer(name) for name in config.pattern]
    return all(
        MIXERS[each.kind].__module__.startswith("jaxattn.") and dict(each)["backend"] == "auto" for each in mixers
    )


def sequences_on_a_device(config: RunConfig, devices: int) -> int:
    """Returns the batch that an op is called with: one device's share of a micro-batch."""
    sharers = max(devices // config.train.sequence_shards, 1)
    return math.ceil(config.train.micro_batch / sharers)


def op_calls(config: RunConfig, model: Model, sequences: int, phases: Sequence[Phase] = ()) -> dict[str, list[Choice]]:
    """For each mixer, the distinct calls that it makes in training, and what runs them."""
    shape = sequences, config.train.length

    def apply(phase: Phase, mixer: Mixer, x: Activations) -> object:
        zeros, count = jnp.zeros(shape, jnp.int32), config.train.sequence_shards
        segment_ids, shard = zeros if config.train.packed else None, SequenceShard(TIME, zeros)

        def on_part() -> object:
            return mixer.with_losses(shard.own(x), shard.own(segment_ids), phase, shard=shard)

        if count > 1 and mixer.splits_time:
            return jax.vmap(on_part, axis_name=TIME, axis_size=count)()
        return mixer.with_losses(x, segment_ids, phase)

    found: dict[str, list[Choice]] = {}
    x = jax.ShapeDtypeStruct((*shape, config.model.width), config.model.compute_dtype)
    for name in dict.fromkeys(config.layers):
        try:
            with record_choices() as choices:
                for phase in phases or model.phases:
                    jax.eval_shape(functools.partial(apply, phase), model.mixers[config.layers.index(name)], x)
        except ValueError as refusal:
            raise InputError(f"mixer {name!r}: {refusal}") from refusal
        found[name] = list({(record.label_of(choice.call), choice.backend): choice for choice in choices}.values())
    return found


def backend_choices(config: RunConfig, model: Model, devices: int = 1) -> list[dict[str, Any]]:
    """What `run.json` says of each call: the layers that make it, the backend that it gets, and why."""
    found = [
        {"mixer": name, "layers": [index for index, layer in enumerate(config.layers) if layer == name]}
        | {field: getattr(choice, field) for field in ("op", "backend", "options", "reason", "call")}
        for stage in config.stage_configs
        for name, choices in op_calls(stage, model, sequences_on_a_device(stage, devices)).items()
        for choice in choices
    ]
    return list({repr(choice): choice for choice in found}.values())


def backend_summary(choices: list[dict[str, Any]]) -> list[str]:
    """A line for each mixer. A CPU has nothing faster than XLA, so there the reasons are left to `run.json`."""
    lines = []
    for name, layers in {choice["mixer"]: choice["layers"] for choice in choices}.items():
        ops: dict[str, dict[str, None]] = {}
        for choice in (choice for choice in choices if choice["mixer"] == name):
            reason = "" if jax.default_backend() == "cpu" else f" ({choice['reason']})"
            ops.setdefault(choice["backend"] + reason, {})[choice["op"]] = None
        lines.append(f"{len(layers)} x {name}: " + "; ".join(f"{', '.join(ops[on])} on {on}" for on in ops))
    return lines


def span_warnings(config: RunConfig, stages: list[Sequences]) -> list[str]:
    """It is enough that a span matters in the longest stage."""
    warnings, sequences = [], max(reversed(stages), key=lambda each: each.length)
    for key, span in config.spans:
        if span >= sequences.length:
            warnings.append(f"{key}={span} covers all of train.length={sequences.length}, so it is just full attention")
        elif (share := share_beyond(span, sequences)) < _LEAST_SHARE:
            warnings.append(f"only {share:.0%} of tokens have more context than {key}={span}, so it hardly matters")
    return warnings
