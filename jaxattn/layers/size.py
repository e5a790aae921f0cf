"""The `model` section of a config. A mixer inherits each key that it shares with it, and may set its own."""

from typing import Literal, Self

import jax
import jax.numpy as jnp
from pydantic import PositiveFloat, PositiveInt, model_validator

from jaxattn.layers.rope import RopeStyle
from jaxattn.ops.backends import Backend
from jaxattn.schema import Section


class Heads(Section):
    heads: PositiveInt
    head_dim: PositiveInt
    backend: Backend = "auto"


class AttentionStyle(RopeStyle, Heads):
    """What published models vary beside the mixing itself, and a comparison holds equal."""

    kv_heads: PositiveInt
    qk_norm: Literal["none", "rms", "zero-centred"] = "none"
    output_gate: bool = False

    @model_validator(mode="after")
    def _heads_form_groups(self) -> Self:
        if self.heads % self.kv_heads:
            divisors = [count for count in range(1, self.heads + 1) if self.heads % count == 0]
            best = min(divisors, key=lambda count: abs(count - self.kv_heads))
            raise ValueError(f"kv_heads={self.kv_heads} must divide heads={self.heads}; the nearest is {best}")
        return self


class Size(AttentionStyle):
    width: PositiveInt
    depth: PositiveInt
    mlp_width: PositiveInt
    window: PositiveInt
    top_k: PositiveInt
    vocab_size: PositiveInt | None = None  # filled in from the tokenizer
    tie_embeddings: bool = False
    scale_embeddings: bool = False  # by the root of the width
    activation: Literal["silu", "gelu"] = "silu"
    mlp_bias: bool = False
    norm_eps: PositiveFloat = 1e-6
    post_norms: bool = False  # on what each mixer and MLP adds, as in Gemma
    logit_softcap: PositiveFloat | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"

    @property
    def arithmetic(self) -> jnp.dtype:
        """The type of activations. Weights are always float32."""
        if self.dtype == "auto":
            return jnp.dtype("float32" if jax.default_backend() == "cpu" else "bfloat16")
        return jnp.dtype(self.dtype)
