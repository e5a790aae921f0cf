"""Ranks arms over paired seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Standing(NamedTuple):
    """One arm's place in a ranking. Each interval is what `interval` returns."""

    name: str
    mean: float
    interval: float | None
    gap: float | None  # the mean, over the seeds that both have, of this arm's score less the first's
    gap_interval: float | None
    ties: list[str]  # the arms whose paired difference from this one may be zero


def interval(values: Sequence[float]) -> float | None:
    """Returns the half-width of the 95% t-interval of the mean, or None with fewer than two values."""
    if len(values) < 2:
        return None
    t_quantile = stdtrit(len(values) - 1, 0.975)
    return float(t_quantile * np.std(values, ddof=1) / np.sqrt(len(values)))


def rank(scores: dict[str, dict[int, float]], *, higher_is_better: bool) -> list[Standing]:
    """Returns the arms' standings, the best first, from each arm's score for each seed."""
    means = {name: float(np.mean(list(by_seed.values()))) for name, by_seed in scores.items()}
    best_first = sorted(means, key=lambda name: means[name], reverse=higher_is_better)
    standings = []
    for name in best_first:
        gap, gap_interval = _paired_gap(scores[name], scores[best_first[0]])
        ties = [other for other in best_first if other != name and _are_tied(scores[name], scores[other])]
        standings.append(Standing(name, means[name], interval(list(scores[name].values())), gap, gap_interval, ties))
    return standings


def _paired_gap(scores: dict[int, float], baseline: dict[int, float]) -> tuple[float | None, float | None]:
    """Returns the mean of `scores` less `baseline` over the seeds that both have, and its interval."""
    differences = [score - baseline[seed] for seed, score in scores.items() if seed in baseline]
    if not differences:
        return None, None
    return float(np.mean(differences)), interval(differences)


def _are_tied(scores: dict[int, float], other_scores: dict[int, float]) -> bool:
    gap, half_width = _paired_gap(scores, other_scores)
    return gap is not None and half_width is not None and abs(gap) <= half_width
