"""How the loss changes as a model sees more of a document."""

import itertools

import numpy as np

from jaxattn.evaluation.score import MetricSums


def spans(sums: MetricSums, training_length: int | None = None) -> list[dict[str, float]]:
    """A `Score` for each span of positions that has tokens, from `first` to `last`. They double in size."""
    length = len(sums.tokens) - 1
    edges = {0, length + 1, *(1 << power for power in range((length - 1).bit_length()))}
    if training_length and training_length < length:
        edges.add(training_length)
    return [
        {"first": begin + int(used[0]), "last": begin + int(used[-1])} | sums.score(begin, end)._asdict()
        for begin, end in itertools.pairwise(sorted(edges))
        if len(used := np.flatnonzero(sums.tokens[begin:end]))
    ]
