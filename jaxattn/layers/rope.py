"""Rotary position embeddings (RoPE), and the ways to stretch them over a longer context."""

import dataclasses
import math
from typing import Annotated, Literal, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from jaxattn.runtime.schema import Section

Frequencies = Float[np.ndarray, " pairs"]
RopeBase = Annotated[float, Field(gt=1)]
RopeFraction = Annotated[float, Field(ge=0, le=1)]


class RopeScaling(Section):
    """Slows channels down by `factor`: all of them, or those that turn seldom in `original_length` tokens."""

    kind: Literal["linear", "llama3", "yarn"]
    factor: PositiveFloat
    original_length: PositiveInt | None = None
    slow_turns: PositiveFloat = 1  # a channel with fewer turns is slowed in full
    fast_turns: PositiveFloat | None = None  # one with more is left alone; 4 for llama3, 32 for yarn
    magnitude: PositiveFloat | None = None  # of the rotated channels; yarn's grows with the factor's logarithm
    truncate: bool = True  # yarn's ramp starts and ends on whole channels

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.kind != "linear" and self.original_length is None:
            raise ValueError(f"{self.kind} needs original_length")
        if self.kind != "linear" and self.slow_turns > self._fast_turns:
            raise ValueError(f"slow_turns={self.slow_turns:g} is more than fast_turns={self._fast_turns:g}")
        return self

    @property
    def _fast_turns(self) -> float:
        return self.fast_turns or (32 if self.kind == "yarn" else 4)

    @property
    def gain(self) -> float:
        return self.magnitude or (yarn_gain(self.factor) if self.kind == "yarn" else 1)

    def scaled(self, frequencies: Frequencies, base: float) -> Frequencies:
        if self.kind == "linear" or self.original_length is None:
            return frequencies / self.factor
        pairs, most_turns = len(frequencies), self.original_length / (2 * math.pi)
        if self.kind == "llama3":
            slowed = np.interp(most_turns * frequencies, [self.slow_turns, self._fast_turns], [1, 0])
        else:
            low, high = (pairs * math.log(most_turns / turns, base) for turns in (self._fast_turns, self.slow_turns))
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, 2 * pairs - 1)
            slowed = np.clip((np.arange(pairs) - low) / (high - low or 1e-3), 0, 1)
        return frequencies * (1 - slowed + slowed / self.factor)


def yarn_gain(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotates the first `channels` in pairs: neighbours if `interleaved`, or else one half with the other."""

    channels: int
    base: float = 10_000
    scaling: RopeScaling | None = None
    interleaved: bool = False

    def __call__(
        self, x: Float[Array, "batch time heads dim"], positions: Int[Array, "#batch time"]
    ) -> Float[Array, "batch time heads dim"]:
        pairs, scaling = self.channels // 2, self.scaling
        if not pairs:
            return x
        frequencies = self.base ** (-np.arange(pairs) / pairs)
        if scaling:
            frequencies = scaling.scaled(frequencies, self.base)
        angles = positions[..., None, None] * frequencies.astype(np.float32)
        cos, sin = ((scaling.gain if scaling else 1) * wave(angles) for wave in (jnp.cos, jnp.sin))
        # Otherwise XLA computes them again for each head of each layer, and in the backward pass.
        cos, sin = lax.optimization_barrier((cos, sin))
        if self.interleaved:
            a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
            rotated = [jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(*x.shape[:-1], -1)]
        else:
            a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
            rotated = [a * cos - b * sin, a * sin + b * cos]
        return jnp.concatenate([*rotated, x[..., 2 * pairs :]], axis=-1).astype(x.dtype)
