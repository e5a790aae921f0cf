"""Runs a function where JAX has four CPU devices. The tests' own process has two."""

import concurrent.futures
import functools
import multiprocessing
import re

import jax
import numpy as np


def _use_four_devices():
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)


@functools.cache
def _worker():
    context = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(1, context, initializer=_use_four_devices)


def on_four_devices(function, *arguments):
    return _worker().submit(function, *arguments).result()


def run_and_find_gathers(function, *arguments):
    """Returns the results, and the size of each array that the compiled program gathers from several devices."""
    compiled = jax.jit(function).lower(*arguments).compile()
    gathered = re.findall(r"= (.*?) all-gather(?:-start)?\(", compiled.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(gathered))
    return compiled(*arguments), [int(np.prod([int(size) for size in shape.split(",")])) for shape in shapes]
