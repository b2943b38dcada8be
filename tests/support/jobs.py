"""Running jobs at the smoke scale, and observing what they compute."""

import numpy as np
from safetensors.torch import load_file, save_file

from paperlib import jobs
from paperlib.catalog import smoke
from paperlib.catalog.datasets import DatasetSlice
from paperlib.config import FinetuneConfig, InferenceConfig, SnapshotConfig, load_config
from paperlib.data.smoke import write_parquet
from paperlib.store.store import open_store

SHORT_RUN = {"scale": "smoke", "train_images": 100, "corruptions": "none", "precision": "float32"}


def open_smoke_store():
    return open_store(smoke.SMOKE_CATALOG)


def run_plan(plan):
    jobs.run_jobs(plan)
    return plan


def run_inference(roles=("clean", "shift"), models=None, **parameters):
    config = load_config(InferenceConfig, scale="smoke", **parameters)
    return run_plan(jobs.plan_inference(config, roles, models=models))


def run_finetuning(models=None, **parameters):
    config = load_config(FinetuneConfig, **SHORT_RUN | {"epochs": 3} | parameters)
    return run_plan(jobs.plan_finetuning(config, models=models))


def run_snapshots(experiment="snapshot", models=(smoke.VIT,), **parameters):
    config = load_config(SnapshotConfig, **SHORT_RUN | {"outlier_images": 100} | parameters)
    return run_plan(jobs.plan_snapshots(config, experiment, models=models))


def read_files(directory, pattern="*"):
    """Return the content of each file, or for an .npz file that of its arrays."""
    contents = {}
    for path in directory.rglob(pattern):
        name = str(path.relative_to(directory))
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                contents[name] = {key: array.tobytes() for key, array in arrays.items()}
        elif path.is_file() and path.suffix != ".lock":
            contents[name] = path.read_bytes()
    return contents


def invert_images(dataset):
    data = open_smoke_store().data
    images = data.open_images(DatasetSlice(dataset, dataset.size), smoke.VIT.paper)
    path = data.path / dataset.directory / f"{dataset.split}.parquet"
    write_parquet(path, ~images.pixels, images.labels)


def scale_weights(model, factor):
    path = open_smoke_store().data.find_weights(model)
    save_file({key: factor * value for key, value in load_file(path).items()}, path)
