"""A decoder: an embedding, pre-norm blocks of a mixer and an MLP, and a head."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int
from pydantic import Field, field_serializer, model_validator

from jaxattn.errors import InputError, unknown
from jaxattn.layers.mixer import MIXERS, Activations, AuxLosses, Context, Mixer, MixerConfig, Phase, mixer_config
from jaxattn.layers.parts import RMSNorm, projection
from jaxattn.layers.size import Size
from jaxattn.ops.blocks import contract
from jaxattn.ops.checks import check_integers, check_shapes
from jaxattn.ops.documents import positions
from jaxattn.schema import Section

# Parameters by dotted path, such as "blocks.0.mixer.q.kernel". This is what is trained and stored.
Weights = dict[str, Array]


class ModelConfig(Section):
    """A size, some named mixers, and a pattern of their names that repeats over the depth."""

    model: Size
    mixers: dict[str, dict[str, Any]] = Field(min_length=1)
    pattern: list[str] = Field(min_length=1)

    def mixer(self, name: str) -> MixerConfig:
        return mixer_config(name, self.mixers[name], self.model)

    @property
    def layers(self) -> list[str]:
        return [self.pattern[index % len(self.pattern)] for index in range(self.model.depth)]

    @property
    def spans(self) -> list[tuple[str, int]]:
        """Each window or `top_k` in use."""
        return sorted({span for name in set(self.pattern) if (span := self.mixer(name).span)})

    def on_any_device(self) -> Self:
        """The same model, with every backend left to `auto`."""
        mixers = {name: {key: own[key] for key in own if key != "backend"} for name, own in self.mixers.items()}
        return self.replace(model=self.model.replace(backend="auto"), mixers=mixers)

    @model_validator(mode="after")
    def _every_mixer_is_valid_and_placed(self) -> Self:
        for name in self.pattern:
            if name not in self.mixers:
                raise unknown("mixer in pattern", name, self.mixers)
        for name, values in self.mixers.items():
            if name not in self.pattern and "kind" not in values:
                raise unknown("mixer", name, self.pattern)
            self.mixer(name)
        needed = max(map(self.pattern.index, self.pattern)) + 1
        if self.model.depth < needed:
            left_out = self.pattern[needed - 1]
            raise InputError(f"model.depth={self.model.depth} leaves out the {left_out!r} mixer; the least is {needed}")
        return self

    @field_serializer("mixers")
    def _with_defaults(self, mixers: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """A stored config spells out defaults, which may change, and leaves out what is inherited."""
        return {
            name: self.mixer(name).model_dump(exclude=Size.model_fields.keys() - values.keys())
            for name, values in mixers.items()
        }


class MLP(nnx.Module):
    def __init__(self, size: Size, *, rngs: nnx.Rngs) -> None:
        self.gate = projection(size.width, size.mlp_width, size, rngs)
        self.up = projection(size.width, size.mlp_width, size, rngs)
        self.down = projection(size.mlp_width, size.width, size, rngs, residual=True)

    def __call__(self, x: Activations) -> Activations:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


class Block(nnx.Module):
    def __init__(self, config: MixerConfig, size: Size, *, rngs: nnx.Rngs) -> None:
        self.mixer_norm = RMSNorm(size.width, size)
        self.mixer = MIXERS[config.kind](config, size, rngs=rngs)
        self.mlp_norm = RMSNorm(size.width, size)
        self.mlp = MLP(size, rngs=rngs)

    def __call__(self, x: Activations, context: Context) -> tuple[Activations, AuxLosses]:
        mixed, losses = self.mixer(self.mixer_norm(x), context)
        x += mixed
        return x + self.mlp(self.mlp_norm(x)), losses


class Model(nnx.Module):
    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.size = size = config.model
        assert size.vocab_size, "the tokenizer sets model.vocab_size"
        shape = size.vocab_size, size.width
        self.embedding = nnx.Param(size.width**-0.5 * jax.random.normal(rngs.params(), shape, jnp.float32))
        if not size.tie_embeddings:
            self.unembedding = nnx.Param(0.02 * jax.random.normal(rngs.params(), shape, jnp.float32))
        self.blocks = nnx.List([Block(config.mixer(name), size, rngs=rngs) for name in config.layers])
        self.norm = RMSNorm(size.width, size)

    @classmethod
    def abstract(cls, config: ModelConfig) -> "Model":
        """A model with shapes in place of weights."""
        return nnx.eval_shape(lambda: cls(config, rngs=nnx.Rngs(0)))

    def __call__(
        self, tokens: Int[ArrayLike, "batch time"], segment_ids: Int[ArrayLike, "batch time"] | None = None
    ) -> Float[Array, "batch time vocab"]:
        """The float32 logits of each token's successor."""
        return self.logits(self.hidden(tokens, segment_ids, phase="inference")[0])

    def hidden(
        self,
        tokens: Int[ArrayLike, "batch time"],
        segment_ids: Int[ArrayLike, "batch time"] | None = None,
        *,
        phase: Phase = "train",
        remat: bool = False,
    ) -> tuple[Activations, AuxLosses]:
        """What the head reads, and each auxiliary loss for each token, summed over layers."""
        tokens, segment_ids = jnp.asarray(tokens), None if segment_ids is None else jnp.asarray(segment_ids)
        check_shapes(tokens=(tokens, "batch time"), segment_ids=(segment_ids, "batch time"))
        check_integers("tokens", tokens)
        places = jnp.arange(tokens.shape[1])[None]
        if segment_ids is not None:
            tokens, places = jnp.where(segment_ids >= 0, tokens, 0), positions(segment_ids)
        context = Context(segment_ids, places, phase)

        def apply(block: Block, x: Activations) -> tuple[Activations, AuxLosses]:
            return block(x, context)

        # The residual stream stays float32. A token outside the vocabulary gives NaN, not its neighbour's row.
        x = self.embedding[...].at[tokens].get(mode="fill", wrap_negative_indices=False)
        totals: AuxLosses = {}
        for block in self.blocks:
            x, losses = (jax.checkpoint(apply) if remat else apply)(block, x)
            totals |= {name: totals.get(name, 0) + loss for name, loss in losses.items()}
        return self.norm(x), totals

    def logits(self, hidden: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        head = self.embedding if self.size.tie_embeddings else self.unembedding
        return contract("...d,vd->...v", hidden, head[...].astype(hidden.dtype))

    @property
    def mixers(self) -> list[Mixer]:
        return [block.mixer for block in self.blocks]

    @property
    def phases(self) -> list[Phase]:
        """Those that training goes through, in order."""
        return ["dense", "train"] if any(mixer.has_dense_phase for mixer in self.mixers) else ["train"]

    def weights(self) -> Weights:
        return {_dotted(path): variable.get_value() for path, variable in nnx.to_flat_state(nnx.state(self))}

    def with_weights(self, weights: Weights) -> "Model":
        structure, state = nnx.split(self)
        return nnx.merge(structure, nnx.map_state(lambda path, old: old.replace(weights[_dotted(path)]), state))


def _dotted(path: tuple) -> str:
    return ".".join(map(str, path))
