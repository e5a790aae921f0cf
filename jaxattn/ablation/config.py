"""An ablation's config: the keys of a run, which all arms share, plus those of `Protocol`."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, field_validator

from jaxattn.ablation import grid
from jaxattn.ablation.recipe import PROTOCOL, for_recall, recipe, whole_depth
from jaxattn.config import presets
from jaxattn.config.mixers import schema_of, span_of
from jaxattn.config.run import BUDGETS, RunConfig, read_run_config
from jaxattn.config.stages import OF_MEMORY
from jaxattn.errors import InputError, unknown
from jaxattn.layers.mixer import MIXERS
from jaxattn.runtime.schema import Section
from jaxattn.tasks import TASKS

_MIXING = ("architecture", "pattern", "mixers")
_NOT_IN_A_GRID = {"train.seed": "seeds", "train.learning_rate": "learning_rates", "architecture": "arms"}
_BUDGETS = {f"train.{key}" for key in BUDGETS}

LearningRates = Annotated[
    list[PositiveFloat], BeforeValidator(grid.as_list), Field(min_length=1), AfterValidator(lambda x: sorted(set(x)))
]


class ArmSettings(Section):
    """What may set an arm apart. The data, the budget and the seeds can't."""

    architecture: str | None = None
    model: dict[str, Any] | None = None
    mixers: dict[str, Any] | None = None
    pattern: list[str] | None = None
    train: dict[str, Any] | None = None  # only the ways to save memory
    learning_rates: LearningRates | None = None
    grid: dict[str, Any] | None = None


class Protocol(Section):
    arms: dict[str, Any] = Field(min_length=1)
    faithful: bool = False
    recall: bool | dict[str, Any] = False  # a mapping also changes its `model`, `data` or `train`
    learning_rates: LearningRates | None = None
    seeds: int = Field(1, ge=1, le=1000)
    grid: dict[str, Any] | None = None
    max_passes: PositiveFloat | None = 16  # over the training text; beyond that, a model learns it by heart
    serving_length: PositiveInt = 131_072

    @field_validator("arms")
    @classmethod
    def _are_folder_names(cls, arms: dict[str, Any]) -> dict[str, Any]:
        for name in arms:
            if not re.fullmatch(r"\w[\w.:+ -]*", name):
                raise ValueError(f"{name!r} can't name a run folder; use letters, digits, '-' and '_'")
        return arms


class Arm(NamedTuple):
    name: str
    config: RunConfig
    learning_rates: list[float]  # in rising order
    own_keys: frozenset[str] = frozenset()  # those that it, or a grid, sets


class Comparison(NamedTuple):
    """Arms that share their data, size and budget, and so can be ranked."""

    setting: grid.Point  # what sets it apart from the ablation's other comparisons
    arms: list[Arm]
    reference: RunConfig  # the size's own full-attention model, whose parameters the arms are given
    is_recall: bool = False  # then it tests the arms of the comparison before it


class AblationConfig(NamedTuple):
    protocol: Protocol
    comparisons: list[Comparison]
    given: set[str]  # the keys that no preset has set
    version: int  # of the protocol

    @property
    def run_configs(self) -> list[RunConfig]:
        return [arm.config for comparison in self.comparisons for arm in comparison.arms]


def is_ablation(config: presets.Config) -> bool:
    tree = presets.own_tree(config)
    return config in presets.preset_names("ablation") if tree is None else "arms" in tree


