"""Several models at once, the gain from far context, and the figures."""

import numpy as np
import pytest

import jaxattn
from jaxattn.data.batches import Sequences
from jaxattn.evaluation.probes.far_context import far_context_gain
from jaxattn.evaluation.score import Scorer
from jaxattn.evaluation.subset import EvalSubset
from jaxattn.model.devices import Devices
from tests.evaluation.subjects import TEXT, checkpoint, command, evaluated, losses, stream_of
from tests.models import random_tokens, tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family in ("llama", "mamba2"):
        checkpoint(folder / family, family)
    (folder / "text.txt").write_text(TEXT)
    return folder


def gain_of(model, tokens, window):
    subset = EvalSubset(Sequences(stream_of(tokens), len(tokens), 0))
    return far_context_gain(Scorer(model, Devices(), 1, packed=True), model.weights(), subset, window)


@pytest.mark.parametrize("architecture", ["full", pytest.param("gated-deltanet", marks=pytest.mark.slow)])
def test_the_gain_is_the_same_tokens_loss_with_a_short_past_less_that_with_all(architecture):
    model, tokens = tiny_model(architecture), random_tokens(16)
    whole, near = losses(model, [0, *tokens], 16), losses(model, list(tokens[7:]), 16)
    assert gain_of(model, tokens, 8)["far_context_gain"] == pytest.approx((near[6:] - whole[14:]).mean(), abs=1e-5)


def test_a_model_that_cannot_see_far_gains_nothing():
    assert gain_of(tiny_model("window"), random_tokens(16), 8)["far_context_gain"] == pytest.approx(0, abs=1e-5)


@pytest.mark.slow
def test_models_and_lengths_share_one_table_and_one_plot(folder, capsys, tmp_path):
    arguments = folder / "llama", folder / "mamba2", "--data", folder / "text.txt", "--length", "16,32"
    results = evaluated(capsys, *arguments)
    assert [(each["model"], each["length"]) for each in results] == [
        (str(folder / name), length) for name in ("llama", "mamba2") for length in (16, 32)
    ]
    assert results[1]["loss"] == pytest.approx(jaxattn.evaluate(folder / "llama", folder / "text.txt", 32)["loss"])
    assert "far_context_gain" in command(capsys, *arguments, "--out", tmp_path).out
    assert "mamba2 at 32" in (tmp_path / "loss-by-position.svg").read_text()


@pytest.mark.slow
def test_an_attention_map_is_drawn_beside_its_mask(folder, capsys, tmp_path):
    options = "--length", 16, "--window", 4, "--attention-map", 1, "--first-token", "--out", tmp_path
    result = evaluated(capsys, folder / "llama", "--data", folder / "text.txt", *options)
    weights, mask = (np.array(result["attention_map"][key]) for key in ("weights", "mask"))
    np.testing.assert_array_equal(mask, np.tri(16) - np.tri(16, k=-4))
    np.testing.assert_allclose((weights * mask).sum(1), 1, rtol=1e-5)
    assert {"attention-map.svg", "sink-heads.pdf", "first-token.svg"} < {file.name for file in tmp_path.iterdir()}
