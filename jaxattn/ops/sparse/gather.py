"""Applies a function to each query and the rows that it chose, a block of queries at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxattn.ops.blocks import wide

Tables = tuple[Float[Array, "batch keys ..."], ...]
Indices = Int[Array, "blocks batch size top_k"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def map_gathered(function: Callable[..., Any], queries: PyTree, tables: Tables, indices: Indices) -> PyTree:
    """`function(queries, rows, chosen)` for each block, where `rows` are each table's at the block's `indices`.

    Automatic differentiation would keep every block's rows, and add a whole table's gradient for each block. This
    gathers again in the backward pass and scatters in place, so both passes cost O(length x top_k).
    """
    return lax.map(lambda block: function(block[0], _gather(tables, block[1]), block[1] >= 0), (queries, indices))


@jax.vmap
def _gather(tables: Tables, indices: Int[Array, "size top_k"]) -> Tables:
    return tuple(table.at[jnp.maximum(indices, 0)].get(mode="promise_in_bounds") for table in tables)


@jax.vmap
def _scatter(tables: Tables, indices: Int[Array, "size top_k"], rows: Tables) -> Tables:
    return jax.tree.map(
        lambda table, terms: table.at[jnp.maximum(indices, 0)].add(terms, mode="promise_in_bounds"), tables, rows
    )


def _forward(function: Callable[..., Any], queries: PyTree, tables: Tables, indices: Indices) -> tuple[PyTree, tuple]:
    return map_gathered(function, queries, tables, indices), (queries, tables, indices)


def _backward(function: Callable[..., Any], saved: tuple, cotangents: PyTree) -> tuple[PyTree, Tables, None]:
    queries, tables, indices = saved

    def step(sums: Tables, block: tuple) -> tuple[Tables, PyTree]:
        queries, indices, cotangents = block
        _, pull_back = jax.vjp(lambda *inputs: function(*inputs, indices >= 0), queries, _gather(tables, indices))
        d_queries, d_rows = pull_back(cotangents)
        return _scatter(sums, indices, d_rows), d_queries

    zeros = tuple(jnp.zeros_like(table, wide(table.dtype)) for table in tables)
    sums, d_queries = lax.scan(step, zeros, (queries, indices, cotangents))
    return d_queries, jax.tree.map(lambda total, table: total.astype(table.dtype), sums, tables), None


map_gathered.defvjp(_forward, _backward)
