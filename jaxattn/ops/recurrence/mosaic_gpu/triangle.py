"""Solves for what the tokens of a chunk erase of each other. One block takes one chunk of one head.

    overlap = beta * between * (k @ k.T), below the diagonal
    inverse = (I + overlap) ** -1
    reads = (between * (q @ k.T)) @ inverse
    writes = inverse.T @ (to_end * k)

Where keys are alike, the last two are small differences of large terms. So their factors go to the tensor cores as two
bfloat16 parts each, and only the results are rounded.
"""

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.ops.hopper import matmul, sum_of_products
from jaxattn.ops.recurrence.gpu import gates, inversion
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
    scale_rows,
    split,
)
from jaxattn.ops.recurrence.mosaic_gpu.copies import buffer_for, fetch, publish, publish_split, send
from jaxattn.ops.warpgroup import Ref, transposed


def solve(q: Tokens, k: Tokens, table: gates.Table, save: bool) -> tuple[Tokens, Tokens, Tokens | None]:
    """Returns `reads`, `writes`, and with `save` the inverse."""
    batch, chunks, heads = table.shape[:3]
    pairs, keys = (jax.ShapeDtypeStruct((batch, chunks * CHUNK, heads, n), k.dtype) for n in (CHUNK, k.shape[-1]))
    return launch(
        _solve_chunk,
        "triangle",
        inputs=(q, k, table),
        outputs=(pairs, keys, pairs if save else None),
        scratch={
            "q": buffer_for(q),
            "k": buffer_for(k),
            "table": buffer_for(table),
            "parts": (buffer(*PAIRS), buffer(*PAIRS)),
            "inverse_parts": (buffer(*PAIRS), buffer(*PAIRS)),
            "k_ready": plgpu.Barrier(num_arrivals=2),
            "q_ready": plgpu.Barrier(),
        },
        grid={"batch": batch, "chunk": chunks, "head": heads},
    )


def _solve_chunk(
    inputs: tuple[Ref, Ref, Ref],
    outputs: tuple[Ref, Ref, Ref | None],
    *,
    q: Ref,
    k: Ref,
    table: Ref,
    parts: tuple[Ref, Ref],
    inverse_parts: tuple[Ref, Ref],
    k_ready: Ref,
    q_ready: Ref,
) -> None:
    q_gmem, k_gmem, table_gmem = inputs
    place = Place.of_block(heads=table_gmem.shape[2])
    fetch(k_ready, (place.tile(k_gmem), k), (place.tile(table_gmem), table))
    fetch(q_ready, (place.tile(q_gmem), q))

    plgpu.barrier_wait(k_ready)
    between = gates.between(table)
    overlap = scale_rows(below_diagonal(matmul(k, transposed(k)) * between), gates.for_rows(table, gates.BETA))
    inverse = invert(overlap, parts, inverse_parts[0])
    publish_split(inverse_parts, inverse)
    publish_split(parts, scale_rows(inverse, gates.for_rows(table, gates.TO_END)))

    plgpu.barrier_wait(q_ready)
    high, low = split(matmul(q, transposed(k)) * between)
    reads = sum_of_products((low, inverse_parts[0]), (high, inverse_parts[1]), (high, inverse_parts[0]))
    writes = sum_of_products(*((transposed(part), k) for part in parts))

    # The results leave through buffers that have had their use.
    parts[0][...], q[...] = narrow(reads), narrow(writes)
    send(*zip((parts[0], q, inverse_parts[0]), map(place.tile, jax.tree.leaves(outputs)), strict=False))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def invert(overlap: Tile, parts: tuple[Ref, Ref], estimate: Ref) -> Tile:
    return inversion.invert(overlap, parts, estimate, publish, sum_of_products)
