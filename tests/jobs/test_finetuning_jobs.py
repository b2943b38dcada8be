"""Fine-tuning at the smoke scale: learning, reuse, interruptions and stale inputs."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from sklearn.covariance import EmpiricalCovariance
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from paperlib import jobs
from paperlib.catalog import smoke
from paperlib.catalog.datasets import DatasetSlice
from paperlib.compute.device import select_device
from paperlib.config import FinetuneConfig, load_config
from paperlib.errors import MissingInputError, PaperlibError
from paperlib.jobs import training
from paperlib.store import schema
from paperlib.store.items import RecordKey
from tests.support.jobs import (
    SHORT_RUN,
    invert_images,
    open_smoke_store,
    read_files,
    run_finetuning,
    scale_weights,
)
from tests.support.plain_loop import normalize_pixels

pytestmark = pytest.mark.usefixtures("smoke_directory")
TASK = smoke.TASK


def run_vit(**parameters):
    return run_finetuning([smoke.VIT], **parameters)


def list_runs():
    return open_smoke_store().list_runs()


def find_record(stored, dataset):
    return open_smoke_store().find_largest_record(RecordKey.for_run(stored.spec, dataset), stored)


def load_inputs(dataset, count):
    images = open_smoke_store().data.open_images(DatasetSlice(dataset, count), smoke.VIT.paper)
    return normalize_pixels(images.pixels, smoke.VIT.paper), images.labels


def load_with_timm(path):
    with safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["paperlib"])
    options = {"num_classes": metadata["class_count"], **metadata["arguments"]}
    return timm.create_model(metadata["architecture"], checkpoint_path=path, **options).eval()


@torch.no_grad()
def test_vit_and_bit_learn_digits_and_load_with_timm_alone(capsys):
    run_finetuning(train_images="all", epochs=5)
    output = capsys.readouterr().out
    inputs, labels = load_inputs(TASK.test, 150)
    assert len(list_runs()) == 2
    for stored in list_runs():
        logits = load_with_timm(stored.directory / "model.safetensors")(inputs).numpy()
        accuracy = 100 * np.mean(logits.argmax(1) == labels)
        assert accuracy > 58  # chance level is 20
        assert f"{stored.spec.title}: accuracy {accuracy:.2f}% [" in output
        stored_logits = find_record(stored, TASK.test).load_array("logits")
        np.testing.assert_allclose(stored_logits, logits, atol=1e-4)


def test_every_weights_file_has_the_same_metadata():
    run_vit(snapshot_steps="2", preprocessing="native")
    headers = {}
    for path in list_runs()[0].directory.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            headers[path.stem] = json.loads(file.metadata()["paperlib"])
    assert headers == dict.fromkeys(["step-2", "epoch-1", "epoch-2", "model"], headers["model"])
    assert headers["model"]["classes"] == list(smoke.MAPPING.names)
    assert headers["model"]["preprocessing"]["mean"] == [0.5, 0.5, 0.5]


@torch.no_grad()
def test_feature_based_ood_scores_are_fitted_on_the_training_images():
    run_finetuning([smoke.BIT], epochs=1, train_images=600)
    (stored,) = list_runs()
    model = load_with_timm(stored.directory / "model.safetensors")

    def embed_images(dataset):
        inputs, labels = load_inputs(dataset, dataset.size)
        embeddings = model.forward_head(model.forward_features(inputs), pre_logits=True)
        return embeddings.flatten(1).double().numpy(), labels

    reference, labels = embed_images(TASK.train)
    means = np.stack([reference[labels == label].mean(0) for label in range(5)])
    covariance = EmpiricalCovariance(assume_centered=True).fit(reference - means[labels])
    neighbors = NearestNeighbors(n_neighbors=50).fit(normalize(reference))
    for dataset in (TASK.test, TASK.near_ood):
        embeddings, columns = embed_images(dataset)[0], find_record(stored, dataset).load_columns()
        distances = neighbors.kneighbors(normalize(embeddings))[0][:, -1]
        np.testing.assert_allclose(columns["knn"], -distances, atol=1e-4)
        distances = np.min([covariance.mahalanobis(embeddings - mean) for mean in means], axis=0)
        assert np.corrcoef(columns["mahalanobis"], -distances)[0, 1] > 0.9


def test_run_is_reused_tested_further_and_retrained_on_request(trainings, capsys):
    run_vit()
    assert "Reused from your store: nothing" in capsys.readouterr().out
    run_vit(precision="bfloat16")
    assert "Reused from your store: smoke_vit" in capsys.readouterr().out
    run_vit(corruptions="regenerated")
    assert all(find_record(list_runs()[0], part) for part in TASK.regenerated.parts)
    assert len(trainings) == 1
    for count in (2, 3):
        run_vit(recompute="true")
        assert len(trainings) == count


def test_only_recompute_replaces_a_finished_run(trainings):
    run_vit()
    directory = list_runs()[0].directory
    (directory / "model.safetensors").unlink()
    expected = read_files(directory)
    with pytest.raises(PaperlibError, match=r"model\.safetensors is absent.*recompute"):
        run_vit(corruptions="regenerated")
    run_vit()
    assert (read_files(directory), len(trainings)) == (expected, 1)


def test_optimizer_and_weight_decay_are_separate_runs_with_their_own_default_rate():
    for parameters in ({}, {"optimizer": "AdamW"}, {"weight_decay": "1e-2"}):
        run_vit(epochs=1, **parameters)
    configs = {stored.spec.training for stored in list_runs()}
    assert {(c.optimizer, c.weight_decay, c.learning_rate) for c in configs} == {
        ("sgd", 0, 0.01),
        ("adamw", 0, 0.001),
        ("sgd", 0.01, 0.01),
    }
    assert len({stored.weights_digest for stored in list_runs()}) == 3


@pytest.mark.parametrize(
    ("scale", "name"), [("quick", "cifar10-a7431dc0b2db"), ("paper", "cifar10-38c765cd5359")]
)
def test_default_run_keeps_its_released_path(scale, name):
    (job,) = jobs.plan_finetuning(load_config(FinetuneConfig, scale=scale)).jobs
    assert schema.get_run_directory(job.run).name == name


def test_first_epochs_of_a_long_run_equal_a_short_run():
    run_vit(epochs=2)
    run_vit(epochs=3)
    directories = {stored.spec.training.epochs: stored.directory for stored in list_runs()}
    expected = load_file(directories[2] / "model.safetensors")
    torch.testing.assert_close(load_file(directories[3] / "epoch-2.safetensors"), expected)


TERMINATED_RUN = """
import os, signal
from pathlib import Path
from paperlib import jobs
from paperlib.compute.training_state import Checkpoint
from paperlib.config import FinetuneConfig, load_config

