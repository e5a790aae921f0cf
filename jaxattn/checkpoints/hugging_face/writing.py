"""Finds a Hugging Face `config.json` for one of our models: it proposes one for each family, and reads each back."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from flax import nnx

from jaxattn.checkpoints.hugging_face.families import Description, describe
from jaxattn.checkpoints.hugging_face.values import FULL, INDEXED, LINEAR, WINDOW, Tree
from jaxattn.config.model import ModelConfig
from jaxattn.errors import InputError
from jaxattn.layers.mask import Mask
from jaxattn.layers.rope import Rope
from jaxattn.model.decoder import Model

_CLASSES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "ministral": "Ministral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "smollm3": "SmolLM3",
    "olmo3": "Olmo3",
    "gemma2": "Gemma2",
    "gemma3_text": "Gemma3",
    "mamba": "Mamba",
    "mamba2": "Mamba2",
    "qwen3_5_text": "Qwen3_5",
    "olmo_hybrid": "OlmoHybrid",
    "granitemoehybrid": "GraniteMoeHybrid",
    "nemotron_h": "NemotronH",
}
_TYPES = {"attention": FULL, "mla": FULL, "window": WINDOW, "mla-dsa": INDEXED}
# What a module holds that has no bearing on its output.
_IRRELEVANT = {"backend", "dtype", "param_dtype", "decay_init", "offset", "precision", "in_features", "out_features"}


def find_config(config: ModelConfig, origin: Tree | None) -> tuple[Tree, Description]:
    """The first that describes the same model. `origin` is that of the published model which this one began as."""
    ours, nearest = _traits(Model.abstract(config)), list[tuple[list[str], str]]()
    tied = {"tie_word_embeddings": config.model.tie_embeddings}
    for proposal in (*([origin | tied] if origin else []), *_proposals(config)):
        try:
            description = describe(proposal)
            theirs = _traits(Model.abstract(description.config))
        except InputError:
            continue
        if not (differing := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]):
            kind = proposal["model_type"]
            return proposal | (
                {"architectures": [f"{_CLASSES[kind]}ForCausalLM"]} if kind in _CLASSES else {}
            ), description
        nearest.append(([_said(key, ours, theirs) for key in differing], proposal["model_type"]))
    kinds = sorted({config.mixer(name).kind for name in config.pattern})
    if not nearest:
        raise InputError(f"no Hugging Face family has {' with '.join(kinds)} layers as this model has them")
    parts, family = min(nearest, key=lambda each: len(each[0]))
    listed = "; ".join(list(dict.fromkeys(parts))[:4])
    raise InputError(f"no Hugging Face family can express this model; the nearest, {family}, lacks: {listed}")


def _said(key: str, ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """A whole module that only one side has is named once, in place of each of its settings."""
    other = theirs if key in ours else ours
    modules = itertools.accumulate(key.split("."), "{}.{}".format)
    part = next((name for name in modules if not any(each.startswith(f"{name}.") for each in other)), key)
    name = re.sub(r"blocks\.\d+\.", "", part)
    if ours.get(key) is None:
        return f"a model without {name}"
    return f"{name} = {ours[key]}" if part == key else name


def _traits(model: Model) -> dict[str, Any]:
    """All that decides a model's output beside its weights' values, however its config spelled it."""
    settings = model.settings
    found: dict[str, Any] = {"embedding scale": settings.embedding_scale, "logit_softcap": settings.logit_softcap}
    found |= {"logit_divisor": settings.logit_divisor} | {
        f"blocks.{at}.kind": each.kind for at, each in enumerate(model.mixers)
    }
    for path, module in nnx.iter_modules(model):
        for key, value in vars(module).items() if path else ():
            if isinstance(value, Rope):
                value = (
                    _rope(value) | {"pairs": value.channels // 2, "interleaved": value.interleaved}
                    if value.channels > 1
                    else None
                )
            if isinstance(value, int | float | str | Mask | dict) and key not in _IRRELEVANT and key[0] != "_":
                found[".".join(map(str, (*path, key)))] = float(f"{value:.12g}") if isinstance(value, float) else value
    return found | {name: f"weights of shape {weight.shape}" for name, weight in model.weights().items()}


def _rope(rope: Rope) -> Tree:
    found: Tree = {"rope_type": "default", "rope_theta": float(rope.base)}
    if (scaling := rope.scaling) is None:
        return found
    found |= {"rope_type": scaling.kind, "factor": float(scaling.factor)}
    if scaling.kind == "llama3":
        found |= {"low_freq_factor": float(scaling.slow_turns), "high_freq_factor": float(scaling.fast_turns or 4)}
    if scaling.kind == "yarn":
        found |= {
            "beta_slow": float(scaling.slow_turns),
            "beta_fast": float(scaling.fast_turns or 32),
            "truncate": scaling.truncate,
        }
    found |= {"attention_factor": float(scaling.gain)} if scaling.gain != 1 or scaling.kind == "yarn" else {}
    return found | ({} if scaling.kind == "linear" else {"original_max_position_embeddings": scaling.original_length})


def _proposals(config: ModelConfig) -> Iterator[Tree]:
    """Each need only be right if its family can express the model, and must be one that transformers accepts."""
    size, model = config.model, Model.abstract(config)
    types = [_TYPES.get(mixer.kind, LINEAR) for mixer in model.mixers]
    shared = {"vocab_size": size.vocab_size, "hidden_size": size.width, "num_hidden_layers": size.depth}
    shared |= {"tie_word_embeddings": size.tie_embeddings}
    by_kind: dict[str, Any] = {mixer.kind: mixer for mixer in reversed(model.mixers)}
    attending = [mixer for mixer in model.mixers if mixer.kind in ("attention", "window")]
    blocks = shared | {"intermediate_size": size.mlp_width, "rms_norm_eps": size.norm_eps} | _attention(attending, size)
    if LINEAR not in types:
        proposed = _of_attention(blocks, attending, types, size) if len(attending) == size.depth else {}
    elif "gated-deltanet" in by_kind:
        proposed = _of_delta(blocks | {"layer_types": types}, by_kind["gated-deltanet"], attending)
    elif ssm := by_kind.get("mamba2") or by_kind.get("mamba"):
        proposed = _of_state_spaces(shared, blocks, ssm, attending, model, types)
    else:
        proposed = {}
    return ({"model_type": kind} | values for kind, values in proposed.items())


def _attention(attending: list[Any], size: Any) -> Tree:
    if not attending:
        return {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": size.head_dim}
    first = attending[0]
    heads = {
        "num_attention_heads": first.heads,
        "num_key_value_heads": first.kv_shapes[0][0],
        "head_dim": first.head_dim,
    }
    return heads | {"rope_parameters": _rope(next((each.rope for each in attending if each.rope.channels), first.rope))}


def _of_attention(blocks: Tree, attending: list[Any], types: list[str], size: Any) -> dict[str, Tree]:
    first, window = attending[0], next((each.mask.window for each in attending if each.mask.window), None)
    activation, bias = {"gelu": "gelu_pytorch_tanh"}.get(size.activation, size.activation), first.q.bias is not None
    plain, listed = blocks | {"hidden_act": activation}, {"sliding_window": window, "layer_types": types}
    ropes = {name: _rope(each.rope) for name, each in zip(types, attending, strict=True)}
    by_layer = {"rope_parameters": dict.fromkeys((FULL, WINDOW), _rope(first.rope)) | ropes}
    sliding, biased = listed | {"use_sliding_window": bool(window)}, {"attention_bias": bias}
    gemma = blocks | listed | biased | {"hidden_activation": activation, "final_logit_softcapping": size.logit_softcap}
    gemma |= {"query_pre_attn_scalar": round(first.scale**-2), "sliding_window": window or 4096}
    has_rope = {"no_rope_layers": [int(each.rope.channels > 0) for each in attending], "mlp_bias": size.mlp_bias}
    found = {
        "llama": plain | biased | {"mlp_bias": size.mlp_bias},
        "mistral": plain | {"sliding_window": window},
        "ministral": plain | listed,
        "qwen2": plain | sliding,
        "qwen3": plain | sliding | biased,
        "smollm3": plain | sliding | biased | has_rope,
        "olmo3": plain | listed | biased | by_layer | {"sliding_window": window or 4096},
        "gemma2": gemma | {"attn_logit_softcapping": first.softcap},
        "gemma3_text": gemma | by_layer,
    }
    is_uneven = size.width % first.heads
    return {kind: found[kind] for kind in found if not (is_uneven and kind.startswith(("llama", "gemma")))}


def _of_delta(blocks: Tree, delta: Any, attending: list[Any]) -> dict[str, Tree]:
    blocks |= {"linear_num_value_heads": delta.heads, "linear_num_key_heads": delta.key_heads}
    blocks |= {"linear_key_head_dim": delta.head_dim, "linear_value_head_dim": delta.value_dim}
    blocks |= {"linear_conv_kernel_dim": delta.conv.kernel.shape[0]}
    if not attending:
        return {"qwen3_5_text": blocks}
    fraction, rope = attending[0].rope.channels / attending[0].head_dim, blocks["rope_parameters"]
    olmo = {"linear_allow_neg_eigval": delta.max_beta == 2} | (
        {} if fraction else {"rope_parameters": {"rope_theta": None}}
    )
    qwen = {"rope_parameters": rope | {"partial_rotary_factor": fraction}}
    return {"qwen3_5_text": blocks | qwen, "olmo_hybrid": blocks | olmo}


def _of_state_spaces(
    shared: Tree, blocks: Tree, ssm: Any, attending: list[Any], model: Model, types: list[str]
) -> dict[str, Tree]:
    size, (heads, state, head_dim) = model.settings, ssm.state_shape
    expand, rest = divmod(heads * head_dim, size.width)
    taps, conv_bias, bias = ssm.conv.kernel.shape[0], ssm.conv.bias is not None, ssm.out.bias is not None
    own = {"conv_kernel": taps, "use_conv_bias": conv_bias, "use_bias": bias, "layer_norm_epsilon": size.norm_eps}
    alone = shared | own | {"state_size": state, "expand": expand}
    if ssm.kind == "mamba":
        return {} if rest else {"mamba": alone}
    groups = ssm.norm.groups
    listed = [
        each for name, block in zip(types, model.blocks, strict=True) for each in [name, "mlp"][: 1 + bool(block.mlp)]
    ]
    nemotron = {
        key: blocks[key] for key in blocks if key not in ("rope_parameters", "rms_norm_eps", "num_hidden_layers")
    }
    nemotron |= own | {"layers_block_type": listed, "mamba_num_heads": heads, "mamba_head_dim": head_dim}
    nemotron |= {"ssm_state_size": state, "n_groups": groups, "mlp_bias": size.mlp_bias}
    if rest:  # the others can't have an inner size that is no multiple of the width
        return {"nemotron_h": nemotron}
    granite = blocks | {"layer_types": types, "num_local_experts": 0, "shared_intermediate_size": size.mlp_width}
    granite |= {"mamba_n_heads": heads, "mamba_d_head": head_dim, "mamba_d_state": state, "mamba_n_groups": groups}
    granite |= {"mamba_expand": expand, "mamba_d_conv": taps, "mamba_conv_bias": conv_bias, "mamba_proj_bias": bias}
    granite |= {"embedding_multiplier": size.embedding_scale, "residual_multiplier": size.residual_multiplier}
    granite |= {"logits_scaling": size.logit_divisor}
    for first in attending[:1]:
        granite |= {"attention_multiplier": first.scale, "attention_bias": first.q.bias is not None}
        granite |= {"position_embedding_type": "rope" if first.rope.channels else "nope"}
    mamba2 = alone | {"num_heads": heads, "head_dim": head_dim, "n_groups": groups}
    return {"mamba2": mamba2, "granitemoehybrid": granite, "nemotron_h": nemotron}
