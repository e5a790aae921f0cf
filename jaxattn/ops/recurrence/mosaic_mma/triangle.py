"""Finds `reads` and `writes` for every chunk at once. One block takes one chunk of one head.

    overlap = beta * between * (k @ k.T), below the diagonal
    inverse = (I + overlap) ** -1
    reads = (between * (q @ k.T)) @ inverse
    writes = inverse.T @ (to_end * k)

In linear attention the inverse is the identity. Where keys are alike, the last two lines are small differences of large
terms. So their factors go to the tensor cores as two bfloat16 parts each, and only the results are rounded.
"""

import functools

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from jaxattn.ops.ampere import Copy, dot_rows, end_stage, fetch, fori_loop, send, sum_of_products
from jaxattn.ops.recurrence.gpu import gates, inversion
from jaxattn.ops.recurrence.gpu.channel_decay import LEVELS, Runs, after, straddling, to_middle, up_to
from jaxattn.ops.recurrence.gpu.tiles import (
    CHUNK,
    PAIRS,
    WIDTH,
    Place,
    Tile,
    below_diagonal,
    buffer,
    indices,
    launch,
    narrow,
    scale_rows,
    split,
)
from jaxattn.ops.recurrence.mosaic_mma.chunks import Given, Solved, grid_of_chunks, padding_at, per_token, strip
from jaxattn.ops.warpgroup import ROWS, Ref, filled, per_row, read, transposed

Parts = tuple[Ref, Ref]  # two buffers whose sum is one matrix


def solve(given: Given, erases: bool, save: bool) -> Solved:
    """Returns what the other kernels need of the chunks, and with `save` what only the backward pass needs."""
    pairs = per_token(given.table, CHUNK)
    keys = per_token(given.table, given.k.shape[-1])
    outputs = Solved(reads=pairs, writes=keys)
    per_channel = given.log2_decay is not None
    if per_channel:
        outputs = outputs._replace(decayed_q=keys, decayed_k=keys if erases else None)
    if erases and save:
        outputs = outputs._replace(inverse=pairs, query_pairs=None if per_channel else pairs, key_pairs=pairs)
    return launch(
        functools.partial(_solve_with_channel_decay if per_channel else _solve_with_head_decay, erases),
        "mma_triangle",
        inputs=given._replace(v=None),
        outputs=outputs,
        scratch={"tiles": [buffer(*PAIRS)] * (6 if per_channel else 5)},
        grid=grid_of_chunks(given.table),
    )


def decay_over(spanned: Runs, log2_decay: Parts) -> Tile:
    """Returns, for each token and channel, the product of the decays in its run."""
    ones = spanned.ones()
    high, low = log2_decay
    return jnp.exp2(sum_of_products((ones, low), (ones, high)))


def _solve_with_head_decay(erases: bool, given: Given, outputs: Solved, *, tiles: list[Ref]) -> None:
    place = Place.of_block(heads=given.table.shape[2])
    table = place.tile(given.table)
    padding = padding_at(place, given.padding)
    strips = given.k.shape[-1] // WIDTH
    q_strips = tiles[:strips]
    k_strips = tiles[3 : 3 + strips]
    fetch(
        *(Copy(place.tile(given.q, strip(number)), q_strips[number], padding) for number in range(strips)),
        *(Copy(place.tile(given.k, strip(number)), k_strips[number], padding) for number in range(strips)),
    )

    query_pairs = key_pairs = filled(PAIRS, 0)
    for q, k in zip(q_strips, k_strips, strict=True):
        query_pairs = dot_rows(q, k, plus=query_pairs)
        key_pairs = dot_rows(k, k, plus=key_pairs)
    between = gates.between(table)
    inverse = _solve_pairs(erases, query_pairs * between, key_pairs * between, place, table, outputs, tiles)

    for number, k in enumerate(k_strips):
        keys_at_end = scale_rows(read(k), gates.for_rows(table, gates.TO_END))
        send(_writes(inverse, keys_at_end, free=(k, tiles[2])), place.tile(outputs.writes, strip(number)), through=k)


