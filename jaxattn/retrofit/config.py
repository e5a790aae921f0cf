"""A retrofit's config: the layers to convert, and a run's `data` and `train` for the phase that trains everything."""

import os
from collections import Counter
from collections.abc import Container
from typing import Any, NamedTuple

from pydantic import NonNegativeInt, PositiveInt

from jaxattn.checkpoints.loading import Source
from jaxattn.config import kinds, presets
from jaxattn.config.conversion import default_spans
from jaxattn.config.mixers import MixerSettings, read_mixer
from jaxattn.config.run import RunConfig
from jaxattn.errors import InputError, unknown
from jaxattn.retrofit.distillation import INDEXER_LEARNING_RATE, WarmUp
from jaxattn.runtime.schema import Section
from jaxattn.runtime.units import listed
from jaxattn.training.starting_points import going_on_from, with_fresh_optimizer

_OF_THE_MASK = ("sink_tokens", "global_every", "cache_positions")
_FOR_INDEXERS = WarmUp(sequences=6, learning_rate=INDEXER_LEARNING_RATE)
_FOR_MIXERS = WarmUp(sequences=64)


class Selection(Section):
    top_k: PositiveInt | None = None  # by default an eighth of train.length
    heads: PositiveInt | None = None
    dim: PositiveInt | None = None
    share: PositiveInt | None = None  # how many layers in a row one indexer chooses for; by default as in the preset


class _Spans(Section):
    window: PositiveInt | None = None
    top_k: PositiveInt | None = None


class _Own(Section):
    indexer: Selection = Selection()
    warm_up: WarmUp = WarmUp()
    full_layers: NonNegativeInt | None = None
    choice_tokens: PositiveInt = 2048  # on which those are chosen
    model: _Spans = _Spans()
    mixers: dict[str, dict[str, Any]] | None = None


class RetrofitConfig(NamedTuple):
    base: RunConfig  # with the model's own layers
    new: dict[int, MixerSettings]  # what each layer that may be converted becomes
    full_layers: int | None  # how many of their `groups` stay as they are
    choice_tokens: int
    warm_up: WarmUp
    trains_everything: bool
    has_text: bool = False  # whether `base.data` is text to read, and not only the model's record of its own

    def run(self, kept: Container[int] = ()) -> RunConfig:
        old = enumerate(map(self.base.mixer, self.base.layers))
        layers = [mixer if layer in kept else self.new.get(layer, mixer) for layer, mixer in old]
        return self.base.with_layers(layers).replace(architecture=None)

    @property
    def distilled_layers(self) -> list[int]:
        """Lists the layers that get new weights. A window has nothing to learn, and nor has an indexer's follower."""
        layers = []
        for layer, new in self.new.items():
            gets_an_indexer = kinds.has_indexer(new) and not dict(new)["choice_from"]
            if gets_an_indexer or not kinds.has_softmax(new):
                layers.append(layer)
        return layers

    @property
    def uses_of_text(self) -> list[str]:
        """Lists the steps of this conversion that read text."""
        uses = {
            "distil the new layers": self.distilled_layers,
            "choose the full_layers": self.full_layers,
            "train the model": self.trains_everything,
        }
        return [use for use, is_needed in uses.items() if is_needed]

    @property
    def groups(self) -> list[list[int]]:
        """Lists the layers that may be converted. Those that share something can only be kept or converted together."""
        groups = [set(group) for group in self.run().sharing_groups]
        for before in self.base.sharing_groups:
            touched = [group for group in groups if group.intersection(before)]
            groups = [group for group in groups if group not in touched] + [set[int]().union(*touched)]
        return sorted(sorted(group & self.new.keys()) for group in groups if group & self.new.keys())


def read_retrofit(
    source: Source,
    data: str | os.PathLike[str] | None,
    overrides: presets.Overrides = None,
    to: str = "dsa",
    defaults: presets.Tree | None = None,
) -> RetrofitConfig:
    """Reads the overrides. If they give `train` a budget, everything is trained after the new layers."""
    changes = presets.merged([{"data.source": data} if data else {}, *presets.in_order(overrides)])
    own = _Own.parse({key: changes.pop(key) for key in _Own.model_fields if key in changes})
    for key in changes:
        if key not in ("data", "train"):
            raise unknown("section", key, ["data", "train", *_Own.model_fields])
    train_changes = {key: changes[key] for key in changes if key != "data"}
    base = RunConfig.parse(with_fresh_optimizer(source, source.config.data.model_dump(), train_changes, defaults))
    has_budget = presets.sets_a_budget(changes)
    new = _converted(base, to, own)
    if not new and not (has_budget and any(kinds.has_indexer(base.mixer(name)) for name in base.pattern)):
        raise InputError(_why_none(base, to, own))
    usual = _FOR_INDEXERS if all(map(kinds.has_softmax, new.values())) else _FOR_MIXERS
    warm_up = usual.replace(**own.warm_up.model_dump(exclude_none=True))
    config = RetrofitConfig(base, new, own.full_layers, own.choice_tokens, warm_up, has_budget)
    if own.full_layers is not None and own.full_layers >= len(config.groups):
        sharing = "" if len(config.groups) == len(new) else ", since those that share count as one"
        raise InputError(
            f"full_layers={own.full_layers} would keep all of the {len(new)} layers that can be converted{sharing}"
        )
    # Text that nothing reads is still taken if the user describes it, since it becomes the new run's own.
    describes_text = presets.section(changes, "data").keys() - {"cache_dir"}
    if not (config.uses_of_text or describes_text):
        return config
    if not (source.has_own_text or describes_text):
        raise InputError(
            f"{source.name} has no training text of its own; name some with --data, to {listed(config.uses_of_text)}"
        )
    return config._replace(base=RunConfig.parse(going_on_from(source, changes, defaults)), has_text=True)


