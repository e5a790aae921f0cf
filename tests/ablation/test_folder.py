"""Which runs are done again, and how processes share a folder."""

import concurrent.futures
import contextlib
import importlib
import shutil
import subprocess
import sys
import threading

import pytest

import jaxattn
from jaxattn.ablation.arms import resolve_study
from jaxattn.ablation.config import read_ablation
from jaxattn.ablation.runner import Ablation
from jaxattn.ablation.study import folder_name
from jaxattn.cli.arguments import parse_overrides
from jaxattn.errors import InputError, RunError
from jaxattn.layers.mixer import MIXERS


def retrained(ablation, pretender, *overrides):
    pretender.trained.clear()
    ablation(*overrides).run()
    return pretender.trained


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.slow
def test_a_larger_ablation_keeps_the_runs_of_a_smaller(ablation, pretender):
    assert retrained(ablation, pretender) == ["full", "window"]
    assert retrained(ablation, pretender, "train.checkpoint_every=7", "train.micro_batches=2") == []
    assert retrained(ablation, pretender, "seeds=2") == ["full_seed-1", "window_seed-1"]
    assert retrained(ablation, pretender, "learning_rates=0.01,0.1") == ["full_lr-0.1", "window_lr-0.1"]
    assert retrained(ablation, pretender, "grid.model.window=4,8") == ["window_window-4"]
    assert retrained(ablation, pretender) == []


def test_a_changed_run_is_moved_aside_and_comes_back_when_wanted(ablation, pretender, tmp_path):
    first = ablation().run()
    (tmp_path / "out/full/notes.txt").write_text("mine")
    for beta in (0.8, 0.9):
        assert retrained(ablation, pretender, f"train.beta2={beta}") == ["full", "window"]
    assert names(tmp_path / "out/superseded") == ["full.1", "full.2", "window.1", "window.2"]
    assert ablation().run() == first and (tmp_path / "out/full/notes.txt").read_text() == "mine"
    assert len(names(tmp_path / "out/superseded")) == 4 and pretender.trained == ["full", "window"]


@pytest.mark.slow
def test_changed_text_redoes_runs_but_moved_text_does_not(ablation, pretender, tiny, tmp_path):
    ablation().run()
    copy = shutil.copytree(tiny[-2].partition("=")[2], tmp_path / "copy")
    assert retrained(ablation, pretender, f"data.source={copy}") == []
    (copy / "0.txt").write_text("another cat")
    assert retrained(ablation, pretender, f"data.source={copy}") == ["full", "window"]


@pytest.mark.slow
def test_a_change_to_a_mixers_source_or_its_bases_redoes_its_runs_alone(pretender, tiny, tmp_path, monkeypatch):

    (tmp_path / "my_base.py").write_text("class Base: ...\n")
    (tmp_path / "my_mixer.py").write_text(
        "import my_base, jaxattn.layers.attention as a\nclass Mine(my_base.Base, a.Attention):\n    kind = 'mine'\n"
    )
    (tmp_path / "a.yaml").write_text("arms: {full: , mine: {mixers: {m: {kind: mine}}, pattern: [m]}}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("my_mixer")
    monkeypatch.setitem(MIXERS, "mine", MIXERS.pop("mine"))  # so that it is taken out afterwards

    def ablation():
        return Ablation(resolve_study(read_ablation(str(tmp_path / "a.yaml"), parse_overrides(tiny))), tmp_path / "out")

    assert retrained(ablation, pretender) == ["full", "mine"]
    for file in (tmp_path / "my_mixer.py", tmp_path / "my_base.py"):
        file.write_text(file.read_text() + "SCALE = 2\n")
        assert retrained(ablation, pretender) == ["mine"]
    assert retrained(ablation, pretender) == []


@pytest.mark.slow
def test_workers_share_the_runs_and_all_get_the_results(ablation, pretender):
    both = threading.Barrier(2, timeout=60)
    pretender.before = lambda name, config: both.wait()  # no run ends unless the other worker has one too
    workers = [ablation("learning_rates=0.01,0.1", "seeds=2") for _ in range(2)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda worker: worker.run(), workers)
    assert first == second and len(first["runs"]) == len(set(pretender.trained)) == len(pretender.trained) == 8


@pytest.fixture
def holder(tmp_path):
    """Another process, which is training `full`."""
    code = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    command = [sys.executable, "-c", code, tmp_path / "out/.locks/run-full"]

    def start():
        process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        stack.callback(process.kill)
        process.stdout.readline()
        return process

    with contextlib.ExitStack() as stack:
        yield start


def test_a_killed_process_leaves_its_run_to_the_others(ablation, pretender, holder):
    process = holder()
    pretender.before = lambda name, config: process.kill()
    assert retrained(ablation, pretender) == ["window", "full"]


def test_a_run_in_training_is_not_moved(ablation, holder, tmp_path):
    ablation().run()
    holder()
    with pytest.raises(InputError, match="another ablation is training"):
        ablation("train.beta2=0.9").run()
    assert not (tmp_path / "out/superseded").exists()


def test_another_configs_run_is_never_taken_for_ours(ablation, pretender):
    def before(name, config):
        pretender.before = lambda name, config: None
        ablation("arms=window", "train.beta2=0.9").run()

    pretender.before = before
    with pytest.raises(RunError, match="another ablation has put its own run"):
        ablation().run()


def test_other_peoples_files_are_not_overwritten(ablation, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.csv").write_text("mine")
    with pytest.raises(InputError, match="that no ablation wrote"):
        ablation()


def test_any_label_makes_one_safe_folder():
    assert folder_name("full, source=../a b/*.txt") == "full_source-.._a_b_.txt"
    assert folder_name("results.json") != "results.json" and folder_name("Superseded") != "Superseded"
    long = [folder_name("é" * 300 + end) for end in "ab"]
    assert long[0] != long[1] and len(long[0].encode()) < 200


def test_results_of_a_newer_format_are_not_overwritten(ablation):
    (first := ablation()).run()
    (first.folder.path / "results.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="has format 99, from a newer jaxattn"):
        ablation()


def test_a_report_shows_no_absolute_path_and_refreshes_a_copy_without_hidden_files(ablation, tmp_path):
    ablation().run()
    paper = tmp_path / "paper"
    (tmp_path / "empty").mkdir()
    jaxattn.report([tmp_path / "out", tmp_path / "empty"], paper)
    files = [paper / name for name in ("results.json", "results.csv", "figures/table.tex", "figures/table.md")]
    first = [file.read_text() for file in files]
    assert not any(str(tmp_path.parent) in text for text in first) and ".../empty holds no run" in first[0]

    shutil.rmtree(paper / ".locks")
    for hidden in (".written.json", "figures/.jaxattn.json"):
        (paper / hidden).unlink()
    for file in files:
        file.write_text(file.read_text().replace("3.", "4."))
    jaxattn.report([tmp_path / "out", tmp_path / "empty"], paper)
    assert [file.read_text() for file in files] == first
