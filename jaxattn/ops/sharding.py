"""Runs an op on each device's own sequences and heads, so that no backend has to know of meshes.

This needs a mesh with explicit axes, where an array's type says how it is split. Every array of a call and of its
result leads with the batch axis. A call's class says which arrays also have heads, and where:

- `head_axes` gives the axis for each field that has heads.
- `result_head_axes` gives the axis for each array of the result, or None if all heads share the one result.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array

# One entry of a `PartitionSpec`: the mesh axes that split an axis of an array.
MeshAxes = str | tuple[str, ...] | None


def spec_of(x: Array) -> tuple[MeshAxes, ...]:
    """Returns the mesh axes that split each axis of the array. They are all None unless the mesh is explicit."""
    return tuple(jax.typeof(x).sharding.spec)


def device_count(x: Array, axis: int) -> int:
    """Returns the number of parts into which an explicit mesh splits this axis of the array."""
    return math.prod(jax.typeof(x).sharding.mesh.shape[name] for name in _names(spec_of(x)[axis]))


def _names(mesh_axes: MeshAxes) -> tuple[str, ...]:
    return (mesh_axes,) if isinstance(mesh_axes, str) else mesh_axes or ()


def sharding_on_mesh_of(x: Array, *spec: MeshAxes) -> jax.NamedSharding | None:
    """Returns the `out_sharding` for a result that is computed from `x`, or None if no mesh splits `x`."""
    if not any(spec_of(x)):
        return None
    return jax.typeof(x).sharding.update(spec=PartitionSpec(*spec))


def sharded_like(x: Array, model: Array) -> Array:
    """Returns `x`, split over the mesh as the array `model` is."""
    if spec_of(x) == spec_of(model):
        return x
    return jax.sharding.reshard(x, jax.typeof(model).sharding)


def gathered_for(weight: Array, x: Array) -> Array:
    """Returns the weight, whole along the mesh axes that split the batch of `x`. FSDP stores it split along those."""
    batch_axes = set(_names(spec_of(x)[0]))
    if not any(batch_axes.intersection(_names(mesh_axes)) for mesh_axes in spec_of(weight)):
        return weight
    spec = [tuple(name for name in _names(mesh_axes) if name not in batch_axes) for mesh_axes in spec_of(weight)]
    return jax.sharding.reshard(weight, sharding_on_mesh_of(weight, *spec))


def on_each_shard(run: Callable[[Any], Any], call: Any) -> Any:
    """Returns `run(call)`, where each device runs the part of the call that it holds."""
    split_arrays = [x for x in jax.tree.leaves(call) if any(spec_of(x))]
    if not split_arrays:
        return run(call)
    if any(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(call)):
        # JAX can't differentiate one `shard_map` inside another that tracks what varies.
        raise ValueError(
            "the op's arrays are split over an explicit axis, inside a jax.shard_map over other axes; "
            "give that shard_map check_vma=False"
        )
    mesh = jax.typeof(split_arrays[0]).sharding.mesh
    batch_axes = next((spec_of(x)[0] for x in split_arrays if spec_of(x)[0]), None)
    head_axes, devices = _split_of_heads(call)

    def spec(axis: int | None) -> PartitionSpec:
        if axis is None:
            return PartitionSpec(batch_axes)
        return PartitionSpec(batch_axes, *[None] * (axis - 1), head_axes)

    def spec_of_array(x: Array, axis: int) -> PartitionSpec:
        return spec(axis if x.ndim > axis and x.shape[axis] % devices == 0 else None)

    def run_own_part(part: Any) -> Any:
        if head_axes is None:
            return run(part)
        part = _map_heads(lambda x, axis, whole: _own_heads(x, axis, whole.shape, head_axes), part, call)
        if call.result_head_axes is None:
            part = dataclasses.replace(part, head_devices=head_axes)
        return run(part)

    by_batch = jax.tree.map(lambda _: spec(None), call)
    in_specs = _map_heads(lambda _, axis, x: spec_of_array(x, axis), by_batch, call)
    out_specs = spec(None) if call.result_head_axes is None else tuple(map(spec, call.result_head_axes))
    placed = jax.tree.map(lambda x, spec: jax.sharding.reshard(x, jax.NamedSharding(mesh, spec)), call, in_specs)
    return jax.shard_map(run_own_part, mesh=mesh, in_specs=(in_specs,), out_specs=out_specs, check_vma=False)(placed)


def _split_of_heads(call: Any) -> tuple[MeshAxes, int]:
    """Returns the mesh axes that split the call's heads, and into how many parts."""
    for field, axis in call.head_axes.items():
        for x in jax.tree.leaves(getattr(call, field)):
            if x.ndim > axis and spec_of(x)[axis]:
                return spec_of(x)[axis], device_count(x, axis)
    return None, 1


def _map_heads(function: Callable[[Any, int, Array], Any], tree: Any, call: Any) -> Any:
    """Maps `function(leaf, head axis, the call's array)` over the fields with heads of a tree shaped like the call."""
    changed = {}
    for field, axis in call.head_axes.items():
        changed[field] = jax.tree.map(
            lambda leaf, x, axis=axis: function(leaf, axis, x), getattr(tree, field), getattr(call, field)
        )
    return dataclasses.replace(tree, **changed)


def _own_heads(x: Array, axis: int, whole_shape: tuple[int, ...], head_axes: MeshAxes) -> Array:
    """Key heads that are too few to split are on every device. Returns those that this device's query heads read."""
    if x.ndim <= axis:
        return x
    key_heads = whole_shape[axis]
    devices = lax.axis_size(head_axes)
    if key_heads == 1 or key_heads % devices == 0:
        return x
    groups = math.lcm(key_heads, devices)
    own_groups = groups // devices
    repeated = x.repeat(groups // key_heads, axis=axis)
    return lax.dynamic_slice_in_dim(repeated, own_groups * lax.axis_index(head_axes), own_groups, axis)