def _converted(base: RunConfig, to: str, own: _Own) -> dict[int, MixerSettings]:
    """The preset's pattern says which layers stay full, unless `full_layers` leaves that to measurement."""
    preset = presets.preset("architecture", to)
    for name in (own.mixers or {}).keys() - preset["mixers"].keys():
        raise unknown(f"mixer of {to}", name, preset["mixers"])
    size = base.model.replace(**default_spans(base) | own.model.model_dump(exclude_none=True))
    mixers = {
        name: read_mixer(name, keys, size) for name, keys in presets.merge(preset["mixers"], own.mixers or {}).items()
    }
    pattern = [mixers[name] for name in preset["pattern"]]
    if any(dict(mixer).get("kv_from") for mixer in pattern):
        raise InputError(f"--to {to} shares keys and values between layers, which a conversion can't bring about")
    if own.full_layers is not None:
        pattern = [each for each in pattern if not _is_full(each)] or pattern
    # A follower can't outlast its owner, so it goes the same way.
    first_of_group = {layer: group[0] for group in base.sharing_groups for layer in group}
    converted = {}
    for layer, old in enumerate(map(base.mixer, base.layers)):
        if not kinds.has_softmax(old):
            continue
        new = _in_place_of(old, pattern[first_of_group[layer] % len(pattern)], _top_k(base, own), own.indexer)
        if new is not None and new != old:
            converted[layer] = new
    return _with_followers(base, converted, own.indexer.share or _layers_for_an_indexer(pattern))


def _layers_for_an_indexer(pattern: list[MixerSettings]) -> int:
    indexed = [mixer for mixer in pattern if kinds.has_indexer(mixer)]
    owners = [mixer for mixer in indexed if not dict(mixer)["choice_from"]]
    return len(indexed) // len(owners) if owners else 1


def _with_followers(base: RunConfig, converted: dict[int, MixerSettings], share: int) -> dict[int, MixerSettings]:
    """Returns the layers with one indexer for every `share` of them that were alike. The first has it."""
    indexed_so_far = Counter[str]()
    with_followers = dict(converted)
    for layer, new in converted.items():
        name = base.layers[layer]
        if kinds.has_indexer(new):
            if indexed_so_far[name] % share:
                with_followers[layer] = new.replace(choice_from=name)
            indexed_so_far[name] += 1
    return with_followers


def _is_full(mixer: MixerSettings) -> bool:
    return kinds.has_softmax(mixer) and kinds.dense(mixer) == mixer


def _top_k(base: RunConfig, own: _Own) -> int:
    return own.indexer.top_k or own.model.top_k or max(base.train.length // 8, 1)


def _in_place_of(old: MixerSettings, wanted: MixerSettings, top_k: int, indexer: Selection) -> MixerSettings | None:
    """Attention keeps the model's own style, and takes only the preset's mask. No window is widened."""
    keys = dict(wanted)
    if not kinds.has_softmax(wanted):
        return wanted.replace(**kinds.of_the_block(old))
    if kinds.has_indexer(wanted):
        block = keys.get("block", 1)
        return kinds.indexed(old, top_k, block, index_heads=indexer.heads, index_dim=indexer.dim, index_norm=True)
    if _is_full(wanted) or dict(old).get("window", keys["window"] + 1) <= keys["window"]:
        return None
    windowed = kinds.windowed(old, keys["window"])
    return windowed and windowed.replace(**{key: keys[key] for key in _OF_THE_MASK})


def _why_none(base: RunConfig, to: str, own: _Own) -> str:
    if not any(each["kind"].endswith("dsa") for each in presets.preset("architecture", to)["mixers"].values()):
        return f"--to {to} changes no layer of this model: only attention that reads more than it does is converted"
    if any(kinds.has_indexer(base.mixer(name)) for name in base.pattern):
        return "the model has its indexers already; for a sparse phase, set train.steps"
    return (
        "no layer can take an indexer: that needs full attention, or a plain window wider than "
        f"indexer.top_k={_top_k(base, own)}"
    )
