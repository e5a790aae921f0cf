"""How the loss changes as a model sees more of a document."""

import itertools

import numpy as np

from jaxattn.evaluation.score import MetricSums


def spans(sums: MetricSums, training_length: int | None = None) -> list[dict[str, float]]:
    """Returns a `Score` for each span of positions that has tokens, with its `first` and `last` such position.

    The spans double in size, and one also ends at the training length.
    """
    length = len(sums.tokens) - 1
    powers_of_two = [1 << power for power in range((length - 1).bit_length())]
    edges = {0, *powers_of_two, length + 1}
    if training_length and training_length < length:
        edges.add(training_length)

    scores = []
    for begin, end in itertools.pairwise(sorted(edges)):
        scored_positions = begin + np.flatnonzero(sums.tokens[begin:end])
        if len(scored_positions):
            extent = {"first": int(scored_positions[0]), "last": int(scored_positions[-1])}
            scores.append(extent | sums.score(begin, end)._asdict())
    return scores
