import json
import random

import numpy as np

from jaxattn.config.data import DataConfig
from jaxattn.data.corpus import load_corpus
from jaxattn.data.sources import find_parts
from jaxattn.data.token_cache import tokenised
from jaxattn.data.tokenizer import tokenizer_for

TEXTS = [
    "First line.\nZweite Zeile, größer.\n",
    'He said "日本語" \u2028 and left 🙂',
    "\tlast, with <|endoftext|> in it",
]
WORDS = ["the", "state", "window", "forgets", "a", "naïve", "key,", "recalls", "日本", "value.\n", "sparse", "42"]


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def json_lines(texts, field="text"):
    return "".join(json.dumps({"id": n, field: text}, ensure_ascii=False) + "\n" for n, text in enumerate(texts))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def config_of(source, **settings):
    return DataConfig.parse({key: str(value) for key, value in ({"source": source} | settings).items()})


def corpus_of(source, **settings):
    return load_corpus(config_of(source, **settings))


def stream_of(source, **settings):
    config = config_of(source, **settings)
    return tokenised("data.source", find_parts("data.source", config.source, config), tokenizer_for(config), config)


def documents(stream):
    """Returns the documents of a stream whose tokens are bytes."""
    return [ids.tobytes().decode() for ids in np.split(stream.tokens["id"], stream.starts[1:])]


def read(source, **settings):
    return documents(stream_of(source, **settings))
