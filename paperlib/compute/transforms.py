"""Conversion of uint8 pixels to a model's input, on the device."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from paperlib.compute.device import Device
from paperlib.preprocessing import Preprocessing


def upscale_pixels(pixels: Tensor, image_size: int) -> Tensor:
    """Enlarge bilinearly as Pillow does, which rounds after the rows and after the columns."""
    if pixels.shape[-1] == image_size:
        return pixels
    for size in ((pixels.shape[-2], image_size), (image_size, image_size)):
        pixels = interpolate(pixels.float(), size, mode="bilinear").add_(0.5).floor_()
    return pixels


class InputTransform(nn.Module):
    """Flip, enlarge and normalize uint8 pixels of shape (batch, 3, height, width)."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing, device: Device) -> None:
        super().__init__()
        self.image_size = preprocessing.crop
        self.memory_format = device.layout
        for name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            self.register_buffer(name, torch.tensor(values, device=device.kind).view(3, 1, 1))

    def forward(self, pixels: Tensor, flip_mask: Tensor | None = None) -> Tensor:
        if flip_mask is not None:
            pixels = torch.where(flip_mask.view(-1, 1, 1, 1), pixels.flip(-1), pixels)
        inputs = (upscale_pixels(pixels, self.image_size).float() / 255 - self.mean) / self.std
        return inputs.contiguous(memory_format=self.memory_format)


def compute_logits(model: nn.Module, inputs: Tensor) -> Tensor:
    """Run a timm model's body under the caller's autocast, and its head in float32."""
    features = model.forward_features(inputs)  # type: ignore[operator]
    features = features.float() if isinstance(features, Tensor) else [f.float() for f in features]
    with torch.autocast(inputs.device.type, enabled=False):
        logits: Tensor = model.forward_head(features)  # type: ignore[operator]
    return logits


def copy_to_device(tensor: Tensor, device: Device) -> Tensor:
    """Copy a host tensor to `device`. On CUDA the host does not wait for queued kernels."""
    if device.kind == "cuda":
        return tensor.pin_memory().to("cuda", non_blocking=True)
    return tensor.to(device.kind)
