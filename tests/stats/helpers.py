"""Inputs and reference implementations that several statistics tests use."""

import numpy as np

from paperlib import stats


def generate_reference_weights(*sizes, resample_count):
    """Return how often each image (column) occurs in the sample (row 0) and each resample."""
    groups = []
    for stream, size in enumerate(sizes):
        generator = np.random.default_rng([0, stream])
        rows = [np.ones(size, int)]
        for _ in range(resample_count):
            rows.append(np.bincount(generator.integers(size, size=size), minlength=size))
        groups.append(np.vstack(rows))
    return np.hstack(groups)


def assert_bootstrap_matches(estimate, expected):
    """Compare a rank statistic with its reference value (item 0) and resamples (the rest)."""
    ((statistic, _),) = estimate.terms
    samples = np.array(expected[1:])
    deviations = (samples - samples.mean()) / np.sqrt(len(samples))
    np.testing.assert_allclose(estimate.value, expected[0], atol=1e-9)
    np.testing.assert_allclose(statistic.deviations, deviations, atol=1e-4)


def create_columns(confidence, is_correct):
    labels = np.ones(len(confidence), dtype=int)
    predictions = np.asarray(is_correct, dtype=int)
    return stats.convert_confidence(confidence) | {"label": labels, "prediction": predictions}


def generate_logits(n, class_count=10, seed=0):
    """Return calibrated logits: the labels are drawn from their softmax."""
    generator = np.random.default_rng(seed)
    logits = 3 * generator.normal(size=(n, class_count))
    return logits, (logits + generator.gumbel(size=logits.shape)).argmax(axis=1)


def get_limits(estimate):
    return estimate.low, estimate.high


def simulate_intervals(sample, true_value, repeats=200):
    """Return the coverage in percent, and the mean width over the spread of the estimates."""
    generator = np.random.default_rng(0)
    estimates = [sample(generator) for _ in range(repeats)]
    value, low, high = np.transpose([(e.value, e.low, e.high) for e in estimates])
    coverage = 100 * np.mean((low <= true_value) & (true_value <= high))
    return coverage, np.mean(high - low) / np.ptp(np.percentile(value, [2.5, 97.5]))
