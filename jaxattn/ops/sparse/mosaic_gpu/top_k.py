"""Each row's best scores, exactly and without a sort.

A radix search finds the score and slot of the last one to be taken, 11 bits at a time, and stops as soon as exactly
`top_k` reach that threshold. Slots only matter between equal scores. One more pass writes the slots out, in order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from jaxattn.ops import hopper
from jaxattn.ops.documents import Past
from jaxattn.ops.hopper import MATRIX, Ref, iota
from jaxattn.ops.sparse.mosaic_gpu import indexed
from jaxattn.ops.sparse.mosaic_gpu.block import SIDE, SQUARE, Block, launch, load
from jaxattn.ops.sparse.mosaic_gpu.indexed import Index, Integers, Where

CHUNK = SIDE * SIDE
_BITS = 11
_BINS = 2**_BITS
_SCORE_SHIFTS, _SLOT_SHIFTS = (21, 10, 0), (11, 0)
MOST_KEYS = _BINS ** len(_SLOT_SHIFTS)


class _Threshold(NamedTuple):
    rank: Index
    slot: Index
    reached_by: Index


def best_slots(scores: Float[Array, "batch time keys"], past: Past, top_k: int) -> Int[Array, "batch time top_k"]:
    """The keys are whole chunks. Scores outside a row's past are ignored, whatever they hold."""
    batch_size, length, _ = scores.shape

    def kernel(block: Block, inputs: Any, out: Ref, histogram: Ref, earlier: Ref, up_to: Ref) -> None:
        (scores, past), (batch, time) = inputs, block.index
        first, last = (bound[batch, time] for bound in past)

        def scan(threshold: _Threshold, visit: Callable[[Integers, Integers, Where, Any], Any], start: Any) -> Any:
            def chunk(index: Index, carry: Any) -> Any:
                ranks, slots = _ranks(load(scores.at[batch, time, index], MATRIX)), _numbered(SQUARE) + index * CHUNK
                reach = (ranks > threshold.rank) | ((ranks == threshold.rank) & (slots >= threshold.slot))
                return visit(ranks, slots, reach & (first <= slots) & (slots <= last), carry)

            return lax.fori_loop(lax.div(first, jnp.int32(CHUNK)), lax.div(last, jnp.int32(CHUNK)) + 1, chunk, start)

        def refine(turn: Index, threshold: _Threshold) -> _Threshold:
            by_slot = turn >= len(_SCORE_SHIFTS)
            shift = sum(jnp.where(turn == at, shift, 0) for at, shift in enumerate(_SCORE_SHIFTS + _SLOT_SHIFTS))

            def tally(ranks: Integers, slots: Integers, reach: Where, _: None) -> None:
                among_equals = jnp.where(ranks > threshold.rank, -1, slots - threshold.slot)
                excess = jnp.where(by_slot, among_equals, ranks - threshold.rank).astype(jnp.uint32)
                # What lies beyond the bins shares the last: only the counts from each bin upwards matter.
                bins = jnp.minimum(excess >> jnp.uint32(shift), _BINS - 1)
                indexed.count(histogram, bins.astype(jnp.int32), reach)

            histogram[...] = jnp.zeros(histogram.shape, jnp.int32)
            plgpu.commit_smem()
            scan(threshold, tally, None)
            plgpu.commit_smem()
            digit, reached_by = _highest_bin(load(histogram, MATRIX), top_k, threshold.reached_by)
            rank, slot = jnp.where(by_slot, 0, digit << shift), jnp.where(by_slot, digit << shift, 0)
            return _Threshold(threshold.rank + rank, threshold.slot + slot, reached_by)

        _, threshold = lax.while_loop(
            lambda state: state[1].reached_by > top_k,
            lambda state: (state[0] + 1, refine(*state)),
            (jnp.int32(0), _Threshold(jnp.int32(jnp.iinfo(jnp.int32).min), jnp.int32(0), last - first + 1)),
        )

        # Products with triangles of ones count what is taken earlier in a row, and in the rows above.
        earlier[...] = _ones(iota(SQUARE, 0) > iota(SQUARE, 1))
        up_to[...] = _ones(iota(SQUARE, 0) <= iota(SQUARE, 1))

        def write(_: Integers, slots: Integers, taken: Where, written: Index) -> Index:
            plgpu.commit_smem()  # no warp still multiplies by the last square
            block.square[...] = _ones(taken)
            plgpu.commit_smem()
            above = hopper.per_row(hopper.matmul(earlier, block.square).sum(1), SQUARE)
            places = hopper.matmul(block.square, up_to, plus=above).astype(jnp.int32) + (written - 1)
            indexed.put(out.at[batch, time], places, slots, taken)
            return written + taken.astype(jnp.int32).sum(1).sum()

        scan(threshold, write, jnp.int32(0))

    (slots,) = launch(
        kernel,
        (scores.reshape(batch_size, length, -1, *SQUARE), past),
        name="top_k",
        grid=(batch_size, length),
        results=[jax.ShapeDtypeStruct((batch_size, length, top_k), jnp.int32)],
        scratch=[plgpu.SMEM((SIDE, _BINS // SIDE), jnp.int32), *[hopper.swizzled(SQUARE, jnp.bfloat16)] * 2],
    )
    return jnp.where(jnp.arange(top_k) <= (past.last - past.first)[..., None], slots, -1)


def _ranks(scores: Float[Array, "rows columns"]) -> Integers:
    """Integers in the scores' order. Both zeros give 0."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    return jnp.where(bits < 0, -(bits & jnp.iinfo(jnp.int32).max), bits)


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
