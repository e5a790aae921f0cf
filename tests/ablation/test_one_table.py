"""`ablate` and `report` give one table, from the runs alone, and a study goes on as it was resolved."""

import json
import shutil

import pytest

import jaxattn
from jaxattn.ablation import summary
from jaxattn.ablation.results import Results
from jaxattn.ablation.study import OUTPUTS
from jaxattn.checkpoints.arrays import Checkpoints
from jaxattn.config import presets
from jaxattn.errors import InputError
from jaxattn.training.loop import Diverged
from tests.ablation.test_protocol import ranking


@pytest.fixture
def reported(tmp_path):
    return lambda *folders: jaxattn.report([tmp_path / folder for folder in folders or ["out"]], tmp_path / "joined")


def widen_the_sweep(ablation, pretender):
    ablation("learning_rates=0.0001,0.001", "seeds=2").run()
    return ablation("learning_rates=0.0001,0.001,0.01", "seeds=2").run()


def lose_a_seed(ablation, pretender):
    def before(name, config):
        if name == "full_seed-1":
            raise Diverged("the loss is not finite")

    pretender.before = before
    return ablation("seeds=3").run()


def run_out_of_memory(ablation, pretender):
    def before(name, config):
        if name == "window":
            raise MemoryError

    pretender.before = before
    return ablation().run()


def drop_arms_and_seeds(ablation, pretender):
    ablation("arms=full,window,linear", "seeds=3").run()
    return ablation("seeds=2").run()


def have_an_unfair_arm_and_a_grid(ablation, pretender):
    return ablation("arms=full,window,mamba2", "faithful=true", "grid.train.flops=1e7,2e7", "recall=true").run()


@pytest.mark.parametrize(
    "history", [widen_the_sweep, lose_a_seed, run_out_of_memory, drop_arms_and_seeds, have_an_unfair_arm_and_a_grid]
)
def test_report_gives_what_ablate_gave(ablation, pretender, reported, history):
    assert history(ablation, pretender) == reported()


def test_seeds_at_a_rate_that_the_sweep_no_longer_chooses_do_not_count(ablation, pretender, reported, tmp_path):
    widen_the_sweep(ablation, pretender)
    (tmp_path / "out/study.json").unlink()  # as in a folder from before there were studies
    full = ranking(reported())["full"]
    assert (full["learning_rate"], full["seeds"], full["mean"]) == (0.01, [1, 2], pytest.approx(3.15))


def test_runs_that_the_study_no_longer_has_are_named_and_can_be_added(ablation, reported):
    ablation("arms=full,linear").run()
    notes = summary.notes(Results(**ablation().run()))
    assert "Not of this study, and so left out: linear. Give report their folders to add them." in notes
    assert set(ranking(reported("out", "out/linear"))) == {"full", "window", "linear"}


@pytest.mark.parametrize("name", [*OUTPUTS, "study.json"])
@pytest.mark.parametrize("content", [b"", b'\xef\xbb\xbf"name";"my notes"\r\n'])
def test_a_derived_file_is_written_again_and_the_edited_one_is_kept(ablation, pretender, tmp_path, name, content):
    results, path = ablation().run(), tmp_path / "out" / name
    written = path.read_bytes()
    path.write_bytes(content)
    assert ablation().run() == results and pretender.trained == ["full", "window"]
    assert path.read_bytes() == written
    assert [(file.name, file.read_bytes()) for file in (tmp_path / "out/superseded").iterdir()] == [
        (f"{name}.1", content)
    ]


def test_report_does_without_a_damaged_study(ablation, reported, tmp_path):
    results = ablation("seeds=2").run()
    (tmp_path / "out/study.json").write_text("{")
    again = reported()
    assert ranking(again) == ranking(results) and "study.json is damaged" in again["warnings"][0]


def test_runs_of_two_versions_of_a_mixer_are_two_arms(ablation, reported, tmp_path):
    ablation("arms=full", "seeds=2").run()
    for name in ("full", "full_seed-1"):
        shutil.copytree(tmp_path / "out" / name, tmp_path / "copies" / name)
    path = tmp_path / "copies/full_seed-1/run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"code": {"attention": "revision 0"}}))
    (comparison,) = reported("copies")["comparisons"]
    assert [arm["name"] for arm in comparison["ranking"] + comparison["unranked"]] == ["full #1", "full #2"]


def test_a_changed_preset_trains_nothing_again_and_the_study_goes_on(ablation, pretender, tmp_path, monkeypatch):
    def stop_at_the_window(name, config):
        if name == "window":
            raise KeyboardInterrupt

    pretender.before = stop_at_the_window
    with pytest.raises(KeyboardInterrupt):
        ablation().run()
    pretender.before = lambda name, config: None
    recipe = presets.recipe()
    monkeypatch.setattr(presets, "recipe", lambda: presets.merge(recipe, {"train": {"optimizer": "adamw"}}))
    with pytest.raises(InputError, match=r"a preset has changed.*optimizer was muon, now adamw.*ablate .*study\.json"):
        ablation()
    results = jaxattn.ablate(tmp_path / "out/study.json")
    assert pretender.trained == ["full", "window", "window"]
    assert [run["config"]["train"]["optimizer"] for run in results["runs"]] == ["muon", "muon"]


def test_a_dry_run_reads_no_checkpoint(ablation, tmp_path, monkeypatch):
    ablation().run()
    (tmp_path / "out/full/checkpoints/2").mkdir(parents=True)
    for method in ("problem", "restore"):
        monkeypatch.setattr(Checkpoints, method, None)
    assert [run["state"] for run in ablation().preview()["runs"]] == ["done", "done"]
