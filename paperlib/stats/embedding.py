"""Nearest neighbors and t-SNE. Their libraries are slow to import, so each is imported on use."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type Points = NDArray[np.float32]

SEED = 0
PERPLEXITY = 30
PCA_COMPONENTS = 50


def find_nearest_neighbors(
    groups: Sequence[Points],
) -> tuple[list[NDArray[np.intp]], NDArray[np.intp]]:
    """Find each point's nearest other point, by Euclidean distance.

    Args:
        groups: Arrays of shape (point_count, dimension), such as one for each dataset.

    Returns:
        For each group, the index of each point's nearest neighbor within that group; and for
        all points in order, the index of the group that holds the nearest neighbor overall.
    """
    from sklearn.neighbors import NearestNeighbors

    searches = [NearestNeighbors(n_neighbors=1, algorithm="brute").fit(g) for g in groups]
    neighbor_indexes, group_indexes = [], []
    for index, points in enumerate(groups):
        # Without a query, scikit-learn excludes each point from its own neighbors.
        results = [s.kneighbors(None if s is searches[index] else points) for s in searches]
        neighbor_indexes.append(results[index][1].ravel())
        group_indexes.append(np.hstack([distances for distances, _ in results]).argmin(axis=1))
    return neighbor_indexes, np.concatenate(group_indexes)


def compute_tsne(points: Points) -> Points:
    """Compute a seeded, single-threaded t-SNE of the leading principal components.

    Args:
        points: Array of shape (point_count, dimension).

    Returns:
        Coordinates of shape (point_count, 2).
    """
    from openTSNE import TSNE
    from sklearn.decomposition import PCA

    reduced = PCA(min(PCA_COMPONENTS, *points.shape), random_state=SEED).fit_transform(points)
    return np.array(TSNE(perplexity=PERPLEXITY, random_state=SEED).fit(reduced), np.float32)
