"""What a mixer is. The model, trainer, cost model and report ask it, and never branch on its kind."""

import abc
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxattn.errors import InputError, unknown
from jaxattn.layers.size import Size
from jaxattn.schema import Section

# "dense" is the first `train.dense_fraction` of the steps, for a model with a mixer that asks for it.
Phase = Literal["dense", "train", "inference"]
Activations = Float[Array, "batch time width"]
AuxLosses = dict[str, Float[Array, "batch time"]]
# For each of some tokens, the length of its document so far, itself included; and what each of them costs.
Lengths = Float[np.ndarray, " tokens"]
Flops = Float[np.ndarray, " tokens"]


class Context(NamedTuple):
    segment_ids: Int[Array, "batch time"] | None
    positions: Int[Array, "#batch time"]
    phase: Phase


class MixerConfig(Section):
    kind: str

    @property
    def span(self) -> tuple[str, int] | None:
        """The key that limits how many tokens a query reads, and its value."""
        return None


MIXERS: dict[str, type["Mixer"]] = {}


class Mixer(nnx.Module, abc.ABC):
    """A subclass that states a `kind` can be named in a config."""

    kind: ClassVar[str]
    Config: ClassVar[type[MixerConfig]]
    has_dense_phase: ClassVar[bool] = False
    # Attributes whose parameters take no weight decay. Vectors never do.
    no_decay: ClassVar[tuple[str, ...]] = ()
    # Attributes whose parameters learn from the auxiliary losses alone.
    auxiliary: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "kind" in vars(cls):
            MIXERS[cls.kind] = cls

    @abc.abstractmethod
    def __init__(self, config: Any, size: Size, *, rngs: nnx.Rngs) -> None: ...

    @abc.abstractmethod
    def __call__(self, x: Activations, context: Context) -> tuple[Activations, AuxLosses]: ...

    @abc.abstractmethod
    def forward_flops(self, lengths: Lengths) -> Flops:
        """At inference, with two for each multiply-add."""

    def train_flops(self, lengths: Lengths, phase: Phase) -> Flops:
        return 3 * self.forward_flops(lengths)

    @abc.abstractmethod
    def cache_bytes(self, length: int, entry_bytes: int) -> int:
        """What one sequence keeps in order to decode, if a cached activation takes `entry_bytes`."""

    def decode_bytes(self, length: int, entry_bytes: int) -> int:
        """How much of that one decoding step reads."""
        return self.cache_bytes(length, entry_bytes)


def mixer_config(name: str, values: dict[str, Any], size: Size) -> MixerConfig:
    """Validates one entry of a config's `mixers`, with the keys that it inherits from `size`."""
    if "kind" not in values:
        raise InputError(f"mixers.{name}.kind is missing; the choices: {', '.join(MIXERS)}")
    if str(values["kind"]) not in MIXERS:
        raise unknown(f"mixers.{name}.kind", str(values["kind"]), MIXERS)
    schema = MIXERS[values["kind"]].Config
    return schema.parse(size.model_dump(include=set(schema.model_fields)) | values, prefix=f"mixers.{name}.")
