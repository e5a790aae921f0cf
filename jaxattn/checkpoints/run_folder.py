"""A run folder: what it holds, who may write to it, and which run may resume in it."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import jax
from filelock import FileLock, Timeout
from pydantic import ConfigDict, Field

from jaxattn.checkpoints.arrays import Checkpoints, Damaged
from jaxattn.checkpoints.hugging_face.checkpoint import Pretrained
from jaxattn.config import migrate, presets
from jaxattn.config.data import DataConfig
from jaxattn.config.key_roles import Role, keys_with
from jaxattn.config.run import RunConfig
from jaxattn.config.spec import Change, Digests, RunSpec, in_words
from jaxattn.config.train import TrainConfig
from jaxattn.data.reading import READING_VERSION
from jaxattn.data.sources import absolute, relative
from jaxattn.data.tokenizer import Tokenizer, tokenizer_for
from jaxattn.errors import InputError, InvalidKey, missing_path
from jaxattn.model.decoder import Model
from jaxattn.runtime.files import AnyPath, any_path, atomic_write, on_disk, read_json, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
# A run that began as a published model keeps that model's files in this folder, without its weights.
ORIGIN = "origin"
PUBLISHED_TOKENIZER = "tokenizer.json"
_FILES = ("run.json", "config.yaml", "tokenizer.json", "metrics.jsonl", "tensorboard", "result.json", "checkpoints")


class RunRecord(Digests):
    """What `run.json` holds."""

    model_config = ConfigDict(extra="ignore")

    format_version: int
    reading_version: int = 1  # of the rules by which its sources were read
    data: dict[str, str | None] | None  # None for a published model that was saved or converted without text
    plan: dict[str, Any]  # the steps of each stage, and where in the data it begins
    start_length: int | None = None  # the longest context of the model that it started from
    weights: str | None = None  # their digest, if the model was saved or converted, and not trained
    relative_paths: dict[str, str] = Field({})  # of each source, from the run folder
    typed_paths: dict[str, str] = Field({})  # of each source, as the user wrote it
    devices: str = ""
    dtype: str | None = None  # what `model.dtype` stood for on them
    backends: list[dict[str, Any]] = Field([])
    tuning: dict[str, Any] = Field({})
    versions: dict[str, str] = Field({})


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = any_path(path)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RunFolder":
        """Returns the folder, which must hold a run."""
        folder = cls(path)
        if isinstance(folder.path, Path) and not folder.path.exists():
            raise missing_path("run folder", folder.path)
        if not folder.exists:
            inside = sorted(str(marker.parent) for marker in folder.path.glob("*/run.json"))
            hint = f"; it holds {', '.join(inside)}" if inside else ""
            raise InputError(f"{folder.path} is not a run folder: it has no run.json{hint}")
        return folder

    # What it holds.

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def has_saved(self) -> bool:
        """Says whether it has a checkpoint or a result. Until then, another run may take the folder."""
        return bool(self.checkpoints().steps() or self.result())

    @property
    def is_of_a_comparison(self) -> bool:
        return migrate.is_of_a_comparison(self.path)

    def record(self) -> RunRecord:
        stored = read_json(self.path / "run.json")
        if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
            raise InputError(f"{self.path} is not a run folder: its run.json has no format_version")
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format {stored['format_version']}, from a newer jaxattn; upgrade to open it"
            )
        return RunRecord.parse(migrate.run_record(stored, self.path, self._config_tree), f"{self.path}/run.json: ")

    def _config_tree(self) -> presets.Tree:
        with on_disk(self.path / "config.yaml") as file:
            return presets.read_stored(file)

    def config(self) -> RunConfig:
        self.record()  # refuses a newer format, whose keys would mean nothing here
        try:
            return RunConfig.parse(self._config_tree())
        except InvalidKey as error:  # or it would seem to be a key that the user has just typed
            raise InputError(f"{self.path / 'config.yaml'}: {error}") from None

    def spec(self) -> RunSpec:
        config = self.config()
        record = self.record()
        outdated = migrate.outdated_training(
            record.format_version, config.model_dump(), lambda: Model.abstract(config).mixers
        )
        return RunSpec(config, Digests.part_of(record), outdated)

    def result(self) -> dict[str, Any] | None:
        """Returns what the run achieved, once it is finished."""
        path = self.path / "result.json"
        return read_json(path) if path.exists() else None

    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    def checkpoint_path(self, step: int) -> AnyPath:
        return self.path / "checkpoints" / str(step)

    def weights_digest(self, step: int | None) -> str:
        """Returns a digest of the weights at that checkpoint or the latest, without reading them.

        Any step of training changes their checksums. An edit need not, so a model that was saved has its own digest.
        """
        # They are read in either case, so that a missing or damaged checkpoint raises.
        of_checksums = self.checkpoints().weights_digest(self.latest_step() if step is None else step)
        return self.record().weights or of_checksums

    def final_step(self) -> int:
        """Returns the step at which the run has ended, which may be early, or else is planned to end."""
        planned = self.record().plan["steps"]
        return min(planned, (self.result() or {}).get("steps", planned))

    def latest_step(self) -> int:
        """Returns the last step of a finished run, or else that of its latest checkpoint."""
        return self.final_step() if self.result() else max(self.checkpoints().steps(), default=0)

    def config_at(self, step: int | None) -> RunConfig:
        """Returns the config of the stage that wrote this checkpoint, or the latest. Its data is the whole run's."""
        config = self.config()
        if not config.stages:
            return config
        if step is None:
            step = self.latest_step()
        number = sum(stage["end"] < step for stage in self.record().plan["stages"][:-1])
        return config.stage_configs[number].replace(data=config.all_data)

    def max_length(self, step: int | None) -> int | None:
        """Returns the longest context that the model had been made for by that checkpoint, or the latest."""
        record = self.record()
        origin = self.origin()
        published_length = origin.description.max_length if origin else None
        if origin and published_length is None:  # its family has no limit, and training gives it none
            return None
        step = self.latest_step() if step is None else step
        stages = zip(self.config().stage_configs, record.plan["stages"], strict=False)
        lengths = [config.train.length for config, stage in stages if stage["begin"] < step]
        lengths += [length for length in (record.start_length, published_length) if length]
        return max(lengths, default=self.config_at(step).train.length)

    def origin(self) -> Pretrained | None:
        """Returns the published model that this run began as, if it did. Only its weights are missing."""
        # With another tokenizer, it is a run that failed here which left the files.
        if (self.path / ORIGIN / "config.json").exists() and self.config().data.tokenizer == PUBLISHED_TOKENIZER:
            return Pretrained(self.path / ORIGIN)
        return None

    def tokenizer(self) -> Tokenizer:
        origin = self.origin()
        if origin:
            as_trained = self.path / "tokenizer.json"
            # A model that has read no text lacks that file if its published tokenizer can't be read, and that says why.
            return origin.tokenizer(as_trained if as_trained.exists() or self.record().data else None)
        with on_disk(self.path / "tokenizer.json") as file:
            return tokenizer_for(self.config().data, file.parent)

    def data_places(self) -> list[DataConfig]:
        """Lists where the data may be: where it was, where it is if it moved with the run, or as it was typed."""
        data = self.config().all_data
        record = self.record()
        path = self.path
        if not record.relative_paths or not isinstance(path, Path):
            return [data]
        with_the_run = data.with_paths(lambda source: absolute(record.relative_paths.get(source, source), path))
        as_typed = data.with_paths(lambda source: record.typed_paths.get(source, source))
        return [data, with_the_run, as_typed]

    def path_fields(self, places: Sequence[DataConfig]) -> dict[str, dict[str, str]]:
        """Returns the fields of `run.json` from which `data_places` gives these again. One may serve as all three."""
        original, with_the_run, as_typed = places if len(places) > 1 else [*places] * 3
        sources = [absolute(source) for source in original.paths]
        relative_paths = {}
        if isinstance(self.path, Path):
            for source, path in zip(sources, with_the_run.paths, strict=True):
                relative_paths[source] = relative(path, self.path)
        return {"relative_paths": relative_paths, "typed_paths": dict(zip(sources, as_typed.paths, strict=True))}

    def load_model[Kind: Model](self, kind: type[Kind] = Model, step: int | None = None) -> tuple[Kind, int]:  # type: ignore[assignment]
        """Returns the model at that checkpoint or the latest, and its step."""

        def abstract(step: int | None) -> Kind:
            # The run's own backend may need a device that isn't here.
            return cast(Kind, kind.abstract(self.config_at(step).on_any_device()))

        model = abstract(step)
        checkpoints = self.checkpoints()
        steps = checkpoints.steps()
        here = jax.device_put(0).sharding
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here), model.weights())
        if step is not None and step not in steps:
            raise InputError(
                f"{self.path} has no checkpoint of step {step}, only of {', '.join(map(str, steps)) or 'none'}"
            )
        if step is None and steps and self.result():
            step = self.latest_step()  # an earlier one is not the model that the result describes
        if step is None:
            latest = checkpoints.restore_latest(weights=shapes)
            if latest is None:
                raise InputError(f"{self.path} has no checkpoint")
            step, restored = latest
            return abstract(step).with_weights(restored["weights"]), step
        try:
            return model.with_weights(checkpoints.restore(step, weights=shapes)["weights"]), step
        except Damaged as error:
            sound = next((other for other in reversed(steps) if not checkpoints.problem(other, "weights")), None)
            advice = f"step {sound} is sound, and --step {sound} loads it" if sound else "no other step is sound"
            raise Damaged(f"{error}; {advice}. Training again redoes the lost steps") from None

    # Which run may use it.

    def kept_settings(self) -> presets.Tree:
        """Returns the keys that may change between starts, as defaults for a command that leaves them out."""
        stored = self.config_if_readable()
        if stored is None:
            return {}
        keys = keys_with(TrainConfig, Role.SCORING | Role.PROBES | Role.HOUSEKEEPING)
        kept = {"train": stored.train.model_dump(include=set(keys))}
        if stored.model.backend in ("xla", "reference"):  # these run anywhere
            kept["model"] = {"backend": stored.model.backend}
        return kept

    def config_if_readable(self) -> RunConfig | None:
        """Returns None where `check_resumable` will say what is wrong, and for a folder that holds no run."""
        try:
            return self.config() if self.exists else None
        except InputError:
            return None

    def changes(self, spec: RunSpec, roles: Role = Role.TRAINING) -> list[Change]:
        """Lists how `spec` differs from the stored run."""
        changes = self.spec().diff(spec, roles)
        others = [change for change in changes if change.key != "model.dtype"]
        if others != changes and spec.config.model.compute_dtype.name == self.record().dtype:
            return others  # `auto` is only another name for the type that the run has
        return changes

    def holds(self, spec: RunSpec) -> bool:
        return self.exists and not self.changes(spec)

    def check_resumable(self, spec: RunSpec) -> None:
        """Refuses a folder that holds another run, or somebody's own files under a run's names."""
        if self.path.is_file():
            raise InputError(f"{self.path} is a file, not a folder; choose another --out")
        if not self.exists:
            has_a_start = spec.config.train.start_from or spec.config.train.continue_from
            for name in (*_FILES, ORIGIN) if has_a_start else _FILES:
                if (self.path / name).exists() and not (self.path / ".started").exists():
                    raise InputError(f"{self.path} is not a run folder, but has a {name}; choose another --out")
            return
        changes = self.changes(spec)
        if not changes or not self.has_saved:
            return
        differences = in_words(changes)
        if any(change.role == Role.DATA for change in changes):
            differences += migrate.advice_on_changed_data(self.record().reading_version)
        advice = "choose another --out"
        if self.record().plan["steps"] and not self._prevents_continuing(spec.config):
            advice += f", and to go on from this run, add train.continue_from={self.path}"
        stored = self.config().train
        is_a_retrofit = self.record().start and not (stored.continue_from or stored.start_from)
        if not self.result() and not is_a_retrofit and not any(change.is_of_a_digest for change in changes):
            advice += f". To finish it as it began, train {self.path / 'config.yaml'}"
        raise InputError(f"{self.path} holds another run ({differences}); {advice}")

    def check_has_optimizer_state(self) -> None:
        """Refuses to continue a model that was saved or converted, and not trained."""
        if not self.record().plan["steps"]:
            raise InputError(
                f"train.continue_from: {self.path} holds weights, but no optimiser state to go on with; "
                f"fine-tune it instead, with jaxattn train {self.path}"
            )

    def check_continuable(self, config: RunConfig) -> None:
        changes = self._prevents_continuing(config)
        if changes:
            raise InputError(f"train.continue_from: {self.path} has another model ({in_words(changes)})")
        if not any(self.checkpoints().steps()):
            raise InputError(f"train.continue_from: {self.path} has no checkpoint of a training step yet")

    def _prevents_continuing(self, config: RunConfig) -> list[Change]:
        return self.changes(RunSpec(config), Role.SHAPE | Role.SETUP)

    # Writing to it.

    @contextlib.contextmanager
    def claimed(self, spec: RunSpec) -> Iterator[None]:
        """Keeps other trainers out, except of a bucket. Another run that has saved nothing is moved aside."""
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            if isinstance(self.path, Path):
                try:
                    stack.enter_context(FileLock(self.path / ".lock", blocking=False))
                except Timeout:
                    raise InputError(f"another process is training in {self.path}") from None
            self.check_resumable(spec)
            if self.exists and not self.holds(spec):
                (self.path / ".started").touch()
                self.set_aside(*_FILES)
            yield

    def set_aside(self, *names: str) -> None:
        """Moves those files into a new folder of `superseded/`."""
        present = [name for name in names if (self.path / name).exists()]
        if not present:
            return
        numbered = (self.path / "superseded" / str(number) for number in itertools.count(1))
        aside = next(path for path in numbered if not path.exists())
        aside.mkdir(parents=True)
        for name in present:
            (self.path / name).rename(aside / Path(name).name)
        log.info("Moved the earlier %s to %s", " and ".join(present), aside)

    def keep_text_files(self, files: Mapping[str, AnyPath]) -> None:
        """Copies a published model's files. Any that another model left here would be taken for this one's."""
        origin = self.path / ORIGIN
        if files and not self.exists:
            (self.path / ".started").touch()  # as in `describe`
        if files and (origin / "config.json").exists():
            self.set_aside(*(f"{ORIGIN}/{name}" for name in Pretrained(origin).text_files() if name not in files))
        for name, file in files.items():
            (origin / name).parent.mkdir(parents=True, exist_ok=True)
            atomic_write(origin / name, file.read_bytes())

    def describe(self, spec: RunSpec, tokenizer: Tokenizer | None, **facts: Any) -> None:
        """Writes all that is needed to open the run, `run.json` last. `facts` are further fields of `RunRecord`."""
        (self.path / ".started").touch()  # until run.json is there, this says that the other files are ours
        paths = self.path_fields([spec.config.all_data])
        atomic_write(self.path / "config.yaml", presets.to_yaml(spec.config.with_paths(absolute).model_dump()))
        if tokenizer and tokenizer.json:
            atomic_write(self.path / "tokenizer.json", tokenizer.json)
        versions = {"format_version": FORMAT_VERSION, "reading_version": READING_VERSION}
        dtype = {"dtype": spec.config.model.compute_dtype.name}
        record = versions | spec.digests.model_dump() | paths | dtype | facts
        write_json(self.path / "run.json", record)
        (self.path / ".started").unlink()


def run_of_checkpoint(name: str | os.PathLike[str]) -> RunFolder | None:
    """Returns the run if the name is that of one of its steps, `RUN/checkpoints/STEP`."""
    if not Path(name).name.isdecimal() or Path(name).parent.name != "checkpoints":
        return None
    run = RunFolder(any_path(name).parent.parent)
    return run if run.exists else None
