"""Runs whose length, batch, data or RoPE changes on the way, and runs that continue others."""

import json

import numpy as np
import pytest

import jaxattn
from jaxattn.cli.arguments import parse_overrides
from jaxattn.errors import InputError
from jaxattn.training.metrics import read_metrics
from tests.training.tiny import Crash, assert_same_run, crash_after, saved_steps, write_documents

LONGER = "{share: 0.5, train: {length: 32, batch: 2, shard_weights: true}, model: {rope_base: 1e6}}"
STAGES = f"stages=[{{share: 0.5}}, {LONGER}]"


@pytest.fixture(scope="module")
def staged(tiny, tmp_path_factory):
    trainer = tiny.trainer(tmp_path_factory.mktemp("staged"), STAGES, "train.keep_checkpoints=1")
    trainer.run()
    return trainer


def train(tiny, out, *overrides):
    return jaxattn.train("full", out, parse_overrides(tiny.overrides(*overrides)))


@pytest.mark.parametrize("architecture", ["full", "dsa"])
def test_each_stage_spends_its_share(tiny, tmp_path, architecture):
    stages = "stages=[{share: 0.9}, {share: 0.1, train: {length: 64, batch: 1}}]"
    plan = tiny.trainer(tmp_path, stages, "train.flops=1e9", architecture=architecture).plan
    spent = [sum(stage.token_flops(step).sum() for step in range(stage.begin, stage.end)) for stage in plan.stages]
    assert spent == pytest.approx([9e8, 1e8], rel=0.005)
    assert plan.stages[1].phases_from(0) == ["train"] and plan.stage(plan.steps - 1).batch(
        plan.steps - 1
    ).inputs.shape == (1, 64)


def test_one_schedule_spans_the_stages_by_their_shares(tiny, tmp_path):
    plan = tiny.trainer(tmp_path, "stages=[{share: 0.5}, {share: 0.5, train: {batch: 1}}]", "train.tokens=6400").plan
    edge, plain = plan.stages[0].end, tiny.trainer(tmp_path, f"train.steps={plan.steps}").plan
    assert edge == pytest.approx(plan.steps / 5, abs=1)
    assert plan.learning_rate(edge) == pytest.approx(plain.learning_rate(plan.steps // 2), rel=0.01)
    assert (np.diff([plan.learning_rate(step) for step in range(6, plan.steps)]) < 0).all()


def test_a_stage_reads_on_where_the_last_stopped(tiny, tmp_path):
    plan = tiny.trainer(tmp_path, "stages=[{share: 0.5}, {share: 0.5, train: {batch: 2}}]").plan
    plain = tiny.trainer(tmp_path).plan.stages[0]
    taken = np.concatenate([plan.stage(step).sequences_of(step) for step in range(6)])
    np.testing.assert_array_equal(taken, np.concatenate([plain.sequences_of(step) for step in range(5)])[:18])


@pytest.mark.parametrize("step", [2, *(pytest.param(step, marks=pytest.mark.slow) for step in (4, 5))])
def test_a_kill_in_a_stage_or_on_its_edge_resumes_to_the_same_bits(tiny, staged, tmp_path, step):
    with pytest.raises(Crash):
        tiny.trainer(tmp_path, STAGES).run(crash_after(step))
    tiny.trainer(tmp_path, STAGES).run()
    assert_same_run(tmp_path, staged.folder.path)


def test_each_stages_last_checkpoint_is_kept_and_loads_with_its_settings(staged):
    folder = staged.folder.path
    assert saved_steps(folder) == ["3", "6"] and [line["stage"] for line in read_metrics(folder)] == [0, 0, 0, 1, 1, 1]
    last, first = jaxattn.load(folder), jaxattn.load(folder, step=3)
    assert (last.config.train.length, last.mixers[0].rope.base) == (32, 1e6)
    assert (first.config.train.length, first.mixers[0].rope.base) == (16, 1e4)
    result = json.loads((folder / "result.json").read_text())
    assert jaxattn.evaluate(folder)["loss"] == pytest.approx(result["loss"], rel=1e-5)
    assert [(stage["steps"], stage["length"]) for stage in result["stages"]] == [(3, 16), (3, 32)]
    assert sum(stage["flops"] for stage in result["stages"]) == result["flops"]


@pytest.mark.slow
def test_eval_tries_another_rope_without_training(staged):
    def loss(**rope):
        return jaxattn.evaluate(staged.folder.path, overrides={"model": rope})["loss"]

    assert loss() == loss(rope_base=1e6) != loss(rope_base=10)
    assert loss(rope_scaling={"kind": "linear", "factor": 4}) != loss()


def test_a_stages_rope_reaches_layers_that_have_their_own(tiny):
    config = tiny.config(STAGES, "model.depth=6", architecture="local-global")
    assert [[each.mixer(name).rope_base for name in ("local", "global")] for each in config.stage_configs] == [
        [1e4, 1e6],
        [1e6, 1e6],
    ]


def test_an_override_changes_one_key_of_one_stage(tiny):
    config = tiny.config(STAGES, "stages.1.train.length=64")
    assert config.model_dump()["stages"][1]["train"] == {"length": 64, "batch": 2, "shard_weights": True}


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ("[{share: 0.5}, {share: 0.4}]", "add up to 0.9"),
        ("[{share: 1, model: {width: 8}}]", "can't set model.width"),
        ("[{share: 1, train: {length: 0}}]", r"stages\.0: train.length can't be 0"),
        ("[{share: 0.5}, {share: 0.5, data: {source: parity}}]", "one vocabulary"),
        ("[{share: 0.99}, {share: 0.01}]", "leaves stages.1 no step"),
    ],
)
def test_wrong_stages_are_refused(tiny, tmp_path, stages, message):
    with pytest.raises(InputError, match=message):
        tiny.trainer(tmp_path, f"stages={stages}")


def test_other_stages_cannot_resume_a_run(tiny, staged):
    with pytest.raises(InputError, match=r"stages\.1\.train\.length was 32, now 64"):
        tiny.trainer(staged.folder.path, STAGES, "stages.1.train.length=64")


@pytest.mark.slow
def test_a_run_continues_at_another_length_and_base_on_other_text(tiny, finished, staged, tmp_path):
    other = write_documents(tmp_path / "other.jsonl", seed=1)
    changes = "train.length=32", "train.batch=2", "train.shard_weights=true", "model.rope_base=1e6", "train.steps=8"
    command = *changes, f"data.source={other}", f"train.continue_from={finished.folder.path}"
    result = train(tiny, tmp_path / "run", *command)
    assert result["steps"] == 8 and read_metrics(tmp_path / "run")[:6] == read_metrics(finished.folder.path)
    assert set(result["sources"]) == {"text.jsonl", "other.jsonl"}
    assert jaxattn.evaluate(tmp_path / "run")["loss"] == pytest.approx(result["loss"], rel=1e-5)
    assert train(tiny, tmp_path / "run", *command) == result
    with pytest.raises(InputError, match=r"model\.width was 16, now 32"):
        train(tiny, tmp_path / "wider", *command, "model.width=32")


@pytest.mark.slow
def test_a_budget_of_seconds_is_shared_too(tiny, staged, tmp_path):
    result = tiny.trainer(tmp_path, STAGES, "train.seconds=0.2").run()
    assert [stage["length"] for stage in result["stages"]] == [16, 32]
