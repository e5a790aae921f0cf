import numpy as np
import pytest
from scipy import stats

from jaxattn.ablation.statistics import interval, rank


def ranked(higher_is_better=False, **scores):
    by_seed = {name: values if isinstance(values, dict) else dict(enumerate(values)) for name, values in scores.items()}
    return rank(by_seed, higher_is_better=higher_is_better)


def test_an_interval_is_students():
    assert interval([1, 2, 3]) == pytest.approx(4.303 / 3**0.5, rel=1e-4)
    assert interval([0, 2]) == pytest.approx(12.706, rel=1e-4)
    assert interval([1]) is None


def test_a_gap_that_every_seed_shows_is_no_tie_however_far_seeds_differ():
    first, second = ranked(worse=[1.011, 2.009, 3.010], better=[1, 2, 3])
    assert (first.name, first.ties, second.ties) == ("better", [], [])
    assert second.gap == pytest.approx(0.01) and second.gap_interval < 0.003 and second.interval > 2


@pytest.mark.parametrize("seed", range(20))
def test_ties_agree_with_a_paired_t_test(seed):
    a, b = np.random.default_rng(seed).normal([[0], [2]], size=(2, 4))
    first, second = ranked(a=a, b=b)
    test = stats.ttest_rel(*((b, a) if first.name == "a" else (a, b)))
    assert (second.gap - second.gap_interval, second.gap + second.gap_interval) == pytest.approx(
        test.confidence_interval()
    )
    assert bool(first.ties) == bool(second.ties) == (test.pvalue > 0.05)


def test_ties_are_between_pairs_and_do_not_chain():
    standings = ranked(a=[1, 1, 1], b=[0.9, 1.1, 1.3], c=[1.2, 1.2, 1.2])
    assert [standing.ties for standing in standings] == [["b"], ["a", "c"], ["b"]]


def test_higher_accuracy_leads_and_equal_scores_tie():
    standings = ranked(True, poor=[0.1, 0.1], a=[1, 1], b=[1, 1])
    assert [(each.name, each.ties) for each in standings] == [("a", ["b"]), ("b", ["a"]), ("poor", [])]
    assert standings[2].gap == pytest.approx(-0.9)


def test_one_seed_gives_no_interval_and_no_tie():
    assert [each[2:] for each in ranked(a=[1], b=[1])] == [(None, 0, None, [])] * 2


def test_only_shared_seeds_are_paired():
    _, second, third = ranked(a={1: 1, 2: 2, 3: 3}, b={2: 2.5, 3: 3.5}, c={4: 9})
    assert (second.gap, second.gap_interval, third.gap) == (0.5, 0, None)
