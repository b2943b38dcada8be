"""Synthetic datasets, and random weights whose head classifies them partly correctly.

With a random head, both sides of a comparison would score zero and agree whatever they computed.
"""

import colorsys
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow
import timm
import torch
from joblib import Parallel, delayed
from PIL import Image
from pyarrow import parquet
from safetensors.torch import save_file
from sklearn.linear_model import Ridge
from torchvision import transforms

from paperlib.catalog.cifar import CIFAR10
from paperlib.catalog.datasets import CIFAR_IMAGE_SIZE, CORRUPTIONS, SEVERITIES, DatasetSpec
from paperlib.catalog.imagenet import IMAGENET, IMAGENET_A, IMAGENET_O, IMAGENET_R
from paperlib.catalog.labels import get_label_space
from paperlib.catalog.models import ModelSpec
from paperlib.catalog.preprocessing import Preprocessing

CLASS_COUNT = 10
JPEG_SIZE = (500, 375)
CIFAR_SIZE = (CIFAR_IMAGE_SIZE, CIFAR_IMAGE_SIZE)
JPEG_QUALITY = 95  # about 100 kB a file, as in ImageNet
NOISE_LEVELS = {4: 50, 16: 30, 64: 20, 256: 16}  # standard deviation by resolution
MAX_DISTINCT_IMAGES = 1000  # of a dataset; generating one takes longer than classifying it
HEAD_IMAGES_PER_CLASS = 2
HEAD_TARGET_LOGIT = 8
HEAD_REGULARIZATION = 0.1  # keeps the head from amplifying rounding errors
STUDY_DATASETS = (IMAGENET, IMAGENET_R, IMAGENET_A, IMAGENET_O)
WNIDS = sorted(
    {wnid for d in STUDY_DATASETS[1:] for wnid in get_label_space(d.spaces[0]).names[:3]}
)


@dataclass(frozen=True)
class CifarCounts:
    train: int
    clean: int
    ood: int  # in each of the two datasets
    corrupted: int  # for each corruption-severity pair


def generate_image(label: int, size: tuple[int, int], name: str, index: int) -> Image.Image:
    """Return multi-scale noise over the class's color, strong enough to cause some errors."""
    random = np.random.default_rng([index, *name.encode()])
    pixels = 255 * np.array(colorsys.hsv_to_rgb(label / CLASS_COUNT, 0.5, 0.65), np.float32)
    for resolution, deviation in NOISE_LEVELS.items():
        if resolution <= max(size):
            noise = random.normal(128, deviation, (resolution, resolution, 3)).clip(0, 255)
            layer = Image.fromarray(noise.astype(np.uint8)).resize(size, Image.Resampling.BILINEAR)
            pixels = pixels + np.asarray(layer) - 128
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def encode_image(image: Image.Image, image_format: str) -> bytes:
    image.save(file := io.BytesIO(), image_format, quality=JPEG_QUALITY)
    return file.getvalue()


def write_jpegs(directory: Path, dataset: DatasetSpec, count: int) -> None:
    """Write one directory per class. All files differ, so no side can reuse a result."""
    wnids = [wnid for wnid in WNIDS if wnid in get_label_space(dataset.spaces[0]).names]

    def write_copies(index: int) -> None:
        wnid = wnids[index % len(wnids)]
        (directory / wnid).mkdir(parents=True, exist_ok=True)
        image = generate_image(WNIDS.index(wnid), JPEG_SIZE, dataset.name, index)
        content = encode_image(image, "JPEG")
        for number in range(index, count, MAX_DISTINCT_IMAGES):  # decoders ignore trailing bytes
            (directory / wnid / f"{number:08d}.jpg").write_bytes(content + b"%d" % number)

    indices = range(min(count, MAX_DISTINCT_IMAGES))
    Parallel(n_jobs=-1, prefer="threads")(delayed(write_copies)(index) for index in indices)


