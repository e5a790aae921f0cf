"""The adapter answers as the harness's own Hugging Face model does. Needs the `lm-eval` extra."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import jaxattn
from jaxattn.errors import InputError
from jaxattn.model import generation
from tests.checkpoints.test_text import FACTS
from tests.checkpoints.with_text import CHAT, TEMPLATE, with_text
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


def test_the_harnesss_seed_decides_the_samples(adapter):
    def samples(seed):
        np.random.seed(seed)  # as the harness does
        return adapter.generate_until(requests(*[("it", {"max_gen_toks": 8, "do_sample": True, "temperature": 2})] * 2))

    first = samples(1)
    assert first == samples(1) != samples(2) and first[0] != first[1]


def test_special_tokens_are_left_out_of_an_answer(adapter, monkeypatch):
    tokens = [*letters("a"), 1, *letters("b"), 0, *letters("c")]
    monkeypatch.setattr(generation, "generate", lambda *_, **__: ([token] for token in tokens))
    stops = [], ["<s>"], ["bc"]
    answers = adapter.generate_until(requests(*(("it", {"max_gen_toks": 8, "until": stop}) for stop in stops)))
    assert answers == ["abc", "a", "a"]


def test_the_chat_template_and_the_options_of_the_harnesss_own_model(harness, adapter, tmp_path):
    with pytest.raises(InputError, match="no chat template"):
        adapter.apply_chat_template(CHAT)
    folder = str(with_text("llama", tmp_path / "chat"))
    with pytest.raises(InputError, match="can't have peft"):
        harness.HarnessModel(folder, peft="adapter")
    chat = harness.HarnessModel(folder, trust_remote_code=True)
    assert chat.tok_encode(chat.apply_chat_template(CHAT)) == FACTS["llama"]["chat"]
    assert chat.apply_chat_template(CHAT, add_generation_prompt=False).endswith("<|im_start|>assistant\nsat")
    assert chat.chat_template(True) == TEMPLATE and chat.tokenizer_name != adapter.tokenizer_name
