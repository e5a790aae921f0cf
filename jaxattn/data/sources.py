"""Finds the documents that `data.source` names."""

import functools
import hashlib
import os
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxattn.config.data import READING_KEYS, STANDARD_LIBRARY, TASKS, DataConfig
from jaxattn.data.paths import escaped, find_files, is_pattern
from jaxattn.data.readers import TOKEN_FORMATS, Document, WrongEncoding, file_documents, format_of
from jaxattn.data.store import cache_root, cached_folder, digest_of
from jaxattn.data.tfds import is_prepared, name_and_split, open_prepared
from jaxattn.errors import Absent, InputError
from jaxattn.runtime.files import read_json, write_json
from jaxattn.runtime.terminal import Progress

_TFDS = "tfds:"
# Folders that are other people's code, tests that many installations leave out, or generated tables.
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
# A file's digest is cached if the file is large, and old enough that another change would show in its times.
_LEAST_BYTES_TO_KEEP = 1 << 20
_LEAST_SECONDS_TO_KEEP = 2


class Part(NamedTuple):
    """Stands for one file of a source, or for a data set's split. Parts with the same text have the same digest."""

    digest: str
    documents: Callable[[], Iterator[Document]]
    size: int  # in characters, or in tokens for a token file
    token_file: Path | None = None


class _Stamp(NamedTuple):
    """Tells whether a file has changed, without reading it."""

    size: int
    changed_ns: int
    modified_ns: int


def find_parts(key: str, source: str, config: DataConfig) -> list[Part]:
    """Returns the parts of a source, each text once. Messages call the source by `key`.

    The parts come in the order of their digests, which mixes them well and doesn't depend on their names.
    """
    try:
        if source.startswith(_TFDS) or is_prepared(_dataset_folder(source)):
            return [_dataset_part(key, source.removeprefix(_TFDS), config)]
        return _file_parts(key, source, config)
    except Absent:
        listing = _listing_path(source, config)
        if not listing.exists():
            raise
        return _listed_parts(key, source, listing)


def training_parts(name: str, config: DataConfig) -> list[Part]:
    """Returns the parts of the source called `name`, without those that are also in a held-out source."""
    key = config.key_of(name, "source")
    source_config = config.alone(name)
    parts = find_parts(key, source_config.source, source_config)

    held_out_sources = config.held_out_sources
    held_out_digests: set[str] = set()
    for held_out_key, (source, held_out_config) in held_out_sources.items():
        held_out_digests.update(part.digest for part in find_parts(held_out_key, source, held_out_config))

    parts = [part for part in parts if part.digest not in held_out_digests]
    if not parts:
        raise InputError(f"{key} has no text left to train on: all of it is also in {' or '.join(held_out_sources)}")
    return parts


def _dataset_folder(source: str) -> Path:
    """Returns the folder that a source would be, if it were a prepared data set with or without a split."""
    name, _ = name_and_split(source)
    return Path(name).expanduser()


def _dataset_part(key: str, source: str, config: DataConfig) -> Part:
    folder, read = open_prepared(key, source, config)
    _, split = name_and_split(source)
    with Progress(f"Reading {key}") as progress:
        return _make_part(sorted(folder.glob("*")), read, config, progress, split)


def _file_parts(key: str, source: str, config: DataConfig) -> list[Part]:
    if source == STANDARD_LIBRARY:
        files = _standard_library()
        config = config.replace(encoding="utf-8", format="text")
    else:
        files = find_files(key, source, config)

    parts = {}
    with Progress(f"Reading {key}") as progress:
        for path in files:
            try:
                part = _make_part([path], functools.partial(file_documents, path, config), config, progress)
            except WrongEncoding as error:
                remedy = f"convert it to {config.encoding}, or leave it out with a glob"
                if len(files) == 1 and key in ("data.source", "--data"):  # data.encoding applies to every file
                    remedy = f"set data.encoding, or {remedy}"
                raise InputError(f"{error}; {remedy}") from None
            if format_of(path, config) in TOKEN_FORMATS:
                part = part._replace(token_file=path)
            parts[part.digest] = part
    return [parts[digest] for digest in sorted(parts)]


def _standard_library() -> list[Path]:
    files = []
    for folder, subfolders, names in Path(sysconfig.get_path("stdlib")).walk():
        subfolders[:] = set(subfolders) - _NOT_LIBRARY
        files += [folder / name for name in names if name.endswith(".py") and not name.startswith("_sysconfigdata")]
    return files


def _make_part(
    files: list[Path], read: Callable[[], Iterator[Document]], config: DataConfig, progress: Progress, split: str = ""
) -> Part:
    """Returns the part that `read` finds in the files. Its digest and size come from the cache where they can."""
    stamps = _stamps(files)

    def write(folder: Path) -> None:
        (folder / "summary").write_text(_summary(read(), progress))

    if _is_worth_caching(stamps):
        paths = [path.absolute() for path in files]
        identity = (paths, [tuple(stamp) for stamp in stamps], split, config.model_dump(include=set(READING_KEYS)))
        folder = cached_folder(config.cache_dir, f"{digest_of(repr(identity))}-file", write)
        summary = (folder / "summary").read_text()
    else:
        summary = _summary(read(), progress)
    digest, size = summary.split()
    return Part(digest, functools.partial(_read_unchanged, read, files, stamps), int(size))


