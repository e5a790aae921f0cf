"""An adapter for lm-evaluation-harness. `python -m jaxattn.harness` is its command, with `--model jaxattn`."""

import functools
import itertools
import logging
import os
from collections.abc import Sequence
from typing import Any

from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import warning_once

from jaxattn.checkpoints.hugging_face.checkpoint import Pretrained
from jaxattn.checkpoints.loading import find_source
from jaxattn.errors import InputError
from jaxattn.evaluation.continuations import Pair, likelihoods
from jaxattn.evaluation.score import Scorer
from jaxattn.model.devices import Devices
from jaxattn.model.generation import Sampling

__all__ = ["HarnessModel"]

log = logging.getLogger(__name__)

_NEW_TOKENS, _USUAL_LENGTH = 256, 2048
_IDLE = {"num_beams": 1, "top_k": 0, "repetition_penalty": 1, "num_return_sequences": 1, "min_p": 0}  # these do nothing


@register_model("jaxattn")
class HarnessModel(TemplateLM):
    """`pretrained` is whatever `jaxattn.load` takes. The model reads at most `max_length` tokens at once."""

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
    ) -> None:
        """The harness passes the last two to every model. JAX chooses the device."""
        super().__init__()
        if not str(batch_size).isdigit() or not int(batch_size):
            raise InputError(f"batch_size can't be {batch_size!r}; give a number")
        source = find_source(str(pretrained), revision=None if revision in (None, "main") else str(revision))
        if tokenizer is not None:
            if (other := Pretrained.find(str(tokenizer))) is None:
                raise InputError(f"tokenizer={tokenizer} is not a Hugging Face name or folder")
            source = source._replace(tokenizer=functools.cache(other.tokenizer))
        self._model = source.load(None if dtype == "auto" else dtype)
        self._tokenizer, self.max_length = self._model.tokenizer, max_length or source.max_length or _USUAL_LENGTH
        self._batch, self._scorer = int(batch_size), Scorer(self._model, Devices(), int(batch_size), packed=True)

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._tokenizer.encode(string, start=add_special_tokens is not False)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The harness leaves out of an answer what merges with its context's last token, so that would cost nothing."""
        prompt, whole = self.tok_encode(context.rstrip()), self.tok_encode(context + continuation)
        if whole == prompt and not continuation:
            return prompt, []
        shared = min(len(os.path.commonprefix([prompt, whole])), len(whole) - 1)  # noqa: RUF071
        return whole[:shared] or [self._tokenizer.start], whole[shared:]

    def _loglikelihood_tokens(self, requests: Sequence[tuple], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        found: dict[int, tuple[float, bool]] = {}
        # Longest first, so that a batch holds similar lengths, and one that doesn't fit fails at once.
        order = sorted(range(len(requests)), key=lambda number: -sum(map(len, requests[number][1:])))
        for some in itertools.batched(order, self._batch):
            found |= zip(some, self._scores([requests[number][1:] for number in some]), strict=True)
            for number in some:
                self.cache_hook.add_partial("loglikelihood", requests[number][0], found[number])
        return [found[number] for number in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            tokens = self._tokenizer.encode(request.args[0])
            rolling = utils.get_rolling_token_windows(tokens, self._tokenizer.start, self.max_length, context_len=1)
            totals.append(sum(score for score, _ in self._scores(list(map(utils.make_disjoint_window, rolling)))))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        texts: list[str] = []
        for options, same in itertools.groupby(requests, lambda request: request.args[1]):
            settings = normalize_gen_kwargs(options, _NEW_TOKENS)
            for some in itertools.batched(same, self._batch):
                texts += (new := self._generate([request.args[0] for request in some], len(texts), **settings))
                for request, text in zip(some, new, strict=True):
                    self.cache_hook.add_partial("generate_until", request.args, text)
        return texts

    def _scores(self, pairs: list[Pair]) -> list[Any]:
        if (longest := max((len(answer) for _, answer in pairs), default=0)) > self.max_length:
            raise InputError(f"an answer has {longest} tokens, more than max_length={self.max_length}")
        cut = [(self._last(prompt, self.max_length + 1 - len(answer)), answer) for prompt, answer in pairs]
        needed = max((len(prompt) + len(answer) - 1 for prompt, answer in cut), default=1)
        length = min(1 << (needed - 1).bit_length(), self.max_length)  # so that few lengths are compiled
        return [tuple(each) for each in likelihoods(self._scorer, self._model.weights(), cut, length)]

    def _last(self, prompt: Sequence[int], count: int) -> Sequence[int]:
        if len(prompt) > count:
            warning_once(log, f"a prompt is cut at its start, to fit max_length={self.max_length}")
        return prompt[-count:]

    def _generate(
        self,
        prompts: list[str],
        seed: int,
        until: list[str | None],
        max_gen_toks: int,
        do_sample: bool,
        **sampling: Any,
    ) -> list[str]:
        if max_gen_toks >= self.max_length:
            raise InputError(f"max_gen_toks={max_gen_toks} leaves a prompt no room in max_length={self.max_length}")
        sampling = {key: value for key, value in sampling.items() if value is not None and value != _IDLE.get(key)}
        chosen = Sampling.parse({"temperature": int(do_sample)} | sampling | {"seed": seed})
        encoded = [self._last(self.tok_encode(prompt), self.max_length - max_gen_toks) for prompt in prompts]
        steps = list(self._model.stream(encoded, max_gen_toks, chosen, list(filter(None, until))))
        return ["".join(step[number][1] for step in steps) for number in range(len(prompts))]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
