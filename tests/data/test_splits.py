"""A source whose files are a data set's splits."""

import gzip
from pathlib import Path

import pytest

from jaxattn.config.data import DataConfig
from jaxattn.data.corpus import load_corpus
from jaxattn.data.sources import absolute, find_parts
from jaxattn.errors import InputError
from tests.data.test_sources import parquet, refusal
from tests.data.texts import config_of, corpus_of, documents, json_lines, read, write


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "test [1]/.keep", "").parent)


def make(names):
    """Writes files in `ds`, each of whose documents starts with the file's name."""
    for name in names.split():
        texts = [f"{name} {number}" for number in range(50)]
        content = json_lines(texts) if ".json" in name else "\n<|endoftext|>\n".join(texts)
        content = parquet(text=texts) if ".parquet" in name else content.encode()
        write(Path("ds", name), gzip.compress(content) if name.endswith(".gz") else content)


def files_of(stream):
    return " ".join(sorted({text.split()[0] for text in documents(stream)}))


def splits_of(source="ds", **settings):
    return [files_of(stream) for stream in corpus_of(source, **settings)[:3]]


@pytest.mark.parametrize(
    "splits",
    [
        ["train.jsonl", "validation.jsonl", "test.jsonl"],
        ["TRAIN.jsonl.gz", "Dev.parquet", "testset.json"],
        ["wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"],
        ["train/a.txt train/test.txt", "val/a.txt", "test/b.txt"],
        ["StoriesTrain.txt", "StoriesEval.txt", "StoriesTest.txt"],
        ["c4-train.00000-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz", "c4-test.0.json.gz"],
        ["de/train_data.txt en/train_data.txt", "de/dev_data.txt en/dev_data.txt", "en/test_data.txt"],
        [
            "data/train-00000-of-00002-8e3f0a6cb1d27745.parquet data/train-00001-of-00002.parquet",
            "data/validation-00000-of-00001-ab12cd34ef56ab78.parquet",
            "data/test-00000-of-00001.parquet",
        ],
    ],
    ids=lambda splits: splits[1],
)
def test_files_that_are_named_as_splits_are_the_splits(splits):
    make(" ".join([*splits, "README.md"]))
    assert splits_of("ds") == splits_of("ds/**/*") == splits_of(absolute("ds/*")) == splits


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("train.txt val.txt", ["train.txt", "val.txt", "train.txt"]),
        ("train.txt test.txt", ["train.txt", "train.txt", "test.txt"]),
        ("train.txt eval.txt", ["train.txt", "train.txt", "eval.txt"]),
    ],
)
def test_a_split_that_is_missing_is_cut_from_the_training_split(names, splits):
    make(names)
    assert splits_of() == splits


@pytest.mark.parametrize(
    "names",
    [
        "emma.txt the-test-of-time.txt",
        "night-train.txt test-pilot.txt the-acid-test.txt",
        "the-test-of-time.txt train.txt",
        "latest.jsonl more.jsonl train.jsonl",
        "index.md testing.md training.md",
        "main.py test/util.py train.py",
        "test-0.jsonl test-1.jsonl",
    ],
)
def test_other_files_are_all_text(names):
    make(names)
    assert {text.split()[0] for text in read("ds")} == set(names.split())


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train.jsonl test.jsonl extra.jsonl", "test.jsonl, which seems held out, and extra.jsonl, which is in no"),
        ("a.txt valid/b.txt", "valid/b.txt, which seems held out"),
        ("train/a.md test/a.md notes.md", "test/a.md, which seems held out"),
        ("train.txt test_clean.txt", "test_clean.txt, which may be held out"),
        ("train_big.jsonl my_test_v2.jsonl", "my_test_v2.jsonl, which may be held out"),
        ("train.txt dev.txt val.txt", "dev and val, of which either may be the validation split"),
        ("valid.txt test.txt", "has no train split"),
    ],
)
def test_unclear_names_are_refused_with_a_remedy_that_works(names, message):
    make(names)
    assert message in refusal("ds") and "'ds@all'" in refusal("ds")
    assert len(read("ds@all")) == len(read(absolute("ds/*@all"))) == 50 * len(names.split())


def test_held_out_text_that_the_user_names_comes_first():
    make("train.txt valid.txt test.txt ../other.txt")
    assert splits_of(test="other.txt") == ["train.txt", "valid.txt", "../other.txt"]
    assert splits_of(test="ds/valid.txt") == ["train.txt", "train.txt", "valid.txt"]
    assert splits_of("other.txt", validation="ds", test="ds") == ["../other.txt", "valid.txt", "test.txt"]
    assert splits_of("ds@train") == ["train.txt"] * 3
    make("extra.txt")
    assert splits_of(validation="ds/valid.txt", test="ds/test.txt") == ["extra.txt train.txt", "valid.txt", "test.txt"]


def test_eval_is_given_the_test_split():
    make("train.txt valid.txt test.txt")
    (part,) = find_parts("--data", "ds", config_of("ds"))
    assert "".join(next(part.documents())) == "test.txt 0"
    Path("ds/test.txt").unlink()
    with pytest.raises(InputError, match=r"--data 'ds' has no test split; name .*'ds@validation'"):
        find_parts("--data", "ds", config_of("ds"))


def test_each_source_of_a_mix_has_its_own_splits():
    make("a/train.txt a/test.txt b/train.txt b/dev.txt")
    corpus = load_corpus(DataConfig.parse({"mix": {"a": {"source": "ds/a"}, "b": {"source": "ds/b"}}}))
    assert [list(map(files_of, source)) for source in corpus.sources.values()] == [
        ["a/train.txt", "a/train.txt", "a/test.txt"],
        ["b/train.txt", "b/dev.txt", "b/train.txt"],
    ]


def test_a_bpe_learns_from_the_training_split_alone():
    make("train.txt valid.txt")
    write(Path("ds/test.txt"), "zebra " * 500)
    assert "zebra" not in corpus_of("ds", tokenizer="bpe:320").tokenizer.json
