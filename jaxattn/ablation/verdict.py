"""What to do, in a few sentences, from a comparison's measures."""

import itertools

from jaxattn.ablation.results import Entry
from jaxattn.runtime.units import listed

# With one seed there is no interval. Seeds of one arm differ by about this much, so a smaller gap decides nothing.
_QUALITY_NOISE, _ACCURACY_NOISE = 0.02, 0.05
_SAME_CACHE = 0.1
_LEAST_GAIN = 0.01  # nats
_RECALLS = 0.9


def verdict(comparison: Entry) -> str:
    arms = comparison["ranking"]
    if len(arms) < 2:
        return f"{arms[0]['name']} is the only arm ranked." if arms else "No arm finished."
    if comparison["metric"] != "accuracy" and not any(map(_gains, arms)):
        cause = f"No arm gains from context beyond the last {comparison['far_context']} tokens"
        cause = cause if any("far_context_gain" in arm for arm in arms) else "No gain from far context was measured"
        return (
            f"{cause}, so this comparison can't judge long context, and recommends nothing. "
            "Raise the budget, or give it longer documents."
        )
    metric = comparison["metric"]
    pareto_front = [arm for arm in arms if not any(_beats(other, arm, metric) for other in arms)] or arms
    has_recall = any(arm.get("recall") is not None for arm in arms)
    measures = f"{'accuracy' if metric == 'accuracy' else 'quality'}{', recall' * has_recall} and cache"
    if len(pareto_front) == 1:
        sentences = [f"Use {pareto_front[0]['name']}: no other arm is as good on {measures} together."]
    else:
        sentences = [
            f"Choose among {listed([arm['name'] for arm in pareto_front])}, which no arm beats on {measures} together."
        ]
        sentences.append(_uses(pareto_front))
    alike = [arm["name"] for arm in arms if not _quality(arms[0], arm, metric)]
    if len(alike) > 1:
        seeds = "" if len(arms[0]["seeds"]) > 1 else " on one seed"
        sentences.append(f"The scores of {listed(alike)} can't be told apart{seeds}.")
    return " ".join(sentences)


def _gains(arm: Entry) -> bool:
    return arm.get("far_context_gain", 0) > max(arm.get("far_context_interval", 0), _LEAST_GAIN)


def _uses(pareto_front: list[Entry]) -> str:
    def smallest(arms: list[Entry]) -> Entry:
        return min(arms, key=lambda arm: arm["cache_bytes"])

    uses = [(pareto_front[0], "scores best")]
    if recalling := [arm for arm in pareto_front if (arm.get("recall") or 0) >= _RECALLS]:
        uses.append((smallest(recalling), "has the smallest cache that recalls"))
    if (least := smallest(pareto_front)) not in recalling:
        recall = "" if least.get("recall") is None else f", but recalls {least['recall']:.0%}"
        uses.append((least, f"has the smallest cache{' of all' * bool(recalling)}{recall}"))
    by_arm = itertools.groupby(uses, lambda use: use[0]["name"])
    return "Of these, " + "; ".join(f"{name} {' and '.join(text for _, text in own)}" for name, own in by_arm) + "."


def _beats(arm: Entry, other: Entry, metric: str) -> bool:
    """No worse on any measure, and better on one."""
    leads = [_quality(arm, other, metric), _lead(other["cache_bytes"] / max(arm["cache_bytes"], 1) - 1, _SAME_CACHE)]
    if arm.get("recall") is not None and other.get("recall") is not None:
        is_tied = other["name"] in arm["recall_ties"]
        leads.append(0 if is_tied else _lead(arm["recall"] - other["recall"], _ACCURACY_NOISE))
    return min(leads) >= 0 < max(leads)


def _quality(arm: Entry, other: Entry, metric: str) -> int:
    """1 if `arm` is better, -1 if it is worse, and 0 if the two can't be told apart."""
    if arm is other or other["name"] in arm["ties"]:
        return 0
    has_interval = len(arm["seeds"]) > 1
    if metric == "accuracy":
        return _lead(arm["mean"] - other["mean"], 0 if has_interval else _ACCURACY_NOISE)
    return _lead(other["mean"] - arm["mean"], 0 if has_interval else _QUALITY_NOISE * min(arm["mean"], other["mean"]))


def _lead(gap: float, noise: float) -> int:
    return (gap > noise) - (gap < -noise)
