"""Windows and recurrent layers in place of attention, the choice of full layers, and fine-tuning."""

import json

import chex
import numpy as np
import pytest

import jaxattn
from jaxattn.checkpoints.loading import find_source
from jaxattn.config import kinds
from jaxattn.errors import InputError
from jaxattn.model.batch import Batch
from jaxattn.model.decoder import Model
from jaxattn.retrofit import choice, retrofit
from jaxattn.retrofit.choice import choose_full_layers
from jaxattn.retrofit.config import read_retrofit
from tests.evaluation.subjects import TEXT, checkpoint
from tests.models import random_model, random_tokens, tiny_config
from tests.training.tiny import Tiny, losses_of


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(np.random.RandomState(0).choice(TEXT.split(), 900)))
    return tmp_path / "text.txt"


def test_a_window_needs_no_training_and_keeps_every_weight(text, tmp_path):
    model, overrides = checkpoint(tmp_path / "model"), {"model.window": 3, "train.length": 24}
    result = retrofit(model, tmp_path / "out", text, overrides, to="streaming")
    assert result == retrofit(model, tmp_path / "out", text, overrides, to="streaming")
    window = {"kind": "window", "window": 3, "sink_tokens": 4}
    assert result["changes"] == [{"layers": [0, 1], "before": {"kind": "attention"}, "after": window}]
    assert result["indexers"] == result["new_mixers"] == 0
    converted, original = jaxattn.load(tmp_path / "out"), jaxattn.load(model)
    chex.assert_trees_all_equal(converted.weights(), original.weights())
    masked = jaxattn.evaluate(original, text, 24, 48, window=3, sink_tokens=4)
    assert jaxattn.evaluate(converted, text, 24, 48)["loss"] == pytest.approx(masked["loss"], rel=1e-6)
    with pytest.raises(InputError, match="window was 3, now 4"):
        retrofit(model, tmp_path / "out", text, overrides | {"model.window": 4}, to="streaming")


def test_a_presets_pattern_says_which_layers_stay_unless_they_are_counted(text, tmp_path):
    source = find_source(checkpoint(tmp_path / "model"))

    def converted(to, **overrides):
        return {layer: mixer.kind for layer, mixer in read_retrofit(source, text, overrides, to).new.items()}

    assert converted("gemma2") == {0: "window"} and converted("gemma2", full_layers=1) == {0: "window", 1: "window"}
    with pytest.raises(InputError, match="would keep all of the 2 layers"):
        converted("mamba2", full_layers=2)
    with pytest.raises(InputError, match="changes no layer"):
        converted("full")


def test_the_layer_that_matters_is_kept():
    config = tiny_config("full", "model.depth=3")
    model = random_model(config)
    silent = {name: 0 * x for name, x in model.weights().items() if ".mixer.out." in name and "blocks.1." not in name}
    model = model.with_weights(model.weights() | silent)
    windowed = Model.abstract(config.with_mixers(lambda mixer: kinds.windowed(mixer, 2))).with_weights(model.weights())
    batch = Batch(*random_tokens(2, 1, 16), np.zeros((1, 16), np.int32))
    assert choose_full_layers(model, windowed, [[0], [1], [2]], 1, batch) == [1]


def test_a_layer_that_helps_only_beside_another_is_kept(monkeypatch):
    """Layer 2 does harm alone, as one does that lacks its sink, and is the best choice once layer 0 is back."""
    config = tiny_config("full", "model.depth=3")
    model = random_model(config)
    converted = model.with_weights(model.weights())
    divergences = {(): 5, (0,): 3, (1,): 4, (2,): 9, (0, 1): 2, (0, 2): 1, (1, 2): 8, (0, 1, 2): 0}

    def marked(block, stream, segment_ids):
        """The stream's channel `n` says whether layer `n` was the original."""
        is_original = any(block is each for each in model.blocks)
        layer = [block is each for each in (model if is_original else converted).blocks].index(True)
        return stream._replace(x=stream.x.at[..., layer].set(is_original))

    monkeypatch.setattr(choice, "through_block", marked)
    monkeypatch.setattr(choice, "_predictions", lambda norm, head, x: tuple(np.flatnonzero(x[0, 0, :3])))
    monkeypatch.setattr(choice, "_divergence", lambda wanted, found, is_real: divergences[found])
    batch = Batch(*random_tokens(2, 1, 16), np.zeros((1, 16), np.int32))
    assert choose_full_layers(model, converted, [[0], [1], [2]], 2, batch) == [0, 2]


