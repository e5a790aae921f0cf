"""The part of a config that describes the model."""

from collections.abc import Callable
from typing import Any, Self

from pydantic import Field, field_serializer, model_validator

from jaxattn.errors import InputError, unknown
from jaxattn.layers.mixer import MixerConfig, mixer_config
from jaxattn.layers.size import Size
from jaxattn.schema import Section


class ModelConfig(Section):
    """A size, some named mixers, and a pattern of their names that repeats over the depth."""

    model: Size
    mixers: dict[str, dict[str, Any]] = Field(min_length=1)
    pattern: list[str] = Field(min_length=1)

    def mixer(self, name: str) -> MixerConfig:
        return mixer_config(name, self.mixers[name], self.model)

    @property
    def layers(self) -> list[str]:
        return [self.pattern[index % len(self.pattern)] for index in range(self.model.depth)]

    @property
    def spans(self) -> list[tuple[str, int]]:
        """Each window or `top_k` in use."""
        return sorted({span for name in set(self.pattern) if (span := self.mixer(name).span)})

    def on_any_device(self) -> Self:
        """The same model, with every backend left to `auto`."""
        mixers = {name: {key: own[key] for key in own if key != "backend"} for name, own in self.mixers.items()}
        return self.replace(model=self.model.replace(backend="auto"), mixers=mixers)

    def with_mixers(self, change: Callable[[MixerConfig], MixerConfig]) -> Self:
        return self.replace(mixers={name: change(self.mixer(name)).model_dump() for name in self.mixers})

    @model_validator(mode="after")
    def _every_mixer_is_valid_and_placed(self) -> Self:
        for name in self.pattern:
            if name not in self.mixers:
                raise unknown("mixer in pattern", name, self.mixers)
        for name, values in self.mixers.items():
            if name not in self.pattern and "kind" not in values:
                raise unknown("mixer", name, self.pattern)
            self.mixer(name)
        needed = max(map(self.pattern.index, self.pattern)) + 1
        if self.model.depth < needed:
            left_out = self.pattern[needed - 1]
            raise InputError(f"model.depth={self.model.depth} leaves out the {left_out!r} mixer; the least is {needed}")
        return self

    @field_serializer("mixers")
    def _with_defaults(self, mixers: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """A stored config spells out defaults, which may change, and leaves out what is inherited."""
        return {
            name: self.mixer(name).model_dump(exclude=Size.model_fields.keys() - values.keys())
            for name, values in mixers.items()
        }
