"""A run folder: what it holds, who may write to it, and which config may resume it."""

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import jax
from filelock import FileLock, Timeout

from jaxattn.checkpoints.arrays import Checkpoints, Damaged
from jaxattn.checkpoints.hugging_face.checkpoint import Pretrained
from jaxattn.config import presets
from jaxattn.config.data import DataConfig
from jaxattn.config.run import BUDGETS, RunConfig
from jaxattn.config.stages import OF_MEMORY, OF_ROPE, without_stage
from jaxattn.data.corpus import Corpus
from jaxattn.data.sources import absolute, relative
from jaxattn.data.tokenizer import Tokenizer, tokenizer_for
from jaxattn.errors import InputError, missing_path
from jaxattn.model.decoder import Model
from jaxattn.runtime.files import any_path, atomic_write, on_disk, read_json, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
# In a run that began as a published model: that model's files, without its weights.
ORIGIN, PUBLISHED_TOKENIZER = "origin", "tokenizer.json"
_FILES = ("run.json", "config.yaml", "tokenizer.json", "metrics.jsonl", "tensorboard", "result.json", "checkpoints")
_REDEFINED = "nemotron-h", "olmo3", "streaming"  # a run goes on with these presets as they were when it began
OF_SCORING = ("eval_tokens", "needle", "first_token", "far_context", "probes", "test_length")
_KEPT = ("checkpoint_every", "keep_checkpoints", *OF_MEMORY, *OF_SCORING)

# Keys that leave what is learned as it is. The data's keys are among them because its digests are compared instead.
FREE_TO_CHANGE = ("architecture", "size", "data.", *(f"train.{key}" for key in _KEPT))
# What a run that continues another may also change: all but the weights' shapes, the optimiser and the seed.
_OF_TRAINING = {
    *BUDGETS,
    "continue_from",
    "start_from",
    "evaluations",
    "length",
    "batch",
    "beta1",
    "beta2",
    "weight_decay",
}
_OF_TRAINING |= {"clip_norm", "learning_rate", "schedule", "warmup_fraction", "decay_fraction", "final_rate_fraction"}
_FREE_WHEN_CONTINUING = (*FREE_TO_CHANGE, "stages.", *(f"train.{key}" for key in _OF_TRAINING))


