"""`jaxattn eval`, on runs and on Hugging Face checkpoints."""

import json
import math
import runpy
import shutil
import sys

import numpy as np
import pytest

import jaxattn
from jaxattn.cli.arguments import parse_overrides
from jaxattn.config.run import read_run_config
from jaxattn.data.corpus import load_corpus
from jaxattn.model.devices import Devices
from jaxattn.training.trainer import Trainer
from tests.evaluation.subjects import SMOLLM, TEXT, checkpoint, command, downloaded, evaluated, letters, losses
from tests.training.tiny import ROOT, SETTINGS, Tiny

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    checkpoint(folder / "llama")
    (folder / "text.txt").write_text(TEXT)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    Tiny(folder).trainer(folder / "run", "train.steps=1").run()
    return folder / "run"


def test_a_run_gets_the_score_that_it_stored(run, capsys):
    stored, result = json.loads((run / "result.json").read_bytes()), evaluated(capsys, run)
    assert result["bits_per_byte"] == pytest.approx(stored["bits_per_byte"], rel=1e-6)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    assert (result["step"], result["length"], result["sequences"]) == (1, 16, 4)
    assert "loss_beyond_training_length" not in result


def test_loss_beyond_the_training_length(run, folder, capsys):
    result = evaluated(capsys, run, "--data", folder / "text.txt", "--length", 40, "--sequences", 1)
    expected = losses(jaxattn.load(run), [255, *TEXT.encode()[:40]], 40)
    assert result["bits_per_byte"] == pytest.approx(expected.mean() / math.log(2), rel=1e-5)
    assert result["loss_within_training_length"] == pytest.approx(expected[:16].mean(), rel=1e-5)
    assert result["loss_beyond_training_length"] == pytest.approx(expected[16:].mean(), rel=1e-5)


def test_a_run_whose_data_changed_needs_other_text(run, tmp_path, capsys):
    record = json.loads((shutil.copytree(run, tmp_path / "run") / "run.json").read_bytes())
    (tmp_path / "run" / "run.json").write_text(json.dumps(record | {"data": {"test": "other"}}))
    assert "has changed" in command(capsys, tmp_path / "run", status=2).err


@slow
def test_a_task_is_scored_on_its_answers(folder, tmp_path, capsys):
    task = ["data.source=mqar", "data.task.pairs=4", "data.task.vocab_size=64", "train.steps=1"]
    config = read_run_config("dsa", parse_overrides([*SETTINGS, *task]))
    Trainer(config, load_corpus(config.data), tmp_path, Devices()).run()
    result = evaluated(capsys, tmp_path)
    assert result["accuracy"] == json.loads((tmp_path / "result.json").read_bytes())["accuracy"]
    assert result["tokens"] == 4 * 4 and "bits_per_byte" not in result
    assert evaluated(capsys, tmp_path, "--length", 32, "--sequences", 5)["tokens"] == 5 * 4
    unlimited = evaluated(capsys, tmp_path, "--top-k", 16)["loss"]
    assert unlimited == pytest.approx(evaluated(capsys, tmp_path, "--window", 16)["loss"], rel=1e-5)
    assert unlimited != pytest.approx(result["loss"], rel=1e-5)
    for option in (["--needle"], ["--data", folder / "text.txt"]):
        assert "synthetic task" in command(capsys, tmp_path, *option, status=2).err


@pytest.mark.parametrize("bos", [False, True])
def test_a_checkpoint_scores_the_end_of_its_first_sequences(bos, tmp_path, capsys):
    model, data = checkpoint(tmp_path / "llama", bos=bos), tmp_path / "text.jsonl"
    data.write_text(json.dumps({"body": TEXT}))
    options = "--length", 16, "--sequences", 3, "--score-from", 8, "data.text_field=body"
    result = evaluated(capsys, model, "--data", data, *options)
    loaded, sequences = jaxattn.load(model), np.reshape(letters(TEXT[:48]), (3, 16))
    expected = np.mean([losses(loaded, [1] * bos + list(sequence), 16)[-8:] for sequence in sequences])
    assert (result["tokens"], result["bytes"], result["loss"]) == (24, 24, pytest.approx(expected, rel=1e-5))


@slow
def test_every_table_is_shown(folder, capsys):
    options = "--length", 48, "--needle", "--first-token", "--window", 8, "--sink-tokens", 1
    output = command(capsys, folder / "llama", "--data", folder / "text.txt", *options)
    lines = [" ".join(line.split()) for line in output.out.splitlines()]
    assert f"tokens {len(TEXT) - 1}" in lines and any(line.startswith("32-48 34 ") for line in lines)
    assert any(line.startswith("48 ") and line.count("(0%)") == 5 for line in lines)
    assert [line.split()[0] for line in lines[-2:]] == ["0", "1"]
    assert "--window applies to 2 of the 2 layers" in output.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("llama", "name some with --data"),
        ("lama", "the nearest is 'llama'"),
        ("llama --data test.txt", "the nearest is 'text.txt'"),
        ("llama --data text.txt --length 8 --score-from 8", "leaves none of a sequence's 8"),
        ("llama --data text.txt --score-from 500", "nothing to score"),
        ("llama --data text.txt --tokens 8 --sequences 1", "give only one"),
        ("llama --data text.txt --length 8 --needle", "don't fit in 8 tokens"),
        ("llama --data text.txt --top-k 4", "needs a layer with an indexer"),
        ("llama --data text.txt train.length=4", "the keys that it can set are data.format, data.text_field"),
        ("llama --data text.txt data.encoding=utf-9", "not a text encoding"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    output = command(capsys, *arguments.split(), status=2)
    assert message in output.err.splitlines()[-1] and not output.out


def test_the_script_is_the_command(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["eval.py", str(folder / "llama")])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(ROOT / "eval.py"), run_name="__main__")
    assert "--data" in capsys.readouterr().err


@slow
@pytest.mark.optimised
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("mask", "perplexity"), [("", 15.540), ("--window 256", 64.595), ("--window 252 --sink-tokens 4", 17.017)]
)
def test_attention_sinks_as_transformers_measures_them(mask, perplexity, books, capsys):
    book = books / "test" / "pride_and_prejudice.txt"
    options = f"--length 2048 --sequences 4 --score-from 1024 {mask}".split()
    result = evaluated(capsys, downloaded(SMOLLM), "--data", book, *options)
    assert (result["tokens"], result["perplexity"]) == (4096, pytest.approx(perplexity, rel=2e-3))
