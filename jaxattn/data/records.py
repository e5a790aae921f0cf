"""Finds the text of one record: a JSON object, a table's row or a data set's example."""

import json
from collections.abc import Iterator
from typing import Any

from jaxattn.config.data import DataConfig
from jaxattn.errors import InputError


def field_of(config: DataConfig) -> str:
    """Returns the dotted path at which a record has its text."""
    return config.text_field or "text"


def text_of(record: object, place: str, config: DataConfig) -> str:
    """Returns the record's text. A null is an empty text, and the texts of a list, such as a chat's, get a line each.

    Args:
        place: Where the record is, for messages.
    """
    field = field_of(config)
    if not isinstance(record, dict):
        raise InputError(f"{place}: not an object, such as {json.dumps({field: '...'})}")
    values = list(_values_at(record, field))
    if not values or not all(isinstance(value, str | bytes | None) for value in values):
        raise no_text(place, config, _describe_fields(record))

    try:
        lines = []
        for value in values:
            if value:
                lines.append(value.decode(config.encoding) if isinstance(value, bytes) else value)
        text = "\n".join(lines)
        text.encode()  # JSON can spell half of a surrogate pair, which UTF-8 can't
    except UnicodeError as error:
        raise InputError(f"{place}: broken text ({error}); mend it, or set data.encoding") from None
    return text


def no_text(place: str, config: DataConfig, choices: str) -> InputError:
    """Returns the error for a text field that the data lacks."""
    return InputError(f"{place}: no text in {field_of(config)!r}; set data.text_field ({choices})")


def _values_at(value: Any, path: str) -> Iterator[Any]:
    """Yields the values at a dotted path. In a list, a number picks one item, and anything else applies to each."""
    first, _, rest = path.partition(".")
    if isinstance(value, list):
        if first.isdecimal():
            index = int(first)
            item = value[index] if index < len(value) else None
            yield from _values_at(item, rest)
        elif not value:
            yield None
        else:
            for item in value:
                yield from _values_at(item, path)
    elif not path or value is None:
        yield value
    elif isinstance(value, dict):
        if path in value:  # a key may have a dot of its own
            yield from _values_at(value[path], "")
        elif first in value:
            yield from _values_at(value[first], rest)


def _describe_fields(record: dict[str, Any]) -> str:
    """Lists what the user could choose as the text field."""
    text_fields = ", ".join(dict.fromkeys(_text_fields(record)))
    if text_fields:
        return f"text fields: {text_fields}"
    return f"keys, none with text: {', '.join(record)}"


def _text_fields(value: Any, path: str = "") -> Iterator[str]:
    """Yields the dotted path of every text inside a value."""
    if isinstance(value, str | bytes):
        yield path.removeprefix(".")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _text_fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _text_fields(item, path)
