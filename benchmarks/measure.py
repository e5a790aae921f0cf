"""Checks and times one implementation of one case."""

import functools
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.isolation import Row
from benchmarks.peers import Function, Peer

TOLERANCE = 2e-2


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
        return [out.detach(), *torch.autograd.grad(out, tensors, cotangent)]

    def peak_bytes() -> int:
        torch.cuda.reset_peak_memory_stats()
        both()
        return torch.cuda.max_memory_allocated() + sum(x.nbytes for x in (d_out, *inputs))  # those are JAX's

    forward()  # it compiles and tunes only by running
    both()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return Runner(forward, both, lambda _: torch.cuda.synchronize(), peak_bytes)


@jax.jit
def _distance(found: Float[Array, "*shape"], expected: Float[Array, "*shape"]) -> Float[Array, ""]:
    found, expected = found.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.nan_to_num(jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected), nan=jnp.inf, posinf=jnp.inf)


def _errors(results: list[Any], expected: list[Any]) -> list[float]:
    arrays = (x if isinstance(x, jax.Array) else jnp.from_dlpack(x.contiguous()) for x in results)
    return [float(_distance(*pair)) for pair in zip(arrays, expected, strict=True)]


def measure(case: Case, peer: Peer, expected_at: Path, is_standard: bool) -> Iterator[Row]:
    """A job for `in_turn`. The standard leaves its results at `expected_at`, and the others are held against them."""
    function = peer.build(case)
    inputs = jax.jit(case.inputs)()
    d_out = jax.random.normal(jax.random.key(1), inputs[0].shape, jnp.bfloat16)
    runner = (_torch_runner if peer.is_torch else _jax_runner)(function, inputs, d_out)
    _errors(inputs, inputs)  # compiles the check
    moved = sum(x.nbytes for x in (*inputs, d_out))
    work = {"forward": (case.forward_flops(), moved), "both": (case.forward_flops() + case.backward_flops(), 2 * moved)}
    yield {}

    expected = pickle.loads(expected_at.read_bytes()) if peer.comparable and expected_at.exists() else None
    for name, (flops, least_bytes) in work.items():
        results = [runner.forward()] if name == "forward" else runner.both()
        runner.wait(results)
        if is_standard or expected:
            errors = _errors(results, (expected or results)[: len(results)])  # against itself, it must be finite
            yield {"error": max(errors)}
            if max(errors) > TOLERANCE:
                which = ["output", *(f"gradient for input {index}" for index in range(len(inputs)))]
                yield {"problem": f"its {which[errors.index(max(errors))]} differs by {max(errors):.2g}"}
                return
        elif peer.comparable:
            yield {"unchecked": True}
        if is_standard and name == "both":
            partial = expected_at.with_suffix(".partial")
            partial.write_bytes(pickle.dumps(jax.device_get(results)))
            partial.rename(expected_at)
        del results
        seconds = timing.seconds(getattr(runner, name), runner.wait)
        least = peer.comparable and timing.least_seconds(flops, least_bytes)
        yield {f"{name}_seconds": seconds} | ({f"{name}_roofline": least / seconds} if least else {})
    yield {"peak_bytes": runner.peak_bytes()}
