"""From records to estimates, against scikit-learn and SciPy."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import metrics

from paperlib import analysis
from paperlib.analysis import measurements
from paperlib.catalog.imagenet import (
    IMAGENET,
    IMAGENET_A,
    IMAGENET_O,
    IMAGENET_V2,
    IMAGENET_VAL_5K,
    PROXY_BENCHMARK,
)
from paperlib.catalog.labels import get_label_space
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.errors import PaperlibError
from paperlib.stats.scores import compute_columns
from paperlib.stats.temperature import fit_temperature
from tests.support.records import write_pretrained_record

VIT, BIT = IMAGENET_MODELS["vit_b16"], IMAGENET_MODELS["bit_r50x3"]
PACS = PROXY_BENCHMARK.shift[0]
O_CLASSES = np.ravel(get_label_space("imagenet_o").members)


@pytest.fixture
def ood_logits():
    """ViT-B/16's logits in ImageNet-O's label space, and whether each image is an outlier."""
    clean, labels = write_pretrained_record(VIT, IMAGENET, 2000, margin=3)
    outliers, _ = write_pretrained_record(VIT, IMAGENET_O, 80, seed=1)
    logits = np.concatenate([clean[np.isin(labels, O_CLASSES)], outliers])[:, O_CLASSES]
    return logits, np.arange(480) >= 400


def test_ood_metrics_mask_both_sides_and_take_inliers_from_the_label_space(config, ood_logits):
    logits, is_outlier = ood_logits
    scores = -special.softmax(logits, axis=1).max(axis=1)
    estimates = analysis.compute_ood_metrics(analysis.load_records(config)).set_index("metric")
    assert estimates["n"].tolist() == [480, 480]
    assert estimates["value"].tolist() == pytest.approx(
        [
            100 * metrics.roc_auc_score(is_outlier, scores),
            100 * metrics.average_precision_score(is_outlier, scores),
        ]
    )
    assert estimates["chance"].tolist() == pytest.approx([50, 100 / 6])


def test_positive_class_and_outlier_fraction_weight_the_aupr(config, ood_logits):
    logits, is_outlier = ood_logits
    confidence = special.softmax(logits, axis=1).max(axis=1)
    estimates = analysis.compute_ood_metrics(
        analysis.load_records(config), "aupr", positive=["ood", "ind"], outlier_fraction=[0.1, 0.5]
    )
    assert estimates["published"].notna().tolist() == [False, True, False, True]
    for row in estimates.itertuples():
        weights = np.where(is_outlier, row.outlier_fraction / 80, (1 - row.outlier_fraction) / 400)
        inputs = (is_outlier, -confidence) if row.positive == "ood" else (~is_outlier, confidence)
        expected = metrics.average_precision_score(*inputs, sample_weight=weights)
        assert row.value == pytest.approx(100 * expected)


def test_ood_scores_match_their_definitions(config, ood_logits):
    logits, is_outlier = ood_logits

    def negate_max_logit(columns):
        return -columns["max_logit"]

    definitions = {
        "max_logit": logits.max(axis=1),
        "energy": special.logsumexp(logits, axis=1),
        "entropy": -stats.entropy(special.softmax(logits, axis=1), axis=1),
        negate_max_logit: -logits.max(axis=1),
    }
    records = analysis.load_records(config)
    estimates = analysis.compute_ood_metrics(records, "auroc", score=[*definitions, "knn"])
    expected = [100 * metrics.roc_auc_score(~is_outlier, s) for s in definitions.values()]
    assert estimates["value"].tolist() == pytest.approx(expected, abs=0.005)
    assert estimates["score"].iloc[-1] == "negate_max_logit"
    assert estimates["published"].isna().all()
    table = analysis.load_ood_scores(records, score="max_logit")
    assert table["is_outlier"].tolist() == is_outlier.tolist()
    np.testing.assert_allclose(table["ood_score"], definitions["max_logit"])


def test_roc_curve_matches_scikit_learn(config, ood_logits):
    logits, is_outlier = ood_logits
    curve = analysis.compute_curves(analysis.load_records(config), "roc", score="max_logit")
    fpr, tpr, _ = metrics.roc_curve(is_outlier, -logits.max(axis=1))
    expected = [100 * tpr[fpr <= x / 100 + 1e-9].max() for x in curve["x"]]
    assert curve["value"].tolist() == pytest.approx(expected)


def test_records_of_different_weights_are_not_combined(config):
    write_pretrained_record(VIT, IMAGENET, 500, weights_digest="old")
    write_pretrained_record(VIT, IMAGENET_O, 100, weights_digest="new")
    assert analysis.compute_ood_metrics(analysis.load_records(config)).empty


def test_first_stored_clean_dataset_supplies_the_inliers(config):
    write_pretrained_record(VIT, IMAGENET_VAL_5K, 1000)
    write_pretrained_record(VIT, IMAGENET_O, 100)
    row = analysis.compute_ood_metrics(analysis.load_records(config), "auroc").iloc[0]
    assert (row["inlier_dataset"], row["n"]) == ("imagenet_val_5k", 300)
    assert np.isnan(row["published"])
    write_pretrained_record(VIT, IMAGENET, 2000)
    records = analysis.load_records(config)
    assert records.query("is_reference")["dataset"].tolist() == ["imagenet"]
    row = analysis.compute_ood_metrics(records, "auroc").iloc[0]
    assert (row["inlier_dataset"], row["n"], row["published"] > 0) == ("imagenet", 500, True)


def test_ece_and_reliability_curve_follow_bins(config):
    logits, labels = write_pretrained_record(VIT, IMAGENET, 400)
    confidence = special.softmax(logits, axis=1).max(axis=1)
    table = pd.DataFrame({"confidence": confidence, "correct": logits.argmax(axis=1) == labels})
    records = analysis.load_records(config)
    estimates = analysis.compute_classification_metrics(records, "ece", bins=[4, 15])
    assert estimates["published"].notna().tolist() == [False, True]
    for row in estimates.itertuples():
        sums = table.groupby(np.ceil(confidence * row.bins)).sum()
        assert row.value == pytest.approx(
            (sums.correct - sums.confidence).abs().sum() / 4, abs=1e-4
        )
    means = 100 * table.groupby(np.ceil(confidence * 4)).mean()
    curve = analysis.compute_curves(records, bins=4)
    np.testing.assert_allclose(curve[["x", "value"]], means, atol=1e-4)


def test_proper_scores_use_the_temperature_of_the_clean_dataset(config):
    clean = write_pretrained_record(VIT, IMAGENET, 300, temperature=3, with_logits=True)
    logits, labels = write_pretrained_record(VIT, IMAGENET_V2, 300, seed=1, with_logits=True)
    estimates = analysis.compute_classification_metrics(
        analysis.load_records(config).query("role == 'shift'"),
        ["nll", "brier"],
        temperature_scaling=[False, True],
    )
    expected = []
    for temperature in (1, fit_temperature(*clean)):
        probabilities = special.softmax(logits / temperature, axis=1)
        expected.append(metrics.log_loss(labels, probabilities, labels=range(1000)))
        expected.append(metrics.brier_score_loss(labels, probabilities, labels=range(1000)))
    assert estimates["value"].tolist() == pytest.approx(expected, rel=1e-4)


def test_second_clean_dataset_is_not_scaled_by_a_fit_to_its_superset(config):
    write_pretrained_record(VIT, IMAGENET, 200, with_logits=True)
    write_pretrained_record(VIT, IMAGENET_VAL_5K, 200, temperature=4, with_logits=True)
    table = analysis.load_predictions(analysis.load_records(config), temperature_scaling=True)
    whole, subset = table.groupby("dataset")["temperature"].mean()
    assert subset == pytest.approx(4 * whole, rel=1e-3)


def test_scaled_accuracy_follows_the_pooled_predictions(config):
    clean = PROXY_BENCHMARK.clean[0]
    fitted = fit_temperature(
        *write_pretrained_record(VIT, clean, 300, temperature=5, with_logits=True)
    )
    logits, labels = write_pretrained_record(VIT, PACS, 300, temperature=5, with_logits=True)
    probabilities = special.softmax(logits / fitted, axis=1)
    pooled = [probabilities[:, group].mean(axis=1) for group in get_label_space("pacs").members]
    plain, scaled = analysis.compute_classification_metrics(
        analysis.load_records(config).tail(1), "accuracy", temperature_scaling=[False, True]
    )["value"]
    assert plain != scaled == pytest.approx(100 * np.mean(np.argmax(pooled, axis=0) == labels))


def test_record_without_clean_logits_has_no_scaled_row(config):
    write_pretrained_record(VIT, IMAGENET_A, 100, with_logits=True)
    records = analysis.load_records(config)
    assert analysis.compute_classification_metrics(records, temperature_scaling=True).empty
    with pytest.raises(PaperlibError, match="no temperature-scaled columns"):
        analysis.load_predictions(records.iloc[0], temperature_scaling=True)


def test_confidence_level_sets_the_interval(config):
    logits, labels = write_pretrained_record(VIT, IMAGENET, 200, margin=3)
    row = analysis.compute_classification_metrics(
        analysis.load_records(config), "accuracy", confidence_level=0.8
    ).iloc[0]
    expected = stats.binomtest(np.sum(logits.argmax(axis=1) == labels), 200).proportion_ci(0.8)
    assert (row["low"], row["high"]) == pytest.approx(100 * np.array(expected))


def test_in_memory_record_gives_the_stored_records_estimates(config):
    logits, labels = write_pretrained_record(VIT, IMAGENET, 200, margin=3)
    unlabelled = compute_columns(np.vstack([logits, logits[:5]]), np.append(labels, [-1] * 5))
    names = ["accuracy", "ece", "nll"]
    stored, in_memory = (
        analysis.compute_classification_metrics(records, names, resample_count=100)
        for records in (
            analysis.load_records(config),
            analysis.create_record(unlabelled, model=VIT.name, dataset="imagenet"),
        )
    )
    columns = ["value", "low", "high", "n"]
    pd.testing.assert_frame_equal(in_memory[columns], stored[columns])
    assert in_memory["published"].isna().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: analysis.compute_classification_metrics(r, "top5"), "Unknown metric 'top5'"),
        (lambda r: analysis.compute_classification_metrics(r, rule="max"), "Unknown rule 'max'"),
        (lambda r: analysis.compute_classification_metrics(r, bins=0), "bins is 0"),
        (lambda r: analysis.compute_ood_metrics(r, score="odin"), "Unknown score 'odin'"),
        (lambda r: analysis.compute_ood_metrics(r, positive="in"), "Unknown positive 'in'"),
        (lambda r: analysis.compute_ood_metrics(r, outlier_fraction=1), "outlier_fraction is 1"),
        (lambda r: analysis.compute_curves(r, "lift"), "Unknown curve 'lift'"),
        (lambda r: analysis.load_predictions(r, columns=["x"]), "no column 'x'"),
        (analysis.load_training_history, "no training history"),
        (lambda _: analysis.create_record({"a": [1]}, ["x", "y"], model="m"), "one value for each"),
    ],
)
def test_invalid_argument_is_named(call, message, config, ood_logits):
    with pytest.raises(PaperlibError, match=message):
        call(analysis.load_records(config))


@pytest.mark.parametrize("experiment", ["imagenet", "finetune", "snapshot", "embedding"])
def test_empty_store_gives_empty_frames_with_columns(experiment, config):
    records = analysis.load_records(config, experiment)
    estimates = analysis.average_estimates(analysis.compute_classification_metrics(records))
    differences = analysis.compute_differences(estimates)
    assert differences.query("baseline == 'vit_b16' and low > 0 and not is_alias").empty
    assert analysis.compute_ood_metrics(records).query("positive == 'ood'").empty
    assert analysis.compute_curves(records).query("x > 0").empty
    assert analysis.load_predictions(records).query("is_correct and confidence > 0.5").empty
    assert analysis.format_results(analysis.compute_results(config, [experiment])).shape == (0, 12)


def compute_aupr(config, **options):
    """Compute an AUPR as a new process would."""
    measurements._estimates.clear()
    row = analysis.compute_ood_metrics(analysis.load_records(config), "aupr", **options).iloc[0]
    return row["value"], row["low"], row["high"]


def test_cache_directory_serves_only_the_same_inputs(config, ood_logits, tmp_path, monkeypatch):
    changes = [{}, {"positive": "ind"}, {"outlier_fraction": 0.3}, {"resample_count": 101}]
    expected = [compute_aupr(config, **options) for options in changes]
    assert len(set(expected)) == len(changes)
    monkeypatch.setenv(measurements.CACHE_VARIABLE, str(tmp_path / "cache"))
    assert [compute_aupr(config, **options) for options in changes] == expected
    with monkeypatch.context() as patch:
        patch.delattr(measurements, "_estimate_batch")
        assert [compute_aupr(config, **options) for options in changes] == expected
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(path.read_bytes()[:20])
    assert compute_aupr(config) == expected[0]
    write_pretrained_record(VIT, IMAGENET_O, 80, seed=2)
    assert compute_aupr(config) != expected[0]


def test_import_loads_no_heavy_library():
    script = (
        "import sys, paperlib.analysis\n"
        "print(*{'torch', 'pydantic', 'matplotlib', 'scipy', 'PIL'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