def read_ablation(
    config: presets.Config, overrides: presets.Overrides = None, version: int = PROTOCOL
) -> AblationConfig:
    """From an ablation's name, a YAML file or a dict."""
    if (base := presets.own_tree(config)) is None:
        base = presets.preset("ablation", config)
        base = presets.shipped(f"ablations/protocol-{version}/{config}") or base
        if str(_section(presets.merged(overrides), "data").get("source")) in TASKS:
            base.get("data", {}).pop("tokenizer", None)  # a task has its own
    shared, trees = presets.merge(recipe(version), base), presets.in_order(overrides)
    shared = _overridden(shared, presets.merged([tree for tree in trees if "arms" not in tree]))
    for tree in trees:  # one at a time, since merging a list of arms with an arm's settings would lose one of the two
        shared = _overridden(shared, tree) if "arms" in tree else shared
    for key in shared:
        if key in _MIXING:
            raise InputError(f"{key} belongs to one arm of an ablation; did you mean 'arms.NAME.{key}'?")
        if key not in RunConfig.model_fields | Protocol.model_fields:
            raise unknown("key", str(key), [*RunConfig.dotted_keys(), *Protocol.dotted_keys()])
    protocol = Protocol.parse({key: shared.pop(key) for key in Protocol.model_fields if key in shared})

    axes = _read_grid(protocol.grid, "grid.")
    of_arms = {key: values for key, values in axes.items() if _changes_the_mixing(key)}
    comparisons, used = [], set[str]()
    for point in grid.points({key: axes[key] for key in axes if key not in of_arms}):
        tree = presets.layered(shared, presets.nested(point))
        tree = _completed(tree, protocol, of_arms) if version > 1 else _as_at_first(tree, protocol)
        variants = [each for name in protocol.arms for each in _variants(name, protocol, tree, of_arms, version)]
        arms, used = [arm for _, arm in variants], used.union(*(varied for varied, _ in variants))
        reference = read_run_config(tree) if version > 1 else arms[0].config
        comparisons.append(Comparison(grid.as_validated(point, arms[0].config.flat()), arms, reference))
        if protocol.recall and arms[0].config.data.source not in TASKS:
            comparisons.append(_recall(comparisons[-1], {} if protocol.recall is True else protocol.recall))
    for key in of_arms.keys() - used:
        raise InputError(f"grid.{key} changes no arm: none has a mixer that takes its value from {key}")
    return AblationConfig(protocol, comparisons, {key for key, _ in presets.dotted(shared)} | axes.keys(), version)


def _section(tree: presets.Tree, key: str) -> presets.Tree:
    return tree[key] if isinstance(tree.get(key), dict) else {}


def _completed(shared: presets.Tree, protocol: Protocol, axes: grid.Grid) -> presets.Tree:
    """With the depth, and the window beyond which context counts as far, unless the user has set them."""
    arms = [arm for name in protocol.arms for _, arm in _variants(name, protocol, shared, axes)]
    size, free = read_run_config(shared).model, [arm for arm in arms if "model.depth" not in arm.own_keys]
    defaults: presets.Tree = {"train": {"far_context": size.window}}
    if "depth" not in _section(shared, "model"):
        defaults["model"] = {"depth": whole_depth(size.depth, {arm.name: arm.config for arm in free})}
    return presets.merge(defaults, shared)


def _as_at_first(shared: presets.Tree, protocol: Protocol) -> presets.Tree:
    """One held-out source served as both, which is harmless where nothing is chosen on it."""
    data = _section(shared, "data")
    is_swept = protocol.learning_rates or any("learning_rates" in (arm or {}) for arm in protocol.arms.values())
    if is_swept or bool(data.get("validation")) == bool(data.get("test")):
        return shared
    return shared | {"data": data | dict.fromkeys(("validation", "test"), data.get("validation") or data.get("test"))}


def _recall(text: Comparison, changes: presets.Tree) -> Comparison:
    configs = [for_recall(arm.config, arm.own_keys, changes) for arm in text.arms]
    arms = [
        arm._replace(
            config=config, learning_rates=[config.train.learning_rate], own_keys=arm.own_keys - {"model.depth"}
        )
        for arm, config in zip(text.arms, configs, strict=True)
    ]
    return Comparison(text.setting, arms, for_recall(text.reference, frozenset(), changes), is_recall=True)


def _overridden(base: presets.Tree, changes: presets.Tree) -> presets.Tree:
    # A list chooses the arms anew, while a mapping changes or adds to them.
    arms = _as_mapping(base.get("arms") or {})
    if isinstance(changes.get("arms"), list | str):
        known = arms if isinstance(arms, dict) else {}
        arms = {name: known.get(name) for name in _as_mapping(changes.pop("arms"))}
    base = base | {"arms": arms}
    # One value for a key ends the file's search over it.
    fixed = {key for key, _ in presets.dotted(changes)}
    fixed |= _BUDGETS if fixed & _BUDGETS else set()
    if "train.learning_rate" in fixed:
        base.pop("learning_rates", None)
    if "grid" in changes and changes["grid"] is None:
        base.pop("grid", None)
    if isinstance(base.get("grid"), dict):
        base["grid"] = {key: values for key, values in presets.dotted(base["grid"]) if key not in fixed}
    return presets.layered(base, changes)


