"""Finds the text of one record: a JSON object, a table's row or a data set's example."""

import dataclasses
import itertools
import json
from collections.abc import Container, Iterator
from typing import Any

from jaxattn.data.reading import Reading, section_of
from jaxattn.errors import InputError

# Each record comes after its place in the file, which messages name.
Records = Iterator[tuple[str, Any]]

_MOST_FIELDS_SHOWN = 20


@dataclasses.dataclass(frozen=True)
class Conversation:
    """Holds a record's messages, which have no text until a model's chat template gives them one.

    Attributes:
        tools: The functions that the assistant may call.
        place: Where the record is, for messages.
    """

    messages: list[dict[str, Any]]
    tools: Any
    place: str

    def as_json(self) -> str:
        return json.dumps([self.messages, self.tools], ensure_ascii=False, default=str)


def is_conversation(value: object) -> bool:
    """Says whether a value is a list of messages."""
    return isinstance(value, list) and any(
        isinstance(item, dict) and {"role", "content"} <= item.keys() for item in value
    )


def field_in(keys: Container[str], reading: Reading) -> str:
    """Returns the field to read of a record with these keys. The default is `text`, or failing that, `messages`."""
    if reading.text_field is None and "text" not in keys and "messages" in keys:
        return "messages"
    return reading.field


def text_of(record: object, place: str, reading: Reading) -> str | Conversation:
    """Returns the record's text or its messages. A null is an empty text, and the texts of a list get a line each.

    Args:
        place: Where the record is, for messages.
    """
    if not isinstance(record, dict):
        raise InputError(f"{place}: not an object, such as {json.dumps({reading.field: '...'})}")
    values = list(_values_at(record, field_in(record, reading)))
    try:
        if is_conversation(values):
            conversation = Conversation(values, _tools(record, place), place)
            conversation.as_json().encode()
            return conversation
        if not values or not all(isinstance(value, str | bytes | None) for value in values):
            raise no_text(place, reading, _describe_fields(record))
        lines = []
        for value in values:
            if value:
                lines.append(value.decode(reading.encoding) if isinstance(value, bytes) else value)
        text = "\n".join(lines)
        text.encode()  # JSON can spell half of a surrogate pair, which UTF-8 can't
    except UnicodeError as error:
        raise InputError(f"{place}: broken text ({error}); mend it, or set {reading.section}.encoding") from None
    return text


def _tools(record: dict[str, Any], place: str) -> Any:
    """Returns the tools of a conversation. A table keeps them as JSON, since each has fields of its own."""
    tools = record.get("tools") or None
    try:
        return json.loads(tools) if isinstance(tools, str) else tools
    except json.JSONDecodeError as error:
        raise InputError(f"{place}: its tools are not JSON ({error.msg})") from None


def no_text(place: str, reading: Reading, choices: str) -> InputError:
    """Returns the error for a text field that the data lacks."""
    return InputError(f"{place}: no text in {reading.field!r}; set {reading.section}.text_field ({choices})")


def no_chat_template(key: str) -> InputError:
    """Returns the error for conversations in the source under `key`, if the tokenizer can't give them a text."""
    return InputError(
        f"{key} holds conversations, but the tokenizer has no chat template; use a published model that has one, "
        f"or read each turn as a line of plain text with {section_of(key)}.text_field=messages.content"
    )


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
    text_fields = ", ".join(itertools.islice(dict.fromkeys(_text_fields(record)), _MOST_FIELDS_SHOWN))
    if text_fields:
        return f"text fields: {text_fields}"
    return f"keys, none with text: {', '.join(itertools.islice(record, _MOST_FIELDS_SHOWN))}"


def _text_fields(value: Any, path: str = "") -> Iterator[str]:
    """Yields the dotted path of every text inside a value."""
    if isinstance(value, str | bytes):
        yield path.removeprefix(".")
    elif isinstance(value, dict) and not all(map(str.isdecimal, value)):
        for key, item in value.items():
            yield from _text_fields(item, f"{path}.{key}")
    elif isinstance(value, list | dict):  # an object whose keys are numbers is a column, as pandas writes one
        if is_conversation(value):
            yield path.removeprefix(".")
        for item in value.values() if isinstance(value, dict) else value:
            yield from _text_fields(item, path)
