"""The adapter answers as the harness's own Hugging Face model does. Needs the `lm-eval` extra."""

import json
from types import SimpleNamespace

import pytest

import jaxattn
from tests.evaluation.subjects import downloaded, log_probabilities
from tests.harness.tasks import EXPECTED, MODEL, responses
from tests.training.tiny import Tiny

pytestmark = [pytest.mark.slow, pytest.mark.optimised]


@pytest.fixture
def harness():
    pytest.importorskip("lm_eval")
    import jaxattn.harness

    return jaxattn.harness


def test_smollm(harness):
    downloaded(MODEL)
    found, expected = responses("jaxattn", {}), json.loads(EXPECTED.read_text())
    assert found["generate_until"] == expected["generate_until"]
    assert found["loglikelihood_rolling"] == pytest.approx(expected["loglikelihood_rolling"], rel=1e-4)
    (scores, greedy), (wanted, wanted_greedy) = (
        zip(*each["multiple_choice"], strict=True) for each in (found, expected)
    )
    assert scores == pytest.approx(wanted, abs=1e-3)
    assert greedy == wanted_greedy and any(greedy) and not all(greedy)


def test_a_run_of_ours_reads_every_text_as_a_document(harness, tmp_path):
    Tiny(tmp_path).trainer(tmp_path / "run").run()
    adapter, tokens = harness.HarnessModel(str(tmp_path / "run")), [255, *b"the cat"]
    scores = log_probabilities(jaxattn.load(tmp_path / "run"), tokens[:-1], 8)[range(7), tokens[1:]]
    answers = adapter.loglikelihood([SimpleNamespace(args=pair) for pair in (("the", " cat"), ("", "the cat"))])
    assert [score for score, _ in answers] == pytest.approx([scores[3:].sum(), scores.sum()], rel=1e-5)
    assert adapter.loglikelihood_rolling([SimpleNamespace(args=("the cat",))]) == pytest.approx(
        [scores.sum()], rel=1e-5
    )
