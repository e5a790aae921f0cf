"""Attention on a TPU, through the splash attention kernels that JAX ships."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Bool, Float

from jaxattn.ops.attention.call import Attended, AttentionCall, Pattern
from jaxattn.ops.blocks import pad_time
from jaxattn.ops.record import Options

_LANES, _TILES = 128, (512, 256, 128)


def unsupported(call: AttentionCall) -> list[str]:
    # Splash's masks are fixed when it compiles, so they count from the row's start and not from a document's.
    obstacles = {
        "q_offset": call.offset,
        "sink_tokens with segment_ids": call.packed and call.pattern.sink_tokens > 0,
        "global_every with segment_ids": call.packed and call.pattern.global_every is not None,
        "return_lse": call.return_lse,  # splash passes no gradient through it
        f"{call.q.dtype} inputs (only bfloat16)": call.q.dtype != jnp.bfloat16,
    }
    return [name for name, applies in obstacles.items() if applies]


def options(call: AttentionCall) -> list[Options]:
    """By default the largest tile that the window fills."""
    sizes = sorted(_TILES, key=lambda size: size > max(call.pattern.window or size, _LANES))
    return [{"tile": size} for size in sizes]


def attention(call: AttentionCall, tile: int) -> Attended:
    call = call.without_padding()
    _, length, heads, _ = call.q.shape
    padded = length + -length % _LANES
    tile = math.gcd(padded, tile)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([_mask(call.pattern, padded)] * heads),
        block_sizes=splash.BlockSizes(
            tile, tile, block_q_dkv=tile, block_kv_dkv=tile, block_q_dq=tile, block_kv_dq=tile
        ),
        attn_logits_soft_cap=call.softcap,
    )

    def one_row(row: tuple) -> Float[Array, "heads time value"]:
        q, k, v, documents, sinks = row
        return kernel(q, k, v, None if documents is None else splash.SegmentIds(documents, documents), sinks)

    # Splash joins all tokens of one id, so each document is named by its first slot. Padding attends to padding.
    real = call.past.first <= call.past.last
    documents = pad_time(jnp.where(real, call.past.first, -1), _LANES, -1) if call.packed else None
    scaled = (call.q.astype(jnp.float32) * call.scale).astype(call.q.dtype)
    q, k, v = (pad_time(x, _LANES).swapaxes(1, 2) for x in (scaled, call.k, call.v))
    # A chip runs a grid in order anyway, and JAX's TPU interpreter can't run a kernel under `vmap`.
    out = jax.lax.map(one_row, (q, k, v, documents, call.sink_logits)).swapaxes(1, 2)[:, :length]
    return jnp.where(real[..., None, None], out, 0), None


def _mask(pattern: Pattern, length: int) -> splash.Mask:
    if pattern.window is None:
        return splash.CausalMask((length, length))
    if pattern.sink_tokens or pattern.global_every:
        return _LastingMask(pattern, length)
    return splash.LocalMask((length, length), (pattern.window - 1, 0), 0)


@dataclasses.dataclass(frozen=True)
class _LastingMask(splash.Mask):
    """A window and the tokens that outlast it. Splash asks for a tile at a time, and keeps the distinct ones."""

    pattern: Pattern
    length: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.length, self.length

    def __getitem__(self, tile: tuple[slice, slice]) -> Bool[np.ndarray, "queries keys"]:
        i, j = np.ix_(*(range(self.length)[axis] for axis in tile))
        return (j <= i) & ((i - j < (self.pattern.window or self.length)) | self.pattern.lasts(j))
