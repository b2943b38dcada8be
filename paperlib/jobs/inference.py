"""Evaluating pretrained ImageNet-1K classifiers."""

import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import ClassVar, cast

import numpy as np

from paperlib.catalog.datasets import DatasetSlice, DatasetSpec
from paperlib.catalog.models import ModelSpec
from paperlib.catalog.preprocessing import ALL_MODES
from paperlib.config import InferenceConfig
from paperlib.errors import UnknownChoiceError
from paperlib.fileio import hash_value
from paperlib.jobs.job import (
    COLUMN_BYTES,
    FLOAT_BYTES,
    MAX_OUTPUT_WIDTH,
    CostEstimate,
    Job,
    JobContext,
    Plan,
    Status,
    Workload,
)
from paperlib.jobs.models import resolve_models
from paperlib.jobs.records import create_provenance, score_imagenet_logits
from paperlib.jobs.smoke import open_prepared_store
from paperlib.progress import create_progress_bar
from paperlib.stats.scores import get_confidence
from paperlib.store import schema
from paperlib.store.files import Record, read_record, write_record
from paperlib.store.items import RecordKey
from paperlib.store.store import Store

ROLES = ("clean", "shift", "ood")


def plan_inference(
    config: InferenceConfig,
    roles: Collection[str] = ("clean", "shift"),
    modes: Sequence[str] | None = None,
    *,
    models: Sequence[ModelSpec] | None = None,
    inspect_data: bool = True,
) -> Plan:
    """Plan one job for each model, with a record for each dataset and preprocessing.

    Args:
        config: The chapter's parameters.
        roles: The datasets to evaluate on, from "clean", "shift" and "ood".
        modes: The preprocessings, from "paper", "native" and "renormalised". By default, those
            that `config.preprocessing` names.
        models: Replaces the models that `config.model` names.
        inspect_data: Whether to add the subsets and proxy datasets that are present.

    Returns:
        A plan for `run_jobs`.
    """
    modes = modes or config.modes
    for parameter, values, valid in (("role", roles, ROLES), ("mode", modes, ALL_MODES)):
        for value in values:
            if value not in valid:
                raise UnknownChoiceError(parameter, value, valid)
    models = resolve_models(config) if models is None else models
    store = open_prepared_store(config) if inspect_data else None
    datasets = _list_datasets(config, roles)

    def is_requested(key: RecordKey) -> bool:
        if key.dataset.status in ("official", "user"):
            return True
        return store is not None and (store.data.has_dataset(key.dataset) or store.has_record(key))

    jobs = []
    for model in models:
        keys = dict.fromkeys(  # modes with equal preprocessing share a key
            RecordKey.for_pretrained(model, dataset, mode, dataset.limit_count(config.images))
            for mode, dataset in product(modes, datasets)
        )
        jobs.append(InferenceJob(config, model, tuple(filter(is_requested, keys))))
    return Plan(config, tuple(jobs))


def _list_datasets(config: InferenceConfig, roles: Collection[str]) -> list[DatasetSpec]:
    datasets = []
    for benchmark in config.catalog.benchmarks:
        datasets += [dataset for dataset, role in benchmark.roles.items() if role in roles]
    for name, dataset in config.catalog.extra_datasets.items():
        if name in config.extra and "shift" in roles:
            datasets += dataset.parts
    return datasets


