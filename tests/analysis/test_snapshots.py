"""The records of the first epochs, and of their embeddings."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from paperlib import analysis
from paperlib.catalog.cifar import CIFAR10, MAPPING_FIT_IMAGE_COUNT
from paperlib.catalog.labels import MAPPING_RULES
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.paths import get_store_directory
from paperlib.store.files import write_manifest
from tests.support.paper_store import write_snapshots
from tests.support.records import write_columns

VIT_L = IMAGENET_MODELS["vit_l16"]
VIT_B_RUN = "model == 'vit_b16' and task == 'cifar10' and train_images == 2000 and seed == 0"


def test_only_the_papers_training_fills_epochs_1_and_2(config):
    def list_reproduced_epochs():
        return analysis.compute_scorecard(config).query("is_reproduced")["epoch"].tolist()

    write_snapshots(VIT_L, train_images=2000)
    assert list_reproduced_epochs() == [0] * 9
    write_snapshots(VIT_L, seed=1)
    assert sorted(list_reproduced_epochs()) == [0] * 9 + [1] * 9 + [2] * 9


def test_dataset_that_only_step_0_has_is_listed_once(config):
    manifest = write_snapshots(VIT_L)
    write_manifest(get_store_directory(), replace(manifest, digests={0: manifest.digests[0]}))
    dataset = CIFAR10.mapped[2]
    columns = {name: np.zeros(100, int) for name in ("label", "prediction", "log_odds")}
    write_columns(manifest.get_key(0, dataset, 100), dict.fromkeys(MAPPING_RULES, columns))
    epochs = analysis.load_records(config, "snapshot").groupby("dataset")["epoch"].agg(list)
    assert (epochs["cifar10"], epochs[dataset.name]) == ([0, 1, 2], [0])
    assert len(analysis.load_records(config, "embedding")) == 9


def test_mapping_fit_images_are_selected_before_deer_are_removed(shipped_config):
    records = analysis.load_records(shipped_config, "snapshot")
    start = records.query(f"{VIT_B_RUN} and dataset == 'cifar10' and step == 0")
    fitted = analysis.select_images(start, slice(MAPPING_FIT_IMAGE_COUNT))
    labels = analysis.load_predictions(fitted)["label"]
    assert np.bincount(labels).tolist() == [100] * 4 + [0] + [100] * 5
    others = analysis.select_images(start, slice(MAPPING_FIT_IMAGE_COUNT, None))
    row = analysis.compute_classification_metrics(others, "accuracy").iloc[0]
    assert (row["n"], row["scale"]) == (8100, "quick")


@pytest.mark.parametrize("rule", MAPPING_RULES)
def test_transitions_match_the_per_image_predictions(rule, shipped_config):
    records = analysis.load_records(shipped_config, "snapshot")
    records = records.query(f"{VIT_B_RUN} and dataset == 'cifar10' and epoch in (0, 1)")
    before, after = (analysis.load_predictions(records.iloc[i], rule=rule) for i in (0, 1))
    estimates = analysis.compute_classification_metrics(records, "accuracy", rule=rule)
    (row,) = analysis.count_transitions(
        analysis.compute_differences(estimates, "epoch == 0")
    ).itertuples()
    is_lost = before["is_correct"] & ~after["is_correct"]
    assert (row.rule, row.baseline_rule, row.lost) == ("head", rule, is_lost.sum())
    assert row.gained == (after["is_correct"] & ~before["is_correct"]).sum()
    assert row.lost_to_unmapped == (is_lost & (after["prediction"] == 4)).sum() > 0
    assert row.value == pytest.approx(100 * is_lost.sum() / before["is_correct"].sum())


def test_last_snapshot_has_the_predictions_of_the_shipped_run(shipped_config):
    query = f"{VIT_B_RUN} and dataset == 'cifar10' and lr == 0.0001 and preprocessing == 'paper'"
    snapshot, final = (
        analysis.load_predictions(analysis.load_records(shipped_config, name).query(query).iloc[-1])
        for name in ("snapshot", "finetune")
    )
    final = final.query("label != 4")
    assert snapshot["prediction"].tolist() == final["prediction"].tolist()
    np.testing.assert_allclose(snapshot["confidence"], final["confidence"], atol=1e-3)


@pytest.mark.parametrize("layer", ["norm", "norm_before"])
def test_embedding_metrics_match_pandas_and_scikit_learn(layer, shipped_config):
    records = analysis.load_records(shipped_config, "embedding").query(VIT_B_RUN)
    names = [f"auroc_{layer}", f"median_{layer}_ratio", "same_class_neighbour"]
    values = analysis.compute_embedding_metrics(records, names).query("epoch == 1")
    values = values.set_index(["dataset", "metric"])["value"]
    table = analysis.load_predictions(records)
    pair = table.query("epoch == 1 and dataset in ('cifar10', 'cifar100')")
    expected = 100 * roc_auc_score(pair["role"] == "clean", pair[layer])
    assert values["cifar100", names[0]] == pytest.approx(expected)
    medians = table.query("dataset == 'cifar10'").groupby("epoch")[layer].median()
    assert values["cifar10", names[1]] == pytest.approx(medians[1] / medians[0])
    agreement = pair.query("role == 'clean'").eval("label == neighbour_label").mean()
    assert values["cifar10", names[2]] == pytest.approx(100 * agreement)
    assert ("svhn_sample", names[2]) not in values
    assert ("cifar10", names[0]) not in values
