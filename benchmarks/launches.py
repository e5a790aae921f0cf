"""Counts what a training step launches on an H100, without one: `python -m benchmarks.launches [key=value ...]`."""

from typing import Annotated

import typer

from benchmarks.gpus import absent_devices, launches
from jaxattn.cli.arguments import parse_overrides
from jaxattn.config.run import read_run_config
from jaxattn.model.devices import Devices
from jaxattn.runtime import terminal
from jaxattn.runtime.units import binary_bytes
from jaxattn.training.step import TrainStep

_PORTABLE_125M = "size=125m", "model.vocab_size=257", "model.dtype=bfloat16", "model.backend=xla"


def main(
    overrides: Annotated[list[str] | None, typer.Argument(help="As in model.backend=mosaic_gpu.")] = None,
    architectures: Annotated[str, typer.Option(help="With commas.")] = "full,window,gated-deltanet,dsa",
) -> None:
    rows = []
    for name in architectures.split(","):
        config = read_run_config(name, parse_overrides([*_PORTABLE_125M, *(overrides or [])]))
        step = TrainStep(config, Devices(absent_devices("h100"))).compiled("train")
        memory = step.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
        rows.append([name, *(f"{count:,}" for count in launches(step)), binary_bytes(memory)])
        terminal.tell(f"built {name}", "dim")
    terminal.show_table(["a step of", "launches", "waits for the host", "sorts", "temporary memory"], rows)


if __name__ == "__main__":
    typer.run(main)
