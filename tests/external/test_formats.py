"""Reading and saving predictions."""

import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics

import paperlib
from paperlib import PaperlibError, Predictions
from paperlib.external.formats import check_output_path
from paperlib.fileio import escape_csv_formula, unescape_csv_formula
from tests.support.predictions import (
    CLEAN_CSV,
    LABELS,
    LOGITS,
    OUTLIER_LOGITS,
    get_error,
    get_json,
    sample_calibrated,
    write_example_files,
)

CLASSES = ("=cat", "dog", "émeu", "fox, red", "gnu")
SPREADSHEET_FILES = {
    "german": CLEAN_CSV.replace(",", ";")
    .replace(".", ",")
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "unicode text": CLEAN_CSV.replace(",", "\t").encode("utf-16"),
    "titled": f"sep=,\nRésultats: label prediction and confidence,,\n,,\n{CLEAN_CSV},,\n\n".encode(
        "cp1252"
    ),
    "old mac": CLEAN_CSV.replace("\n", "\r").encode(),
    "concatenated": CLEAN_CSV.replace("2,2,", "\ufefflabel,prediction,confidence\n2.0,2,").encode(),
    "names": b' Conf ,True Label,note,Predicted,\n90%,Cat,"a, b",cat ,\n"80,0 %",dog,,CAT,\n'
    b"55%,sea_lion,,sea lion,\n100%,dog,,dog,\n",
}


@pytest.fixture(autouse=True)
def example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_example_files()


def create_predictions(**attributes):
    ids = [f"image {index}.jpg" for index in range(400)]
    return Predictions.from_logits("model", LOGITS, LABELS, ids, classes=CLASSES, **attributes)


def test_every_form_of_the_same_predictions_scores_alike():
    probabilities = special.softmax(LOGITS, axis=1)
    table = pd.DataFrame(
        {"label": LABELS, "pred": LOGITS.argmax(axis=1), "conf": probabilities.max(axis=1)}
    )
    table.to_csv("a.csv")
    table.to_parquet("a.parquet")
    np.savez_compressed("p.npz", probabilities=probabilities, labels=LABELS[:, None].astype(float))
    series = {"logits": pd.Series(list(LOGITS)), "labels": pd.Series(LABELS, dtype="Int64")}
    log_probabilities = {"logits": np.log(probabilities), "labels": LABELS}
    expected = paperlib.score("a.npz")
    for source in (
        "a.csv",
        Path("a.parquet"),
        "p.npz",
        table,
        table.to_dict("list"),
        series,
        log_probabilities,
    ):
        actual = paperlib.score(source)
        pd.testing.assert_frame_equal(actual, expected.loc[actual.index], atol=1e-4)
    assert get_json("a.npz")["ece"] == expected.loc["ece"].to_dict()


def test_tensors_are_read():
    import torch

    tensors = {"logits": torch.tensor(LOGITS, requires_grad=True), "labels": torch.tensor(LABELS)}
    pd.testing.assert_frame_equal(paperlib.score(tensors), paperlib.score("a.npz"))
    logits = torch.tensor([[2, 0], [0, 2], [2, 0], [0, 2]], dtype=torch.bfloat16)
    labels = torch.tensor([0, 1, 0, 0])
    confidence, predicted = logits.float().softmax(dim=1).max(dim=1)
    table = {"label": labels, "prediction": predicted, "confidence": confidence}
    for source in ({"logits": logits, "labels": labels}, table):
        values = paperlib.score(source).value
        assert (values["accuracy"], round(values["ece"], 2)) == (75, 13.08)


def test_array_name_declares_logits_or_probabilities():
    row = {"labels": [0]}
    assert paperlib.score(row | {"logits": [[0.9, 0.1]]}).value["ece"] == pytest.approx(
        31, abs=5e-3
    )
    assert paperlib.score(row | {"probabilities": [[0.9, 0.1]]}).value["ece"] == pytest.approx(10)


