"""The same weights, made to read other tokens than they were trained to."""

import functools
import logging
from collections.abc import Callable

from jaxattn.config import kinds
from jaxattn.config.mixers import MixerSettings
from jaxattn.config.model import ModelConfig
from jaxattn.errors import InputError

log = logging.getLogger(__name__)


def with_mask(config: ModelConfig, window: int | None, sink_tokens: int, top_k: int | None) -> ModelConfig:
    """Returns the config under that window or `top_k`. The result has no parameter that `config` lacks."""
    if window and top_k:
        raise InputError("--window takes the indexer's place, so it can't be combined with --top-k")
    if sink_tokens and not window:
        raise InputError("--sink-tokens needs --window: they are the tokens that stay visible beyond it")
    if window:
        to_window = functools.partial(kinds.windowed, window=window, sink_tokens=sink_tokens)
        return _changed(config, to_window, option="--window", need="softmax attention")
    if top_k:
        to_top_k = functools.partial(kinds.with_top_k, top_k=top_k)
        return _changed(config, to_top_k, option="--top-k", need="an indexer")
    return config


def _changed(
    config: ModelConfig, change: Callable[[MixerSettings], MixerSettings | None], option: str, need: str
) -> ModelConfig:
    """Applies `change` to the mixers that can take it. For the others it returns None, and they stay as they are."""
    mixers = [config.mixer(name) for name in config.layers]
    count = sum(change(mixer) is not None for mixer in mixers)
    if not count:
        present = ", ".join(sorted({mixer.kind for mixer in mixers}))
        raise InputError(f"{option} needs a layer with {need} of a built-in kind, and this model has only {present}")
    log.info("%s applies to %d of the %d layers", option, count, len(mixers))
    return config.with_mixers(lambda mixer: change(mixer) or mixer)
