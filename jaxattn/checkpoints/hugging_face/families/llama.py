"""Llama, and the families that differ from it only in their windows and RoPE: Mistral, Ministral and SmolLM3."""

from jaxattn.checkpoints.hugging_face.config_json import FULL, WINDOW, ConfigJson, Tree, refuse
from jaxattn.checkpoints.hugging_face.families import common
from jaxattn.checkpoints.hugging_face.families.common import Architecture, Family
from jaxattn.model.decoder import Model


def _read_llama(config: ConfigJson) -> Architecture:
    settings = common.read_settings(config)
    settings["mlp_bias"] = bool(config.get("mlp_bias"))
    layers = common.read_layer_types(config, default=[FULL] * config.depth)
    if WINDOW in layers:
        refuse("a window in a llama")
    return Architecture(common.read_attention(config), layers, settings)


def _write_llama(model: Model) -> Tree | None:
    if not common.has_only_attention(model) or not common.heads_divide_width(model):
        return None
    return {
        **common.write_transformer(model),
        "hidden_act": common.write_activation(model),
        "attention_bias": common.has_attention_bias(model),
        "mlp_bias": model.settings.mlp_bias,
    }


LLAMA = Family("llama", _read_llama, _write_llama, "LlamaForCausalLM", common.text_defaults(2048, bos=1, eos=2))


def _read_mistral(config: ConfigJson) -> Architecture:
    """Reads a Ministral too, which is what transformers makes of a Mistral that lists its layers."""
    layer_type = WINDOW if config["sliding_window"] else FULL
    layers = common.read_layer_types(config, default=[layer_type] * config.depth)
    return Architecture(common.read_attention(config), layers, common.read_settings(config))


def _write_mistral(model: Model) -> Tree | None:
    if not common.has_only_attention(model):
        return None
    return {
        **common.write_transformer(model),
        "hidden_act": common.write_activation(model),
        "sliding_window": common.first_window(model),
    }


def _write_ministral(model: Model) -> Tree | None:
    mistral = _write_mistral(model)
    if mistral is None:
        return None
    return mistral | {"layer_types": common.write_layer_types(model)}


_MISTRAL_DEFAULTS = {**common.text_defaults(131_072, bos=1, eos=2), "sliding_window": 4096, "num_key_value_heads": 8}
MISTRAL = Family("mistral", _read_mistral, _write_mistral, "MistralForCausalLM", _MISTRAL_DEFAULTS)
MINISTRAL = Family("ministral", _read_mistral, _write_ministral, "MinistralForCausalLM", _MISTRAL_DEFAULTS)


def _read_smollm3(config: ConfigJson) -> Architecture:
    has_rope = config.get("no_rope_layers")  # despite its name, it holds 1 for a layer that has RoPE
    if not has_rope:
        has_rope = [(index + 1) % config["no_rope_layer_interval"] != 0 for index in config.layer_indices]
    has_windows = config.get("use_sliding_window") and config.get("sliding_window")
    default_types = [WINDOW if has_windows and not has_rope[index] else FULL for index in config.layer_indices]
    layer_types = common.read_layer_types(config, default_types)

    mixers = common.read_attention(config)
    for layer_type in (FULL, WINDOW):
        mixers[f"{layer_type}_nope"] = mixers[layer_type] | {"rope_fraction": 0}
    layers = [name if has_rope[index] else f"{name}_nope" for index, name in enumerate(layer_types)]
    settings = common.read_settings(config)
    settings["mlp_bias"] = bool(config.get("mlp_bias"))
    return Architecture(mixers, layers, settings)


def _write_smollm3(model: Model) -> Tree | None:
    ministral = _write_ministral(model)
    if ministral is None:
        return None
    return ministral | {
        "use_sliding_window": bool(common.first_window(model)),
        "attention_bias": common.has_attention_bias(model),
        "no_rope_layers": [int(layer.rope.channels > 0) for layer in common.attention_layers(model)],
        "mlp_bias": model.settings.mlp_bias,
    }


SMOLLM3 = Family(
    "smollm3",
    _read_smollm3,
    _write_smollm3,
    "SmolLM3ForCausalLM",
    defaults={
        **common.text_defaults(32_768, bos=128_000, eos=128_001, pad=128_004),
        "rope_theta": 2e6,
        "num_key_value_heads": 4,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    },
)
