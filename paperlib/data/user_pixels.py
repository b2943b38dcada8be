"""The images of a user's fine-tuning task as memory-mapped arrays."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from paperlib.catalog.datasets import CIFAR_IMAGE_SIZE
from paperlib.catalog.preprocessing import Preprocessing
from paperlib.data.corruptions import corrupt_images
from paperlib.data.decoding import Pixels, decode_oriented_image, resize_and_crop
from paperlib.data.loader import ImageSource, map_in_threads
from paperlib.data.user_datasets import UserSplitSpec
from paperlib.data.user_split import UserImage, hash_pixels
from paperlib.errors import MissingInputError
from paperlib.progress import create_progress_bar


class UserPixelCache:
    """Decodes each selection of images once, to disk, so that memory does not grow with it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._pixels: dict[tuple[tuple[UserImage, ...], object], Pixels] = {}

    def open_images(
        self, dataset: UserSplitSpec, images: Sequence[UserImage], preprocessing: Preprocessing
    ) -> ImageSource:
        """Return `images` at the model's input size, or at 32 pixels if that is their size."""
        if dataset.corruption and dataset.severity:
            size = dataset.corruption_size
            clean = self._decode_images(images, _set_size(preprocessing, size))
            target = _set_size(preprocessing, size if size == CIFAR_IMAGE_SIZE else None)
            corrupted = corrupt_images(clean, dataset.corruption, dataset.severity, size)
            resized = (resize_and_crop(Image.fromarray(image), target) for image in corrupted)
            pixels = self._write_pixels(map(np.asarray, resized), len(images), target.crop)
        else:
            has_cifar_size = all(image.has_cifar_size for image in images)
            target = _set_size(preprocessing, CIFAR_IMAGE_SIZE if has_cifar_size else None)
            pixels = self._decode_images(images, target)
        class_labels = {name: label for label, name in enumerate(dataset.classes)}
        labels = np.array([class_labels.get(image.class_name, 0) for image in images], np.int64)
        return ImageSource(np.array([image.id for image in images]), labels, pixels)

    def _decode_images(self, images: Sequence[UserImage], preprocessing: Preprocessing) -> Pixels:
        key = tuple(images), preprocessing.geometry
        if key not in self._pixels:
            decoded = map_in_threads(partial(_load_unchanged_image, preprocessing), images)
            with create_progress_bar("Reading", len(images), "image") as progress_bar:
                progress_bar.iterable = decoded
                self._pixels[key] = self._write_pixels(
                    progress_bar, len(images), preprocessing.crop
                )
        return self._pixels[key]

    def _write_pixels(self, images: Iterable[Pixels], count: int, size: int) -> Pixels:
        """Map them from an unlinked file, which process termination cannot leave behind."""
        self.directory.mkdir(parents=True, exist_ok=True)
        required_bytes = count * size * size * 3
        free_bytes = shutil.disk_usage(self.directory).free
        if required_bytes > free_bytes:
            raise MissingInputError(
                f"{count:,} images at {size} pixels take {required_bytes / 1e9:.1f} GB, and "
                f"{self.directory} has {free_bytes / 1e9:.1f} GB free. Free some space, or use "
                "fewer images."
            )
        with tempfile.TemporaryFile(dir=self.directory) as file:
            file.writelines(image.tobytes() for image in images)
            file.flush()
            return np.memmap(file, np.uint8, "r", shape=(count, size, size, 3))


def _set_size(preprocessing: Preprocessing, size: int | None) -> Preprocessing:
    size = size or preprocessing.crop
    return replace(preprocessing, resize=size, crop=size)


def _load_unchanged_image(preprocessing: Preprocessing, image: UserImage) -> Pixels:
    decoded = decode_oriented_image(image.path)
    if hash_pixels(decoded) != image.id:
        raise MissingInputError(f"{image.path} changed during the run. Run the command again.")
    return np.asarray(resize_and_crop(decoded, preprocessing))
