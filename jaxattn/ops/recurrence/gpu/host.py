"""From a call to whole chunks of padded channels, on which a set of kernels runs, and back.

A chunk of the delta rule that starts from the state `S` comes down to

    errors = v - from_start * (k @ S)
    values = beta * errors
    out = scale * (from_start * (q @ S) + reads @ values)
    S = kept * S + writes.T @ values

`reads` and `writes` account for what the chunk's tokens erase of each other. They don't depend on `S`, so they are
found for all chunks at once. Linear attention erases nothing, and its `values` are `v`. With a decay per channel, `q`
and `k` are decayed beforehand, in place of `from_start`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxattn.ops import warpgroup
from jaxattn.ops.blocks import pad_time
from jaxattn.ops.record import Options
from jaxattn.ops.recurrence.call import Recurred, RecurrenceCall
from jaxattn.ops.recurrence.gpu import gates, pieces
from jaxattn.ops.recurrence.gpu.tiles import CHUNK, WIDTH, State, Tokens


class Inputs(NamedTuple):
    """A call's tokens, or their gradients. The batch axis counts each piece of a sequence."""

    q: Tokens
    k: Tokens
    v: Tokens
    beta: gates.PerToken | None
    log_decay: Tokens
    is_padding: Bool[Array, "batch time"] | None = None

    @property
    def decays_per_channel(self) -> bool:
        return self.log_decay.shape[-1] > 1

    def table(self) -> gates.Table:
        """Returns the gates. A decay per channel is not among them."""
        per_head = self.log_decay[..., 0]
        if self.decays_per_channel:
            per_head = jnp.zeros_like(per_head)
        return gates.tabulate(jnp.ones_like(per_head) if self.beta is None else self.beta, per_head)


def unsupported(call: RecurrenceCall) -> list[str]:
    """Lists what neither set of kernels can do."""
    batch, length, heads, _ = call.v.shape
    key, value = call.state.shape[2:]
    tokens = _padded(length) * max(_padded(key), _padded(value))
    states = _padded(length) // CHUNK * _padded(key) * _padded(value)
    obstacles = {
        # The state and its gradient are rounded to the inputs' type for each matmul, and can outgrow float16.
        f"{call.v.dtype} inputs (only bfloat16)": call.v.dtype != jnp.bfloat16,
        f"keys of size {key} (at most 128)": key > 128,
        f"more than {warpgroup.GRID_LIMIT} rows or heads": max(batch, heads) > warpgroup.GRID_LIMIT,
        "arrays of 2**31 elements or more": batch * heads * max(tokens, states) >= warpgroup.SIZE_LIMIT,
    }
    return [name for name, applies in obstacles.items() if applies]


def options(call: RecurrenceCall) -> list[Options]:
    """A chunk is the 64 rows of a warpgroup's product. What can vary is whether a long sequence is cut up."""
    return [{"in_pieces": True}, {"in_pieces": False}]


def idle_options(call: RecurrenceCall) -> list[Options]:
    return [{"in_pieces": True}] if _count_pieces(call) == 1 else []


def recur(kernels: Callable[[float, Inputs, State], Recurred], call: RecurrenceCall, in_pieces: bool) -> Recurred:
    """Runs `kernels(scale, inputs, state)` on the call."""
    batch, length, _, value = call.v.shape
    key = call.k.shape[-1]
    log_decay = call.decay_with_resets(-jnp.inf)
    if log_decay.shape[-1] > 1:
        log_decay = _widened(log_decay)
    count = _count_pieces(call) if in_pieces else 1

    def cut(x: Array) -> Array:
        return pad_time(x, count * CHUNK).reshape(batch * count, -1, *x.shape[2:])

    q, k, v = map(_widened, (call.q, call.k, call.v))
    is_padding = None if call.real is None else ~call.real
    inputs = jax.tree.map(cut, Inputs(q, k, v, call.beta, log_decay, is_padding))
    arrays = inputs, _widened(call.state, axes=2)
    out, state = kernels(call.scale, *warpgroup.varying_like(arrays, arrays))
    return out.reshape(batch, -1, *out.shape[2:])[:, :length, :, :value], state[..., :key, :value]


def summed_over_groups(gradient: Tokens, key_heads: int) -> Tokens:
    """Returns the gradient of `q` or `k`, given one for each value head."""
    batch, length, _, key = gradient.shape
    return gradient.reshape(batch, length, key_heads, -1, key).sum(3)


def _count_pieces(call: RecurrenceCall) -> int:
    batch, length, heads, value = call.v.shape
    return pieces.count(batch * heads * _padded(value) // WIDTH, _padded(length) // CHUNK)


def _padded(size: int) -> int:
    return size + -size % WIDTH


def _widened(x: Array, axes: int = 1) -> Array:
    """Channels of zeros change nothing."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - axes) + [(0, -size % WIDTH) for size in x.shape[-axes:]])
