"""From the records of fine-tuning runs to the rows of the results."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

from paperlib import analysis
from paperlib.catalog.cifar import CIFAR10, SVHN_SAMPLE
from paperlib.stats.calibration import compute_ece
from tests.support.records import define_run, write_run

VIT, BIT = define_run("vit_b16"), define_run("bit_r50x3_21k")
TEST, NEAR = CIFAR10.test, CIFAR10.near_ood


def test_only_the_papers_recipe_fills_its_cell(config, load_csv_rows):
    write_run(BIT.replace_training(epochs=2), {TEST: 10_000})
    write_run(BIT.replace_training(learning_rate=0.0001), {TEST: 10_000})
    write_run(BIT.replace_training(optimizer="adamw"), {TEST: 10_000})
    write_run(VIT, {TEST: 1000, NEAR: 10_000})
    assert not analysis.compute_scorecard(config)["is_reproduced"].any()

    write_run(BIT, {TEST: 10_000, SVHN_SAMPLE: 2500})
    reproduced = analysis.compute_scorecard(config).query("is_reproduced")
    assert reproduced[["model", "dataset", "n"]].values.tolist() == 3 * [
        ["bit_r50x3_21k", "cifar10", 10_000]
    ]
    rows = load_csv_rows("finetune").query("metric == 'accuracy' and model == 'BiT-R50x3'")
    assert rows.set_index("setting")[["scale", "published"]].fillna(0).T.to_dict("list") == {
        "start=21k;lr=0.001": ["paper", 98.59],
        "start=21k;lr=0.0001": ["paper", 0],
        "start=21k;lr=0.001;epochs=2": ["quick", 0],
        "start=21k;lr=0.001;optimizer=adamw": ["quick", 0],
    }


def test_cifar_c_is_the_mean_of_all_75_pairs_or_absent(config):
    counts = dict.fromkeys(CIFAR10.corrupted.parts, 100)
    write_run(VIT, dict(list(counts.items())[1:]))
    assert analysis.load_records(config, "finetune").empty
    errors = [
        compute_ece(special.softmax(logits, axis=1).max(axis=1), logits.argmax(axis=1) == labels)
        for logits, labels in write_run(VIT, counts).values()
    ]
    records = analysis.load_records(config, "finetune")
    estimates = analysis.compute_classification_metrics(records, "ece")
    (row,) = analysis.average_estimates(estimates).itertuples()
    assert (row.dataset, row.n, row.scale, row.published > 0) == ("cifar10_c", 100, "quick", True)
    assert row.value == pytest.approx(np.mean(errors), abs=1e-4)
    assert estimates["published"].isna().all()
    assert analysis.average_estimates(estimates.query("severity < 5"))["published"].isna().all()


def test_ood_metrics_are_weighted_to_the_papers_balance(load_csv_rows):
    outputs = write_run(VIT, {TEST: 1000, SVHN_SAMPLE: 500})
    p = special.softmax(np.concatenate([logits for logits, _ in outputs.values()]), axis=1)
    is_outlier = np.arange(1500) >= 1000
    weights = np.where(is_outlier, 26_032 / 500, 10_000 / 1000)
    values = load_csv_rows("finetune").query("dataset == 'svhn_sample'").set_index("metric").value
    for suffix, score in (("", -p.max(axis=1)), ("_entropy", stats.entropy(p, axis=1))):
        auroc = metrics.roc_auc_score(is_outlier, score)
        aupr = metrics.average_precision_score(is_outlier, score, sample_weight=weights)
        assert values[f"auroc{suffix}"] == pytest.approx(100 * auroc, abs=1e-3)
        assert values[f"aupr{suffix}"] == pytest.approx(100 * aupr, abs=1e-3)


def test_baseline_has_the_same_budget_and_images_and_its_default_rate(load_csv_rows):
    write_run(BIT, {TEST: 1000}, margin=2)
    write_run(VIT.replace_training(learning_rate=0.0001), {TEST: 1000})
    write_run(VIT.replace_training(epochs=3), {TEST: 1000})
    write_run(VIT, {TEST: 1000}, id_prefix="another copy")
    assert load_csv_rows("finetune").query("metric == 'accuracy_gap'").empty

    write_run(VIT, {TEST: 1000}, margin=4)
    rows = load_csv_rows("finetune").set_index(["model", "setting", "metric"]).sort_index()
    row = rows.loc["BiT-R50x3", "start=21k;lr=0.001;minus=ViT-B/16", "accuracy_gap"]
    candidate = rows.value["BiT-R50x3", "start=21k;lr=0.001", "accuracy"]
    baseline = rows.value["ViT-B/16", "start=1k;lr=0.001", "accuracy"]
    assert row.value == pytest.approx(candidate - baseline)
    assert row.high < 0
    assert row.published == pytest.approx(98.59 - 98.91)


def test_baseline_at_another_rate_is_compared_on_the_shared_images(load_csv_rows):
    accuracies = []
    for run, count, margin in ((BIT, 300, 2), (VIT, 1000, 3)):
        short = run.replace_training(epochs=2, train_images=2000)
        logits, labels = write_run(short, {TEST: count, NEAR: 100}, margin)[TEST]
        accuracies.append(100 * np.mean(logits[:300].argmax(axis=1) == labels[:300]))
    rows = load_csv_rows("finetune").set_index("metric")
    assert rows.value["accuracy_gap"] == pytest.approx(accuracies[0] - accuracies[1], abs=1e-4)
    assert (rows.n["accuracy_gap"], rows.n["auroc_gap"]) == (300, 400)


def test_corruptions_of_different_sizes_are_truncated_to_the_smallest(load_csv_rows):
    parts = CIFAR10.regenerated.parts
    write_run(VIT, dict.fromkeys(parts, 100) | dict.fromkeys(parts[:5], 150))
    assert set(load_csv_rows("finetune").n) == {100}


def test_mean_over_seeds_has_students_interval(load_csv_rows):
    for seed in range(3):
        write_run(VIT.replace_training(seed=seed), {TEST: 1000})
    rows = load_csv_rows("finetune")
    single = rows.query("metric == 'accuracy'")
    assert list(single.setting) == [f"start=1k;lr=0.001{s}" for s in ("", ";seed=1", ";seed=2")]
    row = rows.set_index("metric").loc["accuracy_over_seeds"]
    expected = stats.ttest_1samp(single.value, 0).confidence_interval()
    assert (row.low, row.high, row.n) == pytest.approx((*expected, 3), abs=1e-4)


def test_training_history_has_each_run_once(config):
    write_run(define_run("resnet50", train_images=384), {TEST: 100, NEAR: 100})
    history = analysis.load_training_history(analysis.load_records(config, "finetune"))
    np.testing.assert_allclose(history["loss"], np.linspace(2, 1, 9))
    np.testing.assert_allclose(history["epoch"], np.arange(1, 10) / 3)
