"""Every token is scored once, from its own document, however the sequences are batched."""

import itertools
import json

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxattn.data.batches import Sequences
from jaxattn.errors import InputError
from jaxattn.evaluation.continuations import likelihoods
from jaxattn.evaluation.positions import spans as spans_of
from jaxattn.evaluation.score import Scorer
from jaxattn.evaluation.subset import EvalSubset
from jaxattn.model.devices import Devices
from tests.evaluation.subjects import log_probabilities, losses, stream_of
from tests.models import random_tokens, tiny_model

LENGTH, START = 12, 31
DOCUMENTS = np.split(random_tokens(53), [5, 6, 24, 45])
SEQUENCES = Sequences(stream_of(*DOCUMENTS), LENGTH, START)


@pytest.fixture(scope="module")
def model():
    return tiny_model("full")


@settings(deadline=None, max_examples=60, derandomize=True, database=None)
@given(
    sizes=st.lists(st.integers(2, 20), min_size=1, max_size=5),
    length=st.integers(1, 9),
    batch=st.integers(1, 4),
    score_from=st.integers(0, 8),
    starts=st.sampled_from(["documents", "documents and sequences", "nothing"]),
)
def test_every_token_is_a_target_once(sizes, length, batch, score_from, starts):
    ids, score_from = np.arange(sum(sizes)), score_from % length
    stream = stream_of(*np.split(ids, np.cumsum(sizes)[:-1]))
    subset = EvalSubset(Sequences(stream, length, 255, starts=starts), score_from=score_from)
    expected = [id for id in ids if id % length >= score_from and not (starts == "nothing" and id in stream.starts)]
    if not expected:
        with pytest.raises(InputError, match="nothing to score"):
            list(subset.passages(batch))
        return
    seen = []
    for (inputs, targets, _), positions, sizes, scored in ((*p, p.batch.scored) for p in subset.passages(batch)):
        assert not scored[:, : subset.first_column].any()
        seen += zip(inputs[scored], targets[scored], positions[scored], sizes[scored], strict=True)
    assert [target for _, target, _, _ in seen] == expected
    for before, target, position, size in seen:
        opens = target in stream.starts or (starts == "documents and sequences" and target % length == 0)
        begin = (target - (starts == "nothing")) // length * length
        assert before == (255 if opens else target - 1)
        assert position == target - max(begin, stream.starts[stream.starts <= target][-1])
        assert size == target % 3 + 1


@pytest.mark.parametrize(("batch", "devices"), [(1, 1), (3, 2), pytest.param(8, 2, marks=pytest.mark.slow)])
def test_loss_by_position_is_that_of_each_piece_alone(model, batch, devices):
    ids, starts, expected = np.concatenate(DOCUMENTS), SEQUENCES.stream.starts, [[] for _ in range(LENGTH)]
    for begin, end in itertools.pairwise(sorted({*starts, *range(0, len(ids), LENGTH), len(ids)})):
        piece = [START if begin in starts else ids[begin - 1], *ids[begin:end]]
        for position, loss in enumerate(losses(model, piece, LENGTH)):
            expected[position].append(loss)

    spans = spans_of(
        Scorer(model, Devices(jax.devices()[:devices]), batch, packed=True).metric_sums(
            model.weights(), EvalSubset(SEQUENCES)
        )
    )
    assert json.loads(json.dumps(spans)) == spans
    assert [(span["first"], span["last"]) for span in spans] == [(0, 0), (1, 1), (2, 3), (4, 7), (8, 11)]
    assert sum(span["bytes"] for span in spans) == (ids % 3 + 1).sum()
    for span in spans:
        inside = np.concatenate(expected[span["first"] : span["last"] + 1])
        assert (span["tokens"], span["loss"]) == (len(inside), pytest.approx(inside.mean(), rel=1e-5))


def test_a_token_that_the_model_lacks_is_refused(model):
    with pytest.raises(InputError, match="gave token 40, but the model has only 32"):
        Scorer(model, Devices(), 2, packed=True).metric_sums(
            model.weights(), EvalSubset(Sequences(stream_of([1, 40]), 4, 0))
        )


def test_packed_answers_are_as_likely_as_each_alone(model):
    tokens = random_tokens(13).tolist()
    best = int(log_probabilities(model, tokens[:4], LENGTH)[-1].argmax())
    pairs = [(tokens[:1], tokens[1:3]), (tokens[:9], tokens[9:]), (tokens[:4], [best]), (tokens[:2], [])]
    pairs += [(tokens[:4], [best ^ 1]), (tokens[5:11], tokens[:2]), (tokens[:1], tokens[:1])]
    for (prompt, answer), result in zip(
        pairs, likelihoods(Scorer(model, Devices(), 2, packed=True), model.weights(), pairs), strict=True
    ):
        predicted = log_probabilities(model, prompt + answer[:-1], LENGTH)[len(prompt) - 1 :][: len(answer)]
        assert result.log_likelihood == pytest.approx(predicted[np.arange(len(answer)), answer].sum(), rel=1e-5)
        assert result.greedy == (predicted.argmax(-1).tolist() == answer)
