"""`export`: writes a model as a Hugging Face checkpoint."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import safetensors.numpy
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from jaxattn.checkpoints.hugging_face.config_json import Tree
from jaxattn.checkpoints.hugging_face.families import text_config
from jaxattn.checkpoints.hugging_face.find_family import find_config
from jaxattn.checkpoints.hugging_face.names import Names, links
from jaxattn.checkpoints.hugging_face.weights import written_tensors
from jaxattn.checkpoints.loading import LoadedModel, find_finished
from jaxattn.data.decoding import BYTE_OF
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import InputError, RunError
from jaxattn.runtime import terminal
from jaxattn.runtime.files import read_json, write_json
from jaxattn.runtime.new_folder import filling

log = logging.getLogger(__name__)

_START_TOKEN = "<|startofdocument|>"
_SPECIAL_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


@terminal.logs_shown()
def export(
    model: LoadedModel | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    dtype: str = "float32",
    step: int | None = None,
) -> dict[str, Any]:
    """Writes safetensors, a config and the tokenizer, which transformers loads with no custom code.

    Args:
        model: What `load` returns, or what it takes.
        out: A new or empty folder.
        dtype: `"float32"`, or `"bfloat16"`, which rounds the weights.
        step: A checkpoint of a run folder. A run that hasn't finished needs one.

    Returns:
        What `config.json` holds.

    Raises:
        InputError: The model has a part that no family has. The message names it.
        RunError: The files can't be written. None is left.
    """
    if "://" in os.fspath(out):
        raise InputError("an export needs a local folder for --out")
    if isinstance(model, LoadedModel) and step is not None:
        raise InputError("a loaded model has its step already; give step to load")
    if dtype not in ("float32", "bfloat16"):
        raise InputError(f"dtype can't be {dtype!r}; the choices: float32, bfloat16")

    source = model.source if isinstance(model, LoadedModel) else find_finished(model, step)
    source.check_is_finished()
    # A model that is, or began as, a published one has that one's config and tokenizer files.
    text_files = {file.name: file for file in source.text_files()}
    origin = None
    if "config.json" in text_files:
        origin = _read_origin(text_files.pop("config.json"))
    config_json, description = find_config(source.config, origin)
    config_json = _with_metadata(config_json, origin or {}, dtype, source.max_length)

    with _all_or_nothing(Path(out).expanduser()) as partial:
        # The weights are read only now, when it is known that a family and the folder can hold them.
        loaded = model if isinstance(model, LoadedModel) else source.load()
        _write_weights(loaded, description.names, dtype, partial)
        for name, file in text_files.items():
            shutil.copyfile(file, partial / name)
        if origin is None and loaded.tokenizer.text_ids:
            config_json["bos_token_id"] = loaded.tokenizer.start
            _write_tokenizer(loaded.tokenizer, partial)
        write_json(partial / "config.json", config_json)
        # safetensors makes its file private, whatever the umask says.
        shutil.copymode(partial / "config.json", partial / "model.safetensors")
    return config_json


def _read_origin(path: Path) -> Tree:
    """Returns a published model's config, without the key that points to custom code, which is not exported."""
    origin = text_config(read_json(path))
    origin.pop("auto_map", None)
    return origin


def _with_metadata(config_json: Tree, origin: Tree, dtype: str, max_length: int | None) -> Tree:
    """Returns the config with the keys that are no part of the architecture."""
    special_tokens = {key: origin.get(key) for key in _SPECIAL_TOKEN_KEYS}
    config_json = {**config_json, **special_tokens, "dtype": dtype}
    config_json.pop("torch_dtype", None)  # the older name of `dtype`
    if max_length:
        config_json["max_position_embeddings"] = max_length
    return config_json


@contextlib.contextmanager
def _all_or_nothing(folder: Path) -> Iterator[Path]:
    """Yields a place to write the folder's files, and says in one line if they don't get there."""
    try:
        with filling(folder, last="config.json") as partial:
            yield partial
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"the export to {folder} failed, and left nothing there: {error}") from error
    except (KeyboardInterrupt, SystemExit):
        log.warning("Stopped, and left nothing in %s", folder)
        raise


def _write_weights(model: LoadedModel, names: Names, dtype: str, folder: Path) -> None:
    tensors = written_tensors(links(model, names), model.weights(), jnp.dtype(dtype))
    safetensors.numpy.save_file(dict(tensors), folder / "model.safetensors", metadata={"format": "pt"})


def _write_tokenizer(ours: Tokenizer, folder: Path) -> None:
    """Writes a tokenizer that gives the same ids as ours, and puts our start token before every text."""
    tokenizer = tokenizers.Tokenizer.from_str(ours.json) if ours.json else _byte_tokenizer(ours.start)
    tokenizer.add_special_tokens([_START_TOKEN])
    if tokenizer.token_to_id(_START_TOKEN) != ours.start:
        raise InputError("the tokenizer's ids have gaps, so the start token can't be given its own")
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{_START_TOKEN} $A", special_tokens=[(_START_TOKEN, ours.start)]
    )
    (folder / "tokenizer.json").write_text(tokenizer.to_str(pretty=True), "utf-8")
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": _START_TOKEN}
    write_json(folder / "tokenizer_config.json", tokenizer_config)


def _byte_tokenizer(start_id: int) -> tokenizers.Tokenizer:
    """Returns a BPE with no merges, in which each byte below the start token's id is its own token."""
    vocabulary = {character: byte for character, byte in BYTE_OF.items() if byte < start_id}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
