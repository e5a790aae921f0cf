"""Dry runs, and the ways to save memory that a run chooses."""

import os
import re
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import jaxattn
from benchmarks.gpus import absent_devices
from benchmarks.memory import config_of
from jaxattn.cli.arguments import parse_overrides
from jaxattn.config.run import read_run_config
from jaxattn.errors import InputError
from jaxattn.model.decoder import Model
from jaxattn.model.devices import Devices
from jaxattn.ops import hardware, record
from jaxattn.runtime.chips import CHIPS, read_chip
from jaxattn.training import memory, preflight
from jaxattn.training.step import TrainStep
from tests.chips import compile_step_for_h100
from tests.training.tiny import ROOT

LARGE = {"size": "350m", "model": {"vocab_size": 32000, "dtype": "bfloat16"}}


def planned(tiny, tmp_path, *overrides, **machine):
    return jaxattn.train("full", tmp_path / "run", parse_overrides(tiny.overrides(*overrides)), dry_run=True, **machine)


def test_hours_are_at_a_share_of_the_peak_and_nothing_is_written(tiny, tmp_path):
    plan = planned(tiny, tmp_path, "train.flops=1e9", chip="h100", chips=2)
    assert plan["hours"] == pytest.approx(1e9 / (2 * 0.35 * 989e12) / 3600) and plan["machine"] == "2 x h100"
    assert plan["steps"] == tiny.trainer(tmp_path, "train.flops=1e9").plan.steps and not (tmp_path / "run").exists()


def test_a_card_is_planned_for_in_a_type_that_it_has_and_at_that_types_peak(tiny, tmp_path):
    def peak(chip, *overrides):
        return 1e9 / (0.35 * 3600 * planned(tiny, tmp_path, "train.flops=1e9", *overrides, chip=chip)["hours"])

    assert [peak("t4"), peak("t4", "model.dtype=bfloat16")] == pytest.approx([8.1e12] * 2)
    assert [peak("a100"), peak("a100", "model.dtype=float32")] == pytest.approx([312e12, 156e12])
    t4, l4 = (jaxattn.cost("full", chip=chip)["weight_bytes"] for chip in ("t4", "l4"))
    assert t4 == 2 * l4


@pytest.mark.parametrize(
    ("platform", "capability", "dtype"),
    [("gpu", 7.0, "float32"), ("gpu", 7.5, "float32"), ("gpu", 8.0, "bfloat16"), ("tpu", None, "bfloat16")],
)
def test_auto_is_bfloat16_only_where_the_chip_multiplies_in_it(monkeypatch, platform, capability, dtype):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(hardware, "compute_capability", lambda: capability)
    assert read_run_config("full").model.compute_dtype == dtype


