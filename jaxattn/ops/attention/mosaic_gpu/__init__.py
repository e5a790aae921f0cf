"""Attention as Pallas kernels for Hopper GPUs."""

import functools

from jaxattn.ops.attention.call import Attended, AttentionCall
from jaxattn.ops.attention.gpu import host
from jaxattn.ops.attention.gpu.schedule import Mask
from jaxattn.ops.attention.mosaic_gpu.backward import backward
from jaxattn.ops.attention.mosaic_gpu.forward import forward
from jaxattn.ops.attention.mosaic_gpu.pipeline import WIDEST_TILE
from jaxattn.ops.record import Options
from jaxattn.ops.warpgroup import ROW_GROUP

unsupported = host.unsupported


def options(call: AttentionCall) -> list[Options]:
    """The most columns in a tile of scores. Fewer waste less on the edges of a narrow window."""
    return [{"tile": WIDEST_TILE}, {"tile": 64}]


def attention(call: AttentionCall, tile: int) -> Attended:
    return host.attend(kernels(tile), call.without_padding(), Mask.of(call.pattern, call.past))


def kernels(tile: int = WIDEST_TILE) -> host.Kernels:
    return host.Kernels(functools.partial(forward, tile=tile), functools.partial(backward, tile=tile), ROW_GROUP)
