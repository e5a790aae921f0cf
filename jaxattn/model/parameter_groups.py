"""Which of a model's parameters the optimiser treats in which way, by their roles."""

from jaxattn.layers.roles import ParamRole, describe_parameters
from jaxattn.model.decoder import Model


def weights_with_role(model: Model, role: ParamRole) -> set[str]:
    """Returns the names of the parameters that have this role, or any of several."""
    return {name for name, parameter in describe_parameters(model).items() if parameter.role & role}


def decayed_weights(model: Model) -> set[str]:
    """Returns the names of the parameters that take weight decay."""
    return model.parameters().keys() - weights_with_role(model, ParamRole.NO_DECAY)


def muon_weights(model: Model) -> set[str]:
    """Returns the names of the parameters that Muon trains under `train.optimizer=muon`. AdamW trains the rest."""
    matrices = weights_with_role(model, ParamRole.MATRIX)
    return matrices - weights_with_role(model, ParamRole.NO_DECAY | ParamRole.ADAMW)
