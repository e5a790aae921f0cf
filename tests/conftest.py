import gc
import logging
import os
import re
import tempfile
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, and take the other worker's core

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # otherwise libtpu, if it is installed, looks for a cloud's metadata server
jax.config.update("jax_num_cpu_devices", 2)
# An interpreted kernel's warpgroups wait for each other inside XLA's thread pool, and deadlock if that is too small.
os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count(), 8)))
# uv installs no bytecode, so where none may be written, each process that a test starts compiles its imports anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
gc.set_threshold(100_000, 50)  # tracing makes many objects that JAX's caches keep, and a collection visits them all


def configure_jax(name, value):
    """Here and in the processes that start from here."""
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


def pytest_configure(config):
    # Workers and the processes that tests start share what they compile. Unless a folder is given, it starts empty.
    if not jax.config.jax_compilation_cache_dir:
        folder = tempfile.TemporaryDirectory(prefix="jaxattn-compiled-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        configure_jax("jax_compilation_cache_dir", folder.name)
    configure_jax("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_sessionfinish():
    gc.freeze()  # or pytest and Python would each search the whole heap several times on their way out


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for_cpu = jax.default_backend() == "cpu" and not any(map(item.get_closest_marker, ("h100", "tpu")))
    # Tests on a CPU mostly compile. Unoptimised code compiles twice as fast, and runs about five times slower.
    configure_jax("jax_disable_most_optimizations", for_cpu and not item.get_closest_marker("optimised"))
    # Builds for a chip read what its compiler prints.
    if jax.config.jax_enable_compilation_cache != for_cpu:
        configure_jax("jax_enable_compilation_cache", for_cpu)
        compilation_cache.reset_cache()
    if item.get_closest_marker("slow"):  # one file's slow tests can make too many by themselves
        forget_programs_beyond(45_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Where `JAXATTN_EXPECTED_SKIPS` gives a pattern for the reasons, as in CI, any other skip is a failure."""
    report = yield
    expected = os.environ.get("JAXATTN_EXPECTED_SKIPS")
    if expected and report.skipped and not re.search(expected, str(report.longrepr)):
        report.outcome = "failed"
        report.longrepr = f"It was skipped, which CI doesn't expect: {report.longrepr}"
    return report


def forget_programs_beyond(mappings):
    """JAX keeps every program that it has compiled, each in mappings of its own, and Linux allows 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > mappings:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True, scope="module")
def few_mappings():
    forget_programs_beyond(25_000)


@pytest.fixture
def books():
    """The folder of public-domain books that `JAXATTN_BOOKS` names."""
    folder = Path(os.environ.get("JAXATTN_BOOKS", "books")).absolute()
    if not (folder / "test").is_dir():
        pytest.skip(f"there is no {folder / 'test'}; JAXATTN_BOOKS names the folder of books")
    return folder


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory):
    """The command takes the package's logger for itself, and caches tokens in the user's folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    for name, value in (("handlers", []), ("propagate", True)):
        monkeypatch.setattr(logging.getLogger("jaxattn"), name, value)
