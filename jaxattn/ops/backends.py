"""Chooses the implementation that runs an op.

A backend is a module beside the op's `api.py`. It has a function of the op's name that takes the checked call, and,
if it can't run every call, `unsupported(call)`, which lists what is in the way.
"""

import contextlib
import contextvars
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax

from jaxattn.ops.sharding import on_each_shard

Backend = Literal["auto", "reference", "xla", "cudnn", "mosaic_gpu", "mosaic_tpu"]


class Choice(NamedTuple):
    op: str
    backend: str
    reason: str


_choices: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar("choices", default=None)


@contextlib.contextmanager
def record_choices() -> Iterator[list[Choice]]:
    """Collects the backend of each op that is called or traced inside the block."""
    choices: list[Choice] = []
    token = _choices.set(choices)
    try:
        yield choices
    finally:
        _choices.reset(token)


def compute_capability() -> float | None:
    """Of the default device, if that is an NVIDIA GPU."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else None


def _held_back(op: str, backend: str) -> list[str]:
    """Why `auto` leaves a backend alone on this machine, whatever the call."""
    if backend == "cudnn" and (compute_capability() or 0) < 8:
        return ["needs an NVIDIA GPU, Ampere or later"]
    if backend == "mosaic_gpu":
        return ["not yet verified on a Hopper card, so only chosen by name"]
    if backend == "mosaic_tpu" and op != "attention":  # that one is JAX's own
        return ["not yet verified on a TPU, so only chosen by name"]
    if backend == "mosaic_tpu" and jax.default_backend() != "tpu":
        return ["needs a TPU"]
    return []


def dispatch(package: str, op: str, offered: Sequence[Backend], backend: str, call: Any) -> Any:
    """Runs `call` on the named backend or, for `auto`, on the first of `offered` that can take it here."""

    def obstacles(name: str) -> list[str]:
        module = importlib.import_module(f"{package}.{name}")
        return module.unsupported(call) if hasattr(module, "unsupported") else []

    if backend == "auto":
        passed_over = []
        for backend in offered:
            if not (why_not := _held_back(op, backend) or [f"can't do {what}" for what in obstacles(backend)]):
                break
            passed_over.append(f"{backend}: {', '.join(why_not)}")
        reason = "; ".join(passed_over) or "the fastest there is for this op"
    elif backend not in offered:
        problem = f"{op} has no {backend} backend" if backend in get_args(Backend) else f"unknown backend {backend!r}"
        raise ValueError(f"{problem}; choose from auto, {', '.join(offered)}")
    elif missing := obstacles(backend):
        raise ValueError(f"the {backend} backend of {op} can't do {', '.join(missing)}")
    else:
        reason = "asked for by name"

    if (choices := _choices.get()) is not None:
        choices.append(Choice(op, backend, reason))
    return _run(getattr(importlib.import_module(f"{package}.{backend}"), op), call)


@functools.partial(jax.jit, static_argnums=0)
def _run(implementation: Callable[[Any], Any], call: Any) -> Any:
    return on_each_shard(implementation, call)
