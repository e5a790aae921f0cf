"""A model's training step and its decoding step, as jobs for `in_turn`.

Both compile from shapes alone, since many compile side by side and one model's arrays can fill the chip.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PyTree

from benchmarks import timing
from benchmarks.cases import DECODING_BATCH
from jaxattn.config.run import RunConfig
from jaxattn.model.batch import Batch
from jaxattn.model.decoder import Cache, Logits, Model, Weights
from jaxattn.model.devices import Devices
from jaxattn.training.step import TrainStep
from jaxattn.tuning import measure
from jaxattn.tuning.isolation import Row


def time_step(step: jax.stages.Compiled, state: PyTree, *fixed: Any) -> Iterator[Row]:
    """`step` maps `(state, *fixed)` to the next state, in the same memory, and to results that must be finite."""

    def advance() -> PyTree:
        nonlocal state
        state, results = step(state, *fixed)
        return state, results

    yield {"peak_bytes": timing.peak_bytes(step)}
    if all(np.isfinite(result).all() for result in jax.tree.leaves(advance()[1])):
        yield {"seconds": measure.seconds(advance)}
    else:
        yield {"problem": "its results are not finite"}


def training(config: RunConfig) -> Iterator[Row]:
    devices = Devices(jax.devices()[:1])
    train_step, shape = TrainStep(config, devices), (config.train.batch, config.train.length)
    step = train_step.compiled("train")
    yield {}
    inputs, targets = np.random.RandomState(0).randint(config.model.vocab_size or 0, size=(2, *shape), dtype=np.int32)
    batch = devices.shard(Batch(inputs, targets, np.zeros(shape, np.int32)), train_step.batch)
    yield from time_step(step, train_step.start(0), batch, np.float32(1e-4))


def decoding(config: RunConfig) -> Iterator[Row]:
    """Of the token that fills the cache. Its entries are random, so that an indexer's choice is scattered."""
    portable, length = config.on_any_device(), config.train.length

    def served() -> Model:
        return Model(portable, rngs=nnx.Rngs(0)).in_compute_dtype()

    model = nnx.eval_shape(served)

    def filled() -> Cache:
        cache = model.init_cache(DECODING_BATCH, length)

        def full(x: Array) -> Array:
            is_length = jnp.issubdtype(x.dtype, jnp.integer)
            return x + length - 1 if is_length else jax.random.normal(jax.random.key(0), x.shape, x.dtype)

        layers = jax.tree.map(full, cache.layers)
        return cache.replace(layers=layers).counting(jnp.full_like(cache.lengths, length - 1))

    def extend(cache: Cache, weights: Weights, tokens: Array) -> tuple[Cache, Logits]:
        logits, extended = model.with_weights(weights).extend(tokens, cache, last_only=True)
        # The lengths stay, so that every timed step is the same one.
        return jax.tree.map(
            lambda old, new: old if jnp.issubdtype(old.dtype, jnp.integer) else new, cache, extended
        ), logits

    tokens, fill = jnp.zeros((DECODING_BATCH, 1), jnp.int32), jax.jit(filled).lower().compile()
    step = jax.jit(extend, donate_argnums=0).lower(fill.out_info, model.weights(), tokens).compile()
    yield {}
    yield from time_step(step, fill(), served().weights(), tokens)
