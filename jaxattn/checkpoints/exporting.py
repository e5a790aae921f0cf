"""`export`: writes a model as a Hugging Face checkpoint."""

import os
import shutil
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import safetensors.numpy

from jaxattn.checkpoints.history import keep_for_export
from jaxattn.checkpoints.hugging_face.config_json import Tree
from jaxattn.checkpoints.hugging_face.families import describe, special_token_ids, text_config
from jaxattn.checkpoints.hugging_face.find_family import find_config
from jaxattn.checkpoints.hugging_face.names import Names, links
from jaxattn.checkpoints.hugging_face.tokenizer_export import (
    amend_published_tokenizer,
    copy_text_files,
    write_own_tokenizer,
)
from jaxattn.checkpoints.hugging_face.weights import written_tensors
from jaxattn.checkpoints.loading import LoadedModel, find_finished
from jaxattn.checkpoints.saving import all_or_nothing, check_fits_config
from jaxattn.errors import InputError
from jaxattn.runtime import terminal
from jaxattn.runtime.files import AnyPath, read_json, write_json

# These count the extra blocks that predict several tokens ahead, which we don't load.
_MULTI_TOKEN_PREDICTION_KEYS = ("mtp_num_hidden_layers", "num_mtp_layers", "num_nextn_predict_layers")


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
        dtype: `"float32"`, or `"bfloat16"`, which rounds the matrices.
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
    if isinstance(model, LoadedModel):
        check_fits_config(model, source.config)
    # A model that is, or began as, a published one has that one's config and tokenizer files.
    text_files = source.text_files()
    origin = _read_origin(text_files["config.json"]) if text_files else None
    config_json, description = find_config(source.config, origin, source.max_length)
    config_json = {**config_json, **special_token_ids(origin or {}), "dtype": dtype}

    with all_or_nothing(Path(out).expanduser(), last="config.json") as partial:
        copy_text_files(text_files, partial)
        if origin and "tokenizer.json" in text_files:
            new_length = source.max_length if source.max_length != describe(origin).max_length else None
            amend_published_tokenizer(source.tokenizer(), config_json, new_length, partial)
        elif origin is None and source.tokenizer().text_ids:
            config_json["bos_token_id"] = source.tokenizer().start
            write_own_tokenizer(source.tokenizer(), config_json, partial)
        # The weights are read only now, when it is known that a family and the folder can hold them.
        loaded = model if isinstance(model, LoadedModel) else source.load()
        _write_weights(loaded, description.names, dtype, partial)
        if source.history and source.tokenizer().text_ids:  # a synthetic task has no text
            config_json |= keep_for_export(source.history)
        write_json(partial / "config.json", config_json)
        # safetensors makes its file private, whatever the umask says.
        shutil.copymode(partial / "config.json", partial / "model.safetensors")
    return config_json


def _read_origin(path: AnyPath) -> Tree:
    """Returns a published model's config, without what is not exported."""
    origin = text_config(read_json(path))
    origin.pop("auto_map", None)  # it points to custom code
    origin.pop("torch_dtype", None)  # the older name of `dtype`
    return origin | {key: 0 for key in _MULTI_TOKEN_PREDICTION_KEYS if key in origin}


def _write_weights(model: LoadedModel, names: Names, dtype: str, folder: Path) -> None:
    tensors = written_tensors(links(model, names), model, jnp.dtype(dtype))
    safetensors.numpy.save_file(dict(tensors), folder / "model.safetensors", metadata={"format": "pt"})
