"""Reads a prepared tensorflow-datasets set. Nothing is downloaded or prepared, and TensorFlow isn't needed."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import google_crc32c

from jaxattn.data.readers import Document
from jaxattn.data.reading import Reading
from jaxattn.data.records import text_of
from jaxattn.errors import Absent, InputError, unknown


def is_prepared(folder: Path) -> bool:
    """Says whether tensorflow-datasets has prepared a data set in this folder."""
    return (folder / "dataset_info.json").is_file() and (folder / "features.json").is_file()


def name_and_split(source: str) -> tuple[str, str]:
    """Takes `NAME@SPLIT` or `FOLDER@SPLIT` apart. Without a split, it is `train`."""
    if "@" not in source or Path(source).expanduser().is_dir():
        return source, "train"
    name, _, split = source.rpartition("@")
    return name, split


def open_prepared(key: str, source: str, reading: Reading) -> tuple[Path, Callable[[], Iterator[Document]]]:
    """Returns the data set's folder, and a function that reads the documents of the split."""
    name, split = name_and_split(source)
    builder = _builder(key, name)
    shards = _shards(key, name, split, builder)
    file_format = builder.info.file_format.value if builder.info.file_format else "tfrecord"
    if file_format not in _READERS:
        raise InputError(f"{key}: {name!r} is in {file_format} files; prepare it again as one of {', '.join(_READERS)}")

    def documents() -> Iterator[Document]:
        as_utf8 = dataclasses.replace(reading, encoding="utf-8")
        number = 0
        for shard in shards:
            try:
                for serialised in _shard_records(shard, file_format):
                    record = builder.info.features.deserialize_example_np(serialised)
                    yield [text_of(record, f"{name}, record {number}", as_utf8)]
                    number += 1
            except InputError:
                raise
            except Exception as error:  # each format's library has errors of its own
                raise InputError(f"{shard.filename} can't be read: {_first_line(error)}") from None

    return Path(builder.data_dir), documents


def _shards(key: str, name: str, split: str, builder: Any) -> list[Any]:
    """Returns which records of which files make up a split, such as `train[:10%]+test`."""
    splits = builder.info.splits
    for term in split.split("+"):
        split_name = term.partition("[")[0].strip()
        if split_name not in (*splits, "all"):
            raise unknown(f"split of {name}", split_name, splits)
    try:
        return splits[split].file_instructions
    except (ValueError, KeyError, AssertionError) as error:
        raise InputError(f"{key}: can't read {split!r} of {name!r}: {_first_line(error)}") from None


def _shard_records(shard: Any, file_format: str) -> Iterator[bytes]:
    """Yields the serialised records that a split takes from one file.

    TFDS's own data sources can't read TFRecord, and take no notice of a slice of Parquet files.
    """
    takes_the_rest = shard.take < 0
    expected = shard.examples_in_shard - shard.skip if takes_the_rest else shard.take
    count = 0
    for serialised in itertools.islice(_READERS[file_format](shard.filename), shard.skip, shard.skip + expected):
        yield serialised
        count += 1
    if count < expected:
        raise EOFError("it has fewer records than dataset_info.json says")


def _array_records(path: str) -> Iterator[bytes]:
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError:
        raise InputError(
            f"{path} needs the package array_record, which isn't installed; "
            "install it, or prepare the set again with file_format='parquet'"
        ) from None
    with contextlib.closing(ArrayRecordReader(path)) as reader:
        for _ in range(reader.num_records()):
            yield reader.read()


def _parquet_records(path: str) -> Iterator[bytes]:
    import pyarrow.parquet

    for batch in pyarrow.parquet.ParquetFile(path, page_checksum_verification=True).iter_batches(64):
        yield from batch.column(0).to_pylist()


def _tf_records(path: str) -> Iterator[bytes]:
    """Reads a TFRecord file. A record is 8 bytes of length, 4 of checksum, the data, and 4 more of checksum."""
    with Path(path).open("rb") as file:
        while header := file.read(12):
            length = _checked(header[:8], header[8:])
            data = file.read(int.from_bytes(length, "little"))
            yield _checked(data, file.read(4))


def _checked(data: bytes, checksum: bytes) -> bytes:
    """Returns the data if it has that checksum, which is its CRC-32C, rotated by 15 bits, plus a constant."""
    if len(checksum) < 4:
        raise EOFError("it is cut short")
    crc = google_crc32c.value(data)
    rotated = (crc >> 15) | (crc << 17)
    if (rotated + 0xA282EAD8) % 2**32 != int.from_bytes(checksum, "little"):
        raise OSError("a record fails its checksum")
    return data


_READERS = {"array_record": _array_records, "parquet": _parquet_records, "tfrecord": _tf_records}


def _builder(key: str, name: str) -> Any:
    """Returns the read-only builder of a data set, which `name` gives by its folder or by its name."""
    from google.protobuf.json_format import ParseError
    from tensorflow_datasets import builder_from_directory
    from tensorflow_datasets.core.read_only_builder import builder_from_files  # `tfds.builder` may ask Google's bucket

    folder = Path(name).expanduser()
    try:
        if is_prepared(folder):
            return builder_from_directory(folder)
        return builder_from_files(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
    except (ValueError, FileNotFoundError, ParseError) as error:
        if is_prepared(folder) or isinstance(error, ParseError):
            raise InputError(f"{key}: can't read {folder}: {_first_line(error)}") from None
        if folder.is_dir():
            raise InputError(f"{key}: {folder} has no dataset_info.json; name the folder that has") from None
        raise Absent(
            f"{key}: no prepared data set {name!r}; set TFDS_DATA_DIR, or prepare it once with "
            f"tfds.data_source({name!r}), for which most sets need the extra jaxattn[tensorflow], and some apache-beam"
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
