"""How much a model gains from the tokens that lie beyond a window. It asks nothing of the layers, so any will do."""

import numpy as np

from jaxattn.evaluation.probes.probe import HeldOut, Probe
from jaxattn.evaluation.score import Scorer
from jaxattn.evaluation.subset import EvalSubset
from jaxattn.model.decoder import Weights


class FarContext(Probe):
    """The nats that a token gains from what lies beyond the last `far_context` tokens, or an eighth of the length."""

    name = "far-context"

    def measure(self, held_out: HeldOut) -> dict[str, float]:
        window = held_out.far_context or max(held_out.subset.sequences.length // 8, 1)
        gain = far_context_gain(held_out.scorer, held_out.model.weights(), held_out.subset, window)
        return {"far_context_gain": gain["far_context_gain"]} if gain else {}


def far_context_gain(scorer: Scorer, weights: Weights, subset: EvalSubset, window: int) -> dict[str, float]:
    """The same tokens' loss with only the last `window` before them, less their loss with the whole past.

    Each sequence is cut into documents of that size, and the last quarter of each is scored, so one more pass is
    enough. The result is in nats a token, with its standard error over sequences. It is empty if nothing was cut off.
    """
    assert scorer.packed
    weights, sums, counts = scorer.placed(weights), [], []
    for batch, of_targets, _ in subset.passages(scorer.batch):
        ids = batch.segment_ids
        pieces, places = np.divmod(of_targets - subset.sequences.ahead, window)
        counted = batch.scored & (pieces > 0) & (places >= window * 3 // 4)
        if not counted.any():
            continue
        near = batch._replace(segment_ids=np.where(ids >= 0, np.cumsum(places == 0, axis=1, dtype=np.int32), -1))
        if subset.sequences.starts == "documents and sequences":  # such a model is lost without its start token
            near = near._replace(inputs=np.where(places == 0, subset.sequences.start_token, batch.inputs))
        cut, whole = (scorer.tokens(weights, each, subset.first_column)[0] for each in (near, batch))
        sums += (cut - whole).sum(1, where=counted, dtype=float)[counted.any(1)].tolist()
        counts += counted.sum(1)[counted.any(1)].tolist()
    if not counts:
        return {}
    gain = sum(sums) / sum(counts)
    error = np.linalg.norm(np.subtract(sums, np.multiply(gain, counts))) / sum(counts)
    return {"far_context": window, "far_context_gain": gain, "far_context_gain_error": float(error)}
