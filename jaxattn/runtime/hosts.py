"""What the processes of a run on many hosts agree on. Every host must make the same calls, in the same order."""

import contextvars
import json
import os
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jax.experimental import multihost_utils

from jaxattn.errors import InputError, RunError

_PATIENCE = 600  # seconds for all hosts to start
_A_YEAR = 365 * 24 * 3600 * 1000  # milliseconds


# While the first host works alone, the others are waiting for its answer, and can't take part in anything.
_is_alone = contextvars.ContextVar("is_alone", default=False)


def devices_are_open() -> bool:
    """Every public way to ask JAX would open them."""
    return xla_bridge.backends_are_initialized()


def usable_cpus() -> int:
    """Counts the CPUs that this process may run on. Slurm and containers give it fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_cluster(coordinator: str | None, hosts: int | None, host: int | None) -> None:
    if coordinator is None:
        if (hosts, host) != (None, None):
            raise InputError("--hosts and --host need --coordinator")
    elif (hosts is not None and hosts < 1) or (host or 0) < 0:
        raise InputError("--hosts must be at least 1, and --host at least 0")
    elif coordinator != "auto":
        if not re.fullmatch(r".+:\d+", coordinator):
            raise InputError(
                f"--coordinator can't be {coordinator!r}; it must be auto, or the first host's ADDRESS:PORT"
            )
        if hosts is None or host is None or host >= hosts:
            raise InputError("--coordinator needs --hosts, and a --host from 0 to one less than that")


def connect(coordinator: str | None, hosts: int | None, host: int | None) -> None:
    """Joins the other processes, if there is a `coordinator`. `auto` asks Slurm, Open MPI or Cloud TPU."""
    check_cluster(coordinator, hosts, host)
    if coordinator == "auto":
        try:
            jax.distributed.initialize(num_processes=hosts, process_id=host, initialization_timeout=_PATIENCE)
        except ValueError as error:
            raise InputError(f"--coordinator auto found no cluster ({error}); give it as ADDRESS:PORT") from None
    elif coordinator:
        jax.distributed.initialize(
            coordinator, hosts, host, cluster_detection_method="deactivate", initialization_timeout=_PATIENCE
        )


def is_first() -> bool:
    """Whether this is the host that writes everything but the checkpoints' shards."""
    return jax.process_index() == 0


def all_reduce_max(value: int) -> int:
    return (
        value
        if jax.process_count() == 1 or _is_alone.get()
        else int(multihost_utils.process_allgather(np.int32(value)).max())
    )


def run_on_process_zero[Value](function: Callable[[], Value]) -> Value:
    """Calls `function` on the first host. All get its result, by way of JSON, or fail together."""
    if jax.process_count() == 1 or _is_alone.get():
        return function()
    reply = b""
    if is_first():
        (context := contextvars.copy_context()).run(_is_alone.set, True)
        try:
            reply = json.dumps({"value": context.run(function)}).encode()
        except (InputError, RunError, OSError) as error:
            reply = json.dumps({"error": str(error), "of_input": isinstance(error, InputError)}).encode()
    _wait_for_all()
    padded = np.frombuffer(reply.ljust(all_reduce_max(len(reply))), np.uint8)
    message = json.loads(multihost_utils.broadcast_one_to_all(padded).astype(np.uint8).tobytes())
    if "error" in message:
        raise (InputError if message["of_input"] else RunError)(message["error"])
    return message["value"]


def _wait_for_all() -> None:
    """Waits for as long as the other hosts live. A collective would time out, and would keep the devices busy."""
    if client := distributed.global_state.client:  # a TPU slice can do without one
        client.wait_at_barrier("jaxattn", _A_YEAR)


def check_agreed(settings: dict[str, Any]) -> None:
    """Hosts that were started differently would each train on their own share of something else."""
    if jax.process_count() == 1:
        return
    own = json.dumps(settings).encode()
    padded = np.frombuffer(own.ljust(all_reduce_max(len(own))), np.uint8)
    first, *others = (json.loads(each.astype(np.uint8).tobytes()) for each in multihost_utils.process_allgather(padded))
    for host, other in enumerate(others, 1):
        if keys := [key for key in first | other if first.get(key) != other.get(key)]:
            listed = "; ".join(f"{key} is {first.get(key)} and {other.get(key)}" for key in keys)
            raise InputError(f"hosts 0 and {host} were started differently: {listed}")
