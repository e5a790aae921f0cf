"""A run is the same run only with the same start, the same code and the same optimiser, whatever they are called."""

import json
import shutil

import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxattn
from jaxattn.checkpoints.arrays import Checkpoints
from jaxattn.cli.arguments import parse_overrides
from jaxattn.errors import InputError
from jaxattn.layers import Attention
from jaxattn.layers.mixer import MIXERS
from jaxattn.layers.roles import ParamRole
from jaxattn.model.decoder import Model
from jaxattn.training.custom_optimizer import name_for, schedule_fingerprint
from tests.training.tiny import Crash, assert_same_run, crash_after


@pytest.fixture
def train(tiny, finished):
    return lambda out, *more, **options: jaxattn.train("full", out, parse_overrides(tiny.overrides(*more)), **options)


@pytest.fixture
def start(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "start")


@pytest.mark.parametrize("how", ["continued", "fine-tuned"])
def test_other_weights_under_the_same_name_are_noticed(tiny, train, start, tmp_path, how):
    def go_on():
        if how == "continued":
            return train(tmp_path / "run", "train.steps=8", f"train.continue_from={start}")
        return jaxattn.train(
            start, tmp_path / "run", parse_overrides(["train.steps=2", "train.clip_norm=1", tiny.data[1]])
        )

    assert go_on() == go_on()
    shutil.rmtree(start)
    train(start, "train.steps=6", "train.clip_norm=0.01")
    with pytest.raises(InputError, match=rf"holds another run \(the {how} model differs\)"):
        go_on()


def test_a_continued_run_resumes_after_its_start_has_moved_or_gone(train, start, tmp_path):
    result = train(tmp_path / "run", "train.steps=8", f"train.continue_from={start}")
    moved = start.rename(tmp_path / "moved")
    for place in (moved, start):
        assert train(tmp_path / "run", "train.steps=8", f"train.continue_from={place}") == result


def test_a_finished_run_is_not_taken_for_that_of_changed_code(tiny, start, monkeypatch):
    monkeypatch.setattr(Attention, "revision", 2)
    with pytest.raises(InputError, match=r"holds another run \(the source of attention differs\).*continue_from"):
        tiny.trainer(start)


def test_a_refusal_says_how_to_finish_the_run_as_it_began(train, unbroken, tmp_path):
    with pytest.raises(Crash):
        train(tmp_path, callbacks=[crash_after(3)])
    with pytest.raises(InputError, match=r"beta2 was 0.95, now 0.5.*To finish it as it began, train .*config\.yaml"):
        train(tmp_path, "train.beta2=0.5")
    jaxattn.train(tmp_path / "config.yaml", tmp_path)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("step", [20, 3000, 2_000_000])
def test_a_schedule_that_differs_only_later_has_another_fingerprint(finished, step):
    model = Model.abstract(finished.config)
    constant, dropping = optax.adam(0.01), optax.adam(optax.piecewise_constant_schedule(0.01, {step: 0.9}))
    assert name_for(constant, model) == name_for(dropping, model)
    assert schedule_fingerprint(dropping, model) != pytest.approx(schedule_fingerprint(constant, model), rel=1e-3)


@pytest.mark.slow
def test_a_finished_run_is_not_taken_for_that_of_a_later_schedule(train, tmp_path):
    def sgd(factor):
        return optax.sgd(optax.piecewise_constant_schedule(0.01, {20: factor}))

    assert train(tmp_path, "train.steps=30", optimizer=sgd(0.5)) == train(
        tmp_path, "train.steps=30", optimizer=sgd(0.5)
    )
    with pytest.raises(InputError, match="the optimiser's schedule differs"):
        train(tmp_path, "train.steps=30", optimizer=sgd(0.1))


def test_a_dry_run_reads_no_array_of_the_run_that_it_continues(train, start, tmp_path, monkeypatch):
    for method in ("problem", "restore"):
        monkeypatch.setattr(Checkpoints, method, None)
    assert train(tmp_path / "run", "train.steps=8", f"train.continue_from={start}", dry_run=True)["steps"] == 2


@pytest.mark.parametrize(("metadata", "is_outdated"), [({}, True), ({"role": ParamRole.ADAMW}, False)])
def test_an_old_run_whose_matrix_muon_would_now_take_is_refused(tiny, tmp_path, monkeypatch, metadata, is_outdated):
    class WithBareMatrix(Attention):
        def __init__(self, width, **keywords):
            super().__init__(width, **keywords)
            self.bare = nnx.Param(jnp.zeros((4, 4)), **metadata)

    monkeypatch.setitem(MIXERS, "bare", WithBareMatrix)
    overrides = "mixers.global.kind=bare", "train.optimizer=muon"
    trainer = tiny.trainer(tmp_path, *overrides)
    trainer.folder.describe(trainer.spec, trainer.corpus.tokenizer, plan=trainer.plan.decisions)
    record = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(record | {"format_version": 2}))
    changes = [str(change) for change in trainer.folder.changes(trainer.spec)]
    assert changes == (["the role of WithBareMatrix.bare differs"] if is_outdated else [])
