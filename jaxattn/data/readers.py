"""Reads the documents in one file, by its format."""

import contextlib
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

from jaxattn.config.data import Format
from jaxattn.data import compression
from jaxattn.data.json_layouts import records_in
from jaxattn.data.reading import Reading
from jaxattn.data.records import Conversation, Records, field_in, no_text, text_of
from jaxattn.data.tables import table_records
from jaxattn.errors import InputError

# A document comes in chunks, so that a huge one is never in memory whole. A token file's chunks are arrays of ids.
Document = Iterable[str | Conversation] | Iterable[np.ndarray]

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
_ARCHIVE_EXTENSIONS = (".tar", ".tgz", ".tbz2", ".txz", ".zip", ".7z", ".rar", ".npz")
_WORKBOOK_EXTENSIONS = (".xlsx", ".xls", ".ods")
_CHUNK = 1 << 20
_MOST_CHUNKS_TO_CHECK = 256
# llm.c starts a token file with 256 int32s: one of these magic numbers, a version and the count of tokens.
_HEADER_DTYPES = {20240520: "uint16", 20240801: "uint32"}
_HEADER_BYTES = 1024
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class WrongEncoding(InputError):
    """A file is not text in `data.encoding`. The caller adds the remedy, which depends on what else is read."""


def format_of(path: Path, reading: Reading) -> Format:
    """Returns `data.format` if it is set, and otherwise the format that the extension beneath any compression names."""
    if reading.format:
        return reading.format
    uncompressed = path.with_suffix("") if compression.is_compressed(path) else path
    extensions = [suffix.lower() for suffix in uncompressed.suffixes]
    last_extension = extensions[-1] if extensions else ""

    file_format = format_named_by(last_extension)
    if file_format:
        return file_format
    if last_extension in _ARCHIVE_EXTENSIONS:
        raise InputError(f"{path} is an archive; unpack it, and name the folder")
    if last_extension in _WORKBOOK_EXTENSIONS:
        raise InputError(f"{path} is a workbook; save its sheet as CSV")
    name_suggests_records = any(format_named_by(extension) not in (None, "text") for extension in extensions)
    if reading.text_field or name_suggests_records:
        raise InputError(
            f"{path} may hold records, but its name doesn't say how; set {reading.section}.format, as to jsonl or text"
        )
    return "text"


def format_named_by(extension: str) -> Format | None:
    for file_format, extensions in _EXTENSIONS.items():
        if extension in extensions:
            return file_format
    return None


def file_documents(path: Path, reading: Reading) -> Iterator[Document]:
    """Yields the file's documents. Read each to its end before taking the next."""
    file_format = format_of(path, reading)
    with _naming_errors(path), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, and not the data; run `git lfs pull`")

    if file_format == "text":
        numbered_chunks = _separated(_read(_text_chunks, path, reading), reading.separator)
        for _, document in itertools.groupby(numbered_chunks, key=operator.itemgetter(0)):
            yield (chunk for _, chunk in document)
    elif file_format == "bin":
        yield _read(_bin_chunks, path, reading)
    elif file_format == "npy":
        yield from _read(_npy_documents, path, reading)
    else:
        yield from _read(_record_documents, path, reading)


@contextlib.contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    """Turns an error of the disk or of a decompressor into one that names the file."""
    try:
        yield
    except compression.ERRORS as error:
        raise InputError(f"{path} can't be read: {error}") from None


def _read[T](reader: Callable[[IO[bytes], Path, Reading], Iterator[T]], path: Path, reading: Reading) -> Iterator[T]:
    """Opens and decompresses the file, and yields what `reader` makes of it."""
    with _naming_errors(path):
        try:
            with compression.open_bytes(path) as file:
                yield from reader(file, path, reading)
        except InputError:
            _check_compression(path)
            raise


def _check_compression(path: Path) -> None:
    """Fails if a compressed file is damaged. Damage first shows as nonsense, since the checksum follows the data."""
    if compression.is_compressed(path):
        with compression.open_bytes(path) as file:
            for _ in range(_MOST_CHUNKS_TO_CHECK):
                file.read(_CHUNK)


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


def _lines(file: IO[bytes], path: Path, reading: Reading) -> Iterator[str]:
    return _decoded(file, path, reading.encoding, lambda text: text.readline())


def _text_chunks(file: IO[bytes], path: Path, reading: Reading) -> Iterator[str]:
    return _decoded(file, path, reading.encoding, lambda text: text.read(_CHUNK))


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


def _record_documents(file: IO[bytes], path: Path, reading: Reading) -> Iterator[Document]:
    read_records = _RECORD_READERS[format_of(path, reading)]
    for place, record in read_records(file, path, reading):
        yield [text_of(record, place, reading)]


