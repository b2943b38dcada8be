"""Stored format 1: the only module that knows field names, hashes and paths.

Every key is a literal, because it is hashed into paths. An option that format 1 did not have is
omitted while it has its default value, so that adding one orphans nothing.
"""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from paperlib.catalog.models import ModelSpec
from paperlib.catalog.preprocessing import Preprocessing
from paperlib.catalog.training import RunSpec, TrainingConfig
from paperlib.fileio import hash_value
from paperlib.store.items import Provenance, RecordKey, SnapshotManifest

FORMAT_VERSION = 1
# Increment these with any change that moves outputs by more than rounding: paths depend on them.
COMPUTE_VERSION = 1
TRAINING_VERSION = 1

RECORDS_DIRECTORY = "records"
RUNS_DIRECTORY = "finetuned"
USER_RUNS_DIRECTORY = "finetuned_folders"  # separate, so that no book or export includes them
REPLAYS_DIRECTORY = "replays"
SNAPSHOTS_DIRECTORY = "snapshots"
MODELS_DIRECTORY = "models"
HISTORY_FILENAME = "training.npz"
WEIGHTS_FILENAME = "model.safetensors"
CHECKPOINT_FILENAME = "checkpoint.pt"
LOG_FILENAME = "log.csv"
MANIFEST_SUFFIX = ".series.npz"
PARTIAL_SUFFIX = ".partial"

type Json = dict[str, Any]

# The stored name of each attribute.
_PREPROCESSING_FIELDS = {
    name: name for name in ("resize", "crop", "interpolation", "mean", "std", "crop_mode")
}
_TRAINING_FIELDS = {
    "learning_rate": "lr",
    "seed": "seed",
    "epochs": "epochs",
    "batch_size": "batch_size",
    "train_images": "train_images",
    "held_out": "held_out",
    "optimizer": "optimizer",
    "weight_decay": "weight_decay",
}
_PROVENANCE_FIELDS = {
    "weights_digest": "weights_digest",
    "weights_revision": "weights_revision",
    "images_digest": "images_digest",
    "precision": "precision",
    "device": "device",
    "versions": "versions",
}
_MODEL_FIELDS = {
    "name": "name",
    "label": "label",
    "family": "family",
    "checkpoint": "checkpoint",
    "parameter_count": "parameters",
    "gmacs": "gmacs",
    "url": "url",
    "architecture": "architecture",
    "arguments": "arguments",
    "library": "library",
    "weights_path": "weights_path",
}
_OMITTED_DEFAULTS = {
    "crop_mode": "center",
    "optimizer": "sgd",
    "weight_decay": 0.0,
    "library": "timm",
    "weights_path": None,
}


def _serialize_fields(item: object, fields: Mapping[str, str]) -> Json:
    stored = {key: getattr(item, attribute) for attribute, key in fields.items()}
    for key, default in _OMITTED_DEFAULTS.items():
        if key in stored and stored[key] == default:
            del stored[key]
    return stored


def _parse_fields(stored: Json, fields: Mapping[str, str]) -> Json:
    complete = _OMITTED_DEFAULTS | stored
    return {attribute: complete[key] for attribute, key in fields.items()}


def serialize_preprocessing(preprocessing: Preprocessing) -> Json:
    return _serialize_fields(preprocessing, _PREPROCESSING_FIELDS)


def parse_preprocessing(stored: Json) -> Preprocessing:
    return Preprocessing(**_parse_fields(stored, _PREPROCESSING_FIELDS))


def serialize_training(training: TrainingConfig) -> Json:
    """Return the stored fields, in the order of the results CSV's `setting`."""
    return _serialize_fields(training, _TRAINING_FIELDS)


def parse_key_names(stored: Json) -> tuple[str, str]:
    """Return the checkpoint and the dataset name in the result of `serialize_key`."""
    return stored["checkpoint"], stored["images"]


def serialize_provenance(provenance: Provenance) -> Json:
    return _serialize_fields(provenance, _PROVENANCE_FIELDS)


def parse_provenance(stored: Json) -> Provenance:
    return Provenance(**_parse_fields(stored, _PROVENANCE_FIELDS))


def serialize_model(model: ModelSpec) -> Json:
    return _serialize_fields(model, _MODEL_FIELDS) | {
        "native": serialize_preprocessing(model.native),
        "paper": serialize_preprocessing(model.paper),
    }


def parse_model(stored: Json) -> ModelSpec:
    return ModelSpec(
        **_parse_fields(stored, _MODEL_FIELDS),
        native=parse_preprocessing(stored["native"]),
        paper=parse_preprocessing(stored["paper"]),
    )


