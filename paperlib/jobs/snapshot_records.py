"""Computing the records of a SnapshotJob. Importing this module loads torch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from paperlib.catalog.datasets import (
    ArrayDatasetSpec,
    DatasetSlice,
    MappedDatasetSpec,
    join_datasets,
)
from paperlib.catalog.labels import EMBEDDING, HEAD, IMAGENET_CLASS_COUNT, NO_LABEL
from paperlib.compute.classifier import TimmClassifier
from paperlib.compute.device import Device, select_device
from paperlib.compute.inference import run_inference
from paperlib.compute.models import load_finetuned, load_pretrained
from paperlib.errors import JobFailedError
from paperlib.jobs.records import Spaces, create_provenance, map_imagenet_logits
from paperlib.jobs.snapshots import SnapshotJob
from paperlib.jobs.training import train_run
from paperlib.progress import create_progress_bar
from paperlib.stats.embedding import compute_tsne, find_nearest_neighbors
from paperlib.stats.scores import compute_top_class
from paperlib.store import schema
from paperlib.store.files import write_manifest, write_record
from paperlib.store.items import RecordKey, SnapshotManifest
from paperlib.store.store import Source, Store


def evaluate_snapshots(job: SnapshotJob, store: Store, recompute: bool) -> None:
    """Write the manifest and the missing records of `job`, or all of them if `recompute`."""
    device = select_device(job.config.precision, job.model.family)
    manifest, weights_paths = _collect_weights(job, store, device)
    write_manifest(store.directory, manifest)
    source: Source = "user" if job.is_joint else "any"  # shipped records have no embeddings
    for step, weights_path in weights_paths.items():
        is_projected = job.is_joint and job.slices in job.list_projections(store, manifest, step)
        if is_projected and not recompute:
            continue
        keys = [manifest.get_key(step, images.dataset, images.count) for images in job.slices]
        keys = [key for key in keys if recompute or not store.has_record(key, source=source)]
        if keys:
            _write_records(job, store, device, step, weights_path, keys)
        if job.is_joint:
            _write_projection(store, manifest, step, job.slices)


def _collect_weights(
    job: SnapshotJob, store: Store, device: Device
) -> tuple[SnapshotManifest, dict[int, Path]]:
    """Find the weights of each step, replaying the first epochs if no stored run has them."""
    paths = {0: store.data.require_weights(job.model)}
    provenance, is_replayed = create_provenance(store, job.model, paths[0], device), False
    if job.replay:
        # The first call may resume an interrupted replay that was started for other steps.
        for _ in range(2):
            if not job.find_source_run(store):
                print(f"Replaying {job.run.title}", flush=True)
                train_run(store, job.replay, device, [], job.steps[1:], is_replay=True)
        stored = job.find_source_run(store)
        if not stored:
            raise JobFailedError("Its weights or images changed during the replay. Run it again.")
        provenance = stored.provenance
        is_replayed = stored.directory == store.get_run_directory(stored.spec, is_replay=True)
        for step in job.steps[1:]:
            paths[step] = stored.directory / schema.get_weights_filename(stored.spec.training, step)
    digests = {step: store.data.hash_weights(path) for step, path in paths.items()}
    return SnapshotManifest(job.run, provenance, digests, is_replayed), paths


def _write_records(
    job: SnapshotJob,
    store: Store,
    device: Device,
    step: int,
    weights_path: Path,
    keys: Sequence[RecordKey],
) -> None:
    if step:
        model = load_finetuned(job.model, weights_path, job.run.task.train.class_count)
    else:
        model = load_pretrained(job.model, weights_path)
    has_logits = step > 0 or bool(model.num_classes == IMAGENET_CLASS_COUNT)
    classifier = TimmClassifier(model, device, embeddings=True, norms=True, logits=has_logits)
    title = f"{job.model.name} at step {step:,}"
    with create_progress_bar(title, sum(key.image_count for key in keys), "image") as bar:
        for key in keys:
            images = store.data.open_images(key.images, key.preprocessing)
            outputs = run_inference(classifier, images, key.preprocessing, bar.update)
            spaces: Spaces = {}
            if step:
                spaces = {HEAD: compute_top_class(outputs["logits"])}
            elif has_logits:
                spaces = _map_pretrained_logits(key, outputs["logits"], store)
            large_arrays = {"logits": outputs["logits"]} if spaces else {}
            if isinstance(key.dataset, ArrayDatasetSpec):
                large_arrays[EMBEDDING] = outputs["embedding"]
            spaces[EMBEDDING] = {"norm": np.linalg.norm(outputs["embedding"], axis=1)}
            if "norm_before" in outputs:
                spaces[EMBEDDING]["norm_before"] = outputs["norm_before"]
            labels = np.full(len(images), NO_LABEL) if images.labels is None else images.labels
            spaces = {
                name: {"label": labels.astype(np.int32), **columns}
                for name, columns in spaces.items()
            }
            provenance = create_provenance(store, job.model, weights_path, device, [key.images])
            path = store.get_record_path(key)
            write_record(path, key, provenance, images.ids, spaces, **large_arrays)


def _map_pretrained_logits(key: RecordKey, logits: NDArray[np.float32], store: Store) -> Spaces:
    """The mapping depends on the dataset alone, since every task shares a record of step 0."""
    if isinstance(key.dataset, MappedDatasetSpec):
        return map_imagenet_logits(key.dataset.mapping, logits)
    task = store.catalog.tasks.get(key.dataset.name)
    return map_imagenet_logits(task.mapping, logits) if task and task.mapping else {}


def _write_projection(
    store: Store, manifest: SnapshotManifest, step: int, slices: Sequence[DatasetSlice]
) -> None:
    """Write one compact record with the t-SNE coordinates and nearest neighbors of `slices`."""
    counts = [images.count for images in slices]
    print(f"Projecting {sum(counts):,} embeddings with t-SNE", flush=True)
    records, ids, embeddings, groups = [], [], [], []
    for images in slices:
        key = manifest.get_key(step, images.dataset)
        record = next(store.iter_records(key, source="user"))
        rows = slice(images.count)
        records.append(record)
        ids.append(record.load_ids()[rows])
        embeddings.append(record.load_array(EMBEDDING)[rows])
        groups.append({name: array[rows] for name, array in record.load_columns(EMBEDDING).items()})
    neighbor_rows, neighbor_groups = find_nearest_neighbors(embeddings)
    neighbor_labels = [g["label"][rows] for g, rows in zip(groups, neighbor_rows, strict=True)]
    coordinates = compute_tsne(np.concatenate(embeddings))
    columns = {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}
    columns |= {
        "set": np.repeat(np.arange(len(slices), dtype=np.int8), counts),
        "neighbour_label": np.concatenate(neighbor_labels),
        "neighbour_set": neighbor_groups.astype(np.int8),
        "x": coordinates[:, 0],
        "y": coordinates[:, 1],
    }
    dataset = join_datasets(*(cast(ArrayDatasetSpec, images.dataset) for images in slices))
    key = manifest.get_key(step, dataset, sum(counts))
    provenance = replace(records[0].provenance, images_digest=store.hash_slices(slices) or "")
    path = store.get_record_path(key)
    write_record(path, key, provenance, np.concatenate(ids), {EMBEDDING: columns})
