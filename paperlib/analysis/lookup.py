"""Finding the stored records of each experiment, as rows."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np

from paperlib.analysis.frames import Row
from paperlib.analysis.published import describe_model
from paperlib.analysis.views import RecordView
from paperlib.catalog.datasets import DatasetSlice, DatasetSpec, JointDatasetSpec
from paperlib.catalog.labels import EMBEDDING, HEAD, MAPPING_RULES
from paperlib.catalog.models import ModelSpec
from paperlib.catalog.preprocessing import MODES
from paperlib.catalog.training import RunSpec
from paperlib.config import Config, FinetuneConfig, load_config
from paperlib.errors import warn_once
from paperlib.store import schema
from paperlib.store.files import Record
from paperlib.store.items import RecordKey, SnapshotManifest, StoredRun
from paperlib.store.scaling import load_scaled_records
from paperlib.store.store import open_store

type RecordsByStep = list[tuple[int, Record]]


class RecordLookup:
    """Lists the valid records in the store of `config`, with one row for each record and mode."""

    def __init__(self, config: Config, modes: Sequence[str]) -> None:
        self.config, self.modes = config, modes
        self.catalog = config.catalog
        self.store = open_store(config.catalog)

    def iter_imagenet_rows(self) -> Iterator[Row]:
        """Yield the records of ImageNet-1K classifiers."""
        models = self.store.list_models().values()
        stored_names = {model: self._list_dataset_names(model) for model in models}
        for benchmark, model, mode in product(self.catalog.benchmarks, models, self.modes):
            if mode not in (*MODES, *model.distinct_modes):
                continue
            roles = benchmark.roles
            records = self._find_pretrained(model, mode, list(roles), stored_names[model])
            for row in self._describe_group(records, roles):
                yield row | _describe_mode(model, mode) | {"benchmark": benchmark.name}
        for dataset, model in product(self.catalog.extra_datasets.values(), models):
            for mode in (mode for mode in self.modes if mode in MODES):
                records = self._find_pretrained(model, mode, dataset.parts, stored_names[model])
                if not _is_complete(records, dataset):
                    continue
                shared = _describe_mode(model.remove_cropping(), mode)
                shared |= {"benchmark": self.catalog.benchmarks[0].name, "is_reference": False}
                for record in records:
                    yield self._describe_record(record, dataset, "extra") | shared

    def iter_finetune_rows(self) -> Iterator[Row]:
        """Yield the records of the finished fine-tuning runs."""
        runs = sorted(self.store.list_runs(), key=lambda run: self._get_run_order(run.spec))
        baselines = self._select_baselines([run.spec for run in runs])
        for run in runs:
            spec = run.spec
            rows = self._describe_group(self._find_run_records(run), spec.task.roles, spec)
            shared = _describe_run(spec) | {"is_baseline": spec in baselines}
            if not spec.training.is_paper_budget and not self.catalog.is_smoke:
                shared["scale"] = "quick"
            for mode, row in product(self._describe_run_modes(spec), rows):
                yield row | shared | mode

    def iter_snapshot_rows(self) -> Iterator[Row]:
        """Yield the classification records of each snapshot."""
        for manifest, step, record in self._select_snapshots(self._find_snapshot_records):
            dataset, task = record.key.dataset, manifest.run.task
            spaces = [name for name in (*MAPPING_RULES, HEAD) if name in record.column_names]
            if not (spaces and task.mapping):  # step 0 of a checkpoint without an ImageNet-1K head
                continue
            row = self._describe_record(record, dataset, "clean", manifest.run)
            kept_labels = tuple(task.mapping.mapped_labels)
            row["record"] = replace(row["record"], space=spaces[0], kept_labels=kept_labels)
            is_published = manifest.run.begins_as_published or not step
            yield from self._describe_step(row, manifest.run, step, is_published)

    def iter_embedding_rows(self) -> Iterator[Row]:
        """Yield each dataset of the joint embedding records of each epoch."""
        for manifest, step, record in self._select_snapshots(self._find_embedding_records):
            slices, run = record.load_slices(), manifest.run
            is_whole = all(_is_whole(images.dataset, images.count) for images in slices)
            members = record.load_columns(EMBEDDING, ["set"])["set"]
            for index, images in enumerate(slices):
                role = "ood" if index else "clean"
                row = self._describe_record(record, images.dataset, role, run)
                view = replace(row["record"], space=EMBEDDING, dataset=images.dataset)
                row |= {"record": view.select_rows(np.flatnonzero(members == index))}
                row |= {"n": images.count, "scale": self._get_scale(is_whole)}
                yield from self._describe_step(row, run, step, run.begins_as_published)

    # Descriptions

    def _get_scale(self, is_as_published: bool) -> str:
        if self.catalog.is_smoke:
            return "smoke"
        return "paper" if is_as_published else "quick"

    def _describe_record(
        self, record: Record, dataset: DatasetSpec, role: str, run: RunSpec | None = None
    ) -> Row:
        key, provenance = record.key, record.provenance
        space = key.dataset.spaces[0] if key.dataset.spaces else HEAD
        view = RecordView(
            record, space, key.title, key.dataset, run, resample_count=self.config.draws
        )
        versions = ", ".join(f"{name} {version}" for name, version in provenance.versions.items())
        return describe_model(key.model) | {
            "checkpoint": key.model.checkpoint,
            "dataset": dataset.name,
            "dataset_label": dataset.label,
            "status": dataset.status,
            "source": dataset.source,
            "caveat": dataset.caveat,
            "role": role,
            "corruption": key.dataset.corruption,
            "severity": key.dataset.severity,
            "variant": key.dataset.variant,
            "n": key.image_count,
            "scale": self._get_scale(_is_whole(dataset, key.image_count)),
            "precision": provenance.precision,
            "device": provenance.device,
            "revision": provenance.weights_revision,
            "versions": versions,
            "record": view,
        }

    def _describe_group(
        self, records: Sequence[Record], roles: dict[DatasetSpec, str], run: RunSpec | None = None
    ) -> list[Row]:
        """Describe one model's records. The first clean dataset is the others' reference."""
        datasets = {part.name: whole for whole in roles for part in whole.parts or [whole]}
        rows = []
        for record in records:
            dataset = datasets[record.key.dataset.name]
            rows.append(self._describe_record(record, dataset, roles[dataset], run))
        clean = [row["record"].source for row in rows if row["role"] == "clean"]
        shifted = [row["record"].source for row in rows if row["role"] == "shift"]
        # A second clean dataset overlaps the first, so its temperature is cross-fitted on itself.
        groups = [(*clean[:1], *shifted), *((record,) for record in clean[1:])] if clean else []
        finders: dict[Record, Callable[[], Record | None]] = {}
        for group in groups:
            load_group = cache(
                partial(load_scaled_records, self.store, group, group[0].key.dataset)
            )
            finders |= {record: partial(_find_scaled, load_group, record) for record in group}
        for row in rows:
            source = row["record"].source
            row["record"] = replace(row["record"], find_scaled_source=finders.get(source))
            row["is_reference"] = source in clean[:1]
        return rows

    def _describe_run_modes(self, run: RunSpec) -> list[Row]:
        modes = [mode for mode in run.modes if mode in self.modes]
        return [{"preprocessing": mode, "is_alias": mode != run.modes[0]} for mode in modes]

    def _describe_step(self, row: Row, run: RunSpec, step: int, is_published: bool) -> list[Row]:
        row = row | _describe_run(run)
        row |= {
            "is_paper_recipe": run.begins_as_published,
            "step": step,
            "epoch": step / run.training.steps_per_epoch,
            "images_seen": run.training.count_images_seen(step),
            "scale": self._get_scale(is_published and row["scale"] == "paper"),
        }
        return [row | mode for mode in self._describe_run_modes(run)]

    # Pretrained models

    def _list_dataset_names(self, model: ModelSpec) -> set[str]:
        """Return the datasets that `model` has a file for, so that no other key is hashed."""
        directories = [self.store.directory / schema.RECORDS_DIRECTORY, self.store.shipped]
        names = set()
        for directory in filter(None, directories):
            if (directory / model.name).is_dir():
                names |= {name.rsplit("-", 2)[0] for name in os.listdir(directory / model.name)}
        return names

    def _find_pretrained(
        self, model: ModelSpec, mode: str, datasets: Sequence[DatasetSpec], stored_names: set[str]
    ) -> list[Record]:
        stored = [dataset for dataset in datasets if dataset.name in stored_names]
        keys = [RecordKey.for_pretrained(model, dataset, mode) for dataset in stored]
        return self.store.find_pretrained_records(keys)

    # Runs

    def _get_run_order(self, run: RunSpec) -> tuple[object, ...]:
        names, training = list(self.catalog.pretrained_models), run.training
        index = names.index(run.model.name) if run.model.name in names else len(names)
        budget = -training.epochs * training.train_images, repr(training.budget)
        variant = "paper" not in run.modes, -training.learning_rate, training.seed
        return run.task.table, *budget, index, run.model.name, *variant

    def _find_run_records(self, run: StoredRun) -> list[Record]:
        stored_names = {name.rsplit("-", 2)[0] for name in os.listdir(run.directory)}
        records = []
        for dataset in run.spec.task.roles:
            parts = [part for part in dataset.parts or [dataset] if part.name in stored_names]
            keys = [RecordKey.for_run(run.spec, part) for part in parts]
            candidates = [self.store.find_largest_record(key, run) for key in keys]
            valid = [record for record in candidates if record]
            if _is_complete(valid, dataset):
                records += valid
        return records

    def _select_baselines(self, runs: Sequence[RunSpec]) -> set[RunSpec]:
        """Return the baseline model's runs whose learning rate is nearest to its default.

        No test result enters the selection.
        """
        groups: dict[RunSpec, list[RunSpec]] = {}
        for run in runs:
            if run.model.name == self._get_baseline_name(run, runs) and not run.training.held_out:
                groups.setdefault(run.replace_training(learning_rate=0), []).append(run)
        baselines = set()
        for shared, group in groups.items():
            is_whole = shared.training.train_images == shared.task.train.size
            defaults = _load_defaults(self._get_scale(is_whole))
            rate = defaults.get_learning_rates(shared.model, shared.task)[0]
            distances = [abs(run.training.learning_rate - rate) for run in group]
            baselines.add(group[int(np.argmin(distances))])
        return baselines

    def _get_baseline_name(self, run: RunSpec, runs: Sequence[RunSpec]) -> str:
        if not run.task.is_user_task:
            return self.catalog.baseline_model
        first = self.config.model_names[0]
        models = [other.model for other in runs]
        matches = [m for m in models if first in (m.name, m.checkpoint, m.weights_path)]
        return (matches or models)[0].name

    # Snapshots

    def _select_snapshots(
        self, find_records: Callable[[SnapshotManifest], RecordsByStep]
    ) -> Iterator[tuple[SnapshotManifest, int, Record]]:
        """Yield the records of one training for each run, then any step 0 that those lack."""
        manifests = self.store.list_manifests()
        manifests.sort(key=lambda manifest: self._get_run_order(manifest.run))
        trainings: dict[RunSpec, list[tuple[SnapshotManifest, RecordsByStep]]] = {}
        for manifest in manifests:
            records = find_records(manifest) if manifest.is_trained else []
            if records:
                trainings.setdefault(manifest.run, []).append((manifest, records))
        seen = set()
        for candidates in trainings.values():
            manifest, records = max(candidates, key=lambda pair: self._rank_training(*pair))
            for step, record in records:
                seen.add(record.key)
                yield manifest, step, record
        for manifest in manifests:
            start = replace(manifest, digests={0: manifest.digests[0]})
            for step, record in find_records(start):
                is_joint = isinstance(record.key.dataset, JointDatasetSpec)
                # A second projection of a trained run's step 0 would repeat that run's rows.
                if record.key not in seen and not (is_joint and manifest.run in trainings):
                    seen.add(record.key)
                    yield manifest, step, record

    def _rank_training(self, manifest: SnapshotManifest, records: RecordsByStep) -> tuple[int, ...]:
        """Prefer the requested steps, then the paper's datasets, then the most records."""
        has_steps = set(getattr(self.config, "snapshot_steps", ())) <= set(manifest.digests)
        datasets = {record.key.dataset for _, record in records}
        return has_steps, sum(dataset.status == "official" for dataset in datasets), len(records)

    def _find_snapshot_records(self, manifest: SnapshotManifest) -> RecordsByStep:
        """Return the records of the datasets that every step has."""
        task = manifest.run.task
        records: RecordsByStep = []
        for dataset in (*task.mapped, task.test) if task.mapped else ():
            by_step = []
            for step in sorted(manifest.digests):
                record = self.store.find_largest_record(manifest.get_key(step, dataset))
                if not record:
                    break
                by_step.append((step, record))
            else:
                records += by_step
        return records

    def _find_embedding_records(self, manifest: SnapshotManifest) -> RecordsByStep:
        """Return the records of the largest selection of images that every epoch has."""
        steps = sorted(manifest.epoch_steps)
        selections: dict[tuple[DatasetSlice, ...], dict[int, Record]] = {}
        for dataset, step in product(manifest.run.task.joint_datasets, steps):
            for record in self.store.iter_records(manifest.get_key(step, dataset)):
                selections.setdefault(record.load_slices(), {}).setdefault(step, record)
        complete = [by_step for by_step in selections.values() if len(by_step) == len(steps)]
        largest = max(complete, key=lambda by_step: by_step[0].key.image_count, default={})
        return list(largest.items())


