"""The `model` section of a config. A mixer inherits each key that it shares with it, and may set its own."""

from typing import Literal, Self

import jax
import jax.numpy as jnp
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from jaxattn.ops.backends import Backend
from jaxattn.schema import Section


class Heads(Section):
    heads: PositiveInt
    head_dim: PositiveInt
    backend: Backend = "auto"


class AttentionStyle(Heads):
    """What published models vary beside the mixing itself, and a comparison holds equal."""

    kv_heads: PositiveInt
    qk_norm: Literal["none", "rms", "zero-centred"] = "none"
    output_gate: bool = False
    rope_base: PositiveFloat = 10_000
    rope_fraction: float = Field(1.0, ge=0, le=1)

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
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"

    @property
    def arithmetic(self) -> jnp.dtype:
        """The type of activations. Weights are always float32."""
        if self.dtype == "auto":
            return jnp.dtype("float32" if jax.default_backend() == "cpu" else "bfloat16")
        return jnp.dtype(self.dtype)
