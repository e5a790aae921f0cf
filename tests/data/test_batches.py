import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxattn.data.batches import Sequences
from jaxattn.data.token_cache import Stream
from jaxattn.data.tokenizer import Tokenizer, records

START = 255
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
sizes = st.lists(st.integers(1, 20), min_size=1, max_size=10)
lengths = st.integers(1, 24)


def sequences_of(sizes, length, packed=True):
    """Each token is its own place in the stream."""
    ids = np.arange(sum(sizes))
    return Sequences(
        Stream(records(ids, ids % 3, Tokenizer().record), np.cumsum([0, *sizes[:-1]]), ""), length, START, packed
    )


def test_a_small_stream():
    batch = sequences_of([3, 4], 5).read(np.arange(2))
    assert batch.segment_ids.tolist() == [[0, 0, 0, 1, 1], [0, 0, -1, -1, -1]]
    assert batch.inputs[batch.scored].tolist() == [START, 0, 1, START, 3, 4, 5]
    assert batch.targets[batch.scored].tolist() == [0, 1, 2, 3, 4, 5, 6]


@quick
@given(sizes, lengths, st.booleans())
def test_every_token_is_a_target_once_and_follows_its_own_document(sizes, length, packed):
    sequences = sequences_of(sizes, length, packed)
    everything = sequences.sample(None)
    batch = sequences.read(everything)
    inputs = []
    positions = []
    segments = []
    for size in sizes:
        for inside in range(size):
            place = len(inputs)
            new_row = place % length == 0
            new_document = packed and inside == 0
            inputs.append(place - 1 if inside else START)
            positions.append(0 if new_row or new_document else positions[-1] + 1)
            segments.append(0 if new_row else segments[-1] + new_document)

    assert batch.targets[batch.scored].tolist() == list(range(sum(sizes)))
    assert batch.inputs[batch.scored].tolist() == inputs
    assert batch.segment_ids[batch.scored].tolist() == segments
    assert sequences.positions(everything).tolist() == positions
    assert sequences.position_counts(everything).tolist() == np.bincount(positions, minlength=length).tolist()
    assert sequences.target_bytes(everything)[sequences.read(everything).scored].sum() == sum(
        place % 3 for place in range(sum(sizes))
    )
    assert {field.dtype for field in batch} == {np.dtype(np.int32)}


@quick
@given(sizes, lengths, st.integers(0, 2**32 - 1), st.integers(1, 7), st.integers(0, 7))
def test_each_pass_takes_every_row_once_and_any_share_of_a_batch_reads_alone(sizes, length, seed, batch, begin):
    sequences = sequences_of(sizes, length)
    backwards = [sequences.of_step(seed, step, batch) for step in reversed(range(len(sequences)))]
    order = np.concatenate(backwards[::-1])
    assert order.tolist() == sequences.of_step(seed, 0, batch * len(sequences)).tolist()
    assert (np.sort(order.reshape(batch, -1)) == np.arange(len(sequences))).all()
    np.testing.assert_equal(
        sequences.read(backwards[0][begin:]), [field[begin:] for field in sequences.read(backwards[0])]
    )


def test_seeds_and_passes_have_their_own_order():
    sequences = sequences_of([20] * 10, 4)
    assert len({tuple(sequences.of_step(seed, step, 50)) for seed in (0, 1) for step in (0, 1)}) == 4


@quick
@given(sizes, st.data())
def test_a_cut_keeps_the_boundaries_inside_it(sizes, data):
    stream = sequences_of(sizes, 1).stream
    begin = data.draw(st.integers(0, sum(sizes) - 1))
    end = data.draw(st.integers(begin + 1, sum(sizes)))
    cut = stream.cut(begin, end)
    assert cut.tokens["id"].tolist() == list(range(begin, end))
    assert (cut.starts + begin).tolist() == [begin, *(start for start in stream.starts if begin < start < end)]


def test_samples_are_spread_evenly():
    sequences = sequences_of([20] * 10, 10)
    assert sequences.sample(31).tolist() == [0, 5, 10, 15]
    assert sequences.sample(10**6).tolist() == list(range(20))


def test_padding_a_batch_scores_nothing_more():
    batch = sequences_of([3, 4], 5).read(np.array([1, 0])).with_sequences(4)
    assert batch.inputs.shape == (4, 5) and batch.tokens == 7
    assert batch.targets[batch.first_tokens(4).scored].tolist() == [5, 6, 0, 1]


def test_places_past_32_bits(tmp_path):
    far = 2**32 + 4096
    length = 4096
    tokens = np.memmap(tmp_path / "sparse", Tokenizer().record, "w+", shape=far + 4)
    tokens[far - 1 :] = records([6, 7, 8, 9, 10], 1, Tokenizer().record)
    stream = Stream(tokens, np.array([0, far + 2]), "")
    sequences = Sequences(stream, length, START)
    last = np.array([far // length], np.int32)
    batch = sequences.read(last)
    assert len(sequences) == last[0] + 1 == sequences.of_step(0, 5000, len(sequences)).max() + 1
    assert batch.inputs[batch.scored].tolist() == [6, 7, START, 9]
    assert batch.targets[batch.scored].tolist() == [7, 8, 9, 10]
    assert sequences.position_counts(last)[:3].tolist() == [2, 2, 0]
    assert stream.cut(far, far + 4).starts.tolist() == [0, 2]
    (tmp_path / "sparse").unlink()


END, END_OF_TURN, LINE_END = 250, 251, 252


def ended(documents, length, starts):
    ids = np.concatenate(documents)
    stream = Stream(records(ids, 1, Tokenizer().record), np.cumsum([0, *map(len, documents[:-1])]), "")
    return Sequences(stream, length, START, starts=starts).with_end_tokens((END, END_OF_TURN))


def targets_of(sequences):
    batch = sequences.read(sequences.sample(None))
    return batch.targets[batch.scored].tolist()


@quick
@given(sizes, lengths, st.sampled_from(["documents", "nothing"]))
def test_an_end_token_is_predicted_from_the_last_token_of_every_document(sizes, length, starts):
    documents = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    sequences = ended(documents, length, starts)
    everything = sequences.sample(None)
    batch = sequences.read(everything)
    start = [START] if starts == "documents" else []
    expected = [pair for document in documents for pair in itertools.pairwise([*start, *document, END])]
    assert list(zip(batch.inputs[batch.scored], batch.targets[batch.scored], strict=True)) == expected
    assert sequences.target_bytes(everything)[batch.scored].tolist() == [target != END for _, target in expected]
    counts = np.bincount(sequences.positions(everything), minlength=length)
    assert sequences.position_counts(everything).tolist() == counts.tolist()


def test_a_document_that_has_its_own_end_or_is_cut_short_gets_no_other():
    documents = [[1, END_OF_TURN, LINE_END], [2, END], [3], [END_OF_TURN, 4, 5], [6, 7]]
    sequences = ended(documents, 4, "documents")
    cut = Sequences(sequences.stream.cut(0, 10), 4, START).with_end_tokens(sequences.end_tokens)
    assert targets_of(cut) == [1, END_OF_TURN, LINE_END, 2, END, 3, END, END_OF_TURN, 4, 5, END, 6]
    assert cut.key != cut.with_end_tokens(()).key
