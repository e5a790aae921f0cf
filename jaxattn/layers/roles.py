"""What each parameter is for. The optimiser, weight decay, FLOPs and the types of served weights follow from this."""

import enum
import math
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jaxattn.errors import InputError
from jaxattn.layers.mixer import Mixer

Path = tuple[Any, ...]

_FLAX_PROJECTIONS = nnx.Linear, nnx.LinearGeneral, nnx.Einsum
_FLAX_CONVOLUTIONS = nnx.Conv, nnx.ConvTranspose


class ParamRole(enum.Flag):
    """A parameter carries its role as NNX metadata, as in `nnx.Param(table, role=ParamRole.EMBEDDING)`.

    The first three roles say what the parameter is. The last three say how it is trained, and are added with `|`.

    Attributes:
        MATRIX: A linear map that each token passes through. Muon trains only these.
        EMBEDDING: A table whose rows are looked up.
        FILTER: The kernel of a convolution.
        NO_DECAY: It takes no weight decay, and Muon leaves it to AdamW.
        ADAMW: Muon leaves it to AdamW, and its weight decay stays.
        AUXILIARY: It learns from the auxiliary losses alone, and its gradient is clipped separately.
    """

    MATRIX = enum.auto()
    EMBEDDING = enum.auto()
    FILTER = enum.auto()
    NO_DECAY = enum.auto()
    ADAMW = enum.auto()
    AUXILIARY = enum.auto()


# The roles that say what a parameter is. One with none of them is a bias, a gain or a rate.
LARGE_WEIGHTS = ParamRole.MATRIX | ParamRole.EMBEDDING | ParamRole.FILTER


class MatrixAxes(NamedTuple):
    """A kernel is the matrix of its input axes by its output axes. Any other axes make it a stack of such matrices."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class ParamInfo(NamedTuple):
    """A parameter's role, with the defaults filled in."""

    role: ParamRole
    shape: tuple[int, ...]
    axes: MatrixAxes | None = None  # None unless it is a matrix
    compute_dtype: Any = None  # the type to which its layer converts a matrix at every call, if that is known
    is_guessed: bool = False  # whether only its shape says that it is a matrix

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def describe_parameters(module: nnx.Module) -> dict[str, ParamInfo]:
    """Returns the role of each of the module's parameters, by dotted path.

    A parameter's metadata decides first, then the Flax layer that holds it, and then its shape. The `no_decay` and
    `auxiliary` attributes of a mixer add their roles to the parameters that they name.
    """
    nodes = dict(nnx.iter_graph(module))
    mixers = {path: node for path, node in nodes.items() if isinstance(node, Mixer)}
    described = {}
    for path, node in nodes.items():
        if isinstance(node, nnx.Param):
            name = dotted(path)
            role = _role_in_metadata(node, name) | _role_from_mixers(path, mixers)
            described[name] = _describe(node, name, role, owner=nodes.get(path[:-1]))
    return described


def has_auxiliary_weights(module: nnx.Module) -> bool:
    return any(ParamRole.AUXILIARY in parameter.role for parameter in describe_parameters(module).values())


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _role_in_metadata(parameter: nnx.Param, name: str) -> ParamRole:
    role = parameter.get_metadata().get("role", ParamRole(0))
    if not isinstance(role, ParamRole):
        raise InputError(f"the role of {name} must be a jaxattn.layers.roles.ParamRole, not {role!r}")
    return role


def _role_from_mixers(path: Path, mixers: dict[Path, Mixer]) -> ParamRole:
    """Returns the roles that the mixers around a parameter give it by naming one of their attributes."""
    role = ParamRole(0)
    for depth in range(len(path)):
        mixer = mixers.get(path[:depth])
        if mixer is None:
            continue
        attributes = {dotted(path[depth : end + 1]) for end in range(depth, len(path))}
        if attributes.intersection(mixer.no_decay):
            role |= ParamRole.NO_DECAY
        if attributes.intersection(mixer.auxiliary):
            role |= ParamRole.AUXILIARY
    return role


