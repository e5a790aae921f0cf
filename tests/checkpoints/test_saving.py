"""`model.save` writes a folder that every command takes, with the weights as they were changed in Python."""

import shutil
import signal
from types import SimpleNamespace
from unittest.mock import Mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn
from jaxattn.checkpoints.arrays import CheckpointWriter, SaveFailed
from jaxattn.checkpoints.loading import LoadedModel, find_source
from jaxattn.cli.arguments import parse_overrides
from jaxattn.errors import InputError, RunError
from jaxattn.retrofit import retrofit
from jaxattn.retrofit.api import Retrofit
from tests.checkpoints.with_text import CHAT, FIXTURES, with_text
from tests.training.tiny import Crash, Tiny, losses_of, write_documents

slow = pytest.mark.slow
OUT = "blocks.0.mixer.out.kernel"
TUNING = {"steps": 1, "length": 16, "batch": 4, "micro_batches": 1, "remat": False, "eval_tokens": 64}


def with_a_head_of_zeros(model):
    """Such a model finds all tokens equally likely, so any loss shows whether these weights were used."""
    weights = model.weights()
    head = "unembedding" if "unembedding" in weights else "embedding"
    return model.with_weights(weights | {head: jnp.zeros_like(weights[head])})


def uniform_loss(model):
    return pytest.approx(np.log(model.config.model.vocab_size), rel=1e-5)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    Tiny(folder).trainer(folder / "run", "train.steps=2").run()
    return folder / "run"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return with_text("mistral", tmp_path_factory.mktemp("published") / "model")


@pytest.fixture(scope="module")
def model(published):
    return jaxattn.load(published)


@pytest.fixture(scope="module", params=["run", "published"])
def saved(request, tmp_path_factory):
    """A model that was changed and saved, and whose source is gone since."""
    folder = tmp_path_factory.mktemp("saved")
    original = request.getfixturevalue(request.param)
    edited = with_a_head_of_zeros(jaxattn.load(shutil.copytree(original, folder / "source")))
    edited.save(folder / "saved")
    shutil.rmtree(folder / "source")
    text = write_documents(folder / "text.jsonl", seed=1)
    return SimpleNamespace(path=folder / "saved", edited=edited, original=original, text=text)


@slow
def test_it_is_loaded_generates_and_is_counted(saved):
    loaded = jaxattn.load(saved.path)
    chex.assert_trees_all_equal(loaded.weights(), saved.edited.weights())
    assert loaded.generate("a rat", 2) == loaded.tokenizer.decode([0, 0])  # the first of the tokens that tie
    assert jaxattn.cost(saved.path, 64) == jaxattn.cost(saved.original, 64)
    source, original = find_source(saved.path), find_source(saved.original)
    assert (source.max_length, source.training_length) == (original.max_length, original.training_length)
    assert source.weights_digest() != original.weights_digest()
    assert not [path for path in files_of(saved.path) if path.name in ("result.json", "metrics.jsonl")]


@slow
def test_it_is_scored(saved):
    assert jaxattn.evaluate(saved.path, saved.text, 16, 64)["loss"] == uniform_loss(saved.edited)


@slow
def test_the_harness_scores_it(saved):
    pytest.importorskip("lm_eval")
    from jaxattn.harness import HarnessModel

    (score,) = HarnessModel(str(saved.path)).loglikelihood_rolling([SimpleNamespace(args=("u",))])
    assert -score / len(saved.edited.tokenizer.encode("u")) == uniform_loss(saved.edited)


@slow
def test_it_is_exported_and_converted(saved, tmp_path):
    jaxattn.export(saved.path, tmp_path / "exported")
    retrofit(saved.path, tmp_path / "windows", overrides={"model.window": 2}, to="window")
    for name in ("exported", "windows"):
        chex.assert_trees_all_equal(jaxattn.load(tmp_path / name).weights(), saved.edited.weights())


@slow
def test_it_is_fine_tuned_but_not_continued(saved, tmp_path):
    overrides = {"data": {"source": saved.text, "held_out": 0.1}, "train": TUNING}
    jaxattn.train(saved.path, tmp_path / "tuned", overrides)
    assert losses_of(tmp_path / "tuned")[0] == uniform_loss(saved.edited)
    with pytest.raises(InputError, match="no optimiser state to go on with; fine-tune it instead"):
        jaxattn.train("full", tmp_path / "continued", {"train.continue_from": str(saved.path)})
    with pytest.raises(InputError, match=r"holds another run .*; choose another --out$"):
        jaxattn.train(saved.path, saved.path, overrides)


