"""Tiny models and image directories for the tests of `predict`, `evaluate` and the audit."""

from pathlib import Path

import numpy as np
import timm
import torch
from click.testing import CliRunner
from PIL import Image
from torch import nn
from torchvision.datasets import ImageFolder

from paperlib.cli.chapters import read_percent_script
from paperlib.cli.main import main
from paperlib.paths import NOTEBOOKS

TINY_CNN = "test_resnet.r160_in1k"
TINY_VIT = "test_vit.r160_in1k"
CLASS_NAMES = ["=1+1", "<img src=x onerror=alert(1)>", "$a_^$"]  # each is markup somewhere


def write_photos(root="photos", class_names=CLASS_NAMES, image_count=9):
    random = np.random.default_rng(0)
    for index in range(image_count):
        directory = Path(root, class_names[index % len(class_names)])
        directory.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(256, size=(5, 7, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((70, 50)).save(directory / f'"&{index}.png')


def write_grey_images(root, class_names, copy_count):
    """Write a directory for each class, whose images have its index as their grey level."""
    for level, name in enumerate(class_names):
        Path(root, name).mkdir(parents=True)
        for copy in range(copy_count):
            Image.new("L", (4, 4), level).save(Path(root, name, f"{copy}.png"))


class GreyLevelModel(nn.Module):
    """Predicts an image's grey level, plus `offset`."""

    def __init__(self, output_count, offset=0):
        super().__init__()
        self.levels = torch.arange(output_count) - offset

    def forward(self, images):
        return -(255 * images.mean((1, 2, 3))[:, None] - self.levels).abs()


def create_tiny_model(name=TINY_CNN, class_count=3, seed=0, **arguments):
    torch.manual_seed(seed)
    return timm.create_model(name, num_classes=class_count, **arguments).eval()


def create_timm_transform(model, **arguments):
    return timm.data.create_transform(**timm.data.resolve_data_config(arguments, model=model))


@torch.no_grad()
def compute_reference_logits(model, transform=None, root="photos"):
    """Return the logits of a plain loop over torchvision's ImageFolder."""
    dataset = ImageFolder(root, transform or create_timm_transform(model))
    return model(torch.stack([image for image, _ in dataset])).numpy()


def run_evaluate(arguments):
    return CliRunner().invoke(main, ["evaluate", *arguments.split()], catch_exceptions=False)


def run_notebook_cells(name, **parameters):
    """Execute a notebook in this process, which saves a kernel's start, and return its globals."""
    namespace = {}
    for cell in read_percent_script(NOTEBOOKS / f"{name}.py").cells:
        if cell.cell_type == "code":
            exec(cell.source, namespace)
            if "parameters" in cell.metadata.get("tags", ()):
                namespace |= parameters
    return namespace
