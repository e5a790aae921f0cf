"""Reads the documents in one file, by its format."""

import contextlib
import csv
import io
import itertools
import json
import operator
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxattn.config.data import DataConfig, Format
from jaxattn.data import compression
from jaxattn.data.records import field_of, no_text, text_of
from jaxattn.errors import InputError

# A document comes in chunks, so that a huge one is never in memory whole. A token file's chunks are arrays of ids.
Document = Iterable[str] | Iterable[np.ndarray]
# Each record comes after its place in the file, which messages name.
Records = Iterator[tuple[str, Any]]

TOKEN_FORMATS = ("bin", "npy")

_EXTENSIONS: dict[Format, tuple[str, ...]] = {
    "text": (".txt", ".text", ".md", ".rst"),
    "jsonl": (".jsonl", ".ndjson", ".jl", ".jsonlines", ".ldjson"),
    "json": (".json",),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".pq", ".parq"),
    "arrow": (".arrow", ".arrows", ".feather"),
    "bin": (".bin",),
    "npy": (".npy",),
}
_ARCHIVE_EXTENSIONS = (".tar", ".tgz", ".zip")
_CHUNK = 1 << 20
# llm.c starts a token file with 256 int32s: one of these magic numbers, a version and the count of tokens.
_HEADER_DTYPES = {20240520: "uint16", 20240801: "uint32"}
_HEADER_BYTES = 1024
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class WrongEncoding(InputError):
    """A file is not text in `data.encoding`. The caller adds the remedy, which depends on what else is read."""


def format_of(path: Path, config: DataConfig) -> Format:
    """Returns `data.format` if it is set, and otherwise the format that the extension beneath any compression names."""
    if config.format:
        return config.format
    uncompressed = path.with_suffix("") if compression.is_compressed(path) else path
    extensions = [suffix.lower() for suffix in uncompressed.suffixes]
    last_extension = extensions[-1] if extensions else ""

    file_format = _format_named_by(last_extension)
    if file_format:
        return file_format
    if last_extension in _ARCHIVE_EXTENSIONS:
        raise InputError(f"{path} is an archive; unpack it, and name the folder")
    name_suggests_records = any(_format_named_by(extension) not in (None, "text") for extension in extensions)
    if config.text_field or name_suggests_records:
        raise InputError(f"{path} may hold records, but its name doesn't say how; set data.format, as to jsonl or text")
    return "text"


def _format_named_by(extension: str) -> Format | None:
    for file_format, extensions in _EXTENSIONS.items():
        if extension in extensions:
            return file_format
    return None


def file_documents(path: Path, config: DataConfig) -> Iterator[Document]:
    """Yields the file's documents. Read each to its end before taking the next."""
    file_format = format_of(path, config)
    with _naming_errors(path), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, and not the data; run `git lfs pull`")

    if file_format == "text":
        numbered_chunks = _separated(_read(_text_chunks, path, config), config.separator)
        for _, document in itertools.groupby(numbered_chunks, key=operator.itemgetter(0)):
            yield (chunk for _, chunk in document)
    elif file_format == "bin":
        yield _read(_bin_chunks, path, config)
    elif file_format == "npy":
        yield from _read(_npy_documents, path, config)
    else:
        for place, record in _read(_RECORD_READERS[file_format], path, config):
            yield [text_of(record, place, config)]


@contextlib.contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    """Turns an error of the disk or of a decompressor into one that names the file."""
    try:
        yield
    except compression.ERRORS as error:
        raise InputError(f"{path} can't be read: {error}") from None


def _read[T](
    reader: Callable[[IO[bytes], Path, DataConfig], Iterator[T]], path: Path, config: DataConfig
) -> Iterator[T]:
    """Opens and decompresses the file, and yields what `reader` makes of it."""
    with _naming_errors(path), compression.open_bytes(path) as file:
        yield from reader(file, path, config)


@contextlib.contextmanager
def _seekable(file: IO[bytes], path: Path) -> Iterator[IO[bytes]]:
    """Gives the file itself, or if it is compressed, a temporary copy of its contents."""
    if not compression.is_compressed(path):
        yield file
        return
    with tempfile.NamedTemporaryFile() as unpacked:
        shutil.copyfileobj(file, unpacked)
        unpacked.seek(0)
        yield unpacked


# Plain text


