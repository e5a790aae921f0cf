"""How much of one token is left at another, inside a chunk.

Log decays are only ever summed over the tokens that they span, never subtracted. So no exponent is positive, no
precision is lost after a strong decay, and a document's start is just a decay too strong for anything to survive.
The sums are products with masks, which XLA runs far faster than `cumsum`.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxattn.ops.blocks import contract
from jaxattn.ops.recurrence.triangle import Pairs

Chunks = Float[Array, "*leading size channels"]


def _over(spanned: Bool[np.ndarray, "size size"], log_decay: Chunks) -> Chunks:
    """For each token, the decay over the tokens in its row of the mask."""
    mask = jnp.asarray(spanned, log_decay.dtype)
    if log_decay.shape[-1] == 1:  # one product for all chunks
        return jnp.exp(contract("...j,ij->...i", log_decay[..., 0], mask))[..., None]
    return jnp.exp(
        contract("...ij,...jc->...ic", jnp.broadcast_to(mask, (*log_decay.shape[:-1], len(mask))), log_decay)
    )


def from_start(log_decay: Chunks) -> Chunks:
    """Up to and including each token."""
    return _over(np.tri(log_decay.shape[-2], dtype=bool), log_decay)


def to_end(log_decay: Chunks) -> Chunks:
    """Over the tokens that follow each one."""
    return _over(~np.tri(log_decay.shape[-2], dtype=bool), log_decay)


def _dot_rows(a: Chunks, b: Chunks) -> Pairs:
    """Returns `a @ b.T`, summed in the state's type."""
    return contract("...ic,...jc->...ij", a, b)


def decayed_pairs(readers: Sequence[Chunks], k: Chunks, log_decay: Chunks) -> list[Pairs]:
    """For each `x` of the readers, `x[i] . k[j]`, decayed from `j` to `i`, for `j <= i`."""
    size, dtype = k.shape[-2], log_decay.dtype
    i, j = np.indices((size, size))
    if log_decay.shape[-1] == 1:
        token = np.arange(size)[:, None, None]
        spanned = jnp.asarray((j < token) & (token <= i), dtype)
        between = jnp.exp(contract("...t,tij->...ij", log_decay[..., 0], spanned)) * (j <= i).astype(dtype)
        return [_dot_rows(x, k) * between for x in readers]

    # A decay per channel can't leave the dot product. But each pair straddles the middle of exactly one block of 2, 4,
    # 8, ... tokens. Decaying `k` forward and `x` back to that middle keeps both factors at or below one.
    pairs = [(x.astype(dtype) * k).sum(-1, keepdims=True) * np.eye(size, dtype=dtype) for x in readers]
    for level in range(size.bit_length() - 1):
        to_middle = _over(((i ^ j) >> level == 0) & np.where(i >> level & 1, j <= i, j > i), log_decay)
        straddling = ((i > j) & ((i ^ j) >> level == 1)).astype(dtype)
        keys = _halves(k * to_middle, level, later=False).astype(k.dtype)
        for index, x in enumerate(readers):
            products = _dot_rows(_halves(x * to_middle, level, later=True).astype(k.dtype), keys)
            pairs[index] += straddling * _over_both_halves(products, level)
    return pairs


def _halves(x: Chunks, level: int, later: bool) -> Chunks:
    """Returns the tokens in the earlier or the later half of each block of `2 << level`."""
    *leading, size, channels = x.shape
    by_block = x.reshape(*leading, -1, 2, 1 << level, channels)
    return by_block[..., int(later), :, :].reshape(*leading, size // 2, channels)


def _over_both_halves(products: Pairs, level: int) -> Pairs:
    """Given a number for each two tokens of such halves, repeats it for their counterparts in the other halves."""
    *leading, count, _ = products.shape
    blocks, half = count >> level, 1 << level
    by_block = products.reshape(*leading, blocks, 1, half, blocks, 1, half)
    repeated = jnp.broadcast_to(by_block, (*leading, blocks, 2, half, blocks, 2, half))
    return repeated.reshape(*leading, 2 * count, 2 * count)
