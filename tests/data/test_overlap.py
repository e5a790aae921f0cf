import random

import numpy as np
import pytest
import tokenizers

from jaxattn.config.data import DataConfig
from jaxattn.config.train import StepConfig
from jaxattn.data import overlap, short_documents
from jaxattn.data.corpus import load_corpus
from jaxattn.errors import InputError
from tests.data.texts import config_of, corpus_of, documents, json_lines, prose, write


@pytest.mark.parametrize("seed", range(5))
def test_long_passages_are_found_to_the_token_and_short_ones_are_not(seed, monkeypatch):
    monkeypatch.setattr(overlap, "_TOKENS_AT_ONCE", 97)
    chance = np.random.default_rng(seed)
    other = chance.integers(0, 100, 3000).astype("u2")
    text = chance.integers(100, 200, 1003).astype("u2")
    for begin, size in ((0, 20), (101 + seed, 20), (207, 19), (300, 333), (978, 25)):
        place = chance.integers(3000 - size)
        text[begin : begin + size] = other[place : place + size]
    found, empty = overlap.shared_passages([text, text[:5]], [other[:1500], other], 10)
    assert (found.tolist(), empty.tolist()) == ([0, 20, 101 + seed, 121 + seed, 300, 633, 978, 1003], [])


def scored_text(corpus, split, tokens=None):
    sequences = corpus.sequences(split, StepConfig(length=50, batch=1))
    batch = sequences.read(sequences.sample(tokens))
    return batch.targets[batch.scored].astype(np.uint8).tobytes().decode(errors="ignore")


def test_a_chapter_of_a_training_book_is_not_scored(tmp_path):
    book = prose(3000)
    fresh = prose(100, seed=1).upper()
    chapter = book[5000:7000]
    source = write(tmp_path / "book.txt", book)
    test = write(tmp_path / "test.jsonl", json_lines([chapter, fresh]))
    corpus = corpus_of(source, test=test)
    assert scored_text(corpus, "test") == fresh
    assert scored_text(corpus, "test", tokens=1)
    share = len(chapter.encode()) / len((chapter + fresh).encode())
    assert corpus.test.unscored_share == share and corpus.notes[0].startswith(f"{share:.1%} of the test text")
    assert scored_text(corpus_of(source, test=test, overlap_bytes="none"), "test") == chapter + fresh


def test_nothing_is_chosen_on_a_passage_of_the_test_text(tmp_path):
    shared = prose(200, seed=1)
    own = prose(50, seed=2).upper()
    files = {"validation": json_lines([shared, own]), "test": json_lines([shared])}
    given = {key: write(tmp_path / f"{key}.jsonl", text) for key, text in files.items()}
    corpus = corpus_of(write(tmp_path / "a.txt", prose(500)), **given)
    assert (scored_text(corpus, "validation"), scored_text(corpus, "test")) == (own, shared)


def test_text_that_only_repeats_itself_has_nothing_to_score(tmp_path):
    with pytest.raises(InputError, match=r"all of the test text is in long passages .*data\.overlap_bytes=none"):
        corpus_of(write(tmp_path / "a.txt", "the cat sat on the mat. " * 2000))


def test_held_out_text_stays_that_of_an_earlier_source(tmp_path):
    text = prose(9000)
    old = write(tmp_path / "old.txt", text)
    new = write(tmp_path / "new.txt", prose(900, seed=1) + text[-400:])
    before = corpus_of(old)
    after = load_corpus(config_of(new).replace(earlier=[config_of(old)], keep_held_out=True))
    assert (after.test.digest, before.test.unscored_share) == (before.test.digest, 0)
    assert scored_text(after, "test") + text[-400:] == scored_text(before, "test")


def short_records(count, seed=0, size=140):
    chance = random.Random(seed)
    return ["Record: " + "".join(chance.choices("abcdefgh ", k=size - 8)) for _ in range(count)]


