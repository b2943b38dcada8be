"""Lazy views of per-image columns, and their alignment on shared images."""

import hashlib
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from paperlib.catalog.datasets import DatasetSpec
from paperlib.catalog.labels import HEAD
from paperlib.catalog.training import RunSpec
from paperlib.errors import PaperlibError, UnpairedError
from paperlib.fileio import get_file_state
from paperlib.stats.bootstrap import RESAMPLE_COUNT
from paperlib.store.files import Record

type Columns = dict[str, NDArray[Any]]

SCALED_PREFIX = "scaled_"


@dataclass(frozen=True, eq=False)
class MemoryRecord:
    """Per-image columns that are not in the store, with the reading interface of `Record`."""

    columns: Mapping[str, NDArray[Any]]
    ids: NDArray[np.str_]
    dataset_name: str
    images_digest: str | None
    uid: str = field(default_factory=lambda: uuid.uuid4().hex)

    @cached_property
    def ids_digest(self) -> str:
        return hashlib.sha256(self.ids.dtype.str.encode() + self.ids.tobytes()).hexdigest()

    @property
    def column_names(self) -> Mapping[str, tuple[str, ...]]:
        return {HEAD: tuple(self.columns)}

    def load_ids(self) -> NDArray[np.str_]:
        return self.ids

    def load_columns(self, _space: str, names: Iterable[str]) -> Columns:
        return {name: self.columns[name] for name in names}


@dataclass(frozen=True, eq=False, repr=False)
class RecordView:
    """Some rows of one label space of a record. A frame's `record` column holds these.

    Attributes:
        source: The stored or in-memory record.
        space: The label space.
        title: Its name in messages.
        dataset: The catalog's dataset, or None in memory.
        run: The fine-tuning run that produced the weights, if any.
        selection: The row indexes as int32 bytes, which are hashable, or None for all rows.
        kept_labels: The classes whose images are scored, or None for every labelled image.
        is_scaled: Whether the temperature-scaled columns replace the plain ones.
        find_scaled_source: Returns the record with the temperature-scaled columns, or None.
        resample_count: The default number of bootstrap resamples.
    """

    source: Record | MemoryRecord
    space: str
    title: str
    dataset: DatasetSpec | None = None
    run: RunSpec | None = None
    selection: bytes | None = None
    kept_labels: tuple[int, ...] | None = None
    is_scaled: bool = False
    find_scaled_source: Callable[[], Record | None] | None = None
    resample_count: int = RESAMPLE_COUNT

    def __repr__(self) -> str:
        return f"<record of {self.title}>"

    @cached_property
    def cache_key(self) -> str:
        """A digest that is equal for views of the same values."""
        source = self.source
        if isinstance(source, Record):
            origin = f"{source.path}{get_file_state(source.path)}"
        else:
            origin = source.uid
        description = repr((origin, self.space, self.kept_labels, self.is_scaled, self.image_count))
        return hashlib.sha256(description.encode() + (self.selection or b"")).hexdigest()

    @property
    def indexes(self) -> NDArray[np.int32] | slice:
        return slice(None) if self.selection is None else np.frombuffer(self.selection, np.int32)

    @property
    def image_count(self) -> int:
        if self.selection is not None:
            return len(np.frombuffer(self.selection, np.int32))
        source = self.source
        return source.key.image_count if isinstance(source, Record) else len(source.ids)

    @property
    def column_names(self) -> tuple[str, ...]:
        names = self.source.column_names[self.space]
        return tuple(name for name in names if not name.startswith(SCALED_PREFIX))

    def load_ids(self) -> NDArray[np.str_]:
        """Return the image ids, of shape (image_count,)."""
        return self.source.load_ids()[self.indexes]

    def load_columns(self, names: Iterable[str] | None = None) -> Columns:
        """Return the columns `names`, or all, each of shape (image_count,)."""
        available = self.source.column_names[self.space]
        stored_names = {}
        for name in self.column_names if names is None else names:
            has_scaled = self.is_scaled and SCALED_PREFIX + name in available
            stored_names[name] = SCALED_PREFIX + name if has_scaled else name
            if stored_names[name] not in available:
                raise PaperlibError(
                    f"The predictions of {self.title} have no column {name!r}, only "
                    f"{', '.join(self.column_names)}. Select a metric or score that uses those."
                )
        stored = self.source.load_columns(self.space, stored_names.values())
        return {name: stored[source][self.indexes] for name, source in stored_names.items()}

    def find_scored_rows(self, labels: NDArray[Any]) -> NDArray[np.bool_]:
        """Return the mask of the images whose label is in the label space."""
        return labels >= 0 if self.kept_labels is None else np.isin(labels, self.kept_labels)

    def load_scored_columns(self, names: Iterable[str]) -> Columns:
        """Return `label` and the columns `names` of the images in `find_scored_rows`."""
        columns = self.load_columns(dict.fromkeys(["label", *names]))
        mask = self.find_scored_rows(columns["label"])
        return columns if mask.all() else {name: column[mask] for name, column in columns.items()}

    def select_rows(self, rows: NDArray[Any] | slice) -> "RecordView":
        """Return the view of `rows`, which index this view."""
        current = self.indexes
        if isinstance(current, slice):
            current = np.arange(self.image_count, dtype=np.int32)
        selected = current[rows]
        if np.array_equal(selected, current):
            return self
        return replace(self, selection=selected.tobytes())

    def find_scaled(self) -> "RecordView | None":
        """Return this view after temperature scaling, or None if no temperature can be fitted."""
        source: Record | MemoryRecord | None = self.source
        if self.find_scaled_source:
            source = self.find_scaled_source()
        if not source or f"{SCALED_PREFIX}log_odds" not in source.column_names[self.space]:
            return None
        return replace(self, source=source, is_scaled=True)


