"""Times each op beside its peers: `python -m benchmarks.ops [--only REGEX] [--shrink N]`."""

import dataclasses
import functools
import re
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import timing
from benchmarks.cases import CASES, Case
from benchmarks.measure import check_and_time
from benchmarks.options import AtOnce
from benchmarks.peers import Function, Peer, gpu_peers
from jaxattn.cli.tune import CompileLimit, RunLimit
from jaxattn.runtime import terminal
from jaxattn.runtime.units import binary_bytes
from jaxattn.tuning.isolation import Chip, Row, find_chip, in_turn


def _ours(backend: str, case: Case) -> Function:
    return functools.partial(case.run, backend)


def implementations(case: Case, chip: Chip) -> list[Peer]:
    """The others are held against the first, the `xla` backend, which the tests hold against the definition."""
    backends = ["xla"] + ["mosaic_gpu"] * (chip.compute_capability == 9) + ["mosaic_tpu"] * (chip.platform == "tpu")
    if (chip.compute_capability or 0) >= 8 and case.kind != "dsa":
        backends.append("mosaic_mma")
    if chip.compute_capability and case.kind == "attention":
        backends.append("cudnn")
    ours = [Peer(f"jaxattn {backend}", functools.partial(_ours, backend)) for backend in backends]
    return ours + gpu_peers(case) * bool(chip.compute_capability)


def add_ratios(rows: list[Row]) -> None:
    for name in ("forward", "both"):
        timed = [row for row in rows if f"{name}_seconds" in row]
        if best := min((row[f"{name}_seconds"] for row in timed if not row["by"].startswith("jaxattn")), default=0):
            for row in timed:
                row[f"{name}_ratio"] = best / row[f"{name}_seconds"]


def show(rows: list[Row]) -> None:
    formats = {"seconds": lambda x: f"{1e3 * x:.3f}", "ratio": "{:.2f}".format, "roofline": "{:.0%}".format}
    columns = {f"{name}_{key}": text for name in ("forward", "both") for key, text in formats.items()}
    columns["peak_bytes"] = binary_bytes
    cells = [[row["by"], *(text(row[key]) if key in row else "-" for key, text in columns.items())] for row in rows]
    of_pass = "best peer / this", "roofline"
    terminal.show_table([rows[0]["case"], "forward ms", *of_pass, "with backward ms", *of_pass, "peak memory"], cells)
    for row in rows:
        if "problem" in row:
            print(f"{row['by']}: {row['problem']}")
        if "unchecked" in row:
            print(f"{row['by']}: not checked, since {rows[0]['by']} gave no result")
    print(flush=True)


def main(
    only: Annotated[str, typer.Option(help="A regular expression that chooses cases by name.")] = "",
    shrink: Annotated[int, typer.Option(min=1, help="Divides batches and lengths, for a small device.")] = 1,
    out: Path = Path("runs/benchmarks/ops.json"),
    by: Annotated[str, typer.Option(help="A regular expression that chooses what runs beside `xla`, by name.")] = "",
    jobs: AtOnce = None,
    compile_limit: CompileLimit = 240,
    run_limit: RunLimit = 60,
) -> None:
    if not (cases := [case for case in CASES if re.search(only, case.name)]):
        raise typer.BadParameter(f"no case matches {only!r}; they are {', '.join(case.name for case in CASES)}")
    cases = [dataclasses.replace(c, batch=-(-c.batch // shrink), length=max(c.length // shrink, 2)) for c in cases]
    chip, rows = find_chip(), list[Row]()
    print(*(f"{name} {value}" for name, value in timing.setting(chip).items()), sep=", ", end="\n\n", flush=True)
    plan = {}
    for case in cases:
        standard, *others = implementations(case, chip)
        plan[case] = [standard, *(peer for peer in others if re.search(by, peer.name))]
    with tempfile.TemporaryDirectory() as folder:
        work = [
            functools.partial(check_and_time, case, peer, Path(folder, case.name), is_standard=index == 0)
            for case, peers in plan.items()
            for index, peer in enumerate(peers)
        ]
        found = in_turn(work, jobs or chip.jobs_at_once(), compile_limit, run_limit)
        for case, peers in plan.items():
            first = len(rows)
            for peer in peers:
                rows.append({"case": case.name, "by": peer.name, "batch": case.batch, "length": case.length})
                rows[-1] |= next(found)
                add_ratios(rows[first:])
                timing.save(out, rows, timing.setting(chip))
            show(rows[first:])
            Path(folder, case.name).unlink(missing_ok=True)


if __name__ == "__main__":
    typer.run(main)
