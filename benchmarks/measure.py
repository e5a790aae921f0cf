"""Checks and times one implementation of one case."""

import functools
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.peers import Function, Peer
from jaxattn.tuning import measure
from jaxattn.tuning.isolation import Row
from jaxattn.tuning.measure import Results


class Runner(NamedTuple):
    forward: Function
    both: Function  # gives the output, then each input's gradient
    wait: Function
    peak_bytes: Function


def _jax_runner(function: Function, inputs: list[Array], d_out: Array) -> Runner:
    def both(d_out: Array, *inputs: Array) -> list[Array]:
        out, pull_back = jax.vjp(function, *inputs)
        return [out, *pull_back(d_out)]

    forward, compiled = jax.jit(function).lower(*inputs).compile(), jax.jit(both).lower(d_out, *inputs).compile()
    memory = functools.partial(timing.peak_bytes, compiled)
    return Runner(lambda: forward(*inputs), lambda: compiled(d_out, *inputs), jax.block_until_ready, memory)


def _torch_runner(function: Function, inputs: list[Array], d_out: Array) -> Runner:
    import torch

    cotangent, tensors = torch.from_dlpack(d_out), [torch.from_dlpack(x).requires_grad_() for x in inputs]
    forward = torch.no_grad()(lambda: function(*tensors))

    def both() -> list[Any]:
        out = function(*tensors)
        return [out.detach(), *torch.autograd.grad(out, tensors, cotangent, materialize_grads=True)]

    def peak_bytes() -> int:
        torch.cuda.reset_peak_memory_stats()
        both()
        return torch.cuda.max_memory_allocated() + sum(x.nbytes for x in (d_out, *inputs))  # those are JAX's

    forward()  # it compiles and tunes only by running
    both()
    synchronize = torch.cuda.synchronize if cotangent.is_cuda else torch.cpu.synchronize
    synchronize()
    torch.cuda.empty_cache()
    return Runner(forward, both, lambda _: synchronize(), peak_bytes)


def runner_for(case: Case, peer: Peer) -> Runner:
    function, inputs = peer.build(case), jax.jit(case.inputs)()
    d_out = jax.random.normal(jax.random.key(1), inputs[0].shape, inputs[0].dtype)
    return (_torch_runner if peer.is_torch else _jax_runner)(function, inputs, d_out)


def named(results: list[Any]) -> Results:
    arrays = (x if isinstance(x, jax.Array) else jnp.from_dlpack(x.contiguous()) for x in results)
    return {f"gradient for input {index - 1}" if index else "output": x for index, x in enumerate(arrays)}


def _save_standard(path: Path, results: Results) -> None:
    """Keeps the results for the jobs that follow. One that is stopped meanwhile leaves no file."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(jax.device_get(results)))
    partial.rename(path)


def _load_standard(path: Path) -> Results | None:
    return pickle.loads(path.read_bytes()) if path.exists() else None


def check_and_time(case: Case, peer: Peer, expected_at: Path, is_standard: bool) -> Iterator[Row]:
    """A job for `in_turn`. The standard leaves its results at `expected_at`, and the others are held against them."""
    runner, shapes = runner_for(case, peer), jax.eval_shape(case.inputs)
    moved = sum(x.size * x.dtype.itemsize for x in (*shapes, shapes[0]))
    work = {"forward": (case.forward_flops(), moved), "both": (case.forward_flops() + case.backward_flops(), 2 * moved)}
    yield {}

    expected = _load_standard(expected_at) if peer.comparable else None
    for name, (flops, least_bytes) in work.items():
        arrays = [runner.forward()] if name == "forward" else runner.both()
        runner.wait(arrays)
        results = named(arrays)
        if is_standard or expected:  # against itself, the standard must be finite
            yield (verdict := measure.compare(results, expected or results, measure.TOLERANCE[case.dtype]))
            if "problem" in verdict:
                return
        elif peer.comparable:
            yield {"unchecked": True}
        if is_standard and name == "both":
            _save_standard(expected_at, results)
        del arrays, results
        seconds = measure.seconds(getattr(runner, name), runner.wait)
        least = peer.comparable and timing.least_seconds(flops, least_bytes)
        yield {f"{name}_seconds": seconds} | ({f"{name}_roofline": least / seconds} if least else {})
    yield {"peak_bytes": runner.peak_bytes()}
