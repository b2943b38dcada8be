"""Fitting a batch into a device's memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from paperlib.errors import JobFailedError


class AdaptiveBatchSize:
    """The number of images in a forward pass, which is halved after an out-of-memory error."""

    def __init__(self, size: int, is_divisible: bool = True) -> None:
        self.size = size
        self.is_divisible = is_divisible

    def run[T](self, function: Callable[[int], T]) -> T:
        """Return `function(size)` for the largest size that fits."""
        while True:
            try:
                return function(self.size)
            except torch.OutOfMemoryError:
                if not self.is_divisible:
                    raise JobFailedError(
                        f"A batch of {self.size} does not fit in the device's memory, and batch "
                        "norm rules out gradient accumulation. Lower `batch_size`, or use a "
                        "larger device."
                    ) from None
                if self.size == 1:
                    raise
                self.size //= 2


@contextmanager
def convert_out_of_memory() -> Iterator[None]:
    """Turn torch's OutOfMemoryError into a JobFailedError."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise JobFailedError(
            "The model does not fit in the device's memory, even one image at a time. Use a "
            "larger device."
        ) from None