def _json_records(file: IO[bytes], path: Path, reading: Reading) -> Records:
    """Reads a record from each line. If the file is one value, that holds the records."""
    is_json_lines = format_of(path, reading) == "jsonl"
    values = _json_values(_lines(file, path, reading), path, may_span_lines=not is_json_lines)
    first_values = list(itertools.islice(values, 2))
    if len(first_values) != 1:
        yield from itertools.chain(first_values, values)
        return

    ((place, value),) = first_values
    records = [value]
    if isinstance(value, dict):
        records = records_in(value, str(path), reading, is_a_line=is_json_lines)
    elif isinstance(value, list) and not is_json_lines:
        records = value
    for number, record in enumerate(records, 1):
        yield place if record is value else f"{path}, record {number}", record


def _json_values(lines: Iterator[str], path: Path, *, may_span_lines: bool) -> Records:
    """Yields the value on each line, or the one that spans them all, which the first line shows."""
    for number, line in enumerate(lines, 1):
        line = line.removeprefix("\ufeff")  # files joined with `cat` keep their byte-order marks
        if not line or line.isspace():
            continue
        if may_span_lines and not _may_be_one_object(line):
            rule = "it must be one array or object, or one object a line"
            yield str(path), _parse_json(line + "".join(lines), path, number, rule)
        else:
            yield f"{path}, line {number}", _parse_json(line.rstrip("\n"), path, number, "each line must be one object")
        may_span_lines = False


def _may_be_one_object(line: str) -> bool:
    return not line.lstrip().startswith("[") and line.rstrip().endswith("}")


def _parse_json(text: str, path: Path, first_line: int, rule: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {first_line + error.lineno - 1}: not JSON ({error.msg}); {rule}") from None
    except (ValueError, RecursionError) as error:  # a number with too many digits, or nesting that is too deep
        raise InputError(f"{path}, line {first_line}: not JSON ({error}); {rule}") from None


def _table_records(file: IO[bytes], path: Path, reading: Reading) -> Records:
    return table_records(_lines(file, path, reading), path, format_of(path, reading), reading)


def _columnar_records(file: IO[bytes], path: Path, reading: Reading) -> Records:
    """Reads the text's columns, and no others, of a Parquet or Arrow file."""
    import pyarrow

    file_format = format_of(path, reading)
    read_batches = _parquet_batches if file_format == "parquet" else _arrow_batches
    with _seekable(file, path) as file:
        try:
            records = itertools.chain.from_iterable(batch.to_pylist() for batch in read_batches(file, path, reading))
            for number, record in enumerate(records, 1):
                yield f"{path}, row {number}", record
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"{path} can't be read as {file_format.capitalize()}: {cause}") from None


def _parquet_batches(file: IO[bytes], path: Path, reading: Reading) -> Iterator[Any]:
    import pyarrow.parquet

    # The first two settings keep a huge row group from being read whole.
    table = pyarrow.parquet.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False, page_checksum_verification=True)
    columns = _text_columns(table.schema_arrow.names, path, reading)
    return table.iter_batches(64, columns=columns, use_threads=False)


def _arrow_batches(file: IO[bytes], path: Path, reading: Reading) -> Iterator[Any]:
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
        texts = batch.select(_text_columns(reader.schema.names, path, reading))
        texts.validate(full=True)  # the format has no checksum, and Arrow would follow a damaged offset
        yield texts


def _text_columns(columns: list[str], path: Path, reading: Reading) -> list[str]:
    """Returns the column with the field's whole name or its first part, and that of a conversation's tools."""
    field = field_in(columns, reading)
    for name in (field, field.partition(".")[0]):
        if name in columns:
            return [column for column in columns if column in (name, "tools")]
    raise no_text(str(path), reading, f"columns: {', '.join(columns)}")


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


def _bin_chunks(file: IO[bytes], path: Path, reading: Reading) -> Iterator[np.ndarray]:
    """Reads bare token ids, which may follow llm.c's header."""
    data = file.read(_CHUNK)
    magic_number = int.from_bytes(data[:4], "little")
    declared_count = int.from_bytes(data[8:12], "little")
    has_header = magic_number in _HEADER_DTYPES
    dtype = np.dtype(_HEADER_DTYPES.get(magic_number, reading.bin_dtype)).newbyteorder("<")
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


def _npy_documents(file: IO[bytes], path: Path, reading: Reading) -> Iterator[Iterator[np.ndarray]]:
    """Reads a vector or a matrix of token ids. Each row of a matrix starts a document."""
    with _seekable(file, path) as file:
        try:
            array = np.lib.format.open_memmap(file.name, "r")
        except ValueError as error:
            raise InputError(
                f"{path} can't be read as NumPy ({error}); for bare ids, set {reading.section}.format=bin"
            ) from None
        if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
            raise InputError(
                f"{path} holds {array.dtype} of shape {array.shape}, not a vector or a matrix of token ids"
            )
        if array.size and (array.min() < 0 or array.max() >= 2**32):
            raise InputError(f"{path} holds numbers from {array.min()} to {array.max()}, which are not token ids")
        for row in np.atleast_2d(array):
            yield (row[begin : begin + _CHUNK].astype("<u4") for begin in range(0, len(row), _CHUNK))
