"""Planning without data, shipped records, failures, offline runs and serialization."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest
import timm
import torch
from safetensors.torch import save_file

from paperlib import jobs
from paperlib.catalog import imagenet, smoke
from paperlib.catalog.datasets import DatasetSlice
from paperlib.catalog.models import IMAGENET_MODELS, PAPER_PRETRAINED_MODELS
from paperlib.compute.models import build_model, describe_model
from paperlib.config import FinetuneConfig, InferenceConfig, SnapshotConfig, load_config
from paperlib.data.directory import DataDirectory
from paperlib.errors import MissingInputError, PaperlibError
from paperlib.jobs.serialization import parse_job, serialize_job
from paperlib.store import schema
from paperlib.store.export import export_store
from paperlib.store.store import Store
from tests.support.jobs import SHORT_RUN, read_files, run_finetuning, run_inference

DEFAULT_CHAPTERS = """
import sys
from paperlib import jobs
from paperlib.config import FinetuneConfig, InferenceConfig, SnapshotConfig, load_config

jobs.run_jobs(jobs.plan_inference(load_config(InferenceConfig, scale="quick")))
jobs.run_jobs(jobs.plan_finetuning(load_config(FinetuneConfig, scale="quick")))
for experiment in ("snapshot", "embedding"):
    config = load_config(SnapshotConfig, scale="quick", model="vit_l16")
    jobs.run_jobs(jobs.plan_snapshots(config, experiment))
