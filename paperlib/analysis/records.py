"""Frames of records, and of the per-image values in them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from paperlib.analysis import frames
from paperlib.analysis.frames import RUN_KEYS, Row
from paperlib.analysis.views import MemoryRecord, RecordView, align_ids
from paperlib.catalog.labels import HEAD, MAPPING_RULES
from paperlib.catalog.models import OTHER_FAMILY
from paperlib.catalog.preprocessing import ALL_MODES, MODES
from paperlib.errors import PaperlibError
from paperlib.stats.scores import get_confidence, get_correctness
from paperlib.store import schema
from paperlib.store.files import open_arrays

if TYPE_CHECKING:
    from paperlib.config import Config

_MODEL_COLUMNS = ("model", "model_label", "family", "checkpoint", "parameters", "multiply_adds")
_DATASET_COLUMNS = ("dataset", "dataset_label", "role", "preprocessing", "is_alias", "n", "scale")
_PROVENANCE_COLUMNS = ("status", "source", "caveat", "precision", "device", "revision", "versions")
_RUN_COLUMNS = (*RUN_KEYS, "task_label", "start", "is_paper_recipe")
_STEP_COLUMNS = ("step", "epoch", "images_seen")
_EXPERIMENT_COLUMNS = {
    "imagenet": ("benchmark", "is_reference", *frames.PART_KEYS),
    "finetune": (*_RUN_COLUMNS, "is_baseline", "corruption", "severity"),
    "snapshot": (*_RUN_COLUMNS, *_STEP_COLUMNS),
    "embedding": (*_RUN_COLUMNS, *_STEP_COLUMNS),
}
EXPERIMENTS = tuple(_EXPERIMENT_COLUMNS)
_USUAL_COLUMNS = ("label", "prediction", "log_odds", "confidence", "is_correct")
# Columns that are not repeated for each image, step or point of a curve.
_UNREPEATED_COLUMNS = (*_PROVENANCE_COLUMNS, "checkpoint", "record", "parameters", "multiply_adds")


def load_records(
    config: "Config", experiment: str = "imagenet", *, modes: Sequence[str] = MODES
) -> pd.DataFrame:
    """List every valid record of an experiment, shipped or in the user's store.

    Nothing is computed. Of several records of one model and dataset, the largest is listed. A
    corrupted dataset has one row for each corruption-severity pair, and only if all are stored.

    Args:
        config: Any result of `load_config`. It selects the catalog, and not the models.
        experiment: `"imagenet"` for pretrained classifiers, `"finetune"` for fine-tuned ones,
            `"snapshot"` for the first steps of fine-tuning, or `"embedding"` for their embeddings.
        modes: The preprocessings, of `"paper"`, `"native"` and `"renormalised"`. If a model's
            native preprocessing is the paper's, its record has two rows, and `is_alias` marks the
            second. `"renormalised"` has a row only if it differs from both.

    Returns:
        One row for each record, in catalog order. `model`, `dataset` and `preprocessing` hold
        names. `role` is `"clean"`, `"shift"`, `"ood"`, `"held_out"` or `"extra"`. `n` counts the
        images, and `scale` is `"paper"` only for a whole official dataset and the paper's recipe.
        `record` is a handle for `load_predictions`. The other columns give the provenance and, for
        a fine-tuned model, the hyperparameters.
    """
    from paperlib.analysis.lookup import RecordLookup  # in-memory records need no store or config

    frames.check_choices("experiment", experiment, EXPERIMENTS)
    lookup = RecordLookup(config, frames.check_choices("preprocessing", modes, ALL_MODES))
    iter_rows = {
        "imagenet": lookup.iter_imagenet_rows,
        "finetune": lookup.iter_finetune_rows,
        "snapshot": lookup.iter_snapshot_rows,
        "embedding": lookup.iter_embedding_rows,
    }[experiment]
    records = frames.create_frame(
        [row | {"experiment": experiment} for row in iter_rows()],
        ["experiment", *_MODEL_COLUMNS, *_DATASET_COLUMNS],
        [*_EXPERIMENT_COLUMNS[experiment], *_PROVENANCE_COLUMNS, "record"],
    )
    # A column that is missing throughout would have the object dtype.
    dtypes = {"severity": "float", "corruption": "str", "variant": "str", "revision": "str"}
    return records.astype({name: dtype for name, dtype in dtypes.items() if name in records})


def create_record(
    columns: Mapping[str, ArrayLike],
    ids: ArrayLike | None = None,
    *,
    model: str,
    dataset: str = "dataset",
    role: str = "clean",
    images_digest: str | None = None,
    **other_columns: Any,
) -> pd.DataFrame:
    """Make a records frame from in-memory predictions. Combine several with `pandas.concat`.

    Args:
        columns: Arrays of shape (image_count,), as from `stats.compute_columns`. Any further
            column can serve as an OOD score.
        ids: The image ids, of shape (image_count,), on which two records are paired. None numbers
            the rows.
        model: The model's name.
        dataset: The dataset's name.
        role: `"clean"`, `"shift"` or `"ood"`.
        images_digest: A digest of the images. Records with different digests are not paired.
        **other_columns: Further columns of the row, such as `family` or `seed`.

    Returns:
        A frame with one row, which every function accepts in place of that of `load_records`.
    """
    frames.check_choices("role", role, ("clean", "shift", "ood"))
    arrays = {name: np.asarray(column) for name, column in columns.items()}
    shapes = {name: array.shape for name, array in arrays.items()}
    if ids is not None:
        shapes["ids"] = np.shape(ids)
    if not arrays or len(set(shapes.values())) > 1 or any(len(s) != 1 for s in shapes.values()):
        raise PaperlibError(f"Expected one value for each image in every column, got {shapes}.")
    (image_count,) = next(iter(shapes.values()))
    image_ids = np.asarray(np.arange(image_count) if ids is None else ids, dtype=np.str_)
    source = MemoryRecord(arrays, image_ids, dataset, images_digest)
    row = {
        "experiment": "user",
        "model": model,
        "model_label": model,
        "family": OTHER_FAMILY,
        "dataset": dataset,
        "dataset_label": dataset,
        "role": role,
        "n": image_count,
        "record": RecordView(source, HEAD, f"{model} on {dataset}"),
    }
    return pd.DataFrame([row | other_columns])


def drop_superseded_proxies(records: pd.DataFrame) -> pd.DataFrame:
    """Omit the proxy datasets wherever real ones can compare a CNN with a ViT.

    Each role is considered separately. A clean proxy also stays as long as another proxy does.

    Args:
        records: Rows of `load_records(config, "imagenet")`.

    Returns:
        The remaining rows, with the real datasets first.
    """
    is_proxy = records["benchmark"] == "proxy"
    real = records[~is_proxy & (records["status"] != "user")]
    has_pair = (real["family"] == "ViT").groupby([real["role"], real["dataset"]]).nunique() > 1
    needed_roles = set(records["role"]) - {role for role, _ in has_pair[has_pair].index}
    if needed_roles & set(records.loc[is_proxy, "role"]):
        needed_roles.add("clean")
    return records[~is_proxy | records["role"].isin(needed_roles)]


def select_images(records: pd.DataFrame, images: slice | Iterable[str]) -> pd.DataFrame:
    """Restrict records to some of their images.

    Args:
        records: A frame from `load_records`.
        images: A slice of each record's rows, or the ids of the images to keep, in that order. An
            id that a record lacks is ignored.

    Returns:
        The records that keep an image, with `record`, `n` and `scale` updated.
    """
    ids = None if isinstance(images, slice) else np.asarray(list(images), dtype=np.str_)
    rows = []
    for row in frames.list_rows(records):
        view: RecordView = row["record"]
        if isinstance(images, slice):
            selected = view.select_rows(images)
        else:
            indexes = align_ids(view.load_ids(), np.asarray(ids))
            selected = view.select_rows(indexes[indexes >= 0])
        if selected.image_count < view.image_count and row.get("scale") == "paper":
            row["scale"] = "quick"
        if selected.image_count:
            rows.append(row | {"record": selected, "n": selected.image_count})
    return frames.create_frame(rows, records.columns)


def load_predictions(
    records: "pd.DataFrame | pd.Series[Any]",
    *,
    columns: Sequence[str] | None = None,
    rule: str = "top1",
    temperature_scaling: bool = False,
) -> pd.DataFrame:
    """Load the per-image values of records.

    Args:
        records: One row of a frame from `load_records`, or a frame of several.
        columns: The stored columns to load. None loads all.
        rule: The label mapping of a snapshot at step 0: `"top1"`, `"narrow"` or `"sum"`. Images of
            a class that ImageNet lacks are omitted from every snapshot.
        temperature_scaling: Whether to load the values after temperature scaling.

    Returns:
        One row for each image, with `id` and the stored columns, such as `label`, `prediction`,
        `log_odds` and `nll`. `confidence`, a fraction, and `is_correct` are derived from them. For
        a frame of records, each row also has the keys of its record.
    """
    frame = records.to_frame().T if isinstance(records, pd.Series) else records
    tables = []
    for row, view in select_views(frame, rule, temperature_scaling):
        values = view.load_columns(None if columns is None else frames.to_list(columns))
        if "log_odds" in values:
            values["confidence"] = get_confidence(values)
        if "prediction" in values and "label" in values:
            values["is_correct"] = get_correctness(values) & (values["label"] >= 0)
        table = pd.DataFrame({"id": view.load_ids(), **values})
        if view.kept_labels is not None:
            table = table[view.find_scored_rows(view.load_columns(["label"])["label"])]
        tables.append((row, table.reset_index(drop=True)))
    if not isinstance(records, pd.Series):
        return concatenate_tables(tables, frame.columns, ["id", *(columns or _USUAL_COLUMNS)])
    if not tables:
        raise PaperlibError(
            f"{records['record'].title} has no temperature-scaled columns. They need the logits of "
            "a clean dataset. Evaluate one, or set temperature_scaling=False."
        )
    return tables[0][1]


def load_training_history(records: pd.DataFrame) -> pd.DataFrame:
    """Load the training curves of fine-tuning runs.

    Args:
        records: A frame from `load_records(config, "finetune")`. Each run is loaded once.

    Returns:
        One row for each run and step, with the run's keys, `step` from 1, `epoch`, and the
        batch's `loss` in nats and `accuracy` in percent.
    """
    dataset_columns = ["dataset", "dataset_label", "role", "n", "scale", "corruption", "severity"]
    runs = records.drop(columns=dataset_columns, errors="ignore")
    tables = {}
    for row in frames.list_rows(runs):
        view = row["record"]
        if row["experiment"] != "finetune":
            raise PaperlibError(
                f"{view.title} has no training history. Use load_records(config, 'finetune')."
            )
        if view.run not in tables:
            with open_arrays(view.source.path.with_name(schema.HISTORY_FILENAME)) as arrays:
                table = pd.DataFrame({"loss": arrays["loss"], "accuracy": arrays["accuracy"]})
            table["step"] = np.arange(1, len(table) + 1)
            table["epoch"] = table["step"] / view.run.training.steps_per_epoch
            tables[view.run] = row, table
    value_columns = ["loss", "accuracy", "step", "epoch"]
    return concatenate_tables(list(tables.values()), runs.columns, value_columns)


def select_views(
    records: pd.DataFrame, rule: Any, temperature_scaling: Any
) -> list[tuple[Row, RecordView]]:
    """Return each record under each mapping rule and scaling that it has, with those as columns."""
    rules = frames.check_choices("rule", rule, MAPPING_RULES)
    views = []
    for row in frames.list_rows(records):
        view: RecordView = row["record"]
        by_rule: list[tuple[Row, RecordView]] = [({}, view)]
        if view.space in MAPPING_RULES:
            by_rule = [({"rule": name}, replace(view, space=name)) for name in rules]
        elif view.kept_labels is not None:
            by_rule = [({"rule": HEAD}, view)]
        for options, plain in by_rule:
            for is_scaled in frames.to_list(temperature_scaling):
                selected = plain.find_scaled() if is_scaled else plain
                if selected:
                    views.append((row | options | {"temperature_scaling": is_scaled}, selected))
    return views


def concatenate_tables(
    tables: Sequence[tuple[Row, pd.DataFrame]],
    key_columns: Iterable[str],
    value_columns: Iterable[str],
) -> pd.DataFrame:
    """Concatenate `tables`, and repeat the `key_columns` of each for all its rows."""
    names = [name for name in dict.fromkeys(key_columns) if name not in _UNREPEATED_COLUMNS]
    if not tables:
        return frames.create_frame([], names, value_columns)
    keys = frames.create_frame([row for row, _ in tables], names)
    indexes = np.repeat(np.arange(len(tables)), [len(table) for _, table in tables])
    values = pd.concat([table for _, table in tables], ignore_index=True)
    return pd.concat([keys.take(indexes).reset_index(drop=True), values], axis="columns")
