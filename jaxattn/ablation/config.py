"""An ablation's config: the keys of a run, which all arms share, plus `arms` and `faithful`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat, field_validator

from jaxattn import presets
from jaxattn.errors import InputError, unknown
from jaxattn.schema import Section
from jaxattn.training.config import RunConfig


class Arm(Section):
    """What may set an arm apart. The data, the budget and the seed can't."""

    architecture: str | None = None
    model: dict[str, Any] | None = None
    mixers: dict[str, Any] | None = None
    pattern: list[str] | None = None
    learning_rate: PositiveFloat | None = None


class Comparison(Section):
    arms: dict[str, Any] = Field(min_length=1)
    faithful: bool = False

    @field_validator("arms")
    @classmethod
    def _are_folder_names(cls, arms: dict[str, Any]) -> dict[str, Any]:
        for name in arms:
            if not re.fullmatch(r"\w[\w.+ -]*", name) or name in ("results.json", "report.html"):
                raise ValueError(f"{name!r} can't name a run folder; use letters, digits, '-' and '_'")
        return arms


def read_arms(config: str, overrides: Sequence[str] = ()) -> dict[str, RunConfig]:
    """Each arm's config, from an ablation's name or a YAML file, and `key=value` overrides."""
    base = presets.read_yaml(Path(config)) if presets.names_a_file(config) else presets.preset("ablation", config)
    changes = presets.parse_overrides(overrides)
    # A list chooses the arms anew, while a mapping changes or adds to them.
    chosen = _as_mapping(base.get("arms", {}))
    if isinstance(changes.get("arms"), list | str):
        chosen = {name: chosen.get(name) for name in _as_mapping(changes.pop("arms"))}
    shared = presets.layered(base | {"arms": chosen}, changes)

    for key in shared:
        if key in ("architecture", "pattern", "mixers"):
            raise InputError(f"{key} belongs to one arm of an ablation; did you mean 'arms.NAME.{key}'?")
        if key not in RunConfig.model_fields | Comparison.model_fields:
            raise unknown("key", str(key), [*RunConfig.dotted_keys(), *Comparison.dotted_keys()])
    comparison = Comparison.parse({key: shared.pop(key) for key in Comparison.model_fields if key in shared})

    arms = {}
    for name, values in comparison.arms.items():
        own = Arm.parse(values or {}, prefix=f"arms.{name}.").model_dump(exclude_none=True)
        if "learning_rate" in own:
            own["train"] = {"learning_rate": own.pop("learning_rate")}
        if "pattern" not in own or name in presets.preset_names("architecture"):
            own.setdefault("architecture", name)
        try:
            arms[name] = RunConfig.parse(
                presets.with_presets(presets.layered(shared, own), faithful=comparison.faithful)
            )
        except InputError as error:
            raise InputError(f"arm {name!r}: {error}") from None
    return arms


def _as_mapping(arms: Any) -> Any:
    """A list of architectures is short for arms named after them."""
    names = arms.split(",") if isinstance(arms, str) else arms
    if not isinstance(names, list):
        return names
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise InputError(f"arms can't be {arms!r}; list distinct architectures, or map each arm's name to its settings")
    return dict.fromkeys(names)
