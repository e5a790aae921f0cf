"""What the recurrent layers have in common: a state of fixed size, its cost, and a learned decay."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxattn import ops
from jaxattn.layers.cache import BaseCache
from jaxattn.layers.capturing import show
from jaxattn.layers.mixer import Flops, Lengths, Mixer, SegmentIds
from jaxattn.layers.parts import PerHead, projection_flops
from jaxattn.layers.roles import ParamRole
from jaxattn.layers.segments import positions
from jaxattn.layers.sequence_parallel import SequenceShard, State, Transition
from jaxattn.layers.short_conv import ShortConvolution, Tail
from jaxattn.ops.backends import Backend
from jaxattn.ops.blocks import contract
from jaxattn.ops.checks import check_count
from jaxattn.ops.recurrence.api import LogDecay
from jaxattn.ops.sharding import gathered_for

DecayInit = Literal["mamba", "spread"]
_MEMORIES = 16, 1024  # the tokens in which the fastest and the slowest of spread heads fade to 1/e
# On a CPU, a recurrence keeps so many float32 numbers for each channel of its keys and values. Beyond a length, it
# recomputes what is inside its chunks.
_KEPT_A_CHANNEL = 11
_KEPT_A_CHANNEL_IF_RECOMPUTED = 6
_RECOMPUTED_BEYOND = 512


class RecurrentCache(BaseCache):
    """Holds what a recurrent layer keeps in order to decode. Its size doesn't depend on the length."""

    state: State
    tail: Tail  # empty in a layer without a convolution


class RecurrentMixer(Mixer):
    """The base class of the layers that keep a matrix for each head, and call `recur` to write and read it."""

    no_decay = ("conv", "decay")  # whatever a subclass puts there
    splits_time = True
    # How often a token multiplies by the whole state: to write it and to read it, at least.
    state_passes: ClassVar[int] = 2

    dtype: jnp.dtype
    backend: Backend
    state_shape: tuple[int, int, int]  # heads, key channels and value channels
    conv: ShortConvolution

    def recur(
        self,
        q: PerHead,
        k: PerHead,
        v: PerHead,
        log_decay: LogDecay | None = None,
        beta: Float[Array, "batch time heads"] | None = None,
        *,
        segment_ids: SegmentIds,
        state: State | None = None,
        shard: SequenceShard | None = None,
        scale: float = 1,
    ) -> tuple[PerHead, State]:
        """Runs `ops.delta_rule`, or without `beta`, `ops.linear_attention`. With a `shard`, it spans the devices."""
        if log_decay is not None:
            show(self, "log_decay", log_decay)
        if beta is not None:
            show(self, "write_gate", beta)
        if v.dtype == jnp.float16:
            # An output sums over the whole past, and can pass float16's 65,504 before the layer has normalised it.
            q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
        op: Any = ops.linear_attention if beta is None else functools.partial(ops.delta_rule, beta=beta)
        run = functools.partial(
            op, q, k, log_decay=log_decay, segment_ids=segment_ids, scale=scale, backend=self.backend
        )
        out, state = run(v, state=state)
        if shard is None:
            return out, state

        # A recurrence is linear in the state that enters a part, so each device adds that state's share afterwards.
        inherits = _continues_earlier_part(segment_ids, shard)
        if beta is None:
            reads, transition = _through_decay(q, v, log_decay, inherits, scale)
        else:
            reads, transition = _through_delta_rule(run, k, v, inherits)
        entering = shard.entering_state(transition, state)
        inherited = contract("bthk,bhkv->bthv", reads.astype(entering.dtype), entering)
        return (out + inherited).astype(out.dtype), state

    @property
    def _tail_shape(self) -> tuple[int, int]:
        return self.conv.tail_shape if hasattr(self, "conv") else (0, 0)

    def init_cache(self, batch: int, max_length: int) -> RecurrentCache:
        check_count("batch", batch)
        state = jnp.zeros((batch, *self.state_shape), jnp.float32)
        tail = jnp.zeros((batch, *self._tail_shape), self.dtype)
        return RecurrentCache.empty(batch, max_length=None, state=state, tail=tail)

    def forward_flops(self, lengths: Lengths) -> Flops:
        earlier_taps, channels = self._tail_shape
        multiplies = self.state_passes * math.prod(self.state_shape) + (earlier_taps + 1) * channels
        return np.full_like(lengths, projection_flops(self) + 2 * multiplies)

    def cache_bytes(self, length: int, entry_bytes: int) -> int:
        state_bytes = 4 * math.prod(self.state_shape)  # it is always float32
        return state_bytes + math.prod(self._tail_shape) * entry_bytes

    def kept_bytes_on_cpu(self, length: int) -> int:
        heads, key_dim, value_dim = self.state_shape
        is_recomputed = length > _RECOMPUTED_BEYOND and value_dim > 1  # Mamba has no chunks
        numbers = _KEPT_A_CHANNEL_IF_RECOMPUTED if is_recomputed else _KEPT_A_CHANNEL
        return 4 * numbers * heads * (key_dim + value_dim)

    def reads(self, length: int) -> Float[np.ndarray, "length length"]:
        distance = np.subtract.outer(np.arange(length), np.arange(length)).clip(0)
        return np.tri(length) / (1 + 16 * distance / length)


