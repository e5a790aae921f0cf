"""Writes an export's tokenizer, so that transformers reads text, and stops generating, as the model does here."""

from collections.abc import Mapping
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from jaxattn.checkpoints.hugging_face.config_json import Tree
from jaxattn.checkpoints.hugging_face.families import special_token_ids
from jaxattn.checkpoints.hugging_face.tokenizer_classes import GENERIC, apply_class, splitting_rules
from jaxattn.checkpoints.hugging_face.tokenizer_files import as_list, read_object
from jaxattn.data.decoding import BYTE_OF
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import InputError
from jaxattn.runtime.files import AnyPath, write_json

_START_TOKEN = "<|startofdocument|>"


def copy_text_files(files: Mapping[str, AnyPath], folder: Path) -> None:
    """Copies a published model's files, except its config."""
    for name in files.keys() - {"config.json"}:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(files[name].read_bytes())


def amend_published_tokenizer(ours: Tokenizer, config_json: Tree, new_length: int | None, folder: Path) -> None:
    """Changes the copied files where transformers would read them otherwise beside the new config.

    Args:
        ours: The tokenizer that the model has here.
        config_json: The export's config.
        new_length: The context length, if training has made it longer.
        folder: Where the copies are.
    """
    path = folder / "tokenizer_config.json"
    original = read_object(path) if path.exists() else {}
    settings = {key: value for key, value in original.items() if key != "auto_map"}  # custom code is not exported
    if new_length and settings.get("model_max_length"):
        settings["model_max_length"] = max(settings["model_max_length"], new_length)

    published = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
    subwords = tokenizers.Tokenizer.from_str(ours.json)
    apply_class(published, config_json, settings)
    if splitting_rules(published) != splitting_rules(subwords):
        settings["tokenizer_class"] = GENERIC
        _save(subwords, config_json, settings, folder)
    if settings != original:
        write_json(path, settings)
    _name_every_stop_token(ours, config_json, folder)


def write_own_tokenizer(ours: Tokenizer, config_json: Tree, folder: Path) -> None:
    """Writes a tokenizer that gives the same ids as ours, and puts our start token before every text."""
    subwords = tokenizers.Tokenizer.from_str(ours.json) if ours.json else _byte_tokenizer(ours.start)
    subwords.add_special_tokens([_START_TOKEN])
    if subwords.token_to_id(_START_TOKEN) != ours.start:
        raise InputError("the tokenizer's ids have gaps, so the start token can't be given its own")
    subwords.post_processor = processors.TemplateProcessing(
        f"{_START_TOKEN} $A", special_tokens=[(_START_TOKEN, ours.start)]
    )
    settings = {"tokenizer_class": GENERIC, "bos_token": _START_TOKEN}
    _save(subwords, config_json, settings, folder)
    write_json(folder / "tokenizer_config.json", settings)


def _save(subwords: tokenizers.Tokenizer, config_json: Tree, settings: Tree, folder: Path) -> None:
    """Writes `tokenizer.json`, unless transformers would impose other rules on it."""
    rules = splitting_rules(subwords)
    apply_class(subwords, config_json, settings)
    if splitting_rules(subwords) != rules:
        raise InputError(
            f"this model is a {config_json['model_type']}, for which transformers splits text by that family's "
            "own rules, and its tokenizer has others"
        )
    (folder / "tokenizer.json").write_text(subwords.to_str(pretty=True), "utf-8")


def _name_every_stop_token(ours: Tokenizer, config_json: Tree, folder: Path) -> None:
    """Lists them in `generation_config.json`, since transformers' `generate` doesn't ask the tokenizer."""
    path = folder / "generation_config.json"
    settings = read_object(path) if path.exists() else special_token_ids(config_json)
    if as_list(settings.get("eos_token_id")) != list(ours.stop_tokens):
        settings.pop("_from_model_config", None)
        write_json(path, settings | {"eos_token_id": list(ours.stop_tokens)})


def _byte_tokenizer(start_id: int) -> tokenizers.Tokenizer:
    """Returns a BPE with no merges, in which each byte below the start token's id is its own token."""
    vocabulary = {character: byte for character, byte in BYTE_OF.items() if byte < start_id}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
