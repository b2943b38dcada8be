"""Misread predictions are refused, and inaccurate models are not."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special

import paperlib
from paperlib import PaperlibError, Predictions
from paperlib.external.validation import check_logits, find_class_order
from paperlib.paths import SHIPPED
from tests.support.predictions import (
    LABELS,
    LOGITS,
    get_error,
    get_json,
    sample_calibrated,
    write_example_files,
)


@pytest.fixture(autouse=True)
def example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_example_files()


def truncate_to_bfloat16(values):
    return (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


def sample_predictions(class_count, row_count, accuracy, seed=0):
    generator = np.random.default_rng(seed)
    labels, guesses = generator.integers(class_count, size=(2, row_count))
    return labels, np.where(generator.random(row_count) < accuracy, labels, guesses)


@pytest.mark.parametrize("class_count", [2, 10, 1000])
@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.float16,
        truncate_to_bfloat16,
        lambda p: p.round(3),
        lambda p: np.float32(p.round(2)),
        lambda p: 100 * p,
    ],
)
def test_probabilities_named_logits_are_refused(class_count, convert):
    logits, probabilities, labels = sample_calibrated(200, class_count)
    valid, invalid = (
        {"logits": logits, "labels": labels},
        {"logits": convert(probabilities), "labels": labels},
    )
    for arguments in (
        {"predictions": invalid},
        {"predictions": valid, "ood": invalid},
        {"predictions": valid | {"ood_logits": invalid["logits"]}},
        {"predictions": valid, "temperature_from": invalid},
        {"predictions": Predictions.from_logits("softmax model", invalid["logits"], labels)},
    ):
        with pytest.raises(PaperlibError, match="are probabilities"):
            paperlib.score(**arguments)


def test_unusual_logits_are_not_taken_for_probabilities():
    generator = np.random.default_rng(0)
    for logits in (
        np.zeros((50, 10)),
        generator.random((50, 2)),
        generator.random((50, 10)).round(1),
        np.maximum(LOGITS, 0),
        np.maximum(LOGITS, 0).round(1),
        special.log_softmax(LOGITS, axis=1),
        5 * np.eye(20),
        np.eye(3),
    ):
        assert check_logits(logits, "model") is None
    with pytest.raises(PaperlibError, match="are probabilities"):
        check_logits(np.eye(20), "a decision tree")


@pytest.mark.parametrize(
    "options", ["", "--temperature-from b.npz", "--against b.npz", "--ood-score energy"]
)
def test_class_count_of_outliers_is_checked_under_every_option(options):
    np.savez("wide.npz", logits=np.ones((3, 700)))
    assert "a.npz has 5 classes and wide.npz has 700" in get_error(
        f"a.npz --ood wide.npz {options}"
    )


def test_outlier_confidence_below_chance_is_refused():
    Path("ood.csv").write_text("probability\n0.05\n0.9\n")
    assert "cannot be the largest" in get_error("a.npz --ood ood.csv")


@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.7, 1])
def test_probability_of_one_fixed_class_is_refused(threshold):
    generator = np.random.default_rng(0)
    p = generator.random(200) ** 2
    table = {"label": 1 * (generator.random(200) < p), "prediction": 1 * (p > threshold)}
    with pytest.raises(PaperlibError, match=r"max\(p, 1 - p\)"):
        paperlib.score(table | {"probability": p})
    if threshold < 1:
        top_class = table | {"probability": np.where(p > threshold, p, 1 - p)}
        expected = 100 * np.mean(table["label"] == table["prediction"])
        assert paperlib.score(top_class).value["accuracy"] == pytest.approx(expected)


def test_probability_of_the_true_class_is_refused():
    _, probabilities, labels = sample_calibrated()
    table = {"label": labels, "pred": probabilities.argmax(axis=1)}
    with pytest.raises(PaperlibError, match="not the true class's"):
        paperlib.score(table | {"prob": probabilities[np.arange(1000), labels]})


def test_labels_that_differ_in_case_are_different_classes():
    Path("case.csv").write_text("label,prediction,confidence\nA,a,0.9\na,A,0.9\n")
    assert get_json("case.csv")["accuracy"]["value"] == 0


def test_class_that_is_spelt_differently_in_each_column_is_refused():
    labels, predicted = sample_predictions(10, 500, 0.9)
    names = np.array(["airplane", *"bcdefghij"])
    table = pd.DataFrame({"label": names[labels], "pred": names[predicted], "conf": 0.9})
    with pytest.raises(PaperlibError, match="'airplane' are predicted as 'plane'"):
        paperlib.score(table.replace({"pred": {"airplane": "plane"}}))
    labels, predicted = sample_predictions(300, 200, 0.3)
    with pytest.raises(PaperlibError, match="neither name occurs"):
        paperlib.score(
            {
                "label": [f"n{k}" for k in labels],
                "pred": [f"class {k}" for k in predicted],
                "conf": [0.9] * 200,
            }
        )


def test_repeated_ids_count_once_unless_their_rows_differ():
    arrays = {
        "logits": [[2, 0], [0, 2], [2, 0], [2.0001, 0]],
        "labels": [0, 1, 1, 0],
        "ids": list("abca"),
    }
    table = {
        "id": list("abca"),
        "label": [0, 1, 1, 0],
        "pred": [0, 1, 0, 0],
        "conf": [1, 0.9, 0.8, 1],
    }
    for source in (arrays, table):
        accuracy = paperlib.score(source).loc["accuracy"]
        assert (round(accuracy["value"], 2), accuracy["n"]) == (66.67, 3)
    outliers = {"confidence": [0.6, 0.7, 0.6], "id": list("xyx")}
    assert paperlib.score(table, ood=outliers).n["auroc"] == 5
    for source in (
        arrays | {"labels": [0, 1, 1, 1]},
        arrays | {"logits": [[2, 0], [0, 2], [2, 0], [3, 0]]},
        table | {"conf": [1, 0.9, 0.8, 0.7]},
    ):
        with pytest.raises(PaperlibError, match="the id 'a' in rows 0 and 3"):
            paperlib.score(source)


@pytest.mark.parametrize("name", ["saved.npz", "saved.csv"])
def test_cifar_100_keeps_the_images_that_it_has_twice(name):
    ids = ["3833e945c3765a57", "c4159e3576ebb8dd", "3833e945c3765a57"]
    paperlib.save(
        Predictions.from_logits(
            "m", LOGITS[[0, 1, 0]], [2, 3, 4], ids, about={"images": "CIFAR-100"}
        ),
        name,
    )
    assert paperlib.compare(name, name).n["accuracy"] == 3


def test_permuted_class_order_is_refused_unless_trusted():
    np.savez("reversed.npz", logits=LOGITS[:, ::-1], labels=LABELS)
    message = get_error("reversed.npz")
    assert "0 as 4, 1 as 3" in message
    assert f"would get {np.mean(LOGITS.argmax(axis=1) == LABELS):.0%} right" in message
    assert "reversed.npz" in get_error("a.npz --against reversed.npz")
    assert "reversed.npz" in get_error("a.npz --temperature-from reversed.npz")
    accuracy = get_json("reversed.npz --trust-class-order")["accuracy"]["value"]
    assert accuracy == pytest.approx(100 * np.mean(4 - LOGITS.argmax(axis=1) == LABELS))


@pytest.mark.parametrize(
    ("class_count", "row_count"), [(2, 40), (3, 36), (10, 1000), (1000, 10_000)]
)
def test_find_class_order_recovers_a_rotation(class_count, row_count):
    labels, predicted = sample_predictions(class_count, row_count, 0.85)
    order = find_class_order(labels, (predicted + 1) % class_count)
    assert len(order) > 0.95 * class_count
    assert all(output == (label + 1) % class_count for label, output in order.items())
    assert find_class_order(labels, predicted) is None


def test_find_class_order_recovers_two_swapped_classes_among_many():
    labels, predicted = sample_predictions(100, 5000, 0.85)
    outputs = np.r_[1, 0, 2:100]
    assert find_class_order(labels, outputs[predicted]) == dict(enumerate(outputs))


@pytest.mark.parametrize("class_count", [2, 3, 10, 200])
@pytest.mark.parametrize("row_count", [12, 30, 100, 1000])
def test_find_class_order_accepts_models_at_chance(class_count, row_count):
    for seed in range(50):
        assert find_class_order(*sample_predictions(class_count, row_count, 0, seed)) is None


def test_find_class_order_accepts_constant_and_biased_models():
    labels = 1 * (np.arange(1000) >= 50)
    assert find_class_order(labels, np.zeros(1000, int)) is None
    # As on ImageNet-A: almost never right, and each class has a favourite wrong answer.
    labels, predicted = sample_predictions(200, 7500, 0.35)
    assert find_class_order(labels, (predicted + 1) % 200) is None


def test_no_shipped_record_looks_permuted():
    record_count = 0
    for path in SHIPPED.glob("*/*.npz"):
        predictions = paperlib.load(path)
        if predictions.is_labelled:
            record_count += 1
            assert find_class_order(predictions.labels, predictions.columns["prediction"]) is None
    assert record_count > 10
