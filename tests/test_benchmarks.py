"""That the benchmarks run and count rightly. No time is asserted."""

import collections
import dataclasses
import functools
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import typer

from benchmarks import cpu, decoding, first_run, models, ops, smoke, sparse, steps
from benchmarks.cases import CASES, Case
from benchmarks.measure import check_and_time
from benchmarks.peers import Peer
from jaxattn.ops import hardware
from jaxattn.ops.sparse.scores import index_scores
from jaxattn.tuning import measure, trials
from jaxattn.tuning.isolation import Chip, in_turn

TINY = Case("tiny", "attention", 1, 32, heads=2, key_heads=1, dim=8, span=4)
(XLA,) = ops.implementations(TINY, Chip("cpu", None, {}))


def measured(*arguments, **keywords):
    return {name: value for found in check_and_time(*arguments, **keywords) for name, value in found.items()}


@pytest.fixture
def in_this_process(monkeypatch):
    """Spares each job an import of JAX. `test_isolation.py` and the tests of hangs below start real processes."""

    def here(jobs, *limits):
        for job in jobs:
            yield {name: value for found in pickle.loads(pickle.dumps(job))() for name, value in found.items()}

    for module in (decoding, models, sparse):
        monkeypatch.setattr(module, "in_turn", here)
        monkeypatch.setattr(module, "find_chip", Chip.here)


def causal(window, case):
    return functools.partial(jax.nn.dot_product_attention, is_causal=True, local_window_size=(window - 1, 0))


def test_a_wrong_result_is_named_and_not_timed(tmp_path, monkeypatch):
    def no_key_gradient(case):
        return lambda q, k, v: causal(4, case)(q, jax.lax.stop_gradient(k), v)

    monkeypatch.setattr(measure, "seconds", lambda call, wait: 1.0)
    builds = [XLA.build, functools.partial(causal, 4), functools.partial(causal, 5), no_key_gradient]
    _, right, too_wide, half_right = (
        measured(TINY, Peer("", build), tmp_path / "expected", is_standard=build is XLA.build) for build in builds
    )
    assert "both_seconds" in right and not right.keys() & {"problem", "unchecked"}
    assert "output differs" in too_wide["problem"] and "forward_seconds" not in too_wide
    assert "gradient for input 1 differs" in half_right["problem"]
    assert "forward_seconds" in half_right and "both_seconds" not in half_right


def test_nothing_is_held_against_a_standard_that_is_not_finite(tmp_path):
    broken = Peer("", lambda case: lambda q, k, v: q * jnp.nan)
    assert "differs by inf" in measured(TINY, broken, tmp_path / "expected", is_standard=True)["problem"]
    row = measured(TINY, XLA, tmp_path / "expected", is_standard=False)
    assert row["unchecked"] and "both_seconds" in row and "error" not in row


def test_a_ratio_is_the_best_peers_time_over_this_one():
    rows = [{"by": by, "forward_seconds": seconds} for by, seconds in (("jaxattn xla", 1), ("one", 3), ("other", 6))]
    ops.add_ratios([*rows, {"by": "missing"}])
    assert [row["forward_ratio"] for row in rows] == [3, 1, 0.5]


def test_the_indexers_scores_are_not_tied_at_zero():
    case = Case("", "dsa", 1, 256, heads=1, key_heads=1, dim=8, span=8)
    assert (jax.device_get(jax.jit(lambda: index_scores(*case.inputs()[3:]))()) == 0).mean() < 1e-3


def test_flops_count_the_pairs_that_the_mask_allows():
    assert Case("", "attention", 1, 2048, heads=1, dim=1, span=512).forward_flops() == 4 * 917_760


def test_an_architecture_overtakes_where_it_stays_ahead():
    full = {1: 1.0, 2: 2.0, 4: 4.0, 8: 8.0}
    assert models.overtakes_at({1: 0.5, 2: 3.0, 4: 3.0, 8: 3.0}, full) == 4
    assert models.overtakes_at(full, full) is None


def test_a_length_that_was_not_timed_is_no_win():
    assert models.overtakes_at({1: 2.0, 2: 3.0}, {1: 1.0}) is None
    assert models.overtakes_at({1: 0.5}, {1: 1.0, 2: 2.0}) is None
    assert models.overtakes_at({1: 0.5}, {}) is None


def test_a_training_step_is_shown_beside_the_baselines(capsys):
    models.show("Step", {"plain JAX": {1: 0.003}, "full": {1: 0.002, 2: 0.004}}, [1, 2])
    assert capsys.readouterr().out.split()[-5:] == ["full", "2.00", "(1.50)", "4.00", "-"]


