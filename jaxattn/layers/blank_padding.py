"""Replaces the padding of a layer's input, before the layer sees it.

Masking the output is not enough. A weight's gradient sums the input times the output's gradient over all tokens, and
NaN times zero is NaN.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxattn.ops.checks import check_shapes

# Not zero, since a layer may divide by a token's length, which has no gradient there.
_BLANK = 1

type Method = Callable[..., Any]


def by_segment_ids(method: Method) -> Method:
    """Wraps a method that takes `(x, segment_ids)`, as `__call__` and `with_losses` do."""

    @functools.wraps(method)
    def with_blank_padding(self: Any, x: Float[Array, "batch time width"], *arguments: Any, **keywords: Any) -> Any:
        segment_ids: Int[Array, "batch time"] | None = arguments[0] if arguments else keywords.get("segment_ids")
        if segment_ids is not None:
            check_shapes(x=(x, "batch time width"), segment_ids=(segment_ids, "batch time"))
            x = _blank_unless(jnp.asarray(segment_ids) >= 0, x)
        return method(self, x, *arguments, **keywords)

    return with_blank_padding


def by_seq_lengths(method: Method) -> Method:
    """Wraps a method that takes `(x, cache, seq_lengths)`, as `extend` does."""

    @functools.wraps(method)
    def with_blank_padding(self: Any, x: Float[Array, "batch time width"], *arguments: Any, **keywords: Any) -> Any:
        seq_lengths: Int[Array, " batch"] | None = arguments[1] if len(arguments) > 1 else keywords.get("seq_lengths")
        if seq_lengths is not None:
            check_shapes(x=(x, "batch time width"), seq_lengths=(seq_lengths, "batch"))
            x = _blank_unless(jnp.arange(x.shape[1]) < jnp.asarray(seq_lengths)[:, None], x)
        return method(self, x, *arguments, **keywords)

    return with_blank_padding


def _blank_unless(is_real: Bool[Array, "batch time"], x: Float[Array, "batch time width"]) -> Array:
    return jnp.where(is_real[..., None], x, _BLANK)
