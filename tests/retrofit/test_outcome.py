"""A conversion asks for text only if it reads some, says what it changed, and names the layers after what they are."""

import json
import shutil

import numpy as np
import pytest
import yaml

import jaxattn
from jaxattn.checkpoints.loading import find_source
from jaxattn.cli.arguments import parse_overrides
from jaxattn.errors import InputError
from jaxattn.retrofit import retrofit
from jaxattn.retrofit.config import read_retrofit
from jaxattn.runtime.units import binary_bytes
from tests.evaluation.subjects import TEXT, checkpoint
from tests.models import random_tokens, relative_error, tiny_config
from tests.retrofit.test_retrofit import command
from tests.training.tiny import ROOT


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(np.random.RandomState(0).choice(TEXT.split(), 900)))
    return tmp_path / "text.txt"


def test_windows_need_no_text_and_the_command_says_what_changed(tmp_path, capsys):
    model, out = checkpoint(tmp_path / "model"), tmp_path / "out"
    output = command(capsys, "retrofit", model, "--to", "window", "--out", out, "model.window=8")
    before, after = (binary_bytes(jaxattn.cost(name, 2048)["cache_bytes"]) for name in (model, out))
    assert [" ".join(line.split()) for line in output.splitlines() if any(map(str.isalpha, line))] == [
        "Layers 0-1: attention -> window (window=8)",
        "at 2,048 tokens before after",
        f"cached {before} {after}",
        f"read for a token {before} {after}",
    ]
    assert before != after and find_source(out).config.layers == ["window", "window"]
    assert command(capsys, "retrofit", model, "--to", "window", "--out", out, "model.window=8") == output
    with pytest.raises(InputError, match="has no text of its own"):
        jaxattn.evaluate(out)

    assert jaxattn.export(out, tmp_path / "exported")["sliding_window"] == 8
    tokens = random_tokens(1, 12)
    assert relative_error(jaxattn.load(tmp_path / "exported")(tokens), jaxattn.load(out)(tokens)) < 1e-5


@pytest.mark.parametrize(
    ("to", "overrides", "uses"),
    [
        ("dsa", {}, "distil the new layers"),
        ("linear", {}, "distil the new layers"),
        ("window", {"full_layers": 1}, "choose the full_layers"),
        ("window", {"train.steps": 1}, "train the model"),
        ("window", {"full_layers": 0, "data.cache_dir": "cache"}, None),
        ("gemma2", {}, None),
    ],
)
def test_text_is_demanded_exactly_when_it_is_read(to, overrides, uses, tmp_path):
    source = find_source(checkpoint(tmp_path / "model"))
    if uses is None:
        assert not read_retrofit(source, None, overrides, to).has_text
        return
    with pytest.raises(InputError, match=f"name some with --data, to {uses}$"):
        read_retrofit(source, None, overrides, to)


def test_a_run_is_converted_while_its_text_is_away_and_still_knows_it(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/format-3/run", tmp_path / "run") / "checkpoints/2"
    retrofit(stored, tmp_path / "out", overrides={"model.window": 2}, to="window")
    with pytest.raises(InputError, match=r"the data of .*out can't be used"):
        jaxattn.evaluate(tmp_path / "out")
    shutil.copy(ROOT / "tests/stored/format-3/text.jsonl", tmp_path)
    assert find_source(tmp_path / "out").own_corpus({})[1].digests == find_source(stored).own_corpus({})[1].digests


@pytest.mark.parametrize(
    ("family", "to", "overrides", "names"),
    [
        ("llama", "gemma2", {}, ["window", "full_attention"]),
        ("llama", "gated-deltanet", {}, ["gated-deltanet"] * 2),
        ("llama", "glm-5.2", {}, ["dsa", "dsa-follower"]),
        ("gemma2", "window", {"model.window": 2}, ["sliding_attention", "window"]),
        ("gemma4_text", "dsa", {"indexer.top_k": 2}, ["dsa", "dsa-2", "dsa", "dsa-follower", "dsa-follower-2"]),
    ],
)
def test_a_converted_layer_is_named_after_its_kind(family, to, overrides, names, text, tmp_path):
    config = read_retrofit(find_source(checkpoint(tmp_path / "model", family)), text, overrides, to)
    assert config.run().layers == names
    kv_owners = [[owners.get("kv") for owners in each.owners] for each in (config.base, config.run())]
    assert kv_owners[0] == kv_owners[1]


def test_a_new_name_is_not_that_of_a_later_layer_which_stays():
    config = tiny_config("gemma2", "mixers.window.kind=window", "pattern=[global, window]", "model.depth=4")
    narrow = config.mixer("window").replace(window=2)
    converted = config.with_layers([narrow, config.mixer("window")] * 2)
    assert converted.pattern == ["window-2", "window"]
    assert [converted.mixer(name) for name in converted.pattern] == [narrow, config.mixer("window")]


@pytest.mark.slow
def test_a_folder_that_an_earlier_release_began_resumes(text, tmp_path, capsys, monkeypatch):
    """It named the layers after what they had been, and its settings lack a digest and a layer's newer key."""
    model, out = checkpoint(tmp_path / "model"), tmp_path / "out"
    keys = ["train.length=24", "warm_up.steps=1", "warm_up.sequences=1", "full_layers=1"]
    arguments = ["retrofit", model, "--data", text, "--out", out, *keys]
    monkeypatch.setattr("jaxattn.retrofit.api.choose_full_layers", lambda *_: [0])
    output = command(capsys, *arguments)
    assert output.startswith("Layer 1: attention -> dsa (top_k=3)\nLayer 0: kept")
    assert "kl_after" in output and "new_mixers" not in output

    config = yaml.safe_load((out / "config.yaml").read_text())
    config["mixers"]["full_attention-dsa"] = config["mixers"].pop("dsa")
    config["pattern"][1] = "full_attention-dsa"
    (out / "config.yaml").write_text(yaml.safe_dump(config))
    settings = json.loads((out / "warm-up/settings.json").read_text())
    settings["the new layers"] = {"full_attention": settings["the new layers"]["dsa"]}
    del settings["the new layers"]["full_attention"]["kv_from"]
    del settings["the model's digest"]
    (out / "warm-up/settings.json").write_text(json.dumps(settings))
    assert command(capsys, *arguments) == output

    (out / "run.json").unlink()  # as before the warm-up has ended, when only the settings say what it is
    (out / ".started").touch()
    with pytest.raises(InputError, match="differs in the new layers"):
        retrofit(model, out, text, parse_overrides([*keys, "indexer.top_k=5"]))
