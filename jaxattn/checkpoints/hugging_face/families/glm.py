"""GLM-5, which has DeepSeek-V3.2's attention and may share its indexers. And GLM-5.3-Flash, for its cost."""

from jaxattn.checkpoints.hugging_face.config_json import FULL, INDEXED, LINEAR, ConfigJson, Tree, refuse
from jaxattn.checkpoints.hugging_face.families import common, deepseek
from jaxattn.checkpoints.hugging_face.families.common import Architecture, Family
from jaxattn.checkpoints.hugging_face.rope_parameters import write_rope
from jaxattn.errors import InputError
from jaxattn.model.decoder import Model

_FOLLOWER = f"{INDEXED}_shared"


def _with_followers(architecture: Architecture, config: ConfigJson) -> Architecture:
    """Makes a follower of each indexed layer that reads the choice of the last one with an indexer."""
    indexer_types = config.get("indexer_types") or config.get("index_topk_pattern")
    if indexer_types:
        follows = [indexer_type in ("shared", "S") for indexer_type in indexer_types]
    else:
        period = max(config.get("index_topk_freq", 1), 1)
        offset = config.get("index_skip_topk_offset", 2)
        follows = [max(index - offset + 1, 0) % period > 0 for index in config.layer_indices]
    if len(follows) != config.depth:
        raise InputError(f"config.json has {len(follows)} indexer_types for {config.depth} layers")

    layers = []
    for layer_type, is_follower in zip(architecture.layers, follows, strict=True):
        is_indexed = architecture.mixers.get(layer_type, {}).get("kind") == "mla-dsa"
        if is_indexed and is_follower and INDEXED not in layers:
            refuse("a shared indexer before the first full one")
        layers.append((_FOLLOWER if is_follower else INDEXED) if is_indexed else layer_type)
    follower = architecture.mixers[INDEXED] | {"choice_from": INDEXED}
    return architecture._replace(mixers=architecture.mixers | {_FOLLOWER: follower}, layers=layers)


def _read_glm_dsa(config: ConfigJson) -> Architecture:
    config.allow_only("indexer_rope_interleave", True)
    architecture = deepseek.read_deepseek_v32(config)
    for mixer in architecture.mixers.values():
        mixer["index_interleaved"] = True
    return _with_followers(architecture, config)


def _write_glm_dsa(model: Model) -> Tree | None:
    if any(mixer.kind != "mla-dsa" for mixer in model.mixers):
        return None
    first = common.first_mixer(model, "mla-dsa")
    if not first.query_rank:
        return None
    return {
        **common.write_sizes(model),
        "intermediate_size": model.settings.mlp_width,
        "rms_norm_eps": model.settings.norm_eps,
        "hidden_act": common.write_activation(model),
        "mlp_layer_types": ["dense"] * model.settings.depth,
        "num_attention_heads": first.heads,
        "num_key_value_heads": first.heads,
        "qk_nope_head_dim": first.head_dim,
        "qk_rope_head_dim": first.rope_dim,
        "v_head_dim": first.value_dim,
        "kv_lora_rank": first.latent_dim,
        "q_lora_rank": first.query_rank,
        "rope_parameters": write_rope(first.rope),
        "index_topk": first.mask.top_k,
        "index_n_heads": first.indexer.heads,
        "index_head_dim": first.indexer.dim,
        "indexer_types": ["shared" if block.owners else "full" for block in model.blocks],
    }


GLM_DSA = Family(
    "glm_moe_dsa",
    _read_glm_dsa,
    _write_glm_dsa,
    "GlmMoeDsaForCausalLM",
    defaults={**common.text_defaults(202_752, bos=0, eos=1), "rms_norm_eps": 1e-5, "first_k_dense_replace": 3},
)


def _read_glm5_next(config: ConfigJson) -> Architecture:
    config.allow_only("index_kpool_always_select_tail", True)
    nested = config.get("linear_attn_config") or {}  # where its publisher has these keys
    min_log_decay = nested.get("gate_lower_bound") or config["linear_lower_bound"]
    kda = deepseek.read_kda(config) | {"min_log_decay": min_log_decay}
    sparse = {
        "kind": "mla-dsa",
        **deepseek.read_latent_attention(config),
        "top_k": config["index_topk"],
        "block": config["index_kpool"],
        "index_heads": config["index_n_heads"],
        "index_dim": config["index_head_dim"],
    }
    layers = common.read_layer_types(config, default=common.full_every(4, LINEAR, config))
    experts = common.read_experts(config, deepseek.count_routed_layers(config), "n_routed_experts")
    mixers = {LINEAR: kda, FULL: sparse, INDEXED: sparse, "deepseek_sparse_attention": sparse}
    settings = common.read_settings(config)
    return _with_followers(Architecture(mixers, layers, settings, experts, left_out=deepseek.HYPER_CONNECTIONS), config)


GLM5_NEXT = Family(
    "glm5_next_text",
    _read_glm5_next,
    defaults={
        **common.text_defaults(1_048_576, pad=154_820),
        "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "qk_rope_head_dim": 0,
        "linear_lower_bound": -5,
        "index_kpool": 16,
    },
)
