"""Sink logits for any backend that returns a differentiable log-sum-exp."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.ops.attention.call import Attended


def add_sink_logits(
    out: Float[Array, "batch time heads value"],
    lse: Float[Array, "batch time heads"],
    sink_logits: Float[Array, "batch heads"] | None,
) -> Attended:
    """A sink only enlarges the denominator, so it shrinks the output of attention without one."""
    if sink_logits is None:
        return out, lse
    real = lse > -jnp.inf
    lse = jnp.where(real, lse, 0)
    total = jnp.logaddexp(lse, sink_logits[:, None].astype(lse.dtype))
    return (out * jnp.exp(lse - total)[..., None]).astype(out.dtype), jnp.where(real, total, -jnp.inf)