assert "torch" not in sys.modules
"""


def test_default_chapters_without_data_name_it_and_use_shipped_records(tmp_path):
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "no weights")}
    command = [sys.executable, "-c", DEFAULT_CHAPTERS]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("To compute: nothing") == 4
    assert result.stdout.count("Reused from the shipped records: nothing") == 0
    assert "Not run: vit_b16 on imagenet, imagenet_r" in result.stdout
    assert result.stderr.count(imagenet.IMAGENET_R.archive.url) == 1


def test_shipped_record_satisfies_a_plan_only_without_images(
    smoke_directory, tmp_path, monkeypatch, capsys, caplog
):
    export_store(run_inference(["clean"], [smoke.VIT]).store, tmp_path / "shipped")
    config = load_config(InferenceConfig, scale="smoke", images=100)

    def run_with_data(data_directory):
        store = Store(tmp_path / "other", data_directory, config.catalog, tmp_path / "shipped")
        monkeypatch.setattr(jobs.Plan, "store", store)
        capsys.readouterr()
        jobs.run_jobs(jobs.plan_inference(config, ["clean"], models=[smoke.VIT]))
        return capsys.readouterr().out

    assert "shipped records: smoke_vit on smoke_clean" in run_with_data(tmp_path / "absent")
    assert not caplog.messages
    output = run_with_data(smoke_directory / "data")
    assert "same top class for 100.00% of 100 images" in output


@pytest.mark.usefixtures("no_weights")
def test_each_absent_archive_is_named_once(caplog):
    parameters = {"model": "vit_b16,bit_r50x1", "extra": "imagenet_c", "preprocessing": "both"}
    jobs.run_jobs(jobs.plan_inference(load_config(InferenceConfig, scale="quick", **parameters)))
    for name in ("noise", "blur", "weather", "digital"):
        assert caplog.text.count(f"2235448/files/{name}.tar") == 1


def test_snapshots_prefer_the_unbiased_imagenet_subset(monkeypatch):
    def hash_images(_, images: DatasetSlice):
        return "present" if images.dataset.name.startswith("imagenet_val") else None

    monkeypatch.setattr(DataDirectory, "hash_images", hash_images)
    (job,) = jobs.plan_snapshots(load_config(SnapshotConfig, scale="quick")).jobs
    names = [dataset.name for dataset in job.list_datasets()]
    assert names[1:3] == ["imagenet_val_5k_mapped", "imagenet_val_5k_mapped_32px"]
    assert "imagenet_val_mapped" not in names


def test_all_means_the_models_of_the_chapter():
    def resolve_all(config_type):
        return jobs.resolve_models(load_config(config_type, scale="quick", model="All"))

    assert resolve_all(FinetuneConfig) == list(PAPER_PRETRAINED_MODELS)
    assert resolve_all(InferenceConfig) == list(IMAGENET_MODELS.values())


def test_timm_id_is_checked_registered_and_evaluated(smoke_data, tmp_path):
    spec = describe_model("test_resnet")
    (tmp_path / "data/weights").mkdir(parents=True)
    weights_path = tmp_path / f"data/weights/{spec.checkpoint}.safetensors"
    save_file(build_model(spec).state_dict(), weights_path)
    directory = tmp_path / "wild"
    directory.mkdir()
    for path in sorted(smoke_data.glob("smoke_outliers/*/*"))[:4]:
        shutil.copy(path, directory)
    parameters = {"scale": "quick", "ood": directory, "preprocessing": "native"}
    plan = jobs.plan_inference(
        load_config(InferenceConfig, model="test_resnet", **parameters), ["ood"]
    )
    jobs.run_jobs(plan)
    assert plan.store.list_models()[spec.name] == spec
    (record,) = plan.store.find_pretrained_records(plan.jobs[0].keys)
    assert (record.key.preprocessing.resize, record.key.preprocessing.crop) == (168, 160)
    with pytest.raises(PaperlibError, match="21,843 outputs"):
        jobs.plan_inference(load_config(InferenceConfig, model="vit_b16_21k", **parameters))


def test_run_of_a_timm_id_keeps_its_released_path():
    parameters = {"model": "vit_tiny_patch16_384", "preprocessing": "both"}
    plan = jobs.plan_finetuning(load_config(FinetuneConfig, scale="quick", **parameters))
    assert [schema.get_run_directory(job.run).name for job in plan.jobs] == [
        "cifar10-2b3baa9278e6",
        "cifar10-6925a6aece97",
    ]


@pytest.mark.usefixtures("smoke_directory")
@pytest.mark.parametrize("run_chapter", [run_inference, run_finetuning])
def test_out_of_memory_fails_one_job_and_not_the_others(run_chapter, monkeypatch):
    def allocate_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(timm.models.VisionTransformer, "forward_features", allocate_memory)
    with pytest.raises(jobs.JobsFailedError, match=r"smoke_vit.*even one image at a time"):
        run_chapter()
    plan = run_chapter(compute=False)
    assert [job.get_status(plan.store) for job in plan.jobs] == ["missing", "stored"]


@pytest.mark.parametrize("run_chapter", [run_inference, run_finetuning])
def test_full_disk_is_a_plain_error_and_keeps_the_previous_result(
    run_chapter, smoke_directory, monkeypatch
):
    def fail_to_write(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_chapter(models=[smoke.VIT])
    expected = read_files(smoke_directory, "*.npz")
    monkeypatch.setattr(os, "fsync", fail_to_write)
    with pytest.raises(PaperlibError, match=r"No space left on device.*Free disk space"):
        run_chapter(models=[smoke.VIT], recompute=True)
    assert read_files(smoke_directory, "*.npz") == expected


def test_offline_run_fails_for_absent_inputs_and_downloads_nothing(smoke_directory, monkeypatch):
    monkeypatch.setattr("paperlib.data.weights.download_weights", None)
    shutil.rmtree(smoke_directory / "data/smoke_noisy")
    (smoke_directory / "data/weights/smoke_cnn.safetensors").unlink()
    plan = jobs.plan_inference(load_config(InferenceConfig, scale="smoke"))
    with pytest.raises(jobs.JobsFailedError, match=r"(?s)Smoke noisy is not in.*Smoke CNN") as info:
        jobs.run_jobs(plan, offline=True)
    assert all(isinstance(error, MissingInputError) for error in info.value.failures.values())
    assert [plan.store.has_record(key) for key in plan.jobs[0].keys] == [True, False, True]


def test_interrupted_recompute_of_inference_resumes(smoke_directory, pop_image_count, monkeypatch):
    run_inference()
    with monkeypatch.context() as patch:
        patch.setattr(timm.models.ResNet, "forward_features", lambda *_: sys.exit(1))
        with pytest.raises(SystemExit):
            run_inference(recompute=True)
    pop_image_count()
    run_inference(recompute=True)
    assert pop_image_count() == 3 * smoke.DATASET_SIZE
    assert not list(smoke_directory.glob(".recompute*"))


@pytest.mark.usefixtures("smoke_directory")
def test_parsed_jobs_run_and_report_their_status_and_cost(pop_image_count, monkeypatch):
    monkeypatch.setattr("paperlib.jobs.snapshot_records.compute_tsne", lambda points: points[:, :2])
    options = {"models": [smoke.VIT]}
    snapshot_config = load_config(SnapshotConfig, **SHORT_RUN, last_epoch=1, snapshot_steps="2")
    plans = [
        jobs.plan_inference(load_config(InferenceConfig, scale="smoke"), **options),
        jobs.plan_snapshots(snapshot_config, "snapshot", **options),
        jobs.plan_snapshots(snapshot_config, "embedding", **options),
        jobs.plan_finetuning(load_config(FinetuneConfig, **SHORT_RUN, epochs=1), **options),
    ]
    counts = []
    for plan in plans:
        (job,) = plan.jobs
        assert (job.has_files(plan.store), job.get_status(plan.store)) == (False, "missing")
        parsed = parse_job(json.loads(json.dumps(serialize_job(job))))
        assert parsed.config.model_dump() == job.config.model_dump()
        jobs.run_jobs(jobs.Plan(parsed.config, (parsed,)), offline=True)
        assert (job.has_files(plan.store), job.find_workload(plan.store)) == (True, None)
        cost = job.estimate_cost()
        counts.append((cost.trained_image_count, cost.tested_image_count, pop_image_count()))
    # The embeddings reuse the test set's 2 records. Fine-tuning also embeds its training images.
    assert counts == [(0, 450, 450), (100, 1176, 1176), (100, 900, 600), (100, 450, 550)]
    assert plans[1].jobs[0].uses_weights_of(plans[3].jobs[0])
