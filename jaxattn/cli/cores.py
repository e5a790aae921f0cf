"""XLA spreads a small model's operations badly over a CPU's cores. A share of the rows for each is twice as fast."""

import contextlib
import os
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from jaxattn.training.config import RunConfig

_MOST_DEVICES = 4  # each holds a copy of the weights


def split_cpu(config: "RunConfig") -> None:
    """Before JAX first looks for devices. A count that the user has set stays."""
    import jax

    chosen = jax.config.jax_num_cpu_devices > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if config.size == "cpu" and not chosen:
        most = min(psutil.cpu_count(logical=False) or 1, _MOST_DEVICES)
        count = max(count for count in range(1, most + 1) if config.train.micro_batch % count == 0)
        with contextlib.suppress(RuntimeError):  # a plugin's import has made an array, so the devices are fixed
            jax.config.update("jax_num_cpu_devices", count)
