"""Finds the records in a JSON file that is one object: it may wrap them, or be a table as pandas writes one."""

from typing import Any

from jaxattn.data.reading import Reading
from jaxattn.data.records import field_in, is_conversation
from jaxattn.errors import InputError


def records_in(value: dict[str, Any], place: str, reading: Reading, *, is_a_line: bool) -> list[Any]:
    """Returns the records that the object holds. It is itself the only one if it holds none.

    Args:
        place: Where the object is, for messages.
        is_a_line: Whether the file's format is JSON Lines, which says that a line is a record unless it is a table.
    """
    if _has_columns_and_rows(value):
        return _named_rows(value, place)
    field = field_in(value, reading)
    key, _, rest = (field, "", "") if field in value else field.partition(".")
    if key not in value:
        return _unnamed_records(value, place, reading)

    content = value[key]
    picks_one_item = rest.partition(".")[0].isdecimal()
    if not isinstance(content, list | dict) or is_conversation(content) or picks_one_item:
        return [value]
    if isinstance(content, dict) and rest and not _is_column_of_objects(content, rest):
        inner_records = records_in(content, place, reading.with_field(rest), is_a_line=is_a_line)
        return [{key: record} for record in inner_records]

    cells = list(content.values()) if isinstance(content, dict) else content
    is_table = _is_table(value)
    if is_table or (rest and not is_a_line):
        return [{key: cell} for cell in cells]
    if is_a_line or isinstance(content, dict) or len(cells) < 2:
        return [value]
    raise InputError(
        f"{place}: {field!r} lists {len(cells):,} texts, which may be as many documents or the lines of one; "
        "save it as JSON Lines (.jsonl), with a line for each document"
    )


def _has_columns_and_rows(value: dict[str, Any]) -> bool:
    """Says whether the object is in pandas' orientation `split`."""
    columns = value.get("columns")
    rows = value.get("data")
    return isinstance(columns, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows)


def _named_rows(value: dict[str, Any], place: str) -> list[Any]:
    columns = [str(column) for column in value["columns"]]
    if len(set(columns)) < len(columns) or any(len(row) != len(columns) for row in value["data"]):
        raise InputError(f"{place}: its columns ({', '.join(columns)}) must name each field of a row once")
    return [dict(zip(columns, row, strict=True)) for row in value["data"]]


def _is_table(value: dict[str, Any]) -> bool:
    """Says whether every entry is a column: lists of one length, or objects with the same row labels."""
    columns = list(value.values())
    if all(isinstance(column, list) for column in columns):
        return len({len(column) for column in columns}) == 1
    return all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns)


def _is_column_of_objects(content: dict[str, Any], field: str) -> bool:
    """Says whether the field is to be found in each of the object's entries, and not in the object itself."""
    return not _has_field(content, field) and any(_has_field(cell, field) for cell in content.values())


def _has_field(record: object, field: str) -> bool:
    if isinstance(record, list):
        return any(_has_field(item, field) for item in record)
    return isinstance(record, dict) and (field in record or field.partition(".")[0] in record)


def _unnamed_records(value: dict[str, Any], place: str, reading: Reading) -> list[Any]:
    """Returns the records of an object that lacks the text's field: its one list of them, or else its entries."""

    def is_record(item: object) -> bool:
        return isinstance(item, dict) and _has_field(item, field_in(item, reading))

    wrappers = [key for key, items in value.items() if isinstance(items, list) and any(map(is_record, items))]
    if len(wrappers) > 1:
        raise InputError(
            f"{place} has records under {' and '.join(wrappers)}; choose with "
            f"{reading.section}.text_field={wrappers[0]}.{reading.field}, or save each list as a file"
        )
    if wrappers:
        return value[wrappers[0]]
    entries = list(value.values())
    is_by_row_label = all(isinstance(entry, dict) for entry in entries)  # pandas' orientation `index`
    if is_by_row_label and (any(map(is_record, entries)) or all(map(str.isdecimal, value))):
        return entries
    return [value]
