"""Every family reads text, stops and has a context length as in transformers, before and after export."""

import json

import pytest

from jaxattn.checkpoints.hugging_face.checkpoint import Pretrained
from jaxattn.checkpoints.hugging_face.families import special_token_ids
from tests.checkpoints.with_text import CHAT, END_OF_TURN, EXPECTED, FAMILIES, ODD_CHAT, TEXTS, with_text

FACTS = json.loads(EXPECTED.read_text())


def check_text(folder, family):
    checkpoint = Pretrained(folder)
    tokenizer = checkpoint.tokenizer()
    expected = FACTS[family]
    assert [tokenizer.encode(text, start=True) for text in TEXTS] == expected["tokens"]
    assert tokenizer.encode(tokenizer.render_chat(CHAT, generation_prompt=True)) == expected["chat"]
    assert tokenizer.render_chat(ODD_CHAT) == expected["odd_chat"]
    assert tokenizer.end_tokens[0] == END_OF_TURN and END_OF_TURN in tokenizer.stop_tokens
    assert checkpoint.description.max_length == expected["max_length"]


@pytest.mark.parametrize("family", FAMILIES)
def test_text_is_read_as_in_transformers(family, tmp_path):
    check_text(with_text(family, tmp_path / "model"), family)
    assert special_token_ids({"model_type": family}) == FACTS[family]["default_ids"]
