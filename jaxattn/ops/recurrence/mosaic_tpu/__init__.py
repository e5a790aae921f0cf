"""The recurrences as Pallas kernels for TPUs. A head walks through its chunks with its state held in VMEM.

The forward pass saves the state that each chunk starts from. The backward pass walks the other way with the state's
gradient, and differentiates each chunk inside the kernel.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, PyTree

from jaxattn.ops.blocks import pad_time
from jaxattn.ops.recurrence.call import FORGET, Recurred, RecurrenceCall
from jaxattn.ops.recurrence.mosaic_tpu.chunk import SIZE, Chunk, State, advance

Chunks = Float[Array, "batch heads chunks rows columns"]
States = Float[Array, "batch heads key value"]

_WIDEST = 256
_VMEM_BYTES = 32 << 20  # the widest backward pass needs more than the compiler allows by default


def unsupported(call: RecurrenceCall) -> list[str]:
    key, value = call.state.shape[2:]
    obstacles = {
        f"{call.v.dtype} inputs (only bfloat16 and float32)": call.v.dtype not in (jnp.bfloat16, jnp.float32),
        f"keys/values of size {key}/{value} (at most {_WIDEST})": max(key, value) > _WIDEST,
    }
    return [name for name, applies in obstacles.items() if applies]


def _recur(call: RecurrenceCall) -> Recurred:
    call = call.without_padding()
    batch, length, heads, value = call.v.shape

    def chunked(x: Float[Array, "batch time _ channels"]) -> Chunks:
        return pad_time(x, SIZE).swapaxes(1, 2).reshape(batch, x.shape[2], -1, SIZE, x.shape[3])

    log_decay = chunked(jnp.maximum(call.decay_with_resets(FORGET), FORGET))
    chunks = Chunk(
        q=chunked(call.q),
        k=chunked(call.k),
        v=chunked(call.v),
        beta=None if call.beta is None else chunked(call.beta[..., None]).mT,
        log_decay=log_decay.mT if log_decay.shape[-1] == 1 else log_decay,
    )
    out, state = _whole_chunks(call.scale, chunks, call.state)
    return out.reshape(batch, heads, -1, value).swapaxes(1, 2)[:, :length], state


linear_attention = delta_rule = _recur


def _forward(scale: float, chunks: Chunk, state: States, save: bool = True) -> tuple[tuple[Chunks, States], tuple]:
    def step(state: State, chunk: Chunk) -> tuple[State, tuple]:
        out, following = advance(scale, state, chunk)
        return following, (out, state if save else None)

    state, (out, starts) = _walk("recurrence_forward", step, state, chunks)
    return (out, state), (chunks, starts)


def _backward(scale: float, saved: tuple[Chunk, Chunks], cotangents: tuple[Chunks, States]) -> tuple[Chunk, States]:
    def step(d_state: State, inputs: tuple) -> tuple[State, Chunk]:
        chunk, start, d_out = inputs
        return jax.vjp(functools.partial(advance, scale), start, chunk)[1]((d_out, d_state))

    d_state, d_chunks = _walk("recurrence_backward", step, cotangents[1], (*saved, cotangents[0]), reverse=True)
    # Heads that share a key head add up its gradient.
    return jax.tree.map(lambda d, x: d.reshape(*x.shape[:2], -1, *x.shape[2:]).sum(2), d_chunks, saved[0]), d_state


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _whole_chunks(scale: float, chunks: Chunk, state: States) -> tuple[Chunks, States]:
    return _forward(scale, chunks, state, save=False)[0]


_whole_chunks.defvjp(_forward, _backward)


def _walk(
    name: str, step: Callable[[State, Any], tuple[State, Any]], carry: States, inputs: PyTree, reverse: bool = False
) -> tuple[States, Any]:
    """`lax.scan` over each head's chunks, as one kernel. The carry's block of the result stays in VMEM throughout."""
    grid = *carry.shape[:2], jax.tree.leaves(inputs)[0].shape[2]
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[-2:], x.dtype), (carry, inputs))
    results = jax.tree.map(lambda x: jax.ShapeDtypeStruct(grid + x.shape, x.dtype), jax.eval_shape(step, *one)[1])

    def of_chunk(x: Chunks) -> pl.BlockSpec:
        group = grid[1] // x.shape[1]
        return pl.BlockSpec(
            (None, None, None, *x.shape[3:]),
            lambda row, head, turn: (row, jax.lax.div(head, group), grid[2] - 1 - turn if reverse else turn, 0, 0),
        )

    def kernel(start: Any, inputs: Any, carry: Any, results: Any) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            carry[...] = start[...]

        carry[...], values = step(carry[...], jax.tree.map(lambda ref: ref[...], inputs))
        for ref, value in zip(jax.tree.leaves(results), jax.tree.leaves(values), strict=True):
            ref[...] = value

    of_head = pl.BlockSpec((None, None, *carry.shape[2:]), lambda row, head, turn: (row, head, 0, 0))
    return pl.pallas_call(
        kernel,
        out_shape=(jax.ShapeDtypeStruct(carry.shape, carry.dtype), results),
        grid=grid,
        in_specs=(of_head, jax.tree.map(of_chunk, inputs)),
        out_specs=(of_head, jax.tree.map(of_chunk, results)),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary"), vmem_limit_bytes=_VMEM_BYTES
        ),
        name=name,
    )(carry, inputs)
