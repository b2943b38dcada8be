"""One training step at 224 px for each of the paper's 12 starts, with random weights.

    python tests/train_each_start.py

It takes minutes and 8 GB of memory, so it is not part of the tests.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

from paperlib.cifar.data import Images
from paperlib.cifar.recipe import Recipe, Run
from paperlib.cifar.sets import CIFAR10
from paperlib.cifar.starts import PAPER_STARTS, upscaling
from paperlib.compute.device import best_device
from paperlib.compute.network import build
from paperlib.compute.train import train

pixels = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
images = Images(np.array(["a", "b"]), pixels, np.array([3, 7]))
recipe = Recipe(lr=0.001, epochs=1, batch_size=2, train_images=2)

for model in PAPER_STARTS:
    network = build(model, classes=10)
    before = network.get_classifier().weight.clone()
    run = Run(model, CIFAR10, recipe, upscaling(model, "paper"))
    with tempfile.TemporaryDirectory() as folder:
        (loss,) = train(network, images, run, best_device(model=model), Path(folder)).loss
    assert not torch.equal(network.get_classifier().weight.cpu(), before)
    assert all(parameter.isfinite().all() for parameter in network.parameters())
    print(f"{model.name}: loss {loss:.3f}", flush=True)
