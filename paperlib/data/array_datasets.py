"""CIFAR, CIFAR-C and SVHN: finding their files, and reading them in a fixed order."""

import hashlib
import io
import pickle
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from paperlib.catalog.datasets import CIFAR_IMAGE_SIZE, SEVERITIES, ArrayDatasetSpec
from paperlib.data.decoding import Pixels
from paperlib.data.download import get_archive_path, has_checksum
from paperlib.data.loader import ImageSource
from paperlib.errors import MissingInputError
from paperlib.fileio import cache_by_file_state, hash_value

type LabelledPixels = tuple[Pixels, NDArray[np.int64]]

# The subdirectories in which the Hugging Face copies keep their Parquet files.
PARQUET_DIRECTORIES = (".", "plain_text", "cifar100", "cropped_digits")
READ_ERRORS = (OSError, ValueError, KeyError, TypeError, EOFError)


def find_array_files(dataset: ArrayDatasetSpec, data_directory: Path) -> list[Path]:
    """Return the official archive, else its unpacked members, else Parquet files, else nothing."""
    if dataset.archive and get_archive_path(dataset.archive, data_directory).exists():
        return [get_archive_path(dataset.archive, data_directory)]
    members = [data_directory / member for member in dataset.members]
    if members and all(path.exists() for path in members):
        return members
    paths: list[Path] = []
    for name in PARQUET_DIRECTORIES:
        paths += (data_directory / dataset.directory / name).glob(f"{dataset.split}*.parquet")
    return sorted(paths)


def is_complete(dataset: ArrayDatasetSpec, data_directory: Path) -> bool:
    """Return whether file sizes and row counts match the dataset, without reading an image."""
    paths = find_array_files(dataset, data_directory)
    if not paths:
        return False
    if paths[0].suffix == ".parquet":
        from pyarrow import parquet

        try:
            return bool(sum(parquet.read_metadata(path).num_rows for path in paths) == dataset.size)
        except READ_ERRORS:
            return False
    if dataset.archive and paths == [get_archive_path(dataset.archive, data_directory)]:
        return dataset.archive.size in (None, paths[0].stat().st_size)
    return True


def read_arrays(
    dataset: ArrayDatasetSpec, data_directory: Path, cache_directory: Path
) -> ImageSource:
    """Return all of the dataset's images in `data_directory`, verified and in their fixed order."""
    paths = find_array_files(dataset, data_directory)
    if not paths:
        raise MissingInputError(f"{dataset.label} is not in {data_directory}.")
    archive = dataset.archive
    try:
        if archive and archive.checksum and paths == [get_archive_path(archive, data_directory)]:
            _verify_archive(paths[0], archive.checksum, cache_directory)
        pixels, labels = read_pixels_and_labels(dataset, paths)
    except (*READ_ERRORS, pickle.UnpicklingError, tarfile.TarError) as error:
        raise MissingInputError(
            f"{paths[0]} cannot be read as {dataset.label}: {error}. Move it out of the data "
            "directory, and the official file is downloaded."
        ) from error
    if dataset.corruption:  # it has only one distribution, so row numbers identify its images
        return ImageSource(np.char.mod("%05d", np.arange(len(labels))), labels, pixels)
    source = sort_by_hash(pixels, labels)
    if len(source) != dataset.size and hash_value(source.ids.tolist()) != dataset.partial_digest:
        raise MissingInputError(
            f"{paths[0]} has {len(source):,} images, but {dataset.label} has {dataset.size:,}, "
            "so it is incomplete or another dataset."
        )
    return source


def sort_by_hash(pixels: Pixels, labels: NDArray[np.int64]) -> ImageSource:
    """Order images by the rank of their SHA-256 within their class, and then by class.

    Every prefix is balanced over the classes, and depends on neither file format nor row order.
    """
    ids = np.array([hashlib.sha256(image.data).hexdigest()[:16] for image in pixels])
    by_class = np.lexsort((ids, labels))
    ranks = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    order = by_class[np.argsort(ranks, kind="stable")]
    return ImageSource(ids[order], labels[order], pixels[order])


