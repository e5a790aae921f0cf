"""What is refused, or warned of, before anything is compiled or written."""

import jax
import pytest

from jaxattn.errors import InputError
from jaxattn.model.devices import Devices
from jaxattn.ops import hardware
from jaxattn.runtime import hosts
from jaxattn.training import memory, preflight
from jaxattn.training.step import TrainStep

on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="describes a machine without an accelerator")


@pytest.mark.parametrize(("architecture", "key"), [("window", "window"), ("dsa", "top_k")])
def test_a_span_that_covers_the_row_gets_a_warning(tiny, tmp_path, architecture, key):
    def warnings(span):
        return tiny.trainer(tmp_path, f"model.{key}={span}", architecture=architecture).warnings

    assert warnings(16) == [f"{key}=16 covers all of train.length=16, so it is just full attention"]
    assert "hardly matters" in warnings(15)[0]
    assert warnings(4) == []


@on_a_cpu
@pytest.mark.parametrize(
    ("override", "needed"),
    [("model.backend=mosaic_gpu", "a Hopper GPU"), ("mixers.global.backend=cudnn", "an NVIDIA GPU")],
)
def test_a_backend_without_its_hardware_is_refused(tiny, tmp_path, override, needed):
    with pytest.raises(InputError, match=f"^{override} needs {needed}.*, but the device here is cpu; use auto$"):
        tiny.trainer(tmp_path, override)


def test_a_backend_that_cannot_run_a_mixer_is_refused(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "compute_capability", lambda: 9.0)
    with pytest.raises(InputError, match=r"mixer 'global': the mosaic_gpu backend .*float32 inputs"):
        tiny.trainer(tmp_path, "model.backend=mosaic_gpu")


@on_a_cpu
def test_the_backend_log_has_a_line_for_each_mixer(tiny, tmp_path):
    hybrid = tiny.trainer(tmp_path, "model.depth=4", architecture="deltanet-hybrid")
    assert preflight.backend_summary(hybrid.backends) == [
        "3 x delta: delta_rule on xla",
        "1 x global: attention on xla",
    ]
    assert len(preflight.backend_summary(tiny.trainer(tmp_path, architecture="dsa").backends)) == 1


@pytest.mark.parametrize(
    ("override", "remedy"),
    [
        ("model.mlp_width=1000000000", "model.depth, or set train.shard_weights=true"),
        ("model.width=1000000000", "lower model.width"),
        (
            "train.length=16000000 train.batch=1000",
            "train.length, or raise train.micro_batches, or set train.remat=true",
        ),
    ],
)
def test_a_run_too_large_for_the_device_is_refused(tiny, tmp_path, override, remedy):
    with pytest.raises(InputError, match=f"needs about .* on each chip.*{remedy}"):
        tiny.trainer(tmp_path, *override.split())


@pytest.mark.parametrize("key", ["model.depth", "model.heads", "train.length", "train.batch", "train.steps"])
def test_an_absurd_size_is_refused_before_anything_is_built(tiny, key):
    with pytest.raises(InputError, match=f"{key} can't be .* less than"):
        tiny.config(f"{key}={100_000 if key == 'model.depth' else 10**12}")


def test_the_compilers_count_is_checked_before_the_run_is_recorded(tiny, finished, tmp_path, monkeypatch):
    trainer = tiny.trainer(tmp_path)
    monkeypatch.setattr(memory, "capacity", lambda devices: 1000)
    with pytest.raises(InputError, match="needs about"):
        trainer.run()
    assert not trainer.folder.exists  # so a smaller run may take its place


@pytest.mark.slow
@pytest.mark.optimised
@on_a_cpu
@pytest.mark.parametrize(
    "overrides",
    [
        ["train.length=512"],
        ["train.length=512", "train.remat=true"],
        ["model.width=512", "model.mlp_width=2048", "train.shard_weights=true"],
    ],
    ids=str,
)
def test_on_a_cpu_the_estimate_of_a_step_is_within_a_third_of_the_compilers_count(tiny, overrides):
    size = ["model.vocab_size=256", "model.depth=3", "model.width=128", "model.mlp_width=512"]
    config, devices = tiny.config(*size, *overrides), Devices()
    counted = TrainStep(config, devices).compiled("train").memory_analysis()
    estimate = memory.CpuMemoryEstimator(config).estimate(config.train, 2)
    on_two_devices = 2 * (counted.argument_size_in_bytes + counted.temp_size_in_bytes)
    assert estimate.state + estimate.activations == pytest.approx(on_two_devices, rel=1 / 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, 2, 0), "need --coordinator"),
        (("127.0.0.1", 2, 0), "ADDRESS:PORT"),
        (("127.0.0.1:1", None, 0), "needs --hosts"),
        (("127.0.0.1:1", 2, 2), "one less"),
    ],
)
def test_wrong_options_for_many_hosts_are_refused(arguments, message, monkeypatch):
    monkeypatch.delattr(jax.distributed, "initialize")
    with pytest.raises(InputError, match=message):
        hosts.connect(*arguments)


def test_a_cluster_is_detected_only_when_asked_for(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *arguments, **keywords: calls.append(keywords))
    hosts.connect(None, None, None)
    hosts.connect("127.0.0.1:1", 2, 1)
    hosts.connect("auto", None, None)
    assert [call.get("cluster_detection_method") for call in calls] == ["deactivate", None]
