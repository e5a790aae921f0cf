"""Recurrences with a matrix for a state."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxattn.ops.backends import Backend, dispatch
from jaxattn.ops.blocks import wide
from jaxattn.ops.checks import check_groups, check_shapes, common_float, scale_or_default
from jaxattn.ops.documents import real_tokens, state_resets, zero_unless
from jaxattn.ops.record import Options
from jaxattn.ops.recurrence.call import Recurred, RecurrenceCall

_BACKENDS: tuple[Backend, ...] = "mosaic_gpu", "mosaic_mma", "mosaic_tpu", "xla", "reference"

LogDecay = Float[Array, "batch time heads"] | Float[Array, "batch time heads key"]


def linear_attention(
    q: Float[Array, "batch time key_heads key"],
    k: Float[Array, "batch time key_heads key"],
    v: Float[Array, "batch time heads value"],
    *,
    log_decay: LogDecay | None = None,
    state: Float[Array, "batch heads key value"] | None = None,
    segment_ids: Int[Array, "batch time"] | None = None,
    scale: float | None = None,
    backend: Backend = "auto",
    backend_options: Options | None = None,
) -> Recurred:
    """For each token, `S = exp(log_decay) * S + k v^T` and `out = scale * S^T q`. Returns `out` and the last `S`.

    Nothing is normalised. Heads share key heads in consecutive groups.

    Args:
        log_decay: One per head, or one per key channel. None is no decay.
        state: The float32 `S` that the row's first document starts from; later ones start from zero.
        segment_ids: The documents. Negative ids are padding, which outputs zeros and changes no state.
        scale: Multiplies the output; `key ** -0.5` by default.
        backend: The implementation. A named one raises `ValueError` for a call that it can't run.
        backend_options: A named backend's chunk size, as in `{"chunk": 64}`. `jaxattn tune` lists each one's choices.
    """
    call = _checked(q, k, v, None, log_decay, state, segment_ids, scale)
    return dispatch(__package__, "linear_attention", _BACKENDS, backend, backend_options, call)


def delta_rule(
    q: Float[Array, "batch time key_heads key"],
    k: Float[Array, "batch time key_heads key"],
    v: Float[Array, "batch time heads value"],
    beta: Float[Array, "batch time heads"],
    *,
    log_decay: LogDecay | None = None,
    state: Float[Array, "batch heads key value"] | None = None,
    segment_ids: Int[Array, "batch time"] | None = None,
    scale: float | None = None,
    backend: Backend = "auto",
    backend_options: Options | None = None,
) -> Recurred:
    """For each token, `S = exp(log_decay) * S`, then `S += beta * k (v - S^T k)^T` and `out = scale * S^T q`.

    Returns `out` and the last `S`. The state stays bounded while `0 <= beta * |k|^2 <= 2`, so normalise `k` first.
    The keywords are those of `linear_attention`.
    """
    if beta is None:
        raise ValueError("delta_rule needs beta, a [batch, time, heads] array")
    call = _checked(q, k, v, beta, log_decay, state, segment_ids, scale)
    return dispatch(__package__, "delta_rule", _BACKENDS, backend, backend_options, call)


def _checked(
    q: Array,
    k: Array,
    v: Array,
    beta: Array | None,
    log_decay: Array | None,
    state: Array | None,
    segment_ids: Array | None,
    scale: float | None,
) -> RecurrenceCall:
    per_channel = log_decay is not None and jnp.ndim(log_decay) == 4
    sizes = check_shapes(
        q=(q, "batch time key_heads key"),
        k=(k, "batch time key_heads key"),
        v=(v, "batch time heads value"),
        beta=(beta, "batch time heads"),
        log_decay=(log_decay, "batch time heads key" if per_channel else "batch time heads"),
        state=(state, "batch heads key value"),
        segment_ids=(segment_ids, "batch time"),
    )
    check_groups(sizes)
    q, k, v = common_float(q, k, v)
    dtype = wide(q.dtype)

    real = real_tokens(segment_ids)
    if beta is not None:
        beta = zero_unless(real, jnp.asarray(beta, dtype))
    if log_decay is not None:
        log_decay = zero_unless(real, jnp.asarray(log_decay if per_channel else log_decay[..., None], dtype))
    if state is None:
        # Made from v, so that it is sharded as v is.
        state = jnp.zeros_like(v[:, 0, :, None], dtype).repeat(sizes["key"], axis=2)
    return RecurrenceCall(
        q,
        k,
        v,
        beta,
        log_decay,
        state=jnp.asarray(state, dtype),
        real=real,
        resets=None if segment_ids is None else state_resets(segment_ids),
        scale=scale_or_default(scale, q),
    )
