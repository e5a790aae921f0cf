"""Reads and writes at computed addresses, for which Pallas has no operations on Hopper.

Each is one PTX instruction. The interpreter can't run those, so each has a twin in plain JAX that it runs instead.
References are contiguous. In `rows`, -1 stands for no row.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import arith, llvm, vector
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxattn.ops import warpgroup
from jaxattn.ops.warpgroup import Ref, is_interpreted

Rows = Int[Array, " rows"]
Integers = Int[Array, "rows columns"]
Where = Bool[Array, "rows columns"]
Index = Int[Array, ""] | int

_PIECE_BYTES, _LINE_BYTES = 16, 128


def fetch_rows(table: Ref, rows: Rows, buffer: Ref, inner: int = 64) -> None:
    """Starts to copy rows of 16-bit numbers into a `swizzled` buffer, as many as it has. No row gives zeros."""
    room = buffer.shape[0]
    if is_interpreted():
        buffer[...] = jnp.where(rows[:room, None] >= 0, table[...][rows[:room]], 0)
        return
    row_bytes, transforms = 2 * table.shape[1], warpgroup.swizzling(buffer.shape, buffer.dtype, inner)
    # A thread holds two neighbouring columns, which here stand for one piece.
    shape = len(rows), 2 * _LINE_BYTES // _PIECE_BYTES

    @pl.loop(0, row_bytes // _LINE_BYTES, unroll=row_bytes <= 512)  # a latent's addresses would spill registers
    def _(line: Index) -> None:
        row, place = warpgroup.per_row(rows, shape), warpgroup.iota(shape, 0)
        byte = byte_in_line(place, warpgroup.iota(shape, 1) >> 1) + line * _LINE_BYTES
        places = [
            (buffer, swizzled_offset(place, byte, row_bytes, transforms[-1].swizzle)),
            (table, jnp.maximum(row, 0) * row_bytes + byte),
        ]
        sizes, fits = jnp.where(row >= 0, _PIECE_BYTES, 0).astype(jnp.int32), place < room if room < len(rows) else None
        _issue("cp.async.cg.shared.global [$0], [$1], 16, $2;", places, sizes, fits, run=2, transforms=transforms)


def byte_in_line(row: Any, piece: Any) -> Any:
    """Odd rows start with a line's second half, or the eight threads that copy to two rows would share banks."""
    return (piece ^ ((row & 1) << 2)) * _PIECE_BYTES


