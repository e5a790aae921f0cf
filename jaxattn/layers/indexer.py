"""Indexers: the small queries, keys and weights whose scores choose tokens, or blocks of them."""

import abc
import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxattn.layers.mixer import Activations
from jaxattn.layers.parts import Channels, PerHead, on_every_device, projection, projection_flops, split_heads
from jaxattn.layers.pooling import NoPooling, Pooling, SoftmaxPooling
from jaxattn.layers.rope import Rope
from jaxattn.layers.segments import Positions

LowRank = Float[Array, "batch time rank"] | None
HeadWeights = Float[Array, "batch time heads"]
# The `index_q` of the sparse ops, the features from which the indexer's `pooling` makes their `index_k`, and `index_w`.
Projections = tuple[PerHead, Channels, HeadWeights]


def index_flops(heads: int, dim: int) -> int:
    """Returns what it costs to score one key for one query: a dot product for each head, and their weighted sum."""
    return 2 * heads * (dim + 1)


class Indexer(nnx.Module, abc.ABC):
    """Projects each token to what `ops.select_tokens` scores. No gradient goes back through its inputs."""

    compiler_bytes: ClassVar = {"indexer": 200 << 20}  # as in `Mixer`

    q: nnx.Linear
    pooling: Pooling
    norm: nnx.LayerNorm | None  # on its input
    query_rank: int  # unless it is 0, its queries come from the layer's low-rank query

    @abc.abstractmethod
    def project(self, x: Activations, query_input: Channels, positions: Positions) -> Projections:
        """Returns the projections of inputs that are already detached."""

    def __call__(self, x: Activations, low_rank: LowRank, positions: Positions) -> Projections:
        x, low_rank = jax.lax.stop_gradient((x, low_rank))
        if self.norm is not None:
            x = self.norm(x)
        return self.project(x, x if low_rank is None else low_rank, positions)

    @property
    def detached_flops(self) -> int:
        """The FLOPs of the projections whose input takes no gradient. Behind a norm with weights, it takes one."""
        if self.norm is None:
            return projection_flops(self)
        return projection_flops(self.q) if self.query_rank else 0


def layer_norm(features: int, dtype: jnp.dtype, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(features, dtype=dtype, use_fast_variance=False, rngs=rngs)


class LightningIndexer(Indexer):
    """DeepSeek-V3.2's indexer. With a `block` it is GLM-5.3's, which pools its keys by a softmax over each block."""

    def __init__(
        self,
        width: int,
        heads: int,
        dim: int,
        rope: Rope,
        *,
        block: int = 1,
        query_rank: int = 0,
        norm: bool,
        dtype: jnp.dtype,
        rngs: nnx.Rngs,
    ) -> None:
        linear = functools.partial(projection, dtype=dtype, rngs=rngs)
        self.heads = heads
        self.dim = dim
        self.rope = rope
        self.query_rank = query_rank
        self.q = linear(query_rank or width, heads * dim)
        self.k = linear(width, dim)
        self.k_norm = layer_norm(dim, dtype, rngs)
        self.w = linear(width, heads)
        self.norm = layer_norm(width, dtype, rngs) if norm else None
        self.gate = linear(width, dim) if block > 1 else None
        self.pooling = SoftmaxPooling(block, dim, overlap=False, norm=None, rope=rope) if block > 1 else NoPooling(dim)

    def project(self, x: Activations, query_input: Channels, positions: Positions) -> Projections:
        q = self.rope(split_heads(self.q(query_input), self.dim), positions)
        k = self.k_norm(on_every_device(self.k(x)))
        w = self.w(x).astype(jnp.float32) * (self.heads * self.dim) ** -0.5
        if self.gate is None:
            return q, self.rope.of_one_head(k, positions), w
        return q, jnp.concatenate([k, on_every_device(self.gate(x))], axis=-1), w
