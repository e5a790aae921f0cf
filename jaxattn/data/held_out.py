"""Splits sources into training, validation and test text that don't overlap."""

import itertools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxattn.config.data import DataConfig
from jaxattn.data.overlap import is_among, mark_overlap
from jaxattn.data.reading import section_of
from jaxattn.data.sources import TrainingSource, find_parts, training_sources
from jaxattn.data.token_cache import Stream, tokenised
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import InputError

log = logging.getLogger(__name__)


class Splits(NamedTuple):
    train: Stream
    validation: Stream
    test: Stream


class Splitter:
    """Tokenises and splits sources. Whichever of `validation` and `test` isn't given is cut from a source's end."""

    def __init__(self, tokenizer: Tokenizer, cache_dir: str | None) -> None:
        self._tokenizer = tokenizer
        self._cache_dir = cache_dir
        self._left_for_training: dict[str, Stream] = {}  # by the digest of the source before it was cut

    def split(self, data: DataConfig) -> tuple[Splits, dict[str, Splits]]:
        """Returns the splits of the whole mix, and those of each source by its name."""
        data = data.replace(cache_dir=self._cache_dir)
        sources = {name: self._split_source(name, source, data) for name, source in training_sources(data).items()}

        def mixed(split: str) -> Stream:
            return Stream.mixed([(entry.weight, getattr(sources[name], split)) for name, entry in data.sources.items()])

        mix = Splits(mixed("train"), mixed("validation"), mixed("test"))
        # Beside a mix, `data.validation` and `data.test` take the place of the mix of the sources' held-out texts.
        if data.mix and data.validation:
            mix = mix._replace(validation=self._read_held_out("data.validation", data.validation, mix.train, data))
        if data.mix and data.test:
            mix = mix._replace(test=self._read_held_out("data.test", data.test, mix.train, data))
        return mix, sources

    def all_for_training(self, data: DataConfig) -> Stream:
        """Returns the mix with nothing held out, except what `split` has already held out of the same text."""
        data = data.replace(cache_dir=self._cache_dir)
        weighted = []
        for name, source in training_sources(data).items():
            stream = self._read_source(name, source, data)
            stream = self._left_for_training.get(stream.digest, stream)
            weighted.append((data.sources[name].weight, _for_training(stream, name, data)))
        return Stream.mixed(weighted)

    def _split_source(self, name: str, source: TrainingSource, data: DataConfig) -> Splits:
        entry = data.sources[name]
        stream = self._read_source(name, source, data)
        validation_key = data.key_of(name, "validation")
        test_key = data.key_of(name, "test")
        paths = {validation_key: source.validation, test_key: source.test}

        keys_to_cut = [key for key, path in paths.items() if not path]
        train, held_out = _cut_from_end(stream, keys_to_cut, data.key_of(name, "source"), data)
        self._left_for_training[stream.digest] = train
        for key, path in paths.items():
            if path:
                if path not in (entry.validation, entry.test):
                    log.info("%s is the source's own split, %s", key, path)
                held_out[key] = self._read_held_out(key, path, train, data.alone(name))

        validation = _for_scoring(held_out[validation_key], name, data)
        test = _for_scoring(held_out[test_key], name, data)
        return Splits(_for_training(train, name, data), validation, test)

    def _read_source(self, name: str, source: TrainingSource, data: DataConfig) -> Stream:
        return tokenised(data.key_of(name, "source"), source.parts, self._tokenizer, data.alone(name))

    def _read_held_out(self, key: str, path: str, train: Stream, data: DataConfig) -> Stream:
        """Returns the held-out text that the user gave, without the documents that are also in `train`."""
        stream = tokenised(key, find_parts(key, path, data), self._tokenizer, data)
        is_repeat = is_among(stream.hashes, [part.hashes for _, part in train.parts])
        return _without_repeats(is_repeat, stream, key, key, data)


def _long_documents(stream: Stream, name: str, data: DataConfig) -> Stream | None:
    """Returns the documents that have the source's `min_tokens`, or None if there are none."""
    is_long = stream.sizes >= (data.sources[name].min_tokens or 0)
    if is_long.all():
        return stream
    if not is_long.any():
        return None
    return stream.only(is_long, data.cache_dir)


def _for_training(stream: Stream, name: str, data: DataConfig) -> Stream:
    long_documents = _long_documents(stream, name, data)
    if long_documents is None:
        raise InputError(
            f"{data.key_of(name, 'min_tokens')}={data.sources[name].min_tokens} leaves nothing to train on: "
            f"the longest document has {stream.sizes.max():,} tokens"
        )
    return long_documents._replace(name=name)


def _for_scoring(stream: Stream, name: str, data: DataConfig) -> Stream:
    """Returns the long documents, or all of them if none is long."""
    long_documents = _long_documents(stream, name, data)
    if long_documents is None:
        return stream._replace(name=name)
    return long_documents._replace(name=name)


