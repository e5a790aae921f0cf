import numpy as np
import pytest

from jaxattn.config.train import StepConfig
from jaxattn.data import overlap
from jaxattn.data.corpus import load_corpus
from jaxattn.errors import InputError
from tests.data.texts import config_of, corpus_of, json_lines, prose, write


@pytest.mark.parametrize("seed", range(5))
def test_long_passages_are_found_to_the_token_and_short_ones_are_not(seed, monkeypatch):
    monkeypatch.setattr(overlap, "_TOKENS_AT_ONCE", 97)
    random = np.random.default_rng(seed)
    other = random.integers(0, 100, 3000).astype("u2")
    text = random.integers(100, 200, 1003).astype("u2")
    for begin, size in ((0, 20), (101 + seed, 20), (207, 19), (300, 333), (978, 25)):
        place = random.integers(3000 - size)
        text[begin : begin + size] = other[place : place + size]
    found, empty = overlap.shared_passages([text, text[:5]], other, 10)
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
