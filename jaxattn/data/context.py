"""Measures how much of their own document a text's tokens have to look back on."""

import dataclasses

import numpy as np

from jaxattn.data.batches import Sequences
from jaxattn.data.token_cache import Stream

_SAMPLE_TOKENS = 1 << 22
_FEWEST_SEQUENCES = 256


def share_beyond(span: int, sequences: Sequences) -> float:
    """Returns the share of tokens that have more than `span` tokens of their sequence to read, themselves included."""
    weighted_shares = []
    for part in sequences.parts:
        sample = part.sample(max(_SAMPLE_TOKENS, _FEWEST_SEQUENCES * part.length))
        counts = part.position_counts(sample)
        weighted_shares.append(sequences.shares[part.key] * np.sum(counts[span:]) / np.sum(counts))
    return float(sum(weighted_shares))


def share_with_context(span: int, sequences: Sequences) -> float:
    """Returns what `share_beyond` does, but counts only a token's own document, even if the sequences aren't packed."""
    return share_beyond(span, dataclasses.replace(sequences, packed=True))


def tokens_with_context(stream: Stream) -> dict[int, int]:
    """Counts the tokens with 1K, 4K, 16K and so on of their document before them, up to the first span with none."""
    document_sizes = stream.sizes
    counts = {}
    span = 1024
    while True:
        counts[span] = int((document_sizes - span).clip(0).sum())
        if counts[span] == 0:
            return counts
        span *= 4
