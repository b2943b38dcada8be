"""The reference for inference: timm and torchvision in float32, as their documentation shows."""

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import transforms

ONE_OF_EACH_FAMILY = [
    *("vit_b16", "bit_r50x1", "ig_resnext101_32x8d"),
    *("swsl_resnet50", "convnext_b", "resnet18"),
]


def create_random_model(checkpoint):
    """timm initializes residual branches to zero, which would hide most layers from a test."""
    torch.manual_seed(0)
    model = timm.create_model(checkpoint).eval()
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-5:
            torch.nn.init.normal_(parameter, std=0.1)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):  # to expose an incorrect folding
            module.running_mean.normal_(std=0.1)
            module.running_var.uniform_(0.7, 1.5)
    return model


def create_transform(model, mode):
    if mode == "native":
        return timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    return transforms.Compose(
        [
            transforms.Resize(256),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
        ]
    )


@torch.no_grad()
def compute_logits(model, paths, mode):
    transform, paths = create_transform(model, mode), list(paths)
    device = next(model.eval().parameters()).device
    outputs = []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for start in range(0, len(paths), 8):
            images = [Image.open(path).convert("RGB") for path in paths[start : start + 8]]
            outputs.append(model(torch.stack(list(map(transform, images))).to(device)))
    return torch.cat(outputs).cpu().numpy()


def normalize_pixels(pixels, preprocessing):
    """Convert uint8 images of shape (count, height, width, 3) to a model's input."""
    inputs = torch.stack([transforms.ToTensor()(np.array(image)) for image in pixels])
    return transforms.Normalize(preprocessing.mean, preprocessing.std)(inputs)


def compute_relative_error(actual, expected):
    """Return the largest relative Euclidean error of any row."""
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
