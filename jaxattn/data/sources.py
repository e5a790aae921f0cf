"""Finds the documents that `data.source` names."""

import dataclasses
import functools
import hashlib
import os
import re
import sysconfig
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxattn.config.data import STANDARD_LIBRARY, TASKS, DataConfig
from jaxattn.data.paths import escaped, find_files, is_pattern, name_under, root_of
from jaxattn.data.prepared import Listing
from jaxattn.data.readers import TOKEN_FORMATS, Document, WrongEncoding, file_documents, format_of
from jaxattn.data.reading import Reading
from jaxattn.data.records import Conversation
from jaxattn.data.splits import SplitNames
from jaxattn.data.store import cached_folder, digest_of
from jaxattn.data.tfds import is_prepared, name_and_split, open_prepared
from jaxattn.errors import Absent, InputError
from jaxattn.runtime.files import read_json, write_json
from jaxattn.runtime.terminal import Progress

_WITH_SPLIT = re.compile(r"(.+)@(train|validation|test|all)")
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
    has_conversations: bool = False
    token_file: Path | None = None
    prepared_from: str | None = None  # the path of the source, if the cache stands in for it


class TrainingSource(NamedTuple):
    """Holds a source's text to train on, and the names of its held-out texts. One that is None is to be cut from it."""

    parts: list[Part]
    validation: str | None
    test: str | None


# A source's files by their paths. A file is read only when its function is called.
_Files = Mapping[Path, Callable[[Progress], Part]]


class _Stamp(NamedTuple):
    """Tells whether a file has changed, without reading it."""

    size: int
    changed_ns: int
    modified_ns: int


def find_parts(key: str, source: str, config: DataConfig) -> list[Part]:
    """Returns the parts of a source, each text once. Messages call the source by `key`.

    If the source's files are a data set's splits, the key chooses one: `data.source` the training split,
    `data.validation` the validation split, and any other key the test split.
    """
    return _parts(key, _chosen_files(key, source, config))


def training_sources(config: DataConfig) -> dict[str, TrainingSource]:
    """Returns each source by its name. A file with the same text as one that the user holds out is left out."""
    held_out_paths: set[Path] = set()
    held_out_digests: set[str] = set()
    held_out_sources = config.held_out_sources
    for key, (source, source_config) in held_out_sources.items():
        files = _chosen_files(key, source, source_config)
        held_out_paths.update(path.resolve() for path in files)
        held_out_digests.update(part.digest for part in _parts(key, files))

    sources = {}
    for name, entry in config.sources.items():
        key = config.key_of(name, "source")
        files = _files(key, entry.source, config.alone(name))
        if held_out_paths:  # what the user has placed needs no name that says where it belongs
            files = {path: read for path, read in files.items() if path.resolve() not in held_out_paths}
        parts = _parts(key, _of_split(key, entry.source, files))
        parts = [part for part in parts if part.digest not in held_out_digests]
        if not parts:
            raise InputError(
                f"{key} has no text left to train on: all of it is also in {' or '.join(held_out_sources)}"
            )
        own = {split: f"{entry.source}@{split}" for split in _splits(key, entry.source, files)}
        sources[name] = TrainingSource(parts, entry.validation or own.get("validation"), entry.test or own.get("test"))
    return sources


def _parts(key: str, files: _Files) -> list[Part]:
    """Returns the parts in the order of their digests, which mixes them well and doesn't depend on their names."""
    with Progress(f"Reading {key}") as progress:
        parts = {part.digest: part for part in (read(progress) for read in files.values())}
    return [parts[digest] for digest in sorted(parts)]


# Choosing among a source's files


def _without_split(source: str) -> tuple[str, str | None]:
    """Takes `FILES@SPLIT` apart. A file that exists has no split, whatever its name."""
    match = _WITH_SPLIT.fullmatch(source)
    if not match or os.path.lexists(Path(source).expanduser()):
        return source, None
    return match[1], match[2]


def _chosen_files(key: str, source: str, config: DataConfig) -> _Files:
    return _of_split(key, source, _files(key, source, config))


