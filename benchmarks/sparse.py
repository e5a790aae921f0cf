"""Times sparse attention over lengths, gathered and masked, and in decoding: `python -m benchmarks.sparse`."""

import functools
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import jax
import jax.numpy as jnp
import typer
from jaxtyping import Array

from benchmarks import timing
from benchmarks.cases import Case
from jaxattn import ops
from jaxattn.cli import terminal
from jaxattn.ops.backends import compute_capability
from jaxattn.ops.sparse import mosaic_gpu

_DECODING_BATCH = 8


def training_seconds(case: Case, backend: Any, gather_cost: int = 0) -> float:
    """Both passes of `sparse_attention` alone. On Hopper, a cost of zero always gathers and a huge one masks."""
    q, k, v, *index = case.inputs()
    indices = ops.select_tokens(*index, top_k=case.span or case.length)

    @jax.jit
    def both(q: Array, k: Array, v: Array, indices: Array) -> Any:
        out, pull_back = jax.vjp(functools.partial(ops.sparse_attention, indices=indices, backend=backend), q, k, v)
        return out, pull_back(out)

    jax.clear_caches()  # they don't know of the patch
    with mock.patch.object(mosaic_gpu, "GATHER_COST", gather_cost):
        return timing.seconds(lambda: both(q, k, v, indices))


def decoding_seconds(case: Case, backend: Any, sparse: bool) -> float:
    """The last token's selection and attention, or its dense attention."""
    q, k, v, index_q, index_k, index_w = case.inputs()
    q, index_q, index_w = (x[:, -1:] for x in (q, index_q, index_w))

    @jax.jit
    def step(q: Array, k: Array, v: Array, index: tuple[Array, Array, Array], at: Array) -> Array:
        if not sparse:
            return ops.attention(q, k, v, q_offset=at, backend=backend)
        indices = ops.select_tokens(*index, top_k=case.span or case.length, q_offset=at, backend=backend)
        return ops.sparse_attention(q, k, v, indices, backend=backend)

    at = jnp.int32(case.length - 1)
    return timing.seconds(lambda: step(q, k, v, (index_q, index_k, index_w), at))


def main(
    lengths: str = "2048,8192,32768,131072",
    top_k: Annotated[int, typer.Option(min=1)] = 2048,
    out: Path = Path("runs/benchmarks/sparse.json"),
) -> None:
    training, decoding = {"xla": ("xla", 0)}, ["xla"]
    if compute_capability() == 9:
        training |= {"mosaic_gpu, gathered": ("mosaic_gpu", 0), "mosaic_gpu, masked": ("mosaic_gpu", 2**31)}
        decoding += ["mosaic_gpu"]
    counts, rows = [int(length) for length in lengths.split(",")], list[dict[str, Any]]()
    for length in counts:
        case = functools.partial(Case, "dsa", "dsa", length=length, key_heads=1, span=top_k)
        times = {f"both passes: {name}": training_seconds(case(1), *how) for name, how in training.items()}
        for backend in decoding:
            for name, sparse in (("dense", False), ("sparse", True)):
                times[f"decoding: {backend}, {name}"] = decoding_seconds(case(_DECODING_BATCH), backend, sparse)
        rows += [{"call": name, "length": length, "top_k": top_k, "seconds": time} for name, time in times.items()]
        timing.save(out, rows)
    names = dict.fromkeys(row["call"] for row in rows)
    cells = [[name, *(f"{1e3 * row['seconds']:,.3f}" for row in rows if row["call"] == name)] for name in names]
    terminal.show_table([f"top {top_k}, ms", *map(str, counts)], cells)


if __name__ == "__main__":
    typer.run(main)
