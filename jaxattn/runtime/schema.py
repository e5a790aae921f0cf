"""The base of every config section, which turns a validation failure into one line."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Self, TypeGuard, Union, get_args, get_origin

import pydantic

from jaxattn.errors import InvalidKey, nearest, unknown

MOST = 1 << 24
Count = Annotated[int, pydantic.Field(ge=1, le=MOST)]

_EXPONENT = re.compile(r"[0-9]+\.?[0-9]*[eE]\+?[0-9]+")
_SHORT = reprlib.Repr(maxstring=80, maxlevel=2)


class Section(pydantic.BaseModel):
    """A frozen group of config keys, which refuses any key that it doesn't declare."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _as_written(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        converted = dict(values)
        for key, field in cls.model_fields.items():
            if key in values:
                converted[key] = _as_meant(values[key], field.annotation)
        return converted

    @classmethod
    def parse(cls, values: Any, prefix: str = "") -> Self:
        """Validates `values`. An error names the key as a user writes it, after `prefix`."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as failure:
            errors = failure.errors()
        # A misspelt key explains whatever else is missing.
        unknown_keys = [error for error in errors if error["type"] == "extra_forbidden"]
        error = unknown_keys[0] if unknown_keys else errors[0]
        path = ".".join(str(part) for part in error["loc"])
        key = (prefix + path).rstrip(".")
        match error["type"]:
            case "extra_forbidden" | "invalid_key":
                message = str(unknown("key", key, cls.dotted_keys(prefix)))
            case "value_error":
                message = _validators_message(key, error["ctx"]["error"])
            case "missing":
                message = f"{key} is missing"
            case _:
                message = f"{key} can't be {_SHORT.repr(error['input'])}; {_requirement(error)}"
        raise InvalidKey(message)

    @classmethod
    def dotted_keys(cls, prefix: str = "") -> Iterator[str]:
        """Yields every key, and those of the sections within, as in `train.length`."""
        for name, field in cls.model_fields.items():
            yield prefix + name
            if _is_a_section(field.annotation):
                yield from field.annotation.dotted_keys(f"{prefix}{name}.")

    @classmethod
    def part_of(cls, larger: "Section") -> Self:
        """Returns the keys of this class alone, from an instance of a subclass."""
        return cls.parse({key: getattr(larger, key) for key in cls.model_fields})

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with these keys changed, and checked as a file's are."""
        return self.parse(dict(self) | changes)


def _validators_message(key: str, cause: Exception) -> str:
    """Returns the message that a validator raised, after the key that it is about unless it names that itself."""
    if isinstance(cause, InvalidKey) or not key:
        return str(cause)
    return f"{key}: {cause}"


def _requirement(error: Mapping[str, Any]) -> str:
    """Words what pydantic wanted in place of a wrong value."""
    match error["type"]:
        case "literal_error":
            choices = re.findall("'([^']*)'", error["ctx"]["expected"])
            meant = nearest(str(error["input"]), choices)
            if meant:
                return f"did you mean {meant!r}? The choices: {', '.join(choices)}"
            return f"the choices: {', '.join(choices)}"
        case "model_type" | "dict_type":
            return "it must be a mapping of keys to values"
        case "string_type" if not isinstance(error["input"], dict | list | None):
            return "it must be text, so put it in quotes"
        case _:
            return error["msg"].replace("Input should", "it must")


def _as_meant(value: Any, annotation: Any) -> Any:
    """Converts a value that pydantic would read otherwise than a config's writer means it.

    The word `none` is null, a section with nothing under it is empty, `1e6` can be a count, and `true` is no number.
    """
    allowed_types = list(_member_types(annotation))
    if isinstance(value, str) and value in ("none", "None") and NoneType in allowed_types:
        return None
    if value is None and _is_a_section(annotation):
        return {}
    if isinstance(value, bool | str) and set(allowed_types) <= {int, float, NoneType}:
        text = str(value)  # pydantic would take True for 1, but refuses "True"
        return float(text) if _EXPONENT.fullmatch(text) else text
    return value


def _is_a_section(annotation: Any) -> TypeGuard[type[Section]]:
    return isinstance(annotation, type) and issubclass(annotation, Section)


def _member_types(annotation: Any) -> Iterator[Any]:
    """Yields the plain types that an annotation allows, without their unions and constraints."""
    if get_origin(annotation) is Annotated:
        yield from _member_types(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _member_types(member)
    else:
        yield annotation
