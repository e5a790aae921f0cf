"""Loads a model by what a user calls it: a run folder, a Hugging Face folder, or a name on the Hub."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self, cast, overload

from jaxattn.checkpoints.history import History, history_of_export
from jaxattn.checkpoints.hugging_face.checkpoint import Pretrained
from jaxattn.checkpoints.run_folder import RunFolder, run_of_checkpoint
from jaxattn.checkpoints.saving import save_model
from jaxattn.config.data import DataConfig
from jaxattn.config.run import RunConfig
from jaxattn.data.chat import Messages
from jaxattn.data.corpus import Corpus
from jaxattn.data.decoding import UntilStop
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import InputError, unknown
from jaxattn.model import generation
from jaxattn.model.decoder import Model, Weights
from jaxattn.runtime import terminal
from jaxattn.runtime.compilation_cache import kept_on_disk
from jaxattn.runtime.files import AnyPath

log = logging.getLogger(__name__)

# A published model comes with no recipe. This one ends at a small learning rate, with one sequence at a time.
_RECIPE = {
    "length": 2048,
    "batch": 8,
    "micro_batches": 8,
    "remat": True,
    "eval_tokens": 1 << 16,
    "steps": 1,
    "learning_rate": 1e-4,
}


class Source(NamedTuple):
    """A stored model, wherever it came from. Its weights and its tokenizer are read only when they are asked for."""

    name: str
    config: RunConfig
    tokenizer: Callable[[], Tokenizer]
    load_model: Callable[[type["LoadedModel"], str | None], tuple["LoadedModel", int | None]]
    weights_digest: Callable[[], str]
    text_files: Callable[[], dict[str, AnyPath]]  # what a copy of the model needs to get this tokenizer back
    generation_config: Callable[[], dict[str, Any]]  # how a published model asks to be sampled
    max_length: int | None  # the longest context that it was made for
    history: History | None  # of a run, or of this user's export of one
    # If it is a run:
    has_own_text: bool = False  # whether `history` is also what it is tested on, and by default trains on
    training_length: int | None = None
    step: int | None = None  # of the checkpoint, once that has been read
    final_step: int | None = None  # at which its run ends, unless the user has named a step

    @property
    def is_half_trained(self) -> bool:
        """Says whether the checkpoint is from before its run's end, and the user hasn't asked for that."""
        return self.step is not None and self.final_step is not None and self.step < self.final_step

    def check_is_finished(self) -> None:
        """Refuses to make another model of half-trained weights."""
        if self.is_half_trained:
            advice = "train it to the end"
            if self.step:
                advice += f", or to take it as it is, name the step: {self.name}/checkpoints/{self.step}"
            raise InputError(f"{self.name} has done only {self.step} of its {self.final_step} steps; {advice}")

    def own_corpus(self, changes: Mapping[str, Any]) -> tuple[DataConfig, Corpus]:
        """Returns the data that a run was trained and tested on, read with those keys changed."""
        if not self.has_own_text or self.history is None:
            raise InputError(f"{self.name} has no text of its own; name some with --data")
        return self.history.corpus(changes)

    def load(self, dtype: str | None = None) -> "LoadedModel":
        if dtype not in (None, "float32", "bfloat16"):
            raise InputError(f"dtype can't be {dtype!r}; the choices: float32, bfloat16")
        model, step = self.load_model(LoadedModel, dtype)
        with contextlib.suppress(InputError):  # now, while the files are there; a model without one is still of use
            self.generation_config()
            self.tokenizer()
        _SOURCES[model] = self._replace(step=step, config=self.config.with_dtype(dtype))
        if model.source.is_half_trained:
            log.warning("%s is not finished: this is step %d of %d", self.name, step, self.final_step)
        return model


# Not an attribute of the model, where it would be part of the key of every `jit` cache.
_SOURCES = weakref.WeakKeyDictionary[Model, Source]()


def find_source(name: str | os.PathLike[str], step: int | None = None, revision: str | None = None) -> Source:
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"a model must be a run folder or a Hugging Face name, not a {type(name).__name__}")
    run = run_of_checkpoint(name)
    if run:
        named_step = int(Path(name).name)
        if step not in (None, named_step):
            raise InputError(f"{name} is step {named_step}, so it has no step {step}")
        return find_source(run.path, named_step, revision)._replace(name=str(run.checkpoint_path(named_step)))
    published = None if (Path(name).expanduser() / "run.json").exists() else Pretrained.find(name, revision)
    if revision is not None and not (published and published.revision):
        raise InputError(f"{name} is not a name on the Hugging Face Hub, so it has no revisions")
    if published is None:
        return _source_of_a_run(RunFolder.open(name), step)
    if step is not None:
        raise InputError(f"{name} is a published model, which has no steps to choose from")
    return Source(
        name=str(published.source),
        config=RunConfig.parse(published.stored_config.model_dump() | {"size": "cpu", "data": {}, "train": _RECIPE}),
        tokenizer=cache(published.tokenizer),
        load_model=published.load_model,
        weights_digest=published.weights_digest,
        text_files=cache(published.text_files),
        generation_config=cache(published.generation_config),
        max_length=published.description.max_length,
        history=history_of_export(published, str(published.source)),
    )


def find_finished(name: str | os.PathLike[str], step: int | None = None) -> Source:
    """Returns a model to export, fine-tune or retrofit. A run must have done all its steps, unless one is named."""
    source = find_source(name, step)
    if source.final_step is None:
        return source
    source._replace(step=RunFolder(name).latest_step()).check_is_finished()
    # With the step named, no earlier checkpoint stands in for a damaged one.
    return find_source(name, source.final_step)


def _source_of_a_run(run: RunFolder, step: int | None) -> Source:
    config = run.config_at(step).on_any_device()  # the run's own backend may need a device that isn't here

    def load_model(kind: type[LoadedModel], dtype: str | None) -> tuple[LoadedModel, int]:
        model, loaded_step = run.load_model(kind, step)
        if dtype:
            narrow = model.in_dtype(model.weights().items(), dtype)
            model = cast(LoadedModel, kind.abstract(config.with_dtype(dtype))).with_weights(narrow)
        return model, loaded_step

    origin = run.origin()
    data_digests = run.record().data
    tokenizer = cache(run.tokenizer)
    history = None
    if data_digests:
        history = History(str(run.path), run.data_places(), data_digests, tokenizer)
    elif origin:
        history = history_of_export(origin, str(run.path))
    return Source(
        name=str(run.path),
        config=config,
        tokenizer=tokenizer,
        load_model=load_model,
        weights_digest=lambda: run.weights_digest(step),
        text_files=origin.text_files if origin else dict,
        generation_config=cache(origin.generation_config) if origin else dict,
        max_length=run.max_length(step),
        history=history,
        has_own_text=bool(data_digests),
        training_length=config.train.length if data_digests else None,
        final_step=run.final_step() if step is None else None,
    )


@terminal.logs_shown()
def load(
    model: str | os.PathLike[str], *, step: int | None = None, dtype: str | None = None, revision: str | None = None
) -> "LoadedModel":
    """Loads a model with its tokenizer and its config.

    Args:
        model: A run folder, whose latest checkpoint is read; or a Hugging Face checkpoint, by folder or by name.
        step: An earlier checkpoint of a run.
        dtype: `"bfloat16"` or `"float32"`, for both the matrices and the arithmetic. By default the weights are
            float32, and the arithmetic is bfloat16 except on a CPU.
        revision: A branch, tag or commit of a model on the Hub.

    Raises:
        InputError: There is no such model, or it has a part that jaxattn lacks.
        RunError: The checkpoint is damaged.
    """
    return find_source(model, step, revision).load(dtype)


class LoadedModel(Model):
    """What `load` returns: a `Model` that also has a tokenizer and a config, and so can generate text.

    Those two are no part of the pytree, so `jit` compiles once for all models of an architecture. A copy that JAX or
    Flax makes therefore lacks them, and `model.with_weights(copy.weights())` has both.
    """

    @property
    def source(self) -> Source:
        if self not in _SOURCES:
            raise InputError("a copy of a model has no tokenizer or config; use model.with_weights(copy.weights())")
        return _SOURCES[self]

    @property
    def config(self) -> RunConfig:
        """Returns the run's whole config. A published model has jaxattn's defaults for `data` and `train`."""
        return self.source.config

    @property
    def tokenizer(self) -> Tokenizer:
        """Returns the tokenizer, which has `encode(text)` and `decode(ids)`."""
        return self.source.tokenizer()

    def with_weights(self, weights: Weights) -> Self:
        """Returns a copy with other weights, and the same tokenizer and config. They have the names of `weights()`."""
        names = self.weights().keys()
        extra = weights.keys() - names
        if extra:
            raise unknown("weight", min(extra), names)
        missing = names - weights.keys()
        if missing:
            raise InputError(f"the weight {min(missing)} is missing; to change some, pass model.weights() | changed")
        copy = super().with_weights(weights)
        if self in _SOURCES:
            _SOURCES[copy] = _SOURCES[self]
        return copy

    @terminal.logs_shown()
    def save(self, out: str | os.PathLike[str]) -> None:
        """Writes the model as it is now to a run folder, which `load` and every command that takes a model can open.

        The folder has the weights as float32, the config, the tokenizer and what the model was trained on. It has no
        scores and no optimiser state.

        Args:
            out: A new or empty folder.

        Raises:
            InputError: The folder isn't empty, or the model no longer fits its config. The message names the weight.
            RunError: The files can't be written. None is left.
        """
        save_model(self, self.source, out)

    @overload
    def generate(self, prompt: str | Messages, max_tokens: int = ..., **sampling: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str] | list[Messages], max_tokens: int = ..., **sampling: Any) -> list[str]: ...

    def generate(  # type: ignore[misc]
        self,
        prompt: str | Messages | list[str] | list[Messages],
        max_tokens: int = 128,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int = 0,
        stop: str | Sequence[str] = (),
    ) -> str | list[str]:
        """Continues a text or answers a conversation, or a batch of either.

        Args:
            prompt: A text; or messages such as `[{"role": "user", "content": "Why?"}]`, which the model's chat
                template turns into one; or a list of those.
            max_tokens: The most to add to each. An end-of-text token ends one sooner.
            temperature: 0 is greedy. By default 0, or 1 with `top_k` or `top_p`.
            top_k: Sample from this many of the likeliest tokens.
            top_p: Sample from the fewest tokens that have this probability.
            repetition_penalty: Above 1, a token that has occurred is less likely. By default a published model's own.
            seed: The same seed gives the same text.
            stop: A text ends before the first of these strings.

        Returns:
            The new text, without the prompt; for a list of prompts, a list.
        """
        is_batch = _is_batch(prompt)
        prompts = cast(list[str | Messages], prompt if is_batch else [prompt])
        sampling = generation.Sampling.given(
            temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty, seed=seed
        )
        encoded = [self.tokenizer.encode_prompt(each) for each in prompts]
        steps = list(self.stream(encoded, max_tokens, sampling, stop))
        texts = ["".join(step[number][1] for step in steps) for number in range(len(encoded))]
        return texts if is_batch else texts[0]

    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        sampling: generation.Sampling,
        stop: str | Sequence[str] = (),
    ) -> Iterator[list[tuple[int | None, str]]]:
        """Yields each encoded prompt's next token, or None once it has ended, and the text that is now certain."""
        tokenizer = self.tokenizer
        if sampling.repetition_penalty is None:
            sampling = sampling.replace(repetition_penalty=self.source.generation_config().get("repetition_penalty"))
        texts = [UntilStop(tokenizer.decoder(prompt), [stop] if isinstance(stop, str) else stop) for prompt in prompts]
        with kept_on_disk():
            for tokens in generation.generate(
                self, prompts, max_tokens, sampling, stop_tokens=tokenizer.stop_tokens, vocab_size=tokenizer.text_ids
            ):
                yield [text.add(token) for text, token in zip(texts, tokens, strict=True)]
                if all(text.has_ended for text in texts):
                    break
        if any(text.held for text in texts):
            yield [text.add(None) for text in texts]


def _is_batch(prompt: object) -> bool:
    """Says whether it is several prompts, and not one text or one list of messages."""
    if isinstance(prompt, str | Mapping) or not isinstance(prompt, Collection):
        return False
    return not any(isinstance(element, Mapping) for element in prompt)