@dataclass(frozen=True, eq=False)
class InferenceJob(Job):
    """One pretrained model's records."""

    IS_SKIPPABLE: ClassVar[bool] = True

    model: ModelSpec
    keys: tuple[RecordKey, ...]

    @property
    def title(self) -> str:
        names = dict.fromkeys(_get_dataset_title(key.dataset) for key in self.keys)
        return f"{self.model.name} on {', '.join(names)}"

    def split(self) -> Sequence[Job]:
        return [replace(self, keys=(key,)) for key in self.keys]

    def join(self, parts: Sequence[Job]) -> Job:
        return replace(self, keys=tuple(cast(InferenceJob, part).keys[0] for part in parts))

    def list_slices(self) -> list[DatasetSlice]:
        return [key.images for key in self.keys]

    def estimate_cost(self) -> CostEstimate:
        count = sum(key.image_count for key in self.keys)
        return CostEstimate(0, count, count * (COLUMN_BYTES + FLOAT_BYTES * MAX_OUTPUT_WIDTH))

    def has_files(self, store: Store) -> bool:
        return all(store.has_record_file(key, source="user") for key in self.keys)

    def get_status(self, store: Store) -> Status:
        if all(store.has_record(key, source="user") for key in self.keys):
            return "stored"
        return "shipped" if all(store.has_record(key) for key in self.keys) else "missing"

    def find_workload(self, store: Store, recompute: bool = False) -> Workload | None:
        """A shipped record does not count as finished, since it has no logits."""
        keys = [key for key in self.keys if recompute or not self._is_finished(key, store)]
        return Workload(tuple(k.images for k in keys), keys[0].preprocessing.crop) if keys else None

    def get_lock_path(self, store: Store) -> Path:
        return store.get_record_path(self.keys[0]).with_suffix(".lock")

    def execute(self, context: JobContext, workload: Workload, recompute: bool) -> None:
        from paperlib.compute.classifier import TimmClassifier
        from paperlib.compute.device import select_device
        from paperlib.compute.inference import run_inference
        from paperlib.compute.models import load_pretrained
        from paperlib.compute.pixel_cache import PixelCache

        (key,) = self.keys  # the runner executes the items of `split`
        store, model = context.store, self.model
        device = select_device(self.config.precision, model.family)
        weights_path = store.data.require_weights(model)
        if model not in context.classifiers:
            context.classifiers.clear()
            context.classifiers[model] = TimmClassifier(
                load_pretrained(model, weights_path), device
            )
        classifier = context.classifiers[model]
        classifier.prepare(key.gmacs, key.preprocessing)
        is_shared = sum(map(self._reads_same_pixels, context.pending_jobs)) > 1
        if is_shared and not context.pixel_cache:
            context.pixel_cache = PixelCache(store.directory)

        provenance = create_provenance(store, model, weights_path, device, [key.images])
        path = store.get_record_path(key)
        partial_directory = path.with_suffix(schema.PARTIAL_SUFFIX)
        # Chunks from other weights, hardware or library versions are never mixed in.
        environment = schema.serialize_provenance(replace(provenance, images_digest=""))
        images = store.data.open_images(key.images, key.preprocessing)
        title = f"{model.name}, {_get_dataset_title(key.dataset)}, {_get_mode(key)}"
        with create_progress_bar(title, key.image_count, "image") as bar:
            logits = run_inference(
                classifier,
                images,
                key.preprocessing,
                bar.update,
                resume_directory=partial_directory / hash_value(environment)[:16],
                pixel_cache=context.pixel_cache if is_shared else None,
            )["logits"]
        spaces = score_imagenet_logits(key.dataset, images.ids, logits)
        write_record(path, key, provenance, images.ids, spaces, logits=logits)
        shutil.rmtree(partial_directory, ignore_errors=True)
        shipped = store.find_largest_record(key, source="shipped")
        if shipped:
            print(_format_agreement(read_record(path, key), shipped), flush=True)

    def _is_finished(self, key: RecordKey, store: Store) -> bool:
        for record in store.iter_records(key, source="user"):
            if record.key.image_count < key.image_count:
                return False
            if self.config.precision in ("auto", record.provenance.precision):
                return True
        return False

    def _reads_same_pixels(self, job: Job) -> bool:
        key, other = self.keys[0], cast(InferenceJob, job).keys[0]
        is_same_geometry = key.preprocessing.geometry == other.preprocessing.geometry
        return is_same_geometry and key.images == other.images


def _get_dataset_title(dataset: DatasetSpec) -> str:
    return dataset.label if dataset.status == "user" else dataset.name.partition(".")[0]


def _get_mode(key: RecordKey) -> str:
    model = key.model.remove_cropping() if key.dataset.is_cropped else key.model
    return model.get_mode(key.preprocessing)


def _format_agreement(record: Record, shipped: Record) -> str:
    """Compare the two records on the images that both have."""
    _, rows, shipped_rows = np.intersect1d(
        record.load_ids(), shipped.load_ids(), return_indices=True
    )
    columns, shipped_columns = record.load_columns(), shipped.load_columns()
    is_same = columns["prediction"][rows] == shipped_columns["prediction"][shipped_rows]
    differences = get_confidence(columns)[rows] - get_confidence(shipped_columns)[shipped_rows]
    return (
        f"Against the shipped record: the same top class for {100 * is_same.mean():.2f}% of "
        f"{len(rows):,} images, and confidence within {100 * np.abs(differences).max():.3f} points."
    )
