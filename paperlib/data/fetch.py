"""Listing the datasets and weights that are absent, and downloading them."""

from collections.abc import Iterable
from dataclasses import dataclass

from paperlib.catalog.datasets import ArrayDatasetSpec, DatasetSpec
from paperlib.catalog.models import ModelSpec
from paperlib.data import array_datasets, file_datasets, ilsvrc
from paperlib.data.directory import DataDirectory
from paperlib.data.download import download_archive, get_archive_path
from paperlib.errors import MissingInputError

BYTES_PER_PARAMETER = 4


@dataclass(frozen=True)
class MissingInput:
    """A dataset or a model's weights that is absent or incomplete."""

    spec: DatasetSpec | ModelSpec
    label: str
    download_bytes: int
    disk_bytes: int  # once it is unpacked
    manual_steps: str = ""  # what the user has to do, if it cannot be downloaded


def list_missing_inputs(
    datasets: Iterable[DatasetSpec], models: Iterable[ModelSpec], data: DataDirectory
) -> list[MissingInput]:
    """Return one entry per download that is needed. Datasets without a checksum are omitted.

    Only names and sizes are read. Content is verified when it is downloaded or used.
    """
    by_url: dict[str, MissingInput] = {}
    for dataset in dict.fromkeys(map(data.resolve_dataset, datasets)):
        if dataset.archive and dataset.archive.checksum and dataset.archive.url not in by_url:
            missing = _check_dataset(dataset, data)
            if missing:
                by_url[dataset.archive.url] = missing
    missing_inputs = list(by_url.values())
    for model in dict.fromkeys(models):
        if not data.find_weights(model):
            size = BYTES_PER_PARAMETER * model.parameter_count
            missing_inputs.append(MissingInput(model, f"{model.label} weights", size, size))
    return missing_inputs


def fetch_inputs(missing_inputs: Iterable[MissingInput], data: DataDirectory) -> list[str]:
    """Download each input, continuing after a failure. Return a message for each failure."""
    failures = []
    for missing in missing_inputs:
        if missing.manual_steps:
            failures.append(missing.manual_steps)
            continue
        print(f"Fetching {missing.label}", flush=True)
        try:
            _fetch_input(missing.spec, data)
        except MissingInputError as error:
            failures.append(f"{missing.label}: {error}")
    return failures


def _check_dataset(dataset: DatasetSpec, data: DataDirectory) -> MissingInput | None:
    assert dataset.archive
    size = dataset.archive.size or 0
    if isinstance(dataset, ArrayDatasetSpec):
        if array_datasets.is_complete(dataset, data.path):
            return None
        # One archive has both the training set and the test set, so it is listed by file name.
        return MissingInput(dataset, get_archive_path(dataset.archive, data.path).name, size, size)
    try:
        packed_files = file_datasets.find_packed_files(dataset, data.path)
        if packed_files:
            ilsvrc.check_archives(dataset, packed_files)
            return MissingInput(dataset, f"{dataset.label}, to unpack", 0, size)
        data.list_files(dataset)
    except MissingInputError as error:
        manual_steps = str(error) if dataset.archive.is_gated else ""
        return MissingInput(dataset, dataset.label, size, size, manual_steps)
    return None


def _fetch_input(spec: DatasetSpec | ModelSpec, data: DataDirectory) -> None:
    if isinstance(spec, ModelSpec):
        data.require_weights(spec)
        return
    assert spec.archive
    if isinstance(spec, ArrayDatasetSpec):  # it is read from its archive
        download_archive(spec.archive, get_archive_path(spec.archive, data.path))
        return
    if not spec.archive.is_gated:
        file_datasets.download_dataset(spec, data.path)
    data.list_files(spec)