def test_probability_of_zero_counts_as_in_scikit_learn():
    probabilities, labels = [[1.0, 0.0], [0.3, 0.7]], [1, 0]
    actual = paperlib.score({"probabilities": probabilities, "labels": labels}).value["nll"]
    assert actual == pytest.approx(metrics.log_loss(labels, probabilities))


@pytest.mark.parametrize("class_count", [10, 100, 1000])
def test_rounded_probabilities_are_scored_without_an_undetermined_nll(class_count, caplog):
    _, probabilities, labels = sample_calibrated(class_count=class_count)
    expected = paperlib.score({"probabilities": probabilities, "labels": labels}).value
    rounded = {"probabilities": probabilities.round(2).astype(np.float32), "labels": labels}
    actual = paperlib.score(rounded).value
    assert actual["ece"] == pytest.approx(expected["ece"], abs=0.7)
    assert actual["brier"] == pytest.approx(expected["brier"], abs=0.01)
    assert "nll" not in actual
    assert "rounded to 0" in caplog.text
    with pytest.raises(PaperlibError, match="no temperature can restore"):
        paperlib.score(rounded, temperature_from=rounded)


def test_probability_just_above_one_is_one():
    arrays = {"probabilities": [[1.0000001, 0], [0.25, 0.75]], "labels": [0, 1]}
    table = {"label": [0, 1], "prediction": [0, 1], "confidence": [1.0000001, 0.75]}
    assert [paperlib.score(source).value["ece"] for source in (arrays, table)] == [12.5, 12.5]


def test_ids_from_pandas_are_read_or_named_as_the_cause():
    ids = pd.Series([f"é{index}" for index in range(400)])
    arrays = {"logits": LOGITS, "labels": LABELS}
    table = paperlib.load(arrays | {"ids": ids}).to_frame().set_index("id")
    for source in (arrays | {"ids": ids}, arrays | {"ids": ids.str.encode("utf-8")}, table):
        assert paperlib.load(source).ids.tolist() == ids.tolist()
    np.savez("ids.npz", **arrays, ids=ids)
    assert "`ids` in ids.npz is an array of pickled objects" in get_error("ids.npz")
    assert "numpy.asarray(ids, dtype=str)" in get_error("ids.npz")


@pytest.mark.parametrize("form", SPREADSHEET_FILES)
def test_spreadsheet_file_scores_as_a_clean_one(form):
    Path("saved.CSV").write_bytes(SPREADSHEET_FILES[form])
    actual = get_json("saved.CSV")
    assert (actual["accuracy"]["value"], actual["ece"]["value"]) == pytest.approx((75, 33.75))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (CLEAN_CSV.partition("\n")[0], "holds no predictions"),
        (CLEAN_CSV.partition("\n")[2], "no header that names the columns label"),
        (CLEAN_CSV + "Mean,,0.81\n", "line 6: the prediction '' is missing"),
        (CLEAN_CSV.replace("0.8", "80"), "line 3: the confidence '80' is not between 0 and 1"),
        (CLEAN_CSV.replace("0.8", "NaN"), "line 3: the confidence 'NaN' is missing"),
        (CLEAN_CSV.replace("0.8", "0,8"), "line 3 has more cells"),
        (CLEAN_CSV.replace("2,2", "-1,2"), "line 4: the label '-1' is out of range"),
        ("label,true_label,pred,conf\n0,1,0,0.5", "'label' and 'true_label' could each be"),
        ("label,pred,conf\ncat,0,0.5", "both as numbers, or both as names"),
        ("label,pred,conf\n1,0,0.5\n2,1,0.5", "count from 1"),
        ("id,label,pred,conf\na,0,0,0.5\n,1,1,0.5", "line 3: the id '' is missing"),
        ("label,pred,conf\nCat,cat,0.5\ncat,cat,0.5", "could be one class or several"),
    ],
)
def test_invalid_table_is_refused_in_one_line(text, cause):
    Path("bad.csv").write_text(text)
    message = get_error("bad.csv")
    assert "bad.csv" in message
    assert cause in message


