"""Values that others published: the paper's tables, and timm's results for the same models."""

import csv
from functools import cache

from paperlib.paths import TABLES

PUBLISHED_TABLE = TABLES / "published.csv"
# Top-1 accuracy under native preprocessing, from results/results-imagenet{,-r,-a}.csv (Apache-2.0).
TIMM_TABLE = TABLES / "timm_published.csv"
TIMM_CREDIT = (
    "timm (Ross Wightman, pytorch-image-models, results at commit 51f488b7 of October 2021)"
)
SIZES_TABLE = TABLES / "sizes.csv"  # shipped, since counting multiply-adds needs torch


def get_published_value(
    table: int, model_label: str, dataset: str, setting: str, metric: str
) -> float | None:
    """Return the paper's value for one cell, or None if the paper has no such cell."""
    return _read_cells().get((str(table), model_label, dataset, setting, metric))


@cache
def _read_cells() -> dict[tuple[str, ...], float]:
    with PUBLISHED_TABLE.open() as file:
        _header, *rows = csv.reader(file)
    return {tuple(row[:-1]): float(row[-1]) for row in rows}
