"""Mamba and Mamba-2, and the hybrids of Mamba-2 with attention: Nemotron-H and Granite."""

import itertools
from typing import Any

from jaxattn.checkpoints.hugging_face.config_json import FULL, LINEAR, ConfigJson, Tree, refuse
from jaxattn.checkpoints.hugging_face.families import common
from jaxattn.checkpoints.hugging_face.families.common import Architecture, Family
from jaxattn.checkpoints.hugging_face.names import Names
from jaxattn.model.decoder import Model

_DEFAULTS = {"layer_norm_epsilon": 1e-5, "use_conv_bias": True, "conv_kernel": 4}
_BACKBONE_NAMES = Names(
    root="backbone", embedding="embeddings", last_norm="norm_f", attention="mixer", recurrence="mixer", norm="norm"
)
_NEMOTRON_LETTERS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}


def _refuse_limits_on_the_time_step(config: ConfigJson) -> None:
    for key in ("time_step_limit", "mamba_dt_limit"):
        config.allow_only(key, [0, float("inf")], [0, {"__float__": "Infinity"}])


def _state_space_mixer(model: Model, kind: str) -> Any:
    """Returns the model's first mixer of that kind, or None.

    No family has two recurrent kinds. A model that mixes them is held only against the families of the first below.
    """
    for recurrent_kind in ("gated-deltanet", "mamba2", "mamba"):
        mixer = common.first_mixer(model, recurrent_kind)
        if mixer is not None:
            return mixer if recurrent_kind == kind else None
    return None


def _expansion(model: Model, mixer: Any) -> int | None:
    """Returns the mixer's inner size as a multiple of the width, or None if it is not a whole one."""
    heads, _, head_dim = mixer.state_shape
    expansion, remainder = divmod(heads * head_dim, model.settings.width)
    return None if remainder else expansion


def _write_convolution_and_norm(model: Model, mixer: Any) -> Tree:
    return {
        "conv_kernel": mixer.conv.kernel.shape[0],
        "use_conv_bias": mixer.conv.bias is not None,
        "use_bias": mixer.out.bias is not None,
        "layer_norm_epsilon": model.settings.norm_eps,
    }


def _read_pure_state_space(config: ConfigJson, mixer: Tree, heads: int, head_dim: int) -> Architecture:
    """Reads a model that has one kind of mixer, and no MLPs."""
    config.allow_only("hidden_act", "silu")
    mixer = mixer | {
        "mlp": False,
        "expand": 1,
        "state_dim": config["state_size"],
        "conv_taps": config["conv_kernel"],
        "conv_bias": config["use_conv_bias"],
    }
    settings = {
        "heads": heads,
        "head_dim": head_dim,
        "norm_eps": config["layer_norm_epsilon"],
        # The `model` section requires these two, though nothing here uses them.
        "kv_heads": 1,
        "mlp_width": 1,
    }
    return Architecture({LINEAR: mixer}, [LINEAR] * config.depth, settings, names=_BACKBONE_NAMES)


def _write_pure_state_space(model: Model, mixer: Any) -> Tree:
    _, state_dim, _ = mixer.state_shape
    return {
        **common.write_sizes(model),
        **_write_convolution_and_norm(model, mixer),
        "state_size": state_dim,
        "expand": _expansion(model, mixer),
    }


