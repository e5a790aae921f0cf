"""A short convolution between two gates, as in LFM2."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float
from pydantic import PositiveInt

from jaxattn.layers.cache import cache_for
from jaxattn.layers.capturing import show
from jaxattn.layers.mixer import Activations, SegmentIds, SeqLengths
from jaxattn.layers.parts import compute_dtype, projection, validated
from jaxattn.layers.recurrent_mixer import RecurrentCache, RecurrentMixer
from jaxattn.layers.sequence_parallel import SequenceShard
from jaxattn.layers.short_conv import ShortConvolution
from jaxattn.ops.backends import Backend


class GatedConvolution(RecurrentMixer):
    """The gated short convolution of LFM2.

    It is a recurrent layer without the state: a token reads only itself and the last `conv_taps - 1` before it. So it
    is the cheapest of the layers, and leaves the far past to the attention layers of a hybrid.

        B_t, C_t, u_t = W_in x_t
        y_t = W_out (C_t * conv(B * u)_t)           one causal filter for each channel

    Paper: <https://arxiv.org/abs/2511.23404>.

    Example:
        >>> layer = GatedConvolution(64, rngs=nnx.Rngs(0))
        >>> y, cache = layer.extend(jnp.ones((1, 10, 64)), layer.init_cache(batch=1, max_length=32))
        >>> y.shape, cache.tail.shape
        ((1, 10, 64), (1, 2, 64))

    Args:
        width: The size of the input and the output.
        conv_taps: How many tokens the convolution covers.
        bias: Adds a bias to both projections and to the convolution.

    It has no heads and calls no op. It takes `heads`, `head_dim` and `backend` only so that it can stand in for any
    other layer. The other keywords mean what they do in `Attention`.
    """

    kind = "gated-convolution"
    state_shape = 0, 0, 0

    @validated
    def __init__(
        self,
        width: PositiveInt,
        *,
        conv_taps: PositiveInt = 3,
        bias: bool = False,
        heads: PositiveInt | None = None,
        head_dim: PositiveInt | None = None,
        backend: Backend = "auto",
        dtype: Any = None,
        depth: PositiveInt = 1,
        rngs: nnx.Rngs,
    ) -> None:
        self.dtype = compute_dtype(dtype)
        linear = functools.partial(projection, bias=bias, dtype=self.dtype, rngs=rngs)
        self.inputs = linear(width, 3 * width)
        self.conv = ShortConvolution(width, conv_taps, bias=bias, rngs=rngs)
        self.out = linear(width, width, depth=depth)

    def __call__(
        self, x: Activations, segment_ids: SegmentIds = None, shard: SequenceShard | None = None
    ) -> Activations:
        b, c, u = jnp.split(self.inputs(x), 3, axis=-1)
        return self.out(show(self, "output_gate", c) * self.conv(b * u, segment_ids, shard))

    def extend(
        self, x: Activations, cache: RecurrentCache, seq_lengths: SeqLengths = None
    ) -> tuple[Activations, RecurrentCache]:
        cache = cache_for(x, cache)
        b, c, u = jnp.split(self.inputs(x), 3, axis=-1)
        convolved, tail = self.conv.extend(b * u, cache.tail, seq_lengths)
        y = self.out(show(self, "output_gate", c) * convolved)
        return cache.replace(tail=tail).advance(y, seq_lengths)

    def head_axes(self, devices: int) -> dict[str, int]:
        """It has no heads, so its channels are split."""
        return {"inputs": -1, "conv": -1, "out.kernel": -2}

    def reads(self, length: int) -> Float[np.ndarray, "length length"]:
        taps = self.conv.kernel.shape[0]
        return np.tri(length) - np.tri(length, k=-taps)
