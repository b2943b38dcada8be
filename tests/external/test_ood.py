"""OOD scores, against SciPy and scikit-learn."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn.covariance import EmpiricalCovariance
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import paperlib
from paperlib import PaperlibError
from tests.support.predictions import (
    LABELS,
    LOGITS,
    OUTLIER_LOGITS,
    get_error,
    get_json,
    write_example_files,
)

_generator = np.random.default_rng(1)
_centers = _generator.normal(size=(5, 16))
EMBEDDINGS = _centers[LABELS] + _generator.normal(size=(400, 16))
REFERENCE = _centers[LABELS] + _generator.normal(size=(400, 16))
OUTLIER_EMBEDDINGS = 1.2 * _generator.normal(size=(100, 16))
ALL_LOGITS, ALL_EMBEDDINGS = np.r_[LOGITS, OUTLIER_LOGITS], np.r_[EMBEDDINGS, OUTLIER_EMBEDDINGS]


@pytest.fixture(autouse=True)
def example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_example_files()
    arrays = {"logits": LOGITS, "labels": LABELS, "embeddings": EMBEDDINGS}
    np.savez("test.npz", **arrays, ood_logits=OUTLIER_LOGITS, ood_embeddings=OUTLIER_EMBEDDINGS)
    np.savez("train.npz", logits=LOGITS + 1, labels=LABELS, embeddings=REFERENCE)


def compute_auroc(scores):
    return pytest.approx(100 * roc_auc_score(np.arange(500) < 400, scores), abs=0.01)


def compute_expected_scores(name):
    if name == "knn":
        search = NearestNeighbors(n_neighbors=50).fit(normalize(REFERENCE))
        return -search.kneighbors(normalize(ALL_EMBEDDINGS))[0][:, -1]
    if name == "mahalanobis":
        means = np.stack([REFERENCE[label == LABELS].mean(axis=0) for label in range(5)])
        covariance = EmpiricalCovariance(assume_centered=True).fit(REFERENCE - means[LABELS])
        return -np.min([covariance.mahalanobis(ALL_EMBEDDINGS - mean) for mean in means], axis=0)
    probabilities = special.softmax(ALL_LOGITS, axis=1)
    return {
        "msp": probabilities.max(axis=1),
        "max_logit": ALL_LOGITS.max(axis=1),
        "energy": special.logsumexp(ALL_LOGITS, axis=1),
        "entropy": -stats.entropy(probabilities, axis=1),
    }[name]


@pytest.mark.parametrize("name", ["msp", "max_logit", "energy", "entropy", "mahalanobis", "knn"])
def test_named_score_equals_the_reference(name):
    reference = "--reference train.npz" if name in ("mahalanobis", "knn") else ""
    actual = get_json(f"test.npz --ood-score {name} {reference}")
    assert actual["auroc"]["value"] == compute_auroc(compute_expected_scores(name))
    assert actual["ood_score"] == name


def test_each_compared_model_has_its_own_reference():
    np.savez("shifted.npz", logits=LOGITS, embeddings=REFERENCE + 3)
    arguments = "test.npz --against test.npz --ood-score knn --reference train.npz"
    actual = get_json(f"{arguments} --against-reference shifted.npz")
    assert actual["auroc"]["value"] == compute_auroc(compute_expected_scores("knn"))
    assert actual["difference"]["auroc"]["better"] == "a"
    assert "--against-reference" in get_error(arguments)


def test_score_function_receives_logits_or_embeddings():
    cases = [
        (lambda z: z.std(axis=1), ALL_LOGITS.std(axis=1)),
        (lambda embeddings: embeddings[:, 0], ALL_EMBEDDINGS[:, 0]),
        (
            lambda logits, embeddings: logits[:, 0] - embeddings[:, 1],
            ALL_LOGITS[:, 0] - ALL_EMBEDDINGS[:, 1],
        ),
    ]
    for function, scores in cases:
        assert paperlib.score("test.npz", ood_score=function).value["auroc"] == compute_auroc(
            scores
        )
    with pytest.raises(PaperlibError, match=r"returned shape \(400, 5\)"):
        paperlib.score("test.npz", ood_score=lambda z: z)
    with pytest.raises(PaperlibError, match="returned NaN for row 0"):
        paperlib.score("test.npz", ood_score=lambda z: z[:, 0] * np.nan)


def test_temperature_applies_to_the_outliers():
    values = paperlib.score("test.npz", temperature_from="b.npz", ood_score="energy").value
    expected = special.logsumexp(ALL_LOGITS / values["temperature"], axis=1)
    assert values["auroc"] == compute_auroc(expected)


@pytest.mark.parametrize("copied", [EMBEDDINGS[7], OUTLIER_EMBEDDINGS[7]])
def test_reference_that_contains_one_scored_image_is_refused(copied):
    embeddings = REFERENCE.copy()
    embeddings[123] = copied + 1e-5  # the same image in another batch
    np.savez("leaky.npz", logits=LOGITS, embeddings=embeddings)
    message = get_error("test.npz --ood-score knn --reference leaky.npz")
    assert "overlaps the scored images" in message
    assert "reference rows 123" in message


def test_reference_may_reuse_the_file_names_of_other_images():
    arrays = {"logits": LOGITS, "labels": LABELS, "ids": np.arange(400)}
    outliers = {"logits": OUTLIER_LOGITS, "embeddings": OUTLIER_EMBEDDINGS}
    actual = paperlib.score(
        arrays | {"embeddings": EMBEDDINGS},
        ood=outliers,
        ood_score="knn",
        reference=arrays | {"embeddings": REFERENCE},
    )
    assert actual.value["auroc"] == compute_auroc(compute_expected_scores("knn"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("test.npz --ood-score odin", "Valid names: msp, max_logit"),
        ("test.npz --ood-score knn", "is fitted on a reference dataset"),
        ("test.npz --reference train.npz", "uses no reference dataset"),
        ("a.npz --ood-score energy", "needs outliers"),
        ("a.npz --ood ood.npz --ood-score knn --reference train.npz", "a.npz has no embeddings"),
        ("test.npz --ood-score mahalanobis --reference test.npz", "overlaps the scored images"),
    ],
)
def test_missing_or_unused_input_is_refused(arguments, cause):
    assert cause in get_error(arguments)


@pytest.mark.parametrize("temperature_from", [None, "b.npz"])
@pytest.mark.parametrize("name", ["energy", "max_logit"])
def test_normalized_outputs_have_no_energy_or_max_logit(name, temperature_from):
    log_probabilities = special.log_softmax(LOGITS, axis=1)
    for outputs in ({"logits": log_probabilities}, {"probabilities": np.exp(log_probabilities)}):
        with pytest.raises(PaperlibError, match="needs unnormalized logits"):
            paperlib.score(
                outputs | {"labels": LABELS},
                ood="ood.npz",
                ood_score=name,
                temperature_from=temperature_from,
            )


def test_evaluate_takes_bins_and_fits_the_score_on_reference_images():
    import torch
    from torch.utils.data import TensorDataset

    head = torch.nn.Linear(16, 5, bias=False)
    head.weight.data = torch.tensor(_centers, dtype=torch.float32)
    model = torch.nn.Sequential(torch.nn.Flatten(), head)
    test, train, outliers = (
        TensorDataset(
            torch.tensor(values).float().reshape(-1, 1, 4, 4), torch.tensor(LABELS[: len(values)])
        )
        for values in (EMBEDDINGS, REFERENCE, OUTLIER_EMBEDDINGS)
    )
    options = {"ood": outliers, "bins": 4, "ood_score": "mahalanobis"}
    actual = paperlib.evaluate(model, test, reference=train, **options).value
    expected = paperlib.score({"logits": EMBEDDINGS @ _centers.T, "labels": LABELS}, bins=4).value
    assert actual["auroc"] == compute_auroc(compute_expected_scores("mahalanobis"))
    assert actual["ece"] == pytest.approx(expected["ece"], abs=1e-3)
    with pytest.raises(PaperlibError, match="overlaps the scored images"):
        paperlib.evaluate(model, test, reference=test, **options)
    with pytest.raises(PaperlibError, match="bins is 0"):
        paperlib.evaluate(model, "absent directory", bins=0)
