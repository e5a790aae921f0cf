"""What each released format stored must open for ever. Add a folder for a new format, and never change an old one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxattn
from jaxattn.checkpoints.run_folder import FORMAT_VERSION, RunFolder
from jaxattn.config.run import read_run_config
from jaxattn.data.corpus import load_corpus
from jaxattn.training.trainer import Trainer
from tests.training.tiny import losses_of


@pytest.mark.parametrize(
    "version", [*(pytest.param(old, marks=pytest.mark.slow) for old in range(1, FORMAT_VERSION)), FORMAT_VERSION]
)
def test_a_run_that_stopped_halfway_loads_and_resumes(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(f"format-{version}"), tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    np.testing.assert_allclose(jaxattn.load("run")([expected["tokens"]])[0, -1, :16], expected["logits"], atol=1e-4)

    config, done = read_run_config("run/config.yaml"), len(losses_of(Path("run")))
    steps = []
    Trainer(config, load_corpus(config.all_data), "run").run(lambda line: steps.append(line["step"]))
    assert steps[0] == done + 1 > 1
    np.testing.assert_allclose(losses_of(Path("run")), expected["losses"], rtol=1e-4)


@pytest.mark.slow
def test_a_published_model_that_was_saved_without_text_loads():
    folder = Path(__file__).with_name("format-3-saved")
    expected = json.loads((folder / "expected.json").read_text())
    model = jaxattn.load(folder / "run")
    assert list(model.tokenizer.encode(expected["text"])) == expected["tokens"]
    np.testing.assert_allclose(model([expected["tokens"]])[0, -1, :16], expected["logits"], atol=1e-4)


@pytest.mark.parametrize(("devices", "dtype"), [("1 x cpu", "float32"), ("1 x Tesla T4", "bfloat16")])
def test_an_old_run_tells_the_type_that_auto_stood_for(tmp_path, devices, dtype):
    run = shutil.copytree(Path(__file__).with_name("format-2") / "run", tmp_path / "run")
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | {"devices": devices}))
    assert RunFolder(run).record().dtype == dtype


@pytest.fixture(params=["release-a4da36d", "format-3"])  # before there was a study.json, and with its format 1
def half_done_comparison(request, tmp_path, monkeypatch):
    """Returns the ranking that the comparison had when it was not interrupted. `window` has one run left."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "copy"))
    return {name: pytest.approx(arm, rel=1e-4) for name, arm in json.loads(Path("ranking.json").read_text()).items()}


def ranking(results):
    arms = results["comparisons"][0]["ranking"]
    return {arm["name"]: {"mean": arm["mean"], "learning_rate": arm["learning_rate"]} for arm in arms}


def test_a_half_done_comparison_reports(half_done_comparison, monkeypatch):
    monkeypatch.setattr("jaxattn.ablation.outputs.render_report", lambda *_: ("", {}))
    results = jaxattn.report("ablation", "report")
    assert ranking(results) == {"full": half_done_comparison["full"]}
    assert results["comparisons"][0]["unranked"] == [{"name": "window", "reason": "it is at step 3 of 4"}]


@pytest.mark.slow
def test_a_half_done_comparison_finishes(half_done_comparison):
    lines = []
    assert ranking(jaxattn.ablate("ablation.yaml", "ablation", callbacks=[lines.append])) == half_done_comparison
    assert [(line["arm"], line["step"]) for line in lines] == [("window", 3), ("window", 4)]
