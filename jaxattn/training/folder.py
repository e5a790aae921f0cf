"""A run folder: what it holds, who may write to it, and which config may resume it."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from filelock import FileLock, Timeout

from jaxattn import presets
from jaxattn.data.corpus import Corpus
from jaxattn.data.sources import absolute
from jaxattn.data.tokenizer import Tokenizer, tokenizer_for
from jaxattn.errors import InputError, missing_path
from jaxattn.model import Model
from jaxattn.training.checkpoints import Checkpoints
from jaxattn.training.config import RunConfig

FORMAT_VERSION = 1

# Keys that leave what is learned as it is. The data's keys are among them because its digests are compared instead.
_FREE_TO_CHANGE = (
    *("architecture", "size", "data."),
    *("train.checkpoint_every", "train.keep_checkpoints", "train.micro_batches", "train.remat"),
)


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RunFolder":
        folder = cls(Path(path).expanduser())
        if not folder.path.exists():
            raise missing_path("run folder", folder.path)
        if not folder.exists:
            inside = sorted(str(marker.parent) for marker in folder.path.glob("*/run.json"))
            hint = f"; it holds {', '.join(inside)}" if inside else ""
            raise InputError(f"{folder.path} is not a run folder: it has no run.json{hint}")
        return folder

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def record(self) -> dict[str, Any]:
        try:
            record = json.loads((self.path / "run.json").read_bytes())
        except ValueError as error:
            raise InputError(f"{self.path / 'run.json'} is damaged: {error}") from None
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format {record['format_version']}, from a newer jaxattn; upgrade to open it"
            )
        return record

    def config(self) -> RunConfig:
        self.record()
        return RunConfig.parse(presets.read_yaml(self.path / "config.yaml"))

    def tokenizer(self) -> Tokenizer:
        return tokenizer_for(self.config().data, self.path)

    def result(self) -> dict[str, Any] | None:
        """What the run achieved, once it is finished."""
        path = self.path / "result.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def load_model(self) -> tuple[Model, int]:
        """At the latest checkpoint, and its step. The run's own backend may need a device that isn't here."""
        model, here = (
            Model.abstract(self.config().on_any_device()),
            jax.sharding.SingleDeviceSharding(jax.local_devices()[0]),
        )
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here), model.weights())
        with contextlib.closing(Checkpoints(self.path / "checkpoints")) as checkpoints:
            if (step := checkpoints.latest()) is None:
                raise InputError(f"{self.path} has no checkpoint yet")
            return model.with_weights(checkpoints.restore(step, weights=shapes)["weights"]), step

    def check_resumable(self, config: RunConfig, corpus: Corpus) -> None:
        """Refuses a folder that holds another run, or somebody's own files under a run's names."""
        if not self.exists:
            for name in ("checkpoints", "metrics.jsonl", "result.json", "config.yaml", "tokenizer.json"):
                if (self.path / name).exists() and not (self.path / ".started").exists():
                    raise InputError(f"{self.path} is not a run folder, but has a {name}; choose another --out")
            return
        old, new = (dict(_flatten(each.on_any_device().model_dump())) for each in (self.config(), config))
        changes = [
            f"{key} was {old.get(key)}, now {new.get(key)}"
            for key in sorted(old | new)
            if old.get(key) != new.get(key) and not key.startswith(_FREE_TO_CHANGE)
        ]
        digests = self.record()["data"]
        changes += [f"the {name} tokens differ" for name in digests if digests[name] != corpus.digests[name]]
        if changes:
            raise InputError(f"{self.path} holds another run ({'; '.join(changes)}); choose another --out")

    @contextlib.contextmanager
    def claimed(self, config: RunConfig, corpus: Corpus, facts: dict[str, Any]) -> Iterator[None]:
        """Starts or resumes the run, and keeps other trainers out meanwhile."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"another process is training in {self.path}") from None
        try:
            self.check_resumable(config, corpus)
            # Until run.json is there, this says that the other files are ours.
            (self.path / ".started").touch()
            sources = config.data.model_dump(include={"source", "validation", "test"}, exclude_none=True)
            data = config.data.replace(**{key: absolute(source) for key, source in sources.items()})
            write_whole(self.path / "config.yaml", presets.to_yaml(config.replace(data=data).model_dump()))
            if corpus.tokenizer.json:
                write_whole(self.path / "tokenizer.json", corpus.tokenizer.json)
            write_json(self.path / "run.json", {"format_version": FORMAT_VERSION, "data": corpus.digests} | facts)
            (self.path / ".started").unlink()
            yield
        finally:
            lock.release()


def write_whole(path: Path, text: str) -> None:
    """A reader finds the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, "utf-8")
    partial.replace(path)


def write_json(path: Path, value: object) -> None:
    write_whole(path, json.dumps(value, indent=2) + "\n")


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
