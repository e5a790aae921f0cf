"""`triangle` for a decay per channel. One block takes one chunk of one head."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from jaxattn.ops.hopper import matmul, sum_of_products
from jaxattn.ops.recurrence.gpu import channel_decay, gates
from jaxattn.ops.recurrence.gpu.channel_decay import LEVELS, straddling, to_middle
from jaxattn.ops.recurrence.gpu.tiles import (
    CHUNK,
    PAIRS,
    Place,
    Tile,
    Tokens,
    below_diagonal,
    buffer,
    launch,
    narrow,
    ones_where,
    scale_rows,
    split,
)
from jaxattn.ops.recurrence.mosaic_gpu.copies import buffer_for, fetch, publish, publish_split, send
from jaxattn.ops.recurrence.mosaic_gpu.scan import Operands
from jaxattn.ops.recurrence.mosaic_gpu.triangle import invert
from jaxattn.ops.warpgroup import Ref, filled, iota, read, transposed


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
    parts = channel_decay.log2_parts(log_decay)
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
    kept = channel_decay.kept(log_decay)
    operands = operands._replace(q=results.q, k=results.k, reads=results.reads, writes=results.writes, kept=kept)
    return operands, results.inverse, Undecayed(q, k, parts, results.key_pairs)


def decay(spanned: Tile | Ref, log2_decay: tuple[Ref, Ref]) -> Tile:
    """For each row, the product of the decays of the tokens at which it has a one."""
    return jnp.exp2(sum_of_products(*((spanned, part) for part in log2_decay)))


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
        factors = decay(ones_where(to_middle(level).chosen()), log2_decay)
        publish(*((tile, read(x) * factors) for tile, x in zip(decayed, (q, k), strict=True)))
        chosen = straddling(level).chosen()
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
