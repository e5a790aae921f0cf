"""Cutting the time axis into blocks, and the arithmetic that blocked code shares."""

import functools
import itertools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree, Shaped


def pad_time(x: Shaped[Array, "batch time ..."], multiple: int, fill: float = 0) -> Shaped[Array, "batch padded ..."]:
    widths = [(0, 0), (0, -x.shape[1] % multiple)] + [(0, 0)] * (x.ndim - 2)
    return jnp.pad(x, widths, constant_values=fill)


def pad_channels(x: Float[Array, "*leading channels"], size: int) -> Float[Array, "*leading size"]:
    """With zeros, which change no product."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1])])


def to_blocks(x: Shaped[Array, "batch time ..."], size: int, fill: float = 0) -> Shaped[Array, "blocks batch size ..."]:
    return pad_time(x, size, fill).reshape(x.shape[0], -1, size, *x.shape[2:]).swapaxes(0, 1)


def from_blocks(x: Shaped[Array, "blocks batch size ..."], length: int) -> Shaped[Array, "batch length ..."]:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, :length]


def zeros_after(inputs: PyTree, like: PyTree, leading: tuple[int, ...] = ()) -> tuple[PyTree, PyTree]:
    """The inputs, and zeros that can't be made before them, with `leading` axes before the shapes of `like`.

    XLA makes plain zeros at the start of the program, so every layer's would take memory at once, even with `remat`.
    """
    zero, inputs = lax.optimization_barrier((jnp.zeros(()), inputs))
    return inputs, jax.tree.map(lambda x: lax.full_like(x, zero, shape=(*leading, *x.shape)), like)


def wide_like(*arrays: Float[Array, "..."]) -> tuple[jax.ShapeDtypeStruct, ...]:
    """The shapes of sums of such arrays. They are traced, so that they vary as the arrays do under `shard_map`."""
    return jax.eval_shape(lambda: tuple(x.astype(wide(x.dtype)) for x in arrays))


def scan_blocks(step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], carry: PyTree, blocks: PyTree) -> tuple:
    """`lax.scan`, whose results start as `zeros_after` the blocks. It is slow to differentiate."""
    count, step = len(jax.tree.leaves(blocks)[0]), jax.jit(step)  # so that it is traced once
    one = jax.eval_shape(step, carry, jax.tree.map(lambda x: x[0], blocks))[1]
    blocks, results = zeros_after(blocks, one, (count,))

    def turn(number: Array, state: tuple) -> tuple:
        read = functools.partial(lax.dynamic_index_in_dim, index=number, keepdims=False, allow_negative_indices=False)
        write = functools.partial(lax.dynamic_update_index_in_dim, index=number, axis=0, allow_negative_indices=False)
        carry, result = step(state[0], jax.tree.map(read, blocks))
        return carry, jax.tree.map(write, state[1], result)

    return lax.fori_loop(0, count, turn, (carry, results))


def map_blocks(function: Callable[[PyTree], PyTree], blocks: PyTree) -> PyTree:
    """`lax.map`, in the same way."""
    return scan_blocks(lambda _, block: (None, function(block)), None, blocks)[1]


def tiles_near(wanted: float, sizes: tuple[int, ...]) -> list[Mapping[str, int]]:
    """A backend's options, with the tile that is nearest to the wanted one as its default."""
    return [{"tile": size} for size in sorted(sizes, key=lambda size: abs(size - wanted))]


def causal_stages(length: int, size: int) -> list[tuple[int, int]]:
    """The start and stop of a few runs of whole blocks. Each can ignore the keys after it, but is compiled apart."""
    blocks = -(-length // size)
    count = min(blocks, 4 if blocks < 16 else 8)
    return list(itertools.pairwise(min(blocks * stage // count * size, length) for stage in range(count + 1)))


def wide(dtype: jnp.dtype) -> jnp.dtype:
    """The type of sums and states: float32, or float64 for float64 inputs."""
    return jnp.promote_types(dtype, jnp.float32)


def contract(equation: str, a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    """An einsum that accumulates wide. Accelerators round float32 operands unless asked not to."""
    if a.dtype == b.dtype == jnp.bfloat16:
        return _contract_bfloat16(equation, a, b)
    precision = lax.Precision.HIGHEST if a.dtype.itemsize > 2 else None
    return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=wide(a.dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _contract_bfloat16(equation: str, a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    return jnp.einsum(equation, a, b, preferred_element_type=jnp.float32)


@_contract_bfloat16.defjvp
def _with_narrow_tangents(equation: str, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Otherwise a float32 gradient makes both backward products float32 ones, which a GPU does at half the rate."""
    (a, b), (da, db) = primals, tangents
    terms = jnp.einsum(equation, da, b), jnp.einsum(equation, a, db)
    return _contract_bfloat16(equation, a, b), jnp.add(*(term.astype(jnp.float32) for term in terms))
