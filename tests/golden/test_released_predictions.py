"""Prediction files that commit 33b572f read or wrote keep their JSON keys and point estimates."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import paperlib
from tests.golden.inputs import FIXTURES

RELEASED_OUTPUTS = json.loads((FIXTURES / "score.json").read_text())


def assert_same_point_estimates(actual, expected):
    """Compare `value` and `n`. The interval methods are not part of the format."""
    assert expected.keys() <= actual.keys()
    for key, entry in expected.items():
        if key in ("against", "difference"):
            assert_same_point_estimates(actual[key], entry)
        elif isinstance(entry, dict) and "value" in entry:
            # A noise floor is the mean of simulations, in percent.
            tolerance = 0.5 if key.endswith("_floor") else 1e-6
            assert actual[key]["value"] == pytest.approx(entry["value"], abs=tolerance), key
            assert actual[key]["n"] == entry["n"], key
            assert actual[key]["low"] <= actual[key]["value"] <= actual[key]["high"], key


@pytest.mark.parametrize("arguments", RELEASED_OUTPUTS)
def test_score_json_has_the_released_keys_and_point_estimates(arguments):
    command = [Path(sys.executable).with_name("paperlib"), "score", *arguments.split(), "--json"]
    actual = json.loads(subprocess.check_output(command, cwd=FIXTURES))
    assert_same_point_estimates(actual, RELEASED_OUTPUTS[arguments])
    assert actual["bins"] == RELEASED_OUTPUTS[arguments]["bins"]


@pytest.mark.parametrize("name", ["predictions.npz", "predictions.csv"])
def test_score_function_reads_released_prediction_files(name):
    estimates = paperlib.score(FIXTURES / name)
    for metric in ("accuracy", "ece", "adaece"):
        expected = RELEASED_OUTPUTS[name][metric]["value"]
        assert estimates.loc[metric, "value"] == pytest.approx(expected)


def test_compare_function_gives_the_released_differences():
    differences = paperlib.compare(FIXTURES / "candidate.npz", FIXTURES / "baseline.npz")
    expected = RELEASED_OUTPUTS["candidate.npz --against baseline.npz"]["difference"]
    for metric, entry in expected.items():
        assert differences.loc[metric, "value"] == pytest.approx(entry["value"])
