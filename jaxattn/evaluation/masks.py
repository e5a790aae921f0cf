"""The same weights, made to read other tokens than they were trained to."""

import logging
from collections.abc import Callable

from jaxattn.errors import InputError
from jaxattn.layers.mixer import MixerConfig
from jaxattn.model_config import ModelConfig

log = logging.getLogger(__name__)


def with_mask(config: ModelConfig, window: int | None, sink_tokens: int, top_k: int | None) -> ModelConfig:
    """The result has no parameter that `config` lacks."""
    if window and top_k:
        raise InputError("--window takes the indexer's place, so it can't be combined with --top-k")
    if sink_tokens and not window:
        raise InputError("--sink-tokens needs --window: they are the tokens that stay visible beyond it")
    if window:
        return _changed(config, lambda mixer: mixer.windowed(window, sink_tokens), "--window", "softmax attention")
    if top_k:
        return _changed(config, lambda mixer: _with_top_k(mixer, top_k), "--top-k", "an indexer")
    return config


def _with_top_k(mixer: MixerConfig, top_k: int) -> MixerConfig | None:
    return mixer.replace(top_k=top_k) if mixer.span and mixer.span[0] == "top_k" else None


def _changed(
    config: ModelConfig, change: Callable[[MixerConfig], MixerConfig | None], option: str, need: str
) -> ModelConfig:
    mixers = [config.mixer(name) for name in config.layers]
    if not (count := sum(change(mixer) is not None for mixer in mixers)):
        kinds = ", ".join(sorted({mixer.kind for mixer in mixers}))
        raise InputError(f"{option} needs a layer with {need} of a built-in kind, and this model has only {kinds}")
    log.info("%s applies to %d of the %d layers", option, count, len(mixers))
    return config.with_mixers(lambda mixer: change(mixer) or mixer)
