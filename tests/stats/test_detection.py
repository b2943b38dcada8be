import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logit
from scipy.stats import norm
from sklearn.metrics import (
    average_precision_score,
    precision_recall_curve,
    roc_auc_score,
    roc_curve,
)

from paperlib import stats
from paperlib.errors import PaperlibError, UnpairedError
from tests.stats.helpers import assert_bootstrap_matches, generate_reference_weights, get_limits

TIED_SCORES = st.lists(st.integers(0, 8), min_size=1, max_size=40)
POSITIVES = st.sampled_from(["ind", "ood"])


def compute_areas(inliers, outliers, positive, fraction):
    aupr = stats.estimate_aupr(
        inliers, outliers, positive=positive, outlier_fraction=fraction, resample_count=1
    )
    return stats.estimate_auroc(inliers, outliers).value, aupr.value


def convert_for_scikit_learn(inliers, outliers, positive, fraction):
    is_outlier = np.repeat([False, True], [len(inliers), len(outliers)])
    scores = np.concatenate([inliers, outliers])
    weights = np.where(is_outlier, fraction / len(outliers), (1 - fraction) / len(inliers))
    return (is_outlier, -scores, weights) if positive == "ood" else (~is_outlier, scores, weights)


def compute_reference_areas(*arguments):
    labels, scores, weights = convert_for_scikit_learn(*arguments)
    metrics = roc_auc_score, average_precision_score
    return [100 * metric(labels, scores, sample_weight=weights) for metric in metrics]


def generate_scores(inlier_count, outlier_count, seed=0):
    generator = np.random.default_rng(seed)
    return generator.normal(1, 1, inlier_count), generator.normal(0, 1, outlier_count)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(TIED_SCORES, TIED_SCORES, POSITIVES, st.floats(0.01, 0.99))
def test_areas_match_scikit_learn(inliers, outliers, positive, fraction):
    arguments = inliers, outliers, positive, fraction
    assert compute_areas(*arguments) == pytest.approx(compute_reference_areas(*arguments))


@pytest.mark.parametrize("block_elements", [1, 150, 1 << 16])
@pytest.mark.parametrize("positive", ["ind", "ood"])
def test_each_aupr_resample_matches_scikit_learn(positive, block_elements, monkeypatch):
    monkeypatch.setattr("paperlib.stats.scores.BLOCK_ELEMENTS", block_elements)
    inliers, outliers = (scores.round(1) for scores in generate_scores(60, 25))
    estimates = stats.estimate_aupr_by_fraction(
        inliers, outliers, [0.3, None], positive=positive, resample_count=10
    )
    for estimate, fraction in zip(estimates, [0.3, 25 / 85], strict=True):
        expected = []
        for row in generate_reference_weights(60, 25, resample_count=10):
            resample = inliers.repeat(row[:60]), outliers.repeat(row[60:])
            expected.append(compute_reference_areas(*resample, positive, fraction)[1])
        assert_bootstrap_matches(estimate, expected)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(TIED_SCORES, TIED_SCORES, POSITIVES)
def test_each_fpr95_resample_matches_scikit_learn(inliers, outliers, positive):
    labels, scores, _ = convert_for_scikit_learn(inliers, outliers, positive, 0.5)
    expected = []
    for row in generate_reference_weights(len(inliers), len(outliers), resample_count=2):
        fpr, tpr, _ = roc_curve(labels.repeat(row), scores.repeat(row), drop_intermediate=False)
        expected.append(100 * fpr[tpr >= 0.95][0])
    estimate = stats.estimate_fpr95(inliers, outliers, positive=positive, resample_count=2)
    assert_bootstrap_matches(estimate, expected)


@pytest.mark.parametrize("positive", ["ind", "ood"])
def test_curves_match_scikit_learn(positive):
    groups = generate_scores(301, 97)
    labels, scores, weights = convert_for_scikit_learn(*groups, positive, 1 / 6)
    fpr, tpr, _ = roc_curve(labels, scores, drop_intermediate=False)
    roc = stats.compute_roc_curve(*groups, positive=positive, resample_count=20)
    np.testing.assert_allclose(roc.value / 100, [tpr[fpr <= x / 100].max() for x in roc.x])
    precision, recall, _ = precision_recall_curve(labels, scores, sample_weight=weights)
    curve = stats.compute_precision_recall_curve(
        *groups, positive=positive, outlier_fraction=1 / 6, resample_count=20
    )
    expected = [precision[recall >= x / 100][-1] for x in curve.x]
    np.testing.assert_allclose(curve.value / 100, expected)


