"""The base of every config section, which turns a validation failure into one line."""

import re
from collections.abc import Iterator
from typing import Any, Self

import pydantic

from jaxattn.errors import InputError, nearest, unknown


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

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
            case "extra_forbidden":
                raise unknown("key", key, cls.dotted_keys(prefix))
            case "value_error":
                raise InputError(f"{key}: {error['ctx']['error']}".removeprefix(": "))
            case "literal_error":
                choices = re.findall("'([^']*)'", error["ctx"]["expected"])
                problem = f"did you mean {nearest(str(error['input']), choices)!r}? The choices: {', '.join(choices)}"
            case "model_type" | "dict_type":
                problem = "it must be a mapping of keys to values"
            case "missing":
                raise InputError(f"{key} is missing")
            case _:
                problem = error["msg"].replace("Input should", "it must")
        raise InputError(f"{key} can't be {error['input']!r}; {problem}")

    @classmethod
    def dotted_keys(cls, prefix: str = "") -> Iterator[str]:
        for name, field in cls.model_fields.items():
            yield prefix + name
            if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                yield from field.annotation.dotted_keys(f"{prefix}{name}.")

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
