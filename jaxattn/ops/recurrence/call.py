"""A checked call of `linear_attention` or `delta_rule`, as every backend receives it."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxattn.ops.checks import describe_heads
from jaxattn.ops.documents import zero_unless

# The output and the final state.
Recurred = tuple[Float[Array, "batch time heads value"], Float[Array, "batch heads key value"]]
# Stands for any stronger log decay. Nothing survives it, and unlike `-inf` it can be multiplied by a mask's zeros.
FORGET = -1e4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecurrenceCall:
    """A token whose inputs are all zeros outputs zeros and changes no state. Padding's gates arrive as zeros."""

    head_axes: ClassVar = {"v": 2, "q": 2, "k": 2, "beta": 2, "log_decay": 2, "state": 1}
    result_head_axes: ClassVar = 2, 1

    q: Float[Array, "batch time key_heads key"]
    k: Float[Array, "batch time key_heads key"]
    v: Float[Array, "batch time heads value"]
    beta: Float[Array, "batch time heads"] | None  # None for linear attention
    log_decay: Float[Array, "batch time heads #key"] | None  # the last axis has size 1 for a decay per head
    state: Float[Array, "batch heads key value"]
    real: Bool[Array, "batch time"] | None  # false for padding, where `q`, `k` and `v` may hold anything
    resets: Bool[Array, "batch time"] | None  # where the state is zeroed before the token is read
    scale: float = dataclasses.field(metadata={"static": True})

    def without_padding(self) -> "RecurrenceCall":
        """Returns the call with copies of `q`, `k` and `v` that are zero at padding, for a backend that can't mask."""
        q, k, v = (zero_unless(self.real, x) for x in (self.q, self.k, self.v))
        return dataclasses.replace(self, q=q, k=k, v=v, real=None)

    def decay_with_resets(self, forget: float) -> Float[Array, "batch time heads #key"]:
        """The log decay, which is `forget` wherever a document starts."""
        log_decay = jnp.zeros_like(self.v[..., :1], self.state.dtype) if self.log_decay is None else self.log_decay
        return log_decay if self.resets is None else jnp.where(self.resets[..., None, None], forget, log_decay)

    def describe(self) -> dict[str, Any]:
        decay = None if self.log_decay is None else "head" if self.log_decay.shape[-1] == 1 else "channel"
        return describe_heads(self.q, self.k, self.v) | {"packed": self.resets is not None, "decay": decay}
