"""Splits sources into training, validation and test text that don't overlap."""

import logging
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, UInt64

from jaxattn.config.data import DataConfig
from jaxattn.data.overlap import without_overlap
from jaxattn.data.sources import find_parts, training_parts
from jaxattn.data.token_cache import Stream, tokenised
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import InputError

log = logging.getLogger(__name__)

_HASHES_AT_ONCE, _TABLE_BITS = 1 << 22, 24
_HELD_OUT = "validation", "test"


class Text(NamedTuple):
    train: Stream
    validation: Stream
    test: Stream


class Splitter:
    """Whichever of a source's `validation` and `test` isn't given is cut from its end."""

    def __init__(self, tokenizer: Tokenizer, cache_dir: str | None) -> None:
        self._tokenizer, self._cache_dir = tokenizer, cache_dir
        self._cut: dict[str, Stream] = {}  # what was left for training, by the digest of the whole

    def split(self, data: DataConfig) -> tuple[Text, dict[str, Text]]:
        """The whole mix, and each of its sources."""
        data = data.replace(cache_dir=self._cache_dir)
        texts = {name: self._text(name, data) for name in data.sources}
        weights = [source.weight for source in data.sources.values()]
        whole = Text(
            *(Stream.mixed(list(zip(weights, each, strict=True))) for each in zip(*texts.values(), strict=True))
        )
        for split in _HELD_OUT if data.mix else ():
            if getattr(data, split):
                whole = whole._replace(**{split: self._given(f"data.{split}", getattr(data, split), whole.train, data)})
        return whole, texts

    def all_for_training(self, data: DataConfig) -> Stream:
        """But for what has already been held out of the same text."""
        data, weighted = data.replace(cache_dir=self._cache_dir), []
        for name, source in data.sources.items():
            whole = self._whole(name, data)
            weighted.append((source.weight, _for_training(self._cut.get(whole.digest, whole), name, data)))
        return Stream.mixed(weighted)

    def _whole(self, name: str, data: DataConfig) -> Stream:
        return tokenised(data.key_of(name, "source"), training_parts(name, data), self._tokenizer, data.alone(name))

    def _text(self, name: str, data: DataConfig) -> Text:
        source, whole = data.sources[name], self._whole(name, data)
        keys = {data.key_of(name, split): getattr(source, split) for split in _HELD_OUT}
        train, held_out = _split(whole, [key for key in keys if not keys[key]], data.key_of(name, "source"), data)
        self._cut[whole.digest] = train
        held_out |= {key: self._given(key, path, train, data.alone(name)) for key, path in keys.items() if path}
        validation, test = (_long_documents(held_out[key], name, data) or held_out[key] for key in keys)
        return Text(_for_training(train, name, data), validation._replace(name=name), test._replace(name=name))

    def _given(self, key: str, path: str, train: Stream, data: DataConfig) -> Stream:
        stream = tokenised(key, find_parts(key, path, data), self._tokenizer, data)
        repeated = np.any([_among(stream.hashes, part.hashes) for _, part in train.parts], axis=0)
        return _without(repeated, stream, key, data)


def _long_documents(stream: Stream, name: str, data: DataConfig) -> Stream | None:
    is_long = stream.sizes >= (data.sources[name].min_tokens or 0)
    return stream if is_long.all() else stream.only(is_long, data.cache_dir) if is_long.any() else None


def _for_training(stream: Stream, name: str, data: DataConfig) -> Stream:
    if (long := _long_documents(stream, name, data)) is None:
        raise InputError(
            f"{data.key_of(name, 'min_tokens')}={data.sources[name].min_tokens} leaves nothing to train on: "
            f"the longest document has {stream.sizes.max():,} tokens"
        )
    return long._replace(name=name)


