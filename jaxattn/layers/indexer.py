"""DeepSeek's lightning indexer: the small queries, keys and weights whose scores choose tokens."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxattn.layers.mixer import Activations
from jaxattn.layers.parts import PerHead, projection, projection_flops, split_heads
from jaxattn.layers.rope import Rope
from jaxattn.layers.segments import Positions

LowRank = Float[Array, "batch time rank"] | None
Keys = Float[Array, "batch time dim"]
HeadWeights = Float[Array, "batch time heads"]


class Indexer(nnx.Module):
    """Projects each token to what `ops.select_tokens` scores. No gradient goes back through its inputs.

    With a `query_rank`, its queries come from MLA's low-rank query.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        dim: int,
        rope: Rope,
        query_rank: int,
        norm: bool,
        dtype: jnp.dtype,
        rngs: nnx.Rngs,
    ) -> None:
        linear = functools.partial(projection, dtype=dtype, rngs=rngs)
        layer_norm = functools.partial(nnx.LayerNorm, dtype=dtype, use_fast_variance=False, rngs=rngs)
        self.heads = heads
        self.dim = dim
        self.rope = rope
        self.query_rank = query_rank
        self.score_flops = 2 * heads * (dim + 1)  # a dot product for each head, and their weighted sum
        self.q = linear(query_rank or width, heads * dim)
        self.k = linear(width, dim)
        self.k_norm = layer_norm(dim)
        self.w = linear(width, heads)
        self.norm = layer_norm(width) if norm else None

    @property
    def detached_flops(self) -> int:
        """The FLOPs of the projections whose input takes no gradient. Behind a norm with weights, it takes one."""
        if self.norm is None:
            return projection_flops(self)
        return projection_flops(self.q) if self.query_rank else 0

    def __call__(self, x: Activations, low_rank: LowRank, positions: Positions) -> tuple[PerHead, Keys, HeadWeights]:
        """Returns the `index_q`, `index_k` and `index_w` of the sparse ops."""
        x, low_rank = jax.lax.stop_gradient((x, low_rank))
        if self.norm is not None:
            x = self.norm(x)
        query_input = x if low_rank is None else low_rank
        q = split_heads(self.q(query_input), self.dim)
        k = self.k_norm(self.k(x))[:, :, None]
        w = self.w(x).astype(jnp.float32) * (self.heads * self.dim) ** -0.5
        return self.rope(q, positions), self.rope(k, positions)[:, :, 0], w
