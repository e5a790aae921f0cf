"""Times each op beside its peers: `python -m benchmarks.ops [--only REGEX] [--shrink N]`."""

import dataclasses
import functools
import os
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room for the peers that use PyTorch

import jax
import jax.numpy as jnp
import typer
from jaxtyping import Array

from benchmarks import timing
from benchmarks.cases import CASES, Case
from benchmarks.peers import Function, Peer, peers_of
from jaxattn.cli import terminal
from jaxattn.ops.backends import compute_capability
from jaxattn.units import binary_bytes

_TOLERANCE = 2e-2
Row = dict[str, Any]


class Runner(NamedTuple):
    forward: Function
    both: Function  # gives the output, then each input's gradient
    wait: Function
    peak_bytes: Function


def _jax_runner(function: Function, inputs: list[Array], d_out: Array) -> Runner:
    def both(d_out: Array, *inputs: Array) -> list[Array]:
        out, pull_back = jax.vjp(function, *inputs)
        return [out, *pull_back(d_out)]

    forward, compiled = jax.jit(function), jax.jit(both).lower(d_out, *inputs).compile()
    memory = functools.partial(timing.peak_bytes, compiled)
    return Runner(lambda: forward(*inputs), lambda: compiled(d_out, *inputs), jax.block_until_ready, memory)


def _torch_runner(function: Function, inputs: list[Array], d_out: Array) -> Runner:
    import torch

    cotangent, tensors = torch.from_dlpack(d_out), [torch.from_dlpack(x).requires_grad_() for x in inputs]

    def both() -> list[Any]:
        out = function(*tensors)
        return [out.detach(), *torch.autograd.grad(out, tensors, cotangent)]

    def peak_bytes() -> int:
        torch.cuda.reset_peak_memory_stats()
        both()
        return torch.cuda.max_memory_allocated() + sum(x.nbytes for x in (d_out, *inputs))  # those are JAX's

    return Runner(torch.no_grad()(lambda: function(*tensors)), both, lambda _: torch.cuda.synchronize(), peak_bytes)


def _error(found: Any, expected: Array) -> float:
    found = found if isinstance(found, jax.Array) else jnp.from_dlpack(found.contiguous())
    found, expected = found.astype(jnp.float32), expected.astype(jnp.float32)
    return float(jnp.nan_to_num(jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected), nan=jnp.inf))


def _ours() -> list[Peer]:
    kernels = ["mosaic_gpu"] * (compute_capability() == 9) + ["mosaic_tpu"] * (jax.default_backend() == "tpu")
    return [
        Peer(f"jaxattn {backend}", lambda case, backend=backend: functools.partial(case.run, backend))  # type: ignore[misc]
        for backend in ("xla", *kernels, *["auto"] * (jax.default_backend() != "cpu"))
    ]


def measure(case: Case) -> list[Row]:
    """Results are held against the first, the `xla` backend's, which the tests hold against the definition."""
    inputs, rows, expected = case.inputs(), list[Row](), list[Array]()
    d_out = jax.random.normal(jax.random.key(1), inputs[0].shape, jnp.bfloat16)
    moved = sum(x.nbytes for x in (*inputs, d_out))
    work = {"forward": (case.forward_flops(), moved), "both": (case.forward_flops() + case.backward_flops(), 2 * moved)}
    for index, peer in enumerate(_ours() + peers_of(case) * bool(compute_capability())):
        row: Row = {"case": case.name, "by": peer.name}
        rows.append(row)
        try:
            runner = (_torch_runner if peer.is_torch else _jax_runner)(peer.build(case), inputs, d_out)
            results = runner.both()
            runner.wait(results)
            expected = expected if index else results
            if peer.comparable:
                # Peers scale the indexer's scores in their own ways, which changes its gradient and nothing else.
                checked = 4 if case.kind == "dsa" else None
                row["error"] = max(_error(*pair) for pair in zip(results[:checked], expected[:checked], strict=True))
            if row.get("error", 0) > _TOLERANCE:
                row["problem"] = f"its result differs by {row['error']:.2g}"
                continue
            for name, (flops, least_bytes) in work.items():
                row[f"{name}_seconds"] = timing.seconds(getattr(runner, name), runner.wait)
                if peer.comparable and (least := timing.least_seconds(flops, least_bytes)):
                    row[f"{name}_roofline"] = least / row[f"{name}_seconds"]
            row["peak_bytes"] = runner.peak_bytes()
        except Exception as error:  # a peer may raise anything, and the others should still be timed
            row["problem"] = timing.first_line(error)
    for name in work:
        timed = [row for row in rows if f"{name}_seconds" in row]
        if best := min((row[f"{name}_seconds"] for row in timed if not row["by"].startswith("jaxattn")), default=0):
            for row in timed:
                row[f"{name}_ratio"] = best / row[f"{name}_seconds"]
    return rows


def show(rows: list[Row]) -> None:
    formats = {"seconds": lambda x: f"{1e3 * x:.3f}", "ratio": "{:.2f}".format, "roofline": "{:.0%}".format}
    columns = {f"{name}_{key}": text for name in ("forward", "both") for key, text in formats.items()}
    columns["peak_bytes"] = binary_bytes
    cells = [[row["by"], *(text(row[key]) if key in row else "-" for key, text in columns.items())] for row in rows]
    of_pass = "best peer / this", "roofline"
    terminal.show_table([rows[0]["case"], "forward ms", *of_pass, "with backward ms", *of_pass, "peak memory"], cells)
    print(*(f"{row['by']}: {row['problem']}\n" for row in rows if "problem" in row), sep="", flush=True)


def main(
    only: Annotated[str, typer.Option(help="A regular expression that chooses cases by name.")] = "",
    shrink: Annotated[int, typer.Option(min=1, help="Divides batches and lengths, for a small device.")] = 1,
    out: Path = Path("runs/benchmarks/ops.json"),
) -> None:
    if not (cases := [case for case in CASES if re.search(only, case.name)]):
        raise typer.BadParameter(f"no case matches {only!r}; they are {', '.join(case.name for case in CASES)}")
    print(*(f"{name} {value}" for name, value in timing.setting().items()), sep=", ", end="\n\n")
    rows: list[Row] = []
    for case in cases:
        case = dataclasses.replace(case, batch=-(-case.batch // shrink), length=max(case.length // shrink, 2))
        show(measured := measure(case))
        rows += [row | {"batch": case.batch, "length": case.length} for row in measured]
        timing.save(out, rows)


if __name__ == "__main__":
    typer.run(main)
