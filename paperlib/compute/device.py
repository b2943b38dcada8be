"""Which device to use, and at which precision."""

import os
import time
from dataclasses import dataclass

import torch

from paperlib.models import Model

SHARE_OF_MATMUL_RATE = 0.8
IMAGES_DECODED_A_SECOND = 200  # by one core


@dataclass(frozen=True)
class Device:
    kind: str
    precision: str
    description: str

    @property
    def batch_size(self) -> int:
        # A CPU is fastest while the activations stay in its cache.
        return {"cuda": 64, "mps": 16, "cpu": 4}[self.kind]

    @property
    def layout(self) -> torch.memory_format:
        return torch.contiguous_format if self.kind == "mps" else torch.channels_last

    def place(self, network: torch.nn.Module) -> torch.nn.Module:
        network.to(self.kind, memory_format=self.layout)  # type: ignore[call-overload]
        return network

    def autocast(self) -> torch.autocast:
        dtype = getattr(torch, self.precision)
        return torch.autocast(self.kind, dtype, enabled=dtype.itemsize < 4)


def best_device(precision: str = "auto", model: Model | None = None, family: str = "") -> Device:
    """The fastest device, with reduced precision only where its hardware has units for that."""
    if torch.cuda.is_available():
        kind, description = "cuda", torch.cuda.get_device_name()
        fast = "float16" if torch.cuda.get_device_capability() >= (7, 0) else "float32"
    elif torch.backends.mps.is_available():
        kind, description, fast = "mps", "Apple MPS", "float32"
    else:
        cpu = torch.cpu.get_capabilities()
        kind, description = "cpu", f"{cpu['cpu_name']} CPU"
        has_units = cpu.get("avx512_bf16") or cpu.get("amx_bf16")
        # bfloat16 moves a BiT's logits by 5%, several times as far as any other family's.
        is_bit = (model.family if model else family) == "BiT"
        fast = "bfloat16" if has_units and not is_bit else "float32"
    return Device(kind, fast if precision == "auto" else precision, description)


def seconds_for(gmacs: float, images: int, device: Device) -> float:
    """A rough time for so many multiply-adds, from a moment's matrix products on the device."""
    side = 512 if device.kind == "cpu" else 4096
    matrix = torch.ones(side, side, dtype=getattr(torch, device.precision), device=device.kind)

    def product() -> float:
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # reading a value waits for the device
        return time.perf_counter() - start

    # The fastest of them, since a moment's other work can slow the rest several times over.
    rate = side**3 / 1e9 / min(product() for _ in range(25))
    decoding = images / (IMAGES_DECODED_A_SECOND * (os.cpu_count() or 1))
    return gmacs / (rate * SHARE_OF_MATMUL_RATE) + decoding
