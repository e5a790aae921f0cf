"""Reads CSV and TSV as spreadsheets save them, with Python's reader, which unlike Arrow's can refuse a stray quote."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxattn.config.data import Format
from jaxattn.data.reading import Reading
from jaxattn.data.records import Records, no_text
from jaxattn.errors import InputError

# Excel takes the delimiter from a first line such as `sep=;`.
_DELIMITER_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_EMPTY_ROW = re.compile(r'[\s,;"]*')


def table_records(lines: Iterator[str], path: Path, file_format: Format, reading: Reading) -> Records:
    """Yields a record for each row that isn't blank. It has only the text's field."""
    csv.field_size_limit(2**31 - 1)
    # Where a comma is the decimal mark, spreadsheets save with semicolons.
    delimiters = ",;\t" if file_format == "csv" else "\t"
    lines_above = 0
    for header_line in lines:
        declared = _DELIMITER_LINE.fullmatch(header_line)
        if declared:
            delimiters = declared[1]
        elif not _EMPTY_ROW.fullmatch(header_line):
            break
        lines_above += 1
    else:
        return

    delimiter = _delimiter(header_line, delimiters, reading.field)
    quoting: Any = csv.QUOTE_NONE if file_format == "unquoted-tsv" else csv.QUOTE_MINIMAL
    rows = csv.reader(
        itertools.chain([header_line], lines),
        delimiter=delimiter,
        quoting=quoting,
        skipinitialspace=f"{delimiter} " in re.sub('"[^"]*"', '""', header_line),  # as in `id, text`
        strict=True,
    )
    try:
        header = next(rows)
        column = _text_column(header, path, reading)
        for row in rows:
            # Joining files with `cat` repeats the header. Under one column, that could be a text.
            if _width(row) == 0 or (row == header and len(header) > 1):
                continue
            # Empty cells may follow the last column, in the header or in a row.
            if len(row) < _width(header) or _width(row) > len(header):
                raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
            yield f"{path}, line {lines_above + rows.line_num}", {reading.field: row[column]}
    except csv.Error as error:
        message = f"{path}, line {lines_above + rows.line_num}: not {file_format.upper()} ({error})"
        if file_format == "tsv":
            message += f"; if its quotes are only text, set {reading.section}.format=unquoted-tsv"
        raise InputError(message) from None


def _delimiter(header_line: str, delimiters: str, field: str) -> str:
    """Returns the delimiter that finds the text's column, or else the one that the header has most of."""
    for delimiter in delimiters:
        header = next(csv.reader([header_line], delimiter=delimiter, skipinitialspace=True))
        if _columns_named(field, header):
            return delimiter
    return max(delimiters, key=header_line.count)


def _columns_named(field: str, header: list[str]) -> list[int]:
    """Returns the columns with exactly that name. If there are none, case and surrounding spaces don't count."""
    exact = [column for column, name in enumerate(header) if name == field]
    alike = [column for column, name in enumerate(header) if name.strip().casefold() == field.strip().casefold()]
    return exact or alike


def _text_column(header: list[str], path: Path, reading: Reading) -> int:
    columns = _columns_named(reading.field, header)
    if not columns:
        raise no_text(str(path), reading, f"columns: {', '.join(header)}")
    if len(columns) > 1:
        raise InputError(f"{path} has several columns named {reading.field!r}; rename all but one")
    return columns[0]


def _width(row: list[str]) -> int:
    """Counts a row's cells, up to the last one that isn't blank."""
    return max((number for number, cell in enumerate(row, 1) if cell.strip()), default=0)