def read_pixels_and_labels(dataset: ArrayDatasetSpec, paths: Sequence[Path]) -> LabelledPixels:
    """Return the content of `paths` in row order. An unlabelled dataset gets the label 0."""
    if dataset.corruption:
        pixels, labels = _read_corrupted(dataset, paths)
    elif paths[0].suffix == ".parquet":
        pixels, labels = _read_parquet(paths)
    elif paths[0].suffix == ".mat":
        pixels, labels = _read_matlab(paths[0])
    else:
        pixels, labels = _read_pickled_batches(dataset, paths)
    size = CIFAR_IMAGE_SIZE
    if pixels.shape[1:] != (size, size, 3) or pixels.dtype != np.uint8:
        raise ValueError(f"its images are not {size} by {size} pixels of 8-bit RGB")
    labels = labels.astype(np.int64) if dataset.is_labelled else np.zeros(len(labels), np.int64)
    if len(labels) != len(pixels) or not np.isin(labels, range(dataset.class_count)).all():
        raise ValueError(f"it does not label each image from 0 to {dataset.class_count - 1}")
    return pixels, labels


def _verify_archive(path: Path, checksum: str, cache_directory: Path) -> None:
    result = cache_by_file_state(
        {path.name: path}, cache_directory, lambda: str(has_checksum(path, checksum)), checksum
    )
    if result != "True":
        raise ValueError("its checksum is wrong")


def _read_parquet(paths: Sequence[Path]) -> LabelledPixels:
    from pyarrow import parquet

    table = parquet.read_table(list(paths))
    images = table["img" if "img" in table.column_names else "image"].to_pylist()
    labels = table["fine_label" if "fine_label" in table.column_names else "label"]
    pixels = [np.asarray(Image.open(io.BytesIO(image["bytes"])).convert("RGB")) for image in images]
    return np.stack(pixels), labels.to_numpy()


def _read_matlab(path: Path) -> LabelledPixels:
    from scipy.io import loadmat

    arrays = loadmat(path)
    return np.ascontiguousarray(arrays["X"].transpose(3, 0, 1, 2)), arrays["y"].ravel()


class _ArrayUnpickler(pickle.Unpickler):
    """Loads only NumPy arrays: CIFAR's batches are pickles, and unpacked ones have no checksum."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "numpy" or name not in ("_reconstruct", "ndarray", "dtype"):
            raise ValueError(f"it contains a {module}.{name}, but CIFAR contains only arrays")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def _read_pickled_batches(dataset: ArrayDatasetSpec, paths: Sequence[Path]) -> LabelledPixels:
    files = _iter_members(dataset, paths)
    batches = [_ArrayUnpickler(file, encoding="latin1").load() for file in files]
    pixels = np.concatenate([batch["data"] for batch in batches])
    pixels = pixels.reshape(-1, 3, CIFAR_IMAGE_SIZE, CIFAR_IMAGE_SIZE)
    labels = np.concatenate([batch.get("fine_labels", batch.get("labels")) for batch in batches])
    return np.ascontiguousarray(pixels.transpose(0, 2, 3, 1)), labels


def _iter_members(dataset: ArrayDatasetSpec, paths: Sequence[Path]) -> Iterator[IO[bytes]]:
    if paths[0].suffix != ".gz":
        for path in paths:
            yield io.BytesIO(path.read_bytes())
        return
    with tarfile.open(paths[0]) as tar:
        for member in tar:  # in the archive's order, since gzip cannot seek backwards
            file = tar.extractfile(member) if member.name in dataset.members else None
            if file:
                yield file


def _read_corrupted(dataset: ArrayDatasetSpec, paths: Sequence[Path]) -> LabelledPixels:
    """Each file of CIFAR-C concatenates the whole test set at each severity."""
    name, severity = dataset.corruption, dataset.severity
    if severity is None or severity not in SEVERITIES:
        raise ValueError(f"it has severities 1 to {len(SEVERITIES)}, and not {severity}")
    pixels = _map_array(paths[0], f"{dataset.directory}/{name}.npy")
    labels = _map_array(paths[0], f"{dataset.directory}/labels.npy")
    if not len(pixels) == len(labels) == len(SEVERITIES) * dataset.size:
        raise ValueError(f"{name}.npy and labels.npy do not have {dataset.size:,} rows a severity")
    rows = slice((severity - 1) * dataset.size, severity * dataset.size)
    return pixels[rows], labels[rows]


def _map_array(path: Path, member: str) -> NDArray[Any]:
    """Memory-map `member` inside the uncompressed tar `path`, or next to the unpacked `path`."""
    if path.suffix != ".tar":
        array: NDArray[Any] = np.load(path.with_name(Path(member).name), mmap_mode="r")
        return array
    with tarfile.open(path, "r:") as tar, path.open("rb") as file:
        file.seek(tar.getmember(member).offset_data)
        np.lib.format.read_magic(file)
        shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if is_fortran_order else "C")
