"""All that a run trains and is scored on."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from jaxattn.config.data import TASKS, DataConfig
from jaxattn.config.run import StepConfig
from jaxattn.data.batches import Sequences
from jaxattn.data.examples import Examples
from jaxattn.data.held_out import Splitter, Text, decontaminate
from jaxattn.data.store import digest_of
from jaxattn.data.token_cache import Stream
from jaxattn.data.tokenizer import Tokenizer, tokenizer_for
from jaxattn.tasks.draws import SPLITS


class Corpus(NamedTuple):
    train: Stream
    validation: Stream
    test: Stream
    tokenizer: Tokenizer
    metric: Literal["bits_per_byte", "loss", "accuracy"] = "bits_per_byte"  # what runs on it are ranked by
    earlier: Mapping[str, Stream] = {}  # what earlier stages and runs train on, by their `training_text`
    sources: Mapping[str, Text] = {}  # by name

    @property
    def digests(self) -> dict[str, str]:
        own = {"train": self.train.digest, "validation": self.validation.digest, "test": self.test.digest}
        return own | ({"earlier": digest_of(*(each.digest for each in self.earlier.values()))} if self.earlier else {})

    def of_stage(self, config: DataConfig) -> "Corpus":
        return self._replace(train=self.earlier.get(config.training_text, self.train))

    @property
    def scored_apart(self) -> Mapping[str, Text]:
        """The sources, if they have more test texts than the one that the whole corpus has."""
        return self.sources if {text.test.digest for text in self.sources.values()} - {self.test.digest} else {}

    @property
    def scoring(self) -> str:
        """A digest of how the held-out tokens are scored. It is empty if all are, and in the usual way."""
        if self.test.examples and self.validation.examples:
            tasks = self.test.examples.tasks
            return "" if tasks == self.validation.examples.tasks else digest_of(repr(tasks))
        unscored = [part.unscored.tobytes().hex() for _, part in (*self.validation.parts, *self.test.parts)]
        return digest_of(self.metric, *unscored) if any(unscored) or self.metric == "loss" else ""

    @property
    def notes(self) -> list[str]:
        """What a user should know of the scores."""
        notes = []
        if share := self.test.unscored_share:
            notes.append(f"{share:.1%} of the test text is in long passages that were trained on, and is not scored.")
        if self.metric == "loss":
            lost = max(self.validation.lost, self.test.lost)
            notes.append(f"The tokenizer loses {lost:.1%} of the text, so scores are in nats a token, not bits a byte.")
        return notes

    def sequences(self, split: str, config: StepConfig) -> Sequences:
        length = (split == "test" and getattr(config, "test_length", None)) or config.length
        return Sequences(getattr(self, split), length, self.tokenizer.start, config.packed, self.tokenizer.starts)


def load_corpus(config: DataConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    if config.source in TASKS:
        return _task(config)
    tokenizer = tokenizer or tokenizer_for(config)
    trained, sources, splitter = dict[str, Stream](), dict[str, Text](), Splitter(tokenizer, config.cache_dir)
    for number, data in enumerate([*config.earlier, config]):
        if data.keep_held_out and number:
            trained[data.training_text] = splitter.all_for_training(data)
        else:
            whole, own = splitter.split(data)
            trained[data.training_text], sources = whole.train, sources | own

    whole, *apart = decontaminate([whole, *sources.values()], list(trained.values()), config)
    sources = {name: text for name, text in zip(sources, apart, strict=True) if text.test.unscored_share < 1}
    is_kept = whole.validation.keeps_its_text and whole.test.keeps_its_text
    whole = whole._replace(train=trained.pop(config.training_text))
    return Corpus(*whole, tokenizer, "bits_per_byte" if is_kept else "loss", trained, sources)


def _task(config: DataConfig) -> Corpus:
    tokenizer, settings = tokenizer_for(config), sorted(config.task.items())

    def stream(split: str) -> Stream:
        digest = digest_of(repr((config.source, settings, split)))
        examples = Examples(config.tasks(split), split)
        return Stream(np.empty(0, tokenizer.record), np.zeros(1, np.int64), digest, examples, name=config.source)

    train, validation, test = map(stream, SPLITS)
    earlier = {each.training_text: _task(each).train for each in config.earlier if each.source in TASKS}
    return Corpus(train, validation, test, tokenizer, "accuracy", earlier)


def unigram_bits_per_byte(stream: Stream) -> float:
    """The entropy of the stream's tokens, each taken alone: what a model that ignores context could reach."""
    if stream.mix:
        return sum(share * unigram_bits_per_byte(part) for share, part in stream.mix)
    sample = stream.tokens[: 1 << 24]
    counts = np.unique(sample["id"], return_counts=True)[1]
    return float(-(counts * np.log2(counts / len(sample))).sum() / sample["bytes"].sum())
