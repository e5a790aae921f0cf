"""One block of the decoder: a mixer and a SwiGLU MLP, each behind a norm and added to the residual stream."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import PyTree

from jaxattn.config.mixers import build_mixer
from jaxattn.config.model import ModelConfig, ModelSettings
from jaxattn.errors import InputError
from jaxattn.layers import declarations
from jaxattn.layers.mixer import MIXERS, Activations, AuxLosses, Phase, SegmentIds, SeqLengths
from jaxattn.layers.parts import RMSNorm, projection
from jaxattn.layers.sequence_parallel import SequenceShard
from jaxattn.layers.short_conv import ShortConvolution


class MLP(nnx.Module):
    def __init__(self, settings: ModelSettings, *, rngs: nnx.Rngs) -> None:
        linear = functools.partial(projection, bias=settings.mlp_bias, dtype=settings.compute_dtype, rngs=rngs)
        self.activation = settings.activation
        self.gate = None if self.activation == "relu2" else linear(settings.width, settings.mlp_width)
        self.up = linear(settings.width, settings.mlp_width)
        self.down = linear(settings.mlp_width, settings.width, depth=settings.depth)

    def __call__(self, x: Activations) -> Activations:
        if self.gate is None:
            return self.down(jnp.square(jax.nn.relu(self.up(x))))
        # Recomputing the activation is cheaper than writing it to memory and reading it back.
        gated = jax.checkpoint(lambda gate, up: getattr(jax.nn, self.activation)(gate) * up)
        return self.down(gated(self.gate(x), self.up(x)))


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, layer: int, *, rngs: nnx.Rngs) -> None:
        model, name = config.model, config.pattern[layer % len(config.pattern)]
        own, norm = config.mixer(name), functools.partial(RMSNorm, model.width, model.norm_eps, model.compute_dtype)
        given = {"dtype": model.compute_dtype, "depth": model.depth, "layer": layer, "norm_eps": model.norm_eps}
        try:
            self.mixer = build_mixer(MIXERS[own.kind], own, model.width, rngs=rngs, **given)
            declarations.check_state(self.mixer)
        except InputError as error:
            raise InputError(f"mixers.{name}: {error}") from None
        self.dtype, self.multiplier = model.compute_dtype, model.residual_multiplier
        self.mixer_norm = norm() if own.pre_norms else None
        self.mixer_post_norm = norm() if own.post_norms else None
        self.mlp_norm = norm() if own.mlp and own.pre_norms else None
        self.mlp = MLP(model, rngs=rngs) if own.mlp else None
        self.mlp_post_norm = norm() if own.mlp and own.post_norms else None
        # A Canon layer (Allen-Zhu, Physics of Language Models 4.1) gives any mixer the last few tokens for free.
        self.canon = ShortConvolution(model.width, own.canon_taps, rngs=rngs) if own.canon_taps else None

    def __call__(
        self, x: Activations, segment_ids: SegmentIds, phase: Phase, shard: SequenceShard | None = None
    ) -> tuple[Activations, AuxLosses]:
        mixer, normed = self.mixer, self.before_mixer(x, segment_ids, shard)
        if mixer.auxiliary:
            # No other layer waits for these weights' gradients, so XLA would leave them for last, and keep what they
            # need of every layer until then. In the backward pass, this ties them to the input's gradient.
            mixer, normed = jax.lax.optimization_barrier((mixer, normed))
        arrays = jax.tree.leaves(mixer)
        if shard is None:
            mixed, losses = mixer.with_losses(normed, segment_ids, phase)
        elif mixer.splits_time:
            mixed, losses = mixer.with_losses(normed, segment_ids, phase, shard=shard)
        else:
            mixed, losses = shard.own(mixer.with_losses(shard.whole(normed), shard.segment_ids, phase))
        declarations.check_unchanged(mixer, arrays)
        return self.after_mixer(x, mixed), losses

    def init_cache(self, batch: int, max_length: int) -> PyTree:
        """The mixer's. With a Canon layer, that and the convolution's last inputs."""
        cache = self.mixer.init_cache(batch, max_length)
        return (cache, jnp.zeros((batch, *self.canon.tail_shape), self.dtype)) if self.canon else cache

    def extend(self, x: Activations, cache: PyTree, seq_lengths: SeqLengths) -> tuple[Activations, PyTree]:
        normed = self._read(x, self.mixer_norm)
        if self.canon:
            cache, tail = cache
            nearby, tail = self.canon.extend(normed, tail, seq_lengths)
            normed += nearby
        mixed, cache = self.mixer.extend(normed, cache, seq_lengths)
        return self.after_mixer(x, mixed), (cache, tail) if self.canon else cache

    def before_mixer(self, x: Activations, segment_ids: SegmentIds, shard: SequenceShard | None = None) -> Activations:
        normed = self._read(x, self.mixer_norm)
        return normed + self.canon(normed, segment_ids, shard) if self.canon else normed

    def after_mixer(self, x: Activations, mixed: Activations) -> Activations:
        x = self._add(x, mixed, self.mixer_post_norm)
        return self._add(x, self.mlp(self._read(x, self.mlp_norm)), self.mlp_post_norm) if self.mlp else x

    def _read(self, x: Activations, norm: RMSNorm | None) -> Activations:
        return norm(x) if norm else x.astype(self.dtype)

    def _add(self, x: Activations, added: Activations, norm: RMSNorm | None) -> Activations:
        added = norm(added) if norm else added
        return x + (added if self.multiplier == 1 else self.multiplier * added)
