"""A checked call of `linear_attention` or `delta_rule`, as every backend receives it."""

import dataclasses

import jax
from jaxtyping import Array, Bool, Float

# The output and the final state.
Recurred = tuple[Float[Array, "batch time heads value"], Float[Array, "batch heads key value"]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecurrenceCall:
    """Padding arrives as zeros in every input, which output zeros and change no state."""

    q: Float[Array, "batch time key_heads key"]
    k: Float[Array, "batch time key_heads key"]
    v: Float[Array, "batch time heads value"]
    beta: Float[Array, "batch time heads"] | None  # None for linear attention
    log_decay: Float[Array, "batch time heads #key"] | None  # the last axis has size 1 for a decay per head
    state: Float[Array, "batch heads key value"]
    resets: Bool[Array, "batch time"] | None  # where the state is zeroed before the token is read
    scale: float = dataclasses.field(metadata={"static": True})
