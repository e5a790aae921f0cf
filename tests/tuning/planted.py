"""Candidates with faults: more options of the `xla` backend, which exist only in the process of their trial."""

import dataclasses
import errno
import multiprocessing
import os
import signal
import time

import jax
import jax.numpy as jnp

from jaxattn.ops.attention import xla
from jaxattn.tuning.trials import check, timing

FAULTS = [{"tile": tile} for tile in range(1, 10)]
WRONG_GRADIENT, WRONG_WHEN_LONG, SLOW, CRASHING, HANGING, KILLED, FULL_DISK, NO_MEMORY, NO_ROOM_IN_A_CHILD = FAULTS
_attention = xla.attention
_ACTIONS = [
    (SLOW, lambda: time.sleep(0.3)),
    (CRASHING, lambda: os.kill(os.getpid(), signal.SIGSEGV)),
    (HANGING, signal.pause),
    (KILLED, lambda: os.kill(os.getpid(), signal.SIGKILL)),
]


def _after(action, x):
    return x + jax.pure_callback(lambda x: action() or 0 * x, x, jax.lax.stop_gradient(x))


def _faulty(call, tile):
    fault, q, k = {"tile": tile}, call.q, call.k
    if fault == WRONG_GRADIENT:
        k = 0.99 * k + 0.01 * jax.lax.stop_gradient(k)
    if fault == WRONG_WHEN_LONG:
        q = jnp.where(jnp.arange(q.shape[1])[:, None, None] < 650, q, 0)
    if fault == FULL_DISK:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if fault == NO_MEMORY or (fault == NO_ROOM_IN_A_CHILD and multiprocessing.parent_process()):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.")
    for planted, action in _ACTIONS:
        if fault == planted:
            q = _after(action, q)
    return _attention(dataclasses.replace(call, q=q, k=k), 32)


def plant(set_attribute=setattr):
    set_attribute(xla, "attention", _faulty)
    set_attribute(xla, "options", lambda call: [{"tile": 32}, *FAULTS])


def check_with_faults(*arguments):
    plant()
    return check(*arguments)


def timing_with_faults(*arguments):
    plant()
    return timing(*arguments)
