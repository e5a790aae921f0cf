"""Runs an op on a backend and holds it against the reference.

Nearly all of a test's time is compilation, and each eager `jnp` operation is a program. So inputs and results are NumPy
arrays, and calls with the same op, keywords and shapes share one program.
"""

import contextlib
import functools
import pickle
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.primitives import mma_p
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.interpreters import mlir

from jaxattn.ops import record
from jaxattn.ops.hardware import compute_capability, missing_hardware

TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2}


def plain_mma(accumulator, a, b):
    return accumulator + jnp.dot(a, b, preferred_element_type=accumulator.dtype)


# The GPU interpreter has no rule for `mma`, and hands it to the CPU's compiler.
mlir.register_lowering(mma_p, mlir.lower_fun(plain_mma, multiple_results=False), platform="cpu")


@contextlib.contextmanager
def running(backend):
    """Kernels run on their chip if it is here, and otherwise under an interpreter. The GPU's must find no race."""
    if backend == "cudnn" and (compute_capability() or 0) < 8:
        pytest.skip("cuDNN needs an NVIDIA GPU")
    if backend == "mosaic_tpu" and jax.default_backend() != "tpu":
        with pltpu.force_tpu_interpret_mode():
            yield
        return
    if backend not in ("mosaic_gpu", "mosaic_mma") or not missing_hardware(backend):
        yield
        return
    if jax.__version_info__ < (0, 12, 1):
        pytest.skip("the GPU interpreter needs JAX 0.12.1")
    with (
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True, on_race="raise")),
        numpy_callbacks(),
    ):
        yield


@contextlib.contextmanager
def numpy_callbacks():
    """The GPU interpreter makes a callback for each memory access, and JAX would put all its arguments on a device."""

    def call(*arguments, callback, **_):
        return [np.asarray(x) for x in callback(*map(np.array, arguments))]

    with (
        mock.patch("jax._src.callback.io_callback_impl", call),
        mock.patch(
            "jax._src.pallas.mosaic_gpu.interpret.shared_memory._to_int",
            lambda x: x if isinstance(x, jax.core.Tracer) else int(x),
        ),
    ):
        yield


@contextlib.contextmanager
def as_on(platform):
    """The `xla` backend takes the branch that it takes there. The pin keeps these traces apart in JAX's caches."""
    with mock.patch.object(jax, "default_backend", lambda: platform), record.pinned({f"as on a {platform}": [{}]}):
        yield


as_on_a_gpu = functools.partial(as_on, "gpu")
as_on_a_tpu = functools.partial(as_on, "tpu")


def slow_unless(is_fast, *values):
    """Returns a test's parameters, marked as a slow test unless `is_fast`."""
    return pytest.param(*values, marks=[] if is_fast else [pytest.mark.slow])


def case(*values, fast=False, slow=False):
    """A test's parameters. Those of kernels, and XLA's repeats in bfloat16, are slow tests unless chosen as `fast`."""
    is_extra = {"mosaic_gpu", "mosaic_mma", "mosaic_tpu"} & {*values} or {"xla", "bfloat16"} <= {*values}
    return pytest.param(*values, marks=[pytest.mark.slow] if slow or (is_extra and not fast) else [])


def normal(seed, *shape, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(jnp.dtype(dtype))


def segments(*rows):
    """Segment ids from each row's run lengths. A negative length is padding; ids alternate, so they come back."""
    runs = [[np.full(abs(n), -1 if n < 0 else index % 2) for index, n in enumerate(row)] for row in rows]
    return np.stack([np.concatenate(row) for row in runs]).astype(np.int32)


def scaled(arrays, tokens, factor):
    """Copies in which a slice of the time axis is multiplied by `factor`."""
    arrays = jax.tree.map(np.copy, arrays)
    for x in jax.tree.leaves(arrays):
        x[:, tokens] = x[:, tokens] * factor
    return arrays


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    same = actual == expected  # the log-sum-exp of padding is -inf on both sides
    difference = np.linalg.norm(actual[~same] - expected[~same])
    return difference and difference / max(np.linalg.norm(expected[np.isfinite(expected)]), 1e-300)


def assert_close(actual, expected, tolerance):
    chex.assert_trees_all_equal_shapes(actual, expected)
    errors = jax.tree.map(relative_error, actual, expected)
    assert all(error <= tolerance for error in jax.tree.leaves(errors)), errors


def assert_finite(arrays):
    assert all(jax.tree.leaves(finite := jax.tree.map(lambda x: np.isfinite(x).all(), arrays))), finite


def _forward(op, inputs):
    return op(**inputs)


def _both_passes(op, inputs):
    floats = {name: x for name, x in inputs.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    outputs, pull_back = jax.vjp(lambda floats: op(**inputs | floats), floats)
    cotangents = jax.tree.map(lambda x: normal(x.ndim, *x.shape, dtype="bfloat16").astype(x.dtype), outputs)
    return {"outputs": outputs, "gradients": pull_back(cotangents)[0]}


@functools.lru_cache(128)
def _program(passes, op, pickled_keywords):
    """The keywords are pickled because arrays and dicts have no hash."""
    return jax.jit(functools.partial(passes, functools.partial(op, **dict(pickle.loads(pickled_keywords)))))


def values(op, inputs, **keywords):
    """The op's outputs. `inputs` are traced, and `keywords` are constants."""
    return jax.device_get(_program(_forward, op, pickle.dumps(sorted(keywords.items())))(inputs))


def values_and_gradients(op, inputs, **keywords):
    """The op's outputs, and the gradients of a random projection of them for each floating-point input."""
    return jax.device_get(_program(_both_passes, op, pickle.dumps(sorted(keywords.items())))(inputs))


def widened(inputs):
    return {name: x.astype("float32") if jnp.issubdtype(x.dtype, jnp.floating) else x for name, x in inputs.items()}


def assert_matches_reference(op, backend, inputs, backend_options=None, branch=contextlib.nullcontext, **keywords):
    """Compares values and every gradient with the reference's, computed in float32 from the same inputs."""
    options = {"backend_options": backend_options} if backend_options else {}
    with running(backend), branch():
        actual = values_and_gradients(op, inputs, backend=backend, **options, **keywords)
    expected = values_and_gradients(op, widened(inputs), backend="reference", **keywords)
    assert_close(actual, expected, TOLERANCE[inputs["q"].dtype.name])
    return actual
