"""A Hugging Face checkpoint, in a folder or on the Hub. Only its JSON and safetensors files are read; no code runs."""

import contextlib
import dataclasses
import functools
import hashlib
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
from jaxattn.model.decoder import Model

_EMBEDDING = "embed_tokens.weight"
_HEAD = "lm_head.weight"
_WEIGHTS_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class HubError(InputError):
    """The Hugging Face Hub didn't give a file."""


class _AbsentFromHub(HubError, Absent):
    """The model on the Hub has no such file."""


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A published model. Each of its files is read, or downloaded, only when it is needed."""

    source: Path | str  # a folder or its config file, or a name on the Hub
    revision: str | None = None

    @classmethod
    def find(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Pretrained | None":
        """Returns the checkpoint that `name` stands for, or None if it stands for something else.

        `owner/model` is a name on the Hub, unless `owner` is a folder here.
        """
        path = Path(name).expanduser()
        suffix = path.suffix.lower()
        if (path / "config.json").is_file() or (path.is_file() and suffix == ".json"):
            return cls(path)
        if not isinstance(name, str) or not _HUB_NAME.fullmatch(name):
            return None
        if path.parent.exists() or suffix in (".yaml", ".yml", ".json"):
            return None
        return cls(str(name), revision)

    @functools.cached_property
    def config_json(self) -> dict[str, Any]:
        if isinstance(self.source, Path) and self.source.is_file():
            return _read_json(self.source)
        return _read_json(self._file("config.json"))

    @functools.cached_property
    def description(self) -> Description:
        with self._errors_named():
            return describe(self.config_json)

    def config(self) -> ModelConfig:
        return self.description.config

    @functools.cached_property
    def stored_config(self) -> ModelConfig:
        """The config that fits the stored weights, which must be ones that we can load."""
        config = self.config()
        with self._errors_named():
            if self.description.experts:
                raise InputError("mixtures of experts aren't supported")
            if "quantization_config" in self.config_json | text_config(self.config_json):
                raise InputError("quantised weights (quantization_config) aren't supported")
            # As in transformers, a stored head that differs from the embedding is not tied to it.
            if config.model.tie_embeddings and self._head_differs_from_embedding():
                return config.replace(model=config.model.replace(tie_embeddings=False))
        return config

    def _head_differs_from_embedding(self) -> bool:
        tensors = self.tensors()
        if _EMBEDDING not in tensors or _HEAD not in tensors:
            return False
        return not np.array_equal(tensors[_EMBEDDING](), tensors[_HEAD]())

    def load_model[Kind: Model](self, kind: type[Kind], dtype: str | None = None) -> tuple[Kind, None]:
        """Returns the model, and None for its step, which is not known."""
        model = cast(Kind, kind.abstract(self.stored_config.with_dtype(dtype)))
        shapes = model.weights()
        with self._errors_named():
            tensors = self.tensors()
            if model.settings.tie_embeddings and _HEAD in tensors:
                tensors[_EMBEDDING] = tensors.pop(_HEAD)
            stored_weights = read_weights(links(model, self.description.names), tensors, shapes)
            weights = model.in_dtype(stored_weights, dtype)
            missing = shapes.keys() - weights.keys()
            if missing:
                raise InputError(f"it has no tensor for {min(missing)}")
        return model.with_weights(weights), None

    def tensors(self) -> Tensors:
        """Returns a function that reads each tensor, by its plain name."""
        tensors: Tensors = {}
        for path in self._weight_files():
            with safetensors.safe_open(path, "numpy") as file:
                names = file.keys()
            for name in names:
                tensors[plain_name(name)] = functools.partial(_read_tensor, path, name)
        return with_joined_convolutions(tensors)

    def weights_digest(self) -> str:
        """Returns a digest of the contents of the weight files, which is the same wherever they are kept."""
        digest = hashlib.sha256()
        with self._errors_named():
            for path in self._weight_files():
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _weight_files(self) -> Iterator[Path]:
        """Yields the one file of weights, or else each shard that the index lists."""
        names = [_WEIGHTS_FILE]
        if self._optional_file(_WEIGHTS_FILE) is None:
            index = self._optional_file(_SHARD_INDEX)
            if index is not None:
                shard_of_tensor = _read_json(index)["weight_map"]
                names = sorted(set(shard_of_tensor.values()))
        for name in names:
            yield self._file(name)

    def tokenizer(self) -> Tokenizer:
        with self._errors_named():
            path = self._file("tokenizer.json")
            settings = self._generation_settings()
            named_tokens, chat_template = self._chat_template()
        try:
            subwords = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{path} can't be read: {error}") from None
        start_ids = _as_list(settings.get("bos_token_id"))
        stop_ids = _as_list(settings.get("eos_token_id"))
        return Tokenizer.published(subwords, start_ids, stop_ids, named_tokens, chat_template)

    def _chat_template(self) -> tuple[dict[str, str], str | None]:
        settings = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            path = self._optional_file(name)
            settings |= _read_json(path) if path else {}
        path = self._optional_file("chat_template.jinja")
        source = path.read_text("utf-8") if path else settings.get("chat_template")
        if isinstance(source, list):
            source = {template["name"]: template["template"] for template in source}.get("default")
        special_tokens = {}
        for key, token in settings.items():
            if key.endswith("_token") and isinstance(token, str | dict):
                special_tokens[key] = token if isinstance(token, str) else token["content"]
        return special_tokens, source

    def _generation_settings(self) -> dict[str, Any]:
        """Returns the keys of `config.json`, with those that `generation_config.json` sets laid over them."""
        path = self._optional_file("generation_config.json")
        settings = text_config(self.config_json)
        if path is None:
            return settings
        overrides = {key: value for key, value in _read_json(path).items() if value is not None}
        return settings | overrides

    def text_files(self) -> list[Path]:
        """Returns the files that `tokenizer` reads, and those that transformers needs to read text in the same way."""
        with self._errors_named():
            paths = [self._optional_file(name) for name in _TEXT_FILES]
        return [path for path in paths if path is not None]

    def _file(self, name: str) -> Path:
        if not isinstance(self.source, Path):
            return _download(self.source, name, self.revision)
        folder = self.source.parent if self.source.is_file() else self.source
        path = folder / name
        if not path.is_file():
            raise Absent(f"it has no {name}")
        return path

    def _optional_file(self, name: str) -> Path | None:
        try:
            return self._file(name)
        except Absent:
            return None

    @contextlib.contextmanager
    def _errors_named(self) -> Iterator[None]:
        """Turns what a bad checkpoint raises into an `InputError` that starts with the checkpoint's name."""
        try:
            yield
        except HubError as error:
            raise HubError(f"{self.source}: {error}") from None
        except InputError as error:
            raise InputError(f"{self.source}: {error}") from None
        except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, safetensors.SafetensorError) as error:
            raise InputError(f"{self.source}: its files are damaged, or don't fit each other ({error!r})") from error


