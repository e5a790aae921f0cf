"""Records of `messages` are read through the model's chat template."""

import json

import pytest
import tokenizers

from jaxattn.data.sources import find_parts
from jaxattn.data.token_cache import tokenised
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import InputError
from tests.data.test_sources import parquet, refusal
from tests.data.texts import config_of, write

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }}{{ eos_token }}{% endfor %}"
CHATS = [
    [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}],
    [{"role": "user", "content": "two"}],
]
TOKENS = ["user", "one", "<end>", "assistant", "two", "<end>", "user", "two", "<end>"]


def chat_model(template=TEMPLATE):
    words = ["<unk>", "<s>", "<end>", "user", "assistant", "one", "two", "2024"]
    subwords = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "<unk>"))
    subwords.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    subwords.add_special_tokens(["<s>", "<end>"])
    subwords.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return Tokenizer.published(subwords, [1], [2], {"bos_token": "<s>", "eos_token": "<end>"}, template), words


def read_chats(path, template=TEMPLATE, **settings):
    tokenizer, words = chat_model(template)
    config = config_of(path, **settings)
    stream = tokenised("data.source", find_parts("data.source", config.source, config), tokenizer, config)
    return [words[token] for token in stream.tokens["id"]], stream


def chat_lines(field="messages", **more):
    return "".join(json.dumps({field: chat, **more}) + "\n" for chat in CHATS)


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.jsonl", chat_lines(), {}),
        ("a.jsonl", chat_lines("chosen", text="one"), {"text_field": "chosen"}),
        ("a.json", json.dumps({"data": [{"messages": chat} for chat in CHATS]}), {}),
        ("a.json", json.dumps({"messages": dict(enumerate(CHATS))}), {}),
        ("a.parquet", parquet(id=[1, 2], messages=CHATS), {}),
    ],
    ids=["lines", "field", "wrapped", "columns", "parquet"],
)
def test_a_conversation_is_a_document_in_the_models_template(tmp_path, name, content, settings):
    tokens, stream = read_chats(write(tmp_path / name, content), **settings)
    assert (tokens, stream.starts.tolist()) == (TOKENS, [0, 6])


def test_another_template_gives_other_tokens_and_another_digest(tmp_path):
    path = write(tmp_path / "a.jsonl", chat_lines(tools='["one"]'))
    _, usual = read_chats(path)
    tokens, other = read_chats(path, "{{ tools[0] }} {{ strftime_now('%Y') }}")
    assert tokens == ["one", "2024"] * 2
    assert other.digest != usual.digest


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:320"])
def test_without_a_template_they_are_refused(tmp_path, tokenizer):
    message = refusal(write(tmp_path / "a.jsonl", chat_lines()), tokenizer=tokenizer)
    assert "has no chat template" in message and "data.text_field=messages.content" in message


def test_a_bad_conversation_is_named_with_its_line(tmp_path):
    path = write(tmp_path / "a.jsonl", chat_lines() + '{"messages": [{"role": "user", "content": "one"}, {}]}')
    with pytest.raises(InputError, match=r"a\.jsonl, line 3: a message must have a role and its content"):
        read_chats(path)
