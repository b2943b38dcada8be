"""The inference loop, for every model and dataset."""

import logging
import math
import zipfile
from collections import deque
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from paperlib.catalog.preprocessing import Preprocessing
from paperlib.compute.classifier import Classifier
from paperlib.compute.device import Device
from paperlib.compute.pixel_cache import PixelCache
from paperlib.data.loader import ImageSource
from paperlib.errors import JobFailedError, warn_once
from paperlib.fileio import atomic_write, hash_file_cached, hash_value

type Arrays = dict[str, NDArray[np.float32]]  # each has a row for each image

CHUNK_SIZES = {"cuda": 512, "mps": 128, "cpu": 128}
logger = logging.getLogger(__name__)


def run_inference(
    classifier: Classifier,
    images: ImageSource,
    preprocessing: Preprocessing,
    progress_callback: Callable[[int], object] | None = None,
    *,
    resume_directory: Path | None = None,
    pixel_cache: PixelCache | None = None,
) -> Arrays:
    """Return the outputs of `classifier` for all of `images`.

    Chunks always start at the same images, so a resumed run has the same batches as an
    uninterrupted one, and bitwise identical logits.

    Args:
        classifier: The model and its device.
        images: Opened with `preprocessing`.
        preprocessing: Its normalization is applied on the device.
        progress_callback: Called with the number of images in each finished chunk.
        resume_directory: Holds the finished chunks of image files, for this model alone.
        pixel_cache: Shares decoded image files with the next model.
    """
    chunk_size = CHUNK_SIZES[classifier.device.kind]
    chunks = [slice(start, start + chunk_size) for start in range(0, len(images), chunk_size)]
    if images.paths is None:
        resume_directory = pixel_cache = None
    digests = _hash_chunks(images, chunks) if resume_directory or pixel_cache else []
    outputs: Arrays = {}

    def store_chunk(rows: slice, arrays: Arrays) -> None:
        for name, array in arrays.items():
            if name not in outputs:  # preallocated, since concatenation would double the memory
                outputs[name] = np.empty((len(images), *array.shape[1:]), np.float32)
            outputs[name][rows] = array
        if progress_callback:
            progress_callback(len(images.ids[rows]))

    pending = []
    for index, rows in enumerate(chunks):
        saved = resume_directory and _read_chunk(resume_directory / f"{digests[index]}.npz")
        if saved:
            store_chunk(rows, saved)
        else:
            pending.append(index)

    cache_keys = [(digest, preprocessing.geometry) for digest in digests]
    pixels = _iterate_pixels(images, classifier.device, pending, pixel_cache, cache_keys)
    with closing(pixels):
        results = iterate_outputs(classifier, pixels, preprocessing)
        for index, arrays in zip(pending, results, strict=True):
            check_finite(arrays, images.ids[chunks[index]], classifier.device.precision)
            if resume_directory:
                _write_chunk(resume_directory / f"{digests[index]}.npz", arrays)
            store_chunk(chunks[index], arrays)
    return outputs


def iterate_outputs(
    classifier: Classifier, chunks: Iterable[NDArray[np.uint8]], preprocessing: Preprocessing
) -> Iterator[Arrays]:
    """Yield the outputs for each chunk of shape (image_count, height, width, 3)."""
    max_pending_count = 1 if classifier.device.is_fast_cuda else 0  # keeps a GPU's queue full
    pending: deque[Callable[[], dict[str, torch.Tensor]]] = deque()

    def wait_for_oldest() -> Arrays:
        return {name: tensor.numpy() for name, tensor in pending.popleft()().items()}

    for chunk in chunks:
        pixels = torch.from_numpy(np.require(chunk, requirements="W")).permute(0, 3, 1, 2)
        pending.append(classifier.submit(pixels, preprocessing))
        if len(pending) > max_pending_count:
            yield wait_for_oldest()
    while pending:
        yield wait_for_oldest()


def check_finite(arrays: Arrays, ids: Sequence[object] | NDArray[np.str_], precision: str) -> None:
    """Raise a JobFailedError that names the first image with a non-finite output."""
    for name, array in arrays.items():
        invalid_rows = np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1))
        if len(invalid_rows):
            raise JobFailedError(
                f"The {name} values of {ids[int(invalid_rows[0])]} are not finite in {precision}. "
                "Check the weights, or in mixed precision set the precision to float32."
            )


def _hash_chunks(images: ImageSource, chunks: Sequence[slice]) -> list[str]:
    """Name chunks by their content, so that replacing one image recomputes one chunk."""
    digests = [hash_file_cached(path) for path in images.paths or ()]
    return [hash_value(digests[rows]) for rows in chunks]


def _iterate_pixels(
    images: ImageSource,
    device: Device,
    indices: Collection[int],
    cache: PixelCache | None,
    cache_keys: Sequence[Hashable],
) -> Generator[NDArray[np.uint8], None, None]:
    """Yield the chunks at `indices`: from `cache` if possible, and otherwise decoded."""
    chunk_size = CHUNK_SIZES[device.kind]
    uncached = {index for index in indices if not cache or cache_keys[index] not in cache}
    skipped = set(range(math.ceil(len(images) / chunk_size))) - uncached
    decoded = images.iter_chunks(chunk_size, skipped, use_processes=device.is_fast_cuda)
    for index in indices:
        if index in uncached:
            pixels = next(decoded)
            if cache:
                cache.write(cache_keys[index], pixels)
        elif cache and cache_keys[index] in cache:
            pixels = cache.read(cache_keys[index])
        else:  # the cache has been emptied to free disk space
            pixels = images.load(np.arange(len(images))[index * chunk_size :][:chunk_size])
        yield pixels


def _read_chunk(path: Path) -> Arrays | None:
    if not path.exists():
        return None
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return dict(arrays)
    except (zipfile.BadZipFile, EOFError, ValueError) as error:
        logger.warning("%s is corrupt (%s). Recomputing it.", path, error)
        return None


def _write_chunk(path: Path, arrays: Arrays) -> None:
    try:
        with atomic_write(path) as file:
            np.savez(file, allow_pickle=False, **arrays)
    except OSError as error:
        warn_once(
            f"Cannot write to {path.parent} ({error.strerror or error}). Inference continues, "
            "but would not resume after an interruption."
        )
