import numpy as np
import pytest

from benchmarks.results import (
    HEADER,
    BenchmarkError,
    Metrics,
    Usage,
    check_metrics,
    create_growth_row,
    create_limit_row,
    create_ratio_row,
)
from benchmarks.timm_scripts import Flags, average_steady_state, search_flags


def test_ratio_is_the_median_of_each_repeats_ratio():
    row = create_ratio_row("job", "peer", [(1, 3), (2, 2), (10, 15)], target=1.5)
    assert (row.candidate, row.baseline, row.result) == ("2 s", "3 s", "met")
    assert row.ratio == "1.5x (1 to 3, 3 repeats)"
    assert create_ratio_row("job", "peer", [(1, 3), (4, 4), (10, 15)], target=1.2).result == "met"
    assert str(row).count("|") == HEADER.splitlines()[0].count("|")


def test_slower_candidate_misses_the_target():
    row = create_ratio_row("job", "peer", [(0.25, 0.125)], target=1, unit="image")
    assert (row.candidate, row.baseline, row.result) == ("4 images/s", "8 images/s", "**missed**")


def test_limit_and_growth_rows_judge_time_and_memory():
    assert create_limit_row("job", [1, 2, 30], 3).result == "met"
    assert create_limit_row("job", [1, 4, 5], 3).result == "**missed**"
    usages = [Usage(20, 10), Usage(21, 1), Usage(2, 11)]
    results = [create_growth_row("job", Usage(2, 1), usage, 10).result for usage in usages]
    assert results == ["met", "**missed**", "**missed**"]


def test_steady_state_omits_the_first_quarter():
    assert average_steady_state([50, 2]) == average_steady_state([50, 9, 1, 3, 2, 2, 2, 2]) == 2


@pytest.mark.parametrize("values", [(99, 50, 2), (100, 52, 2), (100, 50, 2.01), (100, 50, np.nan)])
def test_different_metrics_fail_the_job(values):
    check_metrics("dataset", Metrics(100, 50, 2), Metrics(100, 51, 2.001), "float32")
    with pytest.raises(BenchmarkError, match="of dataset"):
        check_metrics("dataset", Metrics(100, 50, 2), Metrics(*values), "float32")


@pytest.mark.parametrize("has_compiler", [False, True])
def test_flag_search_keeps_only_faster_changes(has_compiler):
    def measure(flags):
        if flags.compile and not has_compiler:
            raise BenchmarkError("no compiler")
        return 2 + (flags.batch_size != 16) + (not flags.channels_last) - flags.compile

    changes = [{"batch_size": 16}, {"channels_last": False}, {"compile": True}]
    assert search_flags(measure, Flags(4, 1), changes) == Flags(16, 1, True, has_compiler)
