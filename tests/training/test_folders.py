"""Nothing in a run's folder is lost or leaked, and no state of it is a dead end."""

import contextlib
import json
import shutil
import stat
from pathlib import Path

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader

import jaxattn
from jaxattn.checkpoints import arrays
from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.cli.arguments import parse_overrides
from jaxattn.config.presets import read_yaml
from jaxattn.config.run import read_run_config
from jaxattn.errors import InputError, RunError
from tests.training.test_resuming import change_a_checksum, contents, flip_a_bit
from tests.training.tiny import Crash, assert_same_run, crash_after, saved_steps, write_documents


@pytest.fixture
def train(tiny, finished):
    return lambda out, *more: jaxattn.train("full", out, parse_overrides(tiny.overrides(*more)))


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.mark.parametrize("name", ["[old] a\\b", pytest.param("a**b? 100% #1 é:{x,y}", marks=pytest.mark.slow)])
def test_a_run_resumes_and_loads_under_any_name(tiny, unbroken, tmp_path, name):
    with pytest.raises(Crash):
        tiny.trainer(tmp_path / name / "run").run(crash_after(5))
    tiny.trainer(tmp_path / name / "run").run()
    assert_same_run(tmp_path / name / "run", unbroken)
    assert (tmp_path / name / "run/checkpoints/6/weights/manifest.ocdbt").exists()
    assert RunFolder(tmp_path / name / "run").load_model()[1] == 6


def test_a_folder_that_loses_checkpoints_is_refused_before_the_first_step(tiny, tmp_path):
    with pytest.raises(RunError, match="can't hold a checkpoint"):
        tiny.trainer(out := tmp_path / "a.__lock").run(crash_after(1))
    assert {path.name for path in out.iterdir()} <= {".lock"}


def test_a_save_that_cannot_be_read_back_does_not_count(tiny, finished, tmp_path, monkeypatch):
    problem = arrays.Checkpoints.problem

    def after_damage(checkpoints, step):
        if step == 4:
            flip_a_bit(tmp_path / "checkpoints/4")
        return problem(checkpoints, step)

    monkeypatch.setattr(arrays.Checkpoints, "problem", after_damage)
    with pytest.raises(RunError, match=r"earlier ones are whole .*4 is damaged"):
        tiny.trainer(tmp_path, "train.keep_checkpoints=1").run()
    assert saved_steps(tmp_path) == ["2", "4.damaged-1"] and not RunFolder(tmp_path).result()


def test_a_checkpoint_is_checked_a_few_arrays_at_a_time(run, monkeypatch):
    monkeypatch.setattr(arrays, "_BYTES_READ_AT_ONCE", 20_000)
    checkpoints = RunFolder(run).checkpoints()
    assert checkpoints.problem(6) is None
    change_a_checksum(run / "checkpoints/6")
    assert "checksums differ" in checkpoints.problem(6, "weights")