def is_free_to_change(key: str) -> bool:
    return without_stage(key).startswith(FREE_TO_CHANGE)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = any_path(path)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RunFolder":
        folder = cls(path)
        if isinstance(folder.path, Path) and not folder.path.exists():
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
        record = read_json(self.path / "run.json")
        if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
            raise InputError(f"{self.path} is not a run folder: its run.json has no format_version")
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format {record['format_version']}, from a newer jaxattn; upgrade to open it"
            )
        return record

    def config(self) -> RunConfig:
        self.record()
        with on_disk(self.path / "config.yaml") as file:
            return RunConfig.parse(presets.read_stored(file))

    def plan(self) -> dict[str, Any]:
        """The steps of each stage, and where in the data it begins."""
        plan = (record := self.record())["plan"]
        if "stages" in plan:
            return plan
        train = self.config().train  # format 1
        stage = {
            "begin": 0,
            "end": plan["steps"],
            "last_tokens": plan["last_tokens"],
            "batch": train.batch,
            "drawn": {},
        }
        return plan | {"stages": [stage | {"shares": {f"{record['data']['train']}/{train.length}": 1}}]}

    def config_at(self, step: int | None) -> RunConfig:
        """That of the stage which wrote this checkpoint, or the latest. Its data is the whole run's."""
        if not (config := self.config()).stages:
            return config
        if step is None:
            step = self.plan()["steps"] if self.result() else max(self.checkpoints().steps(), default=0)
        number = sum(stage["end"] < step for stage in self.plan()["stages"][:-1])
        return config.stage_configs[number].replace(data=config.all_data)

    def text_files(self) -> list[Path]:
        """Those of the published model that this run began as, if it did."""
        files = sorted((self.path / ORIGIN).glob("[!.]*")) if isinstance(self.path, Path) else []
        return files if files and self.config().data.tokenizer == PUBLISHED_TOKENIZER else []  # else a failed run's

    def keep_text_files(self, files: list[Path]) -> None:
        for file in files:
            (self.path / ORIGIN).mkdir(parents=True, exist_ok=True)
            atomic_write(self.path / ORIGIN / file.name, file.read_bytes())

    def tokenizer(self) -> Tokenizer:
        if files := self.text_files():
            return Pretrained(files[0].parent).tokenizer()
        with on_disk(self.path / "tokenizer.json") as file:
            return tokenizer_for(self.config().data, file.parent)

    def result(self) -> dict[str, Any] | None:
        """What the run achieved, once it is finished."""
        path = self.path / "result.json"
        return read_json(path) if path.exists() else None

    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    def load_model[Kind: Model](self, kind: type[Kind] = Model, step: int | None = None) -> tuple[Kind, int]:  # type: ignore[assignment]
        """At that checkpoint or the latest, and its step. The run's own backend may need a device that isn't here."""
        model, checkpoints = cast(Kind, kind.abstract(self.config_at(step).on_any_device())), self.checkpoints()
        here = jax.device_put(0).sharding
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here), model.weights())
        if step is not None and step not in (steps := checkpoints.steps()):
            raise InputError(
                f"{self.path} has no checkpoint of step {step}, only of {', '.join(map(str, steps)) or 'none'}"
            )
        if step is None and self.result() and (steps := checkpoints.steps()):
            step = self.record()["plan"]["steps"]  # an earlier one is not the model that the result describes
        if step is None:
            if (found := checkpoints.restore_latest(weights=shapes)) is None:
                raise InputError(f"{self.path} has no checkpoint")
            model = cast(Kind, kind.abstract(self.config_at(found[0]).on_any_device()))
            return model.with_weights(found[1]["weights"]), found[0]
        try:
            return model.with_weights(checkpoints.restore(step, weights=shapes)["weights"]), step
        except Damaged as error:
            sound = next((each for each in reversed(steps) if not checkpoints.problem(each, "weights")), None)
            other = f"step {sound} is sound, and --step {sound} loads it" if sound else "no other step is sound"
            raise Damaged(f"{error}; {other}. Training again redoes the lost steps") from None

    def resumed(self, config: RunConfig, given: set[str], devices: int) -> RunConfig:
        """With the stored value of each key that may change between starts, unless the user has `given` it."""
        try:
            stored = self.config() if self.exists else config
        except InputError:  # `check_resumable` says what is wrong
            return config
        if stored.architecture == config.architecture in _REDEFINED and not any(
            key.startswith(("mixers", "pattern")) for key in given
        ):
            sizes = {key: getattr(stored.model, key) for key in ("depth", "activation") if f"model.{key}" not in given}
            with contextlib.suppress(InputError):
                config = config.replace(
                    mixers=stored.mixers, pattern=stored.pattern, model=config.model.replace(**sizes)
                )
        kept = {key: getattr(stored.train, key) for key in _KEPT if f"train.{key}" not in given}
        if any(devices % each.train.sequence_shards for each in stored.stage_configs):
            kept.pop("sequence_shards", None)
        if (stored.train.batch, stored.train.length) == (config.train.batch, config.train.length):
            config = config.replace(train=config.train.replace(**kept))
        if len(stored.stages) == len(config.stages):
            stages = [
                new.replace(train={key: old.train[key] for key in kept.keys() & old.train.keys()} | new.train)
                for old, new in zip(stored.stages, config.stages, strict=True)
            ]
            with contextlib.suppress(InputError):  # as when the batch has changed
                config = config.replace(stages=stages)
        if "model.backend" not in given and stored.model.backend in ("xla", "reference"):  # which run anywhere
            config = config.replace(model=config.model.replace(backend=stored.model.backend))
        old, new = stored.data, config.data
        if old.validation and old.validation == old.test and (new.validation is None) != (new.test is None):
            config = config.replace(
                data=new.replace(**dict.fromkeys(("validation", "test"), new.validation or new.test))
            )
        return config

    def data_places(self) -> list[DataConfig]:
        """Where the data may be: where it was, where it is if it has moved with the run, or prepared under its name."""
        data, record = self.config().all_data, self.record()
        moved, typed = record.get("relative_paths"), record.get("typed_paths", {})
        if not moved or not isinstance(self.path, Path):
            return [data]
        start = self.path
        with_the_run = data.with_paths(lambda source: absolute(moved.get(source, source), start))
        return [data, with_the_run, data.with_paths(lambda source: typed.get(source, source))]

    def check_resumable(self, config: RunConfig, corpus: Corpus) -> None:
        """Refuses a folder that holds another run, or somebody's own files under a run's names."""
        if self.path.is_file():
            raise InputError(f"{self.path} is a file, not a folder; choose another --out")
        if not self.exists:
            for name in _FILES:
                if (self.path / name).exists() and not (self.path / ".started").exists():
                    raise InputError(f"{self.path} is not a run folder, but has a {name}; choose another --out")
        elif (changes := self._changes(config, corpus)) and self.has_saved:
            continuable = not self._uncontinuable(config)
            hint = f", and to go on from this run, add train.continue_from={self.path}" if continuable else ""
            raise InputError(f"{self.path} holds another run ({changes}); choose another --out{hint}")

    @property
    def has_saved(self) -> bool:
        """Until then, another config may take the folder."""
        return bool(self.checkpoints().steps() or self.result())

    def holds(self, config: RunConfig, corpus: Corpus) -> bool:
        return self.exists and not self._changes(config, corpus)

    def set_aside(self, *names: str) -> None:
        """Moves those files into a new folder of `superseded/`."""
        if present := [name for name in names if (self.path / name).exists()]:
            numbered = (self.path / "superseded" / str(number) for number in itertools.count(1))
            (aside := next(path for path in numbered if not path.exists())).mkdir(parents=True)
            for name in present:
                (self.path / name).rename(aside / name)
            log.info("Moved the earlier %s to %s", " and ".join(present), aside)

    def check_continuable(self, config: RunConfig) -> None:
        if changes := self._uncontinuable(config):
            raise InputError(f"train.continue_from: {self.path} has another model ({'; '.join(changes)})")
        if not any(self.checkpoints().steps()):
            raise InputError(f"train.continue_from: {self.path} has no checkpoint of a training step yet")

    def _uncontinuable(self, config: RunConfig) -> list[str]:
        return self._changed_keys(
            config, lambda key: key.startswith(_FREE_WHEN_CONTINUING) or not set(key.split(".")).isdisjoint(OF_ROPE)
        )

    def _changed_keys(self, config: RunConfig, is_free: Callable[[str], bool]) -> list[str]:
        old, new = (each.on_any_device().flat() for each in (self.config(), config))
        if old["train.continue_from"] and new["train.continue_from"]:  # the earlier run may have moved
            old["train.continue_from"] = new["train.continue_from"]
        changed = [key for key in sorted(old | new) if old.get(key) != new.get(key) and not is_free(key)]
        return [f"{key} was {old.get(key)}, now {new.get(key)}" for key in changed]

    def _changes(self, config: RunConfig, corpus: Corpus) -> str:
        changes = self._changed_keys(config, is_free_to_change)
        record = self.record()
        names = record["data"] | (corpus.digests if record["format_version"] > 1 else {})
        if other := [name for name in names if record["data"].get(name) != corpus.digests.get(name)]:
            changes += [f"the {name} tokens differ" for name in other]
            changes += ["unless the text has changed, it is read otherwise now: see CHANGELOG.md"] * (
                record["format_version"] < FORMAT_VERSION
            )
        if record["plan"]["steps"] and record.get("starts", "documents") != corpus.tokenizer.starts:
            changes.append("its sequences didn't start as its tokenizer starts a text")
        return "; ".join(changes)

    @contextlib.contextmanager
    def claimed(self, config: RunConfig, corpus: Corpus) -> Iterator[None]:
        """Keeps other trainers out, except of a bucket."""
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            if isinstance(self.path, Path):
                try:
                    stack.enter_context(FileLock(self.path / ".lock", blocking=False))
                except Timeout:
                    raise InputError(f"another process is training in {self.path}") from None
            self.check_resumable(config, corpus)
            if self.exists and not self.holds(config, corpus):
                (self.path / ".started").touch()
                self.set_aside(*_FILES)
            yield

    def describe(self, config: RunConfig, corpus: Corpus, facts: dict[str, Any]) -> None:
        """Writes all that is needed to open the run, `run.json` last."""
        (self.path / ".started").touch()  # until run.json is there, this says that the other files are ours
        typed, moved = {absolute(source): source for source in config.all_data.paths}, {}
        if isinstance(start := self.path, Path):
            moved = {whole: relative(source, start) for whole, source in typed.items()}
        paths = {"relative_paths": moved, "typed_paths": typed}
        facts = {"scoring": corpus.scoring, "starts": corpus.tokenizer.starts} | paths | facts
        atomic_write(self.path / "config.yaml", presets.to_yaml(config.with_paths(absolute).model_dump()))
        if corpus.tokenizer.json:
            atomic_write(self.path / "tokenizer.json", corpus.tokenizer.json)
        write_json(self.path / "run.json", {"format_version": FORMAT_VERSION, "data": corpus.digests} | facts)
        (self.path / ".started").unlink()
