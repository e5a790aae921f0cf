"""Holds a user's layer to what the trainer and a comparison assume of it."""

import jax
import numpy as np
from flax import nnx

from jaxattn.errors import InputError
from jaxattn.layers.mixer import Flops, Lengths, Mixer
from jaxattn.layers.roles import ParamRole, describe_parameters


def check_state(mixer: Mixer) -> None:
    """Raises unless all that the mixer holds is a parameter with a valid role, or a buffer to store."""
    for path, node in nnx.iter_graph(mixer):
        name = f"{type(mixer).__name__}.{path[0]}" if path else ""
        if isinstance(node, nnx.RngState):  # a step doesn't advance it, so dropout would draw one mask for ever
            raise InputError(
                f"{name} holds RNG state, which training doesn't carry from step to step; "
                "use rngs only to draw the weights, and leave out dropout"
            )
        if isinstance(node, jax.Array | np.ndarray):
            raise InputError(f"{name} holds a bare array; use nnx.Param to train it, or nnx.Variable to store it")
    describe_parameters(mixer)  # raises for an invalid role


def check_flops(mixer: Mixer, width: int, length: int) -> None:
    """Raises if the mixer understates its cost, which would get it more tokens than the others for one budget."""
    name = type(mixer).__name__
    forward = _least_forward_flops(mixer, width)
    lengths = np.arange(1.0, length + 1)
    _check_declared(f"{name}'s forward_flops", mixer.forward_flops(lengths), lengths, forward)
    _check_declared(f"{name}'s train_flops", mixer.train_flops(lengths, "train"), lengths, 3 * forward)
    if mixer.has_dense_phase:
        dense = mixer.train_flops(lengths, "dense")
        _check_declared(f"{name}'s train_flops in the dense phase", dense, lengths, 3 * forward)


def _least_forward_flops(mixer: Mixer, width: int) -> int:
    """Returns what a token costs in the mixer's matrices and filters."""
    flops = 0
    for parameter in describe_parameters(mixer).values():
        # A bare array with no axis of the model's width may well be a table, and a guess must not refuse a layer.
        may_be_table = parameter.is_guessed and width not in parameter.shape
        if parameter.role & (ParamRole.MATRIX | ParamRole.FILTER) and not may_be_table:
            flops += 2 * parameter.size
    return flops


def _check_declared(method: str, flops: Flops, lengths: Lengths, least: int) -> None:
    if np.shape(flops) != lengths.shape or not np.all(np.isfinite(flops) & (flops > 0)):
        raise InputError(f"{method} must give one positive number of FLOPs for each token")
    if flops.mean() < least / 2:
        raise InputError(
            f"{method} declares {flops.mean():,.0f} FLOPs a token, but its projections alone cost {least:,}"
        )