def _decoded(file: IO[bytes], path: Path, encoding: str, read: Callable[[IO[str]], str]) -> Iterator[str]:
    """Yields the file's text, one `read` at a time, with no byte-order mark and with `\\n` for every line end."""
    line = 1
    is_first = True
    try:
        # Escaping a bad byte, and failing to encode it, finds its line; a strict decoder would not say.
        with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
            for chunk in iter(lambda: read(text), ""):
                chunk.encode()
                if is_first:
                    if "\0" in chunk[:256]:  # a binary file or UTF-16, either of which can be valid UTF-8
                        raise UnicodeError
                    chunk = chunk.removeprefix("\ufeff")
                    is_first = False
                yield chunk
                line += chunk.count("\n")
    except UnicodeError as error:
        if isinstance(error, UnicodeEncodeError):
            line += chunk.count("\n", 0, error.start)
        raise WrongEncoding(f"{path}, line {line}: not {encoding} text") from None


def _lines(file: IO[bytes], path: Path, config: DataConfig) -> Iterator[str]:
    return _decoded(file, path, config.encoding, lambda text: text.readline())


def _text_chunks(file: IO[bytes], path: Path, config: DataConfig) -> Iterator[str]:
    return _decoded(file, path, config.encoding, lambda text: text.read(_CHUNK))


def _separated(chunks: Iterator[str], separator: str | None) -> Iterator[tuple[int, str]]:
    """Yields the text in chunks, each after the number of its document.

    A line that holds only the separator ends a document. That line is dropped, and so is the line end before it.
    """
    if separator is None:
        for chunk in chunks:
            yield 0, chunk
        return

    # The pattern wants a line end on both sides, so one is put before the file, and one after it.
    separator_line = re.compile(f"\n{re.escape(separator)}(?=\n)")
    pending = "\n"
    number = 0
    skipped = 1  # a document's first character is the line end after a separator, or the one put before the file
    for next_chunk in itertools.chain(chunks, [None]):
        pending += "\n" if next_chunk is None else next_chunk
        *document_ends, pending = separator_line.split(pending)
        for text in document_ends:
            yield number, text[skipped:]
            number += 1
            skipped = 1

        # Until the file is over, the last characters may be the start of a separator's line.
        held_back = 1 if next_chunk is None else len(separator) + 1
        certain = len(pending) - held_back
        if certain > 0:
            yield number, pending[skipped:certain]
            pending = pending[certain:]
            skipped = 0


# Records


def _json_records(file: IO[bytes], path: Path, config: DataConfig) -> Records:
    """Reads an object from each line. A `.json` file may instead be one value, which its first line shows."""
    lines = _lines(file, path, config)
    may_be_one_value = format_of(path, config) == "json"
    for number, line in enumerate(lines, 1):
        line = line.removeprefix("\ufeff")  # files joined with `cat` keep their byte-order marks
        if not line or line.isspace():
            continue
        if may_be_one_value and not _may_be_one_object(line):
            rule = "it must be an array of objects, or one object a line"
            value = _parse_json(line + "".join(lines), path, number, rule)
            records = value if isinstance(value, list) else [value]
            for record_number, record in enumerate(records, 1):
                yield f"{path}, record {record_number}", record
        else:
            yield f"{path}, line {number}", _parse_json(line.rstrip("\n"), path, number, "each line must be one object")
        may_be_one_value = False


def _may_be_one_object(line: str) -> bool:
    return not line.lstrip().startswith("[") and line.rstrip().endswith("}")


def _parse_json(text: str, path: Path, first_line: int, rule: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {first_line + error.lineno - 1}: not JSON ({error.msg}); {rule}") from None
    except (ValueError, RecursionError) as error:  # a number with too many digits, or nesting that is too deep
        raise InputError(f"{path}, line {first_line}: not JSON ({error}); {rule}") from None


def _table_records(file: IO[bytes], path: Path, config: DataConfig) -> Records:
    """Reads CSV or TSV with Python's reader, which unlike Arrow's can refuse a stray quote."""
    file_format = format_of(path, config)
    field = field_of(config)
    lines = _lines(file, path, config)
    header_line = next((line for line in lines if line.strip()), "")
    csv.field_size_limit(2**31 - 1)

    # Where a comma is the decimal mark, spreadsheets save with semicolons. The right delimiter finds the column.
    delimiters = ",;\t" if file_format == "csv" else "\t"
    fitting = [delimiter for delimiter in delimiters if field in _cells(header_line, delimiter)]
    delimiter = fitting[0] if fitting else max(delimiters, key=header_line.count)
    quoting: Any = csv.QUOTE_NONE if file_format == "unquoted-tsv" else csv.QUOTE_MINIMAL
    rows = csv.reader(itertools.chain([header_line], lines), delimiter=delimiter, quoting=quoting, strict=True)
    try:
        header = next(rows)
        if header and not fitting:
            raise no_text(str(path), config, f"columns: {', '.join(header)}")
        if header.count(field) > 1:
            raise InputError(f"{path} has several columns named {field!r}; rename all but one")
        for row in rows:
            if not row:
                continue
            if len(row) != len(header):
                raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
            yield f"{path}, line {rows.line_num}", dict(zip(header, row, strict=True))
    except csv.Error as error:
        message = f"{path}, line {rows.line_num}: not {file_format.upper()} ({error})"
        if file_format == "tsv":
            message += "; if its quotes are only text, set data.format=unquoted-tsv"
        raise InputError(message) from None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter))


