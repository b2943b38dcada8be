"""A torch Dataset or DataLoader as a source of images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from paperlib.catalog.labels import NO_LABEL
from paperlib.data.image_folder import normalize_filename, select_subset
from paperlib.errors import PaperlibError

IMAGE_KEYS = ("pixel_values", "image", "img")
LABEL_KEYS = ("label", "labels", "target")


@dataclass(frozen=True)
class TorchImages:
    """The samples of a dataset, each once and in index order."""

    title: str
    total_count: int | None  # before any limit. None for an IterableDataset
    ids: list[str] | None
    class_names: tuple[str, ...]  # of the dataset's labels, if it names them
    source: Any  # yields samples, or batches of them if `is_batched`
    is_batched: bool

    def iter_samples(self) -> Iterator[tuple[Any, int]]:
        """Yield each image, as the dataset returns it, with its label or NO_LABEL."""
        for item in self.source:
            images, labels = _split_item(item, self.title)
            if not self.is_batched:
                yield images, _parse_label(labels, self.title)
                continue
            for index, image in enumerate(images):
                yield image, _parse_label(None if labels is None else labels[index], self.title)


def open_torch_images(source: Any, limit: int | None) -> TorchImages:
    """Open a Dataset or a DataLoader.

    A DataLoader keeps its workers, its collate function and the samples that its sampler selects.
    Its shuffling and `drop_last` are ignored, so that every model gets the same rows.
    """
    loader = source if isinstance(source, DataLoader) else None
    dataset: Any = source.dataset if isinstance(source, DataLoader) else source
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not (isinstance(dataset, Dataset) or hasattr(dataset, "features") or loader is not None):
        raise PaperlibError(
            f"The images are a {type(source).__name__}. Give a dataset's name, a directory, or a "
            "torch Dataset or DataLoader, such as TensorDataset(images, labels)."
        )
    title = f"your {type(dataset).__name__}"
    batch_size = None if loader is None else loader.batch_size
    is_batched = loader is not None and loader.batch_sampler is not None
    options = {}
    if loader is not None:
        names = ("num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context")
        options = {name: getattr(loader, name) for name in names}
    if isinstance(dataset, IterableDataset) or not is_indexed:
        if limit:
            raise PaperlibError(f"{title} has no index, so it has no seeded subset. Remove limit.")
        items = dataset if loader is None else DataLoader(dataset, batch_size, **options)
        return TorchImages(title, None, None, _get_class_names(dataset), items, is_batched)

    indexes = range(len(dataset)) if loader is None else _list_sampled_indexes(loader)
    indexes_by_id: dict[str, Any] = dict(zip(_list_ids(dataset, indexes), indexes, strict=True))
    if not indexes_by_id:
        raise PaperlibError(f"{title} is empty. Give a dataset with at least one image.")
    selected: dict[str, Any] = select_subset(indexes_by_id, limit or len(indexes_by_id))
    items = _IndexedItems(dataset, list(selected.values()))
    if loader is not None:
        if loader.batch_sampler is not None and not batch_size:
            batch_size = len(next(iter(loader.batch_sampler)))
        items = DataLoader(dataset, batch_size, sampler=list(selected.values()), **options)
    class_names = _get_class_names(dataset)
    return TorchImages(title, len(indexes_by_id), list(selected), class_names, items, is_batched)


@dataclass(frozen=True)
class _IndexedItems:
    dataset: Any
    indexes: list[int]

    def __iter__(self) -> Iterator[Any]:
        return (self.dataset[index] for index in self.indexes)


def _list_sampled_indexes(loader: DataLoader[Any]) -> list[int]:
    has_own_batches = loader.batch_size is None and loader.batch_sampler is not None
    with torch.random.fork_rng(devices=[]):  # a shuffling sampler draws from the global generator
        indexes = chain(*loader.batch_sampler or ()) if has_own_batches else loader.sampler
        return sorted(set(map(int, indexes)))


def _list_ids(dataset: Any, indexes: Sequence[int]) -> list[str]:
    """Return the ids that `predict` gives the same files in a directory, or else the indexes."""
    if isinstance(dataset, Subset):
        return _list_ids(dataset.dataset, [int(dataset.indices[index]) for index in indexes])
    if any(base.__name__ == "DatasetFolder" for base in type(dataset).__mro__):
        paths = [Path(dataset.samples[index][0]) for index in indexes]
        if all(path.is_relative_to(dataset.root) for path in paths):
            return [normalize_filename(path.relative_to(dataset.root).as_posix()) for path in paths]
    return [str(index) for index in indexes]


def _get_class_names(dataset: Any) -> tuple[str, ...]:
    if isinstance(dataset, Subset):
        return _get_class_names(dataset.dataset)
    if getattr(dataset, "target_transform", None):  # the labels no longer index the names
        return ()
    names = getattr(dataset, "wnids", None) or getattr(dataset, "classes", ())
    is_text = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return tuple(map(normalize_filename, names)) if is_text else ()


def _split_item(item: Any, title: str) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        keys = [key for key in IMAGE_KEYS if key in item]
        if not keys:
            raise PaperlibError(
                f"The samples of {title} have the keys {', '.join(map(str, item))}. Put the image "
                f"under one of {', '.join(IMAGE_KEYS)}."
            )
        return item[keys[0]], next((item[key] for key in LABEL_KEYS if key in item), None)
    if isinstance(item, list | tuple):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _parse_label(label: Any, title: str) -> int:
    if label is None:
        return NO_LABEL
    value = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if not (isinstance(value, int | float) and float(value).is_integer() and value >= NO_LABEL):
        raise PaperlibError(
            f"{title} has the label {str(value)[:40]}. Give each image one class index from 0."
        )
    return int(value)