def _solve_with_channel_decay(erases: bool, given: Given, outputs: Solved, *, tiles: list[Ref]) -> None:
    place = Place.of_block(heads=given.table.shape[2])
    padding = padding_at(place, given.padding)
    strips = given.k.shape[-1] // WIDTH
    decayed_k, _, q, k, high, low = tiles

    def fetch_strip(number: Int[Array, ""]) -> None:
        assert given.log2_decay is not None
        fetch(
            Copy(place.tile(given.q, strip(number)), q, padding),
            Copy(place.tile(given.k, strip(number)), k, padding),
            Copy(place.tile(given.log2_decay[0], strip(number)), high),
            Copy(place.tile(given.log2_decay[1], strip(number)), low),
        )

    def add_level(level: Int[Array, ""], pairs: tuple[Tile, Tile]) -> tuple[Tile, Tile]:
        query_pairs, key_pairs = pairs
        factors = decay_over(to_middle(level), (high, low))
        queries = narrow(read(q) * factors)
        keys = narrow(read(k) * factors)
        decayed_k[...] = keys
        end_stage()
        chosen = straddling(level).chosen()
        query_pairs = jnp.where(chosen, dot_rows(queries, decayed_k, plus=query_pairs), query_pairs)
        if erases:
            key_pairs = jnp.where(chosen, dot_rows(keys, decayed_k, plus=key_pairs), key_pairs)
        return query_pairs, key_pairs

    def add_strip(number: Int[Array, ""], sums: tuple[tuple[Tile, Tile], Array]) -> tuple[tuple[Tile, Tile], Array]:
        pairs, diagonal = sums
        fetch_strip(number)
        diagonal += (read(q) * read(k)).sum(1)  # which no level has, since it does not decay
        return fori_loop(0, LEVELS, add_level, pairs), diagonal

    zeros = (filled(PAIRS, 0), filled(PAIRS, 0)), filled((CHUNK,), 0, ROWS)
    (query_pairs, key_pairs), diagonal = fori_loop(0, strips, add_strip, zeros)
    i, j = indices()
    query_pairs = jnp.where(i == j, per_row(diagonal, PAIRS), below_diagonal(query_pairs))
    inverse = _solve_pairs(erases, query_pairs, key_pairs, place, place.tile(given.table), outputs, tiles)

    @pl.loop(0, strips)
    def write_strip(number: Int[Array, ""]) -> None:
        end_stage()
        fetch_strip(number)
        from_start = decay_over(up_to(), (high, low))
        send(read(q) * from_start, place.tile(outputs.decayed_q, strip(number)), through=q)
        if erases:
            send(read(k) * from_start, place.tile(outputs.decayed_k, strip(number)), through=q)
        end_stage()
        keys_at_end = read(k) * decay_over(after(), (high, low))
        send(_writes(inverse, keys_at_end, free=(high, low)), place.tile(outputs.writes, strip(number)), through=k)


def _writes(inverse: Parts | None, keys_at_end: Tile, free: Parts) -> Tile:
    """Returns `inverse.T @ keys_at_end`, and overwrites the `free` buffers."""
    if inverse is None:
        return keys_at_end
    _store_parts(keys_at_end, free)
    high, low = inverse
    return _precise_product((transposed(high), transposed(low)), free)


def _solve_pairs(
    erases: bool, query_pairs: Tile, key_pairs: Tile, place: Place, table: Ref, outputs: Solved, tiles: list[Ref]
) -> Parts | None:
    """Writes `reads`, and overwrites three tiles. Returns the two that hold the inverse, or None for the identity."""
    parts = (tiles[0], tiles[1])
    spare = tiles[2]
    if not erases:
        send(query_pairs, place.tile(outputs.reads), through=spare)
        return None

    key_pairs = below_diagonal(key_pairs)
    if outputs.query_pairs is not None:
        send(query_pairs, place.tile(outputs.query_pairs), through=spare)
    if outputs.key_pairs is not None:
        send(key_pairs, place.tile(outputs.key_pairs), through=spare)
    overlap = scale_rows(key_pairs, gates.for_rows(table, gates.BETA))
    inverse = inversion.invert(overlap, parts, spare, _store, sum_of_products)
    _store_parts(inverse, parts)
    if outputs.inverse is not None:
        send(inverse, place.tile(outputs.inverse), through=spare)
    send(_precise_product(split(query_pairs), parts), place.tile(outputs.reads), through=spare)
    return parts


def _store(*stores: tuple[Ref, Tile]) -> None:
    for tile, x in stores:
        tile[...] = x


def _store_parts(x: Tile, parts: Parts) -> None:
    _store(*zip(parts, split(x), strict=True))


def _precise_product(left: tuple[Ref | Tile, Ref | Tile], right: Parts) -> Tile:
    """Multiplies two matrices in parts. The product of the two low parts is too small to matter."""
    (left_high, left_low), (right_high, right_low) = left, right
    return sum_of_products((left_low, right_high), (left_high, right_low), (left_high, right_high))
