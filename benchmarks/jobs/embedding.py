"""One epoch of Figure 1 at the paper's size, on synthetic ViT-L/16 embeddings."""

import time
from collections.abc import Iterator

import numpy as np

from benchmarks.context import Context
from benchmarks.results import Row, format_number
from paperlib.catalog.cifar import CIFAR10
from paperlib.stats.embedding import compute_tsne, find_nearest_neighbors

DIMENSION = 1024


def measure_embedding_analysis(_context: Context) -> Iterator[Row]:
    random, groups = np.random.default_rng(0), []
    for dataset in (CIFAR10.test, *CIFAR10.ood[:2]):
        centers = random.standard_normal((dataset.class_count, DIMENSION), np.float32)
        noise = random.standard_normal((dataset.size, DIMENSION), np.float32)
        groups.append(centers[random.integers(dataset.class_count, size=dataset.size)] + noise)
    points = np.concatenate(groups)
    for function, argument in ((compute_tsne, points), (find_nearest_neighbors, groups)):
        start_time = time.perf_counter()
        function(argument)
        seconds = format_number(time.perf_counter() - start_time)
        yield Row(f"`{function.__name__}` of {len(points):,} embeddings", candidate=f"{seconds} s")
