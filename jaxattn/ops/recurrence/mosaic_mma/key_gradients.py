"""The gradients of `q`, `k` and the log decay. One block takes 64 key channels of one chunk of one head.

Each token reads the state with `q`, erases from it with `k` and writes to it with `k`. A block first sums what those
get from the state over all value columns, and then adds what comes from the pairs of tokens.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from jaxattn.ops.ampere import Copy, end_stage, fetch, fori_loop, matmul, send, sum_of_products
from jaxattn.ops.recurrence.gpu import gates
from jaxattn.ops.recurrence.gpu.channel_decay import (
    LEVELS,
    after,
    away_from_middle,
    before,
    itself,
    onward,
    straddling,
    to_middle,
    up_to,
)
from jaxattn.ops.recurrence.gpu.tiles import (
    CHUNK,
    PAIRS,
    WIDTH,
    Place,
    Tile,
    buffer,
    indices,
    launch,
    narrow,
    read_transposed,
    scale_columns,
    scale_rows,
)
from jaxattn.ops.recurrence.mosaic_mma.chunks import (
    Given,
    grid_of_chunks,
    padding_at,
    per_chunk,
    per_token,
    strip,
    strip_of_block,
)
from jaxattn.ops.recurrence.mosaic_mma.triangle import decay_over
from jaxattn.ops.warpgroup import COLUMNS, MATRIX, ROWS, Ref, filled, read, swizzled, transposed


class Operands(NamedTuple):
    """The states, `written` and `d_values` have value columns for rows."""

    state: Ref
    d_state: Ref
    d_out: Ref
    written: Ref
    d_values: Ref  # None in linear attention
    d_qk: Ref
    d_kk: Ref  # None in linear attention


class KeyGradients(NamedTuple):
    """`dq` and `dk` are for each value head. The last three are each strip's terms of `gates`' gradients."""

    dq: Ref
    dk: Ref
    d_log_decay: Ref = None  # if there is one per channel
    d_from_start: Ref = None  # otherwise these
    d_to_end: Ref = None
    d_kept: Ref = None


class _FromStates(NamedTuple):
    """The gradients of the decayed `q` and `k`, and of what the chunk keeps of each channel."""

    reading: Tile
    erasing: Tile
    writing: Tile
    d_kept: Float[Array, " channels"]


def of_chunks(given: Given, operands: Operands, scale: float) -> KeyGradients:
    key = given.k.shape[-1]
    keys = per_token(given.table, key)
    if given.log2_decay is None:
        terms = per_chunk(given.table, key // WIDTH, CHUNK, dtype=jnp.float32)
        outputs = KeyGradients(keys, keys, None, terms, terms, terms)
        kernel = _with_head_decay
        tiles = [buffer(*PAIRS)] * 5
    else:
        outputs = KeyGradients(keys, keys, per_token(given.table, key, jnp.float32))
        kernel = _with_channel_decay
        tiles = [buffer(*PAIRS)] * 8 + [swizzled(PAIRS, jnp.float32), plgpu.SMEM((WIDTH,), jnp.float32)]
    return launch(
        functools.partial(kernel, scale),
        "mma_key_gradients",
        inputs=(given._replace(v=None), operands),
        outputs=outputs,
        scratch={"tiles": tiles},
        grid=grid_of_chunks(given.table, strips=key // WIDTH),
    )


def _from_states(
    scale: float, given: Given, arrays: Operands, place: Place, number: Int[Array, ""], tiles: list[Ref]
) -> _FromStates:
    state, d_state, d_out, written, d_values = tiles[:5]
    erases = arrays.d_values is not None

    def add_strip(value_strip: Int[Array, ""], sums: _FromStates) -> _FromStates:
        columns = strip(value_strip)
        fetch(
            Copy(place.tile(arrays.state, columns).at[:, strip(number)], state),
            Copy(place.tile(arrays.d_state, columns).at[:, strip(number)], d_state),
            Copy(place.tile(arrays.d_out, columns), d_out, padding_at(place, given.padding)),
            Copy(place.tile(arrays.written, columns), written),
            *([Copy(place.tile(arrays.d_values, columns), d_values)] if erases else []),
        )
        return _FromStates(
            reading=matmul(d_out, state, plus=sums.reading),
            erasing=matmul(transposed(d_values), state, plus=sums.erasing) if erases else sums.erasing,
            writing=matmul(transposed(written), d_state, plus=sums.writing),
            d_kept=sums.d_kept + (read_transposed(state) * read_transposed(d_state)).sum(1),
        )

    zeros = _FromStates(filled(PAIRS, 0), filled(PAIRS, 0), filled(PAIRS, 0), filled((WIDTH,), 0, ROWS))
    sums = fori_loop(0, arrays.d_out.shape[-1] // WIDTH, add_strip, zeros)
    beta = gates.for_rows(place.tile(given.table), gates.BETA)
    return sums._replace(reading=scale * sums.reading, erasing=scale_rows(sums.erasing, -beta))


def _tokens_and_pairs(
    given: Given, arrays: Operands, place: Place, number: Int[Array, ""], tiles: list[Ref]
) -> list[Copy]:
    """Returns the copies of `q`, `k`, `d_qk` and `d_kk` to the first four tiles."""
    q, k, d_qk, d_kk = tiles[:4]
    padding = padding_at(place, given.padding)
    copies = [
        Copy(place.tile(given.q, strip(number)), q, padding),
        Copy(place.tile(given.k, strip(number)), k, padding),
        Copy(place.tile(arrays.d_qk), d_qk),
    ]
    if arrays.d_kk is not None:
        copies.append(Copy(place.tile(arrays.d_kk), d_kk))
    return copies


def _with_head_decay(scale: float, inputs: tuple[Given, Operands], outputs: KeyGradients, *, tiles: list[Ref]) -> None:
    given, arrays = inputs
    place, number = strip_of_block(heads=given.table.shape[2], strips=given.k.shape[-1] // WIDTH)
    table = place.tile(given.table)
    sums = _from_states(scale, given, arrays, place, number, tiles)
    place.tile(outputs.d_kept, number)[...] = sums.d_kept
    fetch(*_tokens_and_pairs(given, arrays, place, number, tiles))
    q, k, d_qk, d_kk, free = tiles

    from_start = gates.for_rows(table, gates.FROM_START)
    reading = scale_rows(sums.reading, from_start)
    erasing = scale_rows(sums.erasing, from_start)
    writing = scale_rows(sums.writing, gates.for_rows(table, gates.TO_END))
    place.tile(outputs.d_from_start, number)[...] = (reading * read(q) + erasing * read(k)).sum(1)
    place.tile(outputs.d_to_end, number)[...] = (writing * read(k)).sum(1)

    send(matmul(d_qk, k, plus=reading), place.tile(outputs.dq, strip(number)), through=free)
    dk = matmul(transposed(d_qk), q, plus=erasing + writing)
    if arrays.d_kk is not None:
        dk = matmul(d_kk, k, plus=dk)
    send(dk, place.tile(outputs.dk, strip(number)), through=free)


def _with_channel_decay(
    scale: float, inputs: tuple[Given, Operands], outputs: KeyGradients, *, tiles: list[Ref]
) -> None:
    """Goes through every decay that `triangle` formed. What registers have no room for waits in buffers."""
    given, arrays = inputs
    assert given.log2_decay is not None
    place, number = strip_of_block(heads=given.table.shape[2], strips=given.k.shape[-1] // WIDTH)
    sums = _from_states(scale, given, arrays, place, number, tiles)
    q, k, d_qk, d_kk, high, low, first, second, d_log_decay, d_kept = tiles
    second[...] = narrow(sums.writing)
    d_kept[...] = sums.d_kept
    fetch(
        *_tokens_and_pairs(given, arrays, place, number, tiles),
        Copy(place.tile(given.log2_decay[0], strip(number)), high),
        Copy(place.tile(given.log2_decay[1], strip(number)), low),
    )

    # A factor's gradient times the factor is that of its logarithm, which goes to every token that the factor spans.
    end_stage()
    from_start = decay_over(up_to(), (high, low))
    dq = from_start * sums.reading
    dk = from_start * sums.erasing
    of_kept = scale_columns(from_start, plgpu.load(d_kept, layout=COLUMNS))  # `kept` is the last token's factor
    first[...] = narrow(dq * read(q) + dk * read(k) + jnp.where(indices()[0] == CHUNK - 1, of_kept, 0.0))
    end_stage()
    writing = decay_over(after(), (high, low)) * read(second)
    dk = lax.optimization_barrier(dk + writing)
    second[...] = narrow(writing * read(k))
    end_stage()
    d_log_decay[...] = sum_of_products((onward().ones(), first), (before().ones(), second))

    def add_level(level: Int[Array, ""], totals: tuple[Tile, Tile]) -> tuple[Tile, Tile]:
        dq, dk = totals
        factors = decay_over(to_middle(level), (high, low))
        decayed_q = first
        decayed_k = second
        decayed_q[...] = narrow(read(q) * factors)
        decayed_k[...] = narrow(read(k) * factors)
        end_stage()
        chosen = straddling(level).ones()
        of_k = matmul(_only(chosen, transposed(d_qk)), decayed_q)
        if arrays.d_kk is not None:
            of_k = matmul(_only(chosen, d_kk), decayed_k, plus=of_k)
        of_k *= factors
        dk = lax.optimization_barrier(dk + of_k)  # or the compiler puts the sum off, and keeps its terms meanwhile
        first[...] = narrow(of_k * read(k))
        end_stage()
        of_q = factors * matmul(_only(chosen, d_qk), decayed_k)
        dq = lax.optimization_barrier(dq + of_q)
        first[...] = narrow(read(first) + of_q * read(q))
        end_stage()
        d_log_decay[...] = matmul(away_from_middle(level).ones(), first, plus=read(d_log_decay))
        return dq, dk

    dq, dk = fori_loop(0, LEVELS, add_level, (dq, dk))
    place.tile(outputs.d_log_decay, strip(number))[...] = read(d_log_decay)
    diagonal = _only(itself().ones(), d_qk)  # no level has it, since it does not decay
    send(matmul(diagonal, k, plus=dq), place.tile(outputs.dq, strip(number)), through=first)
    send(matmul(diagonal, q, plus=dk), place.tile(outputs.dk, strip(number)), through=second)


def _only(chosen: Tile, pairs: Ref) -> Tile:
    """Keeps the pairs at which `chosen` has ones. A product takes two numbers at a time, and a selection only one."""
    return chosen * plgpu.load(pairs, layout=MATRIX)
