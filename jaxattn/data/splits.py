"""Tells from their names whether a source's files are a data set's splits, as `train.jsonl` and `test.jsonl` are."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from jaxattn.data import compression
from jaxattn.data.readers import format_named_by
from jaxattn.errors import InputError

SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
METADATA_NAME = re.compile(r"(readme|licen[cs]e)(\.md|\.txt)?|dataset_infos?\.json", re.IGNORECASE)

_FILLER_WORDS = {"data", "dataset", "set", "split", "part", "shard", "chunk", "of"}
_SHARD_HASH = re.compile(r"(?<=\d)-[0-9a-f]{8,}\b")  # as in train-00000-of-00002-8e3f0a6cb1d27745.parquet
_WORD = re.compile(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])")
_PLAIN_DATA_EXTENSIONS = ("", ".txt", ".text", ".raw", ".tokens")


class _Mention(NamedTuple):
    """A split's word in the name of a file or a folder."""

    word: str
    before: tuple[str, ...]  # the name's other words, without numbers and filler
    after: tuple[str, ...]
    is_of_a_folder: bool

    @property
    def split(self) -> str:
        return SPLIT_OF_WORD[self.word]


class SplitNames:
    """Sorts files into splits.

    A file is in a split if its name, or that of a folder above it, is the split's word and no more than numbers. The
    name may have other words if another split's name has the same ones, as `wiki.train.raw` and `wiki.test.raw` do. So
    `the-test-of-time.txt` is in none.
    """

    def __init__(self, names: Iterable[PurePath]) -> None:
        """Takes each file's path from the source's root."""
        self._mentions = {name: _mentions(name) for name in names if not METADATA_NAME.fullmatch(name.name)}
        splits_by_other_words = defaultdict(set)
        for mentions in self._mentions.values():
            for mention in mentions:
                splits_by_other_words[mention.before, mention.after].add(mention.split)

        self._labels: dict[PurePath, _Mention] = {}
        for name, mentions in self._mentions.items():
            for mention in mentions:  # the outermost folder decides
                stands_alone = not mention.before and not mention.after
                if stands_alone or len(splits_by_other_words[mention.before, mention.after]) > 1:
                    self._labels.setdefault(name, mention)

    def files(self) -> dict[str, list[PurePath]]:
        """Returns the files of each split that there is."""
        splits = {label.split for label in self._labels.values() if not label.word.startswith("eval")}
        files = defaultdict(list)
        for name, label in self._labels.items():
            # Beside a test split, it is the validation split that people call `eval`.
            is_validation = label.word.startswith("eval") and "test" in splits
            files["validation" if is_validation else label.split].append(name)
        return dict(files)

    def are_splits(self, key: str, source: str) -> bool:
        """Says whether the files are several splits. It refuses them if some seem held out, and the rest is unclear."""
        if len(self._mentions) < 2:
            return False
        files = self.files()
        unlabelled = [name for name in self._mentions if name not in self._labels]
        if unlabelled:
            self._check_none_seems_held_out(unlabelled, key, source)
            return False
        if len(files) < 2:
            return False
        for split, names in files.items():
            words = sorted({self._labels[name].word for name in names})
            if len(words) > 1 and split != "train":
                raise _unclear(key, source, f"{' and '.join(words)}, of which either may be the {split} split")
        return True

    def _check_none_seems_held_out(self, unlabelled: list[PurePath], key: str, source: str) -> None:
        """Refuses held-out data among files of no split. A program's `test/` and a manual's `testing.md` are none."""
        training_labels = [label for label in self._labels.values() if label.split == "train"]
        has_training_folder = any(label.is_of_a_folder for label in training_labels)
        for name, label in self._labels.items():
            if label.split != "train" and (_is_data(name) or (label.is_of_a_folder and has_training_folder)):
                raise _unclear(key, source, f"{name}, which seems held out, and {unlabelled[0]}, which is in no split")

        hints = {name: self._hinted_splits(name) for name in unlabelled if _is_data(name)}
        has_training_records = any("train" in splits and _holds_records(name) for name, splits in hints.items())
        for name, splits in hints.items():
            if splits - {"train"} and (training_labels or has_training_records):
                raise _unclear(key, source, f"{name}, which may be held out from the training files beside it")

    def _hinted_splits(self, name: PurePath) -> set[str]:
        """Returns the splits that a name with other words may mean. Amid the words of a title, it means none."""
        mentions = self._mentions[name]
        if not _holds_records(name):
            mentions = [mention for mention in mentions if not mention.before or not mention.after]
        return {mention.split for mention in mentions}


def _unclear(key: str, source: str, holds: str) -> InputError:
    section, _, role = key.rpartition(".")
    files = f"{key}, {section}.validation and {section}.test" if role == "source" else key
    return InputError(f"{key} {source!r} holds {holds}; name the files for {files}, or read all with '{source}@all'")


def _mentions(name: PurePath) -> list[_Mention]:
    """Returns each folder's and then the file's mention of a split. A name with two, as `train_test`, has none."""
    uncompressed = _uncompressed(name)
    stem = uncompressed.stem if uncompressed.suffix and _is_data(name) else uncompressed.name
    mentions = []
    for depth, part in enumerate([*name.parent.parts, stem], 1):
        words = [word.lower() for word in _WORD.findall(_SHARD_HASH.sub("", part))]
        words = [word.removesuffix("set") for word in words if word not in _FILLER_WORDS]
        places = [place for place, word in enumerate(words) if word in SPLIT_OF_WORD]
        if len(places) == 1:
            (place,) = places
            is_of_a_folder = depth < len(name.parts)
            mentions.append(_Mention(words[place], tuple(words[:place]), tuple(words[place + 1 :]), is_of_a_folder))
    return mentions


def _uncompressed(name: PurePath) -> PurePath:
    return name.with_suffix("") if compression.is_compressed(name) else name


def _holds_records(name: PurePath) -> bool:
    """Says whether the extension is one of records or of tokens."""
    return format_named_by(_uncompressed(name).suffix.lower()) not in (None, "text")


def _is_data(name: PurePath) -> bool:
    """Says whether the extension is one that data sets have, and not one of source code or of a manual."""
    return _holds_records(name) or _uncompressed(name).suffix.lower() in _PLAIN_DATA_EXTENSIONS