def _split_names(source: str, files: _Files) -> SplitNames:
    root = root_of(source)
    return SplitNames(name_under(root, path) for path in files)


def _splits(key: str, source: str, files: _Files) -> list[str]:
    """Lists the splits that the files are. There are none if they are one text, or the source names what it wants."""
    _, asked_split = _without_split(source)
    if asked_split or source == STANDARD_LIBRARY:
        return []
    names = _split_names(source, files)
    return list(names.files()) if names.are_splits(key, source) else []


def _of_split(key: str, source: str, files: _Files) -> _Files:
    """Returns the files of the split that the key is for, or all of them if they are not splits."""
    if not _splits(key, source, files):
        return files
    split_by_role = {"source": "train", "validation": "validation"}
    return _only(split_by_role.get(key.rpartition(".")[2], "test"), key, source, files)


def _only(split: str, key: str, source: str, files: _Files) -> _Files:
    names = _split_names(source, files).files()
    if split not in names:
        choices = " or ".join(f"'{source}@{choice}'" for choice in (*names, "all"))
        raise InputError(f"{key} {source!r} has no {split} split; name {choices}")
    root = root_of(source)
    return {root / name: files[root / name] for name in names[split]}


# Finding a source's files


def _files(key: str, source: str, config: DataConfig) -> _Files:
    """Returns the files of a source. If they aren't there, what `prepare` listed may stand in for them."""
    try:
        return _present_files(key, source, config)
    except Absent:
        location, _ = _without_split(source)
        root = root_of(location)
        is_an_empty_folder = root.is_dir() and root != Path()  # this project's own, then, and not the prepared one
        listing = _listing(key, source, config).read(by_name=not is_an_empty_folder)
        if listing is None:
            raise
    return {
        root / name: functools.partial(_listed_part, key, source, listing["path"], summary)
        for name, summary in listing["files"].items()
    }


def _present_files(key: str, source: str, config: DataConfig) -> _Files:
    reading = Reading.of(key, config)
    location, split = _without_split(source)
    if source.startswith(_TFDS) or is_prepared(_dataset_folder(source)):
        return {Path(source): _dataset_reader(key, source.removeprefix(_TFDS), reading, config.cache_dir)}

    if source == STANDARD_LIBRARY:
        paths = _standard_library()
        reading = dataclasses.replace(reading, encoding="utf-8", format="text")
    else:
        paths = find_files(key, location, reading, config.cache_dir)
    # The encoding applies to all of a source's files, and to those of its held-out text.
    may_set_encoding = len(paths) == 1 and not key.endswith((".validation", ".test"))
    files = {path: functools.partial(_file_part, path, may_set_encoding, reading, config) for path in paths}
    return _only(split, key, location, files) if split and split != "all" else files


def _dataset_folder(source: str) -> Path:
    """Returns the folder that a source would be, if it were a prepared data set with or without a split."""
    name, _ = name_and_split(source)
    return Path(name).expanduser()


def _dataset_reader(key: str, source: str, reading: Reading, cache_dir: str | None) -> Callable[[Progress], Part]:
    """Returns the function that reads a prepared data set's split, which counts as one file."""
    folder, read = open_prepared(key, source, reading)
    _, split = name_and_split(source)
    return functools.partial(_make_part, sorted(folder.glob("*")), read, f"{reading.identity} {split}", cache_dir)


def _file_part(path: Path, may_set_encoding: bool, reading: Reading, config: DataConfig, progress: Progress) -> Part:
    read = functools.partial(file_documents, path, reading)
    try:
        part = _make_part([path], read, reading.identity, config.cache_dir, progress)
    except WrongEncoding as error:
        remedy = f"convert it to {reading.encoding}, or leave it out with a glob"
        if may_set_encoding:
            remedy = f"set {reading.section}.encoding, or {remedy}"
        raise InputError(f"{error}; {remedy}") from None
    return part._replace(token_file=path) if format_of(path, reading) in TOKEN_FORMATS else part


