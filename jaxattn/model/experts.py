"""A mixture of experts, which can be counted here but not built."""

from pydantic import NonNegativeInt, PositiveInt

from jaxattn.layers.parts import projection_flops
from jaxattn.model.cost import Cost
from jaxattn.model.decoder import Model, named_weights
from jaxattn.runtime.schema import Section


class Experts(Section):
    """They take the place of the model's MLPs."""

    count: PositiveInt
    active: PositiveInt  # for one token
    width: PositiveInt  # of each
    shared_width: NonNegativeInt = 0  # of an MLP that every token also passes
    dense_layers: NonNegativeInt = 0  # that keep their MLPs
    bias: bool = False

    def applied(self, cost: Cost, model: Model, length: int) -> Cost:
        """From the cost of the same model with dense MLPs."""
        mlps = [block.mlp for block in model.blocks if block.mlp][self.dense_layers :]
        dense = sum(weight.size for mlp in mlps for weight in named_weights(mlp).values())
        products = (3 * (self.active * self.width + self.shared_width) + self.count) * model.settings.width
        flops = 2 * products * len(mlps) - sum(map(projection_flops, mlps))
        stored = products + self.bias * (self.count + self.active * self._biases(model))
        return cost._replace(
            parameters=cost.parameters - dense + stored * len(mlps) + self.idle_parameters(model),
            train_flops_per_token=cost.train_flops_per_token + 3 * flops,
            prefill_flops=cost.prefill_flops + length * flops,
            decode_flops_per_token=cost.decode_flops_per_token + flops,
        )

    def idle_parameters(self, model: Model) -> int:
        """Those of the experts that a token doesn't pass."""
        each = 3 * self.width * model.settings.width + self.bias * self._biases(model)
        return (self.count - self.active) * each * (sum(bool(block.mlp) for block in model.blocks) - self.dense_layers)

    def _biases(self, model: Model) -> int:
        return 2 * self.width + model.settings.width
