"""Check the id, strict loading and one batch of each of the paper's 23 checkpoints.

    python tests/run_each_checkpoint.py [MODEL ...]

Random weights are saved as the publisher would save them, and loaded as a run loads them. It takes
minutes and 8 GB of memory, so pytest does not run it.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from support.plain_loop import compute_relative_error, normalize_pixels
from torchvision.models.resnet import Bottleneck, ResNet

from paperlib.catalog.models import PAPER_MODELS, PAPER_PRETRAINED_MODELS, PRETRAINED_MODELS
from paperlib.compute.classifier import TimmClassifier
from paperlib.compute.device import select_device
from paperlib.compute.inference import iterate_outputs
from paperlib.compute.models import load_pretrained

PIXELS = np.random.default_rng(0).integers(256, size=(2, 224, 224, 3), dtype=np.uint8)


def build_published_model(spec):
    if spec.url:  # as in WSL-Images' hubconf.py
        return ResNet(Bottleneck, [3, 4, 23, 3], groups=32, width_per_group=48)
    assert spec.checkpoint in timm.list_pretrained(), f"timm has no {spec.checkpoint}"
    config = timm.models.get_pretrained_cfg(spec.checkpoint)
    assert (config.hf_hub_id, config.hf_hub_filename) == (f"timm/{spec.checkpoint}", None)
    assert (config.mean, config.std) == (spec.native.mean, spec.native.std)
    return timm.create_model(spec.checkpoint)


@torch.no_grad()
def save_random_weights(spec, path):
    """Return the expected logits if paperlib builds another class than the publisher does."""
    with torch.device("meta"):  # the libraries' initialization is slow, and zeroes some branches
        model = build_published_model(spec).eval()
    for name, tensor in model.to_empty(device="cpu").state_dict().items():
        if tensor.ndim > 1:
            bound = tensor[0].numel() ** -0.5
            tensor.uniform_(-bound, bound)
        else:
            tensor.fill_(name.endswith(("weight", "running_var")))
    (torch.save if spec.url else save_file)(model.state_dict(), path)
    return model(normalize_pixels(PIXELS, spec.paper)).numpy() if spec.url else None


def check_checkpoint(spec, path):
    expected = save_random_weights(spec, path)
    classifier = TimmClassifier(load_pretrained(spec, path), select_device("float32"))
    logits = next(iterate_outputs(classifier, [PIXELS], spec.paper))["logits"]
    assert np.isfinite(logits).all()
    assert not np.array_equal(*logits)
    assert logits.shape[1] == (1000 if spec.start == "1k" else 21_843)
    assert expected is None or compute_relative_error(logits, expected) < 1e-4
    print(f"{spec.checkpoint}: {spec.parameter_count:,} parameters, loaded and run", flush=True)


if __name__ == "__main__":
    named_models = [PRETRAINED_MODELS[name] for name in sys.argv[1:]]
    for model in named_models or dict.fromkeys(PAPER_MODELS + PAPER_PRETRAINED_MODELS):
        with tempfile.TemporaryDirectory() as directory:
            check_checkpoint(model, Path(directory, "weights"))
