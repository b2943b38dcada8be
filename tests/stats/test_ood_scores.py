import tracemalloc

import numpy as np
import pytest
from scipy.special import logit, logsumexp, softmax
from scipy.stats import entropy
from sklearn.covariance import EmpiricalCovariance
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from paperlib import stats
from paperlib.errors import PaperlibError
from tests.stats.helpers import generate_logits


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr("paperlib.stats.ood_scores.MAX_BLOCK_ELEMENTS", 500)


def generate_embeddings(n, dimension=12, seed=0):
    labels = np.arange(n) % 3
    noise = np.random.default_rng(seed).normal(size=(n, dimension))
    return (noise.cumsum(axis=1) + 2 * labels[:, None]).astype(np.float32), labels


def test_logit_scores_match_scipy():
    logits, labels = generate_logits(50)
    columns, probabilities = stats.compute_columns(logits, labels), softmax(logits, axis=1)
    expected = {
        "msp": logit(probabilities.max(axis=1)),
        "max_logit": logits.max(axis=1),
        "energy": logsumexp(logits, axis=1),
        "entropy": -entropy(probabilities, axis=1),
    }
    for name in stats.LOGIT_SCORES:
        np.testing.assert_allclose(stats.compute_logit_score(name, columns), expected[name], 1e-6)


def test_logit_score_names_the_missing_column():
    with pytest.raises(PaperlibError, match="'energy' needs the column 'logsumexp'"):
        stats.compute_logit_score("energy", stats.convert_confidence([0.5]))


@pytest.mark.parametrize("reference_count", [300, 9])  # 9 gives a singular covariance
@pytest.mark.parametrize("has_labels", [True, False])
def test_mahalanobis_matches_scikit_learn(reference_count, has_labels):
    reference, labels = generate_embeddings(reference_count)
    embeddings, _ = generate_embeddings(100, seed=1)
    score = stats.fit_embedding_score("mahalanobis", reference, labels if has_labels else None)
    labels = labels if has_labels else np.zeros_like(labels)
    means = np.stack([reference[labels == c].mean(axis=0, dtype=float) for c in np.unique(labels)])
    covariance = EmpiricalCovariance(assume_centered=True).fit(reference - means[labels])
    expected = -np.min([covariance.mahalanobis(embeddings - mean) for mean in means], axis=0)
    np.testing.assert_allclose(score(embeddings), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("neighbor_count", [1, 50, 200])
def test_knn_matches_scikit_learn(neighbor_count, dtype):
    reference, embeddings = (generate_embeddings(200, seed=s)[0].astype(dtype) for s in (0, 1))
    reference[0] = embeddings[0] = 0
    search = NearestNeighbors(n_neighbors=neighbor_count).fit(normalize(reference.astype(float)))
    expected = -search.kneighbors(normalize(embeddings.astype(float)))[0][:, -1]
    score = stats.fit_embedding_score("knn", reference, neighbor_count=neighbor_count)
    np.testing.assert_allclose(score(embeddings), expected, atol=1e-6)


def test_knn_does_not_allocate_the_distance_matrix():
    embeddings, _ = generate_embeddings(2000)
    tracemalloc.start()
    stats.fit_embedding_score("knn", embeddings)(embeddings)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000**2 * 4 / 10


@pytest.mark.parametrize(
    ("name", "reference", "labels", "message"),
    [
        ("odin", np.eye(60), None, "Valid names: mahalanobis, knn"),
        ("knn", np.eye(10), None, "neighbor_count=50 reference images and has 10"),
        ("knn", np.eye(60), None, r"shape \(2, 5\). Expected \(image_count, 60\)"),
        ("knn", np.full((60, 5), np.nan), None, "NaN"),
        ("mahalanobis", np.eye(5), [0, 1], "reference_labels has shape"),
        ("mahalanobis", np.eye(5), range(5), "do not vary within any class"),
    ],
)
def test_embedding_scores_reject_invalid_input(name, reference, labels, message):
    with pytest.raises(PaperlibError, match=message):
        stats.fit_embedding_score(name, reference, labels)(np.ones((2, 5)))
