"""Image files to RGB pixels."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from paperlib.catalog.preprocessing import Preprocessing
from paperlib.errors import PaperlibError

type Pixels = NDArray[np.uint8]  # (height, width, 3), or (count, height, width, 3)

# Not every format that Pillow reads: it passes an EPS file, which is a program, to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
MAX_PIXELS = 80_000_000
MAX_BYTES = 500_000_000
MAX_ASPECT_RATIO = 100  # enlarging the shorter side enlarges the longer one too


def decode_image(path: Path) -> Image.Image:
    """Decode a benchmark's file as torchvision and timm do: ignore EXIF orientation and alpha."""
    with _open_image(path) as image:
        return _convert_to_8_bits(image).convert("RGB")


def decode_oriented_image(path: Path) -> Image.Image:
    """Decode a user's file as a viewer does: apply EXIF orientation, and composite on white."""
    with _open_image(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        converted = _convert_to_8_bits(image)
        if converted.has_transparency_data:
            background = Image.new("RGBA", converted.size, "white")
            converted = Image.alpha_composite(background, converted.convert("RGBA"))
        return converted.convert("RGB")


def check_headers(paths: Iterable[Path]) -> None:
    """Raise PaperlibError for a file whose header is unreadable or exceeds a size limit."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        for path in paths:
            with _open_image(path):
                pass


def resize_and_crop(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Resize `image` and crop its centre, with torchvision's rounding."""
    resize, crop = preprocessing.resize, preprocessing.crop
    if preprocessing.crop_mode == "squash":
        width = height = resize
    else:
        width, height = (int(resize * side / min(image.size)) for side in image.size)
    image = image.resize((width, height), Image.Resampling[preprocessing.interpolation.upper()])
    left, top = round((width - crop) / 2), round((height - crop) / 2)
    return image.crop((left, top, left + crop, top + crop))


def load_pixels(
    path: Path,
    preprocessing: Preprocessing,
    is_oriented: bool = False,
    downscaled_size: int | None = None,
) -> Pixels:
    """Return the resized centre crop of a file, reduced to `downscaled_size` if that is given."""
    image = decode_oriented_image(path) if is_oriented else decode_image(path)
    image = resize_and_crop(image, preprocessing)
    if downscaled_size:
        image = image.resize((downscaled_size, downscaled_size), Image.Resampling.BILINEAR)
    return np.asarray(image)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    limit_error = PaperlibError(
        f"{path} exceeds the limits of {MAX_PIXELS // 10**6} megapixels, {MAX_BYTES // 10**6} MB "
        f"and an aspect ratio of {MAX_ASPECT_RATIO} to 1. Resize or crop it."
    )
    try:
        byte_count = path.stat().st_size
        if byte_count > MAX_BYTES:
            raise limit_error
        with Image.open(path, formats=FORMATS) as image:
            short_side, long_side = sorted(image.size)
            if short_side * long_side > MAX_PIXELS or long_side > MAX_ASPECT_RATIO * short_side:
                raise limit_error
            if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
                raise ValueError("its pixels are signed or 32-bit numbers, with no fixed range")
            yield image
    except Image.DecompressionBombError:
        raise limit_error from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        if isinstance(error, UnidentifiedImageError):
            cause = f"it is not a {', '.join(FORMATS)} image" if byte_count else "it is empty"
        raise PaperlibError(
            f"Cannot decode {path}: {cause}. Restore or convert the file and run the command "
            "again. Finished work is kept."
        ) from error


def _convert_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit greyscale, which Pillow's own conversion would clip at 255."""
    if not image.mode.startswith("I"):
        return image
    return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
