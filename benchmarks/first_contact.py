"""Proves and times the kernels on the chip that is here, most useful first, and stops at a deadline.

What it prints is also in report.txt, to paste into a bug report. A step whose packages are missing is left out.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

from benchmarks import smoke
from jaxattn.ops.backends import Choice
from jaxattn.ops.record import Candidate, Description
from jaxattn.tuning.isolation import Chip, Row, as_compiled, in_turn
from jaxattn.tuning.tuner import Tuner

_ROOT = Path(__file__).parents[1]
_KERNEL_TESTS = {
    "gpu": "(mosaic or cudnn or _kernels.py) and not (mosaic_tpu or test_tpu_ or test_cudnn.py or _lower)",
    "tpu": "mosaic_tpu",
    "cpu": "gpu_branch",
}


class Visit:
    def __init__(self, out: Path, minutes: float) -> None:
        self.out, self.began, self.failures = out, time.monotonic(), 0
        self.deadline = self.began + 60 * minutes
        out.mkdir(parents=True, exist_ok=True)
        for name in ("report.txt", "results.jsonl"):
            (out / name).write_text("")

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def say(self, line: str) -> None:
        line = f"[{time.monotonic() - self.began:4.0f} s] {line}"
        print(line, flush=True)
        with (self.out / "report.txt").open("a") as file:
            print(line, file=file)

    def found(self, name: str, candidate: Candidate, outcome: str, row: Row, failed: bool) -> None:
        self.failures += failed
        self.say(f"  {'FAILED ' * failed}{name} on {candidate.label}: {outcome}")
        with (self.out / "results.jsonl").open("a") as file:
            print(
                json.dumps({"call": name, "backend": candidate.backend, "options": candidate.options} | row), file=file
            )

    def check_every_kernel(self, chip: Chip, choices: dict[str, Choice]) -> set[tuple[str, str]]:
        """Gives the calls and backends that failed."""
        self.say("1. Every kernel against the reference, values and gradients")
        plan = [(name, candidate) for name, choice in choices.items() for candidate in smoke.distinct_kernels(choice)]
        if chip.platform == "cpu":  # its sizes are not those of the branch for GPUs
            plan = [(name, Candidate(candidate.backend, {})) for name, candidate in plan]
        plan.sort(key=lambda pair: pair[1].backend == "xla")
        jobs = [functools.partial(smoke.check, smoke.SMALL[name], candidate, chip) for name, candidate in plan]
        failed = set()
        for number, row in as_compiled(jobs, chip.jobs_at_once(), 90, 10, self.deadline):
            name, candidate = plan[number]
            is_bad = "problem" in row and "inconclusive" not in row
            if is_bad:
                failed.add((name, candidate.backend))
            self.found(name, candidate, row.get("problem", "right"), row | {"ok": "problem" not in row}, is_bad)
        return failed

    def time_every_candidate(self, chip: Chip, choices: dict[str, Choice], failed: set[tuple[str, str]]) -> None:
        sizes = next(iter(choices.values())).call
        self.say(f"2. Both passes of each backend and tile size, on {sizes['batch']} x {sizes['length']:,} tokens")
        names = {str(choice.call): name for name, choice in choices.items()}

        def on_outcome(call: Description, tried: Candidate) -> None:
            if tried.ok is not None:
                self.found(names[str(call)], tried, tried.outcome, tried._asdict(), not tried.ok)

        calls = [
            (choice.call, [each for each in choice.candidates if (name, each.backend) not in failed])
            for name, choice in choices.items()
        ]
        share = 0.95 if _missing("pytest", "chex") else 0.6  # the rest is for the tests
        tuner = Tuner(chip, calls, run_limit=30, seconds=share * self.seconds_left, on_outcome=on_outcome)
        with tempfile.TemporaryDirectory() as compiled:  # so that a timing takes up what its check has built
            jax.config.update("jax_compilation_cache_dir", compiled)
            tuner.search()
            jax.config.update("jax_compilation_cache_dir", None)
        if untried := [each for candidates in tuner.candidates for each in candidates if each.ok is None]:
            self.say(f"  {len(untried)} were not tried: {'; '.join(sorted({x.problem or '' for x in untried}))}")

    def run_the_tests(self, chip: Chip) -> None:
        self.say("3. The kernels' tests")
        arguments = ["-o", "addopts=", "--import-mode=importlib", "-q", "--tb=short", "-p", "no:cacheprovider"]
        arguments += ["-p", "benchmarks.chip_plugin", "-m", "not h100 and not tpu", "-k", _KERNEL_TESTS[chip.platform]]
        if not _missing("xdist", "pytest_timeout"):  # then a hang or a crash costs one test
            arguments += ["-n", str(chip.jobs_at_once()), "--max-worker-restart=1000", "--timeout=120"]
        whole_steps = [] if _missing("flax", "optax", "pydantic", "ruamel") else ["tests/training/test_kernels.py"]
        self._run("pytest", ["chex"], [*arguments, "tests/ops", *whole_steps], 0.6 * self.seconds_left)

    def time_the_peers(self, chip: Chip) -> None:
        self.say("4. The ops beside the peers that are installed")
        arguments = [
            "--only",
            "(window-1024|gdn-4k|32k-top-512|full-8k)$",
            "--out",
            str(self.out.resolve() / "ops.json"),
        ]
        arguments += ["--shrink", "128"] * (chip.platform == "cpu")
        self._run("benchmarks.ops", ["typer", "rich"], arguments, self.seconds_left)

    def _run(self, module: str, needs: list[str], arguments: list[str], seconds: float) -> None:
        """Its output goes to a file as it comes, and its last lines into the report."""
        if missing := _missing(module, *needs):
            return self.say(f"  left out: it needs {' and '.join(missing)}")
        if seconds < 10:
            return self.say("  left out: the time ran out")
        path, environment = self.out / f"{module}.log", os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        with path.open("w") as log:
            command = [sys.executable, "-m", module, *arguments]
            process = subprocess.Popen(command, cwd=_ROOT, env=environment, stdout=log, stderr=log, process_group=0)
            try:
                self.failures += bool(process.wait(seconds - 2))
            except subprocess.TimeoutExpired:
                self.say(f"  stopped after {seconds:.0f} s")
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        for line in filter(None, path.read_text(errors="replace").splitlines()[-50:]):
            self.say(f"  {line}")


def _missing(*modules: str) -> list[str]:
    return [module for module in modules if not importlib.util.find_spec(module)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="on_this_chip.sh", description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5, help="the deadline (default: %(default)s)")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/on_this_chip"), help="for the results (default: %(default)s)"
    )
    settings = parser.parse_args()
    visit = Visit(settings.out, settings.minutes)

    (row,) = in_turn([functools.partial(smoke.survey, smoke.SMALL)], 1, 120, 120, visit.deadline)
    if "problem" in row:
        visit.say(f"FAILED to trace the ops on this machine: {row['problem']}")
        return 1
    chip, choices = row["chip"], row["choices"]
    visit.say(", ".join(f"{name} {' '.join(value.split())}" for name, value in chip.setting.items()))
    failed = visit.check_every_kernel(chip, choices)
    if chip.platform != "cpu":  # a rehearsal stays small
        choices = {name: choice._replace(call=smoke.LARGE[name]) for name, choice in choices.items()}
    visit.time_every_candidate(chip, choices, failed)
    visit.run_the_tests(chip)
    visit.time_the_peers(chip)
    visit.say(f"{visit.failures} failed" if visit.failures else "Nothing failed")
    return int(bool(visit.failures))


if __name__ == "__main__":
    sys.exit(main())
