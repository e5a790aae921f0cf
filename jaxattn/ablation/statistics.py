"""Chooses a learning rate from a sweep, and ranks arms over paired seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Standing(NamedTuple):
    """Intervals are the half-widths of 95% t-intervals, and None with fewer than two seeds."""

    name: str
    mean: float
    interval: float | None
    gap: float | None  # the mean, over the seeds that both have, of this arm's score less the first's
    gap_interval: float | None
    ties: list[str]  # the arms whose paired difference from this one may be zero


def interval(values: Sequence[float]) -> float | None:
    if len(values) < 2:
        return None
    return float(stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(len(values)))


def rank(scores: dict[str, dict[int, float]], *, higher_is_better: bool) -> list[Standing]:
    """Best first, from each arm's score for each seed."""
    means = {name: float(np.mean(list(by_seed.values()))) for name, by_seed in scores.items()}
    order = sorted(means, key=means.__getitem__, reverse=higher_is_better)

    def paired(name: str, other: str) -> tuple[float | None, float | None]:
        differences = [score - scores[other][seed] for seed, score in scores[name].items() if seed in scores[other]]
        return float(np.mean(differences)) if differences else None, interval(differences)

    def tied(name: str, other: str) -> bool:
        gap, half_width = paired(name, other)
        return gap is not None and half_width is not None and abs(gap) <= half_width

    return [
        Standing(
            name,
            means[name],
            interval(list(scores[name].values())),
            *paired(name, order[0]),
            ties=[other for other in order if other != name and tied(name, other)],
        )
        for name in order
    ]
