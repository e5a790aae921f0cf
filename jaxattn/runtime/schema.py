"""The base of every config section, which turns a validation failure into one line."""

import re
import reprlib
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Self, Union, get_args, get_origin

import pydantic

from jaxattn.errors import InputError, nearest, unknown

MOST = 1 << 24
Count = Annotated[int, pydantic.Field(ge=1, le=MOST)]

_EXPONENT = re.compile(r"[0-9]+\.?[0-9]*[eE]\+?[0-9]+")
_SHORT = reprlib.Repr(maxstring=80, maxlevel=2)


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _as_written(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        fields = cls.model_fields
        return {key: _meant(value, fields[key].annotation) if key in fields else value for key, value in values.items()}

    @classmethod
    def parse(cls, values: Any, prefix: str = "") -> Self:
        """Validates `values`. An error names the key as a user writes it, after `prefix`."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as failure:
            # A misspelt key explains whatever else is missing.
            error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        key = (prefix + ".".join(map(str, error["loc"]))).rstrip(".")
        match error["type"]:
            case "extra_forbidden" | "invalid_key":
                raise unknown("key", key, cls.dotted_keys(prefix))
            case "value_error":
                cause = str(error["ctx"]["error"])
                raise InputError(cause if f"{key}." in cause[: len(key) + 14] else f"{key}: {cause}".removeprefix(": "))
            case "literal_error":
                choices = re.findall("'([^']*)'", error["ctx"]["expected"])
                meant = nearest(str(error["input"]), choices)
                problem = f"{f'did you mean {meant!r}? The' if meant else 'the'} choices: {', '.join(choices)}"
            case "model_type" | "dict_type":
                problem = "it must be a mapping of keys to values"
            case "string_type" if not isinstance(error["input"], dict | list | None):
                problem = "it must be text, so put it in quotes"
            case "missing":
                raise InputError(f"{key} is missing")
            case _:
                problem = error["msg"].replace("Input should", "it must")
        raise InputError(f"{key} can't be {_SHORT.repr(error['input'])}; {problem}")

    @classmethod
    def dotted_keys(cls, prefix: str = "") -> Iterator[str]:
        for name, field in cls.model_fields.items():
            yield prefix + name
            if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                yield from field.annotation.dotted_keys(f"{prefix}{name}.")

    @classmethod
    def part_of(cls, larger: "Section") -> Self:
        """The keys of this class alone, from an instance of a subclass."""
        return cls.parse({key: getattr(larger, key) for key in cls.model_fields})

    def replace(self, **changes: Any) -> Self:
        """A copy with these keys changed, and checked as a file's are."""
        return self.parse(dict(self) | changes)


def _meant(value: Any, annotation: Any) -> Any:
    """Where pydantic and a config's writer differ: an empty section is one, `none` is null, and `1e6` is a count."""
    if isinstance(value, str) and value in ("none", "None") and NoneType in _types(annotation):
        return None
    if value is None and isinstance(annotation, type) and issubclass(annotation, Section):
        return {}
    if isinstance(value, bool | str) and set(_types(annotation)) <= {int, float, NoneType}:  # `true` is no number
        return float(text) if _EXPONENT.fullmatch(text := str(value)) else text
    return value


def _types(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _types(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        yield from (each for member in get_args(annotation) for each in _types(member))
    else:
        yield annotation
