"""No other model is made of half-trained weights, unless their step is named."""

import shutil

import chex
import pytest

import jaxattn
from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.cli.arguments import parse_overrides
from jaxattn.errors import InputError, RunError
from jaxattn.retrofit import retrofit
from tests.training.test_resuming import flip_a_bit


@pytest.fixture
def killed(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    (run / "result.json").unlink()
    shutil.rmtree(run / "checkpoints/6")
    return run


def test_every_command_that_makes_a_model_refuses(tiny, killed, tmp_path):
    out = tmp_path / "out"
    for command in (
        lambda: jaxattn.export(killed, out),
        lambda: jaxattn.export(jaxattn.load(killed), out),
        lambda: jaxattn.load(killed).save(out),
        lambda: jaxattn.train(killed, out, {"train.steps": 2}),
        lambda: jaxattn.train(killed, out, {"train.steps": 2}, dry_run=True),
        lambda: jaxattn.train("full", out, parse_overrides(tiny.overrides(f"train.start_from={killed}"))),
        lambda: retrofit(killed, out),
    ):
        with pytest.raises(InputError, match=r"only 4 of its 6 steps.*run/checkpoints/4$"):
            command()
        assert not out.exists()


def test_loading_says_which_step_it_is_unless_that_was_named(killed, capsys):
    named = jaxattn.load(killed / "checkpoints/4")
    assert not capsys.readouterr().err
    chex.assert_trees_all_equal(jaxattn.load(killed).weights(), named.weights())
    assert "is not finished: this is step 4 of 6" in capsys.readouterr().err
    with pytest.raises(InputError, match="is step 4, so it has no step 2"):
        jaxattn.load(killed / "checkpoints/4", step=2)


def test_an_earlier_step_does_not_stand_in_for_a_damaged_last_one(unbroken, killed, tmp_path):
    flip_a_bit(shutil.copytree(unbroken / "checkpoints/6", killed / "checkpoints/6"))
    with pytest.raises(RunError, match=r"6 is damaged.*step 4 is sound"):
        jaxattn.export(killed, tmp_path / "out")


@pytest.mark.slow
def test_a_named_step_is_exported_fine_tuned_and_retrofitted(killed, tmp_path):
    step = killed / "checkpoints/4"
    jaxattn.export(killed, tmp_path / "exported", step=4)
    assert (tmp_path / "exported/model.safetensors").exists()
    retrofit(step, tmp_path / "window", overrides={"model.window": 4}, to="window")
    chex.assert_trees_all_equal(jaxattn.load(tmp_path / "window").weights(), jaxattn.load(step).weights())
    first = jaxattn.train(step, tmp_path / "tuned", {"train.steps": 2})
    assert RunFolder(tmp_path / "tuned").config().train.start_from == str(step)
    assert jaxattn.train(step, tmp_path / "tuned", {"train.steps": 2}) == first