def swizzled_offset(row: Any, byte: Any, row_bytes: int, swizzle: int) -> Any:
    """Tiles of 8 rows of `swizzle` bytes lie side by side. In a tile, a line's pieces are permuted by its number."""
    tile, start = (row >> 3) * (row_bytes // swizzle) + (byte >> (swizzle.bit_length() - 1)), (row & 7) * swizzle
    return tile * 8 * swizzle + start + ((byte & (swizzle - 1)) ^ ((start >> 7) * _PIECE_BYTES))


def end_group() -> None:
    """The fetches since the last call, if any, are one group."""
    _plain("cp.async.commit_group;")


def await_groups(but: int) -> None:
    """After this, matmuls may read what all `but` the latest groups fetched, and every warp has got here."""
    _plain(f"cp.async.wait_group {but};")
    plgpu.commit_smem()


def put_rows(table: Ref, rows: Rows, column: Index, values: Float[Array, "rows columns"]) -> None:
    values, (places, where) = (
        values.astype(table.dtype),
        _in_rows(table, rows, column + warpgroup.iota(values.shape, 1)),
    )
    if is_interpreted():

        @pl.loop(0, len(rows))
        def _(at: Index) -> None:
            @pl.when(rows[at] >= 0)
            def _() -> None:
                table[rows[at], pl.ds(column, values.shape[1])] = values[at]

        return
    size = table.dtype.itemsize
    ptx = f"st.global.v2.b{8 * size} [$0], {{$1, $2}};"
    _issue(ptx, [(table, places * size)], values, where, run=2, apart=8 * size)


def put_transposed(table: Ref, start: Index, stop: Index, column: Index, values: Float[Array, "columns rows"]) -> None:
    """To the rows from `start` that come before `stop`."""
    rows = warpgroup.iota(values.shape, 1) + start
    if is_interpreted():
        return put_rows(table, jnp.where(rows < stop, rows, -1)[0], column, values.T)
    put(
        table, rows * table.shape[1] + column + warpgroup.iota(values.shape, 0), values.astype(table.dtype), rows < stop
    )


def add_rows(table: Ref, rows: Rows, column: Index, values: Float[Array, "rows columns"]) -> None:
    """Atomically, in float32. The table is to be read through `in_order`.

    Of 16 columns a thread holds two pairs, 8 apart. The table keeps them side by side, so one instruction adds both.
    """
    own = warpgroup.iota(values.shape, 1)
    places, where = _in_rows(table, rows, column + ((own & ~14) | ((own & 6) << 1) | ((own & 8) >> 2)))
    if is_interpreted():
        return _update("add", table, places, values, where)
    _issue("red.global.add.v4.f32 [$0], {$1, $2, $3, $4};", [(table, places * 4)], values, where, run=4, apart=64)


def in_order(sums: Float[Array, "*rows columns"]) -> Float[Array, "*rows columns"]:
    return sums.reshape(-1, 4, 2, 2).swapaxes(1, 2).reshape(sums.shape)


def copies_of_sums(blocks: int) -> int:
    """The interpreter would take atomic additions from two blocks for a race, so there each block has its own sums."""
    return blocks if is_interpreted() else 1


def put(table: Ref, places: Integers, values: Shaped[Array, "rows columns"], where: Where) -> None:
    size = table.dtype.itemsize
    if is_interpreted():
        return _update("set", table, places, values, where)
    _issue(f"st.global.b{8 * size} [$0], $1;", [(table, places * size)], values, where)


def count(histogram: Ref, bins: Integers) -> None:
    """Atomically, in shared memory. It takes no predicate, since each would compile to a branch."""
    if is_interpreted():
        return _update("add", histogram, bins, 1, bins >= 0)
    _issue("red.shared.add.u32 [$0], 1;", [(histogram, bins * 4)], None)


def _in_rows(table: Ref, rows: Rows, columns: Integers) -> tuple[Integers, Where]:
    row = warpgroup.per_row(rows, columns.shape)
    return row * table.shape[1] + columns, row >= 0


def _update(method: str, ref: Ref, places: Integers, values: Any, where: Where) -> None:
    flat = ref[...].ravel()
    ref[...] = getattr(flat.at[jnp.where(where, places, flat.size)], method)(values, mode="drop").reshape(ref.shape)


def _plain(ptx: str) -> None:
    def emit(_: Any) -> None:
        utils.inline_ptx(ptx, has_side_effects=True)

    if not is_interpreted():
        plgpu.inline_mgpu()(emit)()


def _issue(
    ptx: str,
    places: Sequence[tuple[Ref, Integers]],
    values: Array | None,
    where: Where | None = None,
    *,
    run: int = 1,
    apart: int | None = None,
    transforms: Sequence[Any] = (),
) -> None:
    """Issues `ptx` for each `run` of a thread's elements in a row. Its operands are an address for each reference and
    its offsets in bytes, then the values. Only the first reference is written, and has `transforms`.

    Runs that are a fixed number of bytes `apart` share one address in registers.
    """
    refs, offsets = map(list, zip(*places, strict=True))
    ref_types = [plgpu.RefType(tuple(transforms)), *[warpgroup.READ_ONLY] * (len(refs) - 1)]
    layouts = [warpgroup.MATRIX] * len(refs), *(None if x is None else warpgroup.MATRIX for x in (values, where))

    @plgpu.inline_mgpu(arg_types=(ref_types, *layouts))
    def emit(_: Any, refs: list[Any], offsets: list[Any], values: Any, where: Any) -> None:
        starts = [utils.memref_ptr(ref) for ref in refs]
        for row in (0, 1):
            # A register holds two neighbouring columns, and the registers alternate between a thread's two rows.
            elements = [(register, half) for register in range(row, offsets[0].registers.size, 2) for half in (0, 1)]
            for index, own in enumerate(itertools.batched(elements, run)):
                at, text = (own[0], ptx) if apart is None else (elements[0], ptx.replace("]", f"+{index * apart}]"))
                operands = [_address(start, _element(x, *at)) for start, x in zip(starts, offsets, strict=True)]
                operands += [] if values is None else [_bits(_element(values, *element)) for element in own]
                predicate = None if where is None else _element(where, *own[0])
                utils.inline_ptx(text, *operands, predicate=predicate, has_side_effects=True)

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
