"""An adapter for lm-evaluation-harness. `python -m jaxattn.harness` is its command, with `--model jaxattn`."""

import functools
import itertools
import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import warning_once

from jaxattn.checkpoints.hugging_face.checkpoint import Pretrained
from jaxattn.checkpoints.loading import Source, find_source
from jaxattn.data.store import digest_of
from jaxattn.errors import InputError
from jaxattn.evaluation.continuations import Pair, likelihoods
from jaxattn.evaluation.score import Scorer
from jaxattn.model.devices import Devices
from jaxattn.model.generation import Sampling

__all__ = ["HarnessModel"]

log = logging.getLogger(__name__)

# The log-likelihood of an answer, and whether greedy decoding gives it.
Score = tuple[float, bool]
# The harness's key for its cache, the tokens of a prompt, and those of its answer.
TokenRequest = tuple[tuple[str, str] | None, list[int], list[int]]

_DEFAULT_NEW_TOKENS = 256
_DEFAULT_MAX_LENGTH = 2048
# Tasks pass these options of transformers. At these values they do nothing, so we need not have them.
_NEUTRAL_OPTIONS = {"num_beams": 1, "top_k": 0, "num_return_sequences": 1, "min_p": 0}
# When transformers samples, it takes these from the model's generation_config.json, or else has these values.
_SAMPLING_DEFAULTS = {"top_k": 50, "top_p": 1, "min_p": 0}


