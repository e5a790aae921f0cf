"""How much a model gains from the tokens that lie beyond a window. It asks nothing of the layers, so any will do."""

import numpy as np
from jaxtyping import Bool

from jaxattn.data.batches import Sequences
from jaxattn.evaluation.probes.probe import HeldOut, Probe
from jaxattn.evaluation.score import Scorer
from jaxattn.evaluation.subset import EvalSubset
from jaxattn.model.batch import Batch
from jaxattn.model.decoder import Weights


class FarContext(Probe):
    """Measures the nats that a token gains from beyond the last `far_context` tokens, or an eighth of the length."""

    name = "far-context"

    def measure(self, held_out: HeldOut) -> dict[str, float]:
        window = held_out.far_context or max(held_out.subset.sequences.length // 8, 1)
        gain = far_context_gain(held_out.scorer, held_out.model.weights(), held_out.subset, window)
        return {"far_context_gain": gain["far_context_gain"]} if gain else {}


def far_context_gain(scorer: Scorer, weights: Weights, subset: EvalSubset, window: int) -> dict[str, float]:
    """Returns the loss of some tokens with only the last `window` before them, less their loss with the whole past.

    Each document is cut into pieces of that size, and the last quarter of each is scored, so one more pass is enough.
    The result is in nats a token, with its standard error over sequences. It is empty if nothing was cut off.
    """
    assert scorer.packed
    weights = scorer.placed(weights)
    # Each has an entry for every sequence with a counted token.
    gains: list[float] = []
    token_counts: list[int] = []
    for batch, target_positions, _ in subset.passages(scorer.batch):
        input_positions = target_positions - subset.sequences.ahead
        pieces, places_in_piece = np.divmod(input_positions, window)
        counted = batch.scored & (pieces > 0) & (places_in_piece >= window * 3 // 4)
        if not counted.any():
            continue
        in_pieces = _cut_into_pieces(batch, places_in_piece == 0, subset.sequences)
        near_losses, _ = scorer.tokens(weights, in_pieces, subset.first_column)
        full_losses, _ = scorer.tokens(weights, batch, subset.first_column)
        gain_by_sequence = (near_losses - full_losses).sum(1, where=counted, dtype=float)
        counted_rows = counted.any(1)
        gains += gain_by_sequence[counted_rows].tolist()
        token_counts += counted.sum(1)[counted_rows].tolist()
    if not token_counts:
        return {}

    mean_gain = sum(gains) / sum(token_counts)
    residuals = np.array(gains) - mean_gain * np.array(token_counts)
    standard_error = float(np.linalg.norm(residuals) / sum(token_counts))
    return {"far_context": window, "far_context_gain": mean_gain, "far_context_gain_error": standard_error}


def _cut_into_pieces(batch: Batch, starts_a_piece: Bool[np.ndarray, "batch time"], sequences: Sequences) -> Batch:
    """Returns the batch with each piece as a document of its own, so that none can read an earlier one."""
    piece_ids = np.cumsum(starts_a_piece, axis=1, dtype=np.int32)
    segment_ids = np.where(batch.segment_ids >= 0, piece_ids, -1)
    inputs = batch.inputs
    if sequences.starts == "documents and sequences":  # such a model is lost without its start token
        inputs = np.where(starts_a_piece, sequences.start_token, inputs)
    return Batch(inputs, batch.targets, segment_ids)
