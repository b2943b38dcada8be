"""Temperature-scaled columns, computed from the logits in a user's records."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from paperlib.catalog.datasets import ArrayDatasetSpec, DatasetSpec
from paperlib.catalog.labels import HEAD, get_label_space
from paperlib.errors import CorruptFileError
from paperlib.fileio import get_file_state, hash_value
from paperlib.stats import scores, temperature
from paperlib.store import schema
from paperlib.store.files import Columns, Record, read_record, write_record
from paperlib.store.store import Store, skip_corrupt_file

SCALED_COLUMNS = ("prediction", "log_odds", "nll", "brier")
CACHE_DIRECTORY = "scaled"  # in the store. It only saves time, and may be deleted
CACHE_VERSION = 2  # increment this with any change that moves a scaled column


def is_scaled(record: Record) -> bool:
    """Return whether `record` has the `scaled_*` columns."""
    return any("temperature" in names for names in record.column_names.values())


def load_scaled_records(
    store: Store, records: Sequence[Record], clean_dataset: DatasetSpec
) -> list[Record]:
    """Return those of one model's `records` that have scaled columns or can be given them.

    A record with logits gets them if the record of `clean_dataset` has logits too.
    """
    scaled_records = [record for record in records if is_scaled(record)]
    with_logits = [record for record in records if "logits" in record.array_names]
    clean = next((record for record in with_logits if record.key.dataset == clean_dataset), None)
    if clean:
        with skip_corrupt_file():
            scaled_records += _load_cached(clean, with_logits, store.directory / CACHE_DIRECTORY)
    return scaled_records


def compute_scaled_spaces(clean: Record, records: Sequence[Record]) -> Iterator[dict[str, Columns]]:
    """Yield the columns of each of `records`, with those after temperature scaling added.

    The temperature is fitted on `clean`, and never on the image that it is applied to: each half of
    `clean` gets the fit to the other half.
    """
    logits, labels = clean.load_array("logits"), clean.load_columns(names=["label"])["label"]
    dataset = clean.key.dataset
    # An array dataset's order cycles through its classes, so it is halved by whole cycles.
    cycle = dataset.class_count if isinstance(dataset, ArrayDatasetSpec) else 1
    fitted_temperature = temperature.fit_temperature(logits, labels)
    for record in records:
        if record.path == clean.path:
            temperatures = temperature.cross_fit_temperature(logits, labels, cycle)
        else:
            temperatures = np.full(record.key.image_count, fitted_temperature)
        yield _add_scaled_columns(record, temperatures)


def _add_scaled_columns(record: Record, temperatures: NDArray[np.float64]) -> dict[str, Columns]:
    logits = record.load_array("logits") / temperatures[:, None]
    spaces: dict[str, Columns] = {}
    for space, columns in record.load_spaces().items():
        restricted = logits
        if space != HEAD:
            restricted = scores.restrict_logits(logits, get_label_space(space).members)
        scaled = scores.compute_columns(restricted, columns["label"])
        columns |= {f"scaled_{name}": scaled[name] for name in SCALED_COLUMNS}
        spaces[space] = columns | {"temperature": temperatures.astype(np.float32)}
    return spaces


def _load_cached(clean: Record, records: Sequence[Record], cache_directory: Path) -> list[Record]:
    """Scaling 50,000 rows of logits takes seconds, so it is repeated only after a file changes."""
    states = [get_file_state(record.path) for record in (clean, *records)]
    directory = cache_directory / hash_value([CACHE_VERSION, states])[:16]
    paths = [directory / schema.get_record_filename(record.key) for record in records]
    keys = [record.key for record in records]
    with suppress(FileNotFoundError, CorruptFileError):
        return list(map(read_record, paths, keys))
    for path, record, spaces in zip(
        paths, records, compute_scaled_spaces(clean, records), strict=True
    ):
        write_record(path, record.key, record.provenance, record.load_ids(), spaces)
    return list(map(read_record, paths, keys))
