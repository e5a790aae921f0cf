"""The adapter answers as the harness's own Hugging Face model does. Needs the `lm-eval` extra."""

import json
from types import SimpleNamespace

import pytest

import jaxattn
from jaxattn.errors import InputError
from tests.evaluation.subjects import checkpoint, downloaded, letters, log_probabilities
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


@pytest.fixture
def adapter(harness, tmp_path):
    folder = checkpoint(tmp_path / "model", bos=True)
    return harness.HarnessModel(str(folder), tokenizer=str(folder), revision="main", dtype="float32")


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def test_the_limit_is_the_models_own_and_a_start_token_is_not_doubled(adapter):
    assert adapter.max_length == 256 and adapter.tok_encode("<s>it") == adapter.tok_encode("it") == [1, *letters("it")]


@pytest.mark.parametrize("rest", ["", " sat"])
def test_an_answer_that_merges_with_its_context_has_a_real_score(adapter, monkeypatch, rest):
    tokens = {"the c": [1, 7, 8], "the cat": [1, 7, 9], "the cat sat": [1, 7, 9, 10], "the": [1, 7]}
    monkeypatch.setattr(adapter, "tok_encode", tokens.get)
    pairs = ("the c", f"at{rest}"), ("the ", f"cat{rest}"), ("the", f" cat{rest}")
    merged, spaced, plain = (score for score, _ in adapter.loglikelihood(requests(*pairs)))
    assert merged == spaced == plain < 0


def test_the_harnesss_other_spellings_of_greedy_decoding_agree(adapter):
    spellings = {"max_gen_toks": 4}, {"max_new_tokens": 4, "num_beams": 1, "top_k": 0, "until": None}
    first, second = adapter.generate_until(requests(*(("it", each) for each in spellings)))
    assert first == second != ""


def test_each_answer_is_cached_as_it_comes(adapter):
    kept = []
    adapter.set_cache_hook(SimpleNamespace(add_partial=lambda kind, request, answer: kept.append(kind)))
    with pytest.raises(InputError):
        adapter.generate_until(requests(*(("it", {"max_gen_toks": count}) for count in (2, 2, 999))))
    adapter.loglikelihood(requests(("it", " is")))
    assert kept == ["generate_until"] * 2 + ["loglikelihood"]