def _read_mamba(config: ConfigJson) -> Architecture:
    config.allow_only("use_bias", False)
    width = config["hidden_size"]
    usual_rank = -(-width // 16)  # rounded up
    config.allow_only("time_step_rank", "auto", usual_rank)
    return _read_pure_state_space(config, {"kind": "mamba"}, heads=1, head_dim=int(config["expand"] * width))


def _write_mamba(model: Model) -> Tree | None:
    mixer = _state_space_mixer(model, "mamba")
    if mixer is None or _expansion(model, mixer) is None:
        return None
    return _write_pure_state_space(model, mixer)


MAMBA = Family(
    "mamba",
    _read_mamba,
    _write_mamba,
    "MambaForCausalLM",
    defaults={
        **_DEFAULTS,
        **common.text_defaults(None, bos=0, eos=0, pad=0),
        "state_size": 16,
        "expand": 2,
        "tie_word_embeddings": True,
    },
)


def _read_mamba2(config: ConfigJson) -> Architecture:
    _refuse_limits_on_the_time_step(config)
    mixer = {"kind": "mamba2", "groups": config["n_groups"], "bias": bool(config.get("use_bias"))}
    return _read_pure_state_space(config, mixer, config["num_heads"], config["head_dim"])


def _write_mamba2(model: Model) -> Tree | None:
    mixer = _state_space_mixer(model, "mamba2")
    if mixer is None or _expansion(model, mixer) is None:
        return None
    heads, _, head_dim = mixer.state_shape
    return {
        **_write_pure_state_space(model, mixer),
        "num_heads": heads,
        "head_dim": head_dim,
        "n_groups": mixer.norm.groups,
    }


MAMBA2 = Family(
    "mamba2",
    _read_mamba2,
    _write_mamba2,
    "Mamba2ForCausalLM",
    defaults={**_DEFAULTS, **common.text_defaults(None, bos=0, eos=2, pad=1)},
)


def _read_nemotron_h(config: ConfigJson) -> Architecture:
    _refuse_limits_on_the_time_step(config)
    config.allow_only("mamba_hidden_act", "silu")
    config.allow_only("mlp_hidden_act", "relu2")
    config.allow_only("attention_bias", False)
    layers = _read_nemotron_layers(config)

    mamba2 = {
        "kind": "mamba2",
        "expand": 1,
        "heads": config["mamba_num_heads"],
        "head_dim": config["mamba_head_dim"],
        "state_dim": config["ssm_state_size"],
        "bias": bool(config.get("use_bias")),
        "groups": config.get("mamba_n_groups", config["n_groups"]),
        "conv_taps": config.get("mamba_d_conv", config["conv_kernel"]),
        "conv_bias": config.get("mamba_conv_bias", config["use_conv_bias"]),
    }
    mixers = {LINEAR: mamba2, FULL: {"kind": "attention", "rope_fraction": 0}}
    for layer_type in (LINEAR, FULL):
        mixers[f"{layer_type}_alone"] = mixers[layer_type] | {"mlp": False}
    settings = {
        **common.read_settings(config, "silu"),
        "activation": "relu2",
        "norm_eps": config["layer_norm_epsilon"],
        "mlp_bias": bool(config.get("mlp_bias")),
    }
    return Architecture(mixers, layers, settings, names=_BACKBONE_NAMES._replace(mlp=None))


def _read_nemotron_layers(config: ConfigJson) -> list[str]:
    """Returns the name of each block's mixer, which ends in `_alone` if no MLP follows it.

    In Nemotron-H each mixer and each MLP is a layer of its own. Here an MLP shares a block with the mixer before it.
    """
    layer_types = config.get("layers_block_type")
    if not layer_types:
        layer_types = [_NEMOTRON_LETTERS.get(letter, letter) for letter in config["hybrid_override_pattern"]]
    layer_types = common.modern_layer_types(layer_types)
    if "moe" in layer_types:
        refuse("a nemotron_h with experts")
    if layer_types[:1] == ["mlp"] or ("mlp", "mlp") in itertools.pairwise(layer_types):
        refuse("an MLP that follows no mixer")

    layers = []
    for layer_type, next_type in itertools.pairwise([*layer_types, None]):
        if layer_type != "mlp":
            suffix = "" if next_type == "mlp" else "_alone"
            layers.append(f"{layer_type}{suffix}")
    return layers


def _write_nemotron_h(model: Model) -> Tree | None:
    mixer = _state_space_mixer(model, "mamba2")
    if mixer is None:
        return None
    layer_types = []
    for layer_type, block in zip(common.write_layer_types(model), model.blocks, strict=True):
        layer_types.append(layer_type)
        if block.mlp:
            layer_types.append("mlp")

    transformer = common.write_transformer(model)
    for key in ("rope_parameters", "rms_norm_eps", "num_hidden_layers"):
        transformer.pop(key, None)
    heads, state_dim, head_dim = mixer.state_shape
    return {
        **transformer,
        **_write_convolution_and_norm(model, mixer),
        "layers_block_type": layer_types,
        "mamba_num_heads": heads,
        "mamba_head_dim": head_dim,
        "ssm_state_size": state_dim,
        "n_groups": mixer.norm.groups,
        "mlp_bias": model.settings.mlp_bias,
    }


NEMOTRON_H = Family(
    "nemotron_h",
    _read_nemotron_h,
    _write_nemotron_h,
    "NemotronHForCausalLM",
    defaults={
        **_DEFAULTS,
        **common.text_defaults(4096, bos=1, eos=2, pad=0),
        "head_dim": 128,
        "num_key_value_heads": 8,
        "n_groups": 8,
        "ssm_state_size": 128,
    },
)


def _read_granite(config: ConfigJson) -> Architecture:
    _refuse_limits_on_the_time_step(config)
    config.allow_only("hidden_act", "silu")
    config.allow_only("normalization_function", "rmsnorm")
    config.allow_only("position_embedding_type", "rope", "nope")

    inner_size = config["mamba_expand"] * config["hidden_size"]
    mamba2 = {
        "kind": "mamba2",
        "expand": 1,
        "heads": config["mamba_n_heads"],
        "head_dim": inner_size // config["mamba_n_heads"],
        "state_dim": config["mamba_d_state"],
        "groups": config["mamba_n_groups"],
        "conv_taps": config["mamba_d_conv"],
        "conv_bias": config["mamba_conv_bias"],
        "bias": bool(config.get("mamba_proj_bias")),
    }
    has_rope = config.get("position_embedding_type") == "rope"
    scale = config.get("attention_multiplier", 1)
    attention = common.read_attention(config, scale=scale, rope_fraction=int(has_rope))[FULL]
    settings = {
        **common.read_settings(config),
        "mlp_width": config["shared_intermediate_size"],
        "embedding_multiplier": config.get("embedding_multiplier", 1),
        "residual_multiplier": config.get("residual_multiplier", 1),
        "logit_divisor": config.get("logits_scaling", 1),
    }
    experts = None
    if config["num_local_experts"]:
        experts = {
            "count": config["num_local_experts"],
            "active": config["num_experts_per_tok"],
            "width": config["intermediate_size"],
            "shared_width": settings["mlp_width"],
        }
    layers = common.read_layer_types(config, default=[LINEAR] * config.depth)
    names = Names(recurrence="mamba", mlp="shared_mlp")
    return Architecture({LINEAR: mamba2, FULL: attention}, layers, settings, experts, names)


def _write_granite(model: Model) -> Tree | None:
    mixer = _state_space_mixer(model, "mamba2")
    if mixer is None or _expansion(model, mixer) is None:
        return None
    settings = model.settings
    heads, state_dim, head_dim = mixer.state_shape
    proposal = {
        **common.write_transformer(model),
        "layer_types": common.write_layer_types(model),
        "num_local_experts": 0,
        "shared_intermediate_size": settings.mlp_width,
        "mamba_n_heads": heads,
        "mamba_d_head": head_dim,
        "mamba_d_state": state_dim,
        "mamba_n_groups": mixer.norm.groups,
        "mamba_expand": _expansion(model, mixer),
        "mamba_d_conv": mixer.conv.kernel.shape[0],
        "mamba_conv_bias": mixer.conv.bias is not None,
        "mamba_proj_bias": mixer.out.bias is not None,
        "embedding_multiplier": settings.embedding_scale,
        "residual_multiplier": settings.residual_multiplier,
        "logits_scaling": settings.logit_divisor,
    }
    attention_layers = common.attention_layers(model)
    if attention_layers:
        attention = attention_layers[0]
        proposal["attention_multiplier"] = attention.scale
        proposal["attention_bias"] = common.has_attention_bias(model)
        proposal["position_embedding_type"] = "rope" if attention.rope.channels else "nope"
    return proposal


GRANITE = Family(
    "granitemoehybrid",
    _read_granite,
    _write_granite,
    "GraniteMoeHybridForCausalLM",
    defaults={
        **common.text_defaults(2048, bos=1, eos=2),
        "num_local_experts": 8,
        "mamba_n_groups": 1,
        "mamba_d_conv": 4,
        "mamba_conv_bias": True,
    },
)
