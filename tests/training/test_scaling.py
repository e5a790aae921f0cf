"""More devices and more hosts give the run that one device gives."""

import contextlib
import os
import re
import shutil
import signal
import socket

import chex
import jax
import pytest

from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.model.devices import Devices
from jaxattn.training.metrics import read_metrics
from jaxattn.training.step import TrainStep
from tests.training.tiny import (
    Crash,
    assert_same_curve,
    assert_same_run,
    crash_after,
    finish,
    saved_steps,
    wait_until,
    write_documents,
)

SHARDED = "train.shard_weights=true"


@pytest.mark.slow
def test_a_run_moves_between_one_device_and_sharded_weights_on_two(tiny, unbroken, tmp_path):
    with pytest.raises(Crash):
        (sharded := tiny.trainer(tmp_path, SHARDED)).run(crash_after(3))
    with pytest.raises(Crash):
        tiny.trainer(tmp_path, devices=1).run(crash_after(5))
    sharded.run()
    assert_same_curve(tmp_path, unbroken)


@pytest.mark.slow
def test_weights_and_moments_start_sharded_with_the_same_values(tiny):
    def start(*overrides):
        config = tiny.config("model.vocab_size=256", *overrides, architecture="gated-deltanet")
        return TrainStep(config, Devices(jax.devices()[:2])).start(7)

    state = start(SHARDED)
    assert all(x.addressable_data(0).size * 2 == x.size for x in jax.tree.leaves(state) if x.ndim > 1)
    chex.assert_trees_all_close(state, start(), rtol=1e-5)


@pytest.mark.slow
def test_the_step_gathers_weights_a_block_at_a_time_and_never_the_batch(tiny):
    config = tiny.config("model.vocab_size=256", "train.length=23", SHARDED, "train.remat=true")
    train_step = TrainStep(config, Devices(jax.devices()[:2]))
    program = train_step.compiled("train").as_text()
    exchanged = re.findall(r"= (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)\(", program)
    assert not [shape for shape, _ in exchanged if re.search(r"\b(23|46|92)\b", shape)]

    # A block's matrices are gathered again for the backward pass, so they were not held since the forward one.
    traced = train_step.lower("train").as_text()
    matrices = [name for name, weight in train_step.model.weights().items() if weight.ndim > 1]
    assert traced.count("stablehlo.reduce_scatter") == len(matrices)
    assert traced.count("stablehlo.all_gather") == len(matrices) + sum("blocks." in name for name in matrices)


# The command, with the CPU's collectives kept on loopback, and a host's reads of training rows counted. It checks
# its kernels as on an accelerator, and finds none.
ON_LOOPBACK = """
import functools, sys
from jax._src.lib import _jax
from jaxattn import cli
from jaxattn.training.plan import Stage
from jaxattn.tuning import first_run

def prove_kernels(*arguments):
    print("checking the kernels", file=sys.stderr)
    return {}

def counted(*arguments, batch=Stage.batch):
    print("rows read:", len((rows := batch(*arguments)).inputs), file=sys.stderr)
    return rows

_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
Stage.batch = counted
first_run._is_on_an_accelerator = lambda: True
first_run.prove_kernels = prove_kernels
cli.main()
"""
ON_TWO_HOSTS = "train.batch=7", SHARDED  # the last device has only padding


@pytest.fixture
def two_hosts(tiny, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def start(out, *overrides, of_the_second=(), command=("train", "full")):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        options = *ON_TWO_HOSTS, *overrides, "--coordinator", address, "--hosts", "2", "--host"
        keywords = {
            "devices": 4,
            "program": ["-c", ON_LOOPBACK, command[0]],
            "architecture": command[1],
            "JAX_COORDINATOR_BIND_ADDRESS": address,
        }
        keywords["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # with it, JAX's hosts on CPUs can hang in an all-reduce
        processes = [tiny.start(out, *options, str(host), *of_the_second * host, **keywords) for host in range(2)]
        for process in processes:
            stack.callback(process.kill)
        return processes

    with contextlib.ExitStack() as stack:
        yield start


@contextlib.contextmanager
def frozen(processes):
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    for process in processes:
        os.waitpid(process.pid, os.WUNTRACED)
    yield
    for process in processes:
        process.send_signal(signal.SIGCONT)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_two_hosts_give_the_curve_of_one_and_survive_a_kill(tiny, two_hosts, tmp_path):
    whole, killed, steps = tmp_path / "whole", tmp_path / "killed", "train.steps=12"
    processes = two_hosts(whole, steps)
    wait_until(lambda: len(read_metrics(whole)) >= 5, *processes)
    with frozen(processes):
        shutil.copytree(whole, killed)  # which is what a kill would leave now
    (first, first_errors), (second, second_errors) = map(finish, processes)
    tiny.trainer(tmp_path / "one", "train.batch=7", steps, devices=1).run()
    assert_same_curve(whole, tmp_path / "one")
    assert RunFolder(whole).record().devices == "8 x cpu"
    assert "bits_per_byte" in first and "bits_per_byte" not in second
    assert "checking the kernels" in first_errors and "checking the kernels" not in second_errors
    assert len(list((whole / "tensorboard").iterdir())) == 1
    assert [set(re.findall(r"rows read: (\d)", text)) for text in (first_errors, second_errors)] == [{"4"}, {"3"}]

    assert RunFolder(killed).result() is None
    list(map(finish, two_hosts(killed, steps)))
    assert_same_run(killed, whole)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_run_moves_from_one_host_to_two_and_back(tiny, two_hosts, tmp_path):
    def on_one(out):
        return tiny.trainer(out, "train.batch=7", "train.steps=24", devices=1)

    (whole := on_one(tmp_path / "whole")).run()
    with pytest.raises(Crash):
        on_one(out := tmp_path / "moved").run(crash_after(3))
    processes = two_hosts(out, "train.steps=24")
    wait_until(lambda: len(read_metrics(out)) >= 5, *processes)
    processes[1].terminate()  # the first host hears of it only from the second
    for process in processes:
        finish(process, 128 + signal.SIGTERM)
    assert 5 <= max(map(int, saved_steps(out))) == len(read_metrics(out)) < 24
    on_one(out).run()
    assert_same_curve(out, whole.folder.path)


@pytest.mark.slow
def test_hosts_with_different_data_are_refused_with_the_difference(two_hosts, tmp_path):
    other = f"data.source={write_documents(tmp_path / 'other.jsonl', seed=1)}", "train.seed=3"
    for process in two_hosts(tmp_path / "run", of_the_second=other):
        _, errors = finish(process, 2)
        assert "train.seed is 0 and 3; the train data differs" in errors
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_two_hosts_train_each_arm_of_an_ablation_together(two_hosts, tmp_path):
    protocol = "arms=full,window", "train.needle=false", "recall=false", "data.tokenizer=bytes"
    (first, first_errors), (second, second_errors) = map(
        finish, two_hosts(tmp_path, *protocol, command=("ablate", "default"))
    )
    assert [errors.count("checking the kernels") for errors in (first_errors, second_errors)] == [1, 0]
    assert "bits/byte" in first and "bits/byte" not in second
    assert [RunFolder(tmp_path / arm).record().devices for arm in ("full", "window")] == ["8 x cpu"] * 2
