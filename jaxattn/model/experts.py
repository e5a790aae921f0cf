"""A mixture of experts, which can be counted here but not built."""

from pydantic import NonNegativeInt, PositiveInt

from jaxattn.model.cost import Cost, count_parameters
from jaxattn.model.decoder import Model
from jaxattn.runtime.schema import Section


class Experts(Section):
    """The experts take the place of the model's MLPs. Each is a gated MLP, with three matrices."""

    count: PositiveInt
    active: PositiveInt  # for one token
    width: PositiveInt  # of each
    shared_width: NonNegativeInt = 0  # of an MLP that every token also passes
    dense_layers: NonNegativeInt = 0  # that keep their MLPs
    bias: bool = False

    def applied(self, cost: Cost, model: Model, length: int) -> Cost:
        """Returns the model's cost with experts, given its cost with dense MLPs."""
        replaced = model.mlps[self.dense_layers :]
        added_flops = 2 * self._multiplies(model) * len(replaced) - sum(mlp.forward_flops() for mlp in replaced)
        active_parameters = self._active_parameters(model) * len(replaced)
        return cost._replace(
            parameters=cost.parameters - count_parameters(replaced) + active_parameters + self.idle_parameters(model),
            train_flops_per_token=cost.train_flops_per_token + 3 * added_flops,
            prefill_flops=cost.prefill_flops + length * added_flops,
            decode_flops_per_token=cost.decode_flops_per_token + added_flops,
        )

    def idle_parameters(self, model: Model) -> int:
        """Returns the parameters, over all layers, of the experts that a token doesn't pass."""
        layers = len(model.mlps) - self.dense_layers
        per_expert = 3 * self.width * model.settings.width + self._biases_per_expert(model)
        return (self.count - self.active) * per_expert * layers

    def _multiplies(self, model: Model) -> int:
        """Returns a token's multiply-adds in one layer: in its experts, the shared MLP and the router."""
        hidden_width = self.active * self.width + self.shared_width
        return (3 * hidden_width + self.count) * model.settings.width

    def _active_parameters(self, model: Model) -> int:
        """Returns the parameters of one layer that a token uses."""
        router_biases = self.count if self.bias else 0
        return self._multiplies(model) + router_biases + self.active * self._biases_per_expert(model)

    def _biases_per_expert(self, model: Model) -> int:
        return 2 * self.width + model.settings.width if self.bias else 0