def _describe(parameter: nnx.Param, name: str, role: ParamRole, owner: Any) -> ParamInfo:
    shape = np.shape(parameter.get_value())
    if not role & LARGE_WEIGHTS:
        role |= _role_in_flax_layer(parameter, owner)
    is_guessed = not role & (LARGE_WEIGHTS | ParamRole.NO_DECAY)
    if is_guessed:
        role |= ParamRole.MATRIX if len(shape) > 1 else ParamRole.NO_DECAY
    if ParamRole.MATRIX not in role:
        return ParamInfo(role, shape)

    is_flax_kernel = isinstance(owner, _FLAX_PROJECTIONS) and parameter is owner.kernel
    axes = _kernel_axes(owner) if is_flax_kernel else _declared_axes(parameter, name, len(shape))
    _check_axes(name, shape, axes)
    return ParamInfo(role, shape, axes, owner.dtype if is_flax_kernel else None, is_guessed)


def _role_in_flax_layer(parameter: nnx.Param, owner: Any) -> ParamRole:
    """Flax's layers put no role on their parameters, and a shape can't tell a matrix from a table or a 2-D bias."""
    if isinstance(owner, nnx.Embed) and parameter is owner.embedding:
        return ParamRole.EMBEDDING
    if not isinstance(owner, _FLAX_PROJECTIONS + _FLAX_CONVOLUTIONS):
        return ParamRole(0)
    if parameter is owner.bias:
        return ParamRole.NO_DECAY
    if parameter is not owner.kernel:
        return ParamRole(0)
    if isinstance(owner, _FLAX_CONVOLUTIONS):
        return ParamRole.FILTER
    axes = _kernel_axes(owner)
    # An einsum that sums over none of its kernel's axes, or adds no axis, uses the kernel as a gain.
    return ParamRole.MATRIX if axes.inputs and axes.outputs else ParamRole.NO_DECAY


def _kernel_axes(layer: nnx.Linear | nnx.LinearGeneral | nnx.Einsum) -> MatrixAxes:
    """The axes count from the end, since `nnx.vmap` stacks layers along a new first axis."""
    if isinstance(layer, nnx.Einsum):
        return _einsum_axes(layer.einsum_str)
    if isinstance(layer, nnx.LinearGeneral):
        first_output = -len(layer.out_features)
        first_input = first_output - len(layer.in_features)
        return MatrixAxes(tuple(range(first_input, first_output)), tuple(range(first_output, 0)))
    return MatrixAxes((-2,), (-1,))


def _einsum_axes(equation: str) -> MatrixAxes:
    """The kernel's input axes are those that are summed over, and its output axes those that the input lacks."""
    operands, result_letters = equation.split("->")
    input_letters, kernel_letters = operands.split(",")
    leading, _, trailing = kernel_letters.rpartition("...")
    axis_of = {letter: axis for axis, letter in enumerate(leading)}
    axis_of |= {letter: axis for axis, letter in enumerate(trailing, start=-len(trailing))}
    inputs = tuple(axis for letter, axis in axis_of.items() if letter not in result_letters)
    new_letters = set(result_letters) - set(input_letters)
    outputs = tuple(axis for letter, axis in axis_of.items() if letter in new_letters)
    return MatrixAxes(inputs, outputs)


def _declared_axes(parameter: nnx.Param, name: str, rank: int) -> MatrixAxes:
    """Unless the metadata has `matrix_axes`, the last axis is the output, as in Flax's initialisers."""
    match parameter.get_metadata().get("matrix_axes"):
        case None:
            return MatrixAxes(tuple(range(rank - 1)), (-1,))
        case (tuple() as inputs, tuple() as outputs):
            return MatrixAxes(inputs, outputs)
    raise InputError(f"the matrix_axes of {name} must be two tuples: the input axes, and the output axes")


def _check_axes(name: str, shape: tuple[int, ...], axes: MatrixAxes) -> None:
    rank = len(shape)
    listed = axes.inputs + axes.outputs
    distinct = {axis % rank for axis in listed if -rank <= axis < rank}
    if not axes.inputs or not axes.outputs or len(distinct) < len(listed):
        raise InputError(f"{name} has shape {shape}, so it can't be a matrix from axes {axes.inputs} to {axes.outputs}")
