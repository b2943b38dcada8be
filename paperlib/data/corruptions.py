"""Six corruptions of CIFAR-C and ImageNet-C (Hendrycks and Dietterich, 2019), as functions."""

import io
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from paperlib.catalog.datasets import CIFAR_IMAGE_SIZE, REGENERATED_SEVERITIES
from paperlib.data.decoding import Pixels

type UnitImage = NDArray[np.float64]  # (height, width, 3), with values from 0 to 1

PHOTO_SIZE = 224
# Each corruption's parameter at REGENERATED_SEVERITIES, by image size: CIFAR-C's and ImageNet-C's.
PARAMETERS: dict[str, dict[int, tuple[float, ...]]] = {
    "gaussian_noise": {CIFAR_IMAGE_SIZE: (0.04, 0.08, 0.1), PHOTO_SIZE: (0.08, 0.18, 0.38)},
    "gaussian_blur": {CIFAR_IMAGE_SIZE: (0.4, 0.7, 1.0), PHOTO_SIZE: (1, 3, 6)},
    "brightness": {CIFAR_IMAGE_SIZE: (0.05, 0.15, 0.3), PHOTO_SIZE: (0.1, 0.3, 0.5)},
    "contrast": {CIFAR_IMAGE_SIZE: (0.75, 0.4, 0.15), PHOTO_SIZE: (0.4, 0.2, 0.05)},
    "pixelate": {CIFAR_IMAGE_SIZE: (0.95, 0.85, 0.65), PHOTO_SIZE: (0.6, 0.4, 0.25)},
    "jpeg_compression": {CIFAR_IMAGE_SIZE: (80, 58, 40), PHOTO_SIZE: (25, 15, 7)},
}


def corrupt_images(
    images: Iterable[Pixels], corruption: str, severity: int, image_size: int = CIFAR_IMAGE_SIZE
) -> Iterator[Pixels]:
    """Yield each image corrupted, with the parameter for `image_size`, which is 32 or 224.

    Noise is sampled image by image, so an image's result does not depend on the images after it.
    """
    parameter = PARAMETERS[corruption][image_size][REGENERATED_SEVERITIES.index(severity)]
    generator = np.random.default_rng(severity)
    for image in images:
        yield _quantize_image(_FUNCTIONS[corruption](image / 255, parameter, generator))


def _add_noise(image: UnitImage, deviation: float, generator: Generator) -> UnitImage:
    return image + generator.normal(0, deviation, image.shape)


def _blur_image(image: UnitImage, sigma: float, _: Generator) -> UnitImage:
    from scipy.ndimage import gaussian_filter

    return np.asarray(gaussian_filter(image, (sigma, sigma, 0), mode="nearest"))


def _increase_brightness(image: UnitImage, increment: float, _: Generator) -> UnitImage:
    """Increase HSV's value, which is the largest channel, and keep hue and saturation."""
    value = image.max(axis=2, keepdims=True)
    colour = np.divide(image, value, out=np.ones_like(image), where=value > 0)
    return np.asarray(colour * np.minimum(value + increment, 1))


def _reduce_contrast(image: UnitImage, factor: float, _: Generator) -> UnitImage:
    means: UnitImage = image.mean(axis=(0, 1))
    return means + factor * (image - means)


def _pixelate_image(image: UnitImage, factor: float, _: Generator) -> UnitImage:
    size, reduced_size = len(image), int(len(image) * factor)
    reduced = Image.fromarray(_quantize_image(image)).resize(
        (reduced_size, reduced_size), Image.Resampling.BOX
    )
    return np.asarray(reduced.resize((size, size), Image.Resampling.BOX), np.float64) / 255


def _compress_jpeg(image: UnitImage, quality: float, _: Generator) -> UnitImage:
    file = io.BytesIO()
    Image.fromarray(_quantize_image(image)).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file), np.float64) / 255


def _quantize_image(image: UnitImage) -> Pixels:
    return np.asarray(np.rint(255 * image.clip(0, 1)), np.uint8)


_FUNCTIONS: dict[str, Callable[[UnitImage, float, Generator], UnitImage]] = {
    "gaussian_noise": _add_noise,
    "gaussian_blur": _blur_image,
    "brightness": _increase_brightness,
    "contrast": _reduce_contrast,
    "pixelate": _pixelate_image,
    "jpeg_compression": _compress_jpeg,
}
