import dataclasses

import numpy as np
import pytest
from scipy import stats

from jaxattn.config.data import TASKS, DataConfig
from jaxattn.data.batches import Sequences
from jaxattn.data.corpus import load_corpus
from jaxattn.data.sources import absolute
from jaxattn.data.tokenizer import tokenizer_for
from jaxattn.errors import InputError
from jaxattn.tasks.task import SPLITS, Draws


def corpus_of(source, **task):
    return load_corpus(DataConfig.parse({"source": source, "task": task}))


def sequences_of(source, length=64, split="train", **task):
    corpus = corpus_of(source, **task)
    return Sequences(getattr(corpus, split), length, corpus.tokenizer.start)


def examples(source, length, count=200, **task):
    batch = sequences_of(source, length, **task).read(np.arange(count))
    return zip(batch.inputs, batch.targets, strict=True)


@pytest.mark.parametrize(
    ("length", "task"), [(64, {}), (129, {"pairs": 8, "vocab_size": 255}), (64, {"vocab_size": 34})]
)
def test_mqar_has_pairs_first_and_asks_for_each_key_once(length, task):
    pairs = task.get("pairs", 16)
    vocab_size = task.get("vocab_size", 8192)
    for inputs, targets in examples("mqar", length, **task):
        table = dict(inputs[: 2 * pairs].reshape(-1, 2))
        assert len(table) == len(set(table.values())) == pairs
        assert 0 < min(table) <= max(table) < vocab_size // 2 <= min(table.values()) <= inputs.max() < vocab_size
        asked = np.flatnonzero(targets >= 0)
        assert asked.min() >= 2 * pairs and not (asked % 2).any()
        assert sorted(zip(inputs[asked], targets[asked], strict=True)) == sorted(table.items())


def test_mqar_filler_is_random_or_zero():
    def filler(**task):
        batch = sequences_of("mqar", 128, vocab_size=64, **task).read(np.arange(50))
        return set(batch.inputs[:, 32:][~batch.scored[:, 32:]])

    assert filler() == set(range(64))
    assert filler(random_filler=False) == {0}


@pytest.mark.parametrize("power", [0.01, 1])
def test_mqar_gaps_are_a_power_law_drawn_without_replacement(power):
    count = 4000
    pairs = 4
    slots = 28
    batch = sequences_of("mqar", 64, pairs=pairs, power=power).read(np.arange(count))
    weights = np.arange(1, slots + 1) ** (power - 1.0)
    weights /= weights.sum()

    first_key = (batch.targets == batch.inputs[:, 1:2])[:, 2 * pairs :: 2].sum(0)
    assert stats.chisquare(first_key, count * weights).pvalue > 1e-3
    random = np.random.RandomState(0)
    drawn = np.concatenate([random.choice(slots, pairs, replace=False, p=weights) for _ in range(count)])
    assert stats.chi2_contingency([batch.scored[:, 2 * pairs :: 2].sum(0), np.bincount(drawn)]).pvalue > 1e-3


def test_distinct_draws_are_uniform_over_orderings():
    orderings, counts = np.unique(Draws(0, np.arange(12000)).distinct(5, 3), axis=0, return_counts=True)
    assert len(orderings) == 5 * 4 * 3
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("length", [32, 100])
def test_selective_copy_gives_back_what_is_not_blank_in_order(length):
    for inputs, targets in examples("selective-copy", length):
        prompt = inputs[:-16]
        assert list(targets) == [-1] * (length - 16) + list(prompt[prompt != 0])
        assert prompt.max() < 15 and (inputs[-16:] == 15).all()


def test_passkey_asks_for_the_digits_after_the_marker_at_every_depth():
    depths = set()
    for inputs, targets in examples("passkey", 32, 400):
        (depth,) = np.flatnonzero(inputs == 10)
        digits = list(inputs[depth + 1 : depth + 6])
        assert list(targets) == [-1] * 27 + digits
        assert list(inputs[-5:]) == [11, *digits[:-1]]
        assert (inputs < 10).sum() == 9 and inputs.max() < 64
        depths.add(depth)
    assert depths == set(range(22))


@pytest.mark.parametrize("source", TASKS)
def test_no_example_comes_twice_in_any_step_seed_or_split(source):
    train, *held_out = (sequences_of(source, split=split) for split in SPLITS)
    steps = [(seed, step) for seed in (0, 1, 2**32 - 1) for step in (0, 1, 2, 10**6)]
    batches = [train.read(train.of_step(seed, step, 500)) for seed, step in steps]
    batches += [sequences.read(sequences.sample(None)) for sequences in held_out]
    assert len({sequence.tobytes() for batch in batches for sequence in batch.inputs}) == 12 * 500 + 2 * 3000


@pytest.mark.parametrize("source", TASKS)
def test_rows_are_whole_examples_that_can_be_read_apart(source):
    sequences = sequences_of(source)
    chosen = sequences.of_step(3, 7, 6)
    batch = sequences.read(chosen)
    np.testing.assert_equal(sequences.read(chosen[4:]), [field[4:] for field in batch])
    assert {field.dtype for field in batch} == {np.dtype(np.int32)}
    assert batch.tokens == 6 * 64 and not batch.segment_ids.any()
    np.testing.assert_equal(sequences.position_counts(chosen), np.bincount(sequences.positions(chosen)))
    assert (sequences.target_bytes(chosen) == 1).all()
    assert dataclasses.replace(sequences, length=96).read(sequences.sample(200)).inputs.shape == (4, 96)


@pytest.mark.parametrize("source", ["mqar", "selective-copy", "passkey"])
def test_a_stored_config_gives_back_the_vocabulary_and_the_examples(source, tmp_path):
    config = DataConfig.parse({"source": source, "task": {"vocab_size": 100}})
    stored = DataConfig.parse(config.model_dump() | {"source": absolute(source)})
    assert tokenizer_for(stored, tmp_path).vocab_size == 100
    corpus = load_corpus(stored)
    assert corpus.metric == "accuracy"
    assert corpus.digests == load_corpus(config).digests != corpus_of(source).digests
    assert len(set(corpus.digests.values())) == 3


@pytest.mark.parametrize(
    ("source", "length", "task", "message"),
    [
        ("mqar", 63, {}, "train.length=63 is too small for data.task.pairs=16; it must be at least 64"),
        ("mqar", 64, {"vocab_size": 33}, "data.task.vocab_size=33 .* at least 34"),
        ("mqar", 64, {"vocab_size": 16, "pairs": 2, "random_filler": False}, r"only about 2\^11 examples"),
        ("selective-copy", 31, {}, "train.length=31 .* at least 32"),
        ("selective-copy", 16, {"tokens": 2}, "raise data.task.tokens"),
        ("passkey", 10, {}, "train.length=10 .* at least 11"),
        ("passkey", 64, {"vocab_size": 12}, "at least 13"),
        ("passkey", 64, {"pairs": 4}, "unknown key 'data.task.pairs'"),
        ("books", 64, {"digits": 4}, "'books' is none of the tasks"),
        ("mqar", 64, {"pair": 4}, "did you mean 'data.task.pairs'"),
    ],
)
def test_impossible_settings_are_refused(source, length, task, message):
    with pytest.raises(InputError, match=message):
        sequences_of(source, length, **task)


def test_a_task_takes_no_text():
    with pytest.raises(InputError, match="makes its own tokens"):
        DataConfig.parse({"source": "mqar", "validation": "books"})
    with pytest.raises(InputError, match="can't read text"):
        corpus_of("mqar").tokenizer.encode("text")
