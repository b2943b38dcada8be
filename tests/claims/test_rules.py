from math import nan

import numpy as np
import pytest
from hypothesis import given, settings, strategies
from scipy import stats

from paperlib.claims.rules import (
    POSITIVE,
    Comparison,
    Region,
    Verdict,
    apply_bonferroni,
    combine_outcomes,
)
from paperlib.stats.estimates import Estimate, compute_unpaired_difference
from paperlib.stats.summaries import estimate_published

SUPPORTED, CONTRADICTED, INCONCLUSIVE, NOT_TESTED = Verdict
COMPARABLE = Region(-1, 1)


def create_interval(low, high):
    return Estimate((low + high) / 2, low, high, 100)


def correct_intervals(estimates):
    return apply_bonferroni([Comparison("", "", POSITIVE, estimate) for estimate in estimates])


def judge_positive(*estimates, subjects=None, is_existential=False):
    outcomes = [POSITIVE.judge_estimate(estimate) for estimate in correct_intervals(estimates)]
    return combine_outcomes(outcomes, subjects or range(len(outcomes)), is_existential)


@pytest.mark.parametrize(
    ("region", "estimate", "expected"),
    [
        (COMPARABLE, create_interval(-0.9, 0.9), SUPPORTED),
        (COMPARABLE, create_interval(-0.1, 1.1), INCONCLUSIVE),  # containing 0 is not enough
        (COMPARABLE, create_interval(0.2, 0.8), SUPPORTED),  # and is not necessary
        (COMPARABLE, create_interval(1.1, 3), CONTRADICTED),
        (COMPARABLE, create_interval(-3, -1.1), CONTRADICTED),
        (Region(low=-2), create_interval(-1.9, 30), SUPPORTED),
        (POSITIVE, create_interval(0, 1), INCONCLUSIVE),
        (POSITIVE, Estimate(9, nan, nan, 100), INCONCLUSIVE),
        (POSITIVE, None, NOT_TESTED),
    ],
)
def test_region_judges_by_the_whole_interval(region, estimate, expected):
    assert region.judge_estimate(estimate) == expected


def test_outcomes_combine_into_a_verdict():
    holds, fails, wide = create_interval(5, 6), create_interval(-6, -5), create_interval(-1, 1)
    assert [judge_positive(), judge_positive(None)] == [NOT_TESTED, NOT_TESTED]
    assert judge_positive(holds, holds) == SUPPORTED
    assert [judge_positive(holds, None), judge_positive(holds, wide)] == [INCONCLUSIVE] * 2
    assert judge_positive(holds, None, fails) == CONTRADICTED
    assert judge_positive(holds, fails, is_existential=True) == SUPPORTED
    assert judge_positive(holds, fails, subjects="aa", is_existential=True) == INCONCLUSIVE
    assert judge_positive(None, is_existential=True) == NOT_TESTED


def test_bonferroni_widens_with_the_number_of_comparisons():
    narrow = create_interval(0.05, 1)
    assert (judge_positive(narrow), judge_positive(*[narrow] * 4)) == (SUPPORTED, INCONCLUSIVE)
    corrected = correct_intervals([create_interval(*stats.norm.interval(0.95, 3, 2))] * 20)[0]
    assert (corrected.low, corrected.high) == pytest.approx(
        stats.norm.interval(1 - 0.05 / 20, 3, 2)
    )


@settings(derandomize=True, deadline=None)
@given(strategies.floats(-5, 5), strategies.floats(0.01, 3), strategies.integers(2, 50))
def test_correction_never_reverses_an_outcome(value, margin, comparison_count):
    estimate = create_interval(value - margin, value + margin)
    corrected = correct_intervals([estimate] * comparison_count)[0]
    assert COMPARABLE.judge_estimate(corrected) in (
        COMPARABLE.judge_estimate(estimate),
        INCONCLUSIVE,
    )


def test_a_true_claim_at_its_boundary_is_rarely_contradicted():
    accuracies = 100 * np.random.default_rng(0).binomial(7500, 0.3, (400, 18, 2)) / 7500
    contradicted_count = 0
    for pairs in accuracies:
        differences = [
            compute_unpaired_difference(*(estimate_published("accuracy", v, 7500) for v in pair))
            for pair in pairs
        ]
        contradicted_count += judge_positive(*differences) == CONTRADICTED
    assert 0 < contradicted_count <= 0.05 * 400  # uncorrected, over a third would be