@slow
def test_a_run_keeps_its_text_wherever_that_has_moved_with_it(tmp_path):
    before = tmp_path / "before"
    before.mkdir()
    result = Tiny(before).trainer(before / "run", "train.steps=2").run()
    after = before.rename(tmp_path / "after")
    jaxattn.load(after / "run").save(after / "models/saved")
    shutil.rmtree(after / "run")
    saved = after.rename(tmp_path / "later") / "models/saved"
    assert jaxattn.evaluate(saved)["loss"] == pytest.approx(result["loss"], rel=1e-5)
    assert jaxattn.evaluate(saved, tmp_path / "later/text.jsonl", 16, 64)["trained_share"] > 0.7


@slow
def test_a_config_starts_from_it_and_is_not_scored_on_its_text(run, tmp_path):
    edited = with_a_head_of_zeros(jaxattn.load(run))
    edited.save(tmp_path / "saved")
    tiny = Tiny(tmp_path)
    write_documents(tmp_path / "text.jsonl", seed=1)
    overrides = tiny.overrides("train.steps=2", f"train.start_from={tmp_path / 'saved'}")
    jaxattn.train("full", tmp_path / "tuned", parse_overrides(overrides))
    assert losses_of(tmp_path / "tuned")[0] == uniform_loss(edited)
    (earlier,) = find_source(tmp_path / "tuned").config.data.earlier
    assert earlier.source == str(run.parent / "text.jsonl")


@slow
def test_an_export_keeps_its_history_and_has_no_text_of_its_own(run, tmp_path):
    jaxattn.export(run, tmp_path / "exported")
    jaxattn.load(tmp_path / "exported").save(tmp_path / "saved")
    assert jaxattn.evaluate(tmp_path / "saved", run.parent / "text.jsonl", 16, 64)["trained_share"] > 0.7
    with pytest.raises(InputError, match="has no text of its own"):
        jaxattn.evaluate(tmp_path / "saved")
    with pytest.raises(InputError, match="has no training text of its own"):
        jaxattn.train(tmp_path / "saved", tmp_path / "tuned", {"train.steps": 1})


def test_the_tokenizer_and_the_templates_outlast_two_saves(model, tmp_path):
    model.save(tmp_path / "once")
    jaxattn.load(tmp_path / "once").save(tmp_path / "twice")
    tokenizer = jaxattn.load(tmp_path / "twice").tokenizer
    assert tokenizer.encode_prompt(CHAT) == model.tokenizer.encode_prompt(CHAT)
    assert tokenizer.stop_tokens == model.tokenizer.stop_tokens
    assert find_source(tmp_path / "twice").text_files().keys() == model.source.text_files().keys()


