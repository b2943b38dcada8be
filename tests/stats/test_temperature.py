import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from paperlib import stats
from tests.stats.helpers import generate_logits


def test_fit_recovers_a_known_temperature():
    logits, labels = generate_logits(20_000)
    assert stats.fit_temperature(2.5 * logits, labels) == pytest.approx(2.5, rel=0.02)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 1000), st.floats(0.01, 100), st.floats(-2, 6))
def test_fit_minimizes_the_nll(seed, scale, skill):
    generator = np.random.default_rng(seed)
    labels = generator.integers(5, size=40)
    logits = scale * (generator.standard_normal((40, 5)) + skill * np.eye(5)[labels])

    def compute_nll(temperature):
        return -log_softmax(logits / temperature, axis=1)[np.arange(40), labels].mean()

    temperature = stats.fit_temperature(logits, labels)
    minimum = minimize_scalar(compute_nll, bounds=stats.TEMPERATURE_BOUNDS).fun
    assert stats.TEMPERATURE_BOUNDS[0] <= temperature <= stats.TEMPERATURE_BOUNDS[1]
    assert compute_nll(temperature) <= minimum * (1 + 1e-6) + 1e-9


def test_constant_logits_have_a_finite_temperature():
    assert np.isfinite(stats.fit_temperature(np.zeros((4, 3)), np.array([0, 1, 2, 0])))


def test_masked_class_does_not_change_the_temperature():
    logits, labels = generate_logits(200)
    masked = np.column_stack([logits, np.full(200, -np.inf)])
    expected = stats.fit_temperature(logits, labels)
    assert stats.fit_temperature(masked, labels) == pytest.approx(expected)


def test_cross_fit_excludes_each_image_from_its_own_temperature():
    logits, labels = generate_logits(200)
    before = stats.cross_fit_temperature(logits, labels)
    labels[0] = logits[0].argmin()
    after = stats.cross_fit_temperature(logits, labels)
    assert after[0] == before[0]
    assert after[1] > before[1]


def test_cross_fit_gives_both_halves_every_class_of_cyclic_rows():
    labels = np.arange(400) % 2
    logits = np.random.default_rng(0).standard_normal((400, 2)) + np.eye(2)[labels] * [3, 0.5]
    temperatures = stats.cross_fit_temperature(logits, labels, cycle=2)
    assert [len(set(temperatures[labels == label])) for label in (0, 1)] == [2, 2]
    assert temperatures.max() / temperatures.min() < 1.5