Checkpoint.is_due = True
saves, sync = [], os.fsync

def terminate_in_tenth_save(descriptor):
    saves.extend(Path(os.environ["PAPERLIB_STORE"]).rglob(".checkpoint.pt.*"))
    if len(saves) == 10:
        os.ftruncate(descriptor, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
    sync(descriptor)

os.fsync = terminate_in_tenth_save
jobs.run_jobs(jobs.plan_finetuning(load_config(FinetuneConfig, epochs=3, **{parameters})))
"""


@pytest.mark.skipif(select_device().kind != "cpu", reason="only a CPU is deterministic")
def test_run_terminated_during_a_save_ends_as_an_uninterrupted_one(smoke_directory, capsys):
    directory = smoke_directory / "finetuned"
    run_vit()
    expected = read_files(directory)
    shutil.rmtree(directory)
    command = [sys.executable, "-c", TERMINATED_RUN.format(parameters=SHORT_RUN)]
    result = subprocess.run(command, capture_output=True)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert list_runs() == []

    capsys.readouterr()
    run_vit()
    assert read_files(directory) == expected
    output = capsys.readouterr()
    assert "the run resumes from there" in output.out
    assert " 9/21 " in output.err.lstrip("\r").split("\r")[0]


def test_interrupted_recompute_keeps_the_old_result_and_repeats_nothing(trainings, monkeypatch):
    run_finetuning(epochs=1)
    paths, write_record = [], training.write_record

    def interrupt_fifth_call(path, *arguments, **arrays):
        paths.append(path)
        if len(paths) == 5:  # the second model's second test
            raise KeyboardInterrupt
        write_record(path, *arguments, **arrays)

    monkeypatch.setattr(training, "write_record", interrupt_fifth_call)
    with pytest.raises(KeyboardInterrupt):
        run_finetuning(epochs=1, recompute=True)
    plan = run_finetuning(epochs=1, compute=False)
    assert [job.get_status(plan.store) for job in plan.jobs] == ["stored", "stored"]
    run_finetuning(epochs=1, recompute=True)
    assert (len(trainings), len(paths)) == (4, 7)


def test_non_finite_loss_stores_no_result_and_other_runs_continue():
    scale_weights(smoke.VIT, torch.inf)
    with pytest.raises(PaperlibError, match=r"smoke_vit.*loss became nan at step 1 of 7"):
        run_finetuning(epochs=1)
    assert [stored.spec.model for stored in list_runs()] == [smoke.BIT]


@pytest.mark.parametrize("lr", [0.01, "pick"])
def test_missing_test_set_is_reported_before_any_training(lr, smoke_directory, trainings):
    shutil.rmtree(smoke_directory / "data" / TASK.far_ood[0].directory)
    with pytest.raises(MissingInputError, match="Smoke negatives is not in"):
        run_vit(lr=lr)
    assert trainings == []


def test_changed_input_never_gets_a_stale_result(trainings):
    run_finetuning(epochs=1)
    invert_images(TASK.near_ood)
    assert not find_record(list_runs()[0], TASK.near_ood)
    run_finetuning(epochs=1)
    assert find_record(list_runs()[0], TASK.near_ood)
    assert len(trainings) == 2
    scale_weights(smoke.VIT, 0.5)
    assert [stored.spec.model for stored in list_runs()] == [smoke.BIT]
    invert_images(TASK.train)
    assert list_runs() == []


def test_learning_rate_is_selected_on_held_out_training_images(trainings):
    plan = run_vit(lr="pick", train_images=200, epochs=1, seed="3,4")
    assert [(run.training.train_images, run.training.seed) for run in trainings] == [
        *[(180, 3), (180, 3)],
        *[(200, 3), (200, 4)],
    ]
    assert [job.run for job in plan.select_jobs()] == trainings[2:]
    training_ids = plan.store.data.open_images(trainings[2].training_slice, smoke.VIT.paper).ids
    scores = {}
    for trial in map(plan.store.find_run, trainings[:2]):
        assert not find_record(trial, TASK.test)
        record = find_record(trial, TASK.held_out)
        assert record.load_ids().tolist() == training_ids[180:].tolist()
        columns = record.load_columns()
        accuracy = np.mean(columns["prediction"] == columns["label"])
        scores[trial.spec.training.learning_rate] = (accuracy, -columns["nll"].mean())
    assert {run.training.learning_rate for run in trainings[2:]} == {max(scores, key=scores.get)}
