"""What the processes of a run on many hosts agree on. Every host must make the same calls, in the same order."""

import contextvars
import json
import os
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Integer, UInt8

from jaxattn.errors import InputError, RunError

_SECONDS_TO_START = 600  # for all hosts
_MILLISECONDS_IN_A_YEAR = 365 * 24 * 3600 * 1000

# While the first host works alone, the others are waiting for its answer, and can't take part in anything.
_is_alone = contextvars.ContextVar("is_alone", default=False)


def devices_are_open() -> bool:
    """Says whether JAX has opened its devices yet."""
    # Every public way to ask would open them. The import is here, so that loading a model needs no private module.
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def usable_cpus() -> int:
    """Counts the CPUs that this process may run on. Slurm and containers give it fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def check_cluster(coordinator: str | None, hosts: int | None, host: int | None) -> None:
    """Raises an `InputError` unless the options for many hosts fit together."""
    if coordinator is None:
        if hosts is not None or host is not None:
            raise InputError("--hosts and --host need --coordinator")
        return
    if (hosts is not None and hosts < 1) or (host is not None and host < 0):
        raise InputError("--hosts must be at least 1, and --host at least 0")
    if coordinator == "auto":
        return
    if not re.fullmatch(r".+:\d+", coordinator):
        raise InputError(f"--coordinator can't be {coordinator!r}; it must be auto, or the first host's ADDRESS:PORT")
    if hosts is None or host is None or host >= hosts:
        raise InputError("--coordinator needs --hosts, and a --host from 0 to one less than that")


def connect(coordinator: str | None, hosts: int | None, host: int | None) -> None:
    """Joins the other processes, if there is a `coordinator`. `auto` asks Slurm, Open MPI or Cloud TPU."""
    check_cluster(coordinator, hosts, host)
    if coordinator == "auto":
        try:
            jax.distributed.initialize(num_processes=hosts, process_id=host, initialization_timeout=_SECONDS_TO_START)
        except ValueError as error:
            raise InputError(f"--coordinator auto found no cluster ({error}); give it as ADDRESS:PORT") from None
    elif coordinator:
        jax.distributed.initialize(
            coordinator, hosts, host, cluster_detection_method="deactivate", initialization_timeout=_SECONDS_TO_START
        )


def is_first() -> bool:
    """Says whether this is the host that writes everything but the checkpoints' shards."""
    return jax.process_index() == 0


def all_reduce_max(value: int) -> int:
    """Returns the largest of the values that the hosts pass."""
    if _works_alone():
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


def run_on_process_zero[Value](function: Callable[[], Value]) -> Value:
    """Calls `function` on the first host. All get its result, by way of JSON, or fail together."""
    if _works_alone():
        return function()
    reply_text = json.dumps(_call_alone(function)) if is_first() else ""
    _wait_for_all()
    reply = _decoded(multihost_utils.broadcast_one_to_all(_padded(reply_text)))
    if "input_error" in reply:
        raise InputError(reply["input_error"])
    if "run_error" in reply:
        raise RunError(reply["run_error"])
    return reply["value"]


def all_gather(value: Any) -> list[Any]:
    """Returns the value that each host passes, by way of JSON, in the order of the hosts."""
    return [_decoded(encoded) for encoded in multihost_utils.process_allgather(_padded(json.dumps(value)))]


def _works_alone() -> bool:
    return jax.process_count() == 1 or _is_alone.get()


def _call_alone(function: Callable[[], object]) -> dict[str, Any]:
    """Calls `function` without the other hosts, and returns what they must be told: its value, or its error."""
    context = contextvars.copy_context()
    context.run(_is_alone.set, True)
    try:
        return {"value": context.run(function)}
    except InputError as error:
        return {"input_error": str(error)}
    except (RunError, OSError) as error:
        return {"run_error": str(error)}


def _wait_for_all() -> None:
    """Waits for as long as the other hosts live. A collective would time out, and would keep the devices busy."""
    # JAX has no public barrier of this kind. The import is here, so that loading a model needs no private module.
    from jax._src import distributed

    client = distributed.global_state.client
    if client:  # a TPU slice can do without one
        client.wait_at_barrier("jaxattn", _MILLISECONDS_IN_A_YEAR)


def _padded(json_text: str) -> UInt8[np.ndarray, " bytes"]:
    """Returns the bytes, padded with spaces to the longest that a host has, since a collective needs one shape."""
    encoded = json_text.encode()
    longest = all_reduce_max(len(encoded))
    return np.frombuffer(encoded.ljust(longest), np.uint8)


def _decoded(encoded: Integer[np.ndarray, " bytes"]) -> Any:
    return json.loads(encoded.astype(np.uint8).tobytes())
