import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics import silhouette_score

from paperlib import stats


def test_nearest_neighbors_match_pairwise_distances():
    points = np.random.default_rng(0).normal(size=(90, 8)).astype(np.float32)
    groups = np.repeat(range(3), [40, 30, 20])
    distances = cdist(points, points) + 99 * np.eye(90)
    neighbor_indexes, group_indexes = stats.find_nearest_neighbors(np.split(points, [40, 70]))
    assert group_indexes.tolist() == groups[distances.argmin(axis=1)].tolist()
    for group, indexes in enumerate(neighbor_indexes):
        mask = groups == group
        assert indexes.tolist() == distances[mask][:, mask].argmin(axis=1).tolist()


def test_tsne_is_deterministic_and_separates_clusters():
    generator, labels = np.random.default_rng(0), np.arange(120) % 3
    points = generator.normal(size=(3, 64))[labels] + generator.normal(0, 0.3, (120, 64))
    coordinates = stats.compute_tsne(points.astype(np.float32))
    np.testing.assert_array_equal(coordinates, stats.compute_tsne(points.astype(np.float32)))
    assert silhouette_score(coordinates, labels) > 0.7
