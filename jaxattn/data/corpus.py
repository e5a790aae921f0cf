"""Training, validation and test text that don't overlap."""

import hashlib
from typing import Literal, NamedTuple

import numpy as np

from jaxattn.data.cache import Stream, tokenised
from jaxattn.data.config import TASKS, DataConfig
from jaxattn.data.sources import find_parts
from jaxattn.data.tasks import SPLITS, Examples
from jaxattn.data.tokenizer import Tokenizer, tokenizer_for
from jaxattn.errors import InputError


class Corpus(NamedTuple):
    train: Stream
    validation: Stream
    test: Stream
    tokenizer: Tokenizer
    metric: Literal["bits_per_byte", "accuracy"] = "bits_per_byte"  # what runs on it are ranked by

    @property
    def digests(self) -> dict[str, str]:
        return {"train": self.train.digest, "validation": self.validation.digest, "test": self.test.digest}


def load_corpus(config: DataConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    """If only one of `validation` and `test` is given, it serves as both. If neither, both are cut from `source`."""
    if config.source in TASKS:
        return _task(config)
    sources = {"data.source": config.source, "data.validation": config.validation, "data.test": config.test}
    parts = {key: find_parts(key, source, config) for key, source in sources.items() if source}
    tokenizer = tokenizer or tokenizer_for(config)

    training = parts.pop("data.source")
    held_out = {part.digest for found in parts.values() for part in found}
    training = [part for part in training if part.digest not in held_out]
    if not training:
        raise InputError(f"data.source has no text left to train on: all of it is also in {' or '.join(parts)}")
    train = tokenised("data.source", training, tokenizer, config.cache_dir)
    if not parts:
        return Corpus(*_split(train, config.held_out), tokenizer)
    streams = [tokenised(key, found, tokenizer, config.cache_dir) for key, found in parts.items()]
    return Corpus(train, streams[0], streams[-1], tokenizer)


def _task(config: DataConfig) -> Corpus:
    tokenizer, settings = tokenizer_for(config), sorted(config.task.model_dump(exclude_none=True).items())

    def stream(split: str) -> Stream:
        digest = hashlib.sha256(repr((config.source, settings, split)).encode()).hexdigest()[:32]
        examples = Examples(config.source, config.task, split)
        return Stream(np.empty(0, tokenizer.record), np.zeros(1, np.int64), digest, examples)

    train, validation, test = map(stream, SPLITS)
    return Corpus(train, validation, test, tokenizer, "accuracy")


def _split(stream: Stream, share: float) -> tuple[Stream, Stream, Stream]:
    total = len(stream.tokens)
    size = int(total * share)
    if size < 1:
        raise InputError(f"data.source has only {total} tokens, too few to hold out a share of {share:g}")

    def cut_before(end: int) -> int:
        """Between documents, unless that makes the held-out text four times too large or too small."""
        sizes = end - stream.starts
        fitting = sizes[(sizes >= size / 4) & (sizes <= size * 4)]
        return end - int(fitting[np.abs(fitting - size).argmin()] if len(fitting) else size)

    test = cut_before(total)
    validation = cut_before(test)
    return stream.cut(0, validation), stream.cut(validation, test), stream.cut(test, total)


def unigram_bits_per_byte(stream: Stream) -> float:
    """The entropy of the stream's tokens, each taken alone: what a model that ignores context could reach."""
    sample = stream.tokens[: 1 << 24]
    counts = np.unique(sample["id"], return_counts=True)[1]
    return float(-(counts * np.log2(counts / len(sample))).sum() / sample["bytes"].sum())
