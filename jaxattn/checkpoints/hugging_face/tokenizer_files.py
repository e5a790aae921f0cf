"""Reads the files beside a model's weights as `AutoTokenizer` does: its tokenizer, special tokens and chat template."""

import json
from collections.abc import Callable

import tokenizers

from jaxattn.checkpoints.hugging_face.config_json import Tree
from jaxattn.checkpoints.hugging_face.families import special_token_ids, text_config
from jaxattn.checkpoints.hugging_face.tokenizer_classes import apply_class
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import InputError
from jaxattn.runtime.files import AnyPath

# All that a copy of a model needs beside its weights. Other programs read some that we don't.
TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "tekken.json",
    "vocab.json",
    "merges.txt",
)
# This folder holds the chat templates that have a name, such as `tool_use.jinja`.
NAMED_TEMPLATES = "additional_chat_templates"

# Returns the checkpoint's file of that name, if it has one.
FindFile = Callable[[str], AnyPath | None]


def read_tokenizer(config_json: Tree, find: FindFile, as_trained: AnyPath | None = None) -> Tokenizer:
    """Returns a checkpoint's tokenizer.

    Args:
        config_json: The model's config.
        find: Gives its other files.
        as_trained: A run's own `tokenizer.json`, which takes the place of the published one and is followed as it is.
    """
    settings = _tokenizer_settings(find)
    named_tokens = _named_tokens(settings)
    subwords = _read_subwords(as_trained or find("tokenizer.json"))
    if as_trained is None:
        apply_class(subwords, config_json, settings)
        _add_tokens(subwords, settings, named_tokens)

    token_ids = special_token_ids(config_json) | read_generation_config(find)
    start_ids = as_list(token_ids.get("bos_token_id"))
    stop_ids = as_list(token_ids.get("eos_token_id"))
    embeddings = text_config(config_json).get("vocab_size")
    return Tokenizer.published(subwords, start_ids, stop_ids, named_tokens, _chat_template(settings, find), embeddings)


def read_generation_config(find: FindFile) -> Tree:
    """Returns the keys that `generation_config.json` sets."""
    settings = read_object(find("generation_config.json"))
    return {key: value for key, value in settings.items() if value is not None}


def read_object(path: AnyPath | None) -> Tree:
    """Returns the contents of a JSON file. A file that isn't there has no keys."""
    if path is None:
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path.name} is not a JSON object: {error}") from None


def as_list(token_ids: int | list[int] | None) -> list[int]:
    if isinstance(token_ids, int):
        return [token_ids]
    return token_ids or []


def _read_subwords(path: AnyPath | None) -> tokenizers.Tokenizer:
    if path is None:
        raise InputError("it has no tokenizer.json")
    try:
        return tokenizers.Tokenizer.from_str(path.read_bytes().decode("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} can't be read: {error}") from None


def _tokenizer_settings(find: FindFile) -> Tree:
    """Returns the keys of `tokenizer_config.json`. An older one leaves some to `special_tokens_map.json`."""
    settings = read_object(find("tokenizer_config.json"))
    if settings.get("split_special_tokens"):
        raise InputError("a tokenizer with split_special_tokens isn't supported")
    if "added_tokens_decoder" in settings:
        return settings
    return settings | read_object(find("special_tokens_map.json"))


def _named_tokens(settings: Tree) -> dict[str, str]:
    """Returns the spellings of `eos_token` and the like."""
    tokens = {key: value for key, value in settings.items() if key.endswith("_token")}
    if isinstance(settings.get("extra_special_tokens"), dict):
        tokens |= settings["extra_special_tokens"]
    return {name: _spelling(token) for name, token in tokens.items() if token and isinstance(token, str | dict)}


def _spelling(token: str | Tree) -> str:
    return token if isinstance(token, str) else token["content"]


def _add_tokens(subwords: tokenizers.Tokenizer, settings: Tree, named_tokens: dict[str, str]) -> None:
    """Adds the tokens that the tokenizer's config has, and its `tokenizer.json` lacks or describes otherwise."""
    described = settings.get("added_tokens_decoder", {})
    subwords.add_tokens([tokenizers.AddedToken(**described[id]) for id in sorted(described, key=int)])

    spellings = list(named_tokens.values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), list):
            spellings.extend(map(_spelling, settings[key]))
    already_added = {token.content for token in subwords.get_added_tokens_decoder().values()}
    subwords.add_special_tokens([spelling for spelling in spellings if spelling not in already_added])


def _chat_template(settings: Tree, find: FindFile) -> str | None:
    """Returns the source of the default template."""
    path = find("chat_template.jinja")
    if path:
        return path.read_bytes().decode("utf-8")
    templates = settings.get("chat_template")
    if isinstance(templates, list):
        templates = {template["name"]: template["template"] for template in templates}
    return templates.get("default") if isinstance(templates, dict) else templates