def test_table_with_one_column_keeps_decimal_commas_and_missing_values():
    Path("ood.csv").write_text("confidence\n0,93\n\n0,5\n")
    assert paperlib.load("ood.csv").to_frame()["confidence"].tolist() == [0.93, 0.5]
    pd.DataFrame({"confidence": [0.9, np.nan]}).to_csv("ood.csv", index=False)
    assert "has a missing confidence" in get_error("a.npz --ood ood.csv")


class FileCreator:
    """Creates a file if it is unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"logits": [[0, 1], [np.nan, 1]], "labels": [0, 1]}, "NaN in row 1"),
        ({"logits": [[0, -np.inf]], "labels": [0]}, "an infinite value in row 0"),
        ({"logits": [[0, 1]], "labels": [2]}, "has 2 in row 0"),
        ({"logits": [[0, 1]], "labels": [-1]}, "out of range"),
        ({"logits": [[0, 1]], "labels": [0.5]}, "whole numbers from 0 to 1"),
        ({"logits": [[0, 1]], "labels": ["cat"]}, "are not numbers"),
        ({"logits": [[0, 1]], "labels": [0, 1]}, "there are 1 rows"),
        ({"logits": [[0, 1]], "labels": [0], "classes": ["cat"]}, "there are 2 columns"),
        ({"logits": [[0, 1]], "labels": [0], "embeddings": np.ones((2, 3))}, "there are 1 rows"),
        ({"logits": np.empty((0, 2)), "labels": []}, "holds no predictions"),
        ({"logits": [0.5, 2], "labels": [0, 1]}, "two columns for two classes"),
        ({"logits": [[0, 1]]}, "no array named `labels`"),
        ({"scores": [[0, 1]], "labels": [0]}, "only 'scores', 'labels'"),
        ({"probabilities": [[2, -1]], "labels": [0]}, "between 0 and 1"),
        ({"probabilities": [[0.9, 0.9]], "labels": [0]}, "sums to 1.8"),
        ({"probabilities": [[0.31, 0.22, 0.1]], "labels": [0]}, "sums to 0.63"),
        ({"logits": np.array([FileCreator()]), "labels": [0]}, "pickled"),
        ({"logits": [[0, 1]], "labels": np.array([FileCreator()])}, "pickled"),
        ({"logits": np.zeros((1_000_001, 2), np.int8)}, "more than 1,000,000 rows"),
    ],
)
def test_invalid_arrays_are_refused_in_one_line(arrays, cause):
    np.savez("bad.npz", **arrays)
    message = get_error("bad.npz")
    assert "bad.npz" in message
    assert cause in message
    assert not Path("unpickled").exists()


def test_unusable_files_are_refused(monkeypatch):
    Path("cut.npz").write_bytes(Path("a.npz").read_bytes()[:900])
    Path("cut.parquet").write_text("PAR1")
    Path("t.csv").write_text(CLEAN_CSV)
    assert "cut.npz cannot be read" in get_error("cut.npz")
    assert "not a complete Parquet file" in get_error("cut.parquet")
    assert "no file at gone.npz" in get_error("gone.npz")
    assert "t.csv has only each image's top class" in get_error("t.csv --temperature-from a.npz")
    assert "from 1 to 1000" in get_error("a.npz --bins 0")
    monkeypatch.setattr("paperlib.external.arrays.MAX_UNPACKED_BYTES", 1000)
    assert "unpacks to more than" in get_error("a.npz")


def test_memory_error_does_not_blame_the_file(monkeypatch):
    def raise_memory_error(*_, **__):
        raise MemoryError

    monkeypatch.setattr("numpy.load", raise_memory_error)
    assert "Out of memory while reading a.npz" in get_error("a.npz")


def test_many_classes_need_little_more_memory_than_their_logits():
    logits = np.random.default_rng(0).standard_normal((200, 21_843), dtype=np.float32)
    np.savez("wide.npz", logits=logits, labels=np.arange(200))
    get_json("a.npz")  # imports the libraries
    tracemalloc.start()
    get_json("wide.npz")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert logits.nbytes < peak_bytes < 2 * logits.nbytes


@settings(derandomize=True)
@given(st.text("'=+-@\t\ra ", max_size=5))
def test_formula_escaping_is_invertible(name):
    assert not escape_csv_formula(name).startswith(tuple("=+-@\t\r"))
    assert unescape_csv_formula(escape_csv_formula(name)) == name


def test_to_frame_has_a_row_for_each_image():
    frame = create_predictions().to_frame()
    assert list(frame) == ["id", "label", "prediction", "confidence"]
    assert frame["label"].tolist() == [CLASSES[label] for label in LABELS]
    assert frame["prediction"].tolist() == [CLASSES[index] for index in LOGITS.argmax(axis=1)]
    assert frame["confidence"].tolist() == pytest.approx(
        special.softmax(LOGITS, axis=1).max(axis=1)
    )
    unlabelled = paperlib.load("ood.npz").to_frame()
    assert unlabelled["label"].isna().all()
    assert unlabelled["prediction"].tolist() == OUTLIER_LOGITS.argmax(axis=1).tolist()


def test_npz_keeps_everything():
    outliers = Predictions.from_logits("o", OUTLIER_LOGITS, embeddings=OUTLIER_LOGITS[:, :3])
    expected = create_predictions(
        outliers=outliers, embeddings=LOGITS[:, :3], about={"weights": "w"}
    )
    expected = replace(expected, inliers=expected.select_rows(LABELS < 2))
    paperlib.save(expected, "saved.npz")
    actual = paperlib.load("saved.npz")
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame())
    pd.testing.assert_frame_equal(paperlib.score(actual), paperlib.score(expected))
    np.testing.assert_array_equal(actual.embeddings, expected.embeddings)
    np.testing.assert_array_equal(actual.outliers.embeddings, outliers.embeddings)
    assert actual.about == {"weights": "w"}


def test_saved_probabilities_score_the_same():
    _, probabilities, labels = sample_calibrated()
    source = {"probabilities": probabilities.round(2), "labels": labels}
    paperlib.save(paperlib.load(source), "saved.npz")
    pd.testing.assert_frame_equal(paperlib.score("saved.npz"), paperlib.score(source))


def test_csv_keeps_the_top_classes_as_text():
    paperlib.save(create_predictions(), "saved.csv")
    assert ",=cat" not in Path("saved.csv").read_text()
    pd.testing.assert_frame_equal(
        paperlib.load("saved.csv").to_frame(), create_predictions().to_frame()
    )


@pytest.mark.parametrize("attribute", ["outliers", "embeddings"])
def test_csv_is_refused_if_it_would_lose_data(attribute):
    value = paperlib.load("ood.npz") if attribute == "outliers" else LOGITS
    with pytest.raises(PaperlibError, match=f"cannot hold the {attribute}"):
        paperlib.save(create_predictions(**{attribute: value}), "saved.csv")
    assert not Path("saved.csv").exists()


def test_save_replaces_only_predictions():
    Path("classes.csv").write_text("folder\ncat\n")
    np.savez("weights.npz", kernel=np.ones(3))
    Path("old.csv").write_text(CLEAN_CSV)
    for name in ("classes.csv", "weights.npz"):
        content = Path(name).read_bytes()
        with pytest.raises(PaperlibError, match="is not overwritten"):
            paperlib.save(create_predictions(), name)
        assert Path(name).read_bytes() == content
    for name in ("old.csv", "b.npz"):
        paperlib.save(create_predictions(), name)
        assert paperlib.load(name).ids[0] == "image 0.jpg"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("photos/../a.npz", "is an input"),
        ("photos/classes.csv", "is an input"),
        ("a.npz/out.npz", "not a writable directory"),
        ("out.json", "End its name with"),
    ],
)
def test_output_path_is_checked_before_any_work(path, cause):
    Path("photos").mkdir()
    with pytest.raises(PaperlibError, match=cause):
        check_output_path(Path(path), ["a.npz", "photos", None])
