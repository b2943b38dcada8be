"""`score`, `compare` and `compare_models`, against independent references."""

import subprocess
import sys
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from sklearn import metrics

import paperlib
from paperlib import PaperlibError
from tests.support.predictions import (
    LABELS,
    LOGITS,
    OTHER_LOGITS,
    OUTLIER_LOGITS,
    get_error,
    get_json,
    run_score,
    sample_calibrated,
    write_example_files,
)


@pytest.fixture(autouse=True)
def example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_example_files()


def create_models(count=4):
    generator = np.random.default_rng(1)
    return {
        f"m_{index}": {
            "logits": LOGITS + generator.normal(0, 0.5 + index / 2, LOGITS.shape),
            "labels": LABELS,
        }
        for index in range(count)
    }


def test_metrics_equal_scikit_learn():
    actual, probabilities = get_json("a.npz --ood ood.npz"), special.softmax(LOGITS, axis=1)
    confidence = special.softmax(np.r_[LOGITS, OUTLIER_LOGITS], axis=1).max(axis=1)
    is_inlier = np.arange(500) < 400
    residuals = pd.Series((LOGITS.argmax(axis=1) == LABELS) - confidence[:400])

    def compute_fpr95(is_positive, scores):
        fpr, tpr, _ = metrics.roc_curve(is_positive, scores, drop_intermediate=False)
        return 100 * fpr[tpr >= 0.95][0]

    expected = {
        "accuracy": 100 * metrics.accuracy_score(LABELS, LOGITS.argmax(axis=1)),
        "ece": residuals.groupby(np.ceil(15 * confidence[:400])).sum().abs().sum() / 4,
        "nll": metrics.log_loss(LABELS, probabilities),
        "brier": metrics.brier_score_loss(LABELS, probabilities),
        "auroc": 100 * metrics.roc_auc_score(is_inlier, confidence),
        "aupr_in": 100 * metrics.average_precision_score(is_inlier, confidence),
        "aupr_out": 100 * metrics.average_precision_score(~is_inlier, -confidence),
        "fpr95_in": compute_fpr95(is_inlier, confidence),
        "fpr95_out": compute_fpr95(~is_inlier, -confidence),
    }
    for name, value in expected.items():
        assert actual[name]["value"] == pytest.approx(value, abs=1e-5), name
        assert actual[name]["low"] < value < actual[name]["high"]
        assert actual[name]["n"] == (500 if name.startswith(("au", "fpr")) else 400)
    assert (actual["bins"], actual["draws"], actual["ood_score"]) == (15, 2000, "msp")


def test_confidence_on_a_bin_edge_stays_in_the_lower_bin():
    for edge in np.arange(6, 10) / 10:
        table = {"label": [0, 0], "prediction": [1, 0], "confidence": [edge, edge + 0.05]}
        assert paperlib.score(table, bins=10).value["ece"] == pytest.approx(47.5)


@pytest.mark.parametrize(("correct_count", "row_count"), [(20, 20), (8, 8), (1, 100)])
def test_accuracy_interval_is_exact(correct_count, row_count):
    labels = np.arange(row_count) >= correct_count
    actual = paperlib.score({"logits": np.tile([3.0, -1], (row_count, 1)), "labels": labels})
    expected = stats.binomtest(correct_count, row_count).proportion_ci()
    assert actual.loc["accuracy", ["low", "high"]].tolist() == pytest.approx(
        100 * np.array(expected)
    )


def test_differences_are_paired():
    actual = get_json("a.npz --against b.npz")
    gains = 100.0 * (LOGITS.argmax(axis=1) == LABELS) - 100 * (
        OTHER_LOGITS.argmax(axis=1) == LABELS
    )
    expected = stats.bootstrap([gains], np.mean, method="percentile", rng=0).confidence_interval
    difference = actual["difference"]["accuracy"]
    assert difference["value"] == pytest.approx(gains.mean())
    # The interval agrees with an exact test, so it is a little wider than the bootstrap's.
    assert difference["low"] <= expected.low < expected.high <= difference["high"]
    assert difference["high"] - difference["low"] < 1.25 * (expected.high - expected.low)
    assert actual["against"]["ece"] == get_json("b.npz")["ece"]
    assert actual["difference"]["ece"]["better"] == "a"
    assert paperlib.compare("a.npz", "b.npz").better["ece"] == "a"
    assert paperlib.compare("b.npz", "a.npz").better["ece"] == "b"


