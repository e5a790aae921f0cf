"""Holds the trainer's estimate of a step's memory against XLA's own count, in a build for an H100."""

import itertools
from typing import Annotated

import typer

from benchmarks.gpus import absent_devices
from jaxattn.config.run import RunConfig, read_run_config
from jaxattn.model.devices import Devices
from jaxattn.runtime.units import binary_bytes
from jaxattn.training.memory import MemoryEstimator
from jaxattn.training.step import TrainStep

SHAPES = {"2K": {"length": 2048, "batch": 8}, "32K": {"length": 32768, "batch": 1, "remat": True}}


def config_of(architecture: str, shape: str, depth: int = 24) -> RunConfig:
    model = {"vocab_size": 32000, "dtype": "bfloat16", "depth": depth}
    return read_run_config(architecture, {"size": "350m", "model": model, "train": SHAPES[shape]})


def estimated_and_counted(config: RunConfig) -> tuple[int, int]:
    step = (
        TrainStep(config, Devices(absent_devices("h100"))).lower("train").compile({"xla_backend_optimization_level": 0})
    )
    counted = step.memory_analysis()
    assert counted
    estimate = MemoryEstimator(config).estimate(config.train, 1)
    return sum(estimate), counted.argument_size_in_bytes + counted.temp_size_in_bytes


def main(
    architectures: Annotated[str, typer.Option(help="With commas.")] = "full,local-global,deltanet-hybrid,dsa",
    shapes: Annotated[str, typer.Option(help="With commas.")] = "2K,32K",
) -> None:
    for name, shape in itertools.product(architectures.split(","), shapes.split(",")):
        estimated, counted = estimated_and_counted(config_of(name, shape))
        print(
            f"{name} at {shape}: {binary_bytes(estimated)} for {binary_bytes(counted)}, {estimated / counted - 1:+.0%}",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
