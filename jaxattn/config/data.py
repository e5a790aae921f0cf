"""The `data` section of a config."""

import io
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from jaxattn.errors import InvalidKey
from jaxattn.runtime.schema import Section
from jaxattn.tasks import TASKS, Task

STANDARD_LIBRARY = "python-stdlib"
END_OF_TEXT = "<|endoftext|>"
READING_KEYS = ("format", "text_field", "separator", "encoding", "bin_dtype")
# The reading keys that a run passes on to other data. On a file that they don't fit, they can't yield a wrong text.
OF_ANY_FILE = {"text_field", "bin_dtype"}
Format = Literal["text", "jsonl", "json", "csv", "tsv", "unquoted-tsv", "parquet", "arrow", "bin", "npy"]


def _check_encoding(encoding: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding, as utf-8, utf-16 and cp1252 are") from None
    return encoding


Encoding = Annotated[str, AfterValidator(_check_encoding)]


class MixedSource(Section):
    """One entry of `data.mix`. It is read as `data` says, unless it has its own keys for that."""

    source: str = Field(min_length=1)
    weight: NonNegativeFloat = 1  # its share of the tokens is this over the sum of all weights
    min_tokens: PositiveInt | None = None  # shorter documents are left out
    validation: str | None = Field(None, min_length=1)
    test: str | None = Field(None, min_length=1)
    format: Format | None = None
    text_field: str | None = Field(None, min_length=1)
    encoding: Encoding | None = None


class DataConfig(Section):
    """Says what text or task a run trains on, how it is read and tokenised, and what is held out."""

    source: str = Field(STANDARD_LIBRARY, min_length=1)
    mix: dict[str, MixedSource] | None = None  # in place of `source`
    validation: str | None = Field(None, min_length=1)
    test: str | None = Field(None, min_length=1)
    held_out: float = Field(0.02, gt=0, le=0.1)  # the share cut from `source` for each split that isn't given
    earlier: list["DataConfig"] = Field([])  # what the model was trained on before, none of which is scored
    keep_held_out: bool = False  # whether the held-out text stays that of the last entry of `earlier`
    ignore_earlier: bool = False  # the user's word that a model which this run goes on from saw no held-out text
    overlap_bytes: int | None = Field(200, ge=16)  # a held-out passage this long isn't scored if it was trained on
    tokenizer: str = Field("bytes", min_length=1)
    format: Format | None = None  # by default, each file's extension says
    text_field: str | None = Field(None, min_length=1)  # by default "text"
    separator: str | None = Field(END_OF_TEXT, min_length=1)  # a line of a text file, or a token of a token file
    encoding: Encoding = "utf-8"
    bin_dtype: Literal["uint16", "uint32"] = "uint16"
    cache_dir: str | None = None
    task: dict[str, Any] = Field({}, validate_default=True)
    test_task: dict[str, Any] = Field({})  # the keys of `task` that differ in the test examples

    @field_validator("tokenizer")
    @classmethod
    def _a_bpe_has_a_size(cls, name: str) -> str:
        if name.partition(":")[0] != "bpe":
            return name
        match = re.fullmatch(r"bpe:([0-9]{1,7})", name)
        size = int(match[1]) if match else 0
        if not 320 <= size <= 1 << 20 or size % 64 != 0:
            raise ValueError(f"{name!r} needs a size as in bpe:8192: a multiple of 64, from 320 to 1048576")
        return name

    @field_validator("task", "test_task", mode="before")
    @classmethod
    def _normalise_task_keys(cls, keys: Any, info: ValidationInfo) -> Any:
        """Checks the keys against the task's class, and gives each value its type. `task` also gains the defaults."""
        if not isinstance(keys, dict | None):
            return keys
        settings = {key: value for key, value in (keys or {}).items() if value is not None}
        source = info.data.get("source")
        if source not in TASKS:
            if settings:
                raise ValueError(
                    f"data.source={source!r} is none of the tasks ({', '.join(TASKS)}); yours needs --plugin"
                )
            return {}

        inherited = info.data.get("task", {}) if info.field_name == "test_task" else {}
        tasks = _difficulties(source, inherited | settings, f"data.{info.field_name}.")
        difficulties = [task.model_dump() for task in tasks]
        names = list(settings) if inherited else list(difficulties[0])
        normalised = {}
        for name in names:
            values = list(dict.fromkeys(difficulty[name] for difficulty in difficulties))
            normalised[name] = values if len(values) > 1 else values[0]
        return normalised

    def tasks(self, split: str) -> tuple[Task, ...]:
        """Returns the task at each difficulty that the split has.

        Where a key lists several values, training mixes them all. Held-out examples have the last, unless `test_task`
        says otherwise.
        """
        last_values = {key: value[-1] if isinstance(value, list) else value for key, value in self.task.items()}
        keys_by_split = {"train": self.task, "validation": last_values, "test": last_values | self.test_task}
        return _difficulties(self.source, keys_by_split[split], "data.task.")

    @property
    def task_vocab_size(self) -> int:
        tasks: Any = self.tasks("train")
        return max(task.vocab_size for task in tasks)

    @model_validator(mode="after")
    def _a_task_stands_alone(self) -> Self:
        if self.source not in TASKS:
            return self
        if self.validation or self.test or self.tokenizer != "bytes":
            raise ValueError(
                f"{self.source} makes its own tokens and held-out examples; "
                "leave out data.validation, data.test and data.tokenizer"
            )
        test_tasks: Any = self.tasks("test")
        if not hasattr(test_tasks[0], "vocab_size"):
            raise ValueError(f"the task {self.source} has no vocab_size")
        if any(task.vocab_size > self.task_vocab_size for task in test_tasks):
            raise ValueError(
                "the test examples would have tokens that training lacks; mix their setting into data.task"
            )
        return self

    @model_validator(mode="after")
    def _a_mix_stands_alone(self) -> Self:
        if self.mix is None:
            return self
        if self.source != STANDARD_LIBRARY:
            raise InvalidKey("data.source and data.mix both name the text; leave one out, or set data.mix=none")
        if not any(entry.weight for entry in self.mix.values()):
            raise InvalidKey("data.mix needs a source with a weight above 0")
        for name, entry in self.mix.items():
            if entry.source in TASKS:
                raise InvalidKey(f"data.mix.{name} is a synthetic task, which can't be mixed with other sources")
        return self

    @property
    def sources(self) -> dict[str, MixedSource]:
        """Returns the sources by name. A plain `source` is a mix of one."""
        if self.mix:
            return self.mix
        name = Path(self.source).name or self.source
        return {name: MixedSource(**self.model_dump(include={"source", "validation", "test"}))}

    def key_of(self, name: str, key: str) -> str:
        """Returns the dotted key by which the user sets `key` for the source called `name`."""
        if self.mix and name in self.mix:
            return f"data.mix.{name}.{key}"
        return f"data.{key}"

    def alone(self, name: str) -> Self:
        """Returns the config that reads the source called `name`, and nothing else."""
        cleared: dict[str, Any] = {"mix": None, "earlier": [], "validation": None, "test": None}
        source_keys = self.sources[name].model_dump(exclude={"weight", "min_tokens"}, exclude_none=True)
        return self.replace(**(cleared | source_keys))

    @property
    def held_out_sources(self) -> dict[str, tuple[str, Self]]:
        """Returns each validation and test source that is set, with the config that reads it, by its dotted key."""
        configs = {"data": self}
        for name, entry in (self.mix or {}).items():
            if entry.validation or entry.test:
                configs[f"data.mix.{name}"] = self.alone(name)

        held_out = {}
        for prefix, config in configs.items():
            if config.validation:
                held_out[f"{prefix}.validation"] = (config.validation, config)
            if config.test:
                held_out[f"{prefix}.test"] = (config.test, config)
        return held_out

    @property
    def training_text(self) -> str:
        """Returns a string that is equal for two configs that train on the same text."""
        return self.model_dump_json(include={"source", "mix", "task", "validation", "test", "held_out", *READING_KEYS})

    @property
    def label(self) -> str:
        """Returns what messages and reports call the training text."""
        if not self.mix:
            return self.source
        return " + ".join(name for name, entry in self.mix.items() if entry.weight)

    def with_paths(self, change: Callable[[str], str]) -> Self:
        """Returns a copy with `change` applied to the path of every source."""
        return self.parse(with_paths(self.model_dump(), change))

    @property
    def paths(self) -> list[str]:
        """Returns the path of every source: for training, held out, and trained on earlier."""
        paths = [entry.source for entry in self.sources.values()]
        paths += [path for path, _ in self.held_out_sources.values()]
        for config in self.earlier:
            paths += config.paths
        return paths


def with_paths(data: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Returns a `data` section, or a part of one, with `change` applied to the path of every source."""
    changed = dict(data)
    for key in ("source", "validation", "test"):
        if data.get(key):
            changed[key] = change(data[key])
    if data.get("mix"):
        changed["mix"] = {name: with_paths(entry, change) for name, entry in data["mix"].items()}
    if "earlier" in data:
        changed["earlier"] = [with_paths(section, change) for section in data["earlier"]]
    return changed


def _difficulties(name: str, keys: dict[str, Any], prefix: str) -> tuple[Task, ...]:
    """Returns the task at every combination of the values that its keys list."""
    tasks = []
    for values in itertools.product(*map(_choices, keys.values())):
        settings = dict(zip(keys, values, strict=True))
        tasks.append(TASKS[name].parse(settings, prefix))
    return tuple(tasks)


def _choices(value: Any) -> list[Any]:
    """Returns the values that a task's key lists. A command line lists them with commas alone."""
    if isinstance(value, str):
        return value.split(",")
    if isinstance(value, list) and value:
        return value
    return [value]
