"""Continues a batch of prompts, a token at a time."""

import functools
from collections.abc import Collection, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from pydantic import Field, NonNegativeFloat, PositiveInt

from jaxattn.cache import Cache
from jaxattn.errors import InputError, RunError
from jaxattn.model import Model, Weights
from jaxattn.schema import Section

_PIECE = 512  # of a prompt that is read at once


class Sampling(Section):
    temperature: NonNegativeFloat = 0  # 0 is greedy
    top_k: PositiveInt | None = None
    top_p: float = Field(default=1, gt=0, le=1)
    seed: int = Field(default=0, ge=0, lt=2**32)

    def choose(self, logits: Float[Array, " vocab"], key: PRNGKeyArray) -> Int[Array, ""]:
        """The temperature applies first, then `top_k`, then `top_p` to what is left."""
        if not self.temperature:
            return logits.argmax()
        logits = (logits - logits.max()) / self.temperature
        if self.top_k is None and self.top_p == 1:
            return jax.random.categorical(key, logits)
        best, tokens = jax.lax.top_k(logits, min(self.top_k or len(logits), len(logits)))
        shares = jax.nn.softmax(best)
        return tokens[jax.random.categorical(key, jnp.where(shares.cumsum() - shares < self.top_p, best, -jnp.inf))]


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    sampling: Sampling = Sampling(),  # noqa: B008
    *,
    stop_tokens: Collection[int] = (),
    vocab_size: int | None = None,
) -> Iterator[list[int | None]]:
    """Yields each row's next token, or None once it has met a stop token. No id reaches `vocab_size`."""
    if not prompts or not all(map(len, prompts)):
        raise InputError("a prompt has no tokens, so there is nothing to continue")

    @functools.partial(jax.jit, donate_argnames="cache")
    def step(
        weights: Weights, cache: Cache, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
    ) -> tuple[Int[Array, "batch 1"], Cache]:
        logits, cache = model.with_weights(weights).extend(tokens, cache, mask, last_only=True)
        # A row's draws depend on the seed, its number and its length, and not on the other rows.
        keys = jax.random.split(jax.random.key(np.uint32(sampling.seed)), len(tokens))
        keys = jax.vmap(jax.random.fold_in)(keys, cache.lengths)
        chosen = jax.vmap(sampling.choose)(logits[:, 0, :vocab_size], keys)
        return jnp.where(jnp.isnan(logits).any(-1), -1, chosen[:, None]).astype(jnp.int32), cache

    longest = max(map(len, prompts))
    piece = min(longest, _PIECE)
    padded = np.full((len(prompts), longest + -longest % piece), -1, np.int32)
    for row, prompt in zip(padded, prompts, strict=True):
        row[-len(prompt) :] = prompt
    weights, cache = model.weights(), model.init_cache(len(prompts), longest + max_tokens)
    for tokens in np.hsplit(padded, padded.shape[1] // piece):
        latest, cache = step(weights, cache, tokens, tokens >= 0)

    running, real = np.ones(len(prompts), bool), np.ones(latest.shape, bool)
    for count in range(1, max_tokens + 1):
        previous = latest
        if count < max_tokens:  # the device works on the next while this one is shown
            latest, cache = step(weights, cache, latest, real)
        chosen = np.asarray(previous)[:, 0]
        if (chosen[running] < 0).any():
            raise RunError("the logits are NaN: the weights aren't finite, or a token is outside the vocabulary")
        running &= ~np.isin(chosen, list(stop_tokens))
        if not running.any():
            return
        yield [int(token) if alive else None for token, alive in zip(chosen, running, strict=True)]
