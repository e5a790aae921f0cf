import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 2)
# An interpreted kernel's warpgroups wait for each other inside XLA's thread pool, and deadlock if that is too small.
os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count(), 8)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Tests on a CPU mostly compile. Unoptimised code compiles twice as fast, and runs about five times slower."""
    unoptimised = jax.default_backend() == "cpu" and not any(map(item.get_closest_marker, ("h100", "optimised")))
    jax.config.update("jax_disable_most_optimizations", unoptimised)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(unoptimised)  # subprocesses must round as this one does
