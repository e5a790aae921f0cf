"""Runs a model, under `shard_map`, from each device's shards of its weights."""

from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

from jaxattn.devices import AXIS
from jaxattn.model import Model, Weights


def from_shards(model: Model, shards: Weights) -> Model:
    """`model` has the whole shapes. A shard's gradient comes back summed over the devices; a whole weight's doesn't."""
    whole = model.weights()
    outside = {name: _gathered(shards[name], whole[name].shape) for name in whole if not name.startswith("blocks.")}
    built = model.with_weights(shards | outside)
    built.blocks = nnx.List([_Gathering(*pair) for pair in zip(built.blocks, model.blocks, strict=True)])  # type: ignore[misc]
    return built


class _Gathering(nnx.Module):
    """A block that gathers its weights when it is called, so that rematerialising it also lets go of them."""

    def __init__(self, shards: nnx.Module, whole: nnx.Module) -> None:
        self.shards, self.shapes = shards, tuple(weight.shape for weight in jax.tree.leaves(whole))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        shards, structure = jax.tree.flatten(self.shards)
        return jax.tree.unflatten(structure, map(_gathered, shards, self.shapes))(*arguments, **keywords)


def _gathered(shard: Array, shape: tuple[int, ...]) -> Array:
    for axis, size in enumerate(shape):
        if shard.shape[axis] != size:
            return jax.lax.all_gather(shard, AXIS, axis=axis, tiled=True)
    return shard
