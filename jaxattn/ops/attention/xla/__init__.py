"""Attention as products of blocks of queries with bands of keys, which `bands.py` lays out.

The backward pass recomputes each band's weights from the log-sum-exp, so memory is linear in length.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from jaxattn.ops.attention.call import Attended, AttentionCall, Pattern
from jaxattn.ops.attention.sinks import add_sink_logits
from jaxattn.ops.attention.xla import bands, decoding
from jaxattn.ops.attention.xla.bands import Runs, Stage, Table, Taken
from jaxattn.ops.blocks import contract, map_blocks, pad_time, scan_blocks, tiles_near, wide, wide_like, zeros_after
from jaxattn.ops.documents import Past
from jaxattn.ops.hardware import platform_of
from jaxattn.ops.record import Options
from jaxattn.ops.softmax import capped

# A block's rows are its queries, once for each head that shares a key head.
Blocks = Float[Array, "batch key_heads blocks rows dim"]
Turns = Float[Array, "turns batch key_heads blocks rows dim"]


def options(call: AttentionCall) -> list[Options]:
    """A tile is a block's queries. Small ones waste less on the mask's edges; accelerators need large ones."""
    reach = call.pattern.window or call.k.shape[1]
    if platform_of(call.q) == "cpu":
        return tiles_near(reach / 4, (32, 64, 128))
    return tiles_near(reach / 2, (128, 256, 512))


def attention(call: AttentionCall, tile: int) -> Attended:
    batch, length, heads, _ = call.q.shape
    key_heads = call.k.shape[2]
    if length == 1:
        out, lse = decoding.attend(call)
        return add_sink_logits(out.astype(call.q.dtype), lse, call.sink_logits)
    call = call.without_padding()  # XLA does this within the copies below, which put the heads first
    stages, group = bands.plan(call, tile), heads // key_heads

    def cut(x: Shaped[Array, "batch time ..."], stage: Stage, fill: int = 0) -> Array:
        x = pad_time(x[:, stage.start : stage.stop], stage.turns * stage.blocks * stage.size, fill)
        return x.reshape(batch, stage.turns, stage.blocks, stage.size, *x.shape[2:]).swapaxes(0, 1)

    def queries(stage: Stage) -> tuple[Turns, Past]:
        q = cut(call.q.reshape(batch, length, key_heads, group, -1), stage).transpose(0, 1, 4, 2, 5, 3, 6)
        past = Past(jnp.tile(cut(call.past.first, stage, fill=1), group), jnp.tile(cut(call.past.last, stage), group))
        return q.reshape(*q.shape[:4], -1, q.shape[-1]), past

    def joined(*parts: Turns) -> Float[Array, "batch time heads dim"]:
        def in_order(x: Turns, stage: Stage) -> Array:
            x = x.reshape(*x.shape[:4], group, stage.size, -1).transpose(1, 0, 3, 5, 2, 4, 6)
            return x.reshape(batch, -1, heads, x.shape[-1])[:, : stage.stop - stage.start]

        return jnp.concatenate(list(map(in_order, parts, stages)), axis=1)

    plan = _Plan(stages, call.pattern, call.scale, call.softcap)
    results = _attend(plan, *zip(*map(queries, stages), strict=True), call.k.swapaxes(1, 2), call.v.swapaxes(1, 2))
    out, lse = jax.tree.map(joined, *results)
    return add_sink_logits(out, lse[..., 0], call.sink_logits)


@dataclasses.dataclass(frozen=True)
class _Plan:
    stages: tuple[Stage, ...]
    pattern: Pattern
    scale: float
    softcap: float | None

    def scores(self, q: Blocks, k: Taken, past: Past, runs: Runs) -> tuple[Array, Array]:
        """`[batch, key_heads, blocks, rows, columns]`, and which of them are visible."""
        scores = capped(self.scale * contract("bhnqd,bhnkd->bhnqk", q, k), self.softcap)
        return scores, self.pattern.visible(past, runs.slots())[:, None]

    def over_keys[Sums](
        self, stage: Stage, past: Past, keys: int, add: Callable[[Runs, Sums], Sums], sums: Sums
    ) -> Sums:
        """Calls `add` with runs that hold each visible key once."""
        count = bands.band_count(stage, self.pattern, past, keys)
        if stage.skips:
            sums = lax.fori_loop(0, count, lambda step, sums: add(bands.band(stage, past, keys, step), sums), sums)
        else:
            sums = add(bands.band(stage, past, keys), sums)
        lasting = bands.lasting(stage, self.pattern, past, keys, count)
        return add(lasting, sums) if lasting else sums


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(plan: _Plan, q: tuple[Turns, ...], past: tuple[Past, ...], k: Table, v: Table) -> list[tuple[Turns, Turns]]:
    """For each stage, the output and the log-sum-exp."""

    def turn(stage: Stage, queries: tuple[Blocks, Past]) -> tuple[Blocks, Blocks]:
        q, past = queries

        def add(runs: Runs, running: tuple[Blocks, Blocks, Blocks]) -> tuple[Blocks, Blocks, Blocks]:
            out, top, total = running
            scores, visible = plan.scores(q, runs.take(k), past, runs)
            scores = jnp.where(visible, scores, -jnp.inf)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            shrink, weights = jnp.exp(top - new_top), jnp.exp(scores - new_top)
            out = out * shrink + contract("bhnqk,bhnkd->bhnqd", weights.astype(v.dtype), runs.take(v))
            return out, new_top, total * shrink + weights.sum(-1, keepdims=True)

        zeros = jnp.zeros_like(q[..., :1], wide(q.dtype))
        start = zeros.repeat(v.shape[-1], -1), zeros + jnp.finfo(zeros.dtype).min, zeros
        out, top, total = plan.over_keys(stage, past, k.shape[2], add, start)
        return (out / jnp.where(total == 0, 1, total)).astype(q.dtype), top + jnp.log(total)

    return [map_blocks(functools.partial(turn, stage), own) for stage, *own in zip(plan.stages, q, past, strict=True)]


def _forward(plan: _Plan, q: tuple[Turns, ...], past: tuple[Past, ...], k: Table, v: Table) -> tuple[list, tuple]:
    results = _attend(plan, q, past, k, v)
    return results, (q, past, k, v, results)


def _backward(plan: _Plan, saved: tuple, cotangents: list) -> tuple[tuple[Turns, ...], None, Table, Table]:
    all_q, all_past, k, v, results = saved
    # Its barrier also keeps XLA from noticing that the forward pass had the same scores, and keeping them all.
    (all_q, cotangents), d_kv = zeros_after((all_q, cotangents), wide_like(k, v))

    def turn(stage: Stage, d_kv: tuple[Table, Table], queries: tuple) -> tuple[tuple[Table, Table], Blocks]:
        q, past, d_out, lse, shared = queries

        def add(runs: Runs, sums: tuple[Blocks, Table, Table]) -> tuple[Blocks, Table, Table]:
            (dq, dk, dv), keys = sums, runs.take(k)
            scores, visible = plan.scores(q, keys, past, runs)
            weights = jnp.where(visible, jnp.exp(scores - lse), 0)
            d_scores = plan.scale * weights * (contract("bhnqd,bhnkd->bhnqk", d_out, runs.take(v)) - shared)
            if plan.softcap is not None:
                d_scores *= 1 - (scores / plan.softcap) ** 2
            weights, d_scores = weights.astype(q.dtype), d_scores.astype(q.dtype)
            return (
                dq + contract("bhnqk,bhnkd->bhnqd", d_scores, keys),
                runs.add(dk, contract("bhnqk,bhnqd->bhnkd", d_scores, q)),
                runs.add(dv, contract("bhnqk,bhnqd->bhnkd", weights, d_out)),
            )

        dq, dk, dv = plan.over_keys(stage, past, k.shape[2], add, (jnp.zeros_like(q, lse.dtype), *d_kv))
        return (dk, dv), dq.astype(q.dtype)

    all_dq = []
    for stage, q, past, (out, lse), (d_out, d_lse) in zip(
        plan.stages, all_q, all_past, results, cotangents, strict=True
    ):
        # The part of a score's gradient that its whole row shares.
        shared = (d_out.astype(lse.dtype) * out).sum(-1, keepdims=True) - jnp.where(lse > -jnp.inf, d_lse, 0)
        d_kv, dq = scan_blocks(functools.partial(turn, stage), d_kv, (q, past, d_out, lse, shared))
        all_dq.append(dq)
    return tuple(all_dq), None, d_kv[0].astype(k.dtype), d_kv[1].astype(v.dtype)


_attend.defvjp(_forward, _backward)