def _as_mapping(arms: Any) -> Any:
    """A list of architectures is short for arms named after them."""
    names = grid.as_list(arms)
    if not isinstance(names, list):
        return names
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise InputError(f"arms can't be {arms!r}; list distinct architectures, or map each arm's name to its settings")
    return dict.fromkeys(names)


def _read_grid(tree: dict[str, Any] | None, prefix: str) -> grid.Grid:
    axes = grid.read_grid(tree or {}, prefix)
    for key in axes.keys() & _NOT_IN_A_GRID:
        raise InputError(f"{prefix}{key} can't be in a grid; use {_NOT_IN_A_GRID[key]!r}")
    return axes


def _changes_the_mixing(key: str) -> bool:
    section, _, rest = key.partition(".")
    inherited = section == "model" and any(rest in schema_of(mixer).model_fields for mixer in MIXERS.values())
    return inherited or section in _MIXING


def _variants(
    name: str, protocol: Protocol, shared: presets.Tree, axes: grid.Grid, version: int = PROTOCOL
) -> Iterator[tuple[grid.Point, Arm]]:
    """An arm at each point of its own grid, and of those shared keys that bear on it."""
    settings = ArmSettings.parse(protocol.arms[name] or {}, prefix=f"arms.{name}.")
    own = settings.model_dump(exclude_none=True, exclude={"learning_rates", "grid"})
    own_axes = _read_grid(settings.grid, f"arms.{name}.grid.")
    for key in own_axes:
        if key.partition(".")[0] not in ("model", *_MIXING):
            raise InputError(f"arms.{name}.grid can't vary {key}, which arms share; did you mean 'grid.{key}'?")
    own_keys = {
        key for point in grid.points(own_axes) for key, _ in presets.dotted(presets.merge(own, presets.nested(point)))
    }
    for key in own.get("train", {}).keys() - set(OF_MEMORY):
        raise InputError(f"arms.{name} can't set train.{key}, which arms share, but only {', '.join(OF_MEMORY)}")
    if "model.mlp_width" in own_keys:
        raise InputError(
            f"arms.{name} can't set model.mlp_width, by which the arms' parameters are matched; "
            "to compare sizes, use grid.model.mlp_width"
        )
    if "pattern" not in own | own_axes or name in presets.preset_names("architecture"):
        own.setdefault("architecture", name)

    def config_at(point: grid.Point) -> RunConfig:
        try:
            tree = presets.layered(shared, own, presets.nested(point))
            earlier = f"ablations/protocol-{version}/architectures"
            config = RunConfig.parse(presets.with_presets(tree, faithful=protocol.faithful, earlier=earlier))
            return config.replace(
                stages=[each.replace(train=each.train | own.get("train", {})) for each in config.stages]
            )
        except InputError as error:
            raise InputError(f"arm {name!r}: {error}") from None

    in_grid = _read_grid(protocol.grid, "grid.").keys()
    axes = {key: values for key, values in axes.items() if key not in dict(presets.dotted(own))}
    if axes:
        first = config_at(grid.points(axes | own_axes)[0])
        inherited = {
            f"model.{key}"
            for mixer in first.pattern
            for key in type(first.mixer(mixer)).model_fields.keys() - first.mixers[mixer].keys()
        }
        axes = {key: values for key, values in axes.items() if key in inherited or not key.startswith("model.")}
    for point in grid.points(axes | own_axes):
        config = config_at(point)
        for key in (key for key in ("continue_from", "start_from") if getattr(config.train, key)):
            raise InputError(f"train.{key} can't be set in an ablation, whose arms all start from scratch")
        varied = grid.label(grid.as_validated(point, config.flat()) | _real_windows(config, point))
        learning_rates = settings.learning_rates or protocol.learning_rates or [config.train.learning_rate]
        yield (
            point,
            Arm(f"{name} ({varied})" if varied else name, config, learning_rates, frozenset(own_keys | in_grid)),
        )


def _real_windows(config: RunConfig, point: grid.Point) -> grid.Point:
    """A preset may scale the window that a grid sets."""
    inheriting = [config.mixer(name) for name in config.pattern if "window" not in config.mixers[name]]
    sizes = sorted({span[1] for span in map(span_of, inheriting) if span and span[0] == "window"})
    is_varied = "model.window" in dict(presets.dotted(presets.nested(point)))
    return {"model.window": sizes} if is_varied and sizes else {}
