"""The check that a run on an accelerator starts with."""

import json
import os
import subprocess
import sys

import jax
import pytest

import jaxattn
from jaxattn.ablation.config import read_ablation
from jaxattn.cli.arguments import parse_overrides
from jaxattn.model.decoder import Model
from jaxattn.ops import hardware, record
from jaxattn.ops.attention import cudnn
from jaxattn.ops.attention import mosaic_mma as attention_mma
from jaxattn.ops.attention.gpu import host
from jaxattn.ops.recurrence import mosaic_mma as recurrence_mma
from jaxattn.retrofit import retrofit
from jaxattn.retrofit.api import Retrofit
from jaxattn.runtime.chips import CHIPS
from jaxattn.training import forecast, memory
from jaxattn.training.preflight import backend_choices
from jaxattn.training.trainer import Trainer
from jaxattn.tuning import first_run
from tests.training.tiny import ROOT, Crash, finish

KERNEL = "mosaic_gpu tile=128"


@pytest.fixture
def hopper(monkeypatch, pretended):
    """Hopper's own kernels on this CPU. A run stops before its first step, and raises the backends that it took."""

    def stop(trainer, *callbacks, **_):
        raise Crash([choice["backend"] for choice in trainer.backends])

    monkeypatch.setattr(hardware, "compute_capability", lambda: 9.0)
    monkeypatch.setattr(first_run, "_is_on_an_accelerator", lambda: True)
    monkeypatch.setattr(cudnn, "unsupported", lambda call: ["anything on a CPU"])
    for backend in (attention_mma, recurrence_mma):
        monkeypatch.setattr(backend, "unsupported", lambda call: ["anything in this test"])
    monkeypatch.setattr(Trainer, "run", stop)
    return pretended


def backends_of(tiny, out, *overrides, **keywords):
    """The run would take 1,000 s, unless the overrides have another budget."""
    budget = [] if any("steps" in each or "flops" in each for each in overrides) else ["train.seconds=1000"]
    with pytest.raises(Crash) as stop:
        jaxattn.train(
            "full", out, parse_overrides(tiny.overrides("model.dtype=bfloat16", *budget, *overrides)), **keywords
        )
    return stop.value.args[0]


def test_a_run_checks_its_kernel_once_and_then_takes_it(tiny, tmp_path, hopper):
    assert backends_of(tiny, tmp_path, tune=False) == ["xla"]
    assert backends_of(tiny, tmp_path, "model.backend=xla") == ["xla"] and not hopper.checked
    assert (
        backends_of(tiny, tmp_path)
        == backends_of(tiny, tmp_path, "model.heads=4", "model.kv_heads=2")
        == ["mosaic_gpu"]
    )
    assert hopper.checked == [("attention", KERNEL)] and not hopper.timed


@pytest.mark.parametrize("capability, rivals", [(8.9, []), (9.0, [KERNEL])])
def test_the_mma_kernels_are_checked_from_ampere_on_and_timed_against_hoppers(
    tiny, tmp_path, hopper, monkeypatch, capability, rivals
):
    monkeypatch.setattr(hardware, "compute_capability", lambda: capability)
    monkeypatch.setattr(attention_mma, "unsupported", host.unsupported)
    assert backends_of(tiny, tmp_path) == ["mosaic_gpu" if rivals else "mosaic_mma"]  # a tie goes to the first
    assert [label for _, label in hopper.checked] == [*rivals, "mosaic_mma tile=64"]
    assert len(hopper.timed) == 2 * len(rivals)


def test_a_run_that_would_end_sooner_skips_the_check(tiny, tmp_path, hopper):
    assert backends_of(tiny, tmp_path, "train.steps=100") == ["xla"] and not hopper.checked


def test_a_kernel_that_found_no_memory_is_tried_at_the_next_start_and_one_that_failed_is_not(tiny, tmp_path, hopper):
    hopper.failures = {KERNEL: MemoryError()}
    assert backends_of(tiny, tmp_path) == ["xla"]
    hopper.failures = dict.fromkeys([KERNEL, "mosaic_gpu tile=64"], RuntimeError("no such layout"))
    assert backends_of(tiny, tmp_path) == backends_of(tiny, tmp_path) == ["xla"]
    assert [label for _, label in hopper.checked] == [KERNEL, KERNEL, "mosaic_gpu tile=64"]