def test_identical_predictions_differ_by_zero():
    frame = paperlib.compare("a.npz", "a.npz", ood=("ood.npz", "ood.npz"))
    assert list(frame) == ["a", "b", "value", "low", "high", "n", "better"]
    assert "auroc" in frame.index
    assert not frame["value"].any()
    assert set(frame["better"]) == {"unclear"}
    # No discordant image among 400 does not prove that there is none in the population.
    assert not frame.drop("accuracy")[["low", "high"]].to_numpy().any()


def test_near_copy_differs_by_nearly_zero():
    frame = paperlib.compare("a.npz", {"logits": 1.0001 * LOGITS, "labels": LABELS})
    assert frame.loc["ece", ["low", "high"]].abs().max() < 0.1


def test_four_discordant_images_are_no_significant_difference():
    a, b = (
        {"label": [0] * 100, "pred": 1 * (np.arange(100) >= count), "conf": [0.8] * 100}
        for count in (80, 76)
    )
    assert paperlib.compare(a, b).better["accuracy"] == "unclear"
    assert paperlib.compare_models({"a": a, "b": b}).p_value[0] == pytest.approx(0.125)


def test_ids_pair_rows_in_any_order_and_positions_must_agree():
    ids, order = np.arange(400).astype(str), np.random.default_rng(0).permutation(400)
    np.savez("first.npz", logits=LOGITS, labels=LABELS, ids=ids)
    np.savez("mixed.npz", logits=OTHER_LOGITS[order], labels=LABELS[order], ids=ids[order])
    expected = get_json("a.npz --against b.npz")["difference"]
    assert get_json("first.npz --against mixed.npz")["difference"] == expected
    assert "different labels" in get_error("a.npz --against mixed.npz")
    np.savez("short.npz", logits=OTHER_LOGITS[:9], labels=LABELS[:9])
    assert "400 images and short.npz has 9" in get_error("a.npz --against short.npz")
    np.savez("others.npz", logits=OTHER_LOGITS, labels=LABELS, ids=np.arange(1, 401))
    assert "the id '0', which others.npz lacks" in get_error("first.npz --against others.npz")


def test_outliers_are_paired_by_id():
    ids = np.arange(100)
    outliers = {"logits": OUTLIER_LOGITS, "ids": ids}
    reversed_outliers = {"logits": OUTLIER_LOGITS[::-1], "ids": ids[::-1]}
    frame = paperlib.compare("a.npz", "a.npz", ood=(outliers, reversed_outliers))
    assert not frame.loc[["auroc", "aupr_out"], ["value", "low", "high"]].to_numpy().any()


def test_class_names_pair_heads_in_different_orders():
    names = np.array(list("vwxyz"))
    a = {"logits": LOGITS, "labels": LABELS, "classes": names}
    b = {"logits": LOGITS[:, ::-1], "labels": names[LABELS], "classes": names[::-1]}
    assert paperlib.compare(a, b)["value"].abs().max() < 1e-5


def test_different_class_counts_are_not_compared():
    np.savez("wide.npz", logits=np.c_[LOGITS, LOGITS[:, :2] - 1], labels=LABELS)
    assert "so their tasks differ" in get_error("a.npz --against wide.npz")


def test_temperature_is_fitted_on_one_file_and_applied_to_the_other():
    def compute_nll(temperature, logits):
        return metrics.log_loss(LABELS, special.softmax(logits / temperature, axis=1))

    best = optimize.minimize_scalar(compute_nll, bounds=(0.1, 10), args=(OTHER_LOGITS,)).x
    actual = get_json("a.npz --temperature-from b.npz --against a.npz")
    assert actual["temperature"] == {"value": pytest.approx(best, rel=1e-4)}
    assert actual["nll"]["value"] == pytest.approx(compute_nll(best, LOGITS), rel=1e-4)
    assert actual["against"]["nll"]["value"] == pytest.approx(compute_nll(1, LOGITS))


