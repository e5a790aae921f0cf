"""Finds the files that a path, a folder or a glob names, and leaves out those that are no part of a corpus."""

import glob
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from jaxattn.config import migrate
from jaxattn.config.data import STANDARD_LIBRARY, TASKS
from jaxattn.data.readers import TOKEN_FORMATS, format_of
from jaxattn.data.reading import Reading
from jaxattn.data.splits import METADATA_NAME, SPLIT_OF_WORD
from jaxattn.data.store import cache_root
from jaxattn.data.tfds import is_prepared
from jaxattn.errors import Absent, InputError, missing_path, nearest

_BRACES = re.compile(r"(?<!\[)\{([^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?[{]")
_ESCAPED = re.compile(r"\[([*?[{])\]")
_HIDDEN_ON_WINDOWS = {"thumbs.db", "desktop.ini"}
# What jaxattn writes in a run's folder, and in an ablation's.
_RUN_OUTPUTS = {
    "arm.json",
    "checkpoints",
    "config.yaml",
    "diverged.json",
    "metrics.jsonl",
    "mixers.json",
    "origin",
    "result.json",
    "run.json",
    "superseded",
    "tensorboard",
    "tokenizer.json",
    "warm-up",
}
_ABLATION_OUTPUTS = {"study.json", "results.json", "results.csv", "report.html", "superseded", "figures"}
_RUN_MARKERS = (".started", ".lock", "warm-up/settings.json", "../.locks")
# The YAML at the top of a data set's card on the Hugging Face Hub.
_CARD = re.compile(rb"(\xef\xbb\xbf)?---\s.*?^(license|dataset_info|configs|task_categories|pretty_name):", re.S | re.M)


def is_pattern(source: str) -> bool:
    """Says whether a source is a glob. A file that exists is none, whatever characters its name has."""
    looks_like_glob = glob.has_magic(source) or _BRACES.search(source) is not None
    return looks_like_glob and not os.path.lexists(Path(source).expanduser())


def escaped(path: str | Path) -> str:
    """Returns a glob that matches this path alone."""
    return glob.escape(str(path)).replace("{", "[{]")


def root_of(source: str) -> Path:
    """Returns the path at or beneath which all of a source's files lie: for a glob, its part before any wildcard."""
    path = Path(source).expanduser()
    if not is_pattern(source):
        return path
    plain_parts = itertools.takewhile(lambda part: not _WILDCARD.search(_ESCAPED.sub("", part)), path.parts)
    return Path(*(_ESCAPED.sub(r"\1", part) for part in plain_parts))


def name_under(root: Path, file: Path) -> Path:
    """Returns the file's path from its source's root. Braces may list absolute paths, which have no common root."""
    return file.relative_to(root) if file.is_relative_to(root) else file


def find_files(key: str, source: str, reading: Reading, cache_dir: str | None) -> list[Path]:
    """Returns the files that a source names, sorted. Messages call the source by `key`."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if "://" in source:
        raise InputError(f"{key} {source!r} is a URL; download or mount the files, and give their path")

    if is_pattern(source):
        matches = _glob(str(path))
    elif os.path.lexists(path):
        matches = {path}
    else:
        raise _missing_source(key, source)

    cache_dirs = {cache_root(cache_dir).parent, cache_root(None).parent}
    unsorted: set[Path] = set()
    for match in matches:
        unsorted.update(_walk(match, cache_dirs, ancestors=set()))
    files = sorted(unsorted)

    for file in files:
        if file.name == "features.json" and is_prepared(file.parent):
            raise InputError(f"{key} {source!r} holds a prepared data set; name its own folder, {str(file.parent)!r}")
    files = [file for file in files if not _is_dataset_card(file)]
    files = _of_one_kind(key, source, files, reading)
    if not files:
        raise Absent(f"{key} {source!r} holds no files")
    return files


def _missing_source(key: str, source: str) -> InputError:
    """Returns the error for a source that isn't there. A bare word may be a built-in source's name, misspelt."""
    if key != "data.source" or not re.fullmatch(r"[\w-]+", source):
        return missing_path(key, Path(source).expanduser())
    built_in = [STANDARD_LIBRARY, *TASKS]
    folders = [folder.name for folder in Path().glob("*/")]
    meant = nearest(source, built_in + folders)
    hint = f"did you mean {meant!r}?" if meant else f"give a path, or one of {', '.join(built_in)}"
    return Absent(f"{key} {source!r} does not exist; {hint}")


def _glob(pattern: str) -> set[Path]:
    """Returns what the pattern matches, except for jaxattn's own output."""
    matches = set()
    for plain_pattern in _expand_braces(pattern):
        # Unlike `Path.glob`, `glob.glob` passes over hidden files and folders.
        for name in glob.glob(plain_pattern, recursive=True):  # noqa: PTH207
            match = Path(name)
            if not any(_is_jaxattn_output(path) for path in (match, *match.parents)):
                matches.add(match)
    return matches