def serialize_weights_metadata(
    model: ModelSpec, preprocessing: Preprocessing, class_count: int, classes: Sequence[str] = ()
) -> Json:
    """Return the header of a weights file. `classes` are the names of the head's outputs.

    It omits the run's length, so that equal snapshots of two runs have equal digests.
    """
    metadata = {
        "model": model.name,
        "library": model.library,
        "checkpoint": model.checkpoint,
        "architecture": model.architecture or model.checkpoint,
        "arguments": model.arguments,
        "preprocessing": serialize_preprocessing(preprocessing),
        "class_count": class_count,
    }
    return metadata | {"classes": list(classes)} if classes else metadata


def serialize_run(run: RunSpec, provenance: Provenance) -> Json:
    """Return the header fields that a run's history and a snapshot manifest share."""
    return {
        "model": serialize_model(run.model),
        "dataset": run.task.name,
        "recipe": serialize_training(run.training),
        "preprocessing": serialize_preprocessing(run.preprocessing),
        "provenance": serialize_provenance(provenance),
    }


def parse_training(stored: Json) -> TrainingConfig:
    return TrainingConfig(**_parse_fields(stored, _TRAINING_FIELDS))


def _serialize_recipe(run: RunSpec) -> Json:
    header = {"dataset": run.task.name, "version": TRAINING_VERSION}
    return header | serialize_training(run.training)


def serialize_key(key: RecordKey) -> Json:
    """Return the value that is hashed into a record's name, and stored as `declared`."""
    recipe = None
    if key.run:
        recipe = _serialize_recipe(key.run)
    elif key.snapshot_digest:
        recipe = {"weights": key.snapshot_digest}
    return {
        "checkpoint": key.model.checkpoint,
        "recipe": recipe,
        "images": key.dataset.name,
        "preprocessing": serialize_preprocessing(key.preprocessing),
        "compute_version": COMPUTE_VERSION,
    }


def get_record_stem(key: RecordKey) -> str:
    """Return the prefix of the file name, which a dataset shares with its subsets."""
    return f"{key.dataset.name}-{hash_value(serialize_key(key))[:12]}"


def get_record_filename(key: RecordKey) -> str:
    return f"{get_record_stem(key)}-{key.image_count}.npz"


def get_record_directory(key: RecordKey, is_compact: bool = False) -> PurePosixPath:
    """Return the record's directory, relative to a store or, if `is_compact`, to an export."""
    if key.run:
        return get_run_directory(key.run)
    if key.snapshot_digest:
        return PurePosixPath(SNAPSHOTS_DIRECTORY, key.model.name)
    return PurePosixPath("" if is_compact else RECORDS_DIRECTORY, key.model.name)


def _get_run_name(run: RunSpec) -> str:
    identity = [
        run.model.checkpoint,
        _serialize_recipe(run),
        serialize_preprocessing(run.preprocessing),
    ]
    return f"{run.model.name}/{run.task.name}-{hash_value(identity)[:12]}"


def get_run_directory(run: RunSpec, is_replay: bool = False) -> PurePosixPath:
    """Return the run's directory, relative to a store or an export."""
    if run.task.is_user_task:
        return PurePosixPath(USER_RUNS_DIRECTORY, run.task.name, _get_run_name(run))
    return PurePosixPath(REPLAYS_DIRECTORY if is_replay else RUNS_DIRECTORY, _get_run_name(run))


def get_attempt_name(provenance: Provenance) -> str:
    """Return the subdirectory of `<run>.partial` for training from these weights and images."""
    return hash_value([provenance.weights_digest, provenance.images_digest])[:16]


def get_weights_filename(training: TrainingConfig, step_count: int) -> str:
    """Return the file in a run's directory that holds the weights after `step_count` steps."""
    if step_count == training.step_count:
        return WEIGHTS_FILENAME
    epoch, batch_index = divmod(step_count, training.steps_per_epoch)
    return f"step-{step_count}.safetensors" if batch_index else f"epoch-{epoch}.safetensors"


def get_manifest_path(manifest: SnapshotManifest) -> PurePosixPath:
    """Return the manifest's path, relative to a store or an export."""
    digest = hash_value(dict(manifest.digests))[:12]  # the keys are integers, and sort as such
    name = f"{_get_run_name(manifest.run)}-{digest}{MANIFEST_SUFFIX}"
    return PurePosixPath(SNAPSHOTS_DIRECTORY, name)
