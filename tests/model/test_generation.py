import itertools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers

import jaxattn
from jaxattn.cli import main
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import InputError, RunError
from jaxattn.model import generation
from jaxattn.model.decoder import Model
from jaxattn.model.generation import Sampling, generate
from tests.models import random_tokens, tiny_model

FIXTURES = Path(__file__).parents[1] / "checkpoints/fixtures"


def continuations(model, prompts, count, *arguments, **keywords):
    return [list(row) for row in zip(*generate(model, prompts, count, *arguments, **keywords), strict=True)]


@pytest.mark.slow
def test_a_greedy_batch_follows_each_rows_own_logits_while_its_cache_grows(monkeypatch):
    for name, value in {"_LONG_PIECE": 8, "_SHORT_PIECE": 4, "_SMALLEST_CACHE": 4}.items():
        monkeypatch.setattr(generation, name, value)
    model, prompts = tiny_model("local-global"), [random_tokens(10).tolist(), [7]]
    extend, traced = Model.extend, []

    def counting(self, tokens, cache, *arguments, **keywords):
        traced.append((tokens.shape[1], cache.max_length))
        return extend(self, tokens, cache, *arguments, **keywords)

    monkeypatch.setattr(Model, "extend", counting)
    rows = continuations(model, prompts, 10, vocab_size=20)
    assert traced == [(8, 16), (4, 16), (1, 16), (8, 20), (4, 20), (1, 20)]
    for prompt, row in zip(prompts, rows, strict=True):
        logits = np.asarray(model([(prompt + row + [0] * 9)[:20]]))[0, len(prompt) - 1 :][:10]
        assert row == logits[:, :20].argmax(-1).tolist()


@pytest.mark.slow
def test_other_seeds_similar_lengths_and_a_far_limit_compile_nothing(caplog):
    model, sampling = tiny_model("full"), Sampling(temperature=5, seed=1)
    continuations(model, [[3], [3]], 2, sampling)
    with jax.log_compiles(), caplog.at_level("WARNING"):
        continuations(model, [[3] * 40, [3, 4]], 30, sampling.replace(seed=2))
        assert len(list(itertools.islice(generate(model, [[3], [3]], 4096, sampling), 5))) == 5
    assert not [message for message in caplog.messages if "Compiling" in message]


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_step_converts_no_matrix(tied):
    model = tiny_model("full", "model.dtype=bfloat16", f"model.tie_embeddings={tied}")
    served, prompt = model.in_compute_dtype(), random_tokens(1, 3)
    assert [name for name, x in served.weights().items() if x.ndim == 2 and x.dtype != "bfloat16"] == ["embedding"]
    assert served.head.matrix.dtype == "bfloat16" and {x.dtype.name for x in model.weights().values()} == {"float32"}
    np.testing.assert_array_equal(served(prompt), model(prompt))


def test_the_cache_is_updated_in_place(monkeypatch):
    model = tiny_model("full")
    cache = model.init_cache(1, 256)
    monkeypatch.setattr(Model, "init_cache", lambda self, batch, max_length: cache)
    continuations(model, [[1]], 2)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(cache))


def test_a_seed_fixes_the_draws_and_a_stop_token_ends_one_row():
    model, sampling = tiny_model("full"), Sampling(temperature=5, seed=1)
    first, second = continuations(model, [[3], [3]], 12, sampling)
    assert first != second
    assert continuations(model, [[3], [3]], 12, sampling.replace(seed=2))[0] != first
    stop = next(token for token in first[1:] if token not in second)
    kept = first.index(stop)
    assert continuations(model, [[3], [3]], 12, sampling, stop_tokens=[stop]) == [
        first[:kept] + [None] * (12 - kept),
        second,
    ]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3}, [0, 4, 2, 3]),
        ({"temperature": 1, "top_k": 99, "top_p": 0.41}, [0, 4, 0, 3]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
    ],
    ids=str,
)
def test_draws_have_the_right_distribution(settings, weights):
    logits, keys = np.log(np.float32([1, 4, 2, 3])), jax.random.split(jax.random.key(0, impl="rbg"), 20_000)
    drawn = jax.jit(jax.vmap(Sampling(**settings).choose, (None, 0)))(logits, keys)
    shares, expected = np.bincount(drawn, minlength=4) / len(keys), np.divide(weights, sum(weights))
    np.testing.assert_allclose(shares, expected, atol=0.015)
    assert ((shares == 0) == (expected == 0)).all()


def test_what_cannot_be_continued_is_refused():
    with pytest.raises(InputError, match="no tokens"):
        continuations(tiny_model("full"), [[1], []], 2)
    with pytest.raises(RunError, match="outside the vocabulary"):
        continuations(tiny_model("full"), [[99]], 2)