def test_hours_take_the_ops_times_from_a_record_of_that_chip(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config = tiny.config("model.dtype=bfloat16", "model.vocab_size=256")
    ((choice,),) = preflight.op_calls(config, Model.abstract(config), 2).values()
    timed = record.Candidate("cudnn", {}, ok=True, seconds=3600, timed_size=record.size_of(choice.call))
    record.write(record.folder_of({"chip": "NVIDIA H100 80GB HBM3"}), choice.call, [timed])
    plan = planned(tiny, tmp_path, chip="h100")
    assert plan["hours"] == pytest.approx(6 * 4 / 2) and plan["stages"][0]["hours_from"] == "tune"
    assert planned(tiny, tmp_path, chip="a100")["stages"][0]["hours_from"] == "peak"


@pytest.mark.parametrize(
    ("train", "chosen"),
    [
        ({"batch": 8}, {}),
        ({}, {"micro_batches"}),
        ({"length": 65536, "batch": 8}, {"remat"}),
        ({"raise_to_fit": ["remat", "shard_weights", "sequence_shards"]}, {"remat"}),
        ({"length": 1 << 20, "batch": 1}, {"remat", "sequence_shards"}),
    ],
)
def test_the_cheapest_ways_that_fit_are_chosen_among_the_keys_not_given(train, chosen):
    config = read_run_config(LARGE, {"train": train})
    estimator, limit = memory.MemoryEstimator(config), CHIPS["h100"].training_memory
    fitted = estimator.fitted(config, 8, limit).train
    assert {key for key, value in fitted if value != getattr(config.train, key)} - {"shard_weights"} == set(chosen)
    assert sum(estimator.estimate(fitted, 8)) <= limit


def test_a_choice_leaves_room_for_the_estimates_error(tiny):
    config = tiny.config("model.vocab_size=256", "train.batch=16")
    needed = sum(memory.MemoryEstimator(config).estimate(config.train, 2))
    assert memory.MemoryEstimator(config).fitted(config, 2, needed).train.micro_batches > 1


def test_what_cannot_fit_is_refused(tiny, tmp_path):
    assert "needs about" in planned(tiny, tmp_path, "model.mlp_width=100000000", chip="t4")["refusal"]


on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator's memory is not the process's")


@on_a_cpu
def test_on_a_cpu_every_device_adds_its_copy_of_the_optimisers_state(tiny, tmp_path):
    def memory_bytes(**keywords):
        plan = planned(tiny, tmp_path, "model.width=2048", "model.mlp_width=8192", **keywords)
        return plan["stages"][0]["memory_bytes"] / (4 * plan["parameters"])

    # In units of the weights: a device has those, their gradients, their updates and the moments.
    assert memory_bytes(chips=4) - memory_bytes(chips=3) == pytest.approx(5, abs=0.1)
    assert memory_bytes(chips=4) - memory_bytes(chips=4, optimizer=optax.sgd) == pytest.approx(4 * 2, abs=0.1)


# Unlike `ru_maxrss`, VmHWM doesn't start from that of the parent. Each core would add a thread to the compiler.
WITH_ITS_PEAK = """
import atexit, os, pathlib
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
import jaxattn.cli
jaxattn.cli.main()
"""


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@on_a_cpu
def test_on_a_cpu_the_estimate_is_within_a_quarter_of_a_fine_tunings_peak(tiny, tmp_path):
    """With 25M parameters on two devices, the arrays are two thirds of the peak."""
    tiny.trainer(tmp_path / "base", "model.width=1024", "model.mlp_width=4096", "model.depth=2", "train.steps=1").run()
    plan = jaxattn.train(str(tmp_path / "base"), tmp_path / "tuned", {"train.steps": 3}, dry_run=True)
    command = [sys.executable, "-c", WITH_ITS_PEAK, "train", tmp_path / "base", "--out", tmp_path / "tuned"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PJRT_NPROC": "2", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    run = subprocess.run([*command, "train.steps=3"], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    peak = int(re.search(r"VmHWM:\s+(\d+) kB", run.stdout)[1]) << 10
    assert plan["stages"][0]["memory_bytes"] == pytest.approx(peak, rel=0.25)


def test_a_chip_is_found_by_name_number_or_device():
    assert read_chip("H100") is CHIPS["h100"] and read_chip("80,3350")[1:4] == (80e9, 3350e9, None)
    kinds = {"NVIDIA L40S": "l40s", "NVIDIA L4": "l4", "NVIDIA A100-SXM4-40GB": "a100-40gb", "TPU v5 lite": "v5e"}
    for kind, name in (kinds | {"TPU v5": "v5p", "Tesla T4": "t4"}).items():
        assert [chip.name for chip in CHIPS.values() if chip.is_called(kind)] == [name]
    for wrong in ("h10", "80", "80,-1", "nan,1"):
        with pytest.raises(InputError, match="80,3350"):
            read_chip(wrong)


def estimated_and_counted(config):
    built = compile_step_for_h100(TrainStep(config, Devices(absent_devices("h100")))).memory_analysis()
    estimate = memory.MemoryEstimator(config).estimate(config.train, 1)
    return sum(estimate), built.argument_size_in_bytes + built.temp_size_in_bytes


@pytest.mark.h100
@pytest.mark.parametrize(("architecture", "shape"), [("full", "32K"), ("deltanet-hybrid", "2K")])
def test_the_estimate_is_within_a_fifth_of_the_compilers_count(architecture, shape):
    """With 4 layers. `benchmarks.memory` builds all 24, which takes minutes for each."""
    estimated, counted = estimated_and_counted(config_of(architecture, shape, depth=4))
    assert estimated == pytest.approx(counted, rel=0.2)


@pytest.mark.h100
@pytest.mark.timeout(900)
@pytest.mark.parametrize("architecture", ["full", "dsa"])
def test_with_recomputation_a_layer_adds_only_its_weights_and_its_input(architecture):
    """XLA may also make each layer's zeros at the start of the step, and leave each indexer's loss for its end."""

    def sizes(depth):
        config = config_of(architecture, "2K", depth)
        return estimated_and_counted(config.with_train(batch=16, remat=True))

    estimated, counted = np.subtract(sizes(2), sizes(1))
    assert counted < 1.2 * estimated