def test_a_published_models_files_must_still_be_there(published, tmp_path):
    model = jaxattn.load(shutil.copytree(published, tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    with pytest.raises(InputError, match=r"source: it has no config\.json; .* so put them back"):
        model.save(tmp_path / "saved")


def test_a_model_without_a_tokenizer_is_saved(tmp_path):
    jaxattn.load(FIXTURES / "llama").save(tmp_path / "saved")
    with pytest.raises(InputError, match=r"it has no tokenizer\.json"):
        jaxattn.load(tmp_path / "saved").generate("a")


def test_weights_of_any_float_type_and_sharding_are_stored_as_float32(published, tmp_path):
    model = jaxattn.load(published, dtype="bfloat16")
    by_row = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    model.embedding.set_value(jax.device_put(model.embedding[...], by_row))
    model.blocks[0].mixer.out.kernel.set_value(np.ones(model.weights()[OUT].shape, np.float64))
    model.save(tmp_path / "saved")
    loaded = jaxattn.load(tmp_path / "saved")
    widened = {name: np.asarray(weight, np.float32) for name, weight in model.weights().items()}
    chex.assert_trees_all_equal(loaded.weights(), widened, strict=True)
    assert loaded.config.model.dtype == "bfloat16"


def deleted(array):
    copy = jnp.array(array)
    copy.delete()
    return copy


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda mixer: mixer.out.kernel.set_value(np.ones((3, 2))), rf"{OUT} has the shape \(3, 2\), but"),
        (lambda mixer: mixer.out.kernel.set_value(mixer.out.kernel[...] > 0), f"{OUT} has the type bool"),
        (lambda mixer: mixer.out.kernel.set_value(0.0), f"{OUT} is a float, not an array"),
        (lambda mixer: mixer.out.kernel.set_value(deleted(mixer.out.kernel[...])), f"{OUT} has been deleted"),
        (lambda mixer: delattr(mixer, "out"), f"{OUT} is missing"),
        (lambda mixer: setattr(mixer, "gain", nnx.Param(np.ones(2))), r"blocks\.0\.mixer\.gain has no place"),
        (lambda mixer: setattr(mixer, "scale", 7.0), r"blocks\.0\.mixer\.scale is 7\.0, but"),
    ],
    ids=["shape", "type", "number", "deleted", "removed", "added", "setting"],
)
def test_a_model_that_no_longer_fits_its_config_is_refused(model, change, message, tmp_path):
    changed = model.with_weights(model.weights())
    change(changed.mixers[0])
    for write in (changed.save, lambda out: jaxattn.export(changed, out)):
        with pytest.raises(InputError, match=message):
            write(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_misspelt_weight_and_a_copy_are_refused(model, tmp_path):
    with pytest.raises(InputError, match=f"did you mean '{OUT}'"):
        model.with_weights(model.weights() | {"blocks.0.mixer.out.kernal": 0})
    with pytest.raises(InputError, match=r"is missing; to change some, pass model\.weights\(\) \| changed"):
        model.with_weights({OUT: 0})
    with pytest.raises(InputError, match=r"use model\.with_weights\(copy\.weights\(\)\)"):
        nnx.clone(model).save(tmp_path / "out")


def test_no_folder_that_holds_something_is_written_to(model, published):
    before = files_of(published)
    for out in (published, published / "config.json"):
        with pytest.raises(InputError, match="is not empty"):
            model.save(out)
    assert files_of(published) == before
    with pytest.raises(InputError, match="saved to a local folder"):
        model.save("memory://out")


def test_a_save_that_stops_or_fails_leaves_nothing(model, tmp_path, monkeypatch):
    def fail(writer, step, **trees):
        raise SaveFailed(writer.folder, "the disk is full")

    monkeypatch.setattr(CheckpointWriter, "save", fail)
    with pytest.raises(RunError, match=r"left nothing there: the disk is full$"):
        model.save(tmp_path / "new/out")
    monkeypatch.setattr(CheckpointWriter, "save", lambda *_, **trees: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        model.save(tmp_path / "new/out")
    assert not list(tmp_path.iterdir())


def scaled(model, factor):
    return model.with_weights(model.weights() | {OUT: factor * model.weights()[OUT]})


def test_each_edit_has_its_own_digest_also_if_it_keeps_the_checksums(model, tmp_path):
    """Negating a matrix or reordering its rows leaves the sum of its bits as it was."""
    reordered = model.with_weights(model.weights() | {OUT: model.weights()[OUT][::-1]})
    edits = {"same": model, "negated": scaled(model, -1), "doubled": scaled(model, 2), "reordered": reordered}
    digests = {}
    for name, edit in (edits | {"again": model}).items():
        edit.save(tmp_path / name)
        digests[name] = find_source(tmp_path / name).weights_digest()
    assert digests.pop("again") == digests["same"]
    assert len(set(digests.values())) == len(edits)


@slow
@pytest.mark.parametrize("converted", [False, True])
def test_the_fine_tuning_of_one_edit_is_not_taken_for_that_of_another(model, converted, tmp_path):
    text = write_documents(tmp_path / "text.jsonl")

    def fine_tune(edit):
        shutil.rmtree(tmp_path / "models", ignore_errors=True)
        start = tmp_path / "models/saved"
        edit.save(start)
        if converted:
            retrofit(start, tmp_path / "models/windows", overrides={"model.window": 2}, to="window")
            start = tmp_path / "models/windows"
        return jaxattn.train(start, tmp_path / "tuned", {"data": {"source": text, "held_out": 0.1}, "train": TUNING})

    assert fine_tune(model)["loss"] == fine_tune(model)["loss"]
    with pytest.raises(InputError, match="the fine-tuned model differs"):
        fine_tune(scaled(model, -1))


@pytest.mark.parametrize("write", [LoadedModel.save, jaxattn.export])
def test_a_retrofit_that_was_begun_on_one_edit_does_not_go_on_with_another(model, write, tmp_path, monkeypatch):
    def convert(edit):
        shutil.rmtree(tmp_path / "edit", ignore_errors=True)
        write(edit, tmp_path / "edit")
        retrofit(tmp_path / "edit", tmp_path / "windows", overrides={"model.window": 2}, to="window")

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Retrofit, "_save", Mock(side_effect=Crash))
        convert(model)
    with pytest.raises(InputError, match="warm-up differs in the model's"):
        convert(scaled(model, -1))
    convert(model)
    chex.assert_trees_all_equal(jaxattn.load(tmp_path / "windows").weights(), model.weights())
