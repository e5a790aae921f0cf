"""`jaxattn retrofit`, on runs of our own and on published models."""

import json

import chex
import numpy as np
import pytest

import jaxattn
from jaxattn.checkpoints.loading import find_source
from jaxattn.cli import main
from jaxattn.cli.arguments import parse_overrides
from jaxattn.config import kinds
from jaxattn.errors import InputError, RunError
from jaxattn.model.decoder import Model
from jaxattn.retrofit import api, distillation
from jaxattn.retrofit.config import read_retrofit
from jaxattn.retrofit.student_files import read_student, write_student
from jaxattn.training.metrics import read_metrics
from tests.evaluation.subjects import TEXT, checkpoint, evaluated
from tests.models import random_model, random_tokens, relative_error, tiny_config
from tests.training.tiny import Crash, Tiny, assert_same_run, crash_after, write_documents

slow = pytest.mark.slow
SMALL = "train.length=24", "indexer.top_k=4", "warm_up.steps=60", "warm_up.learning_rate=0.02", "warm_up.queries=16"


@pytest.fixture
def text(tmp_path):
    words = np.random.RandomState(0).choice(TEXT.split(), 900)
    (tmp_path / "text.txt").write_text(" ".join(words))
    return tmp_path / "text.txt"


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    output = capsys.readouterr()
    assert stop.value.code == 0, output.err
    return output.out


def finish(job, on_step=lambda line: None):
    weights, _ = job.warm_up()
    return job.trainer().run(on_step, initial=lambda: weights)


def job(model, out, *overrides, data=None, to="dsa"):
    source = find_source(model)
    return api.Retrofit(source, read_retrofit(source, data, parse_overrides([*SMALL, *overrides]), to), out)


def retrofitted(model, text, out, capsys):
    command(capsys, "retrofit", model, "--data", text, "--out", out, *SMALL)
    result = json.loads((out / "result.json").read_text())
    assert result["kl_after"] < 0.8 * result["kl_before"]
    return out


@slow
@pytest.mark.parametrize("family", ["qwen2", "gemma2", "qwen3_next", "kimi_linear"])
def test_a_published_model_learns_to_choose_and_is_otherwise_itself(family, text, tmp_path, capsys):
    model = checkpoint(tmp_path / "model", family)
    original, converted = jaxattn.load(model), jaxattn.load(retrofitted(model, text, tmp_path / "out", capsys))
    weights, kept = original.weights(), converted.weights()
    chex.assert_trees_all_equal({name: kept[name] for name in weights}, weights)
    choosing_all = converted.config.with_mixers(lambda mixer: kinds.with_top_k(mixer, 24) or mixer)
    tokens = random_tokens(2, 24)
    assert relative_error(Model.abstract(choosing_all).with_weights(kept)(tokens), original(tokens)) < 1e-5


@slow
def test_a_retrofit_is_scored_and_generates_without_the_published_folder(text, tmp_path, capsys):
    model = checkpoint(tmp_path / "model", "gemma2")
    out = retrofitted(model, text, tmp_path / "out", capsys)
    scoring, prompt = ("--data", text, "--length", 24, "--sequences", 4), ("--prompt", "it", "--max-tokens", 2)
    original, text_before = evaluated(capsys, model, *scoring), command(capsys, "generate", model, *prompt)
    model.rename(tmp_path / "gone")
    assert command(capsys, "generate", out, *prompt) == text_before
    whole, sparse = (evaluated(capsys, out, *scoring, "--share", *budget) for budget in (["--top-k", 24], []))
    assert (whole["loss"], whole["attention_share"]) == pytest.approx((original["loss"], 1), rel=1e-5)
    assert sparse["loss"] != whole["loss"] and 0.3 < sparse["attention_share"] < 1


@pytest.mark.parametrize(
    "architecture",
    ["gpt-oss", *(pytest.param(name, marks=slow) for name in ("gemma2", "mla", "trinity", "deltanet-window"))],
)
def test_an_indexer_that_chooses_everything_changes_nothing(architecture):
    config = tiny_config(architecture, "model.window=20" if architecture == "gpt-oss" else "model.window=5")
    indexed = config.with_mixers(lambda mixer: kinds.indexed(mixer, 2, index_norm=True) or mixer)
    assert indexed.spans == [("top_k", 2)]
    model = random_model(indexed.with_mixers(lambda mixer: kinds.with_top_k(mixer, 12) or mixer))
    original, tokens = Model.abstract(config).with_weights(model.weights()), random_tokens(2, 12)
    assert relative_error(model(tokens), original(tokens)) < 1e-5
    assert relative_error(model.extend(tokens, model.init_cache(2, 12))[0], original(tokens)) < 1e-5