def _download(repository: str, name: str, revision: str | None) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the client passes on whatever its transport raises
        problem = _describe_failed_download(name, error)
        if _hub_lacks_file(repository, name, revision, error):
            raise _AbsentFromHub(problem) from None
        raise HubError(problem) from None


def _describe_failed_download(name: str, error: Exception) -> str:
    cause: BaseException = error
    # This error blames the connection for anything, so the one behind it says more.
    if isinstance(error, hub_errors.LocalEntryNotFoundError) and error.__cause__:
        cause = error.__cause__
    one_line = " ".join(str(cause).split())
    problem = f"the Hugging Face Hub gave no {name}: {one_line}"
    if type(error) is hub_errors.RepositoryNotFoundError:  # and not its subclass for a gated model, which does exist
        return f"there is no such folder, and {problem}"
    return problem


def _hub_lacks_file(repository: str, name: str, revision: str | None, error: Exception) -> bool:
    """Says whether the model has no such file, as opposed to one that couldn't be fetched."""
    if not isinstance(error, hub_errors.LocalEntryNotFoundError):
        return isinstance(error, hub_errors.RemoteEntryNotFoundError)
    # The client tells only the Hub's own 404 from an outage. A mirror's lacks the header that marks it.
    if isinstance(error.__cause__, hub_errors.HfHubHTTPError) and error.__cause__.response.status_code == 404:
        return True
    cache_entry = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
    return cache_entry is not None or huggingface_hub.constants.HF_HUB_OFFLINE


def _read_tensor(path: Path, name: str) -> np.ndarray:
    # The file is mapped anew for each tensor, so that what has been read doesn't stay in this process's memory.
    with safetensors.safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path.name} is not a JSON object: {error}") from None


def _as_list(token_ids: int | list[int] | None) -> list[int]:
    if isinstance(token_ids, int):
        return [token_ids]
    return token_ids or []
