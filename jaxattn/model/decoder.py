"""A decoder: an embedding, pre-norm blocks of a mixer and an MLP, and a head."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxattn.config.mixers import knows_its_layer
from jaxattn.config.model import ModelConfig
from jaxattn.errors import InputError
from jaxattn.layers.kv_cache import check_room
from jaxattn.layers.mixer import Activations, AuxLosses, Mixer, Phase, SegmentIds
from jaxattn.layers.parts import RMSNorm, normal
from jaxattn.layers.segments import padding
from jaxattn.layers.sequence_parallel import SequenceShard
from jaxattn.model.batch import Batch
from jaxattn.model.block import Block
from jaxattn.ops.blocks import contract
from jaxattn.ops.checks import check_count, check_integers, check_shapes
from jaxattn.ops.softmax import capped

# Parameters and buffers by dotted path, such as "blocks.0.mixer.q.kernel". This is what a checkpoint stores.
Weights = dict[str, Array]
Logits = Float[Array, "batch time vocab"]

_ENDLESS = 1 << 40


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """What a model keeps between the calls of `extend`."""

    lengths: Int[Array, " batch"]  # the tokens that each sequence has seen, however few of them a layer keeps
    layers: tuple[PyTree, ...]
    max_length: int | None = dataclasses.field(metadata={"static": True})  # None is no limit


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """The part of a model that a loss differentiates by itself."""

    matrix: Float[Array, "vocab width"]
    softcap: float | None = dataclasses.field(metadata={"static": True})
    divisor: float = dataclasses.field(default=1, metadata={"static": True})

    def __call__(self, hidden: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        logits = contract("...d,vd->...v", hidden, self.matrix.astype(hidden.dtype))
        return capped(logits if self.divisor == 1 else logits / self.divisor, self.softcap)


class Model(nnx.Module):
    """A language model whose blocks repeat a pattern of mixers."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs, blocks: Sequence[Block] = ()) -> None:
        self.settings = settings = config.model
        assert settings.vocab_size, "the tokenizer sets model.vocab_size"
        shape = settings.vocab_size, settings.width
        self.embedding = nnx.Param(normal(settings.width**-0.5, rngs.params(), shape))
        if not settings.tie_embeddings:
            self.unembedding = nnx.Param(normal(0.02, rngs.params(), shape))
        self.blocks = nnx.List(blocks or [Block(config, layer, rngs=rngs) for layer in range(settings.depth)])
        self.norm = RMSNorm(settings.width, settings.norm_eps, settings.compute_dtype)

    @classmethod
    def abstract(cls, config: ModelConfig) -> "Model":
        """A model with shapes in place of weights. Building a block is slow, so alike ones are copies."""

        def build() -> Model:
            rngs, alike = (
                nnx.Rngs(0),
                {
                    name: config.pattern.index(name)
                    for name in set(config.pattern)
                    if not knows_its_layer(config.mixer(name))
                },
            )
            block = functools.cache(lambda layer: Block(config, layer, rngs=rngs))
            blocks = [
                jax.tree.map(lambda x: x, block(alike.get(name, layer))) for layer, name in enumerate(config.layers)
            ]
            return cls(config, rngs=rngs, blocks=blocks)

        return jax.eval_shape(build)

    def __call__(
        self, tokens: Int[ArrayLike, "batch time"], segment_ids: Int[ArrayLike, "batch time"] | None = None
    ) -> Logits:
        """The float32 logits of each token's successor."""
        return _logits(self, jnp.asarray(tokens), None if segment_ids is None else jnp.asarray(segment_ids))

    def hidden(
        self,
        tokens: Int[ArrayLike, "batch time"],
        segment_ids: Int[ArrayLike, "batch time"] | None = None,
        *,
        phase: Phase = "train",
        remat: bool = False,
        shard: SequenceShard | None = None,
    ) -> tuple[Activations, AuxLosses]:
        """What the head reads, and each auxiliary loss for each token, summed over layers.

        With a `shard`, the arguments are whole sequences, and the results are this device's part of them.
        """
        tokens, segment_ids = jnp.asarray(tokens), None if segment_ids is None else jnp.asarray(segment_ids)
        check_shapes(tokens=(tokens, "batch time"), segment_ids=(segment_ids, "batch time"))
        if shard:
            tokens, segment_ids = shard.own((tokens, segment_ids))
        run = functools.partial(Block.__call__, segment_ids=segment_ids, phase=phase, shard=shard)
        apply = jax.jit(jax.checkpoint(run) if remat else run)  # so that alike blocks are traced only once
        x, totals = self.embed(tokens, segment_ids), AuxLosses()
        for block in self.blocks:
            x, losses = apply(block, x)
            if losses:  # or XLA would leave them for last, and keep their inputs until then
                x, losses = jax.lax.optimization_barrier((x, losses))
            totals |= {name: totals.get(name, 0) + loss for name, loss in losses.items()}
        return self.norm(x), totals

    def mixer_inputs(self, batches: Sequence[Batch]) -> Iterator[list[Activations]]:
        """For each layer in turn, what its mixer gets for each batch. A layer runs only when the next is asked for."""
        documents = [jnp.asarray(batch.segment_ids) for batch in batches]
        streams = [self.embed(jnp.asarray(batch.inputs), ids) for batch, ids in zip(batches, documents, strict=True)]
        for block in self.blocks:
            yield [block.before_mixer(x, ids) for x, ids in zip(streams, documents, strict=True)]
            streams = [through_block(block, x, ids) for x, ids in zip(streams, documents, strict=True)]

    def embed(self, tokens: Int[Array, "batch time"], segment_ids: SegmentIds = None) -> Activations:
        """The residual stream, which stays float32. A token outside the vocabulary gives NaN, not another's vector."""
        check_integers("tokens", tokens)
        tokens = tokens if segment_ids is None else jnp.where(segment_ids >= 0, tokens, 0)
        tokens = tokens.astype(jnp.int32) if tokens.dtype.itemsize < 4 else tokens
        x = self.embedding[...].at[tokens].get(mode="fill", wrap_negative_indices=False)
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        return x if self.settings.embedding_scale == 1 else x * self.settings.embedding_scale

    @property
    def head(self) -> Head:
        matrix = getattr(self, "unembedding", self.embedding)
        return Head(matrix[...], self.settings.logit_softcap, self.settings.logit_divisor)

    def logits(self, hidden: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        return self.head(hidden)

    def init_cache(self, batch: int, max_length: int) -> Cache:
        """An empty cache. If a longer one would be no larger, it can run on without limit."""
        check_count("batch", batch)
        check_count("max_length", max_length)
        grows = any(mixer.cache_bytes(max_length, 1) < mixer.cache_bytes(_ENDLESS, 1) for mixer in self.mixers)
        layers = tuple(block.init_cache(batch, max_length) for block in self.blocks)
        return Cache(jnp.zeros(batch, jnp.int32), layers, max_length if grows else None)

    def extend(
        self,
        tokens: Int[ArrayLike, "batch time"],
        cache: Cache,
        mask: Bool[ArrayLike, "batch time"] | None = None,
        last_only: bool = False,
    ) -> tuple[Logits, Cache]:
        """Continues each sequence's document, with the logits that one pass over all of it gives.

        Args:
            mask: Marks the real tokens. The others, wherever they are, change nothing and get logits of zero.
            last_only: Only the logits of each sequence's last real token, with a time axis of one.

        Running past the cache's `max_length` raises, or under `jit` gives NaN logits.
        """
        tokens = jnp.asarray(tokens)
        real = jnp.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask, bool)
        check_shapes(tokens=(tokens, "batch time"), mask=(real, "batch time"), cache=(cache.lengths, "batch"))
        if len(cache.layers) != len(self.blocks):
            raise InputError(f"the cache has {len(cache.layers)} layers, but the model has {len(self.blocks)}")
        check_room(cache.lengths + real.sum(1), cache.max_length)
        return _extend(self, tokens, cache, real, last_only)

    @property
    def mixers(self) -> list[Mixer]:
        return [block.mixer for block in self.blocks]

    @property
    def phases(self) -> list[Phase]:
        """Those that training goes through, in order."""
        return ["dense", "train"] if any(mixer.has_dense_phase for mixer in self.mixers) else ["train"]

    def weights(self) -> Weights:
        """All of its arrays by dotted path: the parameters, and any buffers of a user's layer."""
        return named_weights(self)

    def parameters(self) -> Weights:
        """The weights that are trained."""
        return named_weights(self, nnx.Param)

    def in_compute_dtype(self) -> Self:
        """A copy for inference, whose matrices are already in the type to which every call would convert them."""
        model = nnx.clone(self)
        for _, part in nnx.iter_modules(model):
            if isinstance(part, nnx.Linear) and part.dtype is not None:
                part.kernel = nnx.Param(part.kernel[...].astype(part.dtype))
        if self.head.matrix.dtype != self.settings.compute_dtype:  # a tied embedding is still looked up in float32
            model.unembedding = nnx.Param(self.head.matrix.astype(self.settings.compute_dtype))
        return model

    def with_weights(self, weights: Weights) -> Self:
        structure, state = nnx.split(self)
        return nnx.merge(structure, nnx.map_state(lambda path, old: old.replace(weights[_dotted(path)]), state))


