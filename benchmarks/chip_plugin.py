"""A pytest plugin for a short stay on a chip: `-p benchmarks.chip_plugin -n N --timeout SECONDS`.

pytest-xdist names the test whose worker died and starts another. This makes a worker die when it should.
"""

import os
import sys
from collections.abc import Generator

import jax
import pytest


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Holds every test to `--timeout`. Those that ask for longer do so for the interpreter's sake."""
    if limit := config.getoption("timeout"):
        for item in items:
            item.add_marker(pytest.mark.timeout(limit), append=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_logreport(report: pytest.TestReport) -> Generator[None]:
    """Says why a test failed at once, since the run may be cut off before its summary."""
    yield
    if report.failed:  # xdist discards what a worker prints, so this shows once
        crash = getattr(report.longrepr, "reprcrash", None)
        print(f"\n{report.nodeid}: {(crash.message if crash else report.longreprtext)[:300]}", flush=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """After a CUDA fault every call fails, and the worker's other tests would be blamed."""
    report = yield
    if report.failed and call.excinfo and not _device_works():
        print(f"\n{item.nodeid} broke the device: {call.excinfo.exconly()[:300]}", file=sys.stderr, flush=True)
        os._exit(1)
    return report


def _device_works() -> bool:
    try:
        return int(jax.device_put(1) + 1) == 2
    except Exception:
        return False
