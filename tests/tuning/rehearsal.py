"""Runs a command on a CPU as if that were a Hopper card, with our kernels under the interpreter.

`python -m tests.tuning.rehearsal fresh|used ARGUMENTS...`. A `used` process has made an array, and has left no room.
"""

import sys

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.ops import backends
from jaxattn.ops.hardware import missing_hardware
from jaxattn.tuning import trials
from jaxattn.tuning.isolation import Chip
from jaxattn.tuning.trials import check
from tests.ops.harness import numpy_callbacks


def interpreter():
    return plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams())


def interpreted_check(*arguments):
    with interpreter():
        yield from check(*arguments)


def interpreted_check_in_a_child(*arguments):
    with numpy_callbacks():
        yield from interpreted_check(*arguments)


def rehearse(process, *arguments):
    from jaxattn.cli import main
    from jaxattn.training import forecast
    from jaxattn.tuning import first_run

    backends.missing_hardware = lambda name: None if name == "mosaic_gpu" else missing_hardware(name)
    first_run._is_on_an_accelerator = lambda: True
    forecast._USUAL_PEAK = 1  # so that even a tiny run is long enough to be tuned for
    trials.check = interpreted_check_in_a_child
    if process == "used":
        jnp.ones(1).block_until_ready()
        Chip.jobs_at_once = lambda chip: 0
        trials.check = interpreted_check
    with interpreter(), numpy_callbacks():
        main(arguments)


if __name__ == "__main__":
    from tests.tuning import rehearsal  # so that a child finds the check by a module's name

    rehearsal.rehearse(*sys.argv[1:])
