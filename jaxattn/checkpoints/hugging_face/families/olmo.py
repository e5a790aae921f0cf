"""Olmo 3, which mixes windows with full attention, and Olmo Hybrid, which has Gated DeltaNet in their place."""

from jaxattn.checkpoints.hugging_face.config_json import FULL, LINEAR, WINDOW, ConfigJson, Tree
from jaxattn.checkpoints.hugging_face.families import common
from jaxattn.checkpoints.hugging_face.families.common import Architecture, Family
from jaxattn.checkpoints.hugging_face.names import Names
from jaxattn.checkpoints.hugging_face.rope_parameters import rope_parameters, with_rope_by_layer_type
from jaxattn.model.decoder import Model


def _read_attention(config: ConfigJson) -> dict[str, Tree]:
    return common.read_attention(config, qk_norm="across-heads", pre_norms=False, post_norms=True)


def _read_olmo3(config: ConfigJson) -> Architecture:
    mixers = _read_attention(with_rope_by_layer_type(config, window_base=500_000))
    layers = common.read_layer_types(config, default=common.full_every(4, WINDOW, config))
    return Architecture(mixers, layers, common.read_settings(config))


def _write_olmo3(model: Model) -> Tree | None:
    if not common.has_only_attention(model):
        return None
    return {
        **common.write_transformer(model),
        "hidden_act": common.write_activation(model),
        "sliding_window": common.first_window(model) or common.DEFAULT_WINDOW,
        "layer_types": common.write_layer_types(model),
        "attention_bias": common.has_attention_bias(model),
        "rope_parameters": common.write_rope_by_layer_type(model),
    }


OLMO3 = Family(
    "olmo3",
    _read_olmo3,
    _write_olmo3,
    "Olmo3ForCausalLM",
    defaults={
        **common.text_defaults(2048, eos=50_279, pad=1),
        "rope_theta": 500_000,
        "rms_norm_eps": 1e-5,
        "sliding_window": 4096,
    },
)


def _read_olmo_hybrid(config: ConfigJson) -> Architecture:
    deltanet = {
        **common.read_gated_deltanet(config),
        "negative_eigenvalues": config["linear_allow_neg_eigval"],
        "output_norm_eps": 1e-5,
    }
    has_rope = rope_parameters(config)["rope_theta"] is not None
    if not has_rope:
        # Our layer needs a base even if it rotates nothing.
        config = config.with_overrides(rope_parameters={"rope_theta": 10_000})
    attention = _read_attention(config)[FULL]
    attention["rope_fraction"] = int(has_rope)

    mixers = {LINEAR: deltanet, FULL: attention}
    layers = common.read_layer_types(config, default=common.full_every(4, LINEAR, config))
    return Architecture(mixers, layers, common.read_settings(config), names=Names(delta_projections="separate"))


def _write_olmo_hybrid(model: Model) -> Tree | None:
    deltanet = common.first_mixer(model, "gated-deltanet")
    attention_layers = common.attention_layers(model)
    if deltanet is None or not attention_layers:
        return None
    proposal = {
        **common.write_transformer(model),
        "layer_types": common.write_layer_types(model),
        **common.write_gated_deltanet(deltanet),
        "linear_allow_neg_eigval": deltanet.max_beta == 2,
    }
    if not attention_layers[0].rope.channels:
        proposal["rope_parameters"] = {"rope_theta": None}
    return proposal


OLMO_HYBRID = Family(
    "olmo_hybrid",
    _read_olmo_hybrid,
    _write_olmo_hybrid,
    "OlmoHybridForCausalLM",
    defaults={
        **common.text_defaults(65_536, eos=100_257, pad=100_277),
        "linear_conv_kernel_dim": 4,
        "linear_allow_neg_eigval": True,
    },
)
