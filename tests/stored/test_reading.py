"""A stored run whose source is read otherwise now loads, and resumes as it was or is refused with the reason."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers

import jaxattn
from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.config.run import read_run_config
from jaxattn.data.corpus import load_corpus
from jaxattn.data.sources import find_parts
from jaxattn.data.store import cached_folder, digest_of
from jaxattn.data.tokenizer import tokenizer_for
from jaxattn.errors import InputError
from jaxattn.training.identity import digests_of
from tests.data.texts import config_of, stream_of, write


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-3"), tmp_path / "copy"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def changes_on(source):
    """Lists how the stored run's data differs from what that source gives."""
    config = read_run_config("run/config.yaml", {"data": {"source": source}})
    stored = RunFolder("run").spec().digests.data
    return [
        split
        for split, digest in digests_of(config, load_corpus(config.all_data)).data.items()
        if stored[split] != digest
    ]


def test_a_run_on_all_of_a_folder_of_splits_is_refused_and_can_go_on_as_it_was():
    # Identical files count once, so these two were read as the run's own text.
    text = Path("text.jsonl").read_text()
    write(Path("ds/train.jsonl"), text)
    write(Path("ds/test.jsonl"), text)
    assert changes_on("ds@all") == []
    write(Path("ds/test.jsonl"), json.dumps({"text": "other words, " * 20}))
    with pytest.raises(InputError, match=r"train data differs.*read otherwise now.*FOLDER@all"):
        jaxattn.train("run/config.yaml", "run", {"data": {"source": "ds"}})


def test_tokens_that_were_cached_when_special_tokens_were_plain_text_are_not_used():
    subwords = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "<": 1, ">": 2}, []))
    subwords.add_special_tokens(["<a>"])
    subwords.save("tokenizer.json")
    digests = {}
    for text in ("aa", "a<a>"):
        config = config_of(write(Path("a.txt"), text), tokenizer="tokenizer.json")
        (part,) = find_parts("data.source", "a.txt", config)
        released_digest = digest_of(tokenizer_for(config).json, part.digest)
        cached_folder(None, released_digest, lambda folder: write(folder / "tokens", "stale"))
        stream = stream_of("a.txt", tokenizer="tokenizer.json")
        digests[text] = (stream.tokens["id"].tolist(), stream.digest == released_digest)
    # A run resumes only if its digest is what it was.
    assert digests == {"aa": ([0, 0], True), "a<a>": ([0, 3], False)}
