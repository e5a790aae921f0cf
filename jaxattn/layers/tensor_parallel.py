"""Tensor parallelism: a mesh axis splits each layer's heads, with their weights and their cache."""

import jax
from flax import nnx

from jaxattn.errors import InputError
from jaxattn.layers.mixer import Mixer
from jaxattn.layers.roles import dotted


def shard_heads[Module: nnx.Module](module: Module, axis: str) -> Module:
    """Returns a copy of a layer, or of a model, in which an axis of the current mesh splits every mixer's heads.

    The weights keep their names, shapes and values, so a checkpoint doesn't depend on the mesh. Those that all heads
    share, and those outside the mixers, stay where they are.

    Args:
        module: A mixer, or any NNX module that holds some.
        axis: The name of an explicit axis of the mesh that `jax.set_mesh` has set.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if axis not in mesh.explicit_axes:
        raise InputError(
            f"shard_heads needs jax.set_mesh, with a mesh that has an explicit axis {axis!r}; "
            f"the explicit axes now are {list(mesh.explicit_axes)}"
        )
    module = nnx.clone(module)
    for _, mixer in nnx.iter_modules(module):
        if isinstance(mixer, Mixer):
            _shard_in_place(mixer, axis, mesh.shape[axis])
    return module


def _shard_in_place(mixer: Mixer, axis: str, devices: int) -> None:
    head_axes = mixer.head_axes(devices)
    for path, parameter in nnx.to_flat_state(nnx.state(mixer, nnx.Param)):
        head_axis = head_axes.get(dotted(path), head_axes.get(str(path[0])))
        if head_axis is None:
            continue
        weight = parameter.get_value()
        if weight.shape[head_axis] % devices:
            raise InputError(
                f"{devices} devices can't split the {weight.shape[head_axis]} channels of "
                f"{type(mixer).__name__}.{dotted(path)}"
            )
        spec = list(jax.typeof(weight).sharding.spec)
        spec[head_axis] = axis
        parameter.set_value(jax.sharding.reshard(weight, jax.P(*spec)))
