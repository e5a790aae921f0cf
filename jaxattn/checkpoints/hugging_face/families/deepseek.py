"""The families with DeepSeek's latent attention: DeepSeek-V3.2 and Kimi Linear. And DeepSeek-V4, for its cost."""

from jaxattn.checkpoints.hugging_face.config_json import FULL, INDEXED, LINEAR, WINDOW, ConfigJson, Tree
from jaxattn.checkpoints.hugging_face.families import common
from jaxattn.checkpoints.hugging_face.families.common import Architecture, Family
from jaxattn.checkpoints.hugging_face.names import Names
from jaxattn.checkpoints.hugging_face.rope_parameters import read_rope, rope_parameters
from jaxattn.layers.rope import yarn_gain

HYPER_CONNECTIONS = "hyper-connections"

_SPARSE = "compressed_sparse_attention"
_HEAVY = "heavily_compressed_attention"
_TYPE_OF_RATIO = {0: WINDOW, 4: _SPARSE, 128: _HEAVY}


def read_latent_attention(config: ConfigJson) -> Tree:
    config.allow_only("attention_bias", False)
    config.allow_only("rope_interleave", True)
    return {
        "head_dim": config["qk_nope_head_dim"],
        "rope_dim": config["qk_rope_head_dim"],
        "value_dim": config["v_head_dim"],
        "latent_dim": config["kv_lora_rank"],
        "query_rank": config["q_lora_rank"] or 0,
    }


def count_routed_layers(config: ConfigJson) -> int:
    """Counts the layers that have experts in place of a dense MLP."""
    mlp_types = config.get("mlp_layer_types")
    if mlp_types:
        return len(mlp_types) - mlp_types.count("dense")
    return max(config.depth - config["first_k_dense_replace"], 0)


def read_deepseek_v32(config: ConfigJson) -> Architecture:
    mixer = {
        "kind": "mla-dsa",
        "top_k": config["index_topk"],
        **read_latent_attention(config),
        **read_rope(config),
        "index_heads": config["index_n_heads"],
        "index_dim": config["index_head_dim"],
    }
    yarn_strength = rope_parameters(config).get("mscale_all_dim")
    if "rope_scaling" in mixer and yarn_strength:
        gain = yarn_gain(mixer["rope_scaling"]["factor"], yarn_strength)
        mixer["scale"] = gain**2 * (mixer["head_dim"] + mixer["rope_dim"]) ** -0.5

    mixers = {INDEXED: mixer, "deepseek_sparse_attention": mixer}
    experts = common.read_experts(config, count_routed_layers(config), "n_routed_experts")
    layers = common.read_layer_types(config, default=[INDEXED] * config.depth)
    return Architecture(mixers, layers, common.read_settings(config), experts)


DEEPSEEK_V32 = Family(
    "deepseek_v32",
    read_deepseek_v32,
    defaults={**common.text_defaults(163_840, bos=0, eos=1), "first_k_dense_replace": 3},
)


def _read_deepseek_v4(config: ConfigJson) -> Architecture:
    default_types = [_HEAVY if index < 2 or index % 2 == 0 else _SPARSE for index in config.layer_indices]
    if config.get("compress_ratios"):  # as its publisher lists them, and with the layers that predict further tokens
        default_types = [_TYPE_OF_RATIO.get(ratio, f"ratio {ratio}") for ratio in config["compress_ratios"]]
    layers = (config.get("layer_types") or default_types)[: config.depth]
    blocks = config.get("compress_rates") or {
        _SPARSE: config.get("compress_rate_csa", 4),
        _HEAVY: config.get("compress_rate_hca", 128),
    }
    window_rope, entry_rope = _read_v4_ropes(config)
    window = {
        "kind": "compressed",
        "block": 0,
        "top_k": None,
        "window": config["sliding_window"],
        "query_rank": config["q_lora_rank"],
        "output_groups": config["o_groups"],
        "output_rank": config["o_lora_rank"],
    }
    indexer = {
        "top_k": config["index_topk"],
        "index_heads": config["index_n_heads"],
        "index_dim": config["index_head_dim"],
    }
    mixers = {
        WINDOW: window | window_rope,
        _HEAVY: window | entry_rope | {"block": blocks[_HEAVY]},
        _SPARSE: window | entry_rope | {"block": blocks[_SPARSE]} | indexer,
    }
    settings = common.read_settings(config.with_overrides(intermediate_size=config["moe_intermediate_size"]))
    experts = common.read_experts(config, config.depth, "n_routed_experts")
    return Architecture(mixers, layers, settings, experts, left_out=HYPER_CONNECTIONS)


def _read_v4_ropes(config: ConfigJson) -> tuple[Tree, Tree]:
    """Returns the RoPE keys of the layers that have only a window, and of those with compressed entries."""
    parameters = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if "compress" in parameters:
        by_type = parameters["main"], parameters["compress"]
    else:
        by_type = {}, {"attention_factor": 1, **parameters, "rope_theta": config["compress_rope_theta"]}
    fraction = config.get("partial_rotary_factor") or config["qk_rope_head_dim"] / config["head_dim"]
    config = config.with_overrides(rope_scaling=None, partial_rotary_factor=fraction)
    window, entries = (read_rope(config.with_overrides(rope_parameters=keys), may_be_partial=True) for keys in by_type)
    return window, entries


DEEPSEEK_V4 = Family(
    "deepseek_v4",
    _read_deepseek_v4,
    defaults={
        **common.text_defaults(1_048_576, bos=0, eos=1),
        "head_dim": 512,
        "num_key_value_heads": 1,
        "qk_rope_head_dim": 64,
        "compress_rope_theta": 160_000,
        "sliding_window": 128,
        "n_shared_experts": 1,
    },
)


def read_kda(config: ConfigJson) -> Tree:
    """Returns the keys of a layer of Kimi Delta Attention."""
    nested = config.get("linear_attn_config") or {}  # where its publishers have them
    return {
        "kind": "kda",
        "heads": nested.get("num_heads") or config["linear_num_heads"],
        "head_dim": nested.get("head_dim") or config["linear_head_dim"],
        "conv_taps": nested.get("short_conv_kernel_size") or config["linear_conv_kernel_dim"],
    }


def _read_kimi_linear(config: ConfigJson) -> Architecture:
    config.allow_only("hidden_act", "silu")
    config.allow_only("mla_use_nope", True)
    nested = config.get("linear_attn_config") or {}  # where older files have this key
    full_layers = nested.get("full_attn_layers", range(5, config.depth + 1, 4))  # counted from 1
    default_types = [FULL if index + 1 in full_layers else LINEAR for index in config.layer_indices]
    layers = common.read_layer_types(config, default_types)

    mixers = {LINEAR: read_kda(config), FULL: {"kind": "mla", "rope_fraction": 0, **read_latent_attention(config)}}
    experts = common.read_experts(config, count_routed_layers(config), "num_experts")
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
