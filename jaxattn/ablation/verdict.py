"""What to do, in a few sentences, from a comparison's measures."""

import itertools

from jaxattn.ablation.results import Comparison, RankedArm
from jaxattn.runtime.units import listed

# With one seed there is no interval. Seeds of one arm differ by about this much, so a smaller gap decides nothing.
_QUALITY_NOISE = 0.02
_ACCURACY_NOISE = 0.05
_SAME_CACHE = 0.1
_LEAST_GAIN = 0.01  # nats
_RECALLS = 0.9


def verdict(comparison: Comparison) -> str:
    arms = comparison.ranking
    metric = comparison.metric
    if len(arms) < 2:
        return f"{arms[0].name} is the only arm ranked." if arms else "No arm finished."
    if metric != "accuracy" and not any(map(_gains_from_far_context, arms)):
        cause = "No gain from far context was measured"
        if any(arm.far_context_gain is not None for arm in arms):
            cause = f"No arm gains from context beyond the last {comparison.far_context} tokens"
        return (
            f"{cause}, so this comparison can't judge long context, and recommends nothing. "
            "Raise the budget, or give it longer documents."
        )

    pareto_front = [arm for arm in arms if not any(_beats(other, arm, metric) for other in arms)] or arms
    measures = ["accuracy" if metric == "accuracy" else "quality", "cache"]
    if any(arm.recall is not None for arm in arms):
        measures.insert(1, "recall")
    names = listed([arm.name for arm in pareto_front])
    if len(pareto_front) == 1:
        sentences = [f"Use {names}: no other arm is as good on {listed(measures)} together."]
    else:
        sentences = [f"Choose among {names}, which no arm beats on {listed(measures)} together.", _uses(pareto_front)]
    tied_with_the_best = [arm.name for arm in arms if not _compare_quality(arms[0], arm, metric)]
    if len(tied_with_the_best) > 1:
        seeds = "" if len(arms[0].seeds) > 1 else " on one seed"
        sentences.append(f"The scores of {listed(tied_with_the_best)} can't be told apart{seeds}.")
    return " ".join(sentences)


def _gains_from_far_context(arm: RankedArm) -> bool:
    return (arm.far_context_gain or 0) > max(arm.far_context_interval or 0, _LEAST_GAIN)


def _uses(pareto_front: list[RankedArm]) -> str:
    """Says what each of the arms that no other beats is best for."""
    uses = [(pareto_front[0].name, "scores best")]
    recalling = [arm for arm in pareto_front if (arm.recall or 0) >= _RECALLS]
    if recalling:
        uses.append((min(recalling, key=lambda arm: arm.cache_bytes).name, "has the smallest cache that recalls"))
    smallest = min(pareto_front, key=lambda arm: arm.cache_bytes)
    if smallest not in recalling:
        use = "has the smallest cache of all" if recalling else "has the smallest cache"
        if smallest.recall is not None:
            use += f", but recalls {smallest.recall:.0%}"
        uses.append((smallest.name, use))
    clauses = []
    for name, of_the_arm in itertools.groupby(uses, lambda use: use[0]):
        clauses.append(f"{name} {' and '.join(text for _, text in of_the_arm)}")
    return f"Of these, {'; '.join(clauses)}."


def _beats(arm: RankedArm, other: RankedArm, metric: str) -> bool:
    """Says whether `arm` is no worse on any measure, and better on one."""
    leads = [_compare_quality(arm, other, metric), _sign(other.cache_bytes / max(arm.cache_bytes, 1) - 1, _SAME_CACHE)]
    if arm.recall is not None and other.recall is not None:
        leads.append(0 if other.name in arm.recall_ties else _sign(arm.recall - other.recall, _ACCURACY_NOISE))
    return min(leads) >= 0 and max(leads) > 0


def _compare_quality(arm: RankedArm, other: RankedArm, metric: str) -> int:
    """Returns 1 if `arm` is better, -1 if it is worse, and 0 if the two can't be told apart."""
    if arm is other or other.name in arm.ties:
        return 0
    has_interval = len(arm.seeds) > 1
    if metric == "accuracy":
        return _sign(arm.mean - other.mean, 0 if has_interval else _ACCURACY_NOISE)
    return _sign(other.mean - arm.mean, 0 if has_interval else _QUALITY_NOISE * min(arm.mean, other.mean))


def _sign(gap: float, noise: float) -> int:
    return (gap > noise) - (gap < -noise)