def write_study_datasets(data_directory: Path, count: int) -> dict[str, int]:
    """Return the size of each dataset by name."""
    for dataset in STUDY_DATASETS:
        write_jpegs(data_directory / dataset.directory, dataset, count)
    return {dataset.name: count for dataset in STUDY_DATASETS}


@lru_cache(maxsize=8)
def generate_cifar(name: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return pixels and labels, sorted by index."""
    labels = np.arange(count) % CLASS_COUNT
    return np.stack([generate_image(k, CIFAR_SIZE, name, i) for i, k in enumerate(labels)]), labels


def write_cifar_pngs(directory: Path, name: str, count: int) -> Path:
    """Write one directory per class for timm's scripts, which cannot read CIFAR-C's arrays."""
    for index, (pixels, label) in enumerate(zip(*generate_cifar(name, count), strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / str(label) / f"{index}.png")
    return directory


def write_cifar_datasets(data_directory: Path, counts: CifarCounts) -> dict[str, int]:
    """Return the size of each dataset by name. All corruption-severity pairs are identical."""
    sizes = {CIFAR10.train: counts.train, CIFAR10.test: counts.clean}
    sizes |= dict.fromkeys(CIFAR10.ood[:2], counts.ood)
    for dataset, count in sizes.items():
        pixels, labels = generate_cifar(dataset.name, count)
        files = [{"bytes": encode_image(Image.fromarray(image), "PNG")} for image in pixels]
        path = data_directory / dataset.directory / f"{dataset.split}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(pyarrow.table({"img": files, "label": labels}), path)
    directory = data_directory / CIFAR10.corrupted.directory
    directory.mkdir()
    pixels, labels = generate_cifar(CIFAR10.corrupted.name, counts.corrupted)
    for name, array in {"labels": labels, **dict.fromkeys(CORRUPTIONS, pixels)}.items():
        np.save(directory / f"{name}.npy", np.concatenate([array] * len(SEVERITIES)))
    sizes[CIFAR10.corrupted] = counts.corrupted
    return {dataset.name: count for dataset, count in sizes.items()}


@torch.no_grad()
def write_weights(model: ModelSpec, path: Path) -> None:
    torch.manual_seed(0)
    module = timm.create_model(model.checkpoint).eval()
    for parameter in module.parameters():
        if not parameter.any():  # timm initializes residual branches to zero, which hides them
            parameter.normal_(std=0.1)
    fit_head(module, get_label_space("imagenet").get_labels(WNIDS), JPEG_SIZE, model.paper)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(module.state_dict(), path)


@torch.no_grad()
def fit_head(
    module: torch.nn.Module,
    outputs: Sequence[int],
    size: tuple[int, int],
    preprocessing: Preprocessing,
) -> None:
    """Fit the head by ridge regression, so that class `k` activates output `outputs[k]`."""
    interpolation = transforms.InterpolationMode(preprocessing.interpolation)
    transform = transforms.Compose(
        [
            transforms.Resize(preprocessing.resize, interpolation),
            transforms.CenterCrop(preprocessing.crop),
            transforms.ToTensor(),
            transforms.Normalize(preprocessing.mean, preprocessing.std),
        ]
    )
    labels = np.tile(np.arange(len(outputs)), HEAD_IMAGES_PER_CLASS)
    images = [generate_image(label, size, "head", index) for index, label in enumerate(labels)]
    features = module.forward_features(torch.stack(list(map(transform, images))))
    embeddings = module.forward_head(features, pre_logits=True).flatten(1)
    regression = Ridge(HEAD_REGULARIZATION * embeddings.var(0).sum().item())
    regression.fit(embeddings.numpy(), HEAD_TARGET_LOGIT * np.eye(len(outputs))[labels])
    head = module.get_classifier()
    head.weight.zero_().flatten(1)[outputs] = torch.tensor(regression.coef_).float()
    head.bias.zero_()[outputs] = torch.tensor(regression.intercept_).float()
