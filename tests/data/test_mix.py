"""Several sources at once, and a cache that stands in for their files."""

import json
import shutil

import numpy as np
import pytest

import jaxattn
from jaxattn.config.data import DataConfig
from jaxattn.config.train import StepConfig
from jaxattn.data.batches import apportion
from jaxattn.data.corpus import load_corpus
from jaxattn.data.sources import training_sources
from jaxattn.errors import InputError


@pytest.fixture
def mix(tmp_path, monkeypatch):
    """Short documents of a to c, and of x to z with every fourth long."""
    monkeypatch.chdir(tmp_path)
    random = np.random.RandomState(0)
    for name, letters, sizes in (("web", "abc", [30] * 200), ("books", "xyz", [1500, 40, 40, 40] * 30)):
        texts = ("".join(random.choice(list(letters), size)) for size in sizes)
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    sources = {"web": {"source": "web.jsonl", "weight": 3}, "books": {"source": "books.jsonl", "min_tokens": 100}}
    return {"mix": sources, "held_out": 0.05, "cache_dir": "cache"}


def test_weights_are_shares_of_the_tokens_and_no_sequence_repeats_within_a_pass(mix):
    sequences = load_corpus(DataConfig.parse(mix)).sequences("train", StepConfig(length=20, batch=3))
    numbers = np.concatenate([sequences.of_step(0, step, 3) for step in range(40)])
    assert len(set(numbers)) == 120
    targets = sequences.read(numbers).targets
    assert (targets[:, 0] < ord("x")).mean() == 0.75
    np.testing.assert_array_equal(sequences.of_step(0, 17, 3), numbers[51:54])
    np.testing.assert_array_equal(sequences.position_counts(numbers), np.bincount(sequences.positions(numbers)))


def test_held_out_text_that_only_repeats_its_source_is_refused_by_that_sources_keys(mix, tmp_path):
    (tmp_path / "some.jsonl").write_text((tmp_path / "web.jsonl").read_text().splitlines()[0])
    mix["mix"]["web"]["test"] = "some.jsonl"
    with pytest.raises(InputError, match=r"repeats one in data\.mix\.web\.source; set data\.mix\.web\.test"):
        load_corpus(DataConfig.parse(mix))


def test_each_file_of_a_mix_is_read_a_fixed_number_of_times(mix, tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr("jaxattn.data.sources.file_documents", lambda path, _: opened.append(path) or [[path.name]])
    sources = {str(number): {"source": f"{number}.txt", "test": f"held-{number}.txt"} for number in range(10)}
    for source in sources.values():
        for name in source.values():
            (tmp_path / name).touch()
    training_sources(DataConfig.parse({"mix": sources}))
    assert len(opened) == len(set(opened)) == 20


def test_one_more_sequence_adds_one_to_one_source():
    shares = {"a": 0.6, "b": 0.1, "c": 0.3}
    counts = np.array([list(apportion(shares, count).values()) for count in range(200)])
    assert (np.diff(counts, axis=0) >= 0).all() and (counts.sum(1) == np.arange(200)).all()
    assert np.abs(counts - np.outer(np.arange(200), list(shares.values()))).max() <= 1


def test_each_source_has_its_own_held_out_text_and_long_documents_only(mix):
    corpus = load_corpus(DataConfig.parse(mix))
    web, books = corpus.scored_apart.values()
    assert web.test.tokens["id"].max() < ord("x") <= books.test.tokens["id"].min()
    assert set(books.train.sizes) == set(books.test.sizes) == {1500}


def test_what_one_source_holds_out_is_not_scored_if_another_trains_on_it(mix):
    with open("books.jsonl") as books, open("copy.jsonl", "w") as copy:  # noqa: PTH123
        copy.writelines(reversed(books.readlines()))
    mix["mix"]["copy"] = {"source": "copy.jsonl"}
    with pytest.raises(InputError, match=r"all of the test text is in long passages.*data\.mix\.books\.test"):
        load_corpus(DataConfig.parse(mix))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": "web.jsonl"}, "both name the text"),
        ({"mix": {"a": {"source": "web.jsonl", "weight": 0}}}, "weight above 0"),
        ({"mix": {"a": {"source": "web.jsonl", "min_tokens": 31}}}, "longest document has 30 tokens"),
        ({"mix": {"a": {"source": "web.jsonl", "encoding": "utf-9"}}}, r"mix\.a\.encoding: 'utf-9' is not"),
        ({"mix": {"a": {"source": "wbe.jsonl"}}}, r"data\.mix\.a\.source .* does not exist"),
    ],
)
def test_a_wrong_mix_is_refused(mix, change, message):
    with pytest.raises(InputError, match=message):
        load_corpus(DataConfig.parse(mix | change))


@pytest.mark.parametrize("role", ["source", "test"])
@pytest.mark.parametrize(
    ("name", "content", "key"),
    [
        ("a.jsonl", b'{"body": "a"}', "text_field"),
        ("a.csv", b"id,body\n1,a", "text_field"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "text_field"),
        ("a.jsonl.00", b"{}", "format"),
        ("a.tsv", b'text\n"a" b', "format"),
        ("a.npy", b"a\0" * 9, "format"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "encoding"),
    ],
)
def test_an_error_names_the_keys_of_its_own_source(mix, tmp_path, role, name, content, key):
    (tmp_path / name).write_bytes(content)
    mix["mix"]["web"][role] = name
    with pytest.raises(InputError, match=rf"data\.mix\.web\.{key}"):
        load_corpus(DataConfig.parse(mix))


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:320"])
def test_a_prepared_cache_serves_without_the_files(mix, tmp_path, monkeypatch, tokenizer):
    mix["tokenizer"] = tokenizer
    prepared = jaxattn.prepare({"data": mix, "train": {"steps": 10, "length": 32, "batch": 4}})
    before = load_corpus(DataConfig.parse(mix))
    if tokenizer == "bytes":
        web, books = prepared["sources"]
        assert (web["documents"], web["tokens"], web["passes"]) == (180, 5400, pytest.approx(30 / 169))
        assert books["tokens_with_context"] == {1024: 476 * books["documents"], 4096: 0}
    shutil.copytree("cache", tmp_path / "elsewhere/cache")
    monkeypatch.chdir(tmp_path / "elsewhere")
    after = load_corpus(DataConfig.parse(mix))
    assert (after.digests, after.scoring) == (before.digests, before.scoring)
    with pytest.raises(InputError, match="prepare it again"):
        load_corpus(DataConfig.parse(mix | {"tokenizer": "bpe:384"}))
