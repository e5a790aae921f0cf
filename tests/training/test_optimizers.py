"""Muon, the warmup-stable-decay schedule, and an optimiser from Python."""

import numpy as np
import optax
import pytest

import jaxattn
from jaxattn.cli.arguments import parse_overrides
from jaxattn.errors import InputError
from tests.training.tiny import Crash, assert_same_curve, assert_same_run, crash_after, losses_of

RECIPE = "train.optimizer=muon", "train.schedule=wsd", "model.canon_taps=4"


@pytest.fixture(scope="module")
def muon(tiny, tmp_path_factory):
    trainer = tiny.trainer(tmp_path_factory.mktemp("muon"), *RECIPE)
    trainer.run()
    return trainer


@pytest.mark.slow
def test_the_recipe_is_recorded_and_resumes_to_the_same_bits(tiny, muon, tmp_path):
    with pytest.raises(Crash):
        tiny.trainer(tmp_path, *RECIPE).run(crash_after(3))
    tiny.trainer(tmp_path, *RECIPE).run()
    assert_same_run(tmp_path, muon.folder.path)
    with pytest.raises(InputError, match="optimizer was muon, now adamw"):
        tiny.trainer(tmp_path, *RECIPE, "train.optimizer=adamw")


@pytest.mark.slow
@pytest.mark.parametrize("override", ["train.shard_weights=true", "train.sequence_shards=2"])
def test_sharding_changes_nothing(tiny, muon, tmp_path, override):
    tiny.trainer(tmp_path, *RECIPE, override).run()
    assert_same_curve(tmp_path, muon.folder.path)


def test_wsd_warms_up_stays_and_decays(tiny, tmp_path):
    plan = tiny.trainer(tmp_path, "train.steps=100", "train.schedule=wsd").plan
    expected = [*(0.01 * np.arange(1, 6) / 6), *[0.01] * 75, *(0.01 - 0.009 * np.arange(20) / 20)]
    np.testing.assert_allclose([plan.learning_rate(step) for step in range(100)], expected, rtol=1e-5)


@pytest.mark.slow
def test_any_optimiser_can_be_given_and_no_other_resumes_its_run(tiny, unbroken, tmp_path):
    overrides = parse_overrides(tiny.overrides())
    result = jaxattn.train("full", tmp_path, overrides, optimizer=optax.lion)
    assert losses_of(tmp_path)[0] == pytest.approx(losses_of(unbroken)[0]) and losses_of(tmp_path) != losses_of(
        unbroken
    )
    assert jaxattn.evaluate(tmp_path)["loss"] == pytest.approx(result["loss"], rel=1e-5)
    with pytest.raises(InputError, match=r"train\.optimizer was custom-"):
        jaxattn.train("full", tmp_path, overrides, optimizer=optax.sgd(0.1))
