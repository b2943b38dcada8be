"""Writing the smoke catalog's datasets from scikit-learn's digits."""

import io
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image

from paperlib.catalog import smoke
from paperlib.catalog.datasets import DatasetSpec
from paperlib.catalog.smoke import DATASET_SIZE, IMAGE_SIZE, WNIDS
from paperlib.data.decoding import Pixels

# The two smoke classes that ImageNet-9 contains: a lorikeet and a puffer.
IMAGENET_9_CLASSES = {WNIDS[1]: "01_bird", WNIDS[4]: "08_fish"}
MAX_NOISE_DEVIATION = 150


def write_file_datasets(data_directory: Path) -> dict[Path, int]:
    """Write the smoke benchmark. Return further image files, with their digits, to fit heads on."""
    pixels, digits = _load_digits()
    inlier_rows = np.flatnonzero(digits < len(WNIDS))
    clean, noisy, faint, training = np.split(inlier_rows, DATASET_SIZE * np.arange(1, 4))
    pixels[noisy] += np.random.default_rng(0).normal(0, 50, pixels[noisy].shape)
    pixels[faint] *= 0.6
    outliers = np.flatnonzero(digits >= len(WNIDS))[:DATASET_SIZE]

    def write_rows(directory: str, rows: NDArray[np.intp]) -> dict[Path, int]:
        written = {}
        for row in rows:
            digit = int(digits[row])
            path = data_directory / directory / WNIDS[digit % len(WNIDS)] / f"{row}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(pixels[row].clip(0, 255).astype(np.uint8))
            image.resize((IMAGE_SIZE, IMAGE_SIZE)).save(path)
            written[path] = digit
        return written

    for dataset, rows in zip(smoke.BENCHMARK.roles, (clean, noisy, faint, outliers), strict=True):
        write_rows(dataset.directory, rows)
    return write_rows("smoke_training", training)


def write_array_datasets(data_directory: Path) -> None:
    """Write the smoke task's datasets in the Parquet layout of Hugging Face's CIFAR."""
    intensities, digits = _load_digits()
    pixels = intensities.astype(np.uint8).repeat(4, axis=1).repeat(4, axis=2)
    inlier_rows = np.flatnonzero(digits < len(WNIDS))
    outlier_rows = np.flatnonzero(digits >= len(WNIDS))
    pixels[outlier_rows[DATASET_SIZE:]] ^= 255
    near_ood, far_ood = smoke.TASK.ood
    pools = {
        smoke.TASK.test: inlier_rows,
        smoke.TASK.train: inlier_rows[DATASET_SIZE:],
        near_ood: outlier_rows,
        far_ood: outlier_rows[DATASET_SIZE:],
    }
    for dataset, pool in pools.items():
        rows = pool[: dataset.size]
        path = data_directory / dataset.directory / f"{dataset.split}.parquet"
        write_parquet(path, pixels[rows], digits[rows])


def write_parquet(path: Path, pixels: Pixels, labels: NDArray[np.int64]) -> None:
    """Write images as PNG in the column `img`, and their labels in the column `label`."""
    import pyarrow.parquet

    images = []
    for image in pixels:
        file = io.BytesIO()
        Image.fromarray(image).save(file, "PNG")
        images.append({"bytes": file.getvalue()})
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table({"img": images, "label": labels}), path)


def write_extra_dataset(dataset: DatasetSpec, data_directory: Path) -> None:
    """Write the smoke ImageNet-C or ImageNet-9 once: the clean images, noisier in each part."""
    marker = data_directory / f"{dataset.name}.written"
    with FileLock(marker.with_suffix(".lock")):
        if marker.exists():
            return
        clean_directory = data_directory / smoke.BENCHMARK.clean[0].directory
        paths = sorted(clean_directory.glob("*/*.png"), key=lambda path: path.name)
        if dataset.parts[0].variant:
            paths = [path for path in paths if path.parent.name in IMAGENET_9_CLASSES]
        generator, size = np.random.default_rng(0), smoke.VIT.paper.crop
        for index, part in enumerate(dataset.parts):
            deviation = MAX_NOISE_DEVIATION * index / len(dataset.parts)
            for path in paths[: dataset.size]:
                with Image.open(path) as image:
                    pixels = np.array(image.resize((size, size)))
                noisy = pixels + generator.normal(0, deviation, pixels.shape)
                image_id = _get_extra_id(part, path, int(generator.integers(50_000)))
                target = data_directory / part.directory / image_id
                target.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(target, "JPEG")
        marker.touch()


def _load_digits() -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return digits.images * (255 / 16), digits.target


def _get_extra_id(part: DatasetSpec, clean_path: Path, background_number: int) -> str:
    wnid, number = clean_path.parent.name, int(clean_path.stem)
    if part.corruption:
        return f"{wnid}/ILSVRC2012_val_{number:08d}.JPEG"
    stem = f"{wnid}_{number:05d}"
    if part.variant != "original":
        stem = f"fg_{stem}_bg_{wnid}_{background_number:05d}"
    return f"{IMAGENET_9_CLASSES[wnid]}/{stem}.JPEG"
