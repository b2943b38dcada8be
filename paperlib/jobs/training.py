"""Training one run and testing its final weights. Importing this module loads torch."""

import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from paperlib.catalog.datasets import DatasetSlice, Task
from paperlib.catalog.labels import HEAD, NO_LABEL
from paperlib.catalog.training import SNAPSHOT_EPOCHS, RunSpec
from paperlib.compute.classifier import TimmClassifier
from paperlib.compute.device import Device
from paperlib.compute.inference import run_inference
from paperlib.compute.models import load_finetuned, load_with_new_head, save_weights
from paperlib.compute.training import train_model
from paperlib.data.user_datasets import UserSplitSpec
from paperlib.errors import MissingInputError, PaperlibError, warn_once
from paperlib.fileio import remove_temporary_files
from paperlib.jobs.finetuning import get_reference_slice
from paperlib.jobs.records import create_provenance
from paperlib.progress import create_progress_bar
from paperlib.stats.ood_scores import EMBEDDING_SCORES, NEIGHBOR_COUNT, fit_embedding_score
from paperlib.stats.scores import compute_columns
from paperlib.store import schema
from paperlib.store.files import write_history, write_record
from paperlib.store.items import Provenance, RecordKey, StoredRun
from paperlib.store.store import Store

type OodScorers = Mapping[str, Callable[[NDArray[np.float32]], NDArray[np.float64]]]


def train_run(
    store: Store,
    run: RunSpec,
    device: Device,
    tests: Sequence[DatasetSlice],
    snapshot_steps: Collection[int],
    is_replay: bool = False,
) -> None:
    """Train and test `run`, or resume it. An earlier run is replaced only after all of `tests`."""
    weights_path = store.data.require_weights(run.model)
    provenance = create_provenance(store, run.model, weights_path, device, [run.training_slice])
    partial_directory = store.get_partial_directory(run, is_replay)
    # An attempt that began from other weights or images is never resumed.
    attempt_directory = partial_directory / schema.get_attempt_name(provenance)
    remove_temporary_files(attempt_directory)
    stored = store.read_run(attempt_directory)
    if not (stored and store.has_weights(stored)):
        stored = _train(store, run, device, provenance, attempt_directory, snapshot_steps)
    (attempt_directory / schema.CHECKPOINT_FILENAME).unlink(missing_ok=True)
    stored = replace(stored, spec=run)
    missing = [images for images in tests if not store.has_record(_get_key(run, images), stored)]
    evaluate_run(store, stored, device, missing)

    run_directory = store.get_run_directory(run, is_replay)
    if run_directory.exists():
        shutil.rmtree(partial_directory / "replaced", ignore_errors=True)
        run_directory.rename(partial_directory / "replaced")
    attempt_directory.rename(run_directory)
    shutil.rmtree(partial_directory)


def evaluate_run(
    store: Store, stored: StoredRun, device: Device, tests: Sequence[DatasetSlice]
) -> None:
    """Write a record of the run's final weights for each of `tests`."""
    if not tests:
        return
    run, weights_path = stored.spec, stored.directory / schema.WEIGHTS_FILENAME
    if not store.has_weights(stored):
        raise MissingInputError(
            f"It cannot be tested further, since {weights_path} is absent or modified. Restore "
            "that file, or train again with `-p recompute true`."
        )
    model = load_finetuned(run.model, weights_path, run.task.train.class_count)
    keys = [_get_key(run, images) for images in tests]
    reference = get_reference_slice(run, tests)
    classifier = TimmClassifier(model, device, embeddings=reference is not None)
    classifier.prepare(sum(key.gmacs for key in keys), run.preprocessing)
    image_count = sum(images.count for images in filter(None, [reference, *tests]))
    with create_progress_bar("Testing", image_count, "image") as bar:
        ood_scorers: OodScorers = {}
        if reference:
            images = store.data.open_images(reference, run.preprocessing)
            outputs = run_inference(classifier, images, run.preprocessing, bar.update)
            ood_scorers = _fit_ood_scorers(outputs["embedding"], images.labels)
        for key in keys:
            images = store.data.open_images(key.images, run.preprocessing)
            outputs = run_inference(classifier, images, run.preprocessing, bar.update)
            role = run.task.roles.get(key.dataset)
            labels = images.labels
            if labels is None or role == "ood":
                labels = np.full(len(images), NO_LABEL)
            columns = compute_columns(outputs["logits"], labels)
            if role in ("clean", "ood"):
                for name, compute_scores in ood_scorers.items():
                    columns[name] = compute_scores(outputs["embedding"]).astype(np.float32)
            provenance = create_provenance(store, run.model, weights_path, device, [key.images])
            path = stored.directory / schema.get_record_filename(key)
            write_record(
                path, key, provenance, images.ids, {HEAD: columns}, logits=outputs["logits"]
            )


def _fit_ood_scorers(
    embeddings: NDArray[np.float32], labels: NDArray[np.int64] | None
) -> OodScorers:
    """Fit the feature-based OOD scores on training images, and omit any that is undefined."""
    neighbor_count = min(NEIGHBOR_COUNT, max(1, len(embeddings) // 10))
    scorers = {}
    for name in EMBEDDING_SCORES:
        try:
            scorers[name] = fit_embedding_score(
                name, embeddings, labels, neighbor_count=neighbor_count
            )
        except PaperlibError as error:  # collapsed embeddings must not discard a finished training
            warn_once(f"The OOD score {name} is not stored. {error}")
    return scorers


def _get_class_names(task: Task) -> Sequence[str]:
    if isinstance(task.train, UserSplitSpec):
        return task.train.classes
    return task.mapping.names if task.mapping else ()


def _get_key(run: RunSpec, images: DatasetSlice) -> RecordKey:
    return RecordKey.for_run(run, images.dataset, images.count)


def _train(
    store: Store,
    run: RunSpec,
    device: Device,
    provenance: Provenance,
    directory: Path,
    snapshot_steps: Collection[int],
) -> StoredRun:
    training = run.training
    pretrained_path = store.data.require_weights(run.model)
    class_count = run.task.train.class_count
    model = load_with_new_head(run.model, pretrained_path, class_count, training.seed)
    images = store.data.open_images(run.training_slice, run.preprocessing)
    metadata = schema.serialize_weights_metadata(
        run.model, run.preprocessing, class_count, _get_class_names(run.task)
    )

    def save_snapshot(step: int) -> None:
        path = directory / schema.get_weights_filename(training, step)
        save_weights(model, path, metadata)

    steps = {*snapshot_steps, *(epoch * training.steps_per_epoch for epoch in SNAPSHOT_EPOCHS)}
    callbacks = {step: partial(save_snapshot, step) for step in steps if step < training.step_count}
    log_path = directory / schema.LOG_FILENAME
    print(f"Training log: {log_path}", flush=True)
    checkpoint_path = directory / schema.CHECKPOINT_FILENAME
    history = train_model(model, images, run, device, checkpoint_path, log_path, callbacks)
    save_snapshot(training.step_count)
    stored = StoredRun(
        run,
        directory,
        replace(
            provenance,
            precision=", ".join(dict.fromkeys(history.precisions)),
            device=", ".join(dict.fromkeys(history.devices)),
        ),
        store.data.hash_weights(directory / schema.WEIGHTS_FILENAME),
        np.array(history.loss, np.float32),
        np.array(history.accuracy, np.float32),
    )
    write_history(stored)
    return stored