@pytest.mark.parametrize(
    "size, form", [(140, "records"), (12, "records"), (140, "lines of a file"), (140, "records with a line break")]
)
@pytest.mark.parametrize("where", ["source", "stage"])
def test_short_records_that_another_source_or_stage_holds_are_not_scored(tmp_path, size, form, where):
    records = list(dict.fromkeys(short_records(300, size=size)))
    source = write(tmp_path / "all.jsonl", json_lines(records))
    test = documents(corpus_of(source, held_out=0.1).test)
    subset = random.Random(1).sample(records, 150)
    if form == "lines of a file":
        other = write(tmp_path / "subset.txt", "\n".join(subset))
    else:
        ending = "" if form == "records" else "\n"
        other = write(tmp_path / "subset.jsonl", json_lines([record + ending for record in subset]))
    given = {key: str(write(tmp_path / f"{key}.txt", key * 9)) for key in ("validation", "test")}

    if where == "stage":
        config = config_of(source, held_out=0.1).replace(earlier=[config_of(other, **given)])
    else:
        mix = {"all": {"source": str(source)}, "other": {"source": str(other), **given}}
        config = DataConfig.parse({"mix": mix, "held_out": 0.1})
    corpus = load_corpus(config)
    unseen = [record for record in test if record not in subset]
    assert 0 < len(unseen) < len(test)
    assert scored_text(corpus._replace(test=corpus.sources[next(iter(config.sources))].test), "test") == "".join(unseen)


def save_as(form, records, folder):
    """Saves the records in one of the ways that people do, and returns the source."""
    if form == "a file each":
        for number, record in enumerate(records):
            write(folder / "files" / f"{number}.txt", record + "\n")
        return folder / "files"
    if form == "lines":
        return write(folder / "lines.txt", "\r\n".join(records))
    if form == "paragraphs":
        return write(folder / "paragraphs.txt", "\n\n".join("  " + record for record in records))
    return write(folder / "records.jsonl", json_lines(records))


@pytest.mark.parametrize("tokenizer", ["bytes", "across lines"])
@pytest.mark.parametrize("form", ["a file each", "lines", "paragraphs"])
@pytest.mark.parametrize("reformatted", ["training text", "test text"])
def test_short_records_are_found_however_they_are_saved(tmp_path, monkeypatch, tokenizer, form, reformatted):
    monkeypatch.setattr(short_documents, "_TOKENS_AT_ONCE", 500)
    records = [f"{record[:40]}\n{record[40:].strip()}." for record in short_records(120, size=90)]
    if tokenizer != "bytes":  # as in Qwen's, a full stop and the line break after it are one token
        subwords = tokenizers.ByteLevelBPETokenizer()
        subwords.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        subwords.train_from_iterator([".\n", ".\r\n", "  ", *records], 300, min_frequency=1, show_progress=False)
        tokenizer = tmp_path / "tokenizer.json"
        subwords.save(str(tokenizer))
    trained, unseen = records[:100], records[100:]
    test = [record for pair in zip(trained[::-5], unseen, strict=True) for record in pair]
    corpus = corpus_of(
        save_as(form if reformatted == "training text" else "records", trained, tmp_path / "train"),
        test=save_as(form if reformatted == "test text" else "records", test, tmp_path / "test"),
        validation=write(tmp_path / "validation.txt", prose(50)),
        tokenizer=tokenizer,
    )
    scored = corpus.test.tokens["id"][corpus.test.is_scored(np.arange(len(corpus.test.tokens)))]
    assert sorted("".join(corpus.tokenizer.decode(scored).split()).split(".")) == sorted(
        "".join("".join(unseen).split()).split(".")
    )


def test_a_line_that_is_a_training_document_by_chance_is_scored(tmp_path):
    source = write(tmp_path / "train.jsonl", json_lines(["Yes.", *short_records(200)]))
    assert corpus_of(source, test=write(tmp_path / "test.txt", "Was it?\nYes.\nGood.")).test.unscored_share == 0


def test_a_source_that_was_trained_on_whole_is_not_split_afterwards(tmp_path):
    first, second = (config_of(write(tmp_path / f"{n}.jsonl", json_lines(short_records(200, n)))) for n in (0, 1))
    with pytest.raises(InputError, match="all of the test text is in long passages or documents of the training text"):
        load_corpus(second.replace(earlier=[first, second.replace(keep_held_out=True)]))


def test_each_source_of_a_mix_is_searched_once_however_many_there_are(tmp_path, monkeypatch):
    searched = []
    rolling = overlap._BlockHasher.rolling
    monkeypatch.setattr(overlap._BlockHasher, "rolling", lambda *call: searched.append(len(call[1])) or rolling(*call))
    mix = {f"s{n}": {"source": str(write(tmp_path / f"{n}.txt", prose(3000, n)))} for n in range(12)}
    corpus = load_corpus(DataConfig.parse({"mix": mix}))
    assert sum(searched) == sum(len(part.tokens) for _, part in corpus.train.parts + corpus.test.parts)
