"""Finds a `config.json` for one of our models. Each family proposes one, which is read back and held against it."""

import re
from typing import Any, NamedTuple

from flax import nnx

from jaxattn.checkpoints.hugging_face.config_json import Tree
from jaxattn.checkpoints.hugging_face.families import EXPORT_ORDER, FAMILIES, Description, describe
from jaxattn.checkpoints.hugging_face.rope_parameters import write_rope
from jaxattn.config.model import ModelConfig
from jaxattn.errors import InputError
from jaxattn.layers.mask import Mask
from jaxattn.layers.roles import dotted
from jaxattn.layers.rope import Rope
from jaxattn.model.decoder import Model

# All that decides a model's output beside the values of its weights, by dotted path.
Traits = dict[str, Any]

# Attributes of modules that have no bearing on their output.
_IRRELEVANT = {"backend", "dtype", "param_dtype", "decay_init", "offset", "precision", "in_features", "out_features"}
_IRRELEVANT |= {"shares_as"}  # a name of the config's own choosing
_MOST_LISTED_DIFFERENCES = 4
_OLDER_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_local_base_freq")
# Keys of `rope_parameters` that say nothing of the angles, and so outlast a change to them.
_NOT_OF_THE_ROTATION = ("partial_rotary_factor", "mrope_section", "mrope_interleaved", "mscale_all_dim")


class _NearMiss(NamedTuple):
    model_type: str
    differences: list[str]


def find_config(config: ModelConfig, origin: Tree | None, max_length: int | None = None) -> tuple[Tree, Description]:
    """Returns the first proposed `config.json` that describes the same model, and its description.

    Args:
        origin: The `config.json` of the published model that this one began as. It is tried first, and then
            its family.
        max_length: The longest context that the model was made for.

    Raises:
        InputError: No family can express the model. The message says what the nearest one lacks.
    """
    model = Model.abstract(config)
    ours = traits_of(config, model)
    near_misses = []
    for proposal in _proposals(model, origin):
        family = FAMILIES[proposal["model_type"]]
        if max_length:  # before it is read back, since a RoPE scaling may depend on it
            proposal[family.length_key] = max_length
        try:
            description = describe(proposal)
            theirs = traits_of(description.config, Model.abstract(description.config))
        except InputError:
            continue
        differences = _differences(ours, theirs)
        if differences:
            near_misses.append(_NearMiss(family.model_type, differences))
            continue
        if family.class_name:
            proposal["architectures"] = [family.class_name]
        return proposal, description
    raise _no_family_error(config, near_misses)


def _proposals(model: Model, origin: Tree | None) -> list[Tree]:
    proposals = []
    families = list(EXPORT_ORDER)
    if origin:
        origin = origin | {"tie_word_embeddings": model.settings.tie_embeddings}
        proposals += [origin, _with_rope_of(model, origin)]
        families.sort(key=lambda family: family.model_type != origin["model_type"])
    for family in families:
        assert family.write is not None
        proposal = family.write(model)
        if proposal is not None:
            proposals.append({"model_type": family.model_type, **proposal})
    return proposals


def _with_rope_of(model: Model, origin: Tree) -> Tree:
    """Returns the published config with the model's RoPE settings, which fine-tuning may have changed."""
    old = origin.get("rope_scaling") or origin.get("rope_parameters") or {}
    kept = {key: old[key] for key in _NOT_OF_THE_ROTATION if key in old}
    family = FAMILIES[origin["model_type"]]
    if family.write:
        new = (family.write(model) or {}).get("rope_parameters", {})
    else:
        ropes = [module.rope for module in model.mixers if hasattr(module, "rope")]
        new = write_rope(ropes[0]) if ropes else {}
    others = {key: value for key, value in origin.items() if key not in _OLDER_ROPE_KEYS}
    return others | {"rope_parameters": kept | new}


def _no_family_error(config: ModelConfig, near_misses: list[_NearMiss]) -> InputError:
    if not near_misses:
        kinds = sorted({config.mixer(name).kind for name in config.pattern})
        return InputError(f"no Hugging Face family has {' with '.join(kinds)} layers as this model has them")
    nearest = min(near_misses, key=lambda near_miss: len(near_miss.differences))
    distinct = list(dict.fromkeys(nearest.differences))
    listed = "; ".join(distinct[:_MOST_LISTED_DIFFERENCES])
    return InputError(
        f"no Hugging Face family can express this model; the nearest, {nearest.model_type}, lacks: {listed}"
    )


def traits_of(config: ModelConfig, model: Model) -> Traits:
    """Reads the traits from the modules, so that they don't depend on how a config spelled them."""
    settings = model.settings
    traits: Traits = {
        "embedding scale": settings.embedding_scale,
        "logit_softcap": settings.logit_softcap,
        "logit_divisor": settings.logit_divisor,
    }
    for index, mixer in enumerate(model.mixers):
        traits[f"blocks.{index}.kind"] = mixer.kind
    for index, owners in enumerate(config.owners):
        traits |= {f"blocks.{index}.mixer.{part}_from": f"layer {owner}" for part, owner in owners.items()}
    for path, module in nnx.iter_modules(model):
        if module is model:
            continue
        prefix = dotted(path)
        for name, attribute in vars(module).items():
            trait = _comparable(attribute)
            if trait is not None and name not in _IRRELEVANT and not name.startswith("_"):
                traits[f"{prefix}.{name}"] = trait
    for name, weight in model.weights().items():
        traits[name] = f"weights of shape {weight.shape}"
    return traits


def _comparable(attribute: object) -> object:
    """Returns a module's attribute in a form that is equal wherever its effect is, or None if it is no setting."""
    if isinstance(attribute, Rope):
        if attribute.channels < 2:  # it rotates nothing, so its base doesn't matter
            return None
        layout: Tree = {"pairs": attribute.channels // 2, "interleaved": attribute.interleaved}
        if attribute.turning_share != 1:
            layout["partial_rotary_factor"] = attribute.turning_share
        return write_rope(attribute) | layout
    if isinstance(attribute, float):
        return float(f"{attribute:.12g}")  # two ways to compute a number may differ in the last digits
    if isinstance(attribute, int | str | Mask | dict):
        return attribute
    return None


def _differences(ours: Traits, theirs: Traits) -> list[str]:
    """Returns a phrase for each trait that differs, which says what the other model lacks."""
    return [_describe_difference(path, ours, theirs) for path in ours | theirs if ours.get(path) != theirs.get(path)]


def _describe_difference(path: str, ours: Traits, theirs: Traits) -> str:
    # A module that only one side has is named itself, in place of each of its settings.
    other_side = theirs if path in ours else ours
    part = _outermost_missing_part(path, other_side)
    name = re.sub(r"blocks\.\d+\.", "", part)
    if ours.get(path) is None:
        return f"a model without {name}"
    if part == path:
        return f"{name} = {ours[path]}"
    return name


def _outermost_missing_part(path: str, traits: Traits) -> str:
    """Returns the outermost module on the path that has none of the traits, or else the path itself."""
    names = path.split(".")
    for length in range(1, len(names)):
        module = ".".join(names[:length])
        if not any(other_path.startswith(f"{module}.") for other_path in traits):
            return module
    return path
