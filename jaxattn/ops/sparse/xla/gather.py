"""Applies a function to each query and the rows that it chose, a block of queries at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxattn.ops.blocks import contract, map_blocks, scan_blocks, wide_like, zeros_after

Tables = tuple[Float[Array, "batch keys key_heads _"], ...]
Flat = tuple[Float[Array, "batch keys*key_heads _"], ...]
Rows = Float[Array, "batch size key_heads top_k channels"]
Indices = Int[Array, "blocks batch size top_k"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def map_gathered(function: Callable[..., Any], queries: PyTree, tables: Tables, indices: Indices) -> PyTree:
    """`function(queries, rows, chosen)` for each block, where `rows` are each table's at the block's `indices`.

    Automatic differentiation would keep every block's rows, and add a whole table's gradient for each block. This
    gathers again in the backward pass and scatters in place, so both passes cost O(length x top_k).
    """
    flat = _flat(tables)

    def of_block(block: tuple[PyTree, Array]) -> PyTree:
        rows = _gather(flat, _places(tables, block[1]))
        # Fused into the loop's write of its result, the last steps would run on one core, and unvectorised.
        return lax.optimization_barrier(function(block[0], rows, block[1] >= 0))

    return map_blocks(of_block, (queries, indices))


def _flat(tables: Tables) -> Flat:
    return tuple(lax.collapse(table, 1, 3) for table in tables)


def _places(tables: Tables, indices: Int[Array, "batch size top_k"]) -> Int[Array, "batch size key_heads top_k"]:
    """In the flat tables, and negative for no token. Rows in this order need no transpose before a product."""
    heads = tables[0].shape[2]
    return indices[:, :, None] * heads + jnp.arange(heads, dtype=jnp.int32)[:, None]


@jax.vmap
def _gather(tables: Flat, places: Int[Array, "size key_heads top_k"]) -> tuple[Rows, ...]:
    return tuple(table.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False) for table in tables)


@jax.vmap
def _scatter(tables: Flat, places: Int[Array, "size key_heads top_k"], rows: tuple[Rows, ...]) -> Flat:
    places = jnp.maximum(places, 0)  # no token adds zeros
    return jax.tree.map(lambda table, terms: table.at[places].add(terms, mode="promise_in_bounds"), tables, rows)


def _forward(function: Callable[..., Any], queries: PyTree, tables: Tables, indices: Indices) -> tuple[PyTree, tuple]:
    return map_gathered(function, queries, tables, indices), (queries, tables, indices)


def _backward(function: Callable[..., Any], saved: tuple, cotangents: PyTree) -> tuple[PyTree, Tables, None]:
    queries, tables, indices = saved
    flat = _flat(tables)

    def step(sums: Flat, block: tuple) -> tuple[Flat, PyTree]:
        queries, indices, cotangents = block
        places = _places(tables, indices)
        _, pull_back = jax.vjp(lambda *inputs: function(*inputs, indices >= 0), queries, _gather(flat, places))
        d_queries, d_rows = pull_back(cotangents)
        return _scatter(sums, places, d_rows), d_queries

    cotangents, zeros = zeros_after(cotangents, wide_like(*flat))
    sums, d_queries = scan_blocks(step, zeros, (queries, indices, cotangents))
    return (
        d_queries,
        jax.tree.map(lambda total, table: total.astype(table.dtype).reshape(table.shape), sums, tables),
        None,
    )


map_gathered.defvjp(_forward, _backward)


# The two products with gathered rows. Their gradients are written out, since automatic ones transpose all the rows.


@jax.custom_vjp
def dot_rows(x: Float[Array, "batch size heads channels"], rows: Rows) -> Float[Array, "batch size heads top_k"]:
    return lax.collapse(contract("btngc,btnsc->btngs", _grouped(x, rows), rows), 2, 4)


@jax.custom_vjp
def mix_rows(weights: Float[Array, "batch size heads top_k"], rows: Rows) -> Float[Array, "batch size heads channels"]:
    return lax.collapse(contract("btngs,btnsc->btngc", _grouped(weights, rows), rows), 2, 4)


def _grouped(x: Float[Array, "batch size heads last"], rows: Rows) -> Float[Array, "batch size key_heads group last"]:
    return x.reshape(*rows.shape[:3], -1, x.shape[-1]).astype(rows.dtype)


def _row_gradients(weights: Array, x: Array, rows: Rows) -> Rows:
    return contract("btnsg,btngc->btnsc", _grouped(weights, rows).mT, _grouped(x, rows)).astype(rows.dtype)


def _dot_backward(saved: tuple[Array, Rows], d_dots: Array) -> tuple[Array, Rows]:
    x, rows = saved
    return mix_rows(d_dots, rows).astype(x.dtype), _row_gradients(d_dots, x, rows)


def _mix_backward(saved: tuple[Array, Rows], d_mixed: Array) -> tuple[Array, Rows]:
    weights, rows = saved
    return dot_rows(d_mixed, rows).astype(weights.dtype), _row_gradients(weights, d_mixed, rows)


dot_rows.defvjp(lambda *inputs: (dot_rows(*inputs), inputs), _dot_backward)
mix_rows.defvjp(lambda *inputs: (mix_rows(*inputs), inputs), _mix_backward)
