"""A tile's ways between global memory, shared memory and registers, with Hopper's copy engine."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxattn.ops.recurrence.gpu.tiles import CHUNK, Tile, buffer, narrow, split
from jaxattn.ops.warpgroup import Ref, transposed


def buffer_for(array: Array | jax.ShapeDtypeStruct, *stages: int) -> pl.MemoryRef:
    """Returns a buffer for what `Place.tile` takes of the array."""
    shape = *stages, *(array.shape[3:] if array.ndim == 5 else (CHUNK, array.shape[3]))
    return buffer(*shape) if array.dtype == jnp.bfloat16 else plgpu.SMEM(shape, array.dtype)


def fetch(barrier: Ref, *copies: tuple[Ref, Ref]) -> None:
    """Starts copies into shared memory. Each is one arrival at the barrier."""
    for source, destination in copies:
        plgpu.copy_gmem_to_smem(source, destination, barrier)


def send(*copies: tuple[Ref, Ref]) -> None:
    """Starts copies out of shared memory."""
    plgpu.commit_smem()
    for source, destination in copies:
        plgpu.copy_smem_to_gmem(source, destination)


def write_transposed(tile: Ref, x: Tile) -> None:
    transposed(tile)[...] = narrow(x)


def publish(*stores: tuple[Ref, Tile]) -> None:
    """Writes tiles for `wgmma` to read."""
    for tile, x in stores:
        tile[...] = narrow(x)
    plgpu.commit_smem()


def publish_split(parts: tuple[Ref, Ref], x: Tile) -> None:
    publish(*zip(parts, split(x), strict=True))
