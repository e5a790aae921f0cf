"""The part of a config that describes the model."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, Self

import jax.numpy as jnp
from pydantic import Field, NonNegativeInt, PositiveFloat, field_serializer, model_validator

from jaxattn.config.key_roles import Role, keys_with
from jaxattn.config.mixers import MixerSettings, owner_names, read_mixer, span_of
from jaxattn.errors import InputError, unknown
from jaxattn.layers.attention import QKNorm, check_kv_heads
from jaxattn.layers.mixer import MIXERS
from jaxattn.layers.recurrent_mixer import DecayInit
from jaxattn.layers.rope import RopeBase, RopeFraction, RopeScaling
from jaxattn.layers.sharing import PARTS
from jaxattn.ops import hardware
from jaxattn.ops.backends import Backend
from jaxattn.runtime.schema import Count, Section

# Sizes are bounded far above any real model's, so that a slip of the finger is refused before anything is built.
_MOST_LAYERS = 1024
_MOST_STREAMS = 64
_Width = Annotated[int, Field(ge=1, le=1 << 30)]
_Span = Annotated[int, Field(ge=1, lt=1 << 40)]


class ModelSettings(Section):
    """The `model` section. A mixer inherits each key that its constructor also has, and may set its own."""

    width: _Width
    depth: int = Field(ge=1, le=_MOST_LAYERS)
    mlp_width: _Width
    heads: Count
    kv_heads: Count
    head_dim: Count
    window: _Span
    top_k: _Span
    qk_norm: QKNorm = "none"
    output_gate: bool = False
    rope_base: Annotated[RopeBase, Role.ROPE] = 10_000
    rope_fraction: Annotated[RopeFraction, Role.ROPE] = 1.0
    rope_scaling: Annotated[RopeScaling | None, Role.ROPE] = None
    decay_init: DecayInit = "mamba"
    canon_taps: NonNegativeInt = 0

    vocab_size: _Width | None = None  # filled in from the tokenizer
    tie_embeddings: bool = False
    scale_embeddings: bool = False  # by the root of the width
    embedding_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1  # of what each mixer and MLP adds
    residual_streams: int = Field(default=1, ge=1, le=_MOST_STREAMS)  # several are read and written through gates
    residual_gate_rank: _Width | None = None  # by default an eighth of the width
    layer_embedding_width: int = Field(default=0, ge=0, le=1 << 20)  # of each block's own embedding; 0 is none
    block_scales: bool = False  # whether each block multiplies the residual stream by a stored number
    logit_divisor: PositiveFloat = 1
    activation: Literal["silu", "gelu", "relu2"] = "silu"  # the last has no gate
    mlp_bias: bool = False
    norm_eps: PositiveFloat = 1e-6
    pre_norms: bool = True
    post_norms: bool = False
    logit_softcap: PositiveFloat | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    backend: Annotated[Backend, Role.SPEED] = "auto"

    @model_validator(mode="after")
    def _heads_form_groups(self) -> Self:
        check_kv_heads(self.heads, self.kv_heads)
        return self

    @model_validator(mode="after")
    def _layer_embeddings_have_one_stream(self) -> Self:
        if self.layer_embedding_width and self.residual_streams > 1:
            raise InputError("model.layer_embedding_width can't be combined with model.residual_streams")
        return self

    @property
    def embedding_scale(self) -> float:
        return self.embedding_multiplier * (self.width**0.5 if self.scale_embeddings else 1)

    @property
    def compute_dtype(self) -> jnp.dtype:
        """Returns the type of activations. Weights are trained in float32."""
        if self.dtype == "auto":
            return jnp.dtype("bfloat16" if hardware.has_bfloat16() else "float32")
        return jnp.dtype(self.dtype)


ROPE_KEYS = keys_with(ModelSettings, Role.ROPE)


class ModelConfig(Section):
    """A size, some named mixers, and a pattern of their names that repeats over the depth."""

    model: Annotated[ModelSettings, Role.SHAPE]
    mixers: Annotated[dict[str, dict[str, Any]], Role.SHAPE] = Field(min_length=1)
    pattern: Annotated[list[str], Role.SHAPE] = Field(min_length=1)

    def mixer(self, name: str) -> MixerSettings:
        values = self.mixers[name]
        owners = [self.mixers[owner] for owner in owner_names(values).values() if owner in self.mixers]
        return read_mixer(name, values, self.model, owners)

    @property
    def layers(self) -> list[str]:
        return [self.pattern[index % len(self.pattern)] for index in range(self.model.depth)]

    @property
    def owners(self) -> list[dict[str, int]]:
        """Lists for each layer the one whose "kv" or "choice" it follows: the last before it with the name it gives."""
        last_with_name: dict[str, int] = {}
        owners = []
        for layer, name in enumerate(self.layers):
            owners.append({part: last_with_name[owner] for part, owner in owner_names(self.mixers[name]).items()})
            last_with_name[name] = layer
        return owners

    def followers(self, layer: int, part: str) -> list[int]:
        """Returns the layers that follow this one's "kv" or "choice"."""
        return [follower for follower, owners in enumerate(self.owners) if owners.get(part) == layer]

    @property
    def sharing_groups(self) -> list[list[int]]:
        """Divides the layers into groups, so that each is with its owners and followers. Most are by themselves."""
        group_of = list(range(self.model.depth))
        for layer, owners in enumerate(self.owners):
            joined = {group_of[member] for member in (layer, *owners.values())}
            group_of = [min(joined) if group in joined else group for group in group_of]
        return [[layer for layer, group in enumerate(group_of) if group == first] for first in sorted(set(group_of))]

    @property
    def period(self) -> int:
        """Returns the fewest layers that hold the pattern's ratio."""
        sizes = range(1, len(self.pattern) + 1)
        return next(size for size in sizes if self.pattern[:size] * (len(self.pattern) // size) == self.pattern)

    @property
    def spans(self) -> list[tuple[str, int]]:
        """Lists each window or `top_k` in use."""
        spans = {span_of(self.mixer(name)) for name in self.pattern}
        return sorted(span for span in spans if span)

    def on_any_device(self) -> Self:
        """Returns the same model, with every backend left to `auto`."""
        mixers = {name: {key: keys[key] for key in keys if key != "backend"} for name, keys in self.mixers.items()}
        return self.replace(model=self.model.replace(backend="auto"), mixers=mixers)

    def with_dtype(self, dtype: str | None) -> Self:
        return self.replace(model=self.model.replace(dtype=dtype)) if dtype else self

    def with_mixers(self, change: Callable[[MixerSettings], MixerSettings]) -> Self:
        return self.replace(mixers={name: change(self.mixer(name)).model_dump() for name in self.mixers})

    def with_layers(self, layers: Sequence[MixerSettings]) -> Self:
        """Returns a copy with these mixers, one for each layer. A layer that changes its kind is named after that.

        A follower gives its owner's old name. That is the last earlier layer of the name which doesn't itself follow.
        """
        keeps_its_name = [
            given == self.mixer(old) or (given.kind == self.mixer(old).kind and self._become_alike(old, layers))
            for old, given in zip(self.layers, layers, strict=True)
        ]
        kept_names = set(itertools.compress(self.layers, keeps_its_name))
        mixers: dict[str, MixerSettings] = {}
        old_name_of: dict[str, str] = {}
        new_name_of_owner: dict[tuple[str, str], str] = {}
        names = []
        for old, given, keeps in zip(self.layers, layers, keeps_its_name, strict=True):
            followed = owner_names(dict(given))
            new = given.replace(**{f"{part}_from": new_name_of_owner[owner, part] for part, owner in followed.items()})
            stem = f"{new.kind}-follower" if followed else new.kind
            for name in _numbered(old if keeps else stem):
                is_free = name not in mixers and (name not in kept_names or (keeps and name == old))
                # Layers that had different names never share one, since a follower finds its owner by name.
                if is_free or (old_name_of.get(name) == old and mixers[name] == new):
                    break
            names.append(name)
            mixers[name] = new
            old_name_of[name] = old
            new_name_of_owner |= {(old, part): name for part in PARTS if part not in followed}
        period = len(self.pattern)
        repeats = all(name == names[layer % period] for layer, name in enumerate(names))
        pattern = names[:period] if repeats else names
        return self.replace(mixers={name: mixer.model_dump() for name, mixer in mixers.items()}, pattern=pattern)

    def _become_alike(self, name: str, layers: Sequence[MixerSettings]) -> bool:
        """Says whether all the layers that have this name get the same one of those mixers."""
        first, *others = (mixer for old, mixer in zip(self.layers, layers, strict=True) if old == name)
        return all(other == first for other in others)

    @model_validator(mode="after")
    def _every_mixer_is_valid_and_placed(self) -> Self:
        for name in self.pattern:
            if name not in self.mixers:
                raise unknown("mixer in pattern", name, self.mixers)
        for name, values in self.mixers.items():
            if name not in self.pattern and "kind" not in values:
                raise unknown("mixer", name, self.pattern)
            self.mixer(name)
        for name in dict.fromkeys(self.pattern):
            self._check_owners(name)
        needed = max(map(self.pattern.index, self.pattern)) + 1
        if self.model.depth < needed:
            left_out = self.pattern[needed - 1]
            raise InputError(f"model.depth={self.model.depth} leaves out the {left_out!r} mixer; the least is {needed}")
        return self

    def _check_owners(self, name: str) -> None:
        earlier = self.pattern[: self.pattern.index(name)]
        for part, owner in owner_names(self.mixers[name]).items():
            key = f"mixers.{name}.{part}_from={owner}"
            if owner not in earlier:
                raise InputError(f"{key} needs a layer of that name before the first {name!r} in the pattern")
            settings = dict(self.mixer(owner))
            if settings.get(f"{part}_from"):
                raise InputError(f"{key} names a follower; name its owner, {settings[f'{part}_from']}")
            if f"{part}_from" not in settings:
                raise InputError(f"{key} names a layer of kind {settings['kind']}, which has no {part} to share")
            for kind in (settings["kind"], self.mixers[name]["kind"]):
                # Sharing doesn't call `__call__` or `extend`, so it would skip whatever a subclass does there.
                if "variant" not in vars(MIXERS[kind]):
                    raise InputError(f"{key} needs built-in layers on both sides, and {kind} is not one")

    @field_serializer("mixers")
    def _with_defaults(self, mixers: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """A stored config spells out defaults, which may change, and leaves out what is inherited."""
        return {
            name: self.mixer(name).model_dump(exclude=ModelSettings.model_fields.keys() - values.keys())
            for name, values in mixers.items()
        }


def _numbered(name: str) -> Iterator[str]:
    """Yields the name, and then `NAME-2`, `NAME-3` and so on."""
    yield name
    for number in itertools.count(2):
        yield f"{name}-{number}"
