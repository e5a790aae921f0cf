"""What a stored model was trained on, which is needed to keep that text out of its scores.

A run's folder says it. An export is made to be shared, so its config holds only a digest, and the paths that the digest
stands for stay in the user's cache.
"""

import functools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxattn.checkpoints.hugging_face.checkpoint import Pretrained
from jaxattn.checkpoints.hugging_face.config_json import Tree
from jaxattn.config import presets
from jaxattn.config.data import DataConfig
from jaxattn.data.corpus import Corpus, load_corpus
from jaxattn.data.store import cache_root, cached_folder, digest_of
from jaxattn.data.tokenizer import Tokenizer, load_tokenizer
from jaxattn.errors import InputError
from jaxattn.runtime.files import read_json, write_json

log = logging.getLogger(__name__)

_CONFIG_KEY = "jaxattn_history"


class DataUnusable(InputError):
    """A run's own text is gone, or has changed."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}; if it has moved, give its new place as data.source=NEW, or pass --data")
        self.problem = problem


class History(NamedTuple):
    """Says where the text that a model and its ancestors trained on may be, and how to know that text again."""

    model_name: str
    places: Sequence[DataConfig]
    digests: Mapping[str, str | None]
    tokenizer: Callable[[], Tokenizer]  # the digests are of its tokens

    def corpus(self, changes: Mapping[str, Any]) -> tuple[DataConfig, Corpus]:
        """Returns the data that the model was trained and tested on, read with those keys changed."""
        for place in reversed(self.places):
            config = DataConfig.parse(presets.merge(place.model_dump(), dict(changes)), "data.")
            try:
                corpus = load_corpus(config, self.tokenizer())
            except InputError as error:
                cause = str(error)
                continue
            if corpus.test.digest == self.digests["test"] and corpus.has_the_history_of(self.digests):
                return config, corpus
            cause = "it has changed, or is read otherwise now, so what was trained on is no longer known"
        raise DataUnusable(f"the data of {self.model_name} can't be used: {cause}")

    def is_named_by(self, config: DataConfig) -> bool:
        """Says whether the config has all of that text, as its own or in `data.earlier`."""
        return load_corpus(config, self.tokenizer()).has_the_history_of(self.digests)


def keep_for_export(history: History) -> Tree:
    """Puts the history in the user's cache, and returns the entry of `config.json` by which it is found again."""
    tokenizer = history.tokenizer()
    facts = {
        "places": [place.model_dump(mode="json") for place in history.places],
        "digests": dict(history.digests),
        "has_published_tokenizer": tokenizer.is_published,
    }

    def write(folder: Path) -> None:
        write_json(folder / "history.json", facts)
        if tokenizer.json:
            (folder / "tokenizer.json").write_text(tokenizer.json, "utf-8")

    digest = digest_of(json.dumps(facts))
    try:
        cached_folder(None, _folder_name(digest), write)
    except OSError:  # the export is of use without it, as it is on any other machine
        log.warning("%s can't be written, so the export has no record of its training text", cache_root(None))
    return {_CONFIG_KEY: digest}


def history_of_export(export: Pretrained, model_name: str) -> History | None:
    """Returns what the model was trained on, if this user exported it. No other Hugging Face model says."""
    if _CONFIG_KEY not in export.config_json:
        return None
    folder = cache_root(None) / _folder_name(str(export.config_json[_CONFIG_KEY]))
    if not (folder / "history.json").is_file():
        return None
    facts = read_json(folder / "history.json")

    @functools.cache
    def tokenizer_as_trained() -> Tokenizer:
        path = folder / "tokenizer.json"
        if facts["has_published_tokenizer"]:
            return export.tokenizer(as_trained=path)
        return load_tokenizer(str(path)) if path.exists() else Tokenizer()

    places = [DataConfig.parse(place) for place in facts["places"]]
    return History(model_name, places, facts["digests"], tokenizer_as_trained)


def _folder_name(digest: str) -> str:
    # A downloaded config may hold anything, so its value is hashed before it becomes part of a path.
    return digest_of("export", digest)
