"""What sets each arm of a comparison apart, in words."""

from collections import Counter
from typing import Any

from jaxattn.config.mixers import MixerSettings, span_of
from jaxattn.config.model import ModelSettings
from jaxattn.config.run import RunConfig
from jaxattn.layers.mixer import MIXERS
from jaxattn.layers.recurrent_mixer import RecurrentMixer

# The keys of `model` that give attention its style. They reach only the mixers whose constructors take them.
_STYLE_KEYS = "qk_norm", "output_gate", "rope_base", "rope_fraction", "rope_scaling"

Values = dict[str, Any]


def differences(configs: dict[str, RunConfig]) -> dict[str, list[str]]:
    """Returns for each arm a line for each of its mixers, then whatever else it doesn't share with all the others."""
    all_models = [config.model.model_dump() for config in configs.values()]
    all_mixers = []
    for config in configs.values():
        all_mixers += [config.mixer(name).model_dump() for name in set(config.pattern)]
    mixer_keys = set().union(*all_mixers)

    lines_by_arm = {}
    for arm, config in configs.items():
        lines = []
        for name, layers in Counter(config.layers).items():
            mixer = config.mixer(name)
            parts = [f"{layers} x {mixer.kind}", *_notable_keys(mixer, all_mixers), *_missing_style(mixer, all_mixers)]
            lines.append(", ".join(parts))
        for key, value in config.model.model_dump().items():
            if key not in mixer_keys and _varies(key, all_models):
                lines.append(f"{key}={value}")
        lines_by_arm[arm] = lines
    return lines_by_arm


def _notable_keys(mixer: MixerSettings, all_mixers: list[Values]) -> list[str]:
    """Returns `key=value` for the mixer's span, the options of its own that it sets, and the keys that vary."""
    notable = mixer.model_dump(exclude_defaults=True).keys() - ModelSettings.model_fields.keys()
    span = span_of(mixer)
    if span is not None:
        notable.add(span[0])
    values = sorted(mixer.model_dump(exclude={"kind"}).items())
    return [f"{key}={value}" for key, value in values if key in notable or _varies(key, all_mixers)]


def _missing_style(mixer: MixerSettings, all_mixers: list[Values]) -> list[str]:
    """Returns a phrase for each part of the style that another mixer got, and for which this one has no keyword."""
    # Nothing says whether a plugin has a softmax, so only the layers that are known to have none are left out.
    if issubclass(MIXERS[mixer.kind], RecurrentMixer):
        return []
    missing = [key for key in _STYLE_KEYS if key not in type(mixer).model_fields]
    return [f"takes no {key}" for key in missing if _is_in_use(key, all_mixers)]


def _is_in_use(style_key: str, all_mixers: list[Values]) -> bool:
    default = ModelSettings.model_fields[style_key].default
    return any(values.get(style_key, default) != default for values in all_mixers)


def _varies(key: str, among: list[Values]) -> bool:
    return len({repr(values[key]) for values in among if key in values}) > 1
