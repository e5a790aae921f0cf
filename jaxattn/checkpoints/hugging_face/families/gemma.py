"""Gemma 2 and Gemma 3, which mix windows with full attention, and have a norm on both sides of each sublayer."""

from jaxattn.checkpoints.hugging_face.config_json import WINDOW, ConfigJson, Tree
from jaxattn.checkpoints.hugging_face.families import common
from jaxattn.checkpoints.hugging_face.families.common import Architecture, Family
from jaxattn.checkpoints.hugging_face.names import Names
from jaxattn.checkpoints.hugging_face.rope_parameters import with_rope_by_layer_type
from jaxattn.model.decoder import Model

_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def _read_gemma(config: ConfigJson, softcap: float | None) -> Architecture:
    scale = config["query_pre_attn_scalar"] ** -0.5
    settings = {
        **common.read_settings(config, config.get("hidden_activation") or "gelu_pytorch_tanh"),
        "post_norms": True,
        "scale_embeddings": True,
        "logit_softcap": config.get("final_logit_softcapping"),
    }
    default_types = common.full_every(config.get("sliding_window_pattern", 2), WINDOW, config)
    layers = common.read_layer_types(config, default_types)
    mixers = common.read_attention(config, scale=scale, softcap=softcap)
    return Architecture(mixers, layers, settings, names=Names(norm_offset=1))


def _write_gemma(model: Model) -> Tree | None:
    if not common.has_only_attention(model) or not common.heads_divide_width(model):
        return None
    attention = common.attention_layers(model)[0]
    return {
        **common.write_transformer(model),
        "sliding_window": common.first_window(model) or common.DEFAULT_WINDOW,
        "layer_types": common.write_layer_types(model),
        "attention_bias": common.has_attention_bias(model),
        "hidden_activation": common.write_activation(model),
        "final_logit_softcapping": model.settings.logit_softcap,
        "query_pre_attn_scalar": round(attention.scale**-2),
    }


def _read_gemma2(config: ConfigJson) -> Architecture:
    return _read_gemma(config, softcap=config["attn_logit_softcapping"])


def _write_gemma2(model: Model) -> Tree | None:
    gemma = _write_gemma(model)
    if gemma is None:
        return None
    return gemma | {"attn_logit_softcapping": common.attention_layers(model)[0].softcap}


GEMMA2 = Family(
    "gemma2",
    _read_gemma2,
    _write_gemma2,
    "Gemma2ForCausalLM",
    defaults={
        **_DEFAULTS,
        **common.text_defaults(8192, bos=2, eos=1, pad=0),
        "vocab_size": 256_000,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    },
)


def _read_gemma3(config: ConfigJson) -> Architecture:
    config.allow_only("attn_logit_softcapping")  # transformers reads it, and doesn't apply it
    config = with_rope_by_layer_type(config, window_base=config.get("rope_local_base_freq", 10_000))
    architecture = _read_gemma(config, softcap=None)
    architecture.settings["qk_norm"] = "rms"
    return architecture


def _write_gemma3(model: Model) -> Tree | None:
    gemma = _write_gemma(model)
    if gemma is None:
        return None
    return gemma | {"rope_parameters": common.write_rope_by_layer_type(model)}


GEMMA3 = Family(
    "gemma3_text",
    _read_gemma3,
    _write_gemma3,
    "Gemma3ForCausalLM",
    defaults={
        **_DEFAULTS,
        **common.text_defaults(131_072, bos=2, eos=1, pad=0),
        "vocab_size": 262_208,
        "rope_theta": 1_000_000,
        "sliding_window_pattern": 6,
    },
)
