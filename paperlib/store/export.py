"""Writing a user's items in compact form: without logits, embeddings or weights."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from paperlib.catalog.datasets import DatasetSpec
from paperlib.catalog.labels import EMBEDDING
from paperlib.catalog.models import ModelSpec
from paperlib.errors import PaperlibError
from paperlib.store import schema
from paperlib.store.files import (
    Columns,
    Record,
    write_history,
    write_manifest,
    write_model,
    write_record,
)
from paperlib.store.items import RecordKey, SnapshotManifest, StoredRun
from paperlib.store.scaling import compute_scaled_spaces
from paperlib.store.store import Store


def export_store(store: Store, output_directory: Path) -> list[Path]:
    """Write the user's items to `output_directory`, and return the paths of the records."""
    if output_directory.resolve().is_relative_to(store.directory):
        raise PaperlibError(
            f"{output_directory} is inside your store, whose logits could be overwritten. Name "
            "another directory."
        )
    paths = []
    for model in store.list_models().values():
        paths += _export_pretrained(store, model, output_directory)
    for run in store.list_runs(source="user"):
        paths += _export_run(store, run, output_directory)
    for manifest in store.list_manifests(source="user"):
        paths += _export_snapshots(store, manifest, output_directory)
    return list(dict.fromkeys(paths))  # manifests share the records of step 0


def _export_pretrained(store: Store, model: ModelSpec, root: Path) -> list[Path]:
    def find_records(datasets: Iterable[DatasetSpec], mode: str) -> list[Record]:
        keys = [RecordKey.for_pretrained(model, dataset, mode) for dataset in datasets]
        return store.find_pretrained_records(keys, source="user")

    if not (store.directory / schema.RECORDS_DIRECTORY / model.name).is_dir():
        return []
    paths: list[Path] = []
    for mode in model.distinct_modes:
        for benchmark in store.catalog.benchmarks:
            records = find_records(benchmark.roles, mode)
            has_clean = bool(records) and records[0].key.dataset in benchmark.clean
            paths += _write_scaled(root, records, has_clean)
        for dataset in store.catalog.extra_datasets.values():  # no chapter scales these
            paths += _write_scaled(root, find_records(dataset.parts, mode), has_clean=False)
    if paths and model.name not in store.catalog.imagenet_models:
        write_model(root, model)
    return paths


def _export_run(store: Store, run: StoredRun, root: Path) -> list[Path]:
    task = run.spec.task
    datasets = [part for dataset in task.roles for part in dataset.parts or (dataset,)]
    keys = [RecordKey.for_run(run.spec, dataset) for dataset in datasets]
    records = list(filter(None, (store.find_largest_record(key, run) for key in keys)))
    paths = _write_scaled(root, records, bool(records) and records[0].key.dataset == task.test)
    directory = root / schema.get_run_directory(run.spec)
    write_history(replace(run, directory=directory))
    for path in set(directory.glob("*.npz")) - {*paths, directory / schema.HISTORY_FILENAME}:
        path.unlink()  # a record of an earlier training
    return paths


def _export_snapshots(store: Store, manifest: SnapshotManifest, root: Path) -> Iterator[Path]:
    task = manifest.run.task
    write_manifest(root, manifest)
    classified = (*task.mapped, task.test) if task.mapping else ()
    for step, dataset in product(manifest.digests, classified):
        if record := store.find_largest_record(manifest.get_key(step, dataset)):
            spaces = record.load_spaces()
            spaces.pop(EMBEDDING, None)
            yield _write_compact(root, record, dict(spaces))
    for step, joint_dataset in product(manifest.epoch_steps, task.joint_datasets):
        for record in store.iter_records(manifest.get_key(step, joint_dataset), source="user"):
            yield _write_compact(root, record, dict(record.load_spaces()))


def _write_scaled(root: Path, records: Sequence[Record], has_clean: bool) -> list[Path]:
    """If `has_clean`, a temperature is fitted on the first record and applied to all."""
    all_spaces: Iterable[dict[str, Columns]]
    if has_clean:
        all_spaces = compute_scaled_spaces(records[0], records)
    else:
        all_spaces = (dict(record.load_spaces()) for record in records)
    return [_write_compact(root, *pair) for pair in zip(records, all_spaces, strict=True)]


def _write_compact(root: Path, record: Record, spaces: dict[str, Columns]) -> Path:
    directory = root / schema.get_record_directory(record.key, is_compact=True)
    path = directory / schema.get_record_filename(record.key)
    write_record(path, record.key, record.provenance, record.load_ids(), spaces)
    return path
