"""One entry of a config's `mixers`. Its keys are the keywords of the layer's constructor."""

import functools
import inspect
import typing
from typing import Any

import pydantic

from jaxattn.errors import InputError, unknown
from jaxattn.layers.mixer import MIXERS, Mixer
from jaxattn.runtime.schema import Section

# A constructor that names one of these gets it from the model, so they are no keys of its own.
_FROM_THE_MODEL = ("rngs", "dtype", "depth", "layer", "norm_eps")


class MixerSettings(Section):
    """The keys that belong to the config alone. `schema_of` adds a layer's own."""

    kind: str
    mlp: bool = True  # whether an MLP follows this mixer
    canon_taps: pydantic.NonNegativeInt = 0  # of a residual convolution before it; 0 is none
    pre_norms: bool = True  # on what the mixer and its MLP read
    post_norms: bool = False  # on what they add


def read_mixer(name: str, values: dict[str, Any], model: Section) -> MixerSettings:
    """Validates `mixers.NAME`, with the keys that it inherits from the `model` section."""
    if "kind" not in values:
        raise InputError(f"mixers.{name}.kind is missing; the choices: {', '.join(MIXERS)}")
    if str(values["kind"]) not in MIXERS:
        guess = unknown(f"mixers.{name}.kind", str(values["kind"]), MIXERS)
        raise InputError(f"{guess} (a mixer of your own needs --plugin, or in Python, to be defined or imported first)")
    schema = schema_of(MIXERS[values["kind"]])
    inherited = model.model_dump(include=schema.model_fields.keys() - values.keys())
    settings: Any = schema.parse(inherited | values, prefix=f"mixers.{name}.")
    if "window" in inherited and MIXERS[settings.kind].span_key == "window":
        return settings.replace(window=max(1, round(settings.window * settings.window_scale)))
    return settings


def build_mixer(mixer: type[Mixer], settings: MixerSettings, width: int, **from_the_model: Any) -> Mixer:
    values = dict(settings) | from_the_model
    constructor: Any = mixer
    return constructor(width, **{name: values[name] for name in _keywords(mixer) if name in values})


def knows_its_layer(settings: MixerSettings) -> bool:
    return "layer" in _keywords(MIXERS[settings.kind])


def span_of(settings: MixerSettings) -> tuple[str, int] | None:
    """The key that limits how many tokens a query reads, and its value."""
    key = MIXERS[settings.kind].span_key
    return (key, getattr(settings, key)) if key else None


@functools.cache
def schema_of(mixer: type[Mixer]) -> type[MixerSettings]:
    fields: dict[str, Any] = {
        name: (
            Any if each.annotation is each.empty else each.annotation,
            ... if each.default is each.empty else each.default,
        )
        for name, each in _keywords(mixer).items()
        if name not in _FROM_THE_MODEL and (each.annotation is not each.empty or each.default is each.empty)
    }
    for name, (annotation, default) in fields.items():
        if name in MixerSettings.model_fields:
            raise InputError(f"{mixer.__name__} can't have a keyword {name!r}, which is a key of every mixer")
        try:
            pydantic.TypeAdapter(annotation).dump_json(None if default is ... else default, warnings=False)
        except (pydantic.PydanticUserError, ValueError):
            problem = "is a config key, but YAML can't hold its type; give it a default and no annotation"
            raise InputError(f"{mixer.__name__}'s keyword {name!r} {problem}") from None
    if mixer.span_key == "window":
        fields["window_scale"] = pydantic.PositiveFloat, 1.0  # multiplies `model.window`, but not the mixer's own
    return pydantic.create_model(mixer.__name__, __base__=MixerSettings, **fields)


@functools.cache
def _keywords(mixer: type[Mixer]) -> dict[str, inspect.Parameter]:
    """Those after the width. A constructor with `**keywords` also has those of its base class."""
    found: dict[str, inspect.Parameter] = {}
    for constructor in (vars(base)["__init__"] for base in mixer.__mro__[:-1] if "__init__" in vars(base)):
        hints = typing.get_type_hints(constructor, include_extras=True)
        _, *parameters = inspect.signature(constructor).parameters.values()
        if not parameters or parameters[0].kind == parameters[0].KEYWORD_ONLY:
            raise InputError(f"{mixer.__name__}'s constructor must take the width, and then keywords")
        for each in parameters[1:]:
            if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD):
                found.setdefault(each.name, each.replace(annotation=hints.get(each.name, each.empty)))
        if parameters[-1].kind != parameters[-1].VAR_KEYWORD:
            break
    return found
