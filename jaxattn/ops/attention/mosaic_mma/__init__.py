"""Attention as Pallas kernels for every NVIDIA card from Ampere on."""

import functools
from typing import NamedTuple

from jaxattn.ops import ampere
from jaxattn.ops.attention.call import Attended, AttentionCall
from jaxattn.ops.attention.gpu import host
from jaxattn.ops.attention.gpu.schedule import Mask, Padding
from jaxattn.ops.attention.mosaic_mma.backward import backward
from jaxattn.ops.attention.mosaic_mma.forward import forward
from jaxattn.ops.attention.mosaic_mma.sweep import TileShape
from jaxattn.ops.record import Options

_ROWS = 64  # of a warpgroup's product


class _Columns(NamedTuple):
    """The columns that a tile of scores has in each kernel."""

    forward: dict[int, int]  # by its rows. With twice the rows, a warp uses each key that it loads twice.
    dq: int
    dk_dv: int


# By the sizes of keys and values: what fits in registers beside the sums, and in 99 KiB of shared memory.
_COLUMNS = {
    (64, 64): _Columns({64: 64, 128: 64}, 64, 64),
    (128, 128): _Columns({64: 64, 128: 32}, 64, 32),
    (192, 128): _Columns({64: 64}, 32, 32),
    (256, 256): _Columns({64: 32}, 32, 32),
}

unsupported = host.unsupported


def options(call: AttentionCall) -> list[Options]:
    """A tile is the queries in a block of the forward pass. Fewer waste less on the edges of a narrow window."""
    if call.pattern.sink_tokens:  # their bounds take the registers that more rows would need
        return [{"tile": _ROWS}]
    is_narrow = (call.pattern.window or call.k.shape[1]) < 8 * _ROWS
    return [{"tile": rows} for rows in sorted(_columns(call).forward, reverse=not is_narrow)]


def _columns(call: AttentionCall) -> _Columns:
    return _COLUMNS[host.head_sizes(call) or (0, 0)]


def attention(call: AttentionCall, tile: int) -> Attended:
    columns = _columns(call)
    kernels = host.Kernels(
        functools.partial(forward, tile=TileShape(tile, columns.forward[tile])),
        functools.partial(
            backward, queries_tile=TileShape(_ROWS, columns.dq), keys_tile=TileShape(_ROWS, columns.dk_dv)
        ),
        time_multiple=tile,
    )
    mask = Mask.of(call.pattern, call.past)
    if call.real_keys is not None:
        is_padding = call.past.first > call.past.last, ~call.real_keys
        mask = mask._replace(padding=Padding(*(ampere.padding_bits(x, tile) for x in is_padding)))
    return host.attend(kernels, call, mask)
