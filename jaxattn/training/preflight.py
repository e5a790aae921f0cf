"""What can be learned about a run by tracing it, before anything is compiled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.data.batches import Rows
from jaxattn.errors import InputError
from jaxattn.layers.mixer import Activations, Context, Mixer, Phase
from jaxattn.model import Model
from jaxattn.ops.backends import record_choices
from jaxattn.training.config import RunConfig

_LEAST_SHARE = 0.1


def backend_choices(config: RunConfig, model: Model) -> list[dict[str, object]]:
    """For each mixer's ops, the layers that use it, the backend that it gets, and why."""
    shape = config.train.micro_batch, config.train.length

    def apply(phase: Phase, mixer: Mixer, x: Activations) -> object:
        zeros = jnp.zeros(shape, jnp.int32)
        return mixer(x, Context(zeros if config.train.packed else None, zeros, phase))

    found: list[dict[str, object]] = []
    x = jax.ShapeDtypeStruct((*shape, config.model.width), config.model.arithmetic)
    for name in dict.fromkeys(config.layers):
        layers = [index for index, layer in enumerate(config.layers) if layer == name]
        try:
            with record_choices() as choices:
                for phase in model.phases:
                    jax.eval_shape(functools.partial(apply, phase), model.mixers[layers[0]], x)
        except ValueError as refusal:
            raise InputError(f"mixer {name!r}: {refusal}") from refusal
        found += [{"mixer": name, "layers": layers} | choice._asdict() for choice in dict.fromkeys(choices)]
    return found


def share_beyond(span: int, rows: Rows) -> float:
    """The share of tokens that have more context than `span`."""
    counts = rows.position_counts(rows.sample(1 << 22))
    return float(np.sum(counts[span:]) / np.sum(counts))


def span_warnings(config: RunConfig, rows: Rows) -> list[str]:
    warnings = []
    for key, span in config.spans:
        if span >= config.train.length:
            warnings.append(
                f"{key}={span} covers all of train.length={config.train.length}, so it is just full attention"
            )
        elif (share := share_beyond(span, rows)) < _LEAST_SHARE:
            warnings.append(f"only {share:.0%} of tokens have more context than {key}={span}, so it hardly matters")
    return warnings
