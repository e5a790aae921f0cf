"""Trains a byte-level BPE on a corpus."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from jaxattn.config.data import DataConfig
from jaxattn.data.chunking import pieces
from jaxattn.data.records import no_chat_template
from jaxattn.data.sources import Part, TrainingSource, training_sources
from jaxattn.data.store import cached_folder, digest_of
from jaxattn.errors import InputError
from jaxattn.runtime.terminal import Progress

log = logging.getLogger(__name__)

_MOST_CHARACTERS = 1 << 24  # the trainer's memory grows with its sample


class _TrainingText(NamedTuple):
    """Stands for the start of a source, which is trained on wherever the held-out text is then cut."""

    parts: list[Part]
    characters: int


def trained_bpe(config: DataConfig, tokens: int) -> Path:
    """Returns the `tokenizer.json` of a BPE with at most that many tokens, learned from training text alone."""
    if config.earlier:  # a model keeps the tokenizer of its first text
        config = config.earlier[0].replace(cache_dir=config.cache_dir)
    sources = training_sources(config)
    texts = [_training_text(name, sources[name], config) for name, entry in config.sources.items() if entry.weight]

    def write(folder: Path) -> None:
        (folder / "tokenizer.json").write_text(_train(texts, tokens).to_str(), "utf-8")

    identity = [str(tokens)]
    for text in texts:
        identity.append(str(text.characters))
        identity += [part.digest for part in text.parts]
    return cached_folder(config.cache_dir, f"{digest_of(*identity)}-bpe", write) / "tokenizer.json"


def _training_text(name: str, source: TrainingSource, config: DataConfig) -> _TrainingText:
    parts = source.parts
    if any(part.token_file for part in parts):
        raise InputError("a token file is already tokenised; set data.tokenizer to the tokenizer that made it")
    if any(part.has_conversations for part in parts):
        raise no_chat_template(config.key_of(name, "source"))
    # Each held-out text that isn't given is cut from the end, and takes at most four times `held_out` of the source.
    cuts = [source.validation, source.test].count(None)
    training_share = 1 - 4 * cuts * config.held_out
    return _TrainingText(parts, int(sum(part.size for part in parts) * training_share))


def _train(texts: list[_TrainingText], tokens: int) -> Tokenizer:
    log.info("Training a BPE")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=tokens, initial_alphabet=alphabet, show_progress=False)
    with Progress("Sampling the training text", sum(text.characters for text in texts)) as progress:
        sample: list[str] = []
        for text in texts:
            sample.extend(_sample(text, _MOST_CHARACTERS // len(texts), progress))
        tokenizer.train_from_iterator(sample, trainer)
    return tokenizer


def _sample(text: _TrainingText, budget: int, progress: Progress) -> Iterator[str]:
    """Yields pieces that are spread evenly over the text, and have about `budget` characters in all, at most."""
    seen = 0
    taken = 0
    for piece in pieces(text.parts):
        if seen >= text.characters:
            return
        candidate = piece.text[: text.characters - seen]
        is_within_budget = taken * text.characters <= seen * budget
        if is_within_budget:
            taken += len(candidate)
            yield candidate
        seen += len(candidate)
        progress.advance(len(candidate))
