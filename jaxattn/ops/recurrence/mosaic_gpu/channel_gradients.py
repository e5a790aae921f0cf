"""`gradients` for a decay per channel, in two kernels.

The first gives a chunk's gradients of v, of beta and of its pairs of tokens. After that the channels are independent,
and a block of the second takes 64 of them through every decay that `channels` formed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from jaxattn.ops.hopper import matmul
from jaxattn.ops.recurrence.gpu import gates
from jaxattn.ops.recurrence.gpu.channel_decay import LEVELS, Chosen, straddling, to_middle
from jaxattn.ops.recurrence.gpu.tiles import (
    CHUNK,
    PAIRS,
    WIDTH,
    Place,
    Tile,
    below_diagonal,
    buffer,
    launch,
    narrow,
    ones_where,
    read_transposed,
    scale_rows,
)
from jaxattn.ops.recurrence.mosaic_gpu.channels import Undecayed, decay
from jaxattn.ops.recurrence.mosaic_gpu.copies import buffer_for, fetch, publish, send
from jaxattn.ops.recurrence.mosaic_gpu.gradients import D_BETA, Gradients, Known, add_to_row, through_values
from jaxattn.ops.warpgroup import MATRIX, Ref, filled, iota, read, swizzled, transposed


class _Pairs(NamedTuple):
    dv: Ref
    d_table: Ref
    written: Ref
    d_qk: Ref
    d_kk: Ref


class _Strip(NamedTuple):
    """The inputs that have channels, of which a block takes 64."""

    q: Ref
    k: Ref
    high: Ref
    low: Ref
    state: Ref
    d_state: Ref


class _Shared(NamedTuple):
    table: Ref
    d_out: Ref
    d_values: Ref
    written: Ref
    d_qk: Ref
    d_kk: Ref


def of_chunks(known: Known, undecayed: Undecayed, scale: float) -> Gradients:
    batch, chunks, heads, value, key = known.state.shape
    inputs = known._replace(q=None, d_state=None), undecayed.key_pairs
    outputs = _Pairs(known.v, known.table, known.v, known.inverse, known.inverse)
    pairs = launch(
        functools.partial(_differentiate_pairs, scale),
        "channel_pair_gradients",
        inputs=inputs,
        outputs=outputs,
        scratch={
            "tiles": jax.tree.map(buffer_for, inputs),
            "results": jax.tree.map(buffer_for, outputs._replace(written=None)),
            "ready": plgpu.Barrier(num_arrivals=len(jax.tree.leaves(inputs))),
        },
        grid={"batch": batch, "chunk": chunks, "head": heads},
    )

    strip = _Strip(undecayed.q, undecayed.k, *undecayed.log2_decay, known.state, known.d_state)
    shared = _Shared(known.table, known.d_out, known.d_values, pairs.written, pairs.d_qk, pairs.d_kk)
    dq, dk, d_log_decay = launch(
        functools.partial(_differentiate_channels, scale),
        "channel_gradients",
        inputs=(strip, shared),
        outputs=(known.q, known.k, jax.ShapeDtypeStruct(known.k.shape, jnp.float32)),
        scratch={
            "strip": _Strip(*[buffer(CHUNK, WIDTH)] * 4, *[buffer(value, WIDTH)] * 2),
            "shared": jax.tree.map(buffer_for, shared),
            "decayed": (buffer(CHUNK, WIDTH), buffer(CHUNK, WIDTH)),
            "spanned": buffer(*PAIRS),
            "terms": buffer(CHUNK, WIDTH),
            # Registers have room for only one of the three sums.
            "dq": swizzled((CHUNK, WIDTH), jnp.float32),
            "d_log_decay": swizzled((CHUNK, WIDTH), jnp.float32),
            "ready": plgpu.Barrier(num_arrivals=len(strip) + len(shared)),
        },
        grid={"batch": batch, "chunk": chunks, "strip": heads * key // WIDTH},
    )
    return dq, dk, pairs.dv, gates.per_token(pairs.d_table[..., D_BETA, :]), d_log_decay


def _differentiate_pairs(
    scale: float, inputs: tuple[Known, Ref], outputs: _Pairs, *, tiles: tuple[Known, Ref], results: _Pairs, ready: Ref
) -> None:
    place, (chunk, key_pairs) = Place.of_block(heads=outputs.dv.shape[2]), tiles
    fetch(ready, *zip(map(place.tile, jax.tree.leaves(inputs)), jax.tree.leaves(tiles), strict=True))
    plgpu.barrier_wait(ready)
    written = through_values(chunk, results.dv, results.d_table)
    d_qk = scale * matmul(chunk.d_out, transposed(written))
    results.d_qk[...] = narrow(jnp.where(iota(PAIRS, 0) >= iota(PAIRS, 1), d_qk, 0.0))
    d_overlap = below_diagonal(-matmul(chunk.d_values, transposed(written)))
    results.d_kk[...] = narrow(scale_rows(d_overlap, gates.for_rows(chunk.table, gates.BETA)))
    results.d_kk[...] = narrow(read(results.d_kk) + read_transposed(results.d_kk))  # k is on both sides
    add_to_row(results.d_table, D_BETA, (d_overlap * read(key_pairs)).sum(1))
    send(*zip(results._replace(written=written), map(place.tile, outputs), strict=True))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _differentiate_channels(
    scale: float,
    inputs: tuple[_Strip, _Shared],
    outputs: tuple[Ref, Ref, Ref],
    *,
    strip: _Strip,
    shared: _Shared,
    decayed: tuple[Ref, Ref],
    spanned: Ref,
    terms: Ref,
    dq: Ref,
    d_log_decay: Ref,
    ready: Ref,
) -> None:
    heads, key = outputs[0].shape[2:]
    index, strips = lax.axis_index("strip"), jnp.int32(key // WIDTH)
    place = Place(lax.axis_index("batch"), lax.axis_index("chunk"), lax.div(index, strips), heads)
    channels = pl.ds(lax.rem(index, strips) * WIDTH, WIDTH)
    fetch(ready, *((place.channels(x, channels), tile) for x, tile in zip(inputs[0], strip, strict=True)))
    fetch(ready, *zip(map(place.tile, inputs[1]), shared, strict=True))
    plgpu.barrier_wait(ready)
    i, j = iota(PAIRS, 0), iota(PAIRS, 1)

    def factors_of(chosen: Chosen) -> Tile:
        publish((spanned, ones_where(chosen)))
        return decay(spanned, (strip.high, strip.low))

    def spread(of_factors: Tile) -> None:
        """Adds the gradient of the latest factors' logarithms to every token that they span."""
        publish((terms, of_factors))
        d_log_decay[...] = matmul(transposed(spanned), terms, plus=read(d_log_decay))

    d_log_decay[...] = filled(PAIRS, 0)
    kept = factors_of(j >= 0)
    for start in range(0, strip.state.shape[0], CHUNK):
        state, d_state = (read(x.at[pl.ds(start, CHUNK)]) for x in (strip.state, strip.d_state))
        spread(kept * state * d_state)

    from_start = factors_of(j <= i)
    reading = scale * from_start * matmul(shared.d_out, strip.state)
    dk = scale_rows(from_start * matmul(shared.d_values, strip.state), -gates.for_rows(shared.table, gates.BETA))
    spread(reading * read(strip.q) + dk * read(strip.k))
    diagonal = narrow(jnp.where(i == j, read(shared.d_qk), 0.0))
    dq[...], dk = matmul(diagonal, strip.k, plus=reading), matmul(diagonal, strip.q, plus=dk)

    writing = factors_of(j > i) * matmul(shared.written, strip.d_state)
    dk += writing
    spread(writing * read(strip.k))

    def add_level(level: Int[Array, ""], dk: Tile) -> Tile:
        def chosen(pairs: Ref) -> Tile:
            return jnp.where(straddling(level).chosen(), plgpu.load(pairs, layout=MATRIX), 0.0)

        factors = factors_of(to_middle(level).chosen())
        publish(*((tile, read(x) * factors) for tile, x in zip(decayed, (strip.q, strip.k), strict=True)))
        of_q = factors * matmul(chosen(shared.d_qk), decayed[1])
        dq[...] = read(dq) + of_q
        publish((terms, of_q * read(strip.q)))
        of_k = matmul(chosen(transposed(shared.d_qk)), decayed[0])
        of_k = factors * matmul(chosen(shared.d_kk), decayed[1], plus=of_k)
        spread(read(terms) + of_k * read(strip.k))
        return dk + of_k

    dk = lax.fori_loop(0, LEVELS, add_level, dk)
    strip.q[...], strip.k[...] = narrow(read(dq)), narrow(dk)
    send(*zip((strip.q, strip.k, d_log_decay), (place.channels(x, channels) for x in outputs), strict=True))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
