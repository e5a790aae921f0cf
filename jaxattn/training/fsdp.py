"""FSDP: runs a model, under `shard_map`, from each device's shards of its weights."""

import dataclasses
import functools
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

from jaxattn.model.decoder import Model, Weights
from jaxattn.model.devices import AXES


def from_shards(model: Model, shards: Weights) -> Model:
    """Returns the model that gathers these shards as it runs. `model` gives the whole weights' shapes.

    A shard's gradient comes back summed over the devices; a whole weight's doesn't.
    """
    weights = dict(shards)
    for name, weight in model.weights().items():
        if not name.startswith("blocks."):
            weights[name] = _gathered(shards[name], weight.shape)
    sharded = model.with_weights(weights)

    blocks = []
    for sharded_block, block in zip(sharded.blocks, model.blocks, strict=True):
        shapes = tuple(weight.shape for weight in jax.tree.leaves(block))
        blocks.append(_Gathering(sharded_block, shapes))
    sharded.blocks = nnx.data(blocks)  # type: ignore[arg-type]
    return sharded


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Gathering:
    """Stands for a block, and gathers its weights when first used, so that rematerialising it also lets go of them."""

    shards: nnx.Module
    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})

    @functools.cached_property
    def _block(self) -> Any:
        shards, structure = jax.tree.flatten(self.shards)
        return jax.tree.unflatten(structure, map(_gathered, shards, self.shapes))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # a library's probe, which must not gather anything
            raise AttributeError(name)
        return getattr(self._block, name)


def _gathered(shard: Array, shape: tuple[int, ...]) -> Array:
    for axis, size in enumerate(shape):
        if shard.shape[axis] != size:
            return jax.lax.all_gather(shard, AXES, axis=axis, tiled=True)
    return shard
