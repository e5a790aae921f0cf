"""A decoder: an embedding, pre-norm blocks of a mixer and an MLP, and a head."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxattn.config.mixers import knows_its_layer
from jaxattn.config.model import ModelConfig
from jaxattn.errors import InputError
from jaxattn.layers.cache import BaseCache
from jaxattn.layers.capturing import SownScalars, captured_types
from jaxattn.layers.mixer import Activations, AuxLosses, Mixer, Phase, SegmentIds
from jaxattn.layers.parts import RMSNorm, normal
from jaxattn.layers.roles import LARGE_WEIGHTS, ParamRole, describe_parameters, dotted
from jaxattn.layers.segments import padding
from jaxattn.layers.sequence_parallel import SequenceShard
from jaxattn.model.batch import Batch
from jaxattn.model.block import Block, MixerInput, Stream, check_followers
from jaxattn.model.gated_residual import residual_reader
from jaxattn.model.layer_embedding import TokenInputs
from jaxattn.model.mlp import MLP
from jaxattn.ops.blocks import contract
from jaxattn.ops.checks import check_count, check_integers, check_shapes
from jaxattn.ops.softmax import capped

# Parameters and buffers by dotted path, such as "blocks.0.mixer.q.kernel". This is what a checkpoint stores.
Weights = dict[str, Array]
Logits = Float[Array, "batch time vocab"]

_ENDLESS = 1 << 40


class Cache(BaseCache):
    """What a model keeps between the calls of `extend`. It `can_truncate` if the cache of every layer can."""

    layers: tuple[PyTree, ...]


class ForwardPass(NamedTuple):
    """The results of a model's blocks."""

    hidden: Activations  # what the head reads
    losses: AuxLosses  # for each token, summed over layers
    sown: list[SownScalars]  # for each layer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """The part of a model that a loss differentiates by itself."""

    matrix: Float[Array, "vocab width"]
    softcap: float | None = dataclasses.field(metadata={"static": True})
    divisor: float = dataclasses.field(default=1, metadata={"static": True})

    def __call__(self, hidden: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        logits = contract("...d,vd->...v", hidden, self.matrix.astype(hidden.dtype))
        if self.divisor != 1:
            logits = logits / self.divisor
        return capped(logits, self.softcap)


class Model(nnx.Module):
    """A language model whose blocks repeat a pattern of mixers."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs, blocks: Sequence[Block] = ()) -> None:
        settings = config.model
        assert settings.vocab_size, "the tokenizer sets model.vocab_size"
        self.settings = settings
        shape = settings.vocab_size, settings.width
        self.embedding = nnx.Param(normal(settings.width**-0.5, rngs.params(), shape), role=ParamRole.EMBEDDING)
        if not settings.tie_embeddings:
            self.unembedding = nnx.Param(normal(0.02, rngs.params(), shape), role=ParamRole.EMBEDDING)
        if not blocks:
            blocks = [Block(config, layer, rngs=rngs) for layer in range(settings.depth)]
        self.blocks = nnx.List(blocks)
        self.norm = residual_reader(settings, writes=False, rngs=rngs)
        if settings.layer_embedding_width:
            self.layer_embedding_norm = RMSNorm(settings.layer_embedding_width, settings.norm_eps, jnp.dtype("float32"))
        check_followers(config, self.mixers)

    @classmethod
    def abstract(cls, config: ModelConfig) -> "Model":
        """Returns a model with shapes in place of weights."""

        def build() -> Model:
            rngs = nnx.Rngs(0)
            return cls(config, rngs=rngs, blocks=_blocks_as_copies(config, rngs))

        return jax.eval_shape(build)

    def __call__(
        self, tokens: Int[ArrayLike, "batch time"], segment_ids: Int[ArrayLike, "batch time"] | None = None
    ) -> Logits:
        """Returns the float32 logits of each token's successor."""
        if segment_ids is not None:
            segment_ids = jnp.asarray(segment_ids)
        return _unless_capturing(self, _logits)(self, jnp.asarray(tokens), segment_ids)

    def forward(
        self,
        tokens: Int[ArrayLike, "batch time"],
        segment_ids: Int[ArrayLike, "batch time"] | None = None,
        *,
        phase: Phase = "train",
        remat: bool = False,
        shard: SequenceShard | None = None,
    ) -> ForwardPass:
        """Runs all of the model but its head.

        With a `shard`, the arguments are whole sequences, and the results are this device's part of them.
        """
        tokens = jnp.asarray(tokens)
        if segment_ids is not None:
            segment_ids = jnp.asarray(segment_ids)
        check_shapes(tokens=(tokens, "batch time"), segment_ids=(segment_ids, "batch time"))
        if shard:
            tokens, segment_ids = shard.own((tokens, segment_ids))
        run_block = functools.partial(Block.__call__, segment_ids=segment_ids, phase=phase, shard=shard)
        apply: Callable[..., tuple[Stream, AuxLosses, SownScalars]] = run_block
        if not captured_types(self):  # a transform calls a copy of the block, and what that sows would be lost
            apply = jax.jit(jax.checkpoint(run_block) if remat else run_block)  # alike blocks are traced only once

        stream = self.embed(tokens, segment_ids)
        totals: AuxLosses = {}
        sown_by_layer = []
        for block in self.blocks:
            stream, losses, sown = apply(block, stream)
            sown_by_layer.append(sown)
            if losses:  # or XLA would leave them for last, and keep their inputs until then
                x, losses = jax.lax.optimization_barrier((stream.x, losses))
                stream = stream._replace(x=x)
            for name, loss in losses.items():
                totals[name] = totals.get(name, 0) + loss
        return ForwardPass(self.norm(stream.x), totals, sown_by_layer)

    def mixer_inputs(self, batches: Sequence[Batch]) -> Iterator[list[MixerInput]]:
        """Yields, layer by layer, what the mixer gets for each batch. A layer runs only when the next is asked for."""
        documents = [jnp.asarray(batch.segment_ids) for batch in batches]
        streams = [self.embed(jnp.asarray(batch.inputs), ids) for batch, ids in zip(batches, documents, strict=True)]
        for block in self.blocks:
            pairs = list(zip(streams, documents, strict=True))
            yield [
                MixerInput(block.before_mixer(stream.x, ids), block.followed(stream.shared)) for stream, ids in pairs
            ]
            streams = [through_block(block, stream, ids) for stream, ids in pairs]

    def embed(self, tokens: Int[Array, "batch time"], segment_ids: SegmentIds = None) -> Stream:
        """Starts the residual stream, which stays float32. A token outside the vocabulary gives NaN."""
        check_integers("tokens", tokens)
        if segment_ids is not None:
            tokens = jnp.where(segment_ids >= 0, tokens, 0)
        if tokens.dtype.itemsize < 4:
            tokens = tokens.astype(jnp.int32)
        x = self.embedding[...].at[tokens].get(mode="fill", wrap_negative_indices=False)
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        if self.settings.embedding_scale != 1:
            x = x * self.settings.embedding_scale
        token_inputs = (
            TokenInputs(tokens, x, self.layer_embedding_norm) if self.settings.layer_embedding_width else None
        )
        return Stream(jnp.concatenate([x] * self.settings.residual_streams, axis=-1), {}, token_inputs)

    @property
    def head(self) -> Head:
        matrix = getattr(self, "unembedding", self.embedding)
        return Head(matrix[...], self.settings.logit_softcap, self.settings.logit_divisor)

    def logits(self, hidden: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        return self.head(hidden)

    def init_cache(self, batch: int, max_length: int) -> Cache:
        """Returns an empty cache. If a longer one would be no larger, it can run on without limit."""
        check_count("batch", batch)
        check_count("max_length", max_length)
        layers = tuple(block.init_cache(batch, max_length) for block in self.blocks)
        limit = max_length if self.cache_grows(max_length) else None
        can_truncate = all(isinstance(layer, BaseCache) and layer.can_truncate for layer in layers)
        return Cache.empty(batch, limit, can_truncate, layers=layers)

    def cache_grows(self, beyond: int = _ENDLESS // 2) -> bool:
        """Says whether some layer's cache is larger for more tokens than `beyond`, by default more than any window."""
        return any(mixer.cache_bytes(beyond, 1) < mixer.cache_bytes(_ENDLESS, 1) for mixer in self.mixers)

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

        Running past the cache's `max_length` raises, or under `jit` gives NaN logits. So does a cache whose `lengths`
        were lowered, unless it `can_truncate`.
        """
        tokens = jnp.asarray(tokens)
        real = jnp.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask, bool)
        check_shapes(tokens=(tokens, "batch time"), mask=(real, "batch time"), cache=(cache.lengths, "batch"))
        if len(cache.layers) != len(self.blocks):
            raise InputError(f"the cache has {len(cache.layers)} layers, but the model has {len(self.blocks)}")
        cache.check_next(real.sum(1))
        return _unless_capturing(self, _extend)(self, tokens, cache, real, last_only)

    @property
    def mixers(self) -> list[Mixer]:
        return [block.mixer for block in self.blocks]

    @property
    def mlps(self) -> list[MLP]:
        return [block.mlp for block in self.blocks if block.mlp is not None]

    @property
    def phases(self) -> list[Phase]:
        """The phases that training goes through, in order."""
        return ["dense", "train"] if any(mixer.has_dense_phase for mixer in self.mixers) else ["train"]

    def weights(self) -> Weights:
        """Returns all of its arrays by dotted path: the parameters, and any buffers of a user's layer."""
        return named_weights(self)

    def parameters(self) -> Weights:
        """Returns the weights that are trained."""
        return named_weights(self, nnx.Param)

    def in_compute_dtype(self) -> Self:
        """Returns a copy for inference, whose matrices already have the type to which every call would convert them."""
        weights = self.weights()
        for name, parameter in describe_parameters(self).items():
            if parameter.compute_dtype is not None:
                weights[name] = weights[name].astype(parameter.compute_dtype)
        model = self.with_weights(weights)
        if self.head.matrix.dtype != self.settings.compute_dtype:  # a tied embedding is still looked up in float32
            head = self.head.matrix.astype(self.settings.compute_dtype)
            model.unembedding = nnx.Param(head, role=ParamRole.EMBEDDING)
        return model

    def in_dtype(self, weights: Iterable[tuple[str, ArrayLike]], dtype: str | None) -> Weights:
        """Puts weights for this model on the device, one at a time, with the large ones in `dtype`.

        The other floats become float32, since they are small and need their precision.
        """
        large = {name for name, parameter in describe_parameters(self).items() if parameter.role & LARGE_WEIGHTS}
        on_device = {}
        for name, weight in weights:
            as_stored = jax.device_put(weight)  # the device converts it while the host reads the next
            if not jnp.issubdtype(as_stored.dtype, jnp.floating):
                on_device[name] = as_stored
            elif dtype and name in large:
                on_device[name] = as_stored.astype(dtype)
            else:
                on_device[name] = as_stored.astype(jnp.float32)
        return on_device

    def with_weights(self, weights: Weights) -> Self:
        structure, state = nnx.split(self)
        state = nnx.map_state(lambda path, variable: variable.replace(weights[dotted(path)]), state)
        return nnx.merge(structure, state)


def named_weights(module: nnx.Module, kind: type[nnx.Variable] = nnx.Variable) -> Weights:
    variables = nnx.to_flat_state(nnx.state(module, kind))
    return {dotted(path): variable.get_value() for path, variable in variables}


def _blocks_as_copies(config: ModelConfig, rngs: nnx.Rngs) -> list[Block]:
    """Returns the model's blocks. Building one is slow, so a block that is like an earlier one is a copy of it."""
    depends_on_layer = {name: knows_its_layer(config.mixer(name)) for name in set(config.pattern)}
    choice_followers = Counter(owners.get("choice") for owners in config.owners)
    built: dict[tuple[str, int], Block] = {}
    blocks = []
    for layer, name in enumerate(config.layers):
        key = name, choice_followers[layer]
        if key not in built or depends_on_layer[name]:
            built[key] = Block(config, layer, rngs=rngs)
        blocks.append(jax.tree.map(lambda x: x, built[key]))
    return blocks


def _unless_capturing(model: Model, jitted: Any) -> Callable[..., Any]:
    """Returns the jitted function, or during `nnx.capture` the plain one, since `jax.jit` calls a copy of the model."""
    return jitted.__wrapped__ if captured_types(model) else jitted


@jax.jit
def through_block(block: Block, stream: Stream, segment_ids: SegmentIds) -> Stream:
    return block(stream, segment_ids, "inference")[0]


@jax.jit
def _logits(model: Model, tokens: Int[Array, "batch time"], segment_ids: Int[Array, "batch time"] | None) -> Logits:
    return model.logits(model.forward(tokens, segment_ids, phase="inference").hidden)


@functools.partial(jax.jit, static_argnames="last_only")
def _extend(
    model: Model, tokens: Int[Array, "batch time"], cache: Cache, real: Bool[Array, "batch time"], last_only: bool
) -> tuple[Logits, Cache]:
    sequences = jnp.arange(len(tokens))[:, None]
    counts = real.sum(1, dtype=jnp.int32)
    counts_that_fit = counts
    if cache.max_length is not None:
        counts_that_fit = counts.clip(max=cache.max_length - cache.lengths).clip(0)
    # With each sequence's real tokens moved to its front, a mixer needs no case for padding before or between them.
    tokens = tokens[sequences, jnp.argsort(~real, axis=1, stable=True)]

    stream = model.embed(tokens, padding(tokens[..., None], counts_that_fit))
    extend_block = _unless_capturing(model, jax.jit(functools.partial(Block.extend, seq_lengths=counts_that_fit)))
    layer_caches = []
    for block, layer_cache in zip(model.blocks, cache.layers, strict=True):
        if cache.can_truncate:  # the caller may have lowered the model's lengths
            layer_cache = layer_cache.replace(lengths=jnp.minimum(layer_cache.lengths, cache.lengths))
        stream, layer_cache = extend_block(block, stream, layer_cache)
        layer_caches.append(layer_cache)

    # Where the tokens whose logits are wanted have been moved to.
    moved_to = counts[:, None] - 1 if last_only else real.cumsum(1) - 1
    logits = model.logits(model.norm(stream.x[sequences, moved_to]))
    logits = jnp.where(cache.can_serve(moved_to)[..., None], logits, jnp.nan)
    has_logits = moved_to >= 0 if last_only else real
    logits = jnp.where(has_logits[..., None], logits, 0)
    return logits, cache.replace(layers=tuple(layer_caches)).counting(counts)
