"""The short causal convolution that recurrent layers apply to their inputs."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxattn.errors import InputError
from jaxattn.layers.mixer import SegmentIds, SeqLengths
from jaxattn.layers.parts import Channels
from jaxattn.layers.roles import ParamRole
from jaxattn.layers.segments import padding, positions
from jaxattn.layers.sequence_parallel import SequenceShard
from jaxattn.ops.sharding import gathered_for, sharded_like

# The last inputs, which the next token's filter still covers.
Tail = Float[Array, "batch taps-1 channels"]

_MOST_TAPS = 1024  # each is traced and compiled by itself


class ShortConvolution(nnx.Module):
    """A causal convolution with one filter for each channel. It reads nothing from before a document's start."""

    def __init__(self, channels: int, taps: int, *, bias: bool = False, rngs: nnx.Rngs) -> None:
        if taps > _MOST_TAPS:
            raise InputError(f"conv_taps and canon_taps can be at most {_MOST_TAPS}, not {taps}")

        def draw(*shape: int) -> Float[Array, "..."]:
            bound = taps**-0.5
            return jax.random.uniform(rngs.params(), shape, jnp.float32, -bound, bound)

        self.tail_shape = taps - 1, channels
        self.kernel = nnx.Param(draw(taps, channels), role=ParamRole.FILTER | ParamRole.NO_DECAY)
        self.bias = nnx.Param(draw(channels)) if bias else None

    def __call__(self, x: Channels, segment_ids: SegmentIds = None, shard: SequenceShard | None = None) -> Channels:
        reach = self.tail_shape[0]
        tail = shard.halo(x, reach) if shard else jnp.zeros_like(x[:, :1]).repeat(reach, axis=1)
        joined = jnp.concatenate([tail, x], axis=1)
        return self._filter(joined, positions(segment_ids, x, shard)[..., None])

    def extend(self, x: Channels, tail: Tail, seq_lengths: SeqLengths = None) -> tuple[Channels, Tail]:
        """Returns the output for the next tokens, and the new tail, which ends at each sequence's last real token."""
        reach = self.tail_shape[0]
        joined = jnp.concatenate([sharded_like(tail, x), x], axis=1)
        real_tokens = (padding(x, seq_lengths) >= 0).sum(1, keepdims=True)
        tail_indices = real_tokens + jnp.arange(reach)
        return self._filter(joined, reach), jnp.take_along_axis(joined, tail_indices[..., None], axis=1)

    def _filter(self, joined: Channels, earlier_tokens: Array | int) -> Channels:
        """`joined` starts with a tail. A token reads no further back than the `earlier_tokens` of its document."""
        reach = self.tail_shape[0]
        length = joined.shape[1] - reach
        bias = 0 if self.bias is None else self.bias[...]
        kernel = gathered_for(self.kernel[...], joined)
        out = kernel[-1] * joined[:, reach:] + bias
        for tap in range(reach):
            in_document = earlier_tokens >= reach - tap
            out += kernel[tap] * jnp.where(in_document, joined[:, tap : tap + length], 0)
        return out.astype(joined.dtype)
