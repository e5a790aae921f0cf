"""`jaxattn train` as a process of its own, and what may befall one."""

import os
import random
import re
import signal
import time

import pytest

from jaxattn import cli
from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.training.metrics import read_metrics
from tests.training.tiny import ROOT, assert_same_run, finish, saved_steps, signal_once, wait_until


def test_the_command_trains_and_prints_the_result(tiny, unbroken, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(["train", "full", "--out", str(tmp_path), *tiny.overrides()])
    assert stop.value.code == 0
    assert_same_run(tmp_path, unbroken)
    shown = dict(line.split() for line in capsys.readouterr().out.splitlines())
    assert float(shown["bits_per_byte"]) == pytest.approx(RunFolder(unbroken).result()["bits_per_byte"], rel=1e-4)


def test_a_stored_config_gives_the_same_run(unbroken, tmp_path):
    with pytest.raises(SystemExit):
        cli.main(["train", str(unbroken / "config.yaml"), "--out", str(tmp_path)])
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("override", "out", "message"),
    [("train.step=3", "run", "did you mean 'train.steps'"), ("train.seed=0", "ftp://run", "starts with gs://")],
)
def test_a_mistake_gets_one_line_and_writes_nothing(tiny, tmp_path, monkeypatch, capsys, override, out, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        cli.main(["train", "full", "--out", out, *tiny.overrides(override)])
    assert stop.value.code == 2 and not list(tmp_path.iterdir())
    assert message in capsys.readouterr().err.splitlines()[-1]


def kill_at_random(process, folder, chance, moment):
    """While it starts, while it saves, or at any point of its steps."""
    began = time.time_ns()

    def touched(pattern):
        try:
            return any(path.stat().st_mtime_ns > began for path in folder.glob(pattern))
        except FileNotFoundError:
            return True

    signs = {"start": ("config.yaml", 0.02), "save": ("checkpoints/*tmp", 0.05), "any": ("*.jsonl", 0.6)}
    pattern, delay = signs[moment]
    wait_until(lambda: touched(pattern), process)
    time.sleep(chance.uniform(0, delay))
    while moment == "save":  # frozen, it can't finish the save between this look and the kill
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if touched(pattern):
            break
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: touched(pattern), process)
    process.kill()
    finish(process, -signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(tiny, finished, tmp_path):
    kills = 4  # one at each of the moments below
    settings = f"train.steps={15 * kills}", "train.checkpoint_every=1"
    tiny.trainer(tmp_path / "whole", settings[0], "train.checkpoint_every=1000").run()
    out, chance = tmp_path / "killed", random.Random(kills)
    for kill in range(kills):
        process = tiny.start(out, *settings, program=[str(ROOT / "train.py")])
        kill_at_random(process, out, chance, moment := ["save", "any", "start", "any"][kill % 4])
        assert moment != "save" or any(out.glob("checkpoints/*tmp"))
    tiny.trainer(out, settings[0], "train.checkpoint_every=1000").run()
    assert_same_run(out, tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_first(tiny, tmp_path, number):
    process = tiny.start(tmp_path, "train.steps=1000000", "train.checkpoint_every=1000000")
    wait_until(lambda: read_metrics(tmp_path), process)
    process.send_signal(number)
    errors = finish(process, 128 + number)[1]
    assert saved_steps(tmp_path) == [str(len(read_metrics(tmp_path)))]
    assert "the same command resumes" in errors and "Traceback" not in errors


@pytest.mark.slow
def test_a_write_that_the_system_refuses_ends_the_run_and_loses_nothing(tiny, unbroken, tmp_path):
    """A limit on the size of files lets the logs through, and stops a checkpoint as a full disk would."""
    with pytest.raises(KeyboardInterrupt):
        tiny.trainer(tmp_path).run(signal_once(signal.SIGINT))
    limited = (
        "import resource, jaxattn.cli; resource.setrlimit(resource.RLIMIT_FSIZE, (10000,) * 2); jaxattn.cli.main()"
    )
    process = tiny.start(tmp_path, program=["-c", limited, "train"], JAX_ENABLE_COMPILATION_CACHE="false")
    errors = finish(process, 1)[1]
    assert "Event loop is closed" not in errors
    assert re.search("^error: saving a checkpoint .* failed; earlier ones are whole", errors, re.M)
    assert RunFolder(tmp_path).load_model()[1] == 2
    tiny.trainer(tmp_path).run()
    assert_same_run(tmp_path, unbroken)
