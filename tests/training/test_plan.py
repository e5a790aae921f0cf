"""Budgets and schedules."""

import itertools

import numpy as np
import pytest

from jaxattn.errors import InputError
from jaxattn.training import loop
from jaxattn.training.metrics import read_metrics
from jaxattn.training.plan import make_plan
from tests.training.tiny import Crash, assert_same_run, crash_after


def counted_flops(trainer):
    """From the batches themselves, a document at a time."""
    total = 0.0
    for step in range(trainer.plan.steps):
        prices = trainer.plan.stages[0].flops_by_position[trainer.plan.stages[0].phase(step)]
        for row in trainer.plan.stages[0].batch(step).segment_ids:
            total += sum(prices[: len(list(run))].sum() for document, run in itertools.groupby(row) if document >= 0)
    return total


@pytest.mark.parametrize("architecture", ["full", "window", "gated-deltanet", "dsa"])
@pytest.mark.parametrize("flops", [2e7, 1e9])
def test_a_flop_budget_is_met_within_one_percent(tiny, tmp_path, architecture, flops):
    trainer = tiny.trainer(tmp_path, f"train.flops={flops}", "train.dense_fraction=0.3", architecture=architecture)
    assert counted_flops(trainer) == pytest.approx(flops, rel=0.01)
    assert trainer.plan.stages[0].dense_steps == (round(0.3 * trainer.plan.steps) if architecture == "dsa" else 0)


def test_a_run_reports_the_flops_of_its_batches(tiny, finished, tmp_path):
    trainer = tiny.trainer(tmp_path, "train.flops=1e7")
    assert trainer.run()["flops"] == counted_flops(trainer) == pytest.approx(1e7, rel=0.01)


def test_a_token_budget_cuts_the_last_batch_short(tiny, finished, tmp_path):
    trainer = tiny.trainer(tmp_path, "train.tokens=1.5e2")
    result = trainer.run()
    assert (result["steps"], result["tokens"]) == (3, 150)
    assert [trainer.plan.stages[0].batch(step).tokens for step in range(3)] == [64, 64, 22]


def test_the_parts_of_a_batch_make_up_the_whole(tiny, tmp_path):
    plan = tiny.trainer(tmp_path, "train.tokens=150").plan
    for step in range(plan.steps):
        parts = [plan.stages[0].batch(step, slice(start, start + 1)) for start in range(6)]
        np.testing.assert_array_equal(np.concatenate(parts, axis=1), plan.stages[0].batch(step))


def test_a_budget_of_seconds_fits_the_schedule_and_keeps_it_when_resumed(tiny, finished, tmp_path, monkeypatch):
    class Clock:
        """It moves on only while a step is waited for."""

        now, tick = 0, 0.5

        def perf_counter(self):
            return self.now

    def wait_for(self, *arguments):
        clock.now += clock.tick
        return real_wait_for(self, *arguments)

    clock, real_wait_for = Clock(), loop.Loop._wait_for
    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(loop.Loop, "_wait_for", wait_for)
    with pytest.raises(Crash):
        tiny.trainer(tmp_path, "train.seconds=3").run(crash_after(3))
    clock.tick = 0.25

    def slow_callback(line):
        clock.now += 100 * (line["step"] == 4)  # a checkpoint follows, so no step is running

    tiny.trainer(tmp_path, "train.seconds=3").run(slow_callback)
    assert [line["seconds"] for line in read_metrics(tmp_path)] == [0.5, 1, 1.25, 1.5, 1.75, 2]
    assert_same_run(tmp_path, finished.folder.path)


def test_seconds_are_shared_between_the_phases(tiny, tmp_path):
    trainer = tiny.trainer(tmp_path, "train.seconds=120", architecture="dsa")
    plan = make_plan(trainer.config, trainer.model, trainer.corpus, seconds=[{"dense": 3.0, "train": 1.0}])
    assert (plan.steps, plan.stages[0].dense_steps) == (100, 10)


def test_the_schedule_is_a_linear_warm_up_and_then_a_cosine(tiny, tmp_path):
    plan = tiny.trainer(tmp_path, "train.steps=100").plan
    expected = [*(0.01 * np.arange(1, 6) / 6), *(0.001 + 0.009 * (1 + np.cos(np.pi * np.arange(95) / 95)) / 2)]
    np.testing.assert_allclose([plan.learning_rate(step) for step in range(100)], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.steps=3", "train.tokens=100"], "exactly one of"),
        (["train.tokens=1e15"], "train.tokens=1e.15 takes over"),
        (["train.batch=4000"], "too few for one batch"),
    ],
)
def test_impossible_budgets_are_refused(tiny, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        tiny.trainer(tmp_path, *overrides)
