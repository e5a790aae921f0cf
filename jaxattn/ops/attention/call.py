"""A checked call of `attention`, as every backend receives it."""

import dataclasses
from typing import Any, ClassVar

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxattn.ops.checks import describe_heads
from jaxattn.ops.documents import Past, zero_unless

# The output, and each row's log-sum-exp (`-inf` for padding), which may be None unless the call asks for it.
Attended = tuple[Float[Array, "batch time heads value"], Float[Array, "batch time heads"] | None]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Pattern:
    """Which tokens of its past a query sees. `window` is None if it would hide nothing."""

    window: int | None = None
    sink_tokens: int = 0
    global_every: int | None = None

    @property
    def outlasts(self) -> bool:
        """Whether any token stays visible beyond the window."""
        return bool(self.sink_tokens or self.global_every)

    def window_start(self, past: Past) -> Int[Array, "batch time"]:
        return past.latest(self.window).first

    def lasts(self, position: Any) -> Any:
        """Whether the token there stays visible beyond the window. Takes any kind of array."""
        is_sink = position < self.sink_tokens
        return is_sink | (position % self.global_every == 0) if self.global_every else is_sink

    def visible(self, past: Past, slots: Int[Array, " keys"]) -> Bool[Array, "batch time keys"]:
        seen = slots >= self.window_start(past)[..., None]
        if self.outlasts:
            seen |= self.lasts(slots - past.first[..., None])
        return seen & past.holds(slots)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionCall:
    head_axes: ClassVar = {"q": 2, "k": 2, "v": 2, "sink_logits": 1}
    result_head_axes: ClassVar = 2, 2

    q: Float[Array, "batch time heads dim"]
    k: Float[Array, "batch keys key_heads dim"]
    v: Float[Array, "batch keys key_heads value"]
    real_keys: Bool[Array, "batch keys"] | None  # None without documents. Padding may hold anything.
    past: Past
    pattern: Pattern
    sink_logits: Float[Array, "batch heads"] | None
    scale: float = dataclasses.field(metadata={"static": True})
    softcap: float | None = dataclasses.field(metadata={"static": True})
    return_lse: bool = dataclasses.field(metadata={"static": True})
    # Unless the call is packed or has an offset, query t has slots 0 to t.
    offset: bool = dataclasses.field(metadata={"static": True})

    @property
    def packed(self) -> bool:
        return self.real_keys is not None

    @property
    def real_queries(self) -> Bool[Array, "batch time"] | None:
        return self.past.first <= self.past.last if self.packed else None

    def without_padding(self) -> "AttentionCall":
        """Returns the call with copies of `q`, `k` and `v` that are zero at padding, for a backend that can't mask."""
        k, v = zero_unless(self.real_keys, self.k), zero_unless(self.real_keys, self.v)
        return dataclasses.replace(self, q=zero_unless(self.real_queries, self.q), k=k, v=v)

    def describe(self) -> dict[str, Any]:
        keywords = {"sink_logits": self.sink_logits is not None, "softcap": self.softcap, "return_lse": self.return_lse}
        layout = {"packed": self.packed, "offset": self.offset}
        return describe_heads(self.q, self.k, self.v) | layout | dataclasses.asdict(self.pattern) | keywords