def _expand_braces(pattern: str) -> list[str]:
    """Returns a pattern for each choice in `{a,b}`, as a shell does."""
    braces = _BRACES.search(pattern)
    if not braces:
        return [pattern]
    before = pattern[: braces.start()]
    after = pattern[braces.end() :]
    patterns = []
    for choice in braces[1].split(","):
        patterns += _expand_braces(before + choice + after)
    return patterns


def _walk(path: Path, cache_dirs: set[Path], ancestors: set[Path]) -> Iterator[Path]:
    """Yields the files at or beneath a path.

    `glob` would pass over a broken link, or a folder that can't be listed, without a word.
    """
    if path.name.lower() in _HIDDEN_ON_WINDOWS or _is_in_token_cache(path, cache_dirs):
        return
    if path.is_file():
        yield path
        return
    if not path.is_dir():
        problem = "not a plain file" if path.exists() else "a link to nothing"
        raise InputError(f"{path} is {problem}; mend or remove it")

    real_path = path.resolve()
    if real_path in ancestors:  # a link has led back to a folder above
        return
    for child in _saved_dataset_files(path) or path.iterdir():
        if not child.name.startswith(".") and not _is_jaxattn_output(child):
            yield from _walk(child, cache_dirs, ancestors | {real_path})


def _is_in_token_cache(path: Path, cache_dirs: set[Path]) -> bool:
    path = path.absolute()
    return any(folder.name.startswith("tokens-v") and folder.parent in cache_dirs for folder in (path, *path.parents))


def _is_jaxattn_output(path: Path) -> bool:
    if path.name in _RUN_OUTPUTS and _is_run_folder(path.parent):
        return True
    return path.name in _ABLATION_OUTPUTS and _is_ablation_folder(path.parent)


def _is_run_folder(folder: Path) -> bool:
    if (folder / "run.json").exists() and (folder / "config.yaml").exists():
        return True
    return any((folder / marker).exists() for marker in _RUN_MARKERS)


def _is_ablation_folder(folder: Path) -> bool:
    return (folder / ".locks").exists() or any(migrate.is_of_a_comparison(run) for run in folder.iterdir())


def _saved_dataset_files(folder: Path) -> list[Path] | None:
    """Returns what to read of a data set that Hugging Face's `save_to_disk` wrote, or None for any other folder."""
    splits_file = folder / "dataset_dict.json"
    state_file = folder / "state.json"
    try:
        if splits_file.is_file():
            splits = json.loads(splits_file.read_bytes())["splits"]
            if "train" in splits:
                return [folder / split for split in splits if split in SPLIT_OF_WORD]
            if len(splits) == 1:
                return [folder / splits[0]]
            raise InputError(f"{folder} has the splits {', '.join(splits)}; name the folder of one")
        if state_file.is_file() and (folder / "dataset_info.json").is_file():
            shards = json.loads(state_file.read_bytes())["_data_files"]
            return [folder / shard["filename"] for shard in shards]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is not a data set as save_to_disk writes one: {error!r}") from None
    return None


def _is_dataset_card(path: Path) -> bool:
    if path.name != "README.md":
        return False
    if _CARD.match(path.read_bytes()):
        return True
    attributes = path.with_name(".gitattributes")  # a clone of data has Git LFS set up
    return attributes.is_file() and b"filter=lfs" in attributes.read_bytes()


def _of_one_kind(key: str, source: str, files: list[Path], reading: Reading) -> list[Path]:
    """Refuses a mix of plain text, records and tokens. A README or a licence is left out, except among plain text."""
    data_files = [file for file in files if not METADATA_NAME.fullmatch(file.name)]
    lenient_reading = reading.with_field(None)
    example_by_kind: dict[str, Path] = {}
    for file in data_files:
        example_by_kind.setdefault(_kind_of(file, lenient_reading), file)

    if len(example_by_kind) > 1:
        example = example_by_kind.get("tokens") or example_by_kind["records"]
        pattern = f"*{example.suffix}"
        if not is_pattern(source):
            pattern = f"{source.rstrip('/')}/**/{pattern}"
        kinds = " and ".join(f"{kind} ({file.name})" for kind, file in example_by_kind.items())
        raise InputError(
            f"{key} {source!r} mixes {kinds}; choose one kind with a glob such as {pattern!r}, "
            f"or read all as plain text with {reading.section}.format=text"
        )
    if "records" in example_by_kind or "tokens" in example_by_kind:
        return data_files
    return files


def _kind_of(file: Path, reading: Reading) -> str:
    file_format = format_of(file, reading)
    if file_format == "text":
        return "plain text"
    if file_format in TOKEN_FORMATS:
        return "tokens"
    return "records"
