from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paperlib import stats
from tests.stats.helpers import assert_bootstrap_matches, generate_reference_weights


def compute_risks(scores, is_correct):
    """Return the error rate of the first k for each k. Tied images get their mean error."""
    errors = [1 - is_correct[scores == score].mean() for score in sorted(scores, reverse=True)]
    return 100 * np.cumsum(errors) / np.arange(1, len(errors) + 1)


def check_resamples(scores, is_correct, resample_count):
    weights = generate_reference_weights(len(scores), resample_count=resample_count)
    expected = [compute_risks(scores.repeat(row), is_correct.repeat(row)).mean() for row in weights]
    estimate = stats.estimate_aurc(scores, is_correct, resample_count=resample_count)
    assert_bootstrap_matches(estimate, expected)


def test_aurc_matches_a_worked_example():
    aurc = stats.estimate_aurc([0.9, 0.8, 0.7, 0.6], [1, 0, 1, 0])
    assert aurc.value == pytest.approx(100 * (0 + 1 / 2 + 1 / 3 + 2 / 4) / 4)


@pytest.mark.parametrize(("is_correct", "expected"), [(1, (0, 0, 56.15)), (0, (43.85, 100, 100))])
def test_constant_correctness_has_the_wilson_interval(is_correct, expected):
    aurc = stats.estimate_aurc([3, 2, 2], [is_correct] * 3)
    assert (aurc.low, aurc.value, aurc.high) == pytest.approx(expected, abs=0.005)


def test_ties_give_the_mean_over_their_orders():
    is_correct = [1, 0, 0, 1]
    areas = [stats.estimate_aurc([9, *order], is_correct).value for order in permutations(range(3))]
    assert stats.estimate_aurc([9, 1, 1, 1], is_correct).value == pytest.approx(np.mean(areas))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 12), st.booleans()), min_size=1, max_size=50))
def test_each_resample_matches_the_repeated_images(images):
    check_resamples(*np.transpose(images), resample_count=3)


def test_aurc_spans_several_blocks(monkeypatch):
    monkeypatch.setattr("paperlib.stats.scores.BLOCK_ELEMENTS", 100)
    generator = np.random.default_rng(0)
    scores = generator.random(500).round(2)
    check_resamples(scores, generator.random(500) < scores, resample_count=4)


def test_curve_is_the_error_rate_of_the_most_confident():
    generator = np.random.default_rng(0)
    scores = generator.random(200).round(2)
    is_correct = generator.random(200) < scores
    curve = stats.compute_risk_coverage_curve(scores, is_correct, resample_count=50)
    expected = compute_risks(scores, is_correct)[np.rint(2 * curve.x).astype(int) - 1]
    np.testing.assert_allclose(curve.value, expected, atol=1e-9)
    assert curve.value[-1] == pytest.approx(100 * (1 - is_correct.mean()))