def test_a_cache_that_cannot_be_written_costs_no_kernel(tiny, tmp_path, hopper, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert backends_of(tiny, tmp_path / "run") == ["mosaic_gpu"] and record.read_all() == {}


def test_a_check_that_cannot_start_does_not_stop_the_run(tiny, tmp_path, hopper, monkeypatch, capsys):
    def refuse(*_, **__):
        raise OSError("too many open files")

    monkeypatch.setattr("jaxattn.tuning.tuner.as_compiled", refuse)
    assert backends_of(tiny, tmp_path) == ["xla"]
    assert "the kernels were not checked: too many open files" in capsys.readouterr().err


def test_the_check_is_at_the_batch_that_fits_a_device(tiny, tmp_path, hopper, monkeypatch):
    settings = "train.batch=32", "train.length=32", "model.mlp_width=8192"
    config = tiny.config(*settings, "model.dtype=bfloat16", "model.vocab_size=256")
    needed = sum(memory.MemoryEstimator(config).estimate(config.train.replace(micro_batches=4), 2))
    monkeypatch.setattr(memory, "estimator_here", memory.MemoryEstimator)
    monkeypatch.setattr(memory, "capacity", lambda devices: int(1.3 * needed))
    backends_of(tiny, tmp_path, *settings)
    assert [call["batch"] for call in hopper.calls] == [32 // 4 // 2]


def test_calls_share_a_check_only_as_far_as_they_share_kernels(tiny, hopper):
    """A batch of two is cut into pieces, and the two larger ones are not."""
    settings = "model.dtype=bfloat16", "model.vocab_size=256", "train.length=2048"
    configs = [tiny.config(*settings, f"train.batch={batch}", architecture="gated-deltanet") for batch in (64, 128, 2)]
    verdicts = first_run.check_kernels(lambda: forecast.Work(configs, 1000))
    assert sorted(label for _, label in hopper.checked) == ["mosaic_gpu in_pieces=False", "mosaic_gpu in_pieces=True"]
    with record.pinned(verdicts):
        choices = [backend_choices(config, Model.abstract(config), 2)[0] for config in configs]
    assert [choice["options"]["in_pieces"] for choice in choices] == [False, False, True]


@pytest.mark.parametrize(("seconds", "checks"), [(3, 0), (4, 2)])
def test_an_ablation_weighs_all_its_runs_against_one_check(tiny, tmp_path, hopper, monkeypatch, seconds, checks):
    """Two arms have two learning rates and a seed each, which is six runs."""
    monkeypatch.setattr(first_run, "SECONDS_A_CHECK", 20)
    monkeypatch.setattr(first_run, "threads_at_once", lambda: 2)
    overrides = ["model.dtype=bfloat16", "arms=full,window", "learning_rates=[0.01,0.02]", "seeds=1", "max_passes=none"]
    overrides = [
        each for each in tiny.overrides(f"train.seconds={seconds}", *overrides) if "learning_rate=" not in each
    ]
    with pytest.raises(Crash, match="mosaic_gpu" if checks else "xla"):
        jaxattn.ablate("catalogue", tmp_path / "out", parse_overrides(overrides))
    assert len(hopper.checked) == checks


def test_the_default_comparison_is_too_short_to_be_checked_even_on_an_l4(monkeypatch):
    monkeypatch.setattr(forecast, "chip_called", lambda kind: CHIPS["l4"])
    configs = read_ablation("default").run_configs
    assert sum(forecast.untuned_seconds(each.train.flops, each) for each in configs) < first_run.SECONDS_A_CHECK


def test_a_retrofit_checks_its_new_mixers_on_one_sequence(tiny, tmp_path, hopper, monkeypatch):
    def stop(job):
        raise Crash

    stored = ROOT / "tests/stored/format-1"
    monkeypatch.setattr(hardware, "has_bfloat16", lambda: True)
    monkeypatch.setattr(forecast, "_USUAL_PEAK", 1)
    monkeypatch.setattr(Retrofit, "warm_up", stop)
    with pytest.raises(Crash):
        retrofit(stored / "run/checkpoints/2", tmp_path / "out", stored / "text.jsonl", to="gated-deltanet")
    assert [(call["op"], call["batch"]) for call in hopper.calls] == [("delta_rule", 1)]


@pytest.mark.slow
def test_a_run_says_where_it_is_and_keeps_what_it_compiles(tiny, tmp_path):
    environment = {"XDG_CACHE_HOME": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": ""}
    program = "-c", "import jax, jaxattn.cli; jax.config.update('jax_compilation_cache_dir', None); jaxattn.cli.main()"
    _, errors = finish(tiny.start(tmp_path / "run", program=(*program, "train"), **environment))
    assert "run: on 2 x cpu, in float32\nrun: 1 x global: attention on xla" in errors
    assert any((tmp_path / "jaxattn/compiled").glob("*step*"))


TINY_CATALOGUE = [
    "model={width: 64, heads: 1, kv_heads: 1, head_dim: 64, mlp_width: 256, window: 8, top_k: 8, canon_taps: 0}",
    "train={length: 32, batch: 1, steps: 2, dense_fraction: 0.5, evaluations: 1, eval_tokens: 32, needle: false}",
    *("model.tie_embeddings=false", "model.embedding_multiplier=1"),  # so that it starts by guessing
    *("model.dtype=bfloat16", "learning_rates=[0.003]", "seeds=1"),
]
TWO_LAYERS = "model.depth=2", "arms.local-global.pattern=[local, global]", "arms.kimi-linear.pattern=[delta, latent]"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="the GPU interpreter needs JAX 0.12.1")
@pytest.mark.parametrize(
    ("process", "arms", "layers"),
    [
        # Between them these arms have every kernel of the catalogue, each in one layer.
        ("fresh", ["local-global", "kimi-linear"], TWO_LAYERS),
        ("used", ["mamba2", "gated-deltanet", "dsa"], ["model.depth=1"]),
    ],
    ids=["fresh", "used"],
)
def test_the_catalogue_trains_on_books_with_checked_kernels(books, tmp_path, process, arms, layers):
    command = [sys.executable, "-m", "tests.tuning.rehearsal", process, "ablate", "catalogue"]
    command += ["--out", tmp_path / "out", f"arms={','.join(arms)}", *layers]
    command += [*TINY_CATALOGUE, f"data.source={books / 'valid'}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("Checking the kernels") == 1 and "with the ops on mosaic_gpu." in run.stdout

    runs = json.loads((tmp_path / "out/results.json").read_text())["runs"]
    assert sorted(each["name"] for each in runs) == sorted(arms)
    used = {(choice["backend"], choice["reason"]) for each in runs for choice in each["backends"]}
    assert used == {("mosaic_gpu", "checked on this chip")}
    assert all(each["bits_per_byte"] < 8.5 for each in runs)  # two steps from guessing, which is 8
