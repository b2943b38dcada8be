"""Optimizations for a CPU: one batch per thread, and compilation of long jobs."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from paperlib.compute.cuda import configure_cudnn
from paperlib.compute.device import Device

MAX_WORKER_COUNT = 8
# Per thread: six minutes in float32, of which compilation saves an eighth and takes half a minute.
# The threshold counts work and not time, so that a resumed job makes the same choice.
COMPILE_THRESHOLD_GMACS = 15_000
logger = logging.getLogger(__name__)


@contextmanager
def divide_threads(max_worker_count: int) -> Iterator[int]:
    """Divide torch's threads evenly between at most `max_worker_count` workers. Yield the count."""
    thread_count = torch.get_num_threads()
    worker_count = max(n for n in range(1, max_worker_count + 1) if thread_count % n == 0)
    torch.set_num_threads(thread_count // worker_count)
    try:
        yield worker_count
    finally:
        torch.set_num_threads(thread_count)


def run_batches_in_threads[T](
    function: Callable[[Tensor], T], batches: Sequence[Tensor], device: Device
) -> list[T]:
    """Map `function` over `batches`. Cores with a batch each never synchronize within a layer."""
    queue = deque(enumerate(batches))
    results: dict[int, T] = {}

    def run_worker() -> None:
        torch.get_num_threads()  # a new thread applies the setting only once it is queried
        # One autocast region for all of a worker's batches, so that the weights are cast once.
        with torch.no_grad(), device.autocast():
            while True:
                try:
                    index, batch = queue.popleft()
                except IndexError:
                    return
                results[index] = function(batch)

    max_worker_count = min(MAX_WORKER_COUNT, len(batches)) if device.kind == "cpu" else 1
    with divide_threads(max_worker_count) as worker_count, ThreadPoolExecutor(worker_count) as pool:
        try:
            futures = [pool.submit(run_worker) for _ in range(worker_count - 1)]
            run_worker()
            for future in futures:
                future.result()
        finally:
            queue.clear()  # an interruption then waits for one batch at most
    return [results[index] for index in range(len(batches))]


def should_compile(model: nn.Module, device: Device, gmacs: float) -> bool:
    """Return whether `gmacs` billion multiply-adds exceed COMPILE_THRESHOLD_GMACS per thread."""
    if isinstance(model, VisionTransformer) and device.precision == "float32":
        return False  # it is nearly all matrix products, which compilation does not speed up
    return device.kind == "cpu" and gmacs >= COMPILE_THRESHOLD_GMACS * torch.get_num_threads()


class CompiledModel:
    """A timm model whose body is compiled for full batches of one image size."""

    def __init__(self, model: Any) -> None:
        self.forward_features = torch.compile(model.forward_features, dynamic=False)
        self.forward_head = model.forward_head


def compile_model(model: nn.Module, image_size: int, device: Device) -> CompiledModel | None:
    """Return None if compilation fails, as on a machine with no C++ compiler."""
    from torch._dynamo.exc import TorchDynamoException
    from torch._inductor import config

    torch.compiler.reset()  # releases an earlier model's frozen weights
    compiled = CompiledModel(model)
    batch = torch.zeros(device.batch_size, 3, image_size, image_size)
    # The compiled code is guarded on these settings, which are those of a worker thread.
    with divide_threads(MAX_WORKER_COUNT), torch.no_grad(), device.autocast(), configure_cudnn():
        try:
            with config.patch(freezing=True):
                compiled.forward_features(batch.to(memory_format=device.memory_format))
        except TorchDynamoException as error:
            logger.warning("Continuing without torch.compile: %s", str(error).split("\n")[0])
            return None
    return compiled
