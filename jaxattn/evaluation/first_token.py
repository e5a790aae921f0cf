"""How much attention a model parks on a document's first token."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxattn.data.batches import Batch
from jaxattn.devices import Devices
from jaxattn.evaluation.excerpt import Excerpt
from jaxattn.evaluation.layers import context_of
from jaxattn.model import Model, Weights


def first_token_mass(model: Model, excerpt: Excerpt, batch: int, devices: Devices) -> list[float | None]:
    """For each layer, a mean over its heads and the queries that are scored; None for a layer without a softmax.

    The first token's own query is left out, since it has nothing else to read.
    """

    def row_sums(weights: Weights, batch: Batch) -> tuple[list[Float[Array, " batch"] | None], Float[Array, " batch"]]:
        trained, segment_ids = model.with_weights(weights), jnp.asarray(batch.segment_ids)
        context = context_of(segment_ids)
        x, counted = trained.embed(jnp.asarray(batch.inputs), context), batch.scored & (context.positions > 0)
        sums = []
        for layer, block in enumerate(trained.blocks):
            mass = block.mixer.first_token_mass(block.mixer_norm(x), context._replace(layer=layer))
            sums.append(None if mass is None else mass.mean(-1, "float32").sum(1, where=counted))
            x, _ = block(x, context._replace(layer=layer))
        return sums, counted.sum(1)

    measure, rows = jax.jit(devices.on_shares(row_sums)), devices.rows_to_hold(batch)
    weights = jax.device_put(model.weights(), devices.everywhere)
    results = [jax.device_get(measure(weights, devices.shard(each.batch, rows))) for each in excerpt.passages(rows)]
    sums, count = jax.tree.map(lambda *parts: float(np.sum(parts, dtype=float)), *results)
    return [None if total is None or not count else total / count for total in sums]