@pytest.mark.slow
def test_layers_are_chosen_on_text_that_no_new_layer_has_learned(text, tmp_path, monkeypatch):
    seen = {}

    def inputs_of(model, batches, original=Model.mixer_inputs):
        seen["learned"] = {batch.inputs.tobytes() for batch in batches}
        return original(model, batches)

    def choose(original, converted, layers, count, batch):
        seen["chosen on"] = {each.tobytes() for each in batch.inputs}
        return [0]

    monkeypatch.setattr(Model, "mixer_inputs", inputs_of)
    monkeypatch.setattr("jaxattn.retrofit.api.choose_full_layers", choose)
    overrides = {"full_layers": 1, "choice_tokens": 48, "train.length": 24, "warm_up": {"sequences": 8, "steps": 0}}
    retrofit(checkpoint(tmp_path / "model"), tmp_path / "out", text, overrides, to="linear")
    assert (len(seen["learned"]), len(seen["chosen on"] - seen["learned"])) == (8, 2)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    Tiny(folder).trainer(folder / "run", "model.depth=2", "train.steps=100", "train.checkpoint_every=100").run()
    return folder / "run"


@pytest.mark.slow
@pytest.mark.parametrize("to", ["gated-deltanet", "mamba2", "linear"])
def test_a_distilled_hybrid_is_nearer_the_original_than_an_untrained_one(to, trained, tmp_path):
    def converted(out, steps):
        overrides = {"full_layers": 1, "warm_up": {"steps": steps, "learning_rate": 0.01}}
        return retrofit(trained, tmp_path / out, overrides=overrides, to=to)

    result, _ = converted("distilled", 150), converted("untrained", 0)
    assert (
        result["new_mixers"] == len(result["full_layers"]) == 1 and result["error_after"] < 0.5 * result["error_before"]
    )
    assert converted("distilled", 150) == result
    assert jaxattn.evaluate(tmp_path / "distilled")["loss"] < jaxattn.evaluate(tmp_path / "untrained")["loss"]
    assert {mixer.kind for mixer in jaxattn.load(tmp_path / "distilled").mixers} == {"attention", to}


@pytest.mark.slow
def test_a_published_model_is_fine_tuned_and_then_exported(text, tmp_path):
    model = checkpoint(tmp_path / "model", bos=True)
    overrides = {"data.source": text, "train": {"steps": 8, "length": 24, "learning_rate": 0.02, "eval_tokens": 96}}
    result = jaxattn.train(model, tmp_path / "tuned", overrides)
    assert jaxattn.train(model, tmp_path / "tuned", overrides) == result
    before = jaxattn.evaluate(model, text, 24, 480)["loss"]
    assert losses_of(tmp_path / "tuned")[0] == pytest.approx(before, rel=0.1) and result["loss"] < before - 0.5
    model.rename(tmp_path / "gone")
    jaxattn.export(tmp_path / "tuned", tmp_path / "exported")
    assert json.loads((tmp_path / "exported/config.json").read_text())["model_type"] == "llama"
    texts = [jaxattn.load(tmp_path / name).generate("it is", 8) for name in ("tuned", "exported")]
    assert texts[0] == texts[1]


@pytest.mark.parametrize("stages", [[], [{"share": 0.5}, {"share": 0.5, "train": {"batch": 1}}]])
def test_a_small_batch_is_not_refused_for_micro_batches_that_it_inherits(stages, text, tmp_path):
    overrides = {"data.source": text, "train": {"steps": 4, "length": 24, "batch": 2}, "stages": stages}
    assert jaxattn.train(checkpoint(tmp_path / "model"), tmp_path / "out", overrides, dry_run=True)["steps"] == 4


@pytest.mark.slow
def test_fine_tuning_and_converting_need_not_split_sequences_as_the_run_did(tmp_path):
    Tiny(tmp_path).trainer(run := tmp_path / "run", "train.steps=1", "train.sequence_shards=2").run()
    odd = {"train": {"steps": 2, "length": 15}}
    assert jaxattn.train(run, tmp_path / "tuned", odd, dry_run=True, chip="h100", chips=1)["steps"] == 2
    assert read_retrofit(find_source(run), None, odd).base.train.sequence_shards == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({}, "needs a budget"), ({"train.steps": 1, "model.width": 8}, "can't change model.width")],
)
def test_fine_tuning_refuses(overrides, message, tmp_path):
    with pytest.raises(InputError, match=message):
        jaxattn.train(checkpoint(tmp_path / "model"), tmp_path / "out", overrides)
