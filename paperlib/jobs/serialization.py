"""Jobs as JSON, for worker processes and Slurm."""

from typing import Any

from paperlib.catalog.datasets import DatasetSlice, DatasetSpec
from paperlib.catalog.registry import Catalog
from paperlib.catalog.training import RunSpec
from paperlib.config import FinetuneConfig, InferenceConfig, SnapshotConfig
from paperlib.jobs.finetuning import FinetuneJob
from paperlib.jobs.inference import InferenceJob
from paperlib.jobs.job import Job
from paperlib.jobs.snapshots import SnapshotJob
from paperlib.store import schema
from paperlib.store.items import RecordKey

_CONFIG_TYPES = {kind.__name__: kind for kind in (InferenceConfig, FinetuneConfig, SnapshotConfig)}


def serialize_job(job: Job) -> schema.Json:
    """Return a value that `json.dumps` accepts and `parse_job` inverts."""
    stored: schema.Json = {
        "config_type": type(job.config).__name__,
        "config": job.config.model_dump(mode="json"),
        "model": schema.serialize_model(job.model),
    }
    if isinstance(job, InferenceJob):
        stored["keys"] = [
            [key.dataset.name, schema.serialize_preprocessing(key.preprocessing), key.image_count]
            for key in job.keys
        ]
    if isinstance(job, FinetuneJob | SnapshotJob):
        stored["training"] = schema.serialize_training(job.run.training)
        stored["preprocessing"] = schema.serialize_preprocessing(job.run.preprocessing)
    if isinstance(job, SnapshotJob):
        stored["steps"] = list(job.steps)
        stored["slices"] = [[images.dataset.name, images.count] for images in job.slices]
        stored["is_joint"] = job.is_joint
    return stored


def parse_job(stored: schema.Json) -> Job:
    """Return the job that `serialize_job` described."""
    config: Any = _CONFIG_TYPES[stored["config_type"]](**stored["config"])
    catalog = config.catalog
    model = schema.parse_model(stored["model"])
    model = {**catalog.imagenet_models, **catalog.pretrained_models}.get(model.name, model)
    datasets = _index_datasets(catalog)
    if "keys" in stored:
        keys = [
            RecordKey(model, datasets[name], schema.parse_preprocessing(preprocessing), count)
            for name, preprocessing, count in stored["keys"]
        ]
        return InferenceJob(config, model, tuple(keys))
    training = schema.parse_training(stored["training"])
    run = RunSpec(model, config.task, training, schema.parse_preprocessing(stored["preprocessing"]))
    if "steps" not in stored:
        return FinetuneJob(config, run)
    slices = tuple(DatasetSlice(datasets[name], count) for name, count in stored["slices"])
    return SnapshotJob(config, run, tuple(stored["steps"]), slices, stored["is_joint"])


def _index_datasets(catalog: Catalog) -> dict[str, DatasetSpec]:
    datasets: list[DatasetSpec] = []
    for benchmark in catalog.benchmarks:
        datasets += benchmark.roles
    for dataset in catalog.extra_datasets.values():
        datasets += dataset.parts
    for task in catalog.tasks.values():
        datasets += [task.test, *task.ood, *task.mapped]
    return {dataset.name: dataset for dataset in datasets}
