import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.metrics import brier_score_loss, log_loss

from paperlib import stats
from tests.stats.helpers import generate_logits


def compute_ece(logits, labels):
    columns = stats.compute_columns(logits, labels)
    return stats.estimate_classification_metric("ece", columns).value


def test_columns_match_scikit_learn_and_scipy():
    logits, labels = generate_logits(15_000, 7)
    columns, probabilities = stats.compute_columns(logits, labels), softmax(logits, axis=1)
    nll, brier = (stats.estimate_classification_metric(m, columns) for m in ("nll", "brier"))
    assert nll.value == pytest.approx(log_loss(labels, probabilities))
    assert brier.value == pytest.approx(brier_score_loss(labels, probabilities))
    np.testing.assert_array_equal(columns["prediction"], probabilities.argmax(axis=1))
    np.testing.assert_allclose(stats.get_confidence(columns), probabilities.max(axis=1), rtol=1e-6)
    np.testing.assert_allclose(columns["entropy"], entropy(probabilities, axis=1), rtol=1e-6)
    np.testing.assert_allclose(columns["max_logit"], logits.max(axis=1), rtol=1e-6)
    np.testing.assert_allclose(np.exp(columns["logsumexp"]), np.exp(logits).sum(axis=1), rtol=1e-5)


def test_unlabelled_image_has_nan_losses():
    columns = stats.compute_columns([[1.0, 2.0], [1.0, 2.0]], [-1, -100])
    assert np.isnan([columns["nll"], columns["brier"]]).all()


def test_logits_in_the_unit_interval_are_not_read_as_probabilities():
    columns = stats.compute_columns([[0.9, 0.1]], [0])
    assert stats.get_confidence(columns) == pytest.approx(0.69, abs=5e-5)
    assert compute_ece([[0.9, 0.1]], [0]) == pytest.approx(31.00, abs=0.005)


@pytest.mark.parametrize("copies", [1, 1000])
def test_float16_logits_are_converted_before_any_sum(copies):
    logits = np.tile(np.float16([[2, 0], [0, 2], [2, 0], [0, 2]]), (copies, 1))
    columns = stats.compute_columns(logits, [0, 1, 0, 0] * copies)
    assert stats.estimate_classification_metric("accuracy", columns).value == 75
    assert compute_ece(logits, [0, 1, 0, 0] * copies) == pytest.approx(13.08, abs=0.005)


def test_float16_confidence_does_not_saturate():
    columns = stats.compute_top_class(np.float16([[9, 0]]))
    assert stats.get_confidence(columns) == pytest.approx(0.999877, abs=1e-6)


def test_restriction_precedes_the_softmax():
    logits = stats.restrict_logits(np.array([[5.0, 2, 1, 0]]), [[1], [3]])
    columns = stats.compute_columns(logits, [0])
    assert columns["prediction"] == 0
    assert stats.get_confidence(columns) == pytest.approx(0.8808, abs=5e-5)


def test_pooled_class_gets_the_renormalized_mean_probability():
    members = [range(151, 269), [385, 386, 101], [402, 546], [339]]
    logits, _ = generate_logits(600, 1000)
    probabilities = softmax(logits, axis=1)
    means = np.stack([probabilities[:, list(group)].mean(axis=1) for group in members], axis=1)
    pooled = softmax(stats.restrict_logits(logits, members), axis=1)
    np.testing.assert_allclose(pooled, means / means.sum(axis=1, keepdims=True))


def test_compute_columns_needs_less_memory_than_wide_logits():
    logits = np.random.default_rng(0).standard_normal((200, 21_843), dtype=np.float32)
    tracemalloc.start()
    stats.compute_columns(logits, np.zeros(200, dtype=int))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < logits.nbytes / 2


def test_compute_columns_rejects_mismatched_shapes():
    with pytest.raises(ValueError, match=r"\(3, 2\) and labels has shape \(2,\)"):
        stats.compute_columns(np.zeros((3, 2)), [0, 1])


def test_import_loads_neither_scipy_nor_scikit_learn():
    code = "import sys, paperlib.stats; print({'scipy', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
