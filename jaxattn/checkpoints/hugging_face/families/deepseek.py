"""The families with DeepSeek's latent attention: DeepSeek-V3.2, GLM with the same indexer, and Kimi Linear."""

from jaxattn.checkpoints.hugging_face.config_json import FULL, INDEXED, LINEAR, ConfigJson, Tree, refuse
from jaxattn.checkpoints.hugging_face.families import common
from jaxattn.checkpoints.hugging_face.families.common import Architecture, Family
from jaxattn.checkpoints.hugging_face.names import Names
from jaxattn.checkpoints.hugging_face.rope_parameters import read_rope, rope_parameters
from jaxattn.layers.rope import yarn_gain


def _read_latent_attention(config: ConfigJson) -> Tree:
    config.allow_only("attention_bias", False)
    config.allow_only("rope_interleave", True)
    return {
        "head_dim": config["qk_nope_head_dim"],
        "rope_dim": config["qk_rope_head_dim"],
        "value_dim": config["v_head_dim"],
        "latent_dim": config["kv_lora_rank"],
        "query_rank": config["q_lora_rank"] or 0,
    }


def _count_routed_layers(config: ConfigJson) -> int:
    """Counts the layers that have experts in place of a dense MLP."""
    mlp_types = config.get("mlp_layer_types")
    if mlp_types:
        return len(mlp_types) - mlp_types.count("dense")
    return max(config.depth - config["first_k_dense_replace"], 0)


def _read_deepseek_v32(config: ConfigJson) -> Architecture:
    mixer = {
        "kind": "mla-dsa",
        "top_k": config["index_topk"],
        **_read_latent_attention(config),
        **read_rope(config),
        "index_heads": config["index_n_heads"],
        "index_dim": config["index_head_dim"],
    }
    yarn_strength = rope_parameters(config).get("mscale_all_dim")
    if "rope_scaling" in mixer and yarn_strength:
        gain = yarn_gain(mixer["rope_scaling"]["factor"], yarn_strength)
        mixer["scale"] = gain**2 * (mixer["head_dim"] + mixer["rope_dim"]) ** -0.5

    mixers = {INDEXED: mixer, "deepseek_sparse_attention": mixer}
    experts = common.read_experts(config, _count_routed_layers(config), "n_routed_experts")
    layers = common.read_layer_types(config, default=[INDEXED] * config.depth)
    return Architecture(mixers, layers, common.read_settings(config), experts)


DEEPSEEK_V32 = Family(
    "deepseek_v32",
    _read_deepseek_v32,
    defaults={**common.text_defaults(163_840, bos=0, eos=1), "first_k_dense_replace": 3},
)


def _read_glm_dsa(config: ConfigJson) -> Architecture:
    config.allow_only("indexer_rope_interleave", True)
    if _shares_an_indexer(config):
        refuse("an indexer that is shared between layers")
    architecture = _read_deepseek_v32(config)
    for mixer in architecture.mixers.values():
        mixer["index_interleaved"] = True
    return architecture


def _shares_an_indexer(config: ConfigJson) -> bool:
    indexer_types = config.get("indexer_types") or config.get("index_topk_pattern")
    if indexer_types:
        return not {"shared", "S"}.isdisjoint(indexer_types)
    return config.get("index_topk_freq", 1) > 1


GLM_DSA = Family(
    "glm_moe_dsa",
    _read_glm_dsa,
    defaults={**common.text_defaults(202_752, bos=0, eos=1), "rms_norm_eps": 1e-5, "first_k_dense_replace": 3},
)


def _read_kimi_linear(config: ConfigJson) -> Architecture:
    config.allow_only("hidden_act", "silu")
    config.allow_only("mla_use_nope", True)
    nested = config.get("linear_attn_config") or {}  # where older files have these keys
    kda = {
        "kind": "kda",
        "heads": nested.get("num_heads") or config["linear_num_heads"],
        "head_dim": nested.get("head_dim") or config["linear_head_dim"],
        "conv_taps": nested.get("short_conv_kernel_size") or config["linear_conv_kernel_dim"],
    }
    full_layers = nested.get("full_attn_layers", range(5, config.depth + 1, 4))  # counted from 1
    default_types = [FULL if index + 1 in full_layers else LINEAR for index in config.layer_indices]
    layers = common.read_layer_types(config, default_types)

    mixers = {LINEAR: kda, FULL: {"kind": "mla", "rope_fraction": 0, **_read_latent_attention(config)}}
    experts = common.read_experts(config, _count_routed_layers(config), "num_experts")
    return Architecture(mixers, layers, common.read_settings(config), experts, Names(recurrence="self_attn"))


KIMI_LINEAR = Family(
    "kimi_linear",
    _read_kimi_linear,
    defaults={
        **common.text_defaults(None, bos=163_584, eos=163_586, pad=163_839),
        "model_max_length": 1_048_576,
        "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1,
    },
    length_key="model_max_length",
)