def named_weights(module: nnx.Module, kind: type[nnx.Variable] = nnx.Variable) -> Weights:
    return {_dotted(path): variable.get_value() for path, variable in nnx.to_flat_state(nnx.state(module, kind))}


def in_dtype(name: str, weight: ArrayLike, dtype: str | None) -> Array:
    """On the device. Only the matrices take a narrower type, since the rest are small and need their precision."""
    is_matrix = name.endswith(("embedding", ".kernel"))
    is_float = jnp.issubdtype(jnp.result_type(weight), jnp.floating)
    return jnp.asarray(weight, (dtype if dtype and is_matrix else "float32") if is_float else None)


def _dotted(path: tuple) -> str:
    return ".".join(map(str, path))


@jax.jit
def through_block(block: Block, x: Activations, segment_ids: SegmentIds) -> Activations:
    return block(x, segment_ids, "inference")[0]


@jax.jit
def _logits(model: Model, tokens: Int[Array, "batch time"], segment_ids: Int[Array, "batch time"] | None) -> Logits:
    return model.logits(model.hidden(tokens, segment_ids, phase="inference")[0])


@functools.partial(jax.jit, static_argnames="last_only")
def _extend(
    model: Model, tokens: Int[Array, "batch time"], cache: Cache, real: Bool[Array, "batch time"], last_only: bool
) -> tuple[Logits, Cache]:
    # With each sequence's real tokens moved to its front, a mixer needs no case for padding before or between them.
    sequences, counts = jnp.arange(len(tokens))[:, None], real.sum(1, dtype=jnp.int32)
    fitting = counts if cache.max_length is None else counts.clip(max=cache.max_length - cache.lengths).clip(0)
    tokens = tokens[sequences, jnp.argsort(~real, axis=1, stable=True)]
    x, layers = model.embed(tokens, padding(tokens[..., None], fitting)), []
    extend = jax.jit(functools.partial(Block.extend, seq_lengths=fitting))
    for block, kept in zip(model.blocks, cache.layers, strict=True):
        x, kept = extend(block, x, kept)
        layers.append(kept)

    places = (counts[:, None] if last_only else real.cumsum(1)) - 1
    logits = model.logits(model.norm(x[sequences, places]))
    if cache.max_length is not None:
        logits = jnp.where((cache.lengths[:, None] + places < cache.max_length)[..., None], logits, jnp.nan)
    logits = jnp.where((places >= 0 if last_only else real)[..., None], logits, 0)
    return logits, Cache(cache.lengths + counts, tuple(layers), cache.max_length)