def test_a_step_whose_results_are_not_finite_is_not_timed():
    step = jax.jit(lambda state: (state, {"loss": jnp.log(state)})).lower(1.0).compile()
    assert list(steps.time_step(step, -1.0))[-1] == {"problem": "its results are not finite"}
    assert list(steps.time_step(step, 1.0))[-1].keys() == {"seconds"}


@pytest.mark.parametrize(
    ("main", "arguments", "message"),
    [
        (models.main, {"architectures": "windo"}, "window"),
        (models.main, {"overrides": ["model.backnd=xla"]}, "model.backend"),
        (models.main, {"lengths": "2K"}, "counts of tokens"),
        (sparse.main, {"lengths": "16,0"}, "counts of tokens"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_runs(main, arguments, message, tmp_path):
    with pytest.raises(typer.BadParameter, match=message):
        main(**arguments, out=tmp_path / "rows.json")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("case", {case.kind: case for case in CASES}.values(), ids=lambda case: case.name)
def test_every_kind_of_case_runs(case, tmp_path):
    case = dataclasses.replace(case, batch=1, length=64, heads=case.key_heads, dim=8)
    row = measured(case, XLA, tmp_path / "expected", is_standard=True)
    assert row["error"] == 0 and row["peak_bytes"] > 0 and "problem" not in row


@pytest.mark.slow
def test_whole_steps_are_timed_and_plotted(tmp_path, in_this_process):
    tiny = "model={width: 16, depth: 1, heads: 2, kv_heads: 2, head_dim: 8, mlp_width: 16, vocab_size: 32, window: 8}"
    models.main([tiny], "window", "32", 64, tmp_path / "steps.json")
    rows = json.loads((tmp_path / "steps.json").read_text())["rows"]
    assert [row["architecture"] for row in rows if "seconds" in row] == [
        "plain JAX",
        "full",
        "full",
        "window",
        "window",
    ]
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")


def test_whole_steps_are_timed_as_train_runs_them():
    assert models.config_of("window", 4096, 32768, []).train.packed


@pytest.mark.slow
def test_the_cpus_table_and_the_decoding_plot_are_made(tmp_path, monkeypatch, in_this_process):
    monkeypatch.setattr(cpu, "CASES", [dataclasses.replace(TINY, dtype="float32")])
    monkeypatch.setattr(cpu, "cpu_peers", lambda case: [Peer("plain", functools.partial(causal, 4))])
    # So quick a call would take thousands of turns, each after a pause, to fill the usual seconds.
    monkeypatch.setattr(cpu, "best_seconds", functools.partial(cpu.best_seconds, least_seconds=0))
    cpu.main("tiny", 1, tmp_path / "cpu.json")
    (row,) = json.loads((tmp_path / "cpu.json").read_text())["rows"]
    assert row["peer"] == "plain" and row["seconds"] > 0 and row["peer_seconds"] > 0
    decoding.main(["size=cpu", "model.depth=1"], "window", "16", tmp_path / "decoding.json")
    assert json.loads((tmp_path / "decoding.json").read_text())["rows"][0]["seconds"] > 0
    assert (tmp_path / "decoding.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_sparse_attention_is_timed_at_each_length(tmp_path, in_this_process):
    sparse.main("16,32", 4, tmp_path / "sparse.json")
    rows = json.loads((tmp_path / "sparse.json").read_text())["rows"]
    assert [row["length"] for row in rows if row["call"] == "both passes: xla" and row["seconds"] > 0] == [16, 32]


def missing(case):
    raise ModuleNotFoundError("No module named 'nothing'")


def crashing(case):
    os.kill(os.getpid(), signal.SIGKILL)


def hanging(case):
    return lambda q, k, v: jax.pure_callback(lambda q: time.sleep(3600), q, jax.lax.stop_gradient(q))


@pytest.mark.slow
def test_a_hang_or_a_crash_costs_only_its_own_row(tmp_path, monkeypatch, capsys):
    peers = [XLA, *(Peer(build.__name__, build) for build in (missing, crashing, hanging))]
    peers.append(Peer("left out", missing))
    monkeypatch.setattr(ops, "implementations", lambda *_: [*peers, Peer("right", functools.partial(causal, 4))])
    monkeypatch.setattr(ops, "CASES", [TINY])
    ops.main(out=tmp_path / "ops.json", by="^(?!left)", jobs=2, run_limit=15)
    first, *failed, last = json.loads((tmp_path / "ops.json").read_text())["rows"]
    assert {row["by"]: row["problem"] for row in failed} == {
        "missing": "ModuleNotFoundError: No module named 'nothing'",
        "crashing": f"crashed while compiling: {signal.strsignal(signal.SIGKILL)}",
        "hanging": "stopped after 15 s of running",
    }
    assert last["error"] < 2e-2 and last["both_ratio"] == 1
    assert first["both_ratio"] == last["both_seconds"] / first["both_seconds"]
    assert "hanging: stopped after 15 s" in capsys.readouterr().out


BARE = """
import sys

class Bare:
    '''Hides all but JAX, what JAX needs, and the checkout.'''

    def find_spec(self, name, path, target=None):
        kept = {"jax", "jaxlib", "numpy", "scipy", "ml_dtypes", "opt_einsum"}
        spec = finder.find_spec(name, path, target)
        is_installed = spec and "site-packages" in (spec.origin or str(spec.submodule_search_locations))
        return None if is_installed and name.partition(".")[0] not in kept else spec

    def find_distributions(self, *arguments, **keywords):
        return ()

from importlib.machinery import PathFinder as finder
sys.meta_path[sys.meta_path.index(finder)] = Bare()
"""


@pytest.mark.slow
def test_first_contact_needs_only_jax_saves_as_it_goes_and_keeps_its_deadline(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE)
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    command = [Path(smoke.__file__).with_name("on_this_chip.sh"), "--minutes", "0.7", "--out", "found"]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0 and run.stdout == (tmp_path / "found/report.txt").read_text(), run.stderr
    assert "window on xla: right" in run.stdout and "left out: it needs pytest and chex" in run.stdout
    assert "the time ran out" in run.stdout
    assert json.loads((tmp_path / "found/results.jsonl").read_text().splitlines()[0])["ok"]


def test_first_contact_reaches_every_kernel_that_a_hopper_card_can_run(monkeypatch):
    monkeypatch.setattr(hardware, "compute_capability", lambda: 9.0)
    kernels = {name: smoke.distinct_kernels(x) for name, x in next(smoke.survey(smoke.SMALL))["choices"].items()}
    assert all({"xla", "mosaic_gpu"} <= {kernel.backend for kernel in own} for own in kernels.values())
    assert [kernel.label for kernel in kernels["window"][1:3]] == ["cudnn max_documents=32", "cudnn max_documents=0"]
    assert {kernel.options.get("masked") for kernel in kernels["sparse attention"]} == {None, True, False}


@pytest.mark.h100
def test_a_first_run_of_the_catalogue_builds_one_kernel_of_each_backend_and_times_only_rivals():
    def backends_of(entrants):
        return collections.Counter(candidate.backend for _, candidate in entrants)

    checks, timings = first_run.plan_of(first_run.calls_of("catalogue", ["size=25m"], "a100"))
    assert backends_of(checks) == {"mosaic_mma": 7, "cudnn": 3}
    assert [call["op"] for call, _ in timings] == ["attention"] * 6
    checks, timings = first_run.plan_of(first_run.calls_of("catalogue", ["size=25m"], "h100"))
    assert backends_of(checks) == {"mosaic_gpu": 11, "mosaic_mma": 7, "cudnn": 3}
    assert len(timings) == 17

    selection = next(entrant for entrant in checks if entrant.call["op"] == "select_tokens")
    (row,) = in_turn([functools.partial(first_run.build, "h100", trials.check, selection)], 1, 280, 60)
    assert row.keys() == {"cpu_seconds"}


UNRULY_TESTS = """
import os, time, jax, pytest

@pytest.mark.timeout(3600)
def test_hangs(): time.sleep(3600)
def test_crashes(): os._exit(3)
def test_fails(): assert "one" == "other"
def test_faults():
    jax.device_put = None
    raise RuntimeError("illegal address")
def test_comes_after(): assert jax.device_put(1) == 1
"""


@pytest.mark.slow
def test_a_hang_a_crash_or_a_fault_costs_only_its_own_test(tmp_path):
    (tmp_path / "test_unruly.py").write_text(UNRULY_TESTS)
    options = "-p benchmarks.chip_plugin -n 1 --dist worksteal --max-worker-restart 9 --timeout 10 -rA"
    command = [sys.executable, "-m", "pytest", *options.split(), "--timeout-method=thread"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=250)
    assert "4 failed, 1 passed" in run.stdout and "PASSED test_unruly.py::test_comes_after" in run.stdout
    reason = "test_unruly.py::test_fails: AssertionError"
    assert run.stdout.count(reason) == 1 and reason not in run.stderr
    assert "test_faults broke the device: RuntimeError: illegal address" in run.stderr
