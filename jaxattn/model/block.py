"""One block of the decoder: a mixer and an MLP, each behind a norm and added to the residual stream."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import PyTree

from jaxattn.config.mixers import build_mixer
from jaxattn.config.model import ModelConfig
from jaxattn.errors import InputError
from jaxattn.layers import declarations
from jaxattn.layers.mixer import MIXERS, Activations, AuxLosses, Phase, SegmentIds, SeqLengths
from jaxattn.layers.parts import RMSNorm
from jaxattn.layers.roles import has_auxiliary_weights
from jaxattn.layers.sequence_parallel import SequenceShard
from jaxattn.layers.short_conv import ShortConvolution
from jaxattn.model.mlp import build_mlp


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
            )
            declarations.check_state(self.mixer)
        except InputError as error:
            raise InputError(f"mixers.{name}: {error}") from None

        self.dtype = model.compute_dtype
        self.multiplier = model.residual_multiplier
        norm = functools.partial(RMSNorm, model.width, model.norm_eps, model.compute_dtype)
        self.mixer_norm = norm() if settings.pre_norms else None
        self.mixer_post_norm = norm() if settings.post_norms else None
        self.mlp_norm = norm() if settings.mlp and settings.pre_norms else None
        self.mlp = build_mlp(model, rngs=rngs) if settings.mlp else None
        self.mlp_post_norm = norm() if settings.mlp and settings.post_norms else None
        # A Canon layer (Allen-Zhu, Physics of Language Models 4.1) gives any mixer the last few tokens for free.
        self.canon = ShortConvolution(model.width, settings.canon_taps, rngs=rngs) if settings.canon_taps else None

    def __call__(
        self, x: Activations, segment_ids: SegmentIds, phase: Phase, shard: SequenceShard | None = None
    ) -> tuple[Activations, AuxLosses]:
        mixer = self.mixer
        normed = self.before_mixer(x, segment_ids, shard)
        if has_auxiliary_weights(mixer):
            # No other layer waits for these weights' gradients, so XLA would leave them for last, and keep what they
            # need of every layer until then. In the backward pass, this ties them to the input's gradient.
            mixer, normed = jax.lax.optimization_barrier((mixer, normed))
        arrays_before = jax.tree.leaves(mixer)
        if shard is None:
            mixed, losses = mixer.with_losses(normed, segment_ids, phase)
        elif mixer.splits_time:
            mixed, losses = mixer.with_losses(normed, segment_ids, phase, shard=shard)
        else:
            of_whole_sequences = mixer.with_losses(shard.whole(normed), shard.segment_ids, phase)
            mixed, losses = shard.own(of_whole_sequences)
        declarations.check_unchanged(mixer, arrays_before)
        return self.after_mixer(x, mixed), losses

    def init_cache(self, batch: int, max_length: int) -> PyTree:
        """Returns the mixer's empty cache. With a Canon layer, it is paired with the convolution's last inputs."""
        cache = self.mixer.init_cache(batch, max_length)
        if self.canon is None:
            return cache
        return cache, jnp.zeros((batch, *self.canon.tail_shape), self.dtype)

    def extend(self, x: Activations, cache: PyTree, seq_lengths: SeqLengths) -> tuple[Activations, PyTree]:
        normed = self._read(x, self.mixer_norm)
        if self.canon is None:
            mixed, cache = self.mixer.extend(normed, cache, seq_lengths)
            return self.after_mixer(x, mixed), cache
        mixer_cache, tail = cache
        convolved, tail = self.canon.extend(normed, tail, seq_lengths)
        mixed, mixer_cache = self.mixer.extend(normed + convolved, mixer_cache, seq_lengths)
        return self.after_mixer(x, mixed), (mixer_cache, tail)

    def before_mixer(self, x: Activations, segment_ids: SegmentIds, shard: SequenceShard | None = None) -> Activations:
        """Returns the mixer's input, given the residual stream."""
        normed = self._read(x, self.mixer_norm)
        if self.canon is None:
            return normed
        return normed + self.canon(normed, segment_ids, shard)

    def after_mixer(self, x: Activations, mixed: Activations) -> Activations:
        """Returns the residual stream with the mixer's output added, and then the MLP's."""
        x = self._add(x, mixed, self.mixer_post_norm)
        if self.mlp is None:
            return x
        transformed = self.mlp(self._read(x, self.mlp_norm))
        return self._add(x, transformed, self.mlp_post_norm)

    def _read(self, x: Activations, norm: RMSNorm | None) -> Activations:
        return norm(x) if norm else x.astype(self.dtype)

    def _add(self, x: Activations, added: Activations, norm: RMSNorm | None) -> Activations:
        if norm is not None:
            added = norm(added)
        if self.multiplier != 1:
            added = self.multiplier * added
        return x + added
