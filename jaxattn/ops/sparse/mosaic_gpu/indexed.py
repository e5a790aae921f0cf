"""Reads and writes at computed addresses, for which Pallas has no operations on Hopper.

Each is one PTX instruction. The interpreter can't run those, so each has a twin in plain JAX that it runs instead.
References are contiguous. In `rows`, -1 stands for no row.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax._src import config
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import arith, llvm, vector
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from jaxattn.ops import hopper
from jaxattn.ops.hopper import Ref

Rows = Int[Array, " rows"]
Integers = Int[Array, "rows columns"]
Where = Bool[Array, "rows columns"]
Index = Int[Array, ""] | int

_PIECE_BYTES, _LINE_BYTES = 16, 128
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}  # JAX 0.11 doesn't ask


def fetch_rows(table: Ref, rows: Rows, buffer: Ref) -> None:
    """Starts to copy rows of 16-bit numbers into a `swizzled` buffer. No row gives zeros."""
    if _interpreted():
        buffer[...] = jnp.where(rows[:, None] >= 0, table[...][rows], 0)
        return
    row_bytes, transforms = 2 * table.shape[1], hopper.swizzling(buffer.shape, buffer.dtype)
    # A thread holds two neighbouring columns, which here stand for one piece.
    shape = len(rows), 2 * _LINE_BYTES // _PIECE_BYTES

    @pl.loop(0, row_bytes // _LINE_BYTES, unroll=row_bytes <= 512)  # a latent's addresses would spill registers
    def _(line: Index) -> None:
        byte, row = (hopper.iota(shape, 1) >> 1) * _PIECE_BYTES + line * _LINE_BYTES, hopper.per_row(rows, shape)
        places = [
            (buffer, swizzled_offset(hopper.iota(shape, 0), byte, row_bytes)),
            (table, jnp.maximum(row, 0) * row_bytes + byte),
        ]
        sizes = jnp.where(row >= 0, _PIECE_BYTES, 0).astype(jnp.int32)
        _issue("cp.async.cg.shared.global [$0], [$1], 16, $2;", places, sizes, pairs=True, transforms=transforms)


def swizzled_offset(row: Any, byte: Any, row_bytes: int) -> Any:
    """Tiles of 8 lines lie side by side, and a line's pieces are permuted by its number."""
    line = row & 7
    tile = (row >> 3) * (row_bytes // _LINE_BYTES) + (byte >> 7)
    return (tile * 8 + line) * _LINE_BYTES + ((byte & (_LINE_BYTES - 1)) ^ (line * _PIECE_BYTES))


def end_group() -> None:
    """The fetches since the last call, if any, are one group."""
    _plain("cp.async.commit_group;")


def await_groups(but: int) -> None:
    """After this, matmuls may read what all `but` the latest groups fetched, and every warp has got here."""
    _plain(f"cp.async.wait_group {but};")
    plgpu.commit_smem()


def put_rows(table: Ref, rows: Rows, column: Index, values: Float[Array, "rows columns"]) -> None:
    values, (places, where) = values.astype(table.dtype), _in_rows(table, rows, column, values.shape)
    if _interpreted():

        @pl.loop(0, len(rows))
        def _(at: Index) -> None:
            @pl.when(rows[at] >= 0)
            def _() -> None:
                table[rows[at], pl.ds(column, values.shape[1])] = values[at]

        return
    size = table.dtype.itemsize
    _issue(f"st.global.v2.b{8 * size} [$0], {{$1, $2}};", [(table, places * size)], values, where, pairs=True)


def add_rows(table: Ref, rows: Rows, column: Index, values: Float[Array, "rows columns"]) -> None:
    """Atomically, in float32."""
    places, where = _in_rows(table, rows, column, values.shape)
    if _interpreted():
        return _update("add", table, places, values, where)
    _issue("red.global.add.v2.f32 [$0], {$1, $2};", [(table, places * 4)], values, where, pairs=True)


def copies_of_sums(blocks: int) -> int:
    """The interpreter would take atomic additions from two blocks for a race, so there each block has its own sums."""
    return blocks if _interpreted() else 1


def put(table: Ref, places: Integers, values: Integers, where: Where) -> None:
    if _interpreted():
        return _update("set", table, places, values, where)
    _issue("st.global.b32 [$0], $1;", [(table, places * 4)], values, where)


def count(histogram: Ref, bins: Integers, where: Where) -> None:
    """Atomically, in shared memory."""
    if _interpreted():
        return _update("add", histogram, bins, 1, where)
    _issue("red.shared.add.u32 [$0], 1;", [(histogram, bins * 4)], None, where)


def _in_rows(table: Ref, rows: Rows, column: Index, shape: Sequence[int]) -> tuple[Integers, Where]:
    row = hopper.per_row(rows, shape)
    return row * table.shape[1] + column + hopper.iota(shape, 1), row >= 0


def _interpreted() -> bool:
    return config.pallas_tpu_interpret_mode_context_manager.value is not None  # the GPU's interpreter sets it too


def _update(method: str, ref: Ref, places: Integers, values: Any, where: Where) -> None:
    flat = ref[...].ravel()
    ref[...] = getattr(flat.at[jnp.where(where, places, flat.size)], method)(values, mode="drop").reshape(ref.shape)


def _plain(ptx: str) -> None:
    def emit(_: Any) -> None:
        utils.inline_ptx(ptx, has_side_effects=True)

    if not _interpreted():
        plgpu.inline_mgpu()(emit)()


def _issue(
    ptx: str,
    places: Sequence[tuple[Ref, Integers]],
    values: Array | None,
    where: Where | None = None,
    *,
    pairs: bool = False,
    transforms: Sequence[Any] = (),
) -> None:
    """Issues `ptx` for each element, or pair of neighbours. Its operands are an address for each reference and its
    offsets in bytes, then the values. Only the first reference is written, and has `transforms`.
    """
    refs, offsets = map(list, zip(*places, strict=True))
    ref_types = [plgpu.RefType(tuple(transforms)), *[plgpu.RefType(**_READ_ONLY)] * (len(refs) - 1)]
    layouts = [hopper.MATRIX] * len(refs), *(None if x is None else hopper.MATRIX for x in (values, where))

    @plgpu.inline_mgpu(arg_types=(ref_types, *layouts))
    def emit(_: Any, refs: list[Any], offsets: list[Any], values: Any, where: Any) -> None:
        starts = [utils.memref_ptr(ref) for ref in refs]
        for register in range(offsets[0].registers.size):
            for halves in [(0, 1)] if pairs else [(0,), (1,)]:
                at = register, halves[0]
                operands = [_address(start, _element(x, *at)) for start, x in zip(starts, offsets, strict=True)]
                operands += [] if values is None else [_bits(_element(values, register, half)) for half in halves]
                predicate = None if where is None else _element(where, *at)
                utils.inline_ptx(ptx, *operands, predicate=predicate, has_side_effects=True)

    emit(refs, offsets, values, where)


def _element(array: Any, register: int, half: int) -> Any:
    return vector.extract(array.registers.flat[register], [], [half])


def _address(start: Any, offset: Any) -> Any:
    """Shared memory's addresses have 32 bits."""
    if llvm.PointerType(start.type).address_space == utils.WORKGROUP_NVPTX_ADDRESS_SPACE:
        return arith.addi(llvm.ptrtoint(offset.type, start), offset)
    wide = ir.IntegerType.get_signless(64)
    return arith.addi(llvm.ptrtoint(wide, start), arith.extui(wide, offset))


def _bits(value: Any) -> Any:
    return arith.bitcast(ir.IntegerType.get_signless(utils.bitwidth(value.type)), value)