def test_temperature_needs_held_out_images_with_errors():
    np.savez("part.npz", logits=LOGITS[:300:-1], labels=LABELS[:300:-1])
    np.savez("correct.npz", logits=OTHER_LOGITS, labels=OTHER_LOGITS.argmax(axis=1))
    assert "share images" in get_error("a.npz --temperature-from a.npz")
    assert "share images" in get_error("a.npz --temperature-from part.npz")
    assert "no temperature is determined" in get_error("a.npz --temperature-from correct.npz")


def test_coarse_logits_that_coincide_are_not_shared_images():
    logits, _, labels = sample_calibrated(class_count=2)
    first, second = ({"logits": logits[i::2].round(), "labels": labels[i::2]} for i in (0, 1))
    assert paperlib.score(first, temperature_from=second).value["temperature"] == pytest.approx(
        1, abs=0.3
    )


def test_compare_models_equals_pairwise_comparisons_with_holm_adjustment():
    models = create_models()
    frame = paperlib.compare_models(models)
    accuracy = frame[frame["metric"] == "accuracy"]
    assert len(frame) == 6 * 5
    assert list(zip(accuracy["candidate"], accuracy["baseline"], strict=True)) == list(
        combinations(models, 2)
    )
    p_values = []
    for row in accuracy.itertuples():
        a, b = (
            models[name]["logits"].argmax(axis=1) == LABELS
            for name in (row.candidate, row.baseline)
        )
        assert row.value == pytest.approx(100 * (a.mean() - b.mean()))
        p_values.append(stats.binomtest(int(np.sum(a & ~b)), int(np.sum(a != b))).pvalue)
    assert accuracy["p_value"].tolist() == pytest.approx(p_values, rel=1e-6)
    ranked = sorted(p_values)
    holm = [min(1, max((6 - j) * ranked[j] for j in range(6) if ranked[j] <= p)) for p in p_values]
    assert accuracy["adjusted_p_value"].tolist() == pytest.approx(holm, rel=1e-6)
    assert (accuracy["better"] != "unclear").tolist() == [p < 0.05 for p in holm]
    pair = frame.query("candidate == 'm_1' and baseline == 'm_3'").set_index("metric")
    columns = ["value", "low", "high"]
    pd.testing.assert_frame_equal(
        pair[columns], paperlib.compare(models["m_1"], models["m_3"])[columns]
    )


def test_compare_models_takes_a_baseline_and_a_confidence_level():
    models = create_models(3)
    narrow, wide = (paperlib.compare_models(models, "m_1", level) for level in (0.8, 0.99))
    assert set(narrow["baseline"]) == {"m_1"}
    assert set(narrow["candidate"]) == {"m_0", "m_2"}
    assert (wide["high"] - wide["low"] > narrow["high"] - narrow["low"]).all()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"predictions": {"a": "a.npz"}}, "two or more models"),
        ({"predictions": ["a.npz", "b.npz"]}, "two or more models"),
        ({"baseline": "c"}, "Valid names: a, b"),
        ({"confidence_level": 95}, "such as 0.95"),
        ({"ood": "ood.npz"}, "ood needs a dict"),
        ({"ood": {"c": "ood.npz"}}, "ood needs a dict"),
        ({"ood_score": "odin"}, "Unknown ood_score 'odin'"),
    ],
)
def test_compare_models_rejects_invalid_arguments(arguments, cause):
    with pytest.raises(PaperlibError, match=cause):
        paperlib.compare_models(**{"predictions": {"a": "a.npz", "b": "b.npz"}} | arguments)


