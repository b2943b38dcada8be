"""A store that commit 33b572f wrote opens, resumes and exports through the documented commands."""

import io
import json
import re
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.golden import inputs
from tests.golden.inputs import FIXTURES, list_files

FINETUNING_CHAPTER = Path(__file__).parents[2] / "notebooks" / "cifar_finetune.py"
RESULT_KEYS = ["table", "model", "dataset", "setting", "metric", "preprocessing", "scale"]


def read_header(arrays):
    return json.loads(str(arrays["header"]))


def test_export_writes_the_released_paths_headers_and_arrays(
    golden_root, golden_paths, run_command
):
    run_command("paperlib", "export", "export")
    assert list_files(golden_root / "export") == golden_paths["export"]
    with tarfile.open(FIXTURES / "export.tar.xz") as archive:
        archive.extractall(golden_root / "expected", filter="data")
    for name in golden_paths["export"]:
        actual = np.load(golden_root / "export" / name)
        expected = np.load(golden_root / "expected" / name)
        assert "logits" not in actual, name
        assert read_header(expected).items() <= read_header(actual).items(), name
        for key in set(expected) - {"header"}:
            if expected[key].dtype.kind == "f":
                np.testing.assert_allclose(actual[key], expected[key], 1e-4, 1e-5, err_msg=name)
            else:
                np.testing.assert_array_equal(actual[key], expected[key], err_msg=name)


@pytest.mark.parametrize(
    ("changed_input", "stale_pattern"),
    [
        ("nips2017/n01440764/0.png", "bit_r50x1/nips2017-"),
        (f"weights/{inputs.TIMM_ID}.safetensors", "(finetuned|snapshots)/"),
    ],
)
def test_export_omits_items_whose_input_digest_changed(
    golden_root, golden_paths, run_command, changed_input, stale_pattern
):
    with (golden_root / "data" / changed_input).open("ab") as file:
        file.write(b"\0")
    run_command("paperlib", "export", "export")
    expected = [name for name in golden_paths["export"] if not re.match(stale_pattern, name)]
    assert len(expected) < len(golden_paths["export"])
    assert list_files(golden_root / "export") == expected


def test_results_has_every_released_point_estimate(run_command):
    actual = pd.read_csv(io.StringIO(run_command("paperlib", "results")))
    expected = pd.read_csv(FIXTURES / "results.csv")
    assert list(actual.columns[: len(expected.columns)]) == list(expected.columns)
    # These depend on NumPy's random streams, which may change between versions.
    expected = expected[~expected["metric"].str.contains("floor|subsampled")]
    rows = expected.merge(actual, "left", RESULT_KEYS, suffixes=("_expected", ""))
    is_equal = np.isclose(rows["value"], rows["value_expected"], rtol=1e-4, atol=2e-4)
    is_equal &= rows["n"] == rows["n_expected"]
    assert is_equal.all(), rows.loc[~is_equal, [*RESULT_KEYS, "value", "value_expected"]]


def test_finetuning_reuses_a_finished_run_and_resumes_an_interrupted_run(
    golden_root, golden_paths, run_command
):
    store_directory = golden_root / "store"
    inputs.write_class_directories(golden_root / "moved")
    finished_run = next(store_directory.glob("finetuned_folders/*/*/*/training.npz")).parent
    contents = {path: path.read_bytes() for path in finished_run.iterdir()}
    parameters = inputs.DIRECTORY_RUN_PARAMETERS | {"dataset": "moved", "seed": "0,1"}
    options = [word for name, value in parameters.items() for word in ("-p", name, value)]
    run_command("papermill", FINETUNING_CHAPTER, *options)

    assert {path: path.read_bytes() for path in finished_run.iterdir()} == contents
    record_path = store_directory / golden_paths["resumed_record"]
    run_directories = {path for path in finished_run.parent.iterdir() if path.is_dir()}
    assert run_directories == {finished_run, record_path.parent}

    expected = np.load(FIXTURES / "uninterrupted_run.npz")
    history, record = np.load(record_path.with_name("training.npz")), np.load(record_path)
    assert "golden device" in read_header(history)["provenance"]["device"], "training restarted"
    np.testing.assert_array_equal(
        history["loss"][: inputs.INTERRUPTED_STEP], expected["loss"][: inputs.INTERRUPTED_STEP]
    )
    # Another CPU or torch release rounds differently in the remaining 8 steps.
    np.testing.assert_allclose(history["loss"], expected["loss"], atol=2e-3)
    np.testing.assert_array_equal(record["id"], expected["id"])
    np.testing.assert_allclose(record["logits"], expected["logits"], atol=2e-3)


def test_evaluate_reads_released_weights_and_saves_the_released_predictions(
    golden_root, run_command
):
    inputs.write_class_directories(golden_root / "colors")
    (weights_path,) = golden_root.glob("store/finetuned_folders/*/*/*/model.safetensors")
    options = ["--checkpoint", weights_path, "--precision", "float32", "--save", "saved.npz"]
    run_command("paperlib", "evaluate", inputs.TIMM_ID, "colors", *options)
    actual, expected = np.load(golden_root / "saved.npz"), np.load(FIXTURES / "predictions.npz")
    np.testing.assert_array_equal(actual["ids"], expected["ids"])
    np.testing.assert_array_equal(actual["labels"], expected["labels"])
    np.testing.assert_allclose(actual["logits"], expected["logits"], atol=1e-4)
