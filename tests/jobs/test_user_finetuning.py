"""Fine-tuning on a user's class directories."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors import safe_open
from torchvision import transforms

from paperlib import jobs
from paperlib.catalog import smoke
from paperlib.config import FinetuneConfig, load_config
from paperlib.store.export import export_store
from paperlib.store.items import RecordKey
from tests.support.jobs import open_smoke_store, run_finetuning

pytestmark = pytest.mark.usefixtures("smoke_directory")
COLORS = {"=Red": (200, 40, 40), "blue, $x^$ <b>": (40, 40, 200), "green": (40, 200, 40)}
RED, BLUE, GREEN = COLORS


@pytest.fixture
def write_images():
    generator = np.random.default_rng(0)

    def write_directory(directory, counts):
        for name, count in counts.items():
            (directory / name).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                pixels = COLORS.get(name, 128) + generator.integers(-40, 40, (40, 56, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(directory / name / f"{index}.png")
        return directory

    return write_directory


@pytest.fixture
def pets(tmp_path, write_images):
    return write_images(tmp_path / "My *Pets*, $a$ <i>", {RED: 20, BLUE: 10, GREEN: 10})


@torch.no_grad()
def test_metadata_and_torchvision_reproduce_the_stored_logits_and_labels(pets, capsys):
    plan = run_finetuning(dataset=pets, epochs=10, preprocessing="native")
    output, task = capsys.readouterr().out, plan.config.task
    directory = plan.store.directory / "finetuned_folders" / task.name
    listing = pd.read_csv(directory / "images.csv", dtype=str).set_index("id")
    assert set(listing["class"]) == {f"'{RED}", BLUE, GREEN}  # a spreadsheet formula is escaped
    results = pd.read_csv(directory / "results.csv")
    assert results.query("metric == 'accuracy'")["value"].tolist() == [100, 100]
    assert "has not fitted" not in output
    for job in plan.jobs:
        stored = plan.store.find_run(job.run)
        path = stored.directory / "model.safetensors"
        with safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()["paperlib"])
        steps = metadata["preprocessing"]
        transform = transforms.Compose(
            [
                transforms.Resize(
                    steps["resize"], transforms.InterpolationMode(steps["interpolation"])
                ),
                transforms.CenterCrop(steps["crop"]),
                transforms.ToTensor(),
                transforms.Normalize(steps["mean"], steps["std"]),
            ]
        )
        record = plan.store.find_largest_record(RecordKey.for_run(job.run, task.test), stored)
        files = listing["file"][record.load_ids()]
        options = {"num_classes": 3, "checkpoint_path": path, **metadata["arguments"]}
        model = timm.create_model(metadata["architecture"], **options).eval()
        logits = model(torch.stack([transform(Image.open(file)) for file in files]))
        np.testing.assert_allclose(logits, record.load_array("logits"), atol=1e-4)
        names = [metadata["classes"][label] for label in record.load_columns()["label"]]
        assert names == [file.split("/")[-2] for file in files]
        assert shlex.join(["evaluate", str(path), "IMAGES"]) in output


def test_underfitted_run_is_reported(pets, capsys):
    run_finetuning(dataset=pets, epochs=1, lr=1e-9)
    assert capsys.readouterr().out.count("chance level is 1.10") == 2  # ln 3


def test_report_names_every_unused_image_and_the_subset_size(tmp_path, write_images, capsys):
    root = tmp_path / "dataset"
    write_images(root / "train", {RED: 70, GREEN: 40})
    write_images(root / "test", {GREEN: 2})
    write_images(root / "val", {GREEN: 1})
    Image.open(root / "test/green/0.png").save(root / "train/green/leak.bmp")
    run_finetuning(dataset=root, compute=False)
    output = capsys.readouterr().out
    assert f"Not read: {root / 'val'}" in output
    assert str(root / "train/green/leak.bmp") in output
    assert f"no test image: {RED}" in output
    assert "Training: 100 of 110 images. For the rest, pass `-p train_images all`" in output


def test_added_ood_directory_tests_the_stored_weights(pets, write_images, trainings):
    run_finetuning([smoke.VIT], dataset=pets, epochs=1)
    outliers = write_images(pets.with_name("wild"), {"": 5})
    plan = run_finetuning([smoke.VIT], dataset=pets, epochs=1, outliers=outliers)
    (job,) = plan.jobs
    key = RecordKey.for_run(job.run, job.run.task.near_ood)
    record = plan.store.find_largest_record(key, plan.store.find_run(job.run))
    assert (record.key.image_count, len(trainings)) == (5, 1)


def test_papers_results_and_exports_exclude_a_users_run(pets, tmp_path):
    run_finetuning([smoke.VIT], dataset=pets, epochs=1, corruptions="official")
    assert open_smoke_store().list_runs() == []
    assert export_store(open_smoke_store(), tmp_path / "export") == []


@pytest.mark.parametrize("scale", ["quick", "paper"])
def test_user_directory_has_its_own_default_hyperparameters(pets, scale):
    config = load_config(FinetuneConfig, scale=scale, dataset=pets, model="resnet18,vit_b16")
    configs = [job.run.training for job in jobs.plan_finetuning(config).jobs]
    assert [training.learning_rate for training in configs] == [0.05, 0.0001]
    assert all(training.batch_size == 16 and training.epochs >= 20 for training in configs)
