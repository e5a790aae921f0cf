"""Gives every arm's blocks the same parameters, by the width of its MLPs, or if it has none, by its depth.

The embeddings are the same for all, and with a large vocabulary they would hide a gap.
"""

from jaxattn.ablation.config import Arm
from jaxattn.config.run import RunConfig
from jaxattn.errors import InputError
from jaxattn.model.cost import block_parameters, mlp_parameters
from jaxattn.model.decoder import Model

_TOLERANCE = 0.01  # of the target, so that any two arms with MLPs are within 2%
_LARGEST_FAIR_GAP = 0.02  # whole layers may not bring a model closer


def mismatch(parameters: int, target: int) -> str | None:
    """Says why an arm with that many parameters in its blocks can't be ranked. Planning and reporting both ask this."""
    if abs(parameters - target) <= _LARGEST_FAIR_GAP * target:
        return None
    return f"its blocks have {parameters / target - 1:+.1%} parameters over the others'"


def matched(arm: Arm, target: int) -> RunConfig:
    """Returns the arm's config, changed so that its blocks have about `target` parameters."""
    config = arm.config
    size = config.model
    model = Model.abstract(config)
    parameters_a_unit = mlp_parameters(model) / size.mlp_width
    if not parameters_a_unit and "model.depth" in arm.own_keys:
        return config
    if not parameters_a_unit:
        repeats = round(target / block_parameters(model) * size.depth / config.period)
        return config.replace(model=size.replace(depth=max(repeats * config.period, len(config.pattern))))

    exact = size.mlp_width + (target - block_parameters(model)) / parameters_a_unit
    round_widths = [round(exact / multiple) * multiple for multiple in (64, 16, 4, 1)]  # these run faster
    for width in (exact, *round_widths):
        if width == int(width) >= 1 and abs(width - exact) * parameters_a_unit < _TOLERANCE * target:
            return config.replace(model=size.replace(mlp_width=int(width)))
    raise InputError(
        f"arm {arm.name!r}: no MLP width gives its blocks full attention's {target:,} parameters; raise model.mlp_width"
    )
