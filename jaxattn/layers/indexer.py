"""DeepSeek's lightning indexer: the small queries, keys and weights whose scores choose tokens."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxattn.layers.mixer import Activations
from jaxattn.layers.parts import projection, split_heads
from jaxattn.layers.rope import Rope
from jaxattn.layers.size import Size

Positions = Int[Array, "#batch time"]


class Indexer(nnx.Module):
    """No gradient goes back through its inputs."""

    def __init__(
        self, size: Size, heads: int, dim: int, rope: Rope, query_rank: int = 0, *, norm: bool, rngs: nnx.Rngs
    ) -> None:
        def layer_norm(features: int) -> nnx.LayerNorm:
            return nnx.LayerNorm(features, dtype=size.arithmetic, use_fast_variance=False, rngs=rngs)

        self.heads, self.dim, self.rope = heads, dim, rope
        self.q = projection(query_rank or size.width, heads * dim, size, rngs)
        self.k = projection(size.width, dim, size, rngs)
        self.k_norm = layer_norm(dim)
        self.w = projection(size.width, heads, size, rngs)
        self.norm = layer_norm(size.width) if norm else None

    def queries(
        self, x: Activations, low_rank: Float[Array, "batch time rank"] | None, positions: Positions
    ) -> tuple[Float[Array, "batch time heads dim"], Float[Array, "batch time heads"]]:
        """Also each head's weight."""
        x = self._read(x)
        q = split_heads(self.q(x if low_rank is None else jax.lax.stop_gradient(low_rank)), self.dim)
        return self.rope(q, positions), self.w(x).astype(jnp.float32) * (self.heads * self.dim) ** -0.5

    def keys(self, x: Activations, positions: Positions) -> Float[Array, "batch time dim"]:
        return self.rope(self.k_norm(self.k(self._read(x)))[:, :, None], positions)[:, :, 0]

    def _read(self, x: Activations) -> Activations:
        x = jax.lax.stop_gradient(x)
        return self.norm(x) if self.norm else x

    @property
    def score_flops(self) -> int:
        """For one query and one key: a dot product for each head, and their weighted sum."""
        return 2 * self.heads * (self.dim + 1)
