"""How much attention a model parks on a document's first token."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxattn.evaluation.probes.probe import HeldOut, Probe
from jaxattn.evaluation.subset import EvalSubset
from jaxattn.layers import positions
from jaxattn.model.batch import Batch
from jaxattn.model.decoder import Model, Weights
from jaxattn.model.devices import Devices

Sums = Float[Array, "batch ..."]

_SINK = 0.3  # a head that gives the first token more uses it as a sink (Gu et al., arxiv.org/abs/2410.10781)


class FirstToken(Probe):
    """The attention that the first token gets, and the share of heads that are sinks, over all softmax layers."""

    name = "first-token"

    def measure(self, held_out: HeldOut) -> dict[str, float]:
        measures = first_token_probes(held_out.model, held_out.subset, held_out.scorer.batch, held_out.devices)
        means = {}
        for name, by_layer in measures.items():
            of_softmax_layers = [value for value in by_layer if value is not None]
            if of_softmax_layers:
                means[name] = float(np.mean(of_softmax_layers))
        return means


def first_token_probes(model: Model, subset: EvalSubset, batch: int, devices: Devices) -> dict[str, list[float | None]]:
    """For each layer, the mean over its heads, and the share of them that are sinks; None without a softmax.

    A head's is a mean over the queries that are scored. The first token's own is left out, since it has nothing else.
    """

    def sequence_sums(weights: Weights, batch: Batch) -> tuple[list[Sums | None], Sums]:
        trained, segment_ids = model.with_weights(weights), jnp.asarray(batch.segment_ids)
        counted, inputs = (positions(segment_ids) > 0) & batch.scored, trained.mixer_inputs([batch])
        masses = [mixer.first_token_mass(x, segment_ids) for mixer, (x,) in zip(trained.mixers, inputs, strict=False)]
        sums = [None if mass is None else jnp.atleast_3d(mass).sum(1, where=counted[..., None]) for mass in masses]
        return sums, counted.sum(1)

    measure, size = jax.jit(devices.on_shares(sequence_sums)), devices.padded_batch(batch)
    weights = jax.device_put(model.weights(), devices.everywhere)
    results = [jax.device_get(measure(weights, devices.shard(each.batch, size))) for each in subset.passages(size)]
    sums, count = jax.tree.map(lambda *parts: np.sum(parts, (0, 1), float), *results)
    by_head = [None if total is None or not count else total / count for total in sums]
    return {
        "first_token_mass": [None if each is None else float(each.mean()) for each in by_head],
        "sink_head_share": [None if each is None else float((each > _SINK).mean()) for each in by_head],
    }
