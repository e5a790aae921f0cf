"""One block of the decoder: a mixer and an MLP, each behind a norm and added to the residual stream."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from jaxattn.config.mixers import build_mixer, owner_names
from jaxattn.config.model import ModelConfig
from jaxattn.errors import InputError
from jaxattn.layers import declarations
from jaxattn.layers.capturing import SownScalars, call_and_collect, captured_types, show
from jaxattn.layers.mixer import MIXERS, Activations, AuxLosses, Phase, SegmentIds, SeqLengths
from jaxattn.layers.parts import RMSNorm
from jaxattn.layers.roles import has_auxiliary_weights
from jaxattn.layers.sequence_parallel import SequenceShard
from jaxattn.layers.sharing import Shared
from jaxattn.layers.short_conv import ShortConvolution
from jaxattn.model.gated_residual import GatedResidual, residual_reader
from jaxattn.model.layer_embedding import LayerEmbedding, TokenInputs
from jaxattn.model.mlp import build_mlp

Residual = Float[Array, "batch time streams*width"]
# What the last layer of each name has shared, for the names that some layer follows.
SharedByName = dict[str, Shared]


class Stream(NamedTuple):
    """All that passes from one block to the next."""

    x: Residual
    shared: SharedByName
    token_inputs: TokenInputs | None  # if the blocks have embeddings of their own


class MixerInput(NamedTuple):
    """What a block gives its mixer."""

    x: Activations
    shared: Shared  # empty unless the mixer is a follower


class Mixed(NamedTuple):
    """What a block gets from its mixer."""

    output: Activations
    losses: AuxLosses
    sown: SownScalars
    shared: SharedByName  # by this block and the earlier ones


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, layer: int, *, rngs: nnx.Rngs) -> None:
        model = config.model
        name = config.pattern[layer % len(config.pattern)]
        settings = config.mixer(name)
        try:
            self.mixer = build_mixer(
                MIXERS[settings.kind],
                settings,
                model.width,
                rngs=rngs,
                dtype=model.compute_dtype,
                depth=model.depth,
                layer=layer,
                norm_eps=model.norm_eps,
                layers_served=1 + len(config.followers(layer, "choice")),
            )
            declarations.check_state(self.mixer)
            if model.residual_streams > 1 and not settings.pre_norms:
                raise InputError("pre_norms=false can't be combined with model.residual_streams")
        except InputError as error:
            raise InputError(f"mixers.{name}: {error}") from None

        self.owners = tuple(owner_names(dict(settings)).items())
        is_followed = any(name in owner_names(config.mixers[other]).values() for other in set(config.pattern))
        self.shares_as = name if is_followed else None

        self.dtype = model.compute_dtype
        self.multiplier = model.residual_multiplier
        norm = functools.partial(RMSNorm, model.width, model.norm_eps, model.compute_dtype)
        self.mixer_norm = residual_reader(model, rngs=rngs) if settings.pre_norms else None
        self.mixer_post_norm = norm() if settings.post_norms else None
        self.mlp_norm = residual_reader(model, rngs=rngs) if settings.mlp and settings.pre_norms else None
        self.mlp = build_mlp(model, settings.mlp_width_scale, rngs=rngs) if settings.mlp else None
        self.mlp_post_norm = norm() if settings.mlp and settings.post_norms else None
        # A Canon layer (Allen-Zhu, Physics of Language Models 4.1) gives any mixer the last few tokens for free.
        self.canon = ShortConvolution(model.width, settings.canon_taps, rngs=rngs) if settings.canon_taps else None
        self.layer_embedding = LayerEmbedding(model, rngs=rngs) if model.layer_embedding_width else None
        self.stream_scale = nnx.Variable(jnp.ones(1, jnp.float32)) if model.block_scales else None

    def __call__(
        self, stream: Stream, segment_ids: SegmentIds, phase: Phase, shard: SequenceShard | None = None
    ) -> tuple[Stream, AuxLosses, SownScalars]:
        normed = self.before_mixer(stream.x, segment_ids, shard)
        mixed = self.mix(normed, stream.shared, segment_ids, phase, shard)
        return self.after_mixer(stream._replace(shared=mixed.shared), mixed.output), mixed.losses, mixed.sown

    def mix(
        self, x: Activations, shared: SharedByName, segment_ids: SegmentIds, phase: Phase, shard: SequenceShard | None
    ) -> Mixed:
        """Calls the mixer on its input `x`."""
        mixer = self.mixer
        followed = self.followed(shared)
        teaches_an_indexer = has_auxiliary_weights(mixer) or "choice" in followed
        if teaches_an_indexer and not captured_types(mixer):  # what a copy of the mixer sows would be lost
            # No other layer waits for an indexer's gradients, so XLA would leave them for last, and keep what they
            # need of every layer until then. In the backward pass, this ties them to the input's gradient.
            mixer, followed, x = jax.lax.optimization_barrier((mixer, followed, x))

        def call(mixer: Any) -> tuple[Activations, AuxLosses, Shared]:
            if followed or self.shares_as:
                return mixer.call_and_share(x, segment_ids, phase, shard, followed)
            if shard is None:
                output, losses = mixer.with_losses(x, segment_ids, phase)
            elif mixer.splits_time:
                output, losses = mixer.with_losses(x, segment_ids, phase, shard=shard)
            else:
                output, losses = shard.own(mixer.with_losses(shard.whole(x), shard.segment_ids, phase))
            return output, losses, {}

        (output, losses, to_share), sown = call_and_collect(call, mixer)
        return Mixed(output, losses, sown, self.with_shared(shared, to_share))

    def followed(self, shared: SharedByName) -> Shared:
        """Returns the parts that the mixer takes from its owners. It is empty unless the mixer is a follower."""
        return {part: shared[owner][part] for part, owner in self.owners}

    def with_shared(self, shared: SharedByName, to_share: Shared) -> SharedByName:
        return shared | {self.shares_as: to_share} if self.shares_as else shared

    def init_cache(self, batch: int, max_length: int) -> PyTree:
        """Returns the mixer's empty cache. With a Canon layer, it is paired with the convolution's last inputs."""
        cache = self.mixer.init_cache(batch, max_length)
        if self.canon is None:
            return cache
        return cache, jnp.zeros((batch, *self.canon.tail_shape), self.dtype)

    def extend(self, stream: Stream, cache: PyTree, seq_lengths: SeqLengths) -> tuple[Stream, PyTree]:
        normed = self._read(stream.x, self.mixer_norm)
        if self.canon is not None:
            cache, tail = cache
            convolved, tail = self.canon.extend(normed, tail, seq_lengths)
            normed = normed + convolved

        def call(mixer: Any) -> tuple[Activations, PyTree, Shared]:
            if self.owners or self.shares_as:
                return mixer.extend_and_share(normed, cache, seq_lengths, self.followed(stream.shared))
            output, extended = mixer.extend(normed, cache, seq_lengths)
            return output, extended, {}

        (mixed, cache, to_share), _ = call_and_collect(call, self.mixer)
        stream = stream._replace(shared=self.with_shared(stream.shared, to_share))
        return self.after_mixer(stream, mixed), cache if self.canon is None else (cache, tail)

    def before_mixer(self, x: Residual, segment_ids: SegmentIds, shard: SequenceShard | None = None) -> Activations:
        """Returns the mixer's input, given the residual stream."""
        normed = self._read(x, self.mixer_norm)
        if self.canon is None:
            return normed
        return normed + self.canon(normed, segment_ids, shard)

    def after_mixer(self, stream: Stream, mixed: Activations) -> Stream:
        """Returns the stream with the mixer's output added, and then the MLP's."""
        x = self._add(stream.x, mixed, self.mixer_norm, self.mixer_post_norm)
        if self.mlp is not None:
            transformed = self.mlp(self._read(x, self.mlp_norm))
            x = self._add(x, transformed, self.mlp_norm, self.mlp_post_norm)
        if self.layer_embedding is not None:
            assert stream.token_inputs is not None
            x = x + self.layer_embedding(x, stream.token_inputs)
        if self.stream_scale is not None:
            x = x * self.stream_scale[...]
        return stream._replace(x=show(self, "hidden", x))

    def _read(self, x: Residual, norm: RMSNorm | GatedResidual | None) -> Activations:
        return norm(x) if norm else x.astype(self.dtype)

    def _add(
        self, x: Residual, added: Activations, pre_norm: RMSNorm | GatedResidual | None, post_norm: RMSNorm | None
    ) -> Residual:
        if post_norm is not None:
            added = post_norm(added)
        if self.multiplier != 1:
            added = self.multiplier * added
        if isinstance(pre_norm, GatedResidual):
            added = pre_norm.spread(added, x)
        return x + added


def check_followers(config: ModelConfig, mixers: Sequence[Any]) -> None:
    """Raises unless each follower can read what its owner shares."""
    for name, mixer, owners in zip(config.layers, mixers, config.owners, strict=True):
        for part, owner in owners.items():
            needed = mixer.layout_of(part)
            given = mixers[owner].layout_of(part)
            if needed != given:
                raise InputError(f"mixers.{name} needs {needed}, but mixers.{config.layers[owner]} has {given}")