def _stamps(files: list[Path]) -> list[_Stamp]:
    return [_Stamp(stat.st_size, stat.st_ctime_ns, stat.st_mtime_ns) for stat in map(Path.stat, files)]


def _is_worth_caching(stamps: list[_Stamp]) -> bool:
    is_large = sum(stamp.size for stamp in stamps) >= _LEAST_BYTES_TO_KEEP
    is_old = all(time.time() - stamp.changed_ns / 1e9 >= _LEAST_SECONDS_TO_KEEP for stamp in stamps)
    return is_large and is_old


def _read_unchanged(
    read: Callable[[], Iterator[Document]], files: list[Path], stamps: list[_Stamp]
) -> Iterator[Document]:
    """Yields the documents, and fails if a file has changed: the cache would keep new text under the old digest."""
    yield from read()
    if _stamps(files) != stamps:
        raise InputError(f"{files[0]} changed while it was being read; try again once it is complete")


def _summary(documents: Iterator[Document], progress: Progress) -> str:
    """Returns the documents' digest and size, with a space between them."""
    digest = hashlib.sha256()
    total_size = 0
    for document in documents:
        size = 0
        # No UTF-8 text holds the byte FE or FF. So FE can mark token ids, and FF the end of a document.
        for chunk in document:
            if isinstance(chunk, str):
                digest.update(chunk.encode())
            else:
                digest.update(b"\xfe" * chunk.itemsize + chunk.tobytes())
            size += len(chunk)
            progress.advance(len(chunk))
        if size > 0:
            digest.update(b"\xff")
        total_size += size
    return f"{digest.hexdigest()} {total_size}"


# A cache that stands in for the files


def note_as_prepared(config: DataConfig) -> None:
    """Lists the parts of each source in the cache, which can then stand in for files that aren't there."""
    sources = {}
    for name, entry in config.sources.items():
        sources[config.key_of(name, "source")] = (entry.source, config.alone(name))
    sources.update(config.held_out_sources)

    for key, (source, source_config) in sources.items():
        parts = find_parts(key, source, source_config)
        listing = _listing_path(source, source_config)
        listing.parent.mkdir(parents=True, exist_ok=True)
        write_json(listing, [[part.digest, part.size, part.token_file is not None] for part in parts])


def _listing_path(source: str, config: DataConfig) -> Path:
    digest = digest_of(os.path.normpath(source), config.model_dump_json(include=set(READING_KEYS)))
    return cache_root(config.cache_dir) / "prepared" / f"{digest}.json"


def _listed_parts(key: str, source: str, listing: Path) -> list[Part]:
    """Returns parts that can find their tokens in the cache, but have no documents to read."""

    def documents() -> Iterator[Document]:
        raise InputError(f"{key} {source!r} does not exist, and was prepared with other settings; prepare it again")

    parts = []
    for digest, size, is_token_file in read_json(listing):
        parts.append(Part(digest, documents, size, token_file=Path(source) if is_token_file else None))
    return parts


# A source's name, as a run's folder stores it


def absolute(source: str, start: Path | None = None) -> str:
    """Returns a name for the source by which it is found from any working directory.

    Args:
        start: The folder that `source` is relative to; by default, the working directory.
    """
    start = start or Path()
    if not _is_a_path(source, start):
        return source
    prefix, path = _prefix_and_path(source)
    start = start.resolve()
    is_glob = not prefix and is_pattern(str(path)) and not (start / path).exists() and "@" not in path.name
    if is_glob:
        return str(Path(escaped(start), path))
    return prefix + str(start / path)


def relative(source: str, start: Path) -> str:
    """Returns the source as seen from `start`, so that `absolute` finds it once the two have moved together."""
    if not _is_a_path(source, Path()):
        return source
    prefix, path = _prefix_and_path(source)
    if is_pattern(source) and not path.is_absolute():
        working_directory = os.path.relpath(Path.cwd(), start.resolve())
        return str(Path(escaped(working_directory), path))
    return prefix + os.path.relpath(path.parent.resolve() / path.name, start.resolve())


def _prefix_and_path(source: str) -> tuple[str, Path]:
    prefix = _TFDS if source.startswith(_TFDS) else ""
    return prefix, Path(source.removeprefix(prefix)).expanduser()


def _is_a_path(source: str, start: Path) -> bool:
    """Says whether a source names files, and not a task, the standard library or a data set in `TFDS_DATA_DIR`."""
    if source.startswith(_TFDS):
        return (start / _dataset_folder(source.removeprefix(_TFDS))).is_dir()
    return source != STANDARD_LIBRARY and source not in TASKS
