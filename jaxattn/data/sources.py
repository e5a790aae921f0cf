"""Finds the documents that `data.source` names."""

import functools
import glob
import hashlib
import json
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxattn.data.config import STANDARD_LIBRARY, TASKS, DataConfig
from jaxattn.errors import InputError, missing_path, unknown

# In pieces, so that a huge one is never in memory whole.
Document = Iterable[str]

_PIECE = 1 << 20
_TFDS = "tfds:"
# Folders that are other people's code, tests that many installations leave out, or generated tables.
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


class Part(NamedTuple):
    """A file or a data set's split. Parts with the same text have the same digest."""

    digest: str
    documents: Callable[[], Iterator[Document]]


def find_parts(key: str, source: str, config: DataConfig) -> list[Part]:
    """In the order of their digests, which mixes them well and doesn't depend on names or the file system."""
    if source.startswith(_TFDS) or (Path(source).expanduser() / "dataset_info.json").is_file():
        return [_prepared_dataset(key, source.removeprefix(_TFDS), config)]
    if source == STANDARD_LIBRARY:
        files, config = _standard_library(), config.replace(encoding="utf-8")
    else:
        files = _files(key, Path(source).expanduser())
    readers = (functools.partial(_file_documents, path, config) for path in files)
    return sorted((Part(_digest(read()), read) for read in readers), key=lambda part: part.digest)


def absolute(source: str) -> str:
    """The same source, named so that it is found from any working directory."""
    if source == STANDARD_LIBRARY or source in TASKS:
        return source
    if source.startswith(_TFDS):
        name = source.removeprefix(_TFDS)
        return _TFDS + absolute(name) if Path(name.partition("@")[0]).expanduser().is_dir() else source
    return str(Path(source).expanduser().absolute())


def _standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    files = (path for path in root.rglob("*.py") if not path.name.startswith("_sysconfigdata"))
    return [path for path in files if _NOT_LIBRARY.isdisjoint(path.relative_to(root).parts)]


def _files(key: str, path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.exists() and not glob.has_magic(str(path)):
        raise missing_path(key, path)
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    # Unlike `Path.glob`, this passes over hidden files and folders.
    files = [file for name in glob.glob(pattern, recursive=True) if (file := Path(name)).is_file()]  # noqa: PTH207
    if not files:
        raise InputError(f"{key} {str(path)!r} holds no files")
    return files


def _digest(documents: Iterator[Document]) -> str:
    digest = hashlib.sha256()
    for document in documents:
        for piece in document:
            digest.update(piece.encode())
        digest.update(b"\xff")  # no UTF-8 text holds this byte
    return digest.hexdigest()


def _file_documents(path: Path, config: DataConfig) -> Iterator[Document]:
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        lines = (line for piece in _pieces(path, config.encoding) for line in piece.removesuffix("\n").split("\n"))
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield [_json_text(line, f"{path}, line {number}", config)]
    else:
        yield _pieces(path, config.encoding)


def _pieces(path: Path, encoding: str) -> Iterator[str]:
    """Whole lines, about a mebibyte at a time, with no byte-order mark and with `\\n` for every line end."""
    line = 1
    try:
        # Escaping a bad byte, and failing to encode it, finds its line; a strict decoder would not say.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            while piece := file.read(_PIECE) + file.readline():
                piece.encode()
                yield piece.removeprefix("\ufeff") if line == 1 else piece
                line += piece.count("\n")
    except UnicodeError as error:
        line += piece.count("\n", 0, error.start) if isinstance(error, UnicodeEncodeError) else 0
        raise InputError(
            f"{path}, line {line}: not {encoding} text; set data.encoding, or leave the file out with a glob"
        ) from None


def _json_text(line: str, place: str, config: DataConfig) -> str:
    try:
        return _text(json.loads(line), place, config)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}: not JSON ({error.msg}); each line must be one object") from None


def _text(record: object, place: str, config: DataConfig) -> str:
    fields = record if isinstance(record, dict) else {}
    text = fields.get(config.text_field)
    if not isinstance(text, str | bytes):
        others = ", ".join(name for name, value in fields.items() if isinstance(value, str | bytes)) or "none"
        raise InputError(f"{place}: no text in {config.text_field!r}; set data.text_field (text fields: {others})")
    try:
        return text.decode(config.encoding) if isinstance(text, bytes) else text.encode().decode()
    except UnicodeError as error:
        raise InputError(f"{place}: broken text ({error}); mend it, or set data.encoding") from None


def _prepared_dataset(key: str, source: str, config: DataConfig) -> Part:
    """`NAME` or `FOLDER`, then perhaps `@SPLIT`. Only files on disk are read: nothing is downloaded or prepared."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.read_only_builder import builder_from_files

    name, _, split = (source, "", "") if Path(source).expanduser().is_dir() else source.partition("@")
    split = split or "train"
    try:
        builder = (tfds.builder_from_directory if Path(name).expanduser().is_dir() else builder_from_files)(name)
    except (ValueError, FileNotFoundError):
        raise InputError(
            f"{key}: no prepared data set {name!r}; set TFDS_DATA_DIR, or run `tfds build --file_format=array_record`"
        ) from None
    if split.partition("[")[0] not in builder.info.splits:
        raise unknown(f"split of {name}", split, builder.info.splits)
    try:
        records = builder.as_data_source(split)
    except NotImplementedError:
        raise InputError(f"{key}: {name!r} is in TFRecord files; prepare it with --file_format=array_record") from None

    def documents() -> Iterator[Document]:
        for start in range(0, len(records), 1024):
            for number, record in enumerate(records.__getitems__(range(start, min(start + 1024, len(records)))), start):
                yield [_text(record, f"{name}, record {number}", config)]

    # A prepared data set never changes, so its description stands for its text.
    description = repr((builder.info.as_json, split, config.text_field, config.encoding))
    return Part(hashlib.sha256(description.encode()).hexdigest(), documents)
