"""The optimisers and the learning-rate schedules, all from optax."""

from typing import Any

import optax
from flax import nnx

from jaxattn.config.train import StepConfig, TrainConfig
from jaxattn.model.decoder import Model


def optimizer_for(
    config: StepConfig, model: Model, learning_rate: Any, names: list[str]
) -> optax.GradientTransformation:
    """For the weights with those names."""
    matrices = {name for name, weight in model.parameters().items() if weight.ndim > 1 and ".canon." not in name}
    decayed = matrices - declared(model, "no_decay")
    decays = {name: name in decayed for name in names}
    if config.optimizer == "adamw":
        return optax.adamw(learning_rate, config.beta1, config.beta2, weight_decay=config.weight_decay, mask=decays)
    # Muon is for the blocks' linear maps. At this RMS it takes AdamW's learning rate (arxiv.org/abs/2502.16982).
    linear = {
        ".".join(map(str, (*path, "kernel"))) for path, part in nnx.iter_modules(model) if isinstance(part, nnx.Linear)
    }
    muon = optax.contrib.muon(learning_rate, weight_decay=config.weight_decay, consistent_rms=0.2)
    adamw = optax.adamw(
        learning_rate,
        config.beta1,
        config.beta2,
        weight_decay=config.weight_decay,
        mask=lambda own: {name: decays[name] for name in own},
    )
    labels = {name: "muon" if name in linear & decayed else "adamw" for name in names}
    return optax.partition({"muon": muon, "adamw": adamw}, labels)


def auxiliary_weights(model: Model) -> set[str]:
    """Returns the names of the weights that learn from the auxiliary losses alone."""
    return declared(model, "auxiliary")


def declared(model: Model, declaration: str) -> set[str]:
    """The weights under the attributes that the mixers list in `declaration`."""
    owners = [(index, part) for index, mixer in enumerate(model.mixers) for part in getattr(mixer, declaration)]
    prefixes = tuple(f"blocks.{index}.mixer.{part}." for index, part in owners)
    return {name for name in model.parameters() if f"{name}.".startswith(prefixes)}


def schedule_for(config: TrainConfig, steps: int) -> optax.Schedule:
    peak, warmup = config.learning_rate, int(config.warmup_fraction * steps)
    first, last = peak / (warmup + 1), peak * config.final_rate_fraction
    if config.schedule == "cosine":
        return optax.warmup_cosine_decay_schedule(first, peak, warmup, steps, last)
    decay = min(max(round(config.decay_fraction * steps), 1), steps - warmup)  # warm up, stay, then decay
    parts = (
        optax.linear_schedule(first, peak, warmup),
        optax.constant_schedule(peak),
        optax.linear_schedule(peak, last, decay),
    )
    return optax.join_schedules(parts, [warmup, steps - decay])