def test_a_character_of_several_bytes_appears_once_it_is_whole():
    decode = Tokenizer().decoder([])
    assert [decode(byte) for byte in "aé".encode() + b"\x80"] == ["a", "", "é", "\ufffd"]


@pytest.fixture
def checkpoint(tmp_path):
    """A Hugging Face folder whose tokenizer, like SentencePiece, drops the space at a text's start."""
    folder = shutil.copytree(FIXTURES / "mistral", tmp_path / "model")
    words = ["<unk>", "<s>", "</s>", *(f"▁w{number}" for number in range(3, 30))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def command(capsys, *arguments, status=0):
    with pytest.raises(SystemExit) as end:
        main(["generate", *map(str, arguments)])
    assert end.value.code == status
    return capsys.readouterr()[bool(status)]


def test_the_command_prints_each_prompt_with_its_continuation(capsys, checkpoint):
    arguments = checkpoint, "--prompt", "w5", "--prompt", "", "--max-tokens", 3
    rows = json.loads(command(capsys, *arguments, "--json"))
    assert rows[0]["tokens"][0] == jaxattn.load(checkpoint)([[5]])[0, -1, :30].argmax()
    assert rows[0]["text"] == "".join(f" w{token}" for token in rows[0]["tokens"])
    assert command(capsys, *arguments) == f"w5{rows[0]['text']}\n\n---\n\n{rows[1]['text']}\n"
    assert jaxattn.load(checkpoint).tokenizer.stop_tokens == [2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--top-p", 2], "top_p can't be 2.0"), (["--temperature", -1], "temperature"), (["--prompt", "\udcff"], "UTF-8")],
    ids=["top-p", "temperature", "prompt"],
)
def test_a_wrong_option_gets_one_line(capsys, checkpoint, arguments, message):
    (line,) = command(capsys, checkpoint, "--prompt", "w5", *arguments, status=2).splitlines()
    assert message in line


def test_a_chat_model_that_adds_nothing_to_plain_text_is_pointed_to_its_template(capsys, checkpoint):
    (checkpoint / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(SystemExit):
        main(["generate", str(checkpoint), "--prompt", "w5", "--max-tokens", "2", "--stop", " w"])
    printed = capsys.readouterr()
    assert printed.out == "w5\n" and "add --chat" in printed.err


def test_a_conversation_is_answered_in_the_models_template(capsys, checkpoint):
    question = [{"role": "user", "content": "w5"}]
    assert "no chat template" in command(capsys, checkpoint, "--prompt", "w5", "--chat", status=2)
    template = "{% for message in messages %}w7 {{ message.content }} w8{% endfor %}"
    (checkpoint / "chat_template.jinja").write_text(template + "{% if add_generation_prompt %} w9{% endif %}")
    model = jaxattn.load(checkpoint)
    replies = model.generate([question, question], 3)
    assert replies == model.generate(["w7 w5 w8 w9"] * 2, 3) != model.generate(["w5"] * 2, 3)
    printed = command(capsys, checkpoint, "--prompt", "w5", "--prompt", "w5", "--chat", "--max-tokens", 3)
    assert printed == f"w5\n\n{replies[0]}\n\n---\n\nw5\n\n{replies[1]}\n"
    for wrong in (question[0], 5, [5], ["w5", *question]):
        with pytest.raises(InputError, match="must"):
            model.generate(wrong)


@pytest.mark.slow
def test_generation_takes_the_models_repetition_penalty_and_its_tokenizers_end_token(checkpoint):
    (checkpoint / "generation_config.json").write_text('{"repetition_penalty": 3, "eos_token_id": 31}')
    model, tokens = jaxattn.load(checkpoint), [5, 6]
    for _ in range(8):
        logits = np.array(model([tokens + [0] * (10 - len(tokens))]))[0, len(tokens) - 1, :30]
        logits[tokens] = np.minimum(logits[tokens] / 3, logits[tokens] * 3)
        tokens.append(int(logits.argmax()))
    words = [model.tokenizer.decode([5, token]).removeprefix("w5") for token in tokens[2:]]
    assert model.generate("w5 w6", 8) == "".join(words) != model.generate("w5 w6", 8, repetition_penalty=1)

    stop = tokens[5]
    (checkpoint / "tokenizer_config.json").write_text(json.dumps({"eos_token": f"▁w{stop}"}))
    assert jaxattn.load(checkpoint).generate("w5 w6", 8) == "".join(words[: tokens.index(stop, 2) - 2])
