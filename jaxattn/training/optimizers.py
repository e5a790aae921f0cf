"""The optimisers and the learning-rate schedules, all from optax."""

from typing import Any

import optax
from optax.contrib import MuonDimensionNumbers

from jaxattn.config.train import StepConfig, TrainConfig
from jaxattn.layers.roles import ParamRole, describe_parameters
from jaxattn.model.decoder import Model
from jaxattn.model.parameter_groups import decayed_weights, muon_weights, weights_with_role

# With updates of this root mean square, Muon takes AdamW's learning rate (arxiv.org/abs/2502.16982).
_MUON_RMS = 0.2


def optimizer_for(
    config: StepConfig, model: Model, learning_rate: Any, names: list[str]
) -> optax.GradientTransformation:
    """Returns the configured optimiser, for a dict of the weights with those names."""
    decayed = decayed_weights(model)
    decay_mask = {name: name in decayed for name in names}
    adamw = optax.adamw(learning_rate, config.beta1, config.beta2, weight_decay=config.weight_decay, mask=decay_mask)
    if config.optimizer == "adamw":
        return adamw

    muon = optax.contrib.muon(
        learning_rate,
        weight_decay=config.weight_decay,
        consistent_rms=_MUON_RMS,
        muon_weight_dimension_numbers=_dimension_numbers(model, names),
    )
    matrices = muon_weights(model)
    labels = {name: "muon" if name in matrices else "adamw" for name in names}
    return optax.partition({"muon": muon, "adamw": adamw}, labels)


def _dimension_numbers(model: Model, names: list[str]) -> dict[str, MuonDimensionNumbers]:
    """Returns each matrix's input and output axes. Optax wants an entry for the other weights too, and ignores it."""
    numbers = dict.fromkeys(names, MuonDimensionNumbers())
    for name, parameter in describe_parameters(model).items():
        if name in numbers and parameter.axes is not None:
            numbers[name] = MuonDimensionNumbers(parameter.axes.inputs, parameter.axes.outputs)
    return numbers


def auxiliary_weights(model: Model) -> set[str]:
    """Returns the names of the weights that learn from the auxiliary losses alone."""
    return weights_with_role(model, ParamRole.AUXILIARY)


def schedule_for(config: TrainConfig, steps: int) -> optax.Schedule:
    """Returns the learning rate as a function of the step, for a run of that many steps."""
    peak = config.learning_rate
    warmup_steps = int(config.warmup_fraction * steps)
    first_rate = peak / (warmup_steps + 1)
    last_rate = peak * config.final_rate_fraction
    if config.schedule == "cosine":
        return optax.warmup_cosine_decay_schedule(first_rate, peak, warmup_steps, steps, last_rate)

    decay_steps = max(round(config.decay_fraction * steps), 1)
    decay_steps = min(decay_steps, steps - warmup_steps)
    warmup = optax.linear_schedule(first_rate, peak, warmup_steps)
    stable = optax.constant_schedule(peak)
    decay = optax.linear_schedule(peak, last_rate, decay_steps)
    return optax.join_schedules([warmup, stable, decay], [warmup_steps, steps - decay_steps])
