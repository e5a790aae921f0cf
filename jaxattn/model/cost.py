"""What a model costs, by formula: each mixer's own, plus the MLPs and the head."""

import math
from typing import NamedTuple

import numpy as np

from jaxattn.layers.mixer import Flops, Lengths, Phase
from jaxattn.layers.parts import projection_flops
from jaxattn.model.decoder import Model


class Cost(NamedTuple):
    """For one document of some length. Bytes are those of one sequence's cache, without the weights."""

    parameters: int
    train_flops_per_token: float
    cache_bytes: int
    prefill_flops: float
    decode_flops_per_token: float
    decode_bytes_per_token: int
    decode_score_flops_per_token: float  # the part of a decoding step that compares the token with earlier ones


def parameters(model: Model) -> int:
    return sum(weight.size for weight in model.parameters().values())


def block_parameters(model: Model) -> int:
    return sum(weight.size for path, weight in model.parameters().items() if path.startswith("blocks."))


def mlp_parameters(model: Model) -> int:
    return sum(weight.size for path, weight in model.parameters().items() if ".mlp." in path)


def train_flops(model: Model, lengths: Lengths, phase: Phase) -> Flops:
    return np.sum([mixer.train_flops(lengths, phase) for mixer in model.mixers], axis=0) + 3 * other_flops(model)


def bytes_of_a_number(model: Model) -> int:
    """Served models hold bfloat16, as on an accelerator, unless `model.dtype` asks for float32."""
    return 4 if model.settings.dtype == "float32" else 2


def cost(model: Model, length: int, dense_fraction: float, entry_bytes: int | None = None) -> Cost:
    lengths = np.arange(1.0, length + 1)
    forward = sum((mixer.forward_flops(lengths) for mixer in model.mixers), np.full(length, other_flops(model)))
    dense, main = (train_flops(model, lengths, phase).mean() for phase in (model.phases[0], model.phases[-1]))
    entry_bytes = entry_bytes or bytes_of_a_number(model)
    tails = entry_bytes * sum(math.prod(block.canon.tail_shape) for block in model.blocks if block.canon)
    return Cost(
        parameters=parameters(model),
        train_flops_per_token=float(main + dense_fraction * (dense - main)),
        cache_bytes=tails + sum(mixer.cache_bytes(length, entry_bytes) for mixer in model.mixers),
        prefill_flops=float(forward.sum()),
        decode_flops_per_token=sum(mixer.decode_flops(length) for mixer in model.mixers) + other_flops(model),
        decode_bytes_per_token=tails + sum(mixer.decode_bytes(length, entry_bytes) for mixer in model.mixers),
        decode_score_flops_per_token=sum(mixer.decode_score_flops(length) for mixer in model.mixers),
    )


def other_flops(model: Model) -> float:
    """For a token, outside the mixers."""
    canons = sum(block.canon.kernel.size for block in model.blocks if block.canon)
    return sum(projection_flops(block.mlp) for block in model.blocks if block.mlp) + 2.0 * (
        model.embedding.size + canons
    )