def _columnar_records(file: IO[bytes], path: Path, config: DataConfig) -> Records:
    """Reads the text's column, and no other, of a Parquet or Arrow file."""
    import pyarrow

    file_format = format_of(path, config)
    read_batches = _parquet_batches if file_format == "parquet" else _arrow_batches
    with _seekable(file, path) as file:
        try:
            records = itertools.chain.from_iterable(batch.to_pylist() for batch in read_batches(file, path, config))
            for number, record in enumerate(records, 1):
                yield f"{path}, row {number}", record
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise InputError(f"{path} can't be read as {file_format.capitalize()}: {error}") from None


def _parquet_batches(file: IO[bytes], path: Path, config: DataConfig) -> Iterator[Any]:
    import pyarrow.parquet

    # These two settings keep a huge row group from being read whole.
    table = pyarrow.parquet.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False)
    column = _text_column(table.schema_arrow.names, path, config)
    return table.iter_batches(64, columns=[column], use_threads=False)


def _arrow_batches(file: IO[bytes], path: Path, config: DataConfig) -> Iterator[Any]:
    import pyarrow.ipc

    is_stream = file.read(6) != b"ARROW1"  # as Hugging Face's datasets writes
    file.seek(0)
    if is_stream:
        reader = pyarrow.ipc.open_stream(file)
        batches = reader
    else:
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    for batch in batches:
        yield batch.select([_text_column(reader.schema.names, path, config)])


def _text_column(columns: list[str], path: Path, config: DataConfig) -> str:
    """Returns the column that holds the text: the one with the field's whole name, or with its first part."""
    field = field_of(config)
    for name in (field, field.partition(".")[0]):
        if name in columns:
            return name
    raise no_text(str(path), config, f"columns: {', '.join(columns)}")


_RECORD_READERS = {
    "jsonl": _json_records,
    "json": _json_records,
    "csv": _table_records,
    "tsv": _table_records,
    "unquoted-tsv": _table_records,
    "parquet": _columnar_records,
    "arrow": _columnar_records,
}


# Token files


def _bin_chunks(file: IO[bytes], path: Path, config: DataConfig) -> Iterator[np.ndarray]:
    """Reads bare token ids, which may follow llm.c's header."""
    data = file.read(_CHUNK)
    magic_number = int.from_bytes(data[:4], "little")
    declared_count = int.from_bytes(data[8:12], "little")
    has_header = magic_number in _HEADER_DTYPES
    dtype = np.dtype(_HEADER_DTYPES.get(magic_number, config.bin_dtype)).newbyteorder("<")
    if has_header:
        data = data[_HEADER_BYTES:]

    count = 0
    while data:
        if len(data) % dtype.itemsize and not has_header:
            raise InputError(f"{path} is not a whole number of {dtype.name} tokens; set data.bin_dtype")
        ids = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
        if len(ids) >= 64 and ids.any() and not ids[1::2].any():
            raise InputError(f"{path} is not {dtype.name} tokens, as every second one is 0; set data.bin_dtype")
        if len(ids):
            yield ids
        count += len(ids)
        data = file.read(_CHUNK)

    if has_header and count != declared_count:
        problem = "is cut short" if count < declared_count else "runs on past its end"
        raise InputError(f"{path} {problem}: its header says {declared_count:,} tokens, and it holds {count:,}")


def _npy_documents(file: IO[bytes], path: Path, config: DataConfig) -> Iterator[Iterator[np.ndarray]]:
    """Reads a vector or a matrix of token ids. Each row of a matrix starts a document."""
    with _seekable(file, path) as file:
        try:
            array = np.lib.format.open_memmap(file.name, "r")
        except ValueError as error:
            raise InputError(f"{path} can't be read as NumPy ({error}); for bare ids, set data.format=bin") from None
        if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
            raise InputError(
                f"{path} holds {array.dtype} of shape {array.shape}, not a vector or a matrix of token ids"
            )
        if array.size and (array.min() < 0 or array.max() >= 2**32):
            raise InputError(f"{path} holds numbers from {array.min()} to {array.max()}, which are not token ids")
        for row in np.atleast_2d(array):
            yield (row[begin : begin + _CHUNK].astype("<u4") for begin in range(0, len(row), _CHUNK))
