"""Each row's best scores, exactly and without a sort.

A radix search finds the score and slot of the last one to be taken, 11 bits at a time, and stops as soon as exactly
`top_k` reach that threshold. Slots only matter between equal scores. One more pass writes the slots out, in order.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from jaxattn.ops import hopper, warpgroup
from jaxattn.ops.documents import Past
from jaxattn.ops.sparse.mosaic_gpu import indexed
from jaxattn.ops.sparse.mosaic_gpu.block import MULTIPROCESSORS, SIDE, SQUARE, Block, launch, load, padded
from jaxattn.ops.sparse.mosaic_gpu.indexed import Index, Integers, Where
from jaxattn.ops.warpgroup import MATRIX, Ref, iota

Spans = Int[Array, "batch time spans"]

CHUNK = SIDE * SIDE
_FEWEST_PIECES = 4  # two rounds over halves would gain nothing
_BITS = 11
_BINS = 2**_BITS
_SCORE_SHIFTS, _SLOT_SHIFTS = (21, 10, 0), (11, 0)
MOST_KEYS = _BINS ** len(_SLOT_SHIFTS)
_UNSEEN = jnp.iinfo(jnp.int32).min  # the rank of what is outside the past, below any score's


class _Bound(NamedTuple):
    key: Index
    reached_by: Index


def best_slots(scores: Float[Array, "batch time keys"], past: Past, top_k: int) -> Int[Array, "batch time top_k"]:
    """The keys are whole chunks. Scores outside a row's past are ignored, whatever they hold."""
    batch_size, length, keys = scores.shape
    # With so many pieces, choosing within one is as much work as choosing among their winners.
    pieces = min(math.isqrt(keys // top_k), keys // CHUNK, 2 * MULTIPROCESSORS // (batch_size * length))
    if pieces < _FEWEST_PIECES:
        return _best_of_spans(scores, past.first[..., None], past.last[..., None], top_k)[:, :, 0]

    # Too few rows to fill the chip. Pieces start at `first`, so no winner comes after an empty place.
    size = -(-keys // pieces)
    first = past.first[..., None] + size * jnp.arange(pieces, dtype=jnp.int32)
    winners = _best_of_spans(scores, first, jnp.minimum(first + size - 1, past.last[..., None]), top_k)
    winners = padded(winners.reshape(batch_size, length, -1), -1, CHUNK)
    last = (winners >= 0).sum(-1, keepdims=True, dtype=jnp.int32) - 1
    places = _best_of_spans(jnp.take_along_axis(scores, winners, -1), jnp.zeros_like(last), last, top_k)[:, :, 0]
    return jnp.where(places >= 0, jnp.take_along_axis(winners, places, -1), -1)


def _best_of_spans(
    scores: Float[Array, "batch time keys"], first: Spans, last: Spans, top_k: int
) -> Int[Array, "batch time spans top_k"]:
    def kernel(block: Block, inputs: Any, out: Ref, histogram: Ref, square: Ref, earlier: Ref, up_to: Ref) -> None:
        scores, (first, last) = inputs[0].at[*block.index[:2]], (x[*block.index] for x in inputs[1:])
        count = last - first + 1

        def scan(visit: Callable[[Integers, Integers, Any], Any], start: Any) -> Any:
            def chunk(index: Index, carry: Any) -> Any:
                slots = _numbered(SQUARE) + index * CHUNK
                seen = (_numbered(SQUARE) + (index * CHUNK - first)).astype(jnp.uint32) < count.astype(jnp.uint32)
                return visit(jnp.where(seen, _ranks(load(scores.at[index], MATRIX)), _UNSEEN), slots, carry)

            low, high = (lax.div(slot, jnp.int32(CHUNK)) for slot in (first, last + CHUNK))
            return lax.fori_loop(low, high, chunk, start)

        def search(keys: Callable[[Integers, Integers], Integers], shifts: tuple[int, ...], start: _Bound) -> _Bound:
            """Raises the bound a digit at a time, until only `top_k` keys reach it or the digits run out."""

            def refine(turn: Index, bound: _Bound) -> _Bound:
                shift = sum(jnp.where(turn == at, shift, 0) for at, shift in enumerate(shifts))

                def tally(ranks: Integers, slots: Integers, _: None) -> None:
                    # Only the counts from bin 1 upwards matter, so what lies outside the bins shares the nearest.
                    excess = (jnp.maximum(keys(ranks, slots), bound.key) - bound.key).astype(jnp.uint32)
                    indexed.count(histogram, jnp.minimum(excess >> jnp.uint32(shift), _BINS - 1).astype(jnp.int32))

                histogram[...] = jnp.zeros(histogram.shape, jnp.int32)
                plgpu.commit_smem()
                scan(tally, None)
                plgpu.commit_smem()
                digit, reached_by = _highest_bin(load(histogram, MATRIX), top_k, bound.reached_by)
                return _Bound(bound.key + (digit << shift), reached_by)

            return lax.while_loop(
                lambda state: (state[0] < len(shifts)) & (state[1].reached_by > top_k),
                lambda state: (state[0] + 1, refine(*state)),
                (jnp.int32(0), start),
            )[1]

        def among_equals(ranks: Integers, slots: Integers) -> Integers:
            return jnp.where(ranks == rank, slots, jnp.where(ranks > rank, MOST_KEYS, 0))

        rank, reached_by = search(lambda ranks, _: ranks, _SCORE_SHIFTS, _Bound(jnp.int32(_UNSEEN + 1), count))
        slot, _ = search(among_equals, _SLOT_SHIFTS, _Bound(jnp.int32(0), reached_by))

        # Products with triangles of ones count what is taken earlier in a row, and in the rows above.
        earlier[...] = _ones(iota(SQUARE, 0) > iota(SQUARE, 1))
        up_to[...] = _ones(iota(SQUARE, 0) <= iota(SQUARE, 1))

        def write(ranks: Integers, slots: Integers, written: Index) -> Index:
            taken = ranks > jnp.where(slots < slot, rank, rank - 1)
            plgpu.commit_smem()  # no warp still multiplies by the last square
            square[...] = _ones(taken)
            plgpu.commit_smem()
            above = warpgroup.per_row(hopper.matmul(earlier, square).sum(1), SQUARE)
            places = hopper.matmul(square, up_to, plus=above).astype(jnp.int32) + (written - 1)
            indexed.put(out.at[*block.index], places, slots, taken)
            return written + taken.astype(jnp.int32).sum(1).sum()

        scan(write, jnp.int32(0))

    first, last = jnp.where(first <= last, first, 0), jnp.where(first <= last, last, -1)
    (slots,) = launch(
        kernel,
        (scores.reshape(*scores.shape[:2], -1, *SQUARE), first, last),
        name="top_k",
        grid=first.shape,
        results=[jax.ShapeDtypeStruct((*first.shape, top_k), jnp.int32)],
        scratch=[plgpu.SMEM((SIDE, _BINS // SIDE), jnp.int32), *[warpgroup.swizzled(SQUARE, jnp.bfloat16)] * 3],
    )
    return jnp.where(jnp.arange(top_k) <= (last - first)[..., None], slots, -1)


def _ranks(scores: Float[Array, "rows columns"]) -> Integers:
    """Integers in the scores' order. Both zeros give 0."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    return jnp.where(bits < 0, jnp.iinfo(jnp.int32).min - bits, bits)


def _highest_bin(counts: Integers, wanted: int, total: Index) -> tuple[Index, Index]:
    """The highest bin from which upwards there are at least `wanted`, and how many there are."""

    def halve(bit: Index, found: tuple[Index, Index]) -> tuple[Index, Index]:
        higher = found[0] + (jnp.int32(_BINS // 2) >> bit)
        above = jnp.where(_numbered(counts.shape) >= higher, counts, 0).sum(1).sum()
        return jnp.where(above >= wanted, higher, found[0]), jnp.where(above >= wanted, above, found[1])

    return lax.fori_loop(0, _BITS, halve, (jnp.int32(0), total))


def _numbered(shape: tuple[int, ...]) -> Integers:
    return iota(shape, 0) * shape[1] + iota(shape, 1)


def _ones(where: Where) -> Float[Array, "rows columns"]:
    return jnp.where(where, 1.0, 0.0).astype(jnp.bfloat16)
