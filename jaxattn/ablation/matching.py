"""Gives every arm's blocks the same parameters, by the width of its MLPs, or if it has none, by its depth.

The embeddings are the same for all, and with a large vocabulary they would hide a gap.
"""

from typing import NamedTuple

from jaxattn.ablation.config import Arm
from jaxattn.config.run import RunConfig
from jaxattn.errors import InputError
from jaxattn.model.cost import block_parameters, mlp_parameters, parameters
from jaxattn.model.decoder import Model

_TOLERANCE = 0.01  # so that any two arms are within 2%


class Target(NamedTuple):
    parameters: int  # in the blocks
    slack: float

    @classmethod
    def of(cls, reference: RunConfig, protocol: int) -> "Target":
        model = Model.abstract(reference)
        return cls(block_parameters(model), _TOLERANCE * (block_parameters if protocol > 1 else parameters)(model))

    def mismatch(self, model: Model) -> str | None:
        """Whole layers may not bring a model close enough."""
        if abs(excess := block_parameters(model) - self.parameters) <= 2 * self.slack:
            return None
        return (
            f"its blocks have {excess / self.parameters:+.1%} parameters over the others', and no MLP to adjust; "
            "give its mixers mlp: true"
        )

    def matched(self, arm: Arm) -> RunConfig:
        config, model, size = arm.config, Model.abstract(arm.config), arm.config.model
        lacking = self.parameters - block_parameters(model)
        per_unit = mlp_parameters(model) / size.mlp_width
        if not per_unit and "model.depth" in arm.own_keys:
            return config
        if not per_unit:
            repeats = round(self.parameters / block_parameters(model) * size.depth / config.period)
            return config.replace(model=size.replace(depth=max(repeats * config.period, len(config.pattern))))
        exact = size.mlp_width + lacking / per_unit
        # Round widths run faster.
        for width in (exact, *(round(exact / unit) * unit for unit in (64, 16, 4, 1))):
            if width == int(width) >= 1 and abs(width - exact) * per_unit < self.slack:
                return config.replace(model=size.replace(mlp_width=int(width)))
        raise InputError(
            f"arm {arm.name!r}: no MLP width gives its blocks full attention's {self.parameters:,} parameters; "
            "raise model.mlp_width"
        )
