"""gpt-oss, which alternates windows with full attention, and learns a sink for each head. It always has experts."""

from jaxattn.checkpoints.hugging_face.config_json import WINDOW, ConfigJson
from jaxattn.checkpoints.hugging_face.families import common
from jaxattn.checkpoints.hugging_face.families.common import Architecture, Family


def _read_gpt_oss(config: ConfigJson) -> Architecture:
    experts = {"count": config["num_local_experts"], "active": config["num_experts_per_tok"], "bias": True}
    layers = common.read_layer_types(config, default=common.full_every(2, WINDOW, config))
    settings = common.read_settings(config)
    experts["width"] = settings["mlp_width"]
    return Architecture(common.read_attention(config, sink_logits=True), layers, settings, experts)


GPT_OSS = Family(
    "gpt_oss",
    _read_gpt_oss,
    defaults={
        **common.text_defaults(131_072),
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "attention_bias": True,
        "head_dim": 64,
        "num_key_value_heads": 8,
    },
)
