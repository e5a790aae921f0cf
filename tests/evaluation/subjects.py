"""Things to evaluate, and the plain way to score them."""

import json
import shutil
import string
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import tokenizers

import jaxattn
from jaxattn.checkpoints.hugging_face.checkpoint import HubError
from jaxattn.cli import main
from jaxattn.data.token_cache import Stream
from jaxattn.data.tokenizer import Tokenizer, records

FIXTURES = Path(__file__).parents[1] / "checkpoints" / "fixtures"
VOCABULARY = ["<unk>", "<s>", "</s>", " ", ".", "\n", *string.ascii_lowercase]
TEXT = "it is a truth universally acknowledged that a single man in possession of a good fortune must be in want."
SMOLLM = "HuggingFaceTB/SmolLM2-135M"


def stream_of(*documents):
    """Token `n` stands for `n % 3 + 1` bytes."""
    ids = np.concatenate(documents)
    return Stream(records(ids, ids % 3 + 1, Tokenizer().record), np.cumsum([0, *map(len, documents[:-1])]), "test")


def checkpoint(folder, family="llama", bos=False):
    """A tiny Hugging Face model, with a token for each letter."""
    shutil.copytree(FIXTURES / family, folder)
    vocabulary = {token: id for id, token in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.add_special_tokens(VOCABULARY[:3])
    tokenizer.decoder = tokenizers.decoders.Fuse()
    if bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def letters(text):
    return [VOCABULARY.index(letter) for letter in text]


def log_probabilities(model, tokens, length):
    """From one pass over the tokens alone. Padding after them, to that length, saves compiling."""
    logits = model(np.array([[*tokens, *[0] * (length - len(tokens))]], np.int32))
    return scipy.special.log_softmax(np.asarray(logits, float)[0, : len(tokens)], axis=-1)


def losses(model, tokens, length):
    """Of each token but the first."""
    return -log_probabilities(model, tokens[:-1], length)[np.arange(len(tokens) - 1), tokens[1:]]


def command(capsys, *arguments, status=0):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main(["eval", *map(str, arguments)])
    output = capsys.readouterr()
    assert stop.value.code == status, output.err
    return output


def evaluated(capsys, *arguments):
    return json.loads(command(capsys, *arguments, "--json").out)


def downloaded(name):
    try:
        jaxattn.load(name)
    except HubError as error:
        pytest.skip(f"{name} can't be downloaded: {error}")
    return name
