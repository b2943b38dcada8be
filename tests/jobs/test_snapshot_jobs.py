"""Snapshots at the smoke scale: the source of their weights, and their records."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from scipy.special import softmax

from paperlib.catalog import smoke
from paperlib.catalog.datasets import DatasetSlice
from paperlib.compute.models import build_model, load_pretrained
from paperlib.errors import PaperlibError
from paperlib.stats.scores import get_confidence
from tests.support.jobs import (
    invert_images,
    open_smoke_store,
    read_files,
    run_finetuning,
    run_snapshots,
    scale_weights,
)
from tests.support.plain_loop import normalize_pixels

TASK, VIT = smoke.TASK, smoke.VIT
IMAGES_PER_STEP = smoke.DATASET_SIZE + 2 * smoke.MAPPED_IMAGE_COUNT


@pytest.fixture(autouse=True)
def replace_tsne(smoke_directory, monkeypatch):
    monkeypatch.setattr("paperlib.jobs.snapshot_records.compute_tsne", lambda points: points[:, :2])


def finetune_vit(**parameters):
    plan = run_finetuning([VIT], **parameters)
    return plan.store.find_run(plan.jobs[0].run)


def get_status(experiment):
    plan = run_snapshots(experiment, compute=False)
    return plan.jobs[0].get_status(plan.store)


def find_record(step, dataset):
    store = open_smoke_store()
    (manifest,) = store.list_manifests()
    return store.find_largest_record(manifest.get_key(step, dataset))


def load_test_inputs():
    images = open_smoke_store().data.open_images(DatasetSlice(TASK.test, 150), VIT.paper)
    return normalize_pixels(images.pixels, VIT.paper)


def list_epochs(trainings):
    return [run.training.epochs for run in trainings]


@torch.no_grad()
def test_finished_runs_snapshots_are_used_and_match_a_plain_loop(trainings):
    stored = finetune_vit(snapshot_steps="2,4")
    (manifest,) = run_snapshots(snapshot_steps="4,2").store.list_manifests()
    assert (list_epochs(trainings), manifest.is_replayed) == ([3], False)
    for step, name in [(2, "step-2"), (4, "step-4"), (7, "epoch-1"), (14, "epoch-2")]:
        model = build_model(VIT, 5)
        model.load_state_dict(load_file(stored.directory / f"{name}.safetensors"))
        logits = find_record(step, TASK.test).load_array("logits")
        np.testing.assert_allclose(logits, model(load_test_inputs()), atol=1e-4)


@torch.no_grad()
def test_step_0_maps_the_imagenet_head_under_each_rule():
    store = run_snapshots(last_epoch=0).store
    logits = load_pretrained(VIT, store.data.find_weights(VIT))(load_test_inputs()).numpy()
    spaces, wide = find_record(0, TASK.test).load_spaces(), np.array(smoke.MAPPING.wide)
    np.testing.assert_array_equal(spaces["top1"]["prediction"], wide[logits.argmax(1)])
    narrow = np.array(smoke.MAPPING.narrow)[logits.argmax(1)]
    np.testing.assert_array_equal(spaces["narrow"]["prediction"], narrow)
    probabilities = softmax(logits.astype(float), axis=1)
    sums = np.stack([probabilities[:, wide == label].sum(1) for label in range(4)], axis=1)
    np.testing.assert_array_equal(spaces["sum"]["prediction"], sums.argmax(1))
    np.testing.assert_allclose(get_confidence(spaces["sum"]), sums.max(1) / sums.sum(1), atol=1e-4)


def test_lost_snapshot_replays_two_epochs_once_and_leaves_the_run(trainings, smoke_directory):
    stored = finetune_vit()
    (stored.directory / "epoch-1.safetensors").unlink()
    expected = read_files(stored.directory)
    run_snapshots()
    store = run_snapshots("embedding").store
    assert (list_epochs(trainings), store.list_manifests()[0].is_replayed) == ([3, 2], True)
    assert (read_files(stored.directory), len(store.list_runs())) == (expected, 1)
    (replayed,) = smoke_directory.glob("replays/*/*/model.safetensors")
    expected = load_file(stored.directory / "epoch-2.safetensors")
    torch.testing.assert_close(load_file(replayed), expected)


def test_only_missing_records_are_computed_and_recompute_trains_nothing(
    trainings, pop_image_count, capsys
):
    run_snapshots(last_epoch=0)
    assert (pop_image_count(), trainings) == (IMAGES_PER_STEP, [])
    run_snapshots()
    assert pop_image_count() == 2 * IMAGES_PER_STEP
    run_snapshots("embedding")
    assert pop_image_count() == 3 * 2 * 100
    capsys.readouterr()
    run_snapshots(images=100)
    run_snapshots("embedding", images=100)
    assert (pop_image_count(), capsys.readouterr().out.count("your store: nothing")) == (0, 0)
    run_snapshots(recompute=True)
    assert (pop_image_count(), list_epochs(trainings)) == (3 * IMAGES_PER_STEP, [2])


def test_projection_has_each_images_dataset_and_nearest_neighbor():
    run_snapshots("embedding", last_epoch=0)
    columns = find_record(0, TASK.joint_datasets[0]).load_columns("embedding")
    points = np.concatenate(
        [find_record(0, d).load_array("embedding") for d in (TASK.test, *TASK.ood)]
    )
    assert np.bincount(columns["set"]).tolist() == [150, 100, 100]
    np.testing.assert_array_equal(columns["x"], points[:, 0])
    distances = np.linalg.norm(points[:, None] - points, axis=2) + np.diag([np.inf] * 350)
    np.testing.assert_array_equal(columns["neighbour_set"], columns["set"][distances.argmin(1)])
    nearest_labels = columns["label"][distances[:150, :150].argmin(1)]
    np.testing.assert_array_equal(columns["neighbour_label"][:150], nearest_labels)


def test_two_trainings_are_never_mixed_and_neither_is_lost(smoke_directory):
    run_snapshots("embedding")
    expected = read_files(smoke_directory / "snapshots")
    shutil.rmtree(smoke_directory / "replays")
    store = run_snapshots(precision="bfloat16", snapshot_steps=3).store
    first, second = store.list_manifests()
    assert first.digests[7] != second.digests[7]
    for manifest in (first, second):
        for step, digest in manifest.digests.items():
            record = store.find_largest_record(manifest.get_key(step, TASK.test))
            assert record.provenance.weights_digest == digest
    assert read_files(smoke_directory / "snapshots").items() >= expected.items()


def test_changed_inputs_and_corrupt_files_give_no_stale_result(smoke_directory, caplog):
    run_snapshots("embedding")
    expected = read_files(smoke_directory / "snapshots")
    for path in smoke_directory.glob("snapshots/*/*.npz"):
        path.write_bytes(path.read_bytes()[:300])
    assert get_status("embedding") == "missing"
    run_snapshots("embedding")
    assert read_files(smoke_directory / "snapshots") == expected
    assert "is corrupt" in caplog.text
    run_snapshots()
    invert_images(TASK.near_ood)
    assert (get_status("embedding"), get_status("snapshot")) == ("missing", "stored")
    run_snapshots("embedding")
    first, second, *_ = open_smoke_store().data.list_files(TASK.mapped[0]).values()
    first.write_bytes(second.read_bytes())
    assert (get_status("embedding"), get_status("snapshot")) == ("stored", "missing")
    scale_weights(VIT, 0.5)
    assert get_status("embedding") == "missing"


def test_other_head_has_embeddings_but_no_predictions_at_step_0(monkeypatch):
    save_file(build_model(VIT, 1001).state_dict(), open_smoke_store().data.find_weights(VIT))
    create_model = timm.create_model

    def create_wider_model(name, num_classes, **options):
        return create_model(name, num_classes=num_classes or 1001, **options)

    monkeypatch.setattr(timm, "create_model", create_wider_model)
    run_snapshots(models=[replace(VIT, parameter_count=VIT.parameter_count + 33)], last_epoch=1)
    assert find_record(0, TASK.test).column_names.keys() == {"embedding"}
    assert find_record(7, TASK.test).column_names.keys() == {"head", "embedding"}


def test_snapshot_step_after_the_first_epoch_is_rejected():
    with pytest.raises(PaperlibError, match="has 7, but the first epoch ends at step 7"):
        run_snapshots(snapshot_steps="3,7")