@slow
def test_each_phase_resumes(tmp_path, monkeypatch):
    Tiny(tmp_path).trainer(base := tmp_path / "base", "model.depth=2").run()
    whole = job(base, tmp_path / "whole", "train.steps=4")
    finish(whole)
    assert {line["phase"] for line in read_metrics(tmp_path / "whole")} == {"train"}
    assert read_metrics(tmp_path / "whole")[0]["loss"] < read_metrics(base)[0]["loss"] - 0.5

    calls = []

    def distil(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise Crash
        return distillation.distil_indexer(*arguments)

    monkeypatch.setattr(api, "distil_indexer", distil)
    with pytest.raises(Crash):
        job(base, tmp_path / "broken", "train.steps=4").warm_up()
    with pytest.raises(Crash):
        again = job(base, tmp_path / "broken", "train.steps=4")
        finish(again, crash_after(3))
    again = job(base, tmp_path / "broken", "train.steps=4")
    finish(again)
    assert len(calls) == 3  # the first layer was not distilled again
    assert_same_run(tmp_path / "broken", tmp_path / "whole")

    with pytest.raises(InputError, match=r"differs in warm_up\.seed"):
        job(base, tmp_path / "broken", "train.steps=4", "warm_up.seed=1").warm_up()
    with pytest.raises(InputError, match="has its indexers already"):
        job(tmp_path / "whole", tmp_path / "twice")


@slow
def test_a_published_model_gets_its_sparse_phase_later(text, tmp_path, capsys):
    job(checkpoint(tmp_path / "model", bos=True), tmp_path / "warm", data=text).warm_up()
    command(
        capsys, "retrofit", tmp_path / "warm", "--out", tmp_path / "sparse", "train.steps=6", "train.learning_rate=0.02"
    )
    before, after = (evaluated(capsys, tmp_path / name) for name in ("warm", "sparse"))
    assert (before["step"], after["step"]) == (0, 6)
    assert after["loss"] < before["loss"] - 0.1


@pytest.mark.parametrize(
    ("family", "data", "overrides", "message"),
    [
        ("llama", None, [], "no training text of its own; name some with --data"),
        ("mamba2", "text", [], "no layer can take an indexer"),
        ("llama", "text", ["warm_up.step=3"], r"did you mean 'warm_up\.steps'"),
        ("llama", "text", ["model.width=3"], "unknown key 'model.width'"),
        ("llama", "text", ["data.tokenizer=bytes"], "the model keeps its own"),
    ],
)
def test_refusals(family, data, overrides, message, tmp_path):
    with pytest.raises(InputError, match=message):
        job(checkpoint(tmp_path / "model", family), tmp_path / "out", *overrides, data=data)
    assert not (tmp_path / "out").exists()


@slow
@pytest.mark.parametrize("bos", [True, False])
def test_the_sparse_phase_starts_its_sequences_as_eval_does(text, tmp_path, capsys, bos):
    sparse = job(checkpoint(tmp_path / "model", bos=bos), tmp_path / "out", "train.steps=1", data=text)
    result = finish(sparse)
    assert evaluated(capsys, tmp_path / "out")["loss"] == pytest.approx(result["loss"], rel=1e-5)
    assert (
        sparse.trainer().plan.stages[0].batch(0).inputs[:, 0] == sparse.trainer().corpus.tokenizer.start
    ).all() == bos


@slow
def test_a_run_keeps_its_held_out_text_whatever_it_is_retrofitted_on(text, tmp_path):
    tiny, test = Tiny(tmp_path), write_documents(tmp_path / "test.jsonl", seed=1)
    (base := tiny.trainer(tmp_path / "base", f"data.test={test}")).run()
    same, other = (
        job(tmp_path / "base", tmp_path / "out", data=data)._corpus for data in (tmp_path / "text.jsonl", text)
    )
    assert same.digests.items() >= base.corpus.digests.items()
    assert [other.digests[split] == digest for split, digest in base.corpus.digests.items()] == [False, True, True]


def test_a_warm_up_file_with_zeroed_bytes_is_refused_at_once(text, tmp_path):
    (kept := tmp_path / "out/warm-up").mkdir(parents=True)
    write_student(path := kept / "layer-1.safetensors", student := {"kernel": np.ones((4, 4), np.float32)})
    np.testing.assert_equal(read_student(path), student)
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.raises(RunError, match=r"layer-1\.safetensors is damaged \(its checksum differs"):
        job(checkpoint(tmp_path / "model"), tmp_path / "out", data=text)