@pytest.mark.parametrize(("positive", "aupr"), [("ood", 16.67), ("ind", 83.33)])
def test_constant_scores_give_chance_level(positive, aupr):
    assert compute_areas([1] * 5, [1], positive, None) == pytest.approx((50, aupr), abs=0.005)
    assert stats.compute_chance_aupr(positive, 1 / 6) == pytest.approx(aupr, abs=0.005)


@pytest.mark.parametrize(
    ("positive", "fraction", "copies", "aupr"),
    [
        ("ood", None, 1, 50),
        ("ind", None, 1, 96.67),
        ("ood", 0.5, 1, 83.33),
        ("ind", 0.5, 1, 90),
        ("ood", None, 5, 83.33),
        ("ind", None, 5, 90),
    ],
)
def test_aupr_depends_on_positive_class_and_balance(positive, fraction, copies, aupr):
    areas = compute_areas([0.9, 0.8, 0.7, 0.6, 0.4], [0.5] * copies, positive, fraction)
    assert areas == pytest.approx((80, aupr), abs=0.005)


@pytest.mark.parametrize("gaps", [(30, 25, 20, 18), (50, 45, 42, 40)])
def test_saturated_probabilities_keep_their_order(gaps):
    columns = stats.compute_top_class(np.float32([[gap, 0] for gap in gaps]))
    scores = stats.compute_logit_score("msp", columns)
    assert stats.estimate_auroc(scores[:2], scores[2:]).value == 100


@pytest.mark.parametrize(("positive", "rate"), [("ind", 25), ("ood", 50)])
def test_fpr95_depends_on_the_positive_class(positive, rate):
    assert stats.estimate_fpr95(range(1, 21), [0, 0.5, 1.5, 10.5], positive=positive).value == rate


def test_subsampled_aupr_averages_over_inlier_subsets():
    inliers = [0.9, 0.8, 0.7, 0.6, 0.4]
    expected = np.mean([compute_reference_areas([i], [0.5], "ood", 0.5)[1] for i in inliers])
    areas = stats.compute_subsampled_aupr(inliers, [0.5], repeat_count=4000)
    assert set(areas) == {50, 100}
    assert areas.mean() == pytest.approx(expected, abs=1)


def test_auroc_interval_is_delong_on_the_logit_scale():
    inliers, outliers = generate_scores(1000, 200)
    wins = inliers[:, None] > outliers
    error = np.sqrt(wins.mean(axis=1).var(ddof=1) / 1000 + wins.mean(axis=0).var(ddof=1) / 200)
    assert 100 * error == pytest.approx(1.8, abs=0.2)  # repeating the outliers would give 1.1
    area = wins.mean()
    expected = 100 * expit(norm.interval(0.95, logit(area), error / (area * (1 - area))))
    assert get_limits(stats.estimate_auroc(inliers, outliers)) == pytest.approx(expected)


def test_separable_scores_have_an_interval_of_positive_width():
    separated = stats.estimate_auroc(range(5, 25), range(5))
    assert separated.value == separated.high == 100
    assert 70 < separated.low < 90
    assert stats.estimate_auroc(range(4, 24), range(5)).low < separated.low  # with one tie
    assert 40 < stats.estimate_aupr(range(5, 25), range(5)).low < 90


@pytest.mark.parametrize(
    "estimate", [stats.estimate_auroc, stats.estimate_aupr, stats.estimate_fpr95]
)
def test_monotonic_transformation_gives_a_zero_difference(estimate):
    inliers, outliers = generate_scores(100, 20)
    transformed = estimate(np.exp(inliers), np.exp(outliers))
    difference = stats.compute_paired_difference(estimate(inliers, outliers), transformed)
    assert (difference.value, *get_limits(difference)) == (0, 0, 0)


def test_equal_ranks_within_groups_do_not_hide_the_uncertainty_of_separation():
    separated = stats.estimate_auroc(range(5, 25), range(5))
    inverted = stats.estimate_auroc(range(20), range(20, 25))
    assert 70 < stats.compute_paired_difference(separated, inverted).low < 90


def test_paired_difference_rejects_different_group_sizes():
    estimates = [stats.estimate_auroc(*generate_scores(n, 30 - n)) for n in (10, 20)]
    with pytest.raises(UnpairedError, match="group sizes"):
        stats.compute_paired_difference(*estimates)


@pytest.mark.parametrize(
    ("outliers", "options", "message"),
    [
        ([], {}, "outlier_scores"),
        ([np.nan], {}, "outlier_scores is NaN"),
        ([0], {"positive": "out"}, "positive is 'out'"),
        ([0], {"outlier_fraction": 50}, "outlier_fraction is 50"),
        ([0], {"resample_count": 0}, "resample_count is 0"),
    ],
)
def test_aupr_rejects_invalid_input(outliers, options, message):
    with pytest.raises(PaperlibError, match=message):
        stats.estimate_aupr([1, 2], outliers, **options)
