"""Intervals and paired tests, against SciPy's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunesmith.evaluation import statistics

stats = pytest.importorskip("scipy.stats")


@given(st.lists(st.booleans(), min_size=1, max_size=80))
def test_the_interval_of_right_and_wrong_is_wilsons(rows):
    theirs = stats.binomtest(sum(rows), len(rows)).proportion_ci(method="wilson")
    assert statistics.interval(rows) == pytest.approx(tuple(theirs), abs=1e-6)


@given(st.integers(0, 30), st.integers(0, 30), st.integers(1, 9))
def test_right_and_wrong_get_mcnemars_exact_test(gained, lost, alike):
    first, second = [0] * gained + [1] * (lost + alike), [1] * gained + [0] * lost + [1] * alike
    found = statistics.paired(first, second)
    assert found.p == pytest.approx(
        stats.binomtest(gained, gained + lost).pvalue if gained + lost else 1
    )
    assert found.change == pytest.approx((gained - lost) / len(first))
    assert found.low <= found.change <= found.high
    assert (found.low > 0 or found.high < 0) == (found.p < 0.05)


@given(st.lists(st.sampled_from([-1, -0.25, 0, 0.1, 0.5, 1]), min_size=1, max_size=30))
def test_the_interval_leaves_zero_out_just_if_the_test_is_significant(changes):
    found = statistics.paired([0] * len(changes), changes)
    assert (found.low > 0, found.high < 0) == (found.is_higher, found.is_lower)


def test_the_interval_holds_the_changes_that_scipys_permutation_test_does_not_reject():
    changes = np.random.default_rng(1).exponential(size=12) - 0.5
    found = statistics.paired(np.zeros(12), changes)
    for end in (found.low, found.high):
        theirs = stats.permutation_test([changes - end], np.mean, permutation_type="samples")
        assert theirs.pvalue == pytest.approx(0.05, abs=0.015)


def test_a_row_that_one_side_left_unscored_is_left_out():
    assert statistics.paired([0, np.nan, 0], [1, 1, 0]) == statistics.paired([0, 0], [1, 0])


@pytest.mark.parametrize("shift", [0, 0.2, 0.5])
def test_other_scores_agree_with_a_paired_t_test(shift):
    first, noise = np.random.default_rng(3).normal(size=(2, 100))
    second = first + noise + shift
    ours, theirs = statistics.paired(first, second), stats.ttest_rel(second, first)
    assert ours.p == pytest.approx(theirs.pvalue, abs=0.03)
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs.confidence_interval()), abs=0.03)


def test_sums_are_compared_by_their_tokens_and_five_rows_prove_nothing():
    found = statistics.paired([10, 20, 30, 40, 50], [9, 18, 27, 36, 45], sizes=[1, 2, 3, 4, 5])
    assert (found.change, found.low, found.high) == pytest.approx((-1, -1, 0))
    assert not found.is_lower