def _continues_earlier_part(segment_ids: SegmentIds, shard: SequenceShard) -> Bool[Array, "batch time 1 1"]:
    """Says which of this device's tokens are in a document that began on an earlier device."""
    is_real = shard.own(shard.segment_ids) >= 0
    began_earlier = positions(segment_ids, shard=shard) > jnp.arange(shard.length)
    return (is_real & began_earlier)[..., None, None]


def _through_decay(
    q: PerHead, v: PerHead, log_decay: LogDecay | None, inherits: Bool[Array, "batch time 1 1"], scale: float
) -> tuple[PerHead, Transition]:
    """Returns how each token reads the state that enters this part, and how much of that state outlasts the part."""
    batch, length, heads, _ = v.shape
    if log_decay is None:
        log_decay = jnp.zeros((batch, length, heads))
    log_decay = jnp.where(inherits, log_decay.reshape(batch, length, heads, -1), 0)
    remaining = jnp.exp(log_decay.cumsum(1)) * inherits
    reads = scale * remaining * q.repeat(heads // q.shape[2], axis=2)
    return reads, remaining[:, -1]


def _through_delta_rule(
    run: Callable[..., tuple[PerHead, State]], k: PerHead, v: PerHead, inherits: Bool[Array, "batch time 1 1"]
) -> tuple[PerHead, Transition]:
    """Returns what `_through_decay` does, by running the recurrence on an identity matrix with values of zero."""
    batch, length, heads, _ = v.shape
    key_dim = k.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(key_dim) * inherits[:, :1], (batch, heads, key_dim, key_dim))
    return run(jnp.zeros((batch, length, heads, key_dim), v.dtype), state=identity)


class Decay(nnx.Module):
    """Mamba's decay: `dt = softplus(input + dt_bias)`, and `log_decay = -exp(A_log) * dt`.

    `dt` starts log-uniform from 0.001 to 0.1.
    """

    def __init__(self, rates: Float[Array, "..."], dt_shape: tuple[int, ...], *, rngs: nnx.Rngs) -> None:
        log_dt = jax.random.uniform(rngs.params(), dt_shape, jnp.float32, math.log(1e-3), math.log(0.1))
        self.log_rate = nnx.Param(jnp.log(rates), role=ParamRole.NO_DECAY)  # the papers' A_log
        self.step_bias = nnx.Param(jnp.log(jnp.expm1(jnp.exp(log_dt))), role=ParamRole.NO_DECAY)  # their dt_bias

    @classmethod
    def drawn(
        cls, rates_shape: tuple[int, ...], dt_shape: tuple[int, ...], start: DecayInit, *, rngs: nnx.Rngs
    ) -> "Decay":
        """Returns a decay whose rates are drawn as in Mamba-2, or `spread` over memories of 16 to 1,024 tokens.

        Mamba-2 draws rates from 1 to 16, so a typical head forgets in 12 tokens, and with few heads all of them may.
        """
        rates = jax.random.uniform(rngs.params(), rates_shape, jnp.float32, 1, 16)
        decay = cls(rates, dt_shape, rngs=rngs)
        if start == "spread":
            heads = rates_shape[0]
            memories = np.geomspace(*_MEMORIES, heads) if heads > 1 else np.sqrt(np.prod(_MEMORIES, keepdims=True))
            log_dt = jnp.log(jax.nn.softplus(decay.step_bias[...])).reshape(heads, -1).mean(1)
            decay.log_rate[...] = -(log_dt + np.log(memories).astype(np.float32)).reshape(rates_shape)
        return decay

    def __call__(self, x: Float[Array, "batch time dt"]) -> tuple[Float[Array, "..."], LogDecay]:
        """Returns `dt` and the log decay."""
        rate, step = self._rate_and_step(x)
        dt = jax.nn.softplus(step)
        return dt, -rate * dt

    def bounded(self, x: Float[Array, "batch time dt"], least: float) -> LogDecay:
        """Returns GLM-5.3's log decay, `least * sigmoid(exp(A_log) * (input + dt_bias))`."""
        rate, step = self._rate_and_step(x)
        return least * jax.nn.sigmoid(rate * step)

    def _rate_and_step(self, x: Float[Array, "batch time dt"]) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
        """Returns `exp(A_log)` and `input + dt_bias`."""
        x = x.astype(jnp.float32).reshape(*x.shape[:2], *self.step_bias.shape)
        rate = jnp.exp(gathered_for(self.log_rate[...], x))
        return rate, x + gathered_for(self.step_bias[...], x)

    def start_bounded(self, least: float) -> None:
        """Sets the weights so that `bounded` starts at the decays that were drawn. As they are, it would saturate."""
        drawn = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(self.step_bias[...])
        self.step_bias[...] = jax.scipy.special.logit(jnp.minimum(drawn / least, 0.5))
        self.log_rate[...] = jnp.zeros_like(self.log_rate[...])