def test_a_run_that_was_stored_without_its_index_loads(tiny, unbroken, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(arrays, "plainly_named", contextlib.nullcontext)
        tiny.trainer(out := tmp_path / "[old] work").run()
    assert not (out / "checkpoints/6/weights/manifest.ocdbt").exists()
    before = contents(out)
    np.testing.assert_equal(*(jax.device_get(jaxattn.load(each).weights()) for each in (out, unbroken)))
    assert tiny.trainer(out).run() == RunFolder(out).result() and contents(out) == before


def test_a_resumed_run_keeps_the_settings_that_it_stored(tiny, train, tmp_path):
    with pytest.raises(Crash):
        tiny.trainer(tmp_path, "train.keep_checkpoints=100").run(crash_after(5))
    train(tmp_path)
    assert saved_steps(tmp_path) == ["2", "4", "6"]
    asked = parse_overrides(tiny.overrides("train.keep_checkpoints=2"))
    assert read_run_config("full", asked, RunFolder(tmp_path).kept_settings()).train.keep_checkpoints == 2


@pytest.mark.parametrize("others", ["4", ""])
def test_a_finished_run_with_a_damaged_checkpoint_is_refused_and_then_redone(tiny, unbroken, run, others):
    flip_a_bit(run / "checkpoints/6")
    if not others:
        shutil.rmtree(run / "checkpoints/4")
    with pytest.raises(RunError, match="6 is damaged.*" + ("step 4 is sound" if others else "no other step")):
        jaxattn.load(run)
    if others:
        assert jaxattn.load(run, step=4).source.step == 4
    tiny.trainer(run).run()
    assert_same_run(run, unbroken)
    assert jaxattn.load(run).source.step == 6 and "6.damaged-1" in saved_steps(run)


def test_a_finished_run_whose_checkpoints_were_deleted_stays_finished(tiny, run):
    shutil.rmtree(run / "checkpoints")
    assert tiny.trainer(run).run(crash_after(1)) == RunFolder(run).result()


def test_a_result_on_other_tokens_is_scored_again_without_training(tiny, unbroken, run):
    result = tiny.trainer(run, "data.overlap_bytes=16").run(crash_after(6))
    assert 0 < result["unscored_share"] < 1 and result["loss"] != RunFolder(unbroken).result()["loss"]
    assert json.loads((run / "superseded/1/result.json").read_text()) == RunFolder(unbroken).result()


def test_after_diverging_a_lower_learning_rate_runs_and_the_old_log_is_kept(train, unbroken, tmp_path):
    with pytest.raises(RunError, match=r"lower train\.learning_rate$"):
        train(tmp_path, "train.learning_rate=1e38")
    train(tmp_path)
    assert_same_run(tmp_path, unbroken)
    assert "e+38" in (tmp_path / "superseded/1/config.yaml").read_text()
    assert (tmp_path / "superseded/1/metrics.jsonl").exists()


def test_tensorboard_follows_each_step(tiny, finished, tmp_path):
    def count_events(line):
        (path,) = (tmp_path / "tensorboard").iterdir()
        counts.append(len(list(RawEventFileLoader(str(path)).Load())))

    counts = []
    tiny.trainer(tmp_path, "train.checkpoint_every=100").run(count_events)
    assert np.diff(counts).tolist() == [1] * 5


def test_a_run_that_moves_with_its_data_finds_it(train, tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    monkeypatch.chdir(tmp_path / "old")
    write_documents(Path("a.jsonl"))
    result = train("runs/a", "data.source=*.jsonl")
    monkeypatch.chdir(tmp_path)
    Path("old").rename("new")
    assert jaxattn.evaluate("new/runs/a", batch=10**6)["loss"] == pytest.approx(result["loss"])
    Path("new/a.jsonl").rename("b.ndjson")
    with pytest.raises(InputError, match=r"data\.source=NEW"):
        jaxattn.evaluate("new/runs/a")
    assert jaxattn.evaluate("new/runs/a", overrides={"data.source": "b.ndjson"})["loss"] == pytest.approx(
        result["loss"]
    )


def test_an_emptied_config_is_named(run):
    (run / "config.yaml").write_text("")
    with pytest.raises(InputError, match=r"config\.yaml: model is missing"):
        jaxattn.load(run)


def test_a_stored_run_does_not_decide_where_this_users_text_goes(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "mine"))
    theirs = Path(read_yaml(run / "config.yaml")["data"]["cache_dir"])
    before = contents(theirs)
    jaxattn.evaluate(run, write_documents(tmp_path / "private.jsonl", seed=5), tokens=64)
    assert contents(theirs) == before and stat.S_IMODE((tmp_path / "mine/jaxattn").stat().st_mode) == 0o700
    assert read_run_config(run / "config.yaml").data.cache_dir is None


def test_a_preset_named_over_a_stored_config_takes_effect_or_is_refused(run):
    changed = read_run_config(run / "config.yaml", {"architecture": "mamba2"})
    assert (changed.mixer(changed.pattern[0]).kind, changed.model.width) == ("mamba2", 16)
    with pytest.raises(InputError, match="size=25m would not change this model"):
        read_run_config(run / "config.yaml", {"size": "25m"})
    (run / "config.yaml").write_text(
        (run / "config.yaml").read_text().replace("architecture: full", "architecture: mamba2")
    )
    with pytest.raises(InputError, match="architecture=mamba2 has no mixer"):
        read_run_config(run / "config.yaml")


@pytest.mark.parametrize("tokens, steps, last", [(530, 2, None), (18, 1, 64), (590, 3, 78)])
def test_every_step_has_a_target(tiny, tmp_path, tokens, steps, last):
    plan = tiny.trainer(tmp_path, "data.source=passkey", "train.length=64", f"train.tokens={tokens}").plan
    assert (plan.steps, plan.stages[0].last_tokens) == (steps, last)


def test_fine_tuning_leaves_the_users_own_origin_folder_alone(unbroken, tmp_path):
    (tmp_path / "origin").mkdir()
    with pytest.raises(InputError, match="is not a run folder, but has"):
        jaxattn.train(unbroken, tmp_path, {"train.steps": 1})