def _describe_mode(model: ModelSpec, mode: str) -> Row:
    return {"preprocessing": mode, "is_alias": mode not in model.distinct_modes}


def _describe_run(run: RunSpec) -> Row:
    training = run.training
    return {
        "task": run.task.name,
        "task_label": run.task.label,
        "start": run.model.start,
        "lr": training.learning_rate,
        "seed": training.seed,
        "epochs": training.epochs,
        "batch_size": training.batch_size,
        "train_images": training.train_images,
        "held_out": training.held_out,
        "optimizer": training.optimizer,
        "weight_decay": training.weight_decay,
        "is_paper_recipe": training.is_paper_budget,
    }


def _is_whole(dataset: DatasetSpec, image_count: int) -> bool:
    return dataset.status == "official" and image_count == dataset.size


def _is_complete(records: Sequence[Record], dataset: DatasetSpec) -> bool:
    """Return whether every part of `dataset` has a record. A mean over some parts is no result."""
    expected_count = len(dataset.parts) or 1
    if 0 < len(records) < expected_count:
        key = records[0].key
        warn_once(
            f"{key.run.title if key.run else key.model.label} has {len(records)} of the "
            f"{expected_count} records of {dataset.label}, so it counts as not run. "
            "Repeat the command to compute the others."
        )
    return len(records) == expected_count


def _find_scaled(load_group: Callable[[], list[Record]], record: Record) -> Record | None:
    return next((scaled for scaled in load_group() if scaled.key == record.key), None)


@cache
def _load_defaults(scale: str) -> FinetuneConfig:
    return load_config(FinetuneConfig, scale=scale)