def decontaminate(texts: list[Text], trained: list[Stream], config: DataConfig) -> list[Text]:
    """Nothing that was trained on is scored, and nothing is chosen on a passage of a test text.

    The first text is the one that ranks, so each of its sources must keep something to score.
    """
    if config.overlap_bytes is None:
        return texts
    validation, test = _by_digest([text.validation for text in texts]), _by_digest([text.test for text in texts])
    marked = validation | test
    for other in _by_digest(trained).values():
        marked |= zip(
            marked, without_overlap([*marked.values()], other, config.overlap_bytes, config.cache_dir), strict=True
        )
    for other in test.values() if (chosen_on := sorted(validation.keys() - test.keys())) else ():
        streams = without_overlap([marked[key] for key in chosen_on], other, config.overlap_bytes, config.cache_dir)
        marked |= zip(chosen_on, streams, strict=True)

    def with_marks(stream: Stream) -> Stream:
        mix = tuple((share, marked[part.digest]) for share, part in stream.mix)
        return stream._replace(mix=mix) if mix else marked[stream.digest]

    texts = [Text(text.train, with_marks(text.validation), with_marks(text.test)) for text in texts]
    for split in reversed(_HELD_OUT):
        for part in (part for _, part in getattr(texts[0], split).parts if part.unscored_share == 1):
            others = "the training text" + " or the test text" * (split == "validation")
            raise InputError(
                f"all of the {split} text is in long passages of {others}; set "
                f"{config.key_of(part.name, split)} to other text, or to score it even so, data.overlap_bytes=none"
            )
    return texts


def _by_digest(streams: list[Stream]) -> dict[str, Stream]:
    return {part.digest: part for stream in streams for _, part in stream.parts}


def _split(stream: Stream, keys: list[str], source: str, config: DataConfig) -> tuple[Stream, dict[str, Stream]]:
    """What is left to train on, and a held-out stream for each key."""
    if not keys:
        return stream, {}
    total, share = len(stream.tokens), config.held_out
    size = int(total * share)
    if size < 1:
        raise InputError(
            f"{source} has only {total} tokens, too few to hold out a share of {share:g}; "
            f"add text, raise data.held_out or set {' and '.join(keys)}"
        )

    def cut_before(end: int) -> int:
        """Between documents, unless that makes the held-out text four times too large or too small."""
        sizes = end - stream.starts[stream.starts.searchsorted(end - size * 4) :]
        fitting = sizes[sizes >= size / 4]
        return end - int(fitting[np.abs(fitting - size).argmin()] if len(fitting) else size)

    edges = [total]
    for _ in keys:
        edges.insert(0, cut_before(edges[0]))
    # A held-out document counts only if it is the corpus's first with its text.
    assert stream.hashes is not None
    tail = stream.documents(edges[0], total)
    repeated = np.ones(len(stream.starts), bool)
    repeated[tail.start + np.unique(stream.hashes[tail], return_index=True)[1]] = False
    repeated[tail] |= _among(stream.hashes[tail], stream.hashes[: tail.start])

    def held_out(key: str, begin: int, end: int) -> Stream:
        name = f"the {key.removeprefix('data.')} text"
        return _without(repeated[stream.documents(begin, end)], stream.cut(begin, end), name, config)

    return stream.cut(0, edges[0]), {key: held_out(key, *edges[at : at + 2]) for at, key in enumerate(keys)}


def _among(
    hashes: UInt64[np.ndarray, " few"] | None, others: UInt64[np.ndarray, " many"] | None
) -> Bool[np.ndarray, " few"]:
    assert hashes is not None and others is not None
    # Every start of a run does this, so a table of the hashes' first bits spares most of a corpus the search.
    maybe, shift = np.zeros(1 << _TABLE_BITS, bool), np.uint64(64 - _TABLE_BITS)
    maybe[hashes >> shift] = True
    parts = np.array_split(others, len(others) // _HASHES_AT_ONCE + 1)
    return np.isin(hashes, np.concatenate([part[maybe[part >> shift]] for part in parts]))


def _without(repeated: Bool[np.ndarray, " documents"], stream: Stream, name: str, config: DataConfig) -> Stream:
    if not repeated.any():
        return stream
    if repeated.all():
        raise InputError(
            f"every document of {name} repeats one in data.source; set data.validation and data.test to other text"
        )
    log.info("Leaving out %d of the %d documents of %s, which repeat others", repeated.sum(), len(repeated), name)
    return stream.only(~repeated, config.cache_dir)