def decontaminate(
    texts: list[Splits], trained_on: Sequence[Stream], tokenizer: Tokenizer, config: DataConfig
) -> list[Splits]:
    """Marks text as unscored, so that none that was trained on is scored, and nothing is chosen on a test text.

    Runs are ranked by the first of `texts`, so each of its sources must keep something to score.
    """
    held_out = [text.validation for text in texts] + [text.test for text in texts]
    held_out = without_overlap(held_out, trained_on, tokenizer, config)
    validation = held_out[: len(texts)]
    test = held_out[len(texts) :]
    validation = without_overlap(validation, test, tokenizer, config, except_in_itself=True)

    _check_something_is_scored(test[0], "test", "the training text", config)
    _check_something_is_scored(validation[0], "validation", "the training text or the test text", config)
    return [Splits(text.train, *splits) for text, *splits in zip(texts, validation, test, strict=True)]


def without_overlap(
    streams: Sequence[Stream],
    others: Sequence[Stream],
    tokenizer: Tokenizer,
    config: DataConfig,
    except_in_itself: bool = False,
) -> list[Stream]:
    """Returns the streams, with the documents and long passages that they share with `others` left unscored.

    Args:
        except_in_itself: Whether to leave a stream as it is if it is one of `others`.
    """
    parts = _parts_by_digest(streams)
    other_parts = _parts_by_digest(others)
    digests = [digest for digest in parts if not (except_in_itself and digest in other_parts)]
    to_mark = [parts[digest] for digest in digests]
    marked = mark_overlap(to_mark, list(other_parts.values()), tokenizer, config.overlap_bytes, config.cache_dir)
    parts.update(zip(digests, marked, strict=True))

    def with_marks(stream: Stream) -> Stream:
        if not stream.mix:
            return parts[stream.digest]
        return stream._replace(mix=tuple((share, parts[part.digest]) for share, part in stream.mix))

    return [with_marks(stream) for stream in streams]


def _check_something_is_scored(stream: Stream, split: str, overlaps_with: str, config: DataConfig) -> None:
    for _, part in stream.parts:
        if part.unscored_share < 1:
            continue
        remedy = f"set {config.key_of(part.name, split)} to other text"
        if config.keep_held_out:
            remedy = f"it was kept from the run that this one goes on from, so {remedy}"
        elif config.overlap_bytes is not None:
            remedy += ", or to score all but repeated documents, data.overlap_bytes=none"
        raise InputError(f"all of the {split} text is in long passages or documents of {overlaps_with}; {remedy}")


def _parts_by_digest(streams: Sequence[Stream]) -> dict[str, Stream]:
    parts = {}
    for stream in streams:
        for _, part in stream.parts:
            parts[part.digest] = part
    return parts


def _cut_from_end(
    stream: Stream, keys: list[str], source_key: str, config: DataConfig
) -> tuple[Stream, dict[str, Stream]]:
    """Cuts a held-out stream for each key from the end. Returns what is left to train on, and those streams."""
    if not keys:
        return stream, {}
    total = len(stream.tokens)
    size = int(total * config.held_out)
    if size < 1:
        raise InputError(
            f"{source_key} has only {total} tokens, too few to hold out a share of {config.held_out:g}; "
            f"add text, raise data.held_out or set {' and '.join(keys)}"
        )

    edges = [total]
    for _ in keys:
        edges.insert(0, _start_of_held_out(stream, edges[0], size))
    training_end = edges[0]
    is_repeat = _repeats_after(stream, training_end)

    held_out = {}
    for key, (begin, end) in zip(keys, itertools.pairwise(edges), strict=True):
        name = f"the {key.removeprefix('data.')} text"
        held_out[key] = _without_repeats(
            is_repeat[stream.documents(begin, end)], stream.cut(begin, end), name, key, config
        )
    return stream.cut(0, training_end), held_out


def _start_of_held_out(stream: Stream, end: int, size: int) -> int:
    """Returns where to cut, so that about `size` tokens lie before `end`.

    The cut is between two documents, unless that makes the held-out text four times too large or too small.
    """
    earliest_document = stream.starts.searchsorted(end - size * 4)
    possible_sizes = end - stream.starts[earliest_document:]
    possible_sizes = possible_sizes[possible_sizes >= size / 4]
    if len(possible_sizes) == 0:
        return end - size
    nearest = np.abs(possible_sizes - size).argmin()
    return end - int(possible_sizes[nearest])


def _repeats_after(stream: Stream, begin: int) -> Bool[np.ndarray, " documents"]:
    """Says of each document that reaches past `begin` whether an earlier one has the same text. The rest get True."""
    tail = stream.documents(begin, len(stream.tokens))
    _, first_occurrences = np.unique(stream.hashes[tail], return_index=True)
    is_repeat = np.ones(len(stream.starts), bool)
    is_repeat[tail.start + first_occurrences] = False
    is_repeat[tail] |= is_among(stream.hashes[tail], [stream.hashes[: tail.start]])
    return is_repeat


def _without_repeats(
    is_repeat: Bool[np.ndarray, " documents"], stream: Stream, name: str, key: str, config: DataConfig
) -> Stream:
    if not is_repeat.any():
        return stream
    if is_repeat.all():
        section = section_of(key)
        training_key = "data.mix" if config.mix and section == "data" else f"{section}.source"
        raise InputError(f"every document of {name} repeats one in {training_key}; set {key} to other text")
    log.info("Leaving out %d of the %d documents of %s, which repeat others", is_repeat.sum(), len(is_repeat), name)
    return stream.only(~is_repeat, config.cache_dir)