def align_ids(ids: NDArray[np.str_], shared_ids: NDArray[np.str_]) -> NDArray[np.intp]:
    """Return the index in `ids` of each of `shared_ids`, or -1 where it is absent.

    CIFAR ids hash the pixels, so an id may repeat. Repetitions are matched in their order.
    """
    if np.array_equal(ids[: len(shared_ids)], shared_ids):
        return np.arange(len(shared_ids))

    def number_repetitions(values: NDArray[np.str_]) -> pd.MultiIndex:
        repetitions = pd.Series(values).groupby(values, sort=False).cumcount()
        return pd.MultiIndex.from_arrays([values, repetitions])

    return np.asarray(number_repetitions(ids).get_indexer(number_repetitions(shared_ids)))


def align_views(views: Sequence[RecordView]) -> list[RecordView]:
    """Restrict `views` to the images of the smallest, in its order.

    A dataset's subsets are nested, so the smallest holds the images that all have.

    Raises:
        UnpairedError: If a view lacks one of those images, or is of another copy of the dataset.
    """
    _check_copies(views)
    distinct = {(view.source.ids_digest, view.selection): view for view in views}
    if len(distinct) == 1:
        return list(views)
    smallest = min(views, key=lambda view: view.image_count)
    shared_ids = _load_pairing_ids(smallest)
    rows = {}
    for key, view in distinct.items():
        rows[key] = align_ids(_load_pairing_ids(view), shared_ids)
        if (rows[key] < 0).any():
            raise UnpairedError(
                f"{smallest.title} and {view.title} cover different images: the second lacks "
                f"{str(shared_ids[rows[key].argmin()])!r}. Evaluate both on the same images."
            )
    return [view.select_rows(rows[view.source.ids_digest, view.selection]) for view in views]


def _load_pairing_ids(view: RecordView) -> NDArray[np.str_]:
    ids = view.load_ids()
    if view.dataset and view.dataset.variant:
        # ImageNet-9 names a mixed image `fg_<foreground>_bg_<background>.JPEG`.
        return np.asarray(np.char.partition(ids, "_bg_")[:, 0])
    return ids


def _check_copies(views: Sequence[RecordView]) -> None:
    first_seen: dict[tuple[str, int], tuple[str, RecordView]] = {}
    for view in views:
        source = view.source
        digest: str | None
        if isinstance(source, Record):
            images = source.key.dataset.name, source.key.image_count
            digest = source.provenance.images_digest
        else:
            images, digest = (source.dataset_name, len(source.ids)), source.images_digest
        if not digest:
            continue
        expected_digest, first = first_seen.setdefault(images, (digest, view))
        if digest != expected_digest:
            raise UnpairedError(
                f"{first.title} and {view.title} used different copies of the dataset. "
                "Evaluate both on the same files."
            )