@register_model("jaxattn")
class HarnessModel(TemplateLM):
    """One of our models, with the interface that the harness expects.

    Args:
        pretrained: Whatever `jaxattn.load` takes.
        max_length: The most tokens that the model reads at once. By default, the context that it was made for.
        tokenizer: A Hugging Face name or folder, whose tokenizer replaces the model's.
        add_bos_token: False leaves out the tokens that the tokenizer puts around a prompt.
        chat_template_args: Variables of the chat template.
        enable_thinking: One such variable, which reasoning models have.
        think_end_token: An answer is what follows this text, such as `</think>`.
        trust_remote_code: Ignored. The harness passes it on from its datasets, and no model's code is ever run.
        max_batch_size: Ignored. The harness passes it to every model.
        device: Ignored too, since JAX chooses the device.
    """

    def __init__(
        self,
        pretrained: str,
        max_length: int | None = None,
        batch_size: int | str = 1,
        tokenizer: str | None = None,
        revision: str | None = None,
        dtype: str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        add_bos_token: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        trust_remote_code: bool = False,
        **unsupported: Any,
    ) -> None:
        super().__init__()
        if unsupported:
            raise InputError(f"model_args can't have {', '.join(unsupported)}, which jaxattn doesn't support")
        if not isinstance(think_end_token, str | None):
            raise InputError(f"think_end_token can't be {think_end_token!r}; give its text, such as </think>")
        if not str(batch_size).isdigit() or int(batch_size) == 0:
            raise InputError(f"batch_size can't be {batch_size!r}; give a number")
        # The harness parses its arguments, so a name that looks like a number arrives as one.
        revision = None if revision in (None, "main") else str(revision)
        source = find_source(str(pretrained), revision=revision)
        if tokenizer is not None:
            source = _with_tokenizer(source, str(tokenizer))

        self._model = source.load(None if dtype == "auto" else dtype)
        self._tokenizer = self._model.tokenizer
        self.max_length = max_length or source.max_length or max(_DEFAULT_MAX_LENGTH, source.training_length or 0)
        self._add_bos_token = add_bos_token
        self._think_end_token = think_end_token
        self._template_variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_variables["enable_thinking"] = enable_thinking
        self._batch_size = int(batch_size)
        self._scorer = Scorer(self._model, Devices(), self._batch_size, packed=True)

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.start

    @property
    def tokenizer_name(self) -> str:
        """Returns the name under which the harness caches the prompts that `apply_chat_template` has made."""
        return digest_of(repr(self._tokenizer.chat_template), repr(self._template_variables))

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """Returns the template's source, for the harness's record of the evaluation."""
        if isinstance(chat_template, str) and chat_template != "default":
            raise InputError(f"only a model's default chat template can be applied, and not {chat_template!r}")
        template = self._tokenizer.chat_template
        return template.source if chat_template and template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Returns a conversation as a prompt. Without a generation prompt, the answer continues its last message."""
        if add_generation_prompt:
            return self._tokenizer.render_chat(chat_history, generation_prompt=True, **self._template_variables)
        return self._tokenizer.required_chat_template.render_unfinished(chat_history, **self._template_variables)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = self._add_bos_token
        return self._tokenizer.encode(string, start=add_special_tokens is not False)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Returns the tokens of a prompt and of its answer. A token that spans both belongs to the answer.

        The harness's own method leaves such a token out of the answer, which could then cost nothing.
        """
        context_tokens = self.tok_encode(context.rstrip())
        all_tokens = self.tok_encode(context + continuation)
        if all_tokens == context_tokens and not continuation:
            return context_tokens, []
        common_prefix = os.path.commonprefix([context_tokens, all_tokens])  # noqa: RUF071
        prompt_length = min(len(common_prefix), len(all_tokens) - 1)
        prompt = all_tokens[:prompt_length] or [self._tokenizer.start]
        return prompt, all_tokens[prompt_length:]

    def _loglikelihood_tokens(self, requests: Sequence[TokenRequest], disable_tqdm: bool = False) -> list[Score]:
        cache_keys = [cache_key for cache_key, _, _ in requests]
        pairs = [(prompt, answer) for _, prompt, answer in requests]
        lengths = [len(prompt) + len(answer) for prompt, answer in pairs]
        # Longest first, so that a batch holds similar lengths, and one that doesn't fit fails at once.
        order = sorted(range(len(pairs)), key=lambda index: -lengths[index])

        scores: dict[int, Score] = {}
        for batch in itertools.batched(order, self._batch_size):
            batch_scores = self._score([pairs[index] for index in batch])
            for index, score in zip(batch, batch_scores, strict=True):
                scores[index] = score
                self.cache_hook.add_partial("loglikelihood", cache_keys[index], score)
        return [scores[index] for index in range(len(pairs))]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            tokens = self._tokenizer.encode(request.args[0])
            windows = utils.get_rolling_token_windows(tokens, self._tokenizer.start, self.max_length, context_len=1)
            pairs = [utils.make_disjoint_window(window) for window in windows]
            total = sum(log_likelihood for log_likelihood, _ in self._score(pairs))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
            totals.append(total)
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        texts: list[str] = []
        # A request's arguments are its prompt and its options. Only those with the same options can share a batch.
        for options, group in itertools.groupby(requests, key=lambda request: request.args[1]):
            settings = normalize_gen_kwargs(options, _DEFAULT_NEW_TOKENS)
            for batch in itertools.batched(group, self._batch_size):
                prompts = [request.args[0] for request in batch]
                seed = int(np.random.randint(2**31))  # the harness's --seed sets NumPy's global generator
                batch_texts = self._generate(prompts, seed, **settings)
                for request, text in zip(batch, batch_texts, strict=True):
                    self.cache_hook.add_partial("generate_until", request.args, text)
                    texts.append(text)
        return texts

    def _score(self, pairs: list[Pair]) -> list[Score]:
        longest_answer = max((len(answer) for _, answer in pairs), default=0)
        if longest_answer > self.max_length:
            raise InputError(f"an answer has {longest_answer} tokens, more than max_length={self.max_length}")
        # An answer's last token is predicted, but never read.
        pairs = [(self._truncate(prompt, self.max_length + 1 - len(answer)), answer) for prompt, answer in pairs]
        longest_input = max((len(prompt) + len(answer) - 1 for prompt, answer in pairs), default=1)
        # Rounding up to a power of two leaves few lengths to compile.
        power_of_two = 1 << (longest_input - 1).bit_length()
        length = min(power_of_two, self.max_length)
        scores = likelihoods(self._scorer, self._model.weights(), pairs, length)
        return [(score.log_likelihood, score.greedy) for score in scores]

    def _truncate(self, prompt: Sequence[int], length: int) -> Sequence[int]:
        """Returns the prompt's last `length` tokens."""
        if len(prompt) > length:
            warning_once(log, f"a prompt is cut at its start, to fit max_length={self.max_length}")
        return prompt[-length:]

    def _generate(
        self,
        prompts: list[str],
        seed: int,
        until: list[str | None],
        max_gen_toks: int,
        do_sample: bool,
        **options: Any,
    ) -> list[str]:
        """Continues one batch of prompts. The arguments after `seed` have the harness's names."""
        if max_gen_toks >= self.max_length:
            raise InputError(f"max_gen_toks={max_gen_toks} leaves a prompt no room in max_length={self.max_length}")
        if do_sample:
            published = self._model.source.generation_config()
            options = {key: published.get(key, value) for key, value in _SAMPLING_DEFAULTS.items()} | options
        sampling = _parse_sampling(options, do_sample, seed)
        encoded = [self._truncate(self.tok_encode(prompt), self.max_length - max_gen_toks) for prompt in prompts]
        stop_strings = [string for string in until if string]

        steps = list(self._model.stream(encoded, max_gen_toks, sampling, stop_strings))
        answers = []
        for index in range(len(prompts)):
            tokens = [token for token, _ in (step[index] for step in steps) if token is not None]
            text = self._tokenizer.decode(tokens, skip_special_tokens=True)
            answers.append(postprocess_generated_text(text, stop_strings, self._think_end_token))
        return answers


def _with_tokenizer(source: Source, name: str) -> Source:
    checkpoint = Pretrained.find(name)
    if checkpoint is None:
        raise InputError(f"tokenizer={name} is not a Hugging Face name or folder")
    return source._replace(tokenizer=functools.cache(checkpoint.tokenizer))


def _parse_sampling(options: dict[str, Any], do_sample: bool, seed: int) -> Sampling:
    settings = {"temperature": 1 if do_sample else 0}
    for key, value in options.items():
        if value is not None and value != _NEUTRAL_OPTIONS.get(key):
            settings[key] = value
    settings["seed"] = seed
    return Sampling.parse(settings)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