def test_repeated_against_compares_every_file():
    np.savez("c.npz", **create_models()["m_3"])
    actual = get_json("a.npz --against b.npz --against c.npz")
    assert [side["about"]["name"] for side in actual["baselines"]] == ["b.npz", "c.npz"]
    expected = paperlib.compare_models(
        {name: name for name in ("b.npz", "a.npz", "c.npz")}, "a.npz"
    )
    comparisons = pd.DataFrame(actual["comparisons"])
    assert comparisons["baseline"].tolist() == expected["candidate"].tolist()
    assert comparisons["value"].tolist() == pytest.approx(-expected["value"])
    assert comparisons["adjusted_p_value"].tolist() == pytest.approx(
        expected["adjusted_p_value"], rel=1e-4
    )
    assert run_score("a.npz --against b.npz --against c.npz").stdout.count("Accuracy (%)") == 2
    assert "one --against-ood for each" in get_error(
        "a.npz --against b.npz --against c.npz --against-ood ood.npz"
    )


@pytest.mark.parametrize("option", ["--ood", "--temperature-from", "--reference"])
def test_other_repeated_inputs_are_not_dropped(option):
    result = run_score(f"a.npz {option} b.npz {option} ood.npz")
    assert result.exit_code == 2
    assert f"{option} is given 2 times" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("b.npz --against a.npz --fail-if-worse accuracy,ece", 3),
        ("b.npz --against a.npz --fail-if-worse ECE --fail-if-worse accuracy", 3),
        ("b.npz --against b.npz --against a.npz --fail-if-worse ece", 3),
        ("b.npz --against a.npz --fail-if-worse accuracy", 0),
        ("a.npz --against b.npz --fail-if-worse accuracy,ece", 0),
        ("b.npz --against a.npz", 0),
    ],
)
def test_gate_fails_only_for_a_significantly_worse_named_metric(arguments, status):
    result = run_score(f"{arguments} --json")
    assert result.exit_code == status
    assert ("ece is significantly worse" in result.stderr) == bool(status)
    assert '"better"' in result.stdout


def test_gate_that_cannot_fail_is_refused():
    assert "needs a baseline" in get_error("a.npz --fail-if-worse ece")
    assert "Valid names: accuracy" in get_error("a.npz --against b.npz --fail-if-worse acuracy")
    assert "Valid names: accuracy" in get_error("a.npz --against b.npz --fail-if-worse ,")
    assert "Give outliers for both" in get_error("a.npz --against b.npz --fail-if-worse auroc")


def test_text_output_has_the_numbers_of_the_json():
    arguments = "a.npz --ood ood.npz --against b.npz --temperature-from b.npz"
    text, actual = run_score(arguments).stdout, get_json(arguments)
    assert "{value:.2f} [{low:.2f}, {high:.2f}]".format(**actual["auroc"]) in text
    assert "{value:+.4f} [{low:+.4f}, {high:+.4f}]".format(**actual["difference"]["nll"]) in text
    assert "80.00 with inliers positive" in text


def test_frames_go_into_tables_and_figures(tmp_path):
    frames = {
        "AUPR, OOD positive": paperlib.score("a.npz", ood="ood.npz", temperature_from="b.npz"),
        "Accuracy": paperlib.compare("a.npz", "b.npz"),
        r"m\_2": paperlib.compare_models(create_models(3)),
    }
    for text, frame in frames.items():
        for table_format in ("latex", "markdown"):
            table = paperlib.format_table(frame, table_format)
            assert text in table
            assert f"{abs(frame['value'].iloc[0]):.2f}" in table
        paperlib.plot_intervals(frame).savefig("figure.svg")
        assert "<svg" in (tmp_path / "figure.svg").read_text()


def test_score_command_imports_no_heavy_library():
    script = (
        "import sys; from paperlib.cli.main import main\n"
        "main(['score', 'a.npz', '--ood', 'ood.npz'], standalone_mode=False)\n"
        "assert not {'torch', 'matplotlib', 'pydantic', 'scipy.stats'} & set(sys.modules)"
    )
    assert "AUROC (%)" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize(
    ("name", "ece"),
    [("gluon_senet154", 5.06), ("probs_resnet110_c100_logits", 18.48), ("snacks", 2.44)],
)
def test_published_predictions_get_their_published_ece(real_data, name, ece):
    actual = get_json(f"{real_data}/predictions/{name}.csv --bins 10")
    assert round(actual["ece"]["value"], 2) == ece
