"""A Hugging Face checkpoint, in a folder or on the Hub. Only its JSON and safetensors files are read; no code runs."""

import contextlib
import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import huggingface_hub
import numpy as np
import safetensors
import tokenizers
from huggingface_hub import errors as hub_errors

from jaxattn.checkpoints.hugging_face.families import Description, describe, text_config
from jaxattn.checkpoints.hugging_face.names import links, plain_name
from jaxattn.checkpoints.hugging_face.weights import Tensors, read_weights, with_joined_convolutions
from jaxattn.config.model import ModelConfig
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import Absent, InputError
from jaxattn.model.decoder import Model, Weights, in_dtype

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Pretrained:
    source: Path | str  # a folder or its config file, or a name on the Hub
    revision: str | None = None

    @classmethod
    def find(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Pretrained | None":
        """None if `name` isn't one. `owner/model` is a name on the Hub, unless `owner` is a folder here."""
        path = Path(name).expanduser()
        if (path / "config.json").is_file() or (path.is_file() and path.suffix.lower() == ".json"):
            return cls(path)
        on_hub = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not path.parent.exists()
        return cls(str(name), revision) if on_hub and path.suffix.lower() not in (".yaml", ".yml", ".json") else None

    @functools.cached_property
    def description(self) -> Description:
        with self._named():
            return describe(self.config_json)

    def config(self) -> ModelConfig:
        return self.description.config

    @functools.cached_property
    def stored_config(self) -> ModelConfig:
        """That of the weights. As in transformers, a stored head that differs from the embedding is not tied to it."""
        config = self.config()
        with self._named():
            if self.description.experts:
                raise InputError("mixtures of experts aren't supported")
            if "quantization_config" in self.config_json | text_config(self.config_json):
                raise InputError("quantised weights (quantization_config) aren't supported")
            tensors = self.tensors() if config.model.tie_embeddings else {}
            if {_EMBEDDING, _HEAD} <= tensors.keys() and not np.array_equal(tensors[_EMBEDDING](), tensors[_HEAD]()):
                return config.replace(model=config.model.replace(tie_embeddings=False))
        return config

    def load_model[Kind: Model](self, kind: type[Kind], dtype: str | None = None) -> tuple[Kind, None]:
        """The model, and its step, which is not known."""
        model = cast(Kind, kind.abstract(self.stored_config.with_dtype(dtype)))
        with self._named():
            tensors, shapes = self.tensors(), model.weights()
            if model.settings.tie_embeddings and _HEAD in tensors:
                tensors[_EMBEDDING] = tensors.pop(_HEAD)
            found = read_weights(links(model, self.description.names), tensors, shapes)
            weights: Weights = {name: in_dtype(name, weight, dtype) for name, weight in found}
            if missing := shapes.keys() - weights.keys():
                raise InputError(f"it has no tensor for {min(missing)}")
        return model.with_weights(weights), None

    def tensors(self) -> Tensors:
        shards = ["model.safetensors"]
        if not self._find(shards[0]) and (index := self._find("model.safetensors.index.json")):
            shards = sorted(set(_read_json(index)["weight_map"].values()))
        tensors: Tensors = {}
        for path in map(self._file, shards):
            with safetensors.safe_open(path, "numpy") as file:
                tensors |= {plain_name(name): functools.partial(_read_tensor, path, name) for name in file.keys()}  # noqa: SIM118
        return with_joined_convolutions(tensors)

    def tokenizer(self) -> Tokenizer:
        with self._named():
            path, generation = self._file("tokenizer.json"), self._find("generation_config.json")
            given = text_config(self.config_json), _read_json(generation) if generation else {}
            settings = {key: value for each in given for key, value in each.items() if value is not None}
        try:
            subwords = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{path} can't be read: {error}") from None
        special = settings.get("bos_token_id"), settings.get("eos_token_id")
        return Tokenizer.published(subwords, *([ids] if isinstance(ids, int) else ids or [] for ids in special))

    def text_files(self) -> list[Path]:
        """All that `tokenizer` reads, and all that transformers needs to read text as this model does."""
        names = (
            "config.json",
            "generation_config.json",
            "tokenizer.json",
            "tokenizer_config.json",
            "chat_template.jinja",
        )
        with self._named():
            return list(filter(None, map(self._find, names)))

    @functools.cached_property
    def config_json(self) -> dict[str, Any]:
        is_file = isinstance(self.source, Path) and self.source.is_file()
        return _read_json(Path(self.source) if is_file else self._file("config.json"))

    def _file(self, name: str) -> Path:
        if isinstance(self.source, Path):
            path = (self.source.parent if self.source.is_file() else self.source) / name
            if not path.is_file():
                raise Absent(f"it has no {name}")
            return path
        try:
            return Path(huggingface_hub.hf_hub_download(self.source, name, revision=self.revision))
        except Exception as error:  # the client passes on whatever its transport raises
            is_unknown = type(error) is hub_errors.RepositoryNotFoundError
            is_vague = isinstance(error, hub_errors.LocalEntryNotFoundError)  # it blames the connection for anything
            cause = " ".join(str((is_vague and error.__cause__) or error).split())
            problem = f"{'there is no such folder, and ' * is_unknown}the Hugging Face Hub gave no {name}: {cause}"
            raise (Absent if self._hub_lacks(name, error) else InputError)(problem) from None

    def _hub_lacks(self, name: str, error: Exception) -> bool:
        """Whether the model has no such file, as opposed to one that couldn't be fetched."""
        if not isinstance(error, hub_errors.LocalEntryNotFoundError):
            return isinstance(error, hub_errors.RemoteEntryNotFoundError)
        # The client tells only the Hub's own 404 from an outage. A mirror's lacks the header that marks it.
        if isinstance(error.__cause__, hub_errors.HfHubHTTPError) and error.__cause__.response.status_code == 404:
            return True
        known = huggingface_hub.try_to_load_from_cache(str(self.source), name, revision=self.revision)
        return known is not None or huggingface_hub.constants.HF_HUB_OFFLINE

    def _find(self, name: str) -> Path | None:
        try:
            return self._file(name)
        except Absent:
            return None

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.source}: {error}") from None
        except (ValueError, TypeError, KeyError, AttributeError, safetensors.SafetensorError) as error:
            raise InputError(f"{self.source}: its files are damaged, or don't fit each other ({error!r})") from error


def _read_tensor(path: Path, name: str) -> np.ndarray:
    """The file is mapped anew for each, so that what has been read doesn't stay in this process's memory."""
    with safetensors.safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path.name} is not a JSON object: {error}") from None