def _standard_library() -> list[Path]:
    files = []
    for folder, subfolders, names in Path(sysconfig.get_path("stdlib")).walk():
        subfolders[:] = set(subfolders) - _NOT_LIBRARY
        files += [folder / name for name in names if name.endswith(".py") and not name.startswith("_sysconfigdata")]
    return files


def _make_part(
    files: list[Path], read: Callable[[], Iterator[Document]], how: str, cache_dir: str | None, progress: Progress
) -> Part:
    """Returns the part that `read` finds in the files. Its digest and size come from the cache where they can.

    Args:
        how: Differs between any two ways to read the files.
    """
    stamps = _stamps(files)

    def write(folder: Path) -> None:
        write_json(folder / "summary", _summary(read(), progress))

    if _is_worth_caching(stamps):
        paths = [path.absolute() for path in files]
        identity = (paths, [tuple(stamp) for stamp in stamps], how)
        folder = cached_folder(cache_dir, f"{digest_of(repr(identity))}-file", write)
        digest, size, has_conversations = read_json(folder / "summary")
    else:
        digest, size, has_conversations = _summary(read(), progress)
    return Part(digest, functools.partial(_read_unchanged, read, files, stamps), size, has_conversations)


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


def _summary(documents: Iterator[Document], progress: Progress) -> tuple[str, int, bool]:
    """Returns the documents' digest and size, and whether any is a conversation."""
    digest = hashlib.sha256()
    total_size = 0
    has_conversations = False
    for document in documents:
        size = 0
        # No UTF-8 text holds the bytes from FD on. So they can mark a conversation, token ids and a document's end.
        for chunk in document:
            if isinstance(chunk, Conversation):
                has_conversations = True
                digest.update(b"\xfd")
                chunk = chunk.as_json()
            if isinstance(chunk, str):
                digest.update(chunk.encode())
            else:
                digest.update(b"\xfe" * chunk.itemsize + chunk.tobytes())
            size += len(chunk)
            progress.advance(len(chunk))
        if size > 0:
            digest.update(b"\xff")
        total_size += size
    return digest.hexdigest(), total_size, has_conversations


# A cache that stands in for the files


def note_as_prepared(config: DataConfig) -> None:
    """Lists the files of each source in the cache, which can then stand in for them."""
    for key, (source, source_config) in config.held_out_sources.items():
        _list_files(key, source, source_config)
    for name, found in training_sources(config).items():
        roles = {"source": config.sources[name].source, "validation": found.validation, "test": found.test}
        for role, path in roles.items():
            if path:
                _list_files(config.key_of(name, role), path, config.alone(name))


def _list_files(key: str, source: str, config: DataConfig) -> None:
    try:
        files = _present_files(key, source, config)
    except Absent:  # a listing stands in for them already
        return
    location, _ = _without_split(source)
    summaries = {}
    with Progress(f"Reading {key}") as progress:
        for path, read in files.items():
            part = read(progress)
            name = name_under(root_of(location), path).as_posix()
            summaries[name] = [part.digest, part.size, part.has_conversations, part.token_file is not None]
    _listing(key, source, config).write(summaries)


def _listing(key: str, source: str, config: DataConfig) -> Listing:
    return Listing(source, absolute(source), Reading.of(key, config), config.cache_dir)


def _listed_part(key: str, source: str, origin: str, summary: list[Any], _: Progress) -> Part:
    """Returns a part that can find its tokens in the cache, but has no documents to read."""

    def documents() -> Iterator[Document]:
        raise InputError(f"{key} {source!r} does not exist, and was prepared with other settings; prepare it again")

    digest, size, has_conversations, is_token_file = summary
    token_file = Path(source) if is_token_file else None
    return Part(digest, documents, size, has_conversations, token_file, prepared_from=origin)


# A source's name, as a run's folder stores it


def absolute(source: str, start: Path | None = None) -> str:
    """Returns a name for the source by which it is found from any working directory.

    Args:
        start: The folder that `source` is relative to; by default, the working directory.
    """
    start = start or Path()
    if not _is_a_path(source, start):
        return source
    location, split = _without_split(source)
    if split and is_pattern(location):
        return f"{absolute(location, start)}@{split}"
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
