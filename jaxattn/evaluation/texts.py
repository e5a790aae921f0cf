"""Finds the text that `eval` scores, and what of it a model was trained on."""

import logging
import os
from collections.abc import Mapping
from typing import NamedTuple

from jaxattn.checkpoints.history import DataUnusable, History
from jaxattn.checkpoints.loading import Source
from jaxattn.config import presets
from jaxattn.config.data import OF_ANY_FILE, TASKS, DataConfig
from jaxattn.data.corpus import Corpus, load_corpus
from jaxattn.data.held_out import without_overlap
from jaxattn.data.sources import Part, find_parts
from jaxattn.data.token_cache import Stream, tokenised
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import InputError

log = logging.getLogger(__name__)


class ScoredText(NamedTuple):
    """A text to score. In a run's test text, all that was trained on is unscored; in any other, it is only counted."""

    stream: Stream
    is_test_text: bool
    by_source: dict[str, Stream]  # the test text of each of a run's sources, if it has several
    trained_share: float | None = None  # None is unknown


def find_text(source: Source, data: str | os.PathLike[str] | None, changes: presets.Tree) -> ScoredText:
    """Returns the text that `data` names, or else the run's test text. `changes` are keys of the `data` section."""
    if data is None:
        _, corpus = _own_corpus(source, changes)
        return _test_text(corpus)
    if not os.fspath(data):
        raise InputError("--data is empty")
    config = DataConfig.parse(source.config.data.model_dump(include=OF_ANY_FILE) | changes, "data.")
    parts = find_parts("--data", os.fspath(data), config)
    stream = tokenised("--data", parts, source.tokenizer(), config)
    trained_share = _trained_share(parts, source.history, config) if source.history else None
    return ScoredText(stream, is_test_text=False, by_source={}, trained_share=trained_share)


def _own_corpus(source: Source, changes: presets.Tree) -> tuple[DataConfig, Corpus]:
    changes = dict(changes)
    if "task" in changes:  # only the test examples change, so that the model's own task stays what it was
        changes["test_task"] = source.config.data.test_task | changes.pop("task")
    return source.own_corpus(changes)


def _test_text(corpus: Corpus) -> ScoredText:
    by_source = {name: text.test for name, text in corpus.scored_apart.items()}
    return ScoredText(corpus.test, is_test_text=True, by_source=by_source)


def _trained_share(parts: list[Part], history: History, config: DataConfig) -> float | None:
    """Returns the share of the text's tokens that the model, or one that it went on from, had as training text."""
    try:
        _, corpus = history.corpus({"cache_dir": config.cache_dir})
    except DataUnusable as error:
        log.info("Any of this text may have been trained on, since %s", error.problem)
        return None
    stream = tokenised("--data", parts, corpus.tokenizer, config)
    (marked,) = without_overlap([stream], corpus.trained_on, corpus.tokenizer, config)
    return marked.unscored_share


def one_test_text(sources: Mapping[str, Source], changes: presets.Tree) -> dict[str, ScoredText]:
    """Returns for each model the test text of the first run, in which nothing that any of them trained on is scored."""
    runs = {label: source for label, source in sources.items() if source.has_own_text} or sources
    own = {label: _own_corpus(source, changes) for label, source in runs.items()}
    first = next(iter(own))
    first_config, first_corpus = own[first]

    if all(_reads_text_alike(sources[first], source) for source in sources.values()):
        trained_on = [stream for _, corpus in own.values() for stream in corpus.trained_on]
        trained_on += _trained_on_by_exports(sources, first_corpus.tokenizer, first_config.cache_dir)
        text = _decontaminated_test_text(first_corpus, trained_on, first_config)
        if text.stream.unscored_share == 1:
            raise InputError(f"the other models trained on all of the test text of {first}; name a text with --data")
        if any(corpus.test.digest != text.stream.digest for _, corpus in own.values()):
            log.info("All are scored on the test text of %s, less what any of them trained on", first)
        return dict.fromkeys(sources, text)

    for label in sources:
        if label == first:
            continue
        if label not in own or not _have_one_test_text(own[first], own[label]):
            raise InputError(f"{first} and {label} have different test texts; name one for both with --data")
    return {label: _test_text(corpus) for label, (_, corpus) in own.items()}


def _trained_on_by_exports(sources: Mapping[str, Source], tokenizer: Tokenizer, cache_dir: str | None) -> list[Stream]:
    """Returns all that the exports among the models trained on, in that tokenizer's tokens."""
    trained_on = []
    for source in sources.values():
        if source.history and not source.has_own_text:
            config, _ = source.history.corpus({"cache_dir": cache_dir})
            trained_on += load_corpus(config, tokenizer).trained_on
    return trained_on


def _reads_text_alike(one: Source, other: Source) -> bool:
    """Says whether both are models of text, which they turn into the same tokens."""
    if one.config.data.source in TASKS or other.config.data.source in TASKS:
        return False
    ours = one.tokenizer()
    theirs = other.tokenizer()
    return (ours.json, ours.start, ours.starts) == (theirs.json, theirs.start, theirs.starts)


def _decontaminated_test_text(corpus: Corpus, trained_on: list[Stream], config: DataConfig) -> ScoredText:
    text = _test_text(corpus)
    streams = [text.stream, *text.by_source.values()]
    stream, *source_streams = without_overlap(streams, trained_on, corpus.tokenizer, config)
    by_source = dict(zip(text.by_source, source_streams, strict=True))
    scorable = {name: stream for name, stream in by_source.items() if stream.unscored_share < 1}
    return text._replace(stream=stream, by_source=scorable)


def _have_one_test_text(one: tuple[DataConfig, Corpus], other: tuple[DataConfig, Corpus]) -> bool:
    """Says whether two runs of a task, or two with different tokenizers, are tested alike."""
    our_config, ours = one
    _, theirs = other
    if ours.test.examples or theirs.test.examples:
        return (ours.test.digest, ours.scoring) == (theirs.test.digest, theirs.scoring)
    # Two tokenizers cut a source at different places, so the text is surely the same only if both were given its files.
    is_given = our_config.test is not None and not our_config.keep_held_out
    return is_given and [text.key for text in ours.history] == [text.key for text in theirs.history]
