"""Sets up a CPU for a small model, on which XLA's and the C library's defaults lose about half of the time."""

import ctypes
import functools
import logging
import os
import platform

import jax
import psutil

from jaxattn.runtime.hosts import devices_are_open, usable_cpus

log = logging.getLogger(__name__)

_MOST_DEVICES = 4  # each holds a copy of the weights
# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4


def prepare_cpu(batch: int) -> None:
    """Sets up XLA and the allocator for training with this batch. The settings last as long as the process."""
    _split_cores(batch)
    _keep_freed_memory()


def _split_cores(batch: int) -> None:
    """Makes each core a device with its own sequences, since XLA spreads small operations badly."""
    user_set_the_count = jax.config.jax_num_cpu_devices > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if user_set_the_count:
        return
    physical_cores = psutil.cpu_count(logical=False) or 1
    most_devices = min(physical_cores, usable_cpus(), _MOST_DEVICES)
    devices = max(count for count in range(1, most_devices + 1) if batch % count == 0)
    if not devices_are_open():
        jax.config.update("jax_num_cpu_devices", devices)
    elif devices > 1 and jax.default_backend() == "cpu":
        log.info("JAX has already opened the CPU as one device; JAX_NUM_CPU_DEVICES=%d would train faster", devices)


def _keep_freed_memory() -> None:
    """Stops glibc from handing each step's scratch memory back to the system, for the next step to fault in again."""
    glibc = _glibc()
    if glibc:
        glibc.mallopt(_M_MMAP_MAX, 0)
        glibc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        glibc.mallopt(_M_TOP_PAD, 1 << 26)


def release_freed_memory() -> None:
    """Hands freed memory back to the system. glibc keeps it for the thread that had it, and no other can use it."""
    glibc = _glibc()
    if glibc:
        glibc.malloc_trim(0)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
