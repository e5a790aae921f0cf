"""Sets up a CPU for a small model, on which XLA's and the C library's defaults lose about half of the time."""

import ctypes
import logging
import os
import platform

import jax
import psutil

from jaxattn.runtime.hosts import devices_are_open, usable_cpus

log = logging.getLogger(__name__)

_MOST_DEVICES = 4  # each holds a copy of the weights
# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


def prepare_cpu(batch: int) -> None:
    """Both settings last as long as the process."""
    _split_cores(batch)
    _keep_freed_memory()


def _split_cores(batch: int) -> None:
    """XLA spreads small operations badly, so each core gets its own sequences. A count that the user has set stays."""
    if jax.config.jax_num_cpu_devices <= 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        most = min(psutil.cpu_count(logical=False) or 1, usable_cpus(), _MOST_DEVICES)
        count = max(count for count in range(1, most + 1) if batch % count == 0)
        if not devices_are_open():
            jax.config.update("jax_num_cpu_devices", count)
        elif count > 1 and jax.default_backend() == "cpu":
            log.info("JAX has already opened the CPU as one device; JAX_NUM_CPU_DEVICES=%d would train faster", count)


def _keep_freed_memory() -> None:
    """glibc would hand each step's scratch memory back to the system, and the next step would fault it all in again."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 1 << 30), (_M_TOP_PAD, 1 << 26)):
            ctypes.CDLL(None).mallopt(setting, value)
