import gc
import logging
import os

import jax
import pytest

os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # otherwise libtpu, if it is installed, looks for a cloud's metadata server
jax.config.update("jax_num_cpu_devices", 2)
# An interpreted kernel's warpgroups wait for each other inside XLA's thread pool, and deadlock if that is too small.
os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count(), 8)))
# uv installs no bytecode, so where none may be written, each process that a test starts compiles its imports anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
gc.set_threshold(50_000)  # tracing makes many objects that JAX's caches keep, and a collection visits them all


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Tests on a CPU mostly compile. Unoptimised code compiles twice as fast, and runs about five times slower."""
    unoptimised = jax.default_backend() == "cpu" and not any(map(item.get_closest_marker, ("h100", "tpu", "optimised")))
    jax.config.update("jax_disable_most_optimizations", unoptimised)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(unoptimised)  # subprocesses must round as this one does


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory):
    """The command takes the package's logger for itself, and caches tokens in the user's folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    for name, value in (("handlers", []), ("propagate", True)):
        monkeypatch.setattr(logging.getLogger("jaxattn"), name, value)
