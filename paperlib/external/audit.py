"""One model's predictions, next to the stored records of the study's models."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import yaml
from PIL import Image
from pydantic import BeforeValidator, Field, model_validator

from paperlib import analysis, jobs
from paperlib.catalog.datasets import ArrayDatasetSpec, DatasetSpec
from paperlib.catalog.labels import NO_LABEL, get_class_description, get_label_space
from paperlib.catalog.preprocessing import MODE_LABELS
from paperlib.config import SCALES, AnyCase, Config
from paperlib.data.image_folder import select_subset
from paperlib.errors import PaperlibError
from paperlib.external import evaluation, formats
from paperlib.external.images import Images, find_dataset
from paperlib.external.predictions import Predictions
from paperlib.external.scoring import Scoring, ScoringOptions, score_predictions
from paperlib.fileio import hash_files, hash_value
from paperlib.paths import PARAMS
from paperlib.store.files import Record
from paperlib.store.items import RecordKey
from paperlib.store.store import Store, open_store

REPORTS_DIRECTORY = Path("_build/audits")

Text = Annotated[str, BeforeValidator(str)]  # papermill passes a directory called 2024 as a number


class AuditConfig(Config):
    """The parameters of the audit notebook. Unlike a chapter's, `images` is not a count."""

    DEFAULTS_DIRECTORIES: ClassVar[tuple[str, ...]] = ()

    scale: Annotated[Literal["paper", "quick", "smoke"], AnyCase] = "quick"
    draws: Annotated[int, Field(ge=100, le=20_000)] = 2000
    model: Text = "resnet50"  # type: ignore[assignment]
    checkpoint: Text | None = None
    predictions: Text | None = None
    images: Text | None = None  # type: ignore[assignment]
    classes: Text | None = None
    ood: Text | None = None
    against: Text | None = None
    against_checkpoint: Text | None = None
    temperature_from: Text | None = None
    preprocessing: Annotated[Literal["native", "paper"], AnyCase] = "native"
    mean: Text | None = None
    std: Text | None = None
    image_size: int | None = None
    ema: bool | None = None
    trust_class_order: bool = False
    limit: Annotated[int, Field(ge=1)] | None = None
    report: Annotated[
        Annotated[str, Field(pattern=r"(?i)\.html?$|^none$")] | None,
        Field(description="a path that ends in .html, or 'none'"),
    ] = None

    @model_validator(mode="before")
    @classmethod
    def _select_example(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """Without images or predictions, audit the example, whose records are shipped."""
        scale = str(arguments.get("scale")).strip().lower()
        if scale in SCALES:  # `-f params/<scale>.yml` passes the chapters' image count
            scale_file = yaml.safe_load((PARAMS / f"{scale}.yml").read_bytes())
            if scale_file.items() <= arguments.items():
                arguments = arguments | {"images": None}
        if arguments.get("images") is not None or arguments.get("predictions") is not None:
            return arguments
        example = {"images": "imagenet_val", "ood": arguments.get("ood", "caltech101_ood")}
        if scale == "smoke":
            example = {"model": "smoke_vit", "images": "smoke_clean", "ood": "smoke_outliers"}
        return arguments | example

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        for name in ("limit", "checkpoint", "mean", "std", "image_size", "ema"):
            if self.predictions and getattr(self, name) is not None:
                raise PaperlibError(f"Parameter {name} cannot change saved predictions. Remove it.")
        if self.against_checkpoint and not self.has_model_baseline:
            raise PaperlibError("against_checkpoint needs its architecture's name in `against`.")
        if self.has_model_baseline and not self.images:
            raise PaperlibError(f"{self.against} needs images. Add `-p images DIRECTORY`.")
        return self

    @property
    def has_model_baseline(self) -> bool:
        """Whether `against` names a model, and not a file of predictions."""
        return bool(self.against and Path(self.against).suffix.lower() not in formats.READERS)

    @property
    def report_path(self) -> Path | None:
        """The HTML file to write, or None."""
        if self.report:
            return None if self.report.lower() == "none" else Path(self.report).expanduser()
        names = filter(None, [self.predictions or self.model, self.images, self.against])
        stem = re.sub(r"[^\w.-]", "_", "-".join(Path(name).name for name in names))
        return REPORTS_DIRECTORY / f"{stem[:100]}-{hash_value(self.model_dump())[:8]}.html"


@dataclass(frozen=True)
class Audit:
    """The result of `run_audit`."""

    config: AuditConfig
    scoring: Scoring
    images: Images | None  # None if they are not on this machine

    @property
    def predictions(self) -> Predictions:
        """The audited model's predictions."""
        return self.scoring.sides[0]

    def get_records(self, with_outliers: bool = False) -> pd.DataFrame:
        """Return the predictions of the model and of any baseline as a frame of records.

        Args:
            with_outliers: Whether to return the OOD images and their in-distribution counterpart,
                instead of the labelled images.

        Returns:
            A frame for the functions of `analysis`, with a row for each model and role.
        """
        records = []
        for side in self.scoring.sides:
            parts = {"clean": side}
            if with_outliers and side.outliers:
                parts = {"clean": side.inliers or side, "ood": side.outliers}
            for role, part in parts.items():
                records.append(
                    analysis.create_record(part.columns, model=side.name, dataset=role, role=role)
                )
        return pd.concat(records, ignore_index=True)

    def list_mistakes(self) -> pd.DataFrame:
        """Return the `id`, `label`, `prediction` and `confidence` of each misclassified image.

        The most confident comes first.
        """
        columns = self.predictions.columns
        rows = np.flatnonzero(columns["prediction"] != columns["label"])
        rows = rows[np.argsort(-columns["log_odds"][rows], kind="stable")]
        mistakes = self.predictions.to_frame().iloc[rows].astype({"label": str, "prediction": str})
        for name in ("label", "prediction"):
            descriptions = {value: get_class_description(value) for value in set(mistakes[name])}
            mistakes[name] = mistakes[name].map(descriptions)
        return mistakes

    def load_images(self, ids: "pd.Series[Any]") -> list[Image.Image]:
        """Decode some of the labelled images.

        Args:
            ids: Their ids, as in `list_mistakes`.

        Returns:
            The images, or an empty list if any is not on this machine.
        """
        if not (self.images and self.predictions.ids is not None):
            return []
        if not set(ids) <= set(self.images.ids or ()):
            return []
        return [self.images.load_image(image_id) for image_id in ids]

    def load_peers(self) -> pd.DataFrame:
        """Return the audited model and each stored model of the study, on the same images.

        Returns:
            A frame of records. The first is the audited model's, and is the only
            row unless the images are a dataset of the study, by name or as an exact copy.
        """
        ids = self.predictions.ids
        peers = {f"\N{BLACK STAR} {self.predictions.name}": self.predictions.columns}
        records = self._find_study_records()
        if ids is not None:
            for _, row in analysis.select_images(records, ids).iterrows():
                if row["n"] == len(ids):
                    name = f"{row['model_label']}, {MODE_LABELS[row['preprocessing']]}"
                    peers[name] = row["record"].load_columns()
        frames = [analysis.create_record(peers[name], ids, model=name) for name in peers]
        return pd.concat(frames, ignore_index=True)

    def load_published(self) -> pd.DataFrame:
        """Return the paper's accuracy and ECE on these images, if they are a whole dataset."""
        dataset = find_dataset(self.config.images)
        names = [dataset.name] if dataset else self._find_study_records()["dataset"]
        cells = analysis.load_published()
        is_selected = (
            (cells["experiment"] == "imagenet")
            & cells["dataset"].isin(names)
            & cells["metric"].isin(["accuracy", "ece"])
            & (cells["n"] == len(self.predictions))
        )
        return cells[is_selected]

    def _find_study_records(self) -> pd.DataFrame:
        records = analysis.load_records(self.config).query("role != 'ood' and not is_alias")
        if dataset := find_dataset(self.config.images):
            return records[records["dataset"] == dataset.name]
        if not (self.images and self.predictions.classes):
            return records.iloc[:0]
        records = records[records["n"] == len(self.images.files)]
        if records.empty:
            return records
        digest = hash_files(self.images.files, open_store(self.config.catalog).data.cache_directory)
        is_copy = [
            view.source.provenance.images_digest == digest
            and get_label_space(view.space).names == self.predictions.classes
            for view in records["record"]
        ]
        return records[is_copy]


def run_audit(config: AuditConfig) -> Audit:
    """Run or load the model and any baseline, and score them.

    A dataset of the study that is not on this machine is audited from the stored records.

    Args:
        config: The result of `load_config(AuditConfig, ...)`.

    Returns:
        The predictions with their metrics, and access to the images.
    """
    store = open_store(config.catalog)
    options = ScoringOptions(config.bins, trust_class_order=config.trust_class_order)
    if config.catalog.is_smoke and config.compute:
        jobs.prepare_smoke_data(store)
    dataset, inputs = find_dataset(config.images), None
    is_absent = dataset and not store.data.has_dataset(dataset)
    is_downloadable = isinstance(dataset, ArrayDatasetSpec)
    if config.images and config.compute and (is_downloadable or not is_absent):
        ood = None if config.predictions else config.ood
        inputs = evaluation.open_inputs(config.images, ood, config.classes, config.limit, store)

    def predict(model: str, **model_options: Any) -> Predictions:
        if not inputs:
            is_stored = all(value is None for value in model_options.values())
            return _load_stored_predictions(model if is_stored else None, config, store)
        inputs.require_labels()
        shared = config.model_dump(include={"preprocessing", "precision", "trust_class_order"})
        return evaluation.run_model(model, inputs, **shared, **model_options)

    against: Any = config.against
    if against and not config.has_model_baseline:
        against = formats.load_predictions(against, "against")  # before any inference
    own_options = config.model_dump(include={"checkpoint", "mean", "std", "image_size", "ema"})
    candidate = config.predictions or predict(config.model, **own_options)
    if config.has_model_baseline:
        against = predict(against, checkpoint=config.against_checkpoint)
    scoring = score_predictions(
        candidate,
        ood=config.ood if config.predictions else None,
        against=[] if against is None else [against],
        temperature_from=config.temperature_from,
        options=options,
    )
    return Audit(config, scoring, inputs.images if inputs else None)


def _load_stored_predictions(name: str | None, config: AuditConfig, store: Store) -> Predictions:
    record = _find_record(name, config.images, config, store)
    dataset, provenance = record.key.dataset, record.provenance
    predictions = _convert_record(record, dataset.spaces[0], config.limit)
    about = {
        "weights": record.key.model.checkpoint,
        "preprocessing": config.preprocessing,
        "device": f"{provenance.device}, {provenance.precision} (stored)",
        "images": _describe_images(dataset, predictions),
    }
    if config.predictions or not config.ood:
        return replace(predictions, about=about)
    outlier_record = _find_record(name, config.ood, config, store)
    space = outlier_record.key.dataset.spaces[0]
    if space not in record.column_names:
        raise PaperlibError(
            f"The records of {config.images} and {config.ood} differ in their classes. Give an OOD "
            "dataset that the chapters pair with these images."
        )
    inliers = _convert_record(record, space, config.limit)
    inliers = inliers.select_rows(inliers.labels != NO_LABEL)
    outliers = _convert_record(outlier_record, space, config.limit)
    about["outliers"] = _describe_images(outlier_record.key.dataset, outliers)
    return replace(predictions, outliers=outliers, inliers=inliers, about=about)


def _find_record(name: str | None, images: str | None, config: AuditConfig, store: Store) -> Record:
    model, dataset = store.list_models().get(str(name).lower()), find_dataset(images)
    if model and dataset:
        key = RecordKey.for_pretrained(model, dataset, config.preprocessing)
        if record := store.find_largest_record(key):
            return record
    raise PaperlibError(
        f"No record of this model on {images} is stored, and compute is false or the images are "
        "not in the data directory. Give images that are here, with `-p images DIRECTORY`."
    )


def _convert_record(record: Record, space: str, limit: int | None) -> Predictions:
    ids = record.load_ids()
    subset = select_subset(dict.fromkeys(ids.tolist(), Path()), limit or len(ids))
    columns, classes = record.load_columns(space), get_label_space(space).names
    predictions = Predictions(record.key.model.label, columns, ids=ids, classes=classes)
    return predictions.select_rows(np.isin(ids, list(subset)))


def _describe_images(dataset: DatasetSpec, predictions: Predictions) -> str:
    return Images(dataset.label, dataset.size, None, dataset).describe(len(predictions))
