"""The `data` section of a config."""

import io
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from jaxattn.runtime.schema import Section
from jaxattn.tasks import TASKS, Task

STANDARD_LIBRARY = "python-stdlib"
END_OF_TEXT = "<|endoftext|>"
READING_KEYS = ("format", "text_field", "separator", "encoding", "bin_dtype")
# Those that a run passes on to other data, since they can't make a file that they don't fit pass for another text.
OF_ANY_FILE = {"text_field", "bin_dtype"}
Format = Literal["text", "jsonl", "json", "csv", "tsv", "unquoted-tsv", "parquet", "arrow", "bin", "npy"]


class MixedSource(Section):
    """One entry of `data.mix`. It is read as `data` says, unless it has its own keys for that."""

    source: str = Field(min_length=1)
    weight: NonNegativeFloat = 1  # its share of the tokens is this over the sum of all
    min_tokens: PositiveInt | None = None  # shorter documents are left out
    validation: str | None = Field(None, min_length=1)
    test: str | None = Field(None, min_length=1)
    format: Format | None = None
    text_field: str | None = Field(None, min_length=1)
    encoding: str | None = None


class DataConfig(Section):
    source: str = Field(STANDARD_LIBRARY, min_length=1)
    mix: dict[str, MixedSource] | None = None  # in place of `source`
    validation: str | None = Field(None, min_length=1)
    test: str | None = Field(None, min_length=1)
    held_out: float = Field(0.02, gt=0, le=0.1)  # the share of `source` for each of the two that isn't given
    earlier: list["DataConfig"] = Field([])  # what the model was trained on before, none of which is scored
    keep_held_out: bool = False  # whether the held-out text stays that of the last of those
    overlap_bytes: int | None = Field(200, ge=16)  # a held-out passage this long isn't scored if it was trained on
    tokenizer: str = Field("bytes", min_length=1)
    format: Format | None = None  # by default, each file's extension says
    text_field: str | None = Field(None, min_length=1)  # by default "text"
    separator: str | None = Field(END_OF_TEXT, min_length=1)  # a line of a text file, or a token of a token file
    encoding: str = "utf-8"
    bin_dtype: Literal["uint16", "uint32"] = "uint16"
    cache_dir: str | None = None
    task: dict[str, Any] = Field({}, validate_default=True)
    test_task: dict[str, Any] = Field({})  # the keys of `task` that differ in the test examples

    @field_validator("encoding")
    @classmethod
    def _is_a_text_encoding(cls, encoding: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is not a text encoding, as utf-8, utf-16 and cp1252 are") from None
        return encoding

    @field_validator("tokenizer")
    @classmethod
    def _a_bpe_has_a_size(cls, name: str) -> str:
        size = re.fullmatch(r"bpe:([0-9]{1,7})", name)
        if name.partition(":")[0] == "bpe" and not (size and 320 <= int(size[1]) <= 1 << 20 and int(size[1]) % 64 == 0):
            raise ValueError(f"{name!r} needs a size as in bpe:8192: a multiple of 64, from 320 to 1048576")
        return name

    @field_validator("task", "test_task", mode="before")
    @classmethod
    def _as_the_task_has_them(cls, keys: Any, info: ValidationInfo) -> Any:
        if not isinstance(keys, dict | None):
            return keys
        given, source = (
            {key: value for key, value in (keys or {}).items() if value is not None},
            info.data.get("source"),
        )
        if source not in TASKS:
            if given:
                raise ValueError(
                    f"data.source={source!r} is none of the tasks ({', '.join(TASKS)}); yours needs --plugin"
                )
            return {}
        defaults = info.data.get("task", {}) if info.field_name == "test_task" else {}
        each = [task.model_dump() for task in _difficulties(source, defaults | given, f"data.{info.field_name}.")]
        values = {key: list(dict.fromkeys(own[key] for own in each)) for key in (given if defaults else each[0])}
        return {key: own if len(own) > 1 else own[0] for key, own in values.items()}

    def tasks(self, split: str) -> tuple[Task, ...]:
        """Training mixes the values of a list. Held-out examples have its last, unless `test_task` says otherwise."""
        last = {key: value[-1] if isinstance(value, list) else value for key, value in self.task.items()}
        keys = {"train": self.task, "validation": last, "test": last | self.test_task}[split]
        return _difficulties(self.source, keys, "data.task.")

    @property
    def task_vocab_size(self) -> int:
        tasks: Any = self.tasks("train")
        return max(task.vocab_size for task in tasks)

    @model_validator(mode="after")
    def _a_task_stands_alone(self) -> Self:
        if self.source in TASKS and (self.validation or self.test or self.tokenizer != "bytes"):
            raise ValueError(
                f"{self.source} makes its own tokens and held-out examples; "
                "leave out data.validation, data.test and data.tokenizer"
            )
        tested: Any = self.tasks("test") if self.source in TASKS else ()
        if tested and not hasattr(tested[0], "vocab_size"):
            raise ValueError(f"the task {self.source} has no vocab_size")
        if any(task.vocab_size > self.task_vocab_size for task in tested):
            raise ValueError(
                "the test examples would have tokens that training lacks; mix their setting into data.task"
            )
        return self

    @model_validator(mode="after")
    def _a_mix_stands_alone(self) -> Self:
        if self.mix is None:
            return self
        if self.source != STANDARD_LIBRARY:
            raise ValueError("data.source and data.mix both name the text; leave one out, or set data.mix=none")
        if not any(each.weight for each in self.mix.values()):
            raise ValueError("data.mix needs a source with a weight above 0")
        for name, each in self.mix.items():
            if each.source in TASKS:
                raise ValueError(f"data.mix.{name} is a synthetic task, which can't be mixed with other sources")
        return self

    @property
    def sources(self) -> dict[str, MixedSource]:
        """By name. A plain `source` is a mix of one."""
        plain = self.model_dump(include={"source", "validation", "test"})
        return self.mix or {Path(self.source).name or self.source: MixedSource(**plain)}

    def key_of(self, name: str, key: str) -> str:
        """Where the user sets that key for one of `sources`."""
        return f"data.mix.{name}.{key}" if name in (self.mix or ()) else f"data.{key}"

    def alone(self, name: str) -> Self:
        """The config that reads one of `sources`, and nothing else."""
        own = self.sources[name].model_dump(exclude={"weight", "min_tokens"}, exclude_none=True)
        return self.replace(**{"mix": None, "earlier": [], "validation": None, "test": None} | own)

    @property
    def held_out_sources(self) -> dict[str, tuple[str, Self]]:
        """Those that are given, by key, each with the config that reads it."""
        owners = {"data": self} | {f"data.mix.{name}": self.alone(name) for name in self.mix or ()}
        return {
            f"{prefix}.{split}": (path, owner)
            for prefix, owner in owners.items()
            for split in ("validation", "test")
            if (path := getattr(owner, split))
        }

    @property
    def training_text(self) -> str:
        """Equal for two configs that train on the same."""
        return self.model_dump_json(include={"source", "mix", "task", "validation", "test", "held_out", *READING_KEYS})

    @property
    def label(self) -> str:
        return " + ".join(name for name, each in self.mix.items() if each.weight) if self.mix else self.source

    def with_paths(self, change: Callable[[str], str]) -> Self:
        return self.parse(with_paths(self.model_dump(), change))

    @property
    def paths(self) -> list[str]:
        own = [each.source for each in self.sources.values()] + [path for path, _ in self.held_out_sources.values()]
        return own + [path for each in self.earlier for path in each.paths]


def with_paths(data: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """A `data` section, or a part of one, with every source changed."""
    changed = {key: change(data[key]) for key in ("source", "validation", "test") if data.get(key)}
    if data.get("mix"):
        changed |= {"mix": {name: with_paths(each, change) for name, each in data["mix"].items()}}  # type: ignore[dict-item]
    return (
        data
        | changed
        | ({"earlier": [with_paths(each, change) for each in data["earlier"]]} if "earlier" in data else {})
    )


def _difficulties(name: str, keys: dict[str, Any], prefix: str) -> tuple[Task, ...]:
    """The task at every combination of the values that are listed. A command line lists them with commas alone."""
    lists = {key: value.split(",") if isinstance(value, str) else value for key, value in keys.items()}
    choices = [value if isinstance(value, list) and value else [value] for value in lists.values()]
    return tuple(
        TASKS[name].parse(dict(zip(keys, values, strict=True)), prefix) for values in itertools.product(*choices)
    )
