"""One entry of a run's `stages`: a share of the budget, and the keys that differ while it is spent."""

from typing import Any, Self

from pydantic import Field, model_validator

from jaxattn.config import presets
from jaxattn.config.data import READING_KEYS, STANDARD_LIBRARY
from jaxattn.config.model import ROPE_KEYS
from jaxattn.config.train import MEMORY_KEYS
from jaxattn.runtime.schema import Section

_KEYS = {
    "train": ("length", "batch", *MEMORY_KEYS),
    "model": ROPE_KEYS,
    "data": ("source", "mix", "task", *READING_KEYS),
}


class StageSettings(Section):
    share: float = Field(gt=0, le=1)
    train: dict[str, Any] = Field({})
    model: dict[str, Any] = Field({})
    data: dict[str, Any] = Field({})

    @model_validator(mode="after")
    def _changes_only_what_it_may(self) -> Self:
        for section, allowed in _KEYS.items():
            for key in getattr(self, section):
                if key not in allowed:
                    raise ValueError(f"a stage can't set {section}.{key}, only {', '.join(allowed)}")
        return self

    @property
    def changes(self) -> presets.Tree:
        return {section: getattr(self, section) for section in _KEYS}

    def laid_over(self, run: presets.Tree) -> presets.Tree:
        """Returns the run's config with this stage's keys. A source replaces the run's mix, and a mix its source."""
        data = dict(run["data"])
        if "source" in self.data:
            data["mix"] = None
        elif "mix" in self.data:
            data["source"] = STANDARD_LIBRARY
        return with_rope(presets.merge(run | {"data": data}, {"train": self.train, "data": self.data}), self.model)


def with_rope(config: presets.Tree, rope: presets.Tree) -> presets.Tree:
    """The new settings hold for every layer, even one that had its own. A layer without RoPE stays without."""

    def without(mixer: presets.Tree) -> presets.Tree:
        return mixer if mixer.get("rope_fraction") == 0 else {key: mixer[key] for key in mixer if key not in rope}

    mixers = {name: without(mixer) for name, mixer in config["mixers"].items()}
    return config | {"model": config["model"] | rope, "mixers": mixers}
