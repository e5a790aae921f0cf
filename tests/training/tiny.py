"""A run small enough to train many times over."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

from jaxattn.cli.arguments import parse_overrides
from jaxattn.config.presets import BUDGETS
from jaxattn.config.run import read_run_config
from jaxattn.data.corpus import load_corpus
from jaxattn.model.devices import Devices
from jaxattn.training.metrics import read_metrics
from jaxattn.training.trainer import Trainer

ROOT = Path(__file__).parents[2]
STEPS = 6
SETTINGS = [
    *("model.width=16", "model.depth=1", "model.heads=2", "model.head_dim=8", "model.mlp_width=32"),
    *("model.window=4", "model.top_k=4", "train.length=16", "train.batch=4", "train.learning_rate=0.01"),
    *("train.checkpoint_every=2", "train.evaluations=2", "train.eval_tokens=64", "data.held_out=0.1"),
]


def write_documents(path, seed=0):
    """Of many lengths, so that rows hold several and steps differ in cost."""
    random, words = np.random.RandomState(seed), ["the", "cat", "sat", "on", "a", "mat"]
    texts = (" ".join(random.choice(words, random.randint(1, 12))) for _ in range(120))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


class Tiny:
    def __init__(self, folder):
        self.data = [f"data.source={write_documents(folder / 'text.jsonl')}", f"data.cache_dir={folder / 'cache'}"]
        self.compile_cache = folder / "compiled"

    def overrides(self, *more):
        budgeted = any(override.startswith(tuple(f"train.{key}=" for key in BUDGETS)) for override in more)
        return [*SETTINGS, *self.data, *([] if budgeted else [f"train.steps={STEPS}"]), *more]

    def config(self, *overrides, architecture="full"):
        return read_run_config(architecture, parse_overrides(self.overrides(*overrides)))

    def trainer(self, out, *overrides, architecture="full", devices=2):
        config = self.config(*overrides, architecture=architecture)
        devices = Devices(jax.devices()[:devices] if isinstance(devices, int) else devices)
        return Trainer(config, load_corpus(config.all_data), out, devices)

    def start(self, out, *arguments, architecture="full", devices=2, program=("-m", "jaxattn", "train"), **environment):
        """The command, in a process of its own."""
        environment = os.environ | {
            "PYTHONPATH": str(ROOT),
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(devices),
            "JAX_COMPILATION_CACHE_DIR": os.environ.get("JAX_COMPILATION_CACHE_DIR", str(self.compile_cache)),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            **environment,
        }
        command = [sys.executable, *program, architecture, "--out", str(out), *self.overrides(*arguments)]
        return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process, status=0, timeout=280):
    """What it wrote to standard output and standard error."""
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output, errors


class Crash(Exception):
    pass


def crash_after(step):
    def on_step(line):
        if line["step"] == step:
            raise Crash

    return on_step


def signal_once(number):
    """A callback that raises the signal at the first line that it gets."""
    left = [number]
    return lambda line: left and signal.raise_signal(left.pop())


def timeless(values):
    kept = {name: value for name, value in values.items() if "second" not in name}
    return kept | ({"stages": list(map(timeless, kept["stages"]))} if "stages" in kept else {})


def log_of(folder):
    return [timeless(line) for line in read_metrics(folder)]


def losses_of(folder):
    return [line["loss"] for line in read_metrics(folder)]


def final_state(folder):
    """The checksums of every array in the last checkpoint, the optimiser's too."""
    last = max((path for path in (folder / "checkpoints").iterdir() if path.name.isdigit()), key=lambda p: int(p.name))
    return last.name, json.loads((last / "checksums" / "metadata").read_bytes())


def assert_same_run(folder, expected):
    assert log_of(folder) == log_of(expected)
    assert final_state(folder) == final_state(expected)
    results = [timeless(json.loads((each / "result.json").read_bytes())) for each in (folder, expected)]
    assert results[0] == results[1]


def assert_same_curve(folder, expected):
    for name in ("tokens", "flops", "loss", "gradient_norm", "weight_norm", "validation_loss"):
        found, wanted = ([line[name] for line in read_metrics(each) if name in line] for each in (folder, expected))
        np.testing.assert_allclose(found, wanted, rtol=2e-4, err_msg=name)


def saved_steps(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def wait_until(condition, *processes):
    deadline = time.monotonic() + 280
    while not condition():
        assert time.monotonic() < deadline
        for process in processes:
            assert process.poll() is None, process.communicate()[1]
        time.sleep(0.002)
