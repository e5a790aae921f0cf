"""The arrays that the kernels hand to each other, and how a block finds its part of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxattn.ops.recurrence.gpu.tiles import CHUNK, WIDTH, Place
from jaxattn.ops.warpgroup import WORD, Ref


class Given(NamedTuple):
    """The call's inputs. Unlike what our kernels write, `q`, `k` and `v` may hold anything at padding."""

    q: Ref
    k: Ref
    v: Ref
    table: Ref  # of `gates`
    log2_decay: tuple[Ref, Ref] | None  # in two parts, if there is one per channel
    padding: Ref | None  # as bits


class Solved(NamedTuple):
    """All that a chunk needs and that doesn't depend on the state. What a call has no use for is None."""

    reads: Ref
    writes: Ref
    decayed_q: Ref = None  # for a decay per channel
    decayed_k: Ref = None
    inverse: Ref = None  # for the delta rule's backward pass
    query_pairs: Ref = None  # `q @ k.T`, decayed
    key_pairs: Ref = None  # `k @ k.T`, decayed


def per_token(table: Array, width: int, dtype: DTypeLike = jnp.bfloat16) -> jax.ShapeDtypeStruct:
    """Returns the shape of an array with `width` numbers for each token and value head."""
    batch, chunks, heads = table.shape[:3]
    return jax.ShapeDtypeStruct((batch, chunks * CHUNK, heads, width), dtype)


def per_chunk(table: Array, *shape: int, dtype: DTypeLike = jnp.bfloat16) -> jax.ShapeDtypeStruct:
    """Returns the shape of an array with a matrix for each chunk and value head."""
    return jax.ShapeDtypeStruct((*table.shape[:3], *shape), dtype)


def grid_of_chunks(table: Array, strips: int = 1) -> dict[str, int]:
    """Returns a grid with a block for each chunk and value head, or with several that take a strip each."""
    batch, chunks, heads = table.shape[:3]
    return {"batch": batch, "chunk": chunks, "head": heads * strips}


def strip_of_block(heads: int, strips: int) -> tuple[Place, jax.Array]:
    """Returns this block's place in such a grid, and the number of its strip. A head's strips run side by side."""
    index = lax.axis_index("head")
    head = lax.div(index, jnp.int32(strips))
    return Place(lax.axis_index("batch"), lax.axis_index("chunk"), head, heads), lax.rem(index, jnp.int32(strips))


def strip(number: jax.Array | int) -> pl.Slice:
    """Returns the 64 channels that have this number."""
    return pl.ds(number * WIDTH, WIDTH)


def padding_at(place: Place, padding: Ref | None) -> Ref | None:
    """Returns the words of the padding's bits that are about this chunk."""
    if padding is None:
        return None
    return padding.at[place.batch, pl.ds(place.chunk * (CHUNK // WORD), CHUNK // WORD)]
