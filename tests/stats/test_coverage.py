"""A seeded part of the grid in benchmarks/coverage.py, with bounds on coverage and width."""

import pandas as pd
import pytest

from benchmarks.coverage import find_misses, simulate_cells

REPEATS = 150


# With about three errors the outcomes are so discrete that a valid interval may always cover.
@pytest.mark.parametrize(
    ("n", "level", "metrics", "max_coverage", "max_width_ratio"),
    [
        (100, 97, ["accuracy", "brier"], 100, 3),
        (100, 97, ["ece"], 100, 6),
        (1000, 50, ["accuracy", "nll", "aurc"], 98, 1.4),
        (100, 99, ["auroc"], 100, 3),
        (1000, 99, ["auroc"], 98, 1.5),
        (500, 80, ["auroc", "aupr_ood", "fpr95_ind"], 98, 1.5),
    ],
)
def test_coverage_and_width(n, level, metrics, max_coverage, max_width_ratio):
    cells = simulate_cells(n, level, metrics, REPEATS)
    assert find_misses(cells, REPEATS).empty, cells.to_string()
    assert 93 <= cells["coverage"].mean() <= max_coverage
    assert cells["width_ratio"].between(0.8, max_width_ratio).all(), cells.to_string()


def test_paired_ece_width_for_clearly_miscalibrated_models():
    cells = simulate_cells(1000, 50, ["ece"], REPEATS)
    paired = cells[cells["scenario"].str.fullmatch("overconfident - .*overconfident")]
    assert len(paired) == 3
    assert paired["width_ratio"].between(0.9, 1.5).all(), paired.to_string()
    assert find_misses(cells, REPEATS).empty, cells.to_string()


@pytest.mark.parametrize("fault", [{"coverage": 85}, {"false_winners": 12}, {"width_ratio": 1.6}])
def test_find_misses_detects_each_fault(fault):
    cell = {"statistic": "paired ece", "scenario": "overconfident - other overconfident"}
    cell |= {"n": 1000, "level": 50, "coverage": 95, "false_winners": 5, "width_ratio": 1.1}
    assert find_misses(pd.DataFrame([cell, cell | fault]), REPEATS).index.tolist() == [1]
