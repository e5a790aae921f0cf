"""`triangle` for a decay per channel, which can't leave the dot product. One block takes one chunk of one head.

Each pair of tokens straddles the middle of exactly one block of 2, 4, ... 64 tokens. Decaying the earlier forward and
the later back to that middle keeps both factors at or below one, so each size of block is one matmul. The log decays
are summed by matmuls too, with matrices of zeros and ones, so none is ever subtracted.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Int

from jaxattn.ops.hopper import Ref, filled, iota, matmul, transposed
from jaxattn.ops.recurrence.mosaic_gpu import gates
from jaxattn.ops.recurrence.mosaic_gpu.scan import Operands
from jaxattn.ops.recurrence.mosaic_gpu.tiles import (
    CHUNK,
    PAIRS,
    Place,
    Tile,
    Tokens,
    below_diagonal,
    buffer,
    buffer_for,
    fetch,
    launch,
    narrow,
    ones_where,
    publish,
    publish_split,
    read,
    scale_rows,
    send,
    split,
    sum_of_products,
)
from jaxattn.ops.recurrence.mosaic_gpu.triangle import invert

LEVELS = CHUNK.bit_length() - 1
# Nothing is left after it, and unlike `-inf` it can be multiplied by zero.
_FORGETS = -1000.0

Chosen = Bool[Array, "size size"]


class Undecayed(NamedTuple):
    """What only the backward pass needs."""

    q: Tokens
    k: Tokens
    log2_decay: tuple[Tokens, Tokens]  # as the sum of two bfloat16 parts
    key_pairs: Tokens  # `k @ k.T`, decayed


class _Results(NamedTuple):
    q: Ref
    k: Ref
    reads: Ref
    writes: Ref
    inverse: Ref
    key_pairs: Ref


def solve(operands: Operands, log_decay: Tokens, save: bool) -> tuple[Operands, Tokens | None, Undecayed]:
    """Returns the operands of the scan, and with `save` the inverse."""
    q, k, _, table, *_ = operands
    batch, chunks, heads = table.shape[:3]
    log2_decay = jnp.maximum(log_decay, _FORGETS) * math.log2(math.e)
    high = lax.reduce_precision(log2_decay, exponent_bits=8, mantissa_bits=7)  # XLA may drop a pair of casts
    parts = narrow(high), narrow(log2_decay - high)
    keys, pairs = parts[0], jax.ShapeDtypeStruct((*log_decay.shape[:3], CHUNK), jnp.bfloat16)
    inputs = q, k, table, parts
    results = launch(
        _solve_chunk,
        "channel_triangle",
        inputs=inputs,
        outputs=_Results(keys, keys, pairs, keys, *[pairs if save else None] * 2),
        scratch={
            "chunk": jax.tree.map(buffer_for, inputs),
            "decayed": (buffer_for(k), buffer_for(k)),
            "parts": (buffer(*PAIRS), buffer(*PAIRS)),
            "inverse_parts": (buffer(*PAIRS), buffer(*PAIRS)),
            "ready": plgpu.Barrier(num_arrivals=5),
        },
        grid={"batch": batch, "chunk": chunks, "head": heads},
    )
    kept = jnp.exp(log_decay.reshape(batch, chunks, CHUNK, heads, 1, -1).sum(2))
    operands = operands._replace(q=results.q, k=results.k, reads=results.reads, writes=results.writes, kept=kept)
    return operands, results.inverse, Undecayed(q, k, parts, results.key_pairs)


def decay(spanned: Tile | Ref, log2_decay: tuple[Ref, Ref]) -> Tile:
    """For each row, the product of the decays of the tokens at which it has a one."""
    return jnp.exp2(sum_of_products(*((spanned, part) for part in log2_decay)))


def to_middle(level: Int[Array, ""]) -> Chosen:
    """For each token, those whose decays lie between it and the middle of its block of `2 << level` tokens."""
    token, other = iota(PAIRS, 0), iota(PAIRS, 1)
    middle = (token >> level | 1) << level
    return (jnp.minimum(middle, token + 1) <= other) & (other < jnp.maximum(middle, token + 1))


def straddling(level: Int[Array, ""]) -> Chosen:
    """The pairs that lie on the two sides of such a middle, in either order."""
    # Comparing `i ^ j` would be shorter, but the compiler keeps all its values in registers from level to level.
    first, j = (iota(PAIRS, 0) >> level ^ 1) << level, iota(PAIRS, 1)
    return (first <= j) & (j < first + (1 << level))


def _solve_chunk(
    inputs: tuple,
    outputs: _Results,
    *,
    chunk: tuple,
    decayed: tuple[Ref, Ref],
    parts: tuple[Ref, Ref],
    inverse_parts: tuple[Ref, Ref],
    ready: Ref,
) -> None:
    q, k, table, log2_decay = chunk
    place = Place.of_block(heads=inputs[2].shape[2])
    fetch(ready, *zip(map(place.tile, jax.tree.leaves(inputs)), jax.tree.leaves(chunk), strict=True))
    plgpu.barrier_wait(ready)
    i, j = iota(PAIRS, 0), iota(PAIRS, 1)

    def add_level(level: Int[Array, ""], pairs: tuple[Tile, Tile]) -> tuple[Tile, Tile]:
        factors = decay(ones_where(to_middle(level)), log2_decay)
        publish(*((tile, read(x) * factors) for tile, x in zip(decayed, (q, k), strict=True)))
        chosen = straddling(level)
        qk, kk = (matmul(tile, transposed(decayed[1])) for tile in decayed)
        return jnp.where(chosen, qk, pairs[0]), jnp.where(chosen, kk, pairs[1])

    # The diagonal does not decay, and every other pair is replaced at its level.
    qk, kk = lax.fori_loop(0, LEVELS, add_level, (matmul(q, transposed(k)), filled(PAIRS, 0)))
    qk, kk = jnp.where(j <= i, qk, 0.0), below_diagonal(kk)
    if outputs.key_pairs is not None:
        inverse_parts[1][...] = narrow(kk)
        send((inverse_parts[1], place.tile(outputs.key_pairs)))
    inverse = invert(scale_rows(kk, gates.for_rows(table, gates.BETA)), parts, inverse_parts[0])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    publish_split(inverse_parts, inverse)
    high, low = split(qk)
    parts[0][...] = narrow(sum_of_products((low, inverse_parts[0]), (high, inverse_parts[1]), (high, inverse_parts[0])))

    publish_split(decayed, read(k) * decay(ones_where(j > i), log2_decay))
    left = [transposed(part) for part in inverse_parts]
    decayed[0][...] = narrow(sum_of_products((left[1], decayed[0]), (left[0], decayed[1]), (left[0], decayed[0])))
    from_start = decay(ones_where(j <= i), log2_decay)
    q[...], k[...] = narrow(read(q) * from_start), narrow(read(k) * from_start)

    tiles = q, k, parts[0], decayed[0], inverse_parts[0]
    send(*((tile, place.tile(x)) for tile, x in zip(tiles, outputs, strict=False) if x is not None))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
