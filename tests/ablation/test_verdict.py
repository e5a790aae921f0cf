import pytest

from jaxattn.ablation.results import Comparison, RankedArm
from jaxattn.ablation.verdict import verdict


def arm(name, bits, cache, recall=None, gain=0.2):
    scores = {"mean": bits, "recall": recall, "far_context_gain": gain, "far_context_interval": 0.02}
    return RankedArm.model_construct(name=name, cache_bytes=cache, seeds=[0], ties=[], **scores)


def said(*arms):
    return verdict(Comparison.model_construct(ranking=list(arms), metric="bits_per_byte", far_context=16))


@pytest.mark.parametrize("gain", [0, 0.015])
def test_nothing_is_recommended_if_no_arm_gains_from_far_context(gain):
    text = said(arm("window", 2, 1, gain=gain), arm("full", 3, 100, gain=gain))
    assert "can't judge long context" in text and "window" not in text


def test_an_arm_that_is_beaten_on_every_measure_is_not_named():
    arms = arm("hybrid", 1.8, 25, 1), arm("full", 2, 100, 1), arm("window", 2.1, 1, 0.02)
    assert said(*arms) == (
        "Choose among hybrid and window, which no arm beats on quality, recall and cache together. Of these, hybrid "
        "scores best and has the smallest cache that recalls; window has the smallest cache of all, but recalls 2%."
    )


def test_a_small_gap_on_one_seed_decides_nothing():
    assert said(arm("full", 2, 100), arm("hybrid", 2.01, 25)) == (
        "Use hybrid: no other arm is as good on quality and cache together. "
        "The scores of full and hybrid can't be told apart on one seed."
    )
