"""`jaxattn ablate` with the real trainer."""

import json
import subprocess
import sys

import pytest

from jaxattn.cli import main
from jaxattn.training.metrics import read_metrics
from jaxattn.training.trainer import Trainer


def ablate(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["ablate", *map(str, arguments)])
    return stop.value.code


def results_in(out):
    return json.loads((out / "results.json").read_text())


def test_it_ranks_reports_and_resumes(tiny, tmp_path, capsys, monkeypatch):
    command = [
        *tiny,
        "train.optimizer=adamw",
        "model.tie_embeddings=false",
        "arms=full,window",
        "train.checkpoint_every=2",
        "--out",
        tmp_path,
    ]
    run, steps = Trainer.run, []

    def stopped_once(trainer, on_line, caption):
        def step(line):
            steps.append((trainer.folder.path.name, line["step"]))
            if steps[-1] == ("window", 3) and steps.count(steps[-1]) == 1:
                raise KeyboardInterrupt

        return run(trainer, step)

    monkeypatch.setattr(Trainer, "run", stopped_once)
    assert ablate(*command) == 130 and not (tmp_path / "results.json").exists()
    stop = len(steps)
    assert ablate(*command) == 0 and steps[stop] == ("window", 3)

    results, shown = results_in(tmp_path), capsys.readouterr().out
    first, second = results["runs"]
    assert results["format_version"] == 1 and first["bits_per_byte"] <= second["bits_per_byte"] < 7
    assert "One seed and one learning rate an arm" in shown and "128K" in shown
    header, _, *rows = shown.split("\n\n")[1].splitlines()
    assert header.split() == [
        "arm",
        "bits/byte",
        "far",
        "gain",
        "parameters",
        "tokens",
        "tokens/s",
        "cached",
        "read/token",
    ]
    for each, row in zip(results["runs"], rows, strict=True):
        last = read_metrics(tmp_path / each["name"])[-1]
        assert (each["seed"], each["learning_rate"], each["tokens"]) == (0, 0.01, last["tokens"])
        assert each["flops"] == last["flops"] == pytest.approx(2e7, rel=0.005)
        assert row.split()[:2] == [each["name"], f"{each['bits_per_byte']:.3f}"] and f"{each['parameters']:,}" in row
        # A key and a value of 8 two-byte entries, for each token kept, and the Canon layer's last 3 inputs.
        assert each["cache_bytes"] == 3 * 32 + 32 * {"full": 131_072, "window": 8}[each["name"]]
    assert "Loss against FLOPs" in (tmp_path / "report.html").read_text()

    monkeypatch.setattr("jaxattn.ablation.outputs.render_report", lambda *_: ("<title>jaxattn: ", {}))
    stop = len(steps)
    assert ablate(*command) == 0 and len(steps) == stop and results_in(tmp_path) == results


def test_a_mistake_is_one_line_and_writes_nothing(tmp_path, capsys):
    assert ablate("defalt", "--out", tmp_path / "out") == 2 and not (tmp_path / "out").exists()
    assert capsys.readouterr().err == "error: unknown ablation 'defalt'; did you mean 'default'?\n"


@pytest.mark.slow
def test_an_arm_that_diverges_is_reported_and_the_rest_go_on(tiny, tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("arms: {wild: {architecture: full, learning_rates: [1e30]}, full: }")
    assert ablate(tmp_path / "a.yaml", *tiny, "--out", tmp_path / "out") == 1
    assert "wild (learning rate 1e+30, seed 0) diverged" in capsys.readouterr().out
    assert [run["name"] for run in results_in(tmp_path / "out")["runs"]] == ["full"]


@pytest.mark.slow
def test_a_task_with_a_sweep_seeds_and_a_budget_of_tokens(tiny, tmp_path):
    task = "data.source=mqar", "data.task={pairs: 4, vocab_size: 256}", "train.flops=null", "train.tokens=1000"
    assert ablate(*tiny, *task, "arms=full", "learning_rates=1e-3,1e-2", "seeds=2", "--out", tmp_path) == 0
    results = results_in(tmp_path)
    assert [(run["stage"], run["seed"]) for run in results["runs"]] == [("final", 1), ("final", 2), *[("sweep", 0)] * 2]
    assert all(run["tokens"] == pytest.approx(1000, rel=0.005) and run["accuracy"] < 0.5 for run in results["runs"])
    assert "Accuracy against cache bytes" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_budget_of_seconds(tiny, tmp_path, capsys):
    command = *tiny, "arms=full", "train.flops=null", "train.seconds=1", "--out", tmp_path
    assert ablate(*command) == 0 and "seconds an arm (so not equal FLOPs)" in capsys.readouterr().out
    (run,) = results_in(tmp_path)["runs"]
    assert ablate(*command, "seeds=3", "--dry-run") == 0 and run["steps"] == len(read_metrics(tmp_path / "full"))
    assert "2 of 3 runs to do, 2 seconds of training in all" in capsys.readouterr().out


@pytest.mark.slow
def test_an_arm_too_large_for_the_device_is_reported(tiny, tmp_path, capsys):
    grid = "grid.model.width=100000000,16"
    assert ablate(*tiny, "arms=full", "train.flops=null", "train.steps=2", grid, "--out", tmp_path) == 1
    assert "full at width=100000000 (learning rate 0.01, seed 0) was refused: the run needs" in capsys.readouterr().out
    assert [len(each["ranking"]) for each in results_in(tmp_path)["comparisons"]] == [0, 1]


@pytest.mark.slow
def test_two_processes_train_each_run_once(tiny, tmp_path):
    command = [sys.executable, "-m", "jaxattn", "ablate", *tiny, "arms=full", "seeds=4", "--out", tmp_path]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    (first, first_log), (second, second_log) = (process.communicate() for process in processes)
    assert [process.returncode for process in processes] == [0, 0] and first == second
    runs = results_in(tmp_path)["runs"]
    assert len({run["bits_per_byte"] for run in runs}) == 4
    for run in runs:
        assert (first_log + second_log).count(f"] {run['folder']}: step {run['steps']} of") == 1
