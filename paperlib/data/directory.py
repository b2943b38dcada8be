"""The data directory: the one entry point to every dataset and to pretrained weights."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from paperlib.catalog.datasets import (
    ArrayDatasetSpec,
    DatasetSlice,
    DatasetSpec,
    JointDatasetSpec,
    MappedDatasetSpec,
)
from paperlib.catalog.labels import NO_LABEL
from paperlib.catalog.models import ModelSpec
from paperlib.catalog.preprocessing import Preprocessing
from paperlib.data import array_datasets, file_datasets, weights
from paperlib.data.corruptions import corrupt_images
from paperlib.data.download import download_archive, get_archive_path
from paperlib.data.image_folder import select_subset
from paperlib.data.loader import ImageSource, open_files
from paperlib.data.user_datasets import UserDatasetSpec, UserSplitSpec
from paperlib.data.user_pixels import UserPixelCache
from paperlib.data.user_split import hash_user_images
from paperlib.errors import MissingInputError
from paperlib.fileio import cache_by_file_state, hash_files


class DataDirectory:
    """A view of the directory `path` that lists, reads and hashes each dataset once.

    `cache_directory` keeps the digests of unmodified files between processes.
    """

    def __init__(self, path: Path, cache_directory: Path) -> None:
        self.path = path
        self.cache_directory = cache_directory
        self._listings: dict[DatasetSpec, dict[str, Path]] = {}
        self._arrays: dict[tuple[str, str, int], ImageSource] = {}
        self._digests: dict[DatasetSlice, str] = {}
        self._user_pixels = UserPixelCache(cache_directory)

    def find_weights(self, model: ModelSpec) -> Path | None:
        """Return the weights file of `model`, or None if it is absent. Never uses the network."""
        return weights.find_weights(model, self.path)

    def require_weights(self, model: ModelSpec) -> Path:
        """Return the weights file of `model`, downloading it if it is absent."""
        return self.find_weights(model) or weights.download_weights(model, self.path)

    def hash_weights(self, path: Path) -> str:
        """Return the `weights_digest` of a weights file."""
        return hash_files({"weights": path}, self.cache_directory)

    def resolve_dataset(self, dataset: DatasetSpec) -> DatasetSpec:
        """Return the dataset whose files hold the images of `dataset`: itself or an ancestor."""
        if not dataset.parent:
            return dataset
        if dataset.images_per_class and file_datasets.find_image_directory(dataset, self.path):
            return dataset
        return self.resolve_dataset(dataset.parent)

    def has_dataset(self, dataset: DatasetSpec) -> bool:
        """Return whether the dataset's files exist, judging only by their names."""
        dataset = self.resolve_dataset(dataset)
        if isinstance(dataset, UserDatasetSpec | UserSplitSpec):
            return True
        if isinstance(dataset, JointDatasetSpec):
            return all(map(self.has_dataset, dataset.members))
        if isinstance(dataset, ArrayDatasetSpec):
            return bool(array_datasets.find_array_files(dataset, self.path))
        if dataset.parts:
            return all(map(self.has_dataset, dataset.parts))
        return bool(
            file_datasets.find_image_directory(dataset, self.path)
            or file_datasets.find_packed_files(dataset, self.path)
        )

    def hash_images(self, images: DatasetSlice) -> str | None:
        """Return the `images_digest` of `images`, or None if they are absent or incomplete.

        Nothing is downloaded or unpacked.
        """
        if images not in self._digests:
            try:
                digest = self._compute_digest(images)
            except MissingInputError:
                return None
            if not digest:
                return None
            self._digests[images] = digest
        return self._digests[images]

    def find_defect(self, dataset: DatasetSpec) -> str | None:
        """Return why the dataset's image directory is unusable, or None if usable or absent."""
        try:
            if file_datasets.find_image_directory(self.resolve_dataset(dataset), self.path):
                self.select_files(DatasetSlice(dataset, dataset.size))
        except MissingInputError as error:
            return str(error)
        return None

    def require_images(self, images: DatasetSlice, allow_download: bool = True) -> None:
        """Raise MissingInputError, with the remedy, unless `images` can be opened.

        ImageNet is unpacked if needed. With `allow_download`, an array dataset is downloaded.
        """
        dataset = self.resolve_dataset(images.dataset)
        if not isinstance(dataset, ArrayDatasetSpec):
            self.list_files(images.dataset)
            return
        if self.hash_images(images):
            return
        images = replace(images, dataset=dataset)
        try:
            self._read_arrays(images)
        except MissingInputError as error:
            archive = dataset.archive if allow_download else None
            if not archive or get_archive_path(archive, self.path).exists():
                raise
            print(error, flush=True)
            try:
                download_archive(archive, get_archive_path(archive, self.path))
            except MissingInputError as download_error:
                raise MissingInputError(f"{error} {download_error}") from download_error
            self._arrays.clear()
            self._read_arrays(images)

    def open_images(self, images: DatasetSlice, preprocessing: Preprocessing) -> ImageSource:
        """Return `images` resized and cropped, or at 32 pixels for the device to enlarge."""
        dataset = images.dataset
        if isinstance(dataset, UserSplitSpec):
            user_images = dataset.images[_get_rows(images)]
            return self._user_pixels.open_images(dataset, user_images, preprocessing)
        if isinstance(dataset, ArrayDatasetSpec):
            return self._read_arrays(images)
        files = self.select_files(images)
        if isinstance(dataset, MappedDatasetSpec):
            labels = dataset.mapping.get_labels(files)
            return open_files(files, preprocessing, False, labels, dataset.downscaled_size)
        return open_files(files, preprocessing, is_oriented=isinstance(dataset, UserDatasetSpec))

    def select_files(self, images: DatasetSlice) -> dict[str, Path]:
        """Return the files of a slice of a dataset of image files, by id and in id order."""
        return select_subset(self.list_files(images.dataset), images.count)

    def list_files(self, dataset: DatasetSpec) -> dict[str, Path]:
        """Return all files of a dataset of image files, by id and in id order."""
        if isinstance(dataset, UserDatasetSpec):
            return dataset.files
        if dataset not in self._listings:
            self._listings[dataset] = self._scan_dataset(dataset)
        return self._listings[dataset]

    def _scan_dataset(self, dataset: DatasetSpec) -> dict[str, Path]:
        if not dataset.parent or self.resolve_dataset(dataset) == dataset:
            return file_datasets.list_files(dataset, self.path)
        files = self.list_files(dataset.parent)
        if isinstance(dataset, MappedDatasetSpec):
            labels = dict(zip(files, dataset.mapping.get_labels(files), strict=True))
            return {name: path for name, path in files.items() if labels[name] != NO_LABEL}
        assert dataset.images_per_class
        return file_datasets.select_first_per_class(files, dataset.images_per_class)

    def _compute_digest(self, images: DatasetSlice) -> str:
        """Return the digest, or "" for absent images. Derived pixels have their origin's digest."""
        dataset = self.resolve_dataset(images.dataset)
        if isinstance(dataset, UserSplitSpec):
            return hash_user_images(dataset.images[_get_rows(images)])
        if isinstance(dataset, ArrayDatasetSpec):
            return self._hash_arrays(dataset, images.start, images.count)
        if not file_datasets.find_image_directory(dataset, self.path):
            return ""
        return hash_files(self.select_files(images), self.cache_directory)

    def _hash_arrays(self, dataset: ArrayDatasetSpec, start: int, count: int) -> str:
        def compute_digest() -> str:
            try:
                source = self._read_arrays(DatasetSlice(dataset, count, start))
            except MissingInputError:
                return ""
            assert source.labels is not None
            digest = hashlib.sha256(np.ascontiguousarray(source.pixels).data)
            digest.update(source.labels.astype("<i8").data)
            return digest.hexdigest()

        files = {path.name: path for path in array_datasets.find_array_files(dataset, self.path)}
        if not files:
            return ""
        cache_key = f"{dataset!r}[{start}:{start + count}]"
        return cache_by_file_state(files, self.cache_directory, compute_digest, cache_key)

    def _read_arrays(self, images: DatasetSlice) -> ImageSource:
        dataset = images.dataset
        assert isinstance(dataset, ArrayDatasetSpec)
        if dataset.parent:
            clean = self._read_arrays(replace(images, dataset=dataset.parent))
            if not (dataset.corruption and dataset.severity):
                return clean
            assert clean.pixels is not None
            corrupted = corrupt_images(clean.pixels, dataset.corruption, dataset.severity)
            return replace(clean, pixels=np.stack(list(corrupted)))
        key = dataset.directory, dataset.split, dataset.size  # held-out images share their entry
        source = None if dataset.corruption else self._arrays.get(key)
        if source is None:
            source = array_datasets.read_arrays(dataset, self.path, self.cache_directory)
            if not dataset.corruption:
                self._arrays[key] = source
        rows = _get_rows(images)
        if len(source) < rows.stop:
            raise MissingInputError(
                f"{array_datasets.find_array_files(dataset, self.path)[0]} has only "
                f"{len(source):,} of the {dataset.size:,} images of {dataset.label}, and this run "
                f"needs {rows.stop:,}."
            )
        assert source.labels is not None
        assert source.pixels is not None
        return ImageSource(source.ids[rows], source.labels[rows], source.pixels[rows])


def _get_rows(images: DatasetSlice) -> slice:
    return slice(images.start, images.start + images.count)
