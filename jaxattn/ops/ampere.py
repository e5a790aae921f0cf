"""Matrix products and copies with the instructions that every NVIDIA card has from Ampere on.

`mma` multiplies what is in registers, and `cp.async` copies into shared memory in the background. Newer cards have
other ways to copy, but these kernels use none, so that every card runs the same code.

A few steps are inlined Mosaic, which the interpreter can't run. Each has a twin in plain JAX that it runs instead.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.lib.mlir import ir
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxattn.ops.blocks import pad_time
from jaxattn.ops.warpgroup import MATRIX, READ_ONLY, WORD, Index, Ref, filled, is_interpreted, swizzling, transposed

Tile = Float[Array, "rows columns"]
# Bit `i` of word `w` is set if token `WORD * w + i` is padding.
PaddingBits = Int[Array, "batch words"]
_SINGLE_NUMBERS = plgpu.Layout._WGMMA_ACC_32BIT
_LINE = 64  # the columns in a line of shared memory, which is the narrowest slice of a buffer
_INNER = 16  # the terms that one instruction sums


def matmul(a: Ref | Tile, b: Ref, plus: Tile | None = None) -> Tile:
    """Returns `a @ b + plus` in float32. `b` is in shared memory. `a` is there, or in registers and of any type."""
    left = _left_operand(a, b.dtype)
    total = filled((a.shape[0], b.shape[1]), 0) if plus is None else plus
    # If `b` were loaded whole, Mosaic would group its rows in a way that needs twice the registers for addresses.
    for start in range(0, b.shape[0], _INNER):
        right = plgpu.load(b.at[pl.ds(start, _INNER)], layout=plgpu.Layout.MMA_RHS(b.dtype))
        total = plgpu.mma(total, left[:, start : start + _INNER], right)
    return total


def dot_rows(a: Ref | Tile, b: Ref, plus: Tile | None = None) -> Tile:
    """Returns `a @ b.T + plus`, for the same operands."""
    total = filled((a.shape[0], b.shape[0]), 0) if plus is None else plus
    for start in range(0, b.shape[1], _LINE):  # so that only a part of each operand is in registers at a time
        columns = slice(start, start + _LINE)
        left = _left_operand(a[:, columns] if isinstance(a, jax.Array) else a.at[:, columns], b.dtype)
        right = plgpu.load(transposed(b.at[:, columns]), layout=plgpu.Layout.MMA_RHS(b.dtype))
        total = plgpu.mma(total, left, right)
    return total


def sum_of_products(*operands: tuple[Ref | Tile, Ref], plus: Tile | None = None) -> Tile:
    """Returns `matmul` summed over one or more pairs."""
    for a, b in operands:
        plus = matmul(a, b, plus)
    assert plus is not None
    return plus


def _left_operand(x: Ref | Tile, dtype: DTypeLike) -> Tile:
    """Returns `x` in the layout that `mma` asks for. That keeps the same numbers in each thread as `MATRIX` does."""
    layout = plgpu.Layout.MMA_LHS(dtype)
    if not isinstance(x, jax.Array):
        return plgpu.load(x, layout=layout)
    x = x.astype(dtype)
    if is_interpreted():
        return x

    @plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout))
    def regroup(_: Any, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = x.registers.reshape(layout.to_mgpu().registers_shape(x.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)

    return regroup(x)


def fori_loop[Carry](start: Index, stop: Index, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    """Runs `lax.fori_loop`, and carries matrices of sums as single numbers.

    For Blackwell, LLVM would carry them as pairs, and copy each pair to `mma`'s registers and back at every turn.
    """

    def with_layout(layout: Any, carry: Carry) -> Carry:
        return jax.tree.map(lambda x: plgpu.layout_cast(x, layout) if x.ndim == 2 else x, carry)

    def turn(index: Array, carry: Carry) -> Carry:
        return with_layout(_SINGLE_NUMBERS, body(index, with_layout(MATRIX, carry)))

    return with_layout(MATRIX, lax.fori_loop(start, stop, turn, with_layout(_SINGLE_NUMBERS, carry)))


def end_stage() -> None:
    """Keeps the assembler from mixing the work before this point with the work after it.

    Given a long run of instructions, it starts so many early that it fills every register, and then spills. It moves
    none across a loop. So this is a loop that never repeats, since it asks whether any thread has found that 0 is 1.
    """

    @plgpu.inline_mgpu()
    def emit(_: mgpu.LaunchContext) -> None:
        loop = "start: setp.eq.u32 again, 0, 1; bar.red.or.pred again, 0, again; @again bra.uni start;"
        utils.inline_ptx(f"{{ .reg .pred again; {loop} }}", has_side_effects=True, convergent=True)

    if not is_interpreted():
        emit()


class Copy(NamedTuple):
    """A copy into shared memory: of a matrix to a `swizzled` buffer, or of a multiple of 128 numbers to a plain one."""

    source: Ref
    buffer: Ref
    padding: Ref | None = None  # the words of `PaddingBits` for the matrix's rows


def padding_bits(is_padding: Bool[Array, "batch time"], multiple: int) -> PaddingBits:
    """Returns the words for a sequence whose length is rounded up to `multiple`."""
    bits = pad_time(is_padding.astype(jnp.int32), multiple).reshape(len(is_padding), -1, WORD)
    return (bits << jnp.arange(WORD, dtype=jnp.int32)).sum(-1, dtype=jnp.int32)


@contextlib.contextmanager
def fetching(*copies: Copy) -> Iterator[None]:
    """Makes the copies while the block inside computes with other buffers. Rows of padding arrive as zeros."""
    _start(copies)
    padded = [(copy.buffer, _words(copy.padding)) for copy in copies if copy.padding is not None]
    yield
    _finish(copies)
    for buffer, words in padded:
        _clear_rows(buffer, words)


def fetch(*copies: Copy) -> None:
    """Makes the copies, and waits for them."""
    with fetching(*copies):
        pass


def send(x: Tile, destination: Ref, through: Ref) -> None:
    """Writes a matrix to global memory by way of a buffer, so that a warp writes whole lines. The buffer keeps it."""
    through[...] = x.astype(through.dtype)
    destination[...] = plgpu.load(through, layout=_layout_of_lines(through))


def _start(copies: tuple[Copy, ...]) -> None:
    if is_interpreted():
        for copy in copies:  # so that a kernel which uses a buffer too early or too late gives NaN
            copy.buffer[...] = jnp.full(copy.buffer.shape, jnp.nan, copy.buffer.dtype)
        return
    ref_types = [(READ_ONLY, plgpu.RefType(_transforms(copy.buffer))) for copy in copies]

    @plgpu.inline_mgpu(arg_types=(ref_types,))
    def emit(context: mgpu.LaunchContext, pairs: list[tuple[ir.Value, ir.Value]]) -> None:
        utils.warpgroup_barrier()  # every warp has done with what the buffers hold
        for (source, buffer), copy in zip(pairs, copies, strict=True):
            _emit_copy(context, source, buffer, _transforms(copy.buffer))

    emit([(copy.source, copy.buffer) for copy in copies])


def _emit_copy(context: mgpu.LaunchContext, source: ir.Value, buffer: ir.Value, transforms: tuple[Any, ...]) -> None:
    source_type = ir.MemRefType(source.type)
    shape = source_type.shape
    keywords: dict[str, Any] = {}
    if transforms:
        # Mosaic copies only from contiguous arrays. So we ask for the first columns of a matrix as wide as the stride.
        tiling, swizzle = transforms
        keywords = {
            "gmem_slice": (slice(None), slice(0, shape[1])),
            "gmem_transform": mgpu.TileTransform(tiling.tiling),
            "swizzle": swizzle.swizzle,
        }
        strides, _ = source_type.get_strides_and_offset()
        shape = [shape[0], strides[0]]
    context.async_copy(
        src_ref=utils.ptr_as_memref(utils.memref_ptr(source), ir.MemRefType.get(shape, source_type.element_type)),
        dst_ref=buffer,
        implementation=mgpu.AsyncCopyImplementation.CP_ASYNC,
        oob_mode=mgpu.OOBFillMode.PROMISE_IN_BOUNDS,
        **keywords,
    )


def _finish(copies: tuple[Copy, ...]) -> None:
    if is_interpreted():
        for copy in copies:
            copy.buffer[...] = copy.source[...]
        return

    @plgpu.inline_mgpu()
    def emit(context: mgpu.LaunchContext) -> None:
        context.await_cp_async_copy(allow_groups=0)

    emit()


def _words(padding: Ref) -> list[Int[Array, ""]]:
    return [padding[index] for index in range(padding.shape[0])]


def _clear_rows(buffer: Ref, words: list[Int[Array, ""]]) -> None:
    """Padding may hold anything, and a weight of zero doesn't remove a NaN. Few tiles have any, so this is a branch."""
    for index, word in enumerate(words):
        rows = buffer.at[pl.ds(index * WORD, WORD)]

        @pl.when(word != 0)
        def _(rows: Ref = rows, word: Int[Array, ""] = word) -> None:
            layout = _layout_of_lines(rows)
            row = plgpu.broadcasted_iota(jnp.int32, rows.shape, 0, layout=layout)
            is_real = (1 << row) & word == 0
            rows[...] = jnp.where(is_real, plgpu.load(rows, layout=layout), 0)


def _transforms(buffer: Ref) -> tuple[Any, ...]:
    return swizzling(buffer.shape, buffer.dtype) if len(buffer.shape) == 2 else ()


def _layout_of_lines(buffer: Ref) -> Any:
    """Returns the layout in which neighbouring threads hold neighbouring runs of 16 bytes."""
    _, swizzle = _transforms(buffer)
    return plgpu.Layout.SMEM_GMEM_COPY(buffer.shape, buffer.dtype, swizzle.swizzle)
