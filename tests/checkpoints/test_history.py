"""An export is not scored on the text that its run was trained on."""

import random
import shutil

import pytest

import jaxattn
from jaxattn.cli.arguments import parse_overrides
from jaxattn.errors import InputError
from tests.checkpoints.with_text import with_text
from tests.data.texts import json_lines, write
from tests.training.tiny import SETTINGS

pytestmark = pytest.mark.slow

TUNING = {"steps": 2, "length": 16, "batch": 4, "micro_batches": 1, "eval_tokens": 64}


def new_records(count, seed):
    chance = random.Random(seed)
    return ["".join(chance.choices("usernati", k=40)) for _ in range(count)]


TEXT = new_records(100, seed=0)
TRAINED = TEXT[:60]  # the end of the text is held out


def write_records(path, records):
    return str(write(path, json_lines(records)))


def fine_tune(model, out, source, **data):
    return jaxattn.train(model, out, {"train": TUNING, "data": {"source": source, "held_out": 0.1, **data}})


def export_of_a_run(folder, tokenizer):
    source = write_records(folder / "text.jsonl", TEXT)
    if tokenizer == "published":
        fine_tune(with_text("mistral", folder / "published"), folder / "run", source)
    else:
        keys = [*SETTINGS, "train.steps=2", f"data.source={source}", f"data.tokenizer={tokenizer}"]
        jaxattn.train("full", folder / "run", parse_overrides(keys))
    jaxattn.export(folder / "run", folder / "export")
    return folder / "export"


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:320", "published"])
def test_trained_text_is_known_after_the_run_is_deleted(tmp_path, tokenizer):
    export = export_of_a_run(tmp_path, tokenizer)
    shutil.rmtree(tmp_path / "run")
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in export.iterdir() if path.is_file())

    assert jaxattn.evaluate(export, write_records(tmp_path / "seen.jsonl", TRAINED), 16, 64)["trained_share"] == 1
    assert (
        jaxattn.evaluate(export, write_records(tmp_path / "new.jsonl", new_records(9, 1)), 16, 64)["trained_share"] == 0
    )

    # Every other record was trained on, and so half of whatever is held out.
    mixed = [record for pair in zip(TRAINED, new_records(60, seed=2), strict=True) for record in pair]
    result = fine_tune(export, tmp_path / "tuned", write_records(tmp_path / "mixed.jsonl", mixed))
    assert result["unscored_share"] == pytest.approx(0.5, abs=0.06)


def test_an_export_whose_text_has_changed_is_refused_until_a_copy_is_named(tmp_path):
    export = export_of_a_run(tmp_path, "bytes")
    jaxattn.export(export, tmp_path / "again")
    grown = write_records(tmp_path / "text.jsonl", random.Random(0).sample(TEXT + new_records(100, seed=1), 200))
    for model in (export, tmp_path / "again"):
        with pytest.raises(InputError, match="what was trained on is no longer known"):
            fine_tune(model, tmp_path / "tuned", grown)
    assert jaxattn.evaluate(export, grown, 16, 64)["trained_share"] is None

    copy = {"source": write_records(tmp_path / "copy.jsonl", TEXT), "held_out": 0.1}
    assert fine_tune(export, tmp_path / "tuned", grown, earlier=[copy])["unscored_share"] > 0.2


def test_side_by_side_no_model_is_scored_on_the_text_of_an_export(tmp_path):
    export = export_of_a_run(tmp_path, "published")
    half_seen = write_records(tmp_path / "test.jsonl", TRAINED[:10] + new_records(10, seed=1))
    other_text = write_records(tmp_path / "other.jsonl", new_records(50, seed=2))
    fine_tune(tmp_path / "published", tmp_path / "other", other_text, test=half_seen)
    for result in jaxattn.compare([tmp_path / "other", export], lengths=16):
        assert result["unscored_share"] == pytest.approx(0.5, abs=0.03)


def test_on_another_machine_an_export_is_like_any_published_model(tmp_path, monkeypatch):
    export = export_of_a_run(tmp_path, "bytes")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    assert "trained_share" not in jaxattn.evaluate(export, tmp_path / "text.jsonl", 16, 64)


def test_an_export_needs_no_cache(tmp_path, monkeypatch, capsys):
    export = export_of_a_run(tmp_path, "bytes")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "text.jsonl"))  # no folder can be made under a file
    jaxattn.export(tmp_path / "run", tmp_path / "again")
    assert "the export has no record of its training text" in capsys.readouterr().err
    assert (tmp_path / "again/model.safetensors").read_bytes() == (export / "model.safetensors").read_bytes()
