"""The training loop, for every device."""

import math
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.functional import cross_entropy
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from paperlib.cifar.data import Images
from paperlib.cifar.recipe import MOMENTUM, SNAPSHOT_EPOCHS, Recipe, Run
from paperlib.compute import cuda
from paperlib.compute.checkpoint import Checkpoint, History
from paperlib.compute.device import Device
from paperlib.compute.memory import Pieces
from paperlib.compute.network import save_weights
from paperlib.compute.shortcuts import skip_unread_tokens
from paperlib.compute.transforms import InputTransform, compute_logits, copy_to_device
from paperlib.errors import RunFailedError
from paperlib.progress import progress_bar

CHECKPOINT = "checkpoint.pt"
DISPLAYED_LOSS_STEP_COUNT = 20
MAX_MICRO_BATCH_SIZE = {"cuda": 512, "mps": 16, "cpu": 16}  # only CUDA raises OutOfMemoryError
# Reading a loss waits for the device, so CUDA losses are read in groups.
SYNC_INTERVAL_STEPS = {"cuda": 50, "mps": 1, "cpu": 1}
MAX_RESIDENT_BYTES = 200_000_000  # CIFAR's training set has 154 MB


class Batch(NamedTuple):
    pixels: Tensor
    flip_mask: Tensor
    labels: Tensor

    def split(self, size: int) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(tensor.split(size) for tensor in self), strict=True)


def run_training_step(
    model: nn.Module,
    transform: InputTransform,
    batch: Batch,
    optimizer: Optimizer,
    scaler: GradScaler,
    device: Device,
    micro_batch_size: int,
) -> Tensor:
    """Update the weights from one batch. Return its mean loss and its accuracy in percent."""
    optimizer.zero_grad()
    batch_size = len(batch.labels)
    totals = torch.zeros(2, device=device.kind)
    for pixels, flip_mask, labels in batch.split(micro_batch_size):  # gradient accumulation
        inputs = transform(pixels, flip_mask)  # flip, enlarge, normalize
        with device.autocast():  # mixed precision
            logits = compute_logits(model, inputs)
        loss = cross_entropy(logits, labels, reduction="sum")
        scaler.scale(loss / batch_size).backward()
        correct_count = (logits.argmax(dim=1) == labels).sum()
        totals += torch.stack([loss.detach(), 100.0 * correct_count])
    scaler.step(optimizer)
    scaler.update()
    return totals / batch_size


class StepRunner:
    """Runs `run_training_step` with the largest micro-batch that fits, and with `options`."""

    def __init__(self, model: nn.Module, run: Run, device: Device, options: cuda.CudaOptions):
        self.model, self.device, self.batch_size = model, device, run.recipe.batch_size
        skip_unread_tokens(device.place(model).train())
        if device.kind == "cuda":
            cuda.replace_patch_convolution(model)
        self.transform = InputTransform(run.preprocessing, device)
        self.optimizer = torch.optim.SGD(model.parameters(), run.recipe.lr, momentum=MOMENTUM)
        self.scaler = GradScaler(device.kind, enabled=device.precision == "float16")
        # Batch norm would compute different statistics from a micro-batch.
        has_batch_norm = any(isinstance(module, _BatchNorm) for module in model.modules())
        size = self.batch_size if has_batch_norm else MAX_MICRO_BATCH_SIZE[device.kind]
        self.micro_batch = Pieces(min(size, self.batch_size), divisible=not has_batch_norm)
        self.compiler = cuda.Compiler()
        if options.compile:
            self.compiler.compile_modules([self.transform, *cuda.list_blocks(model)])
        self.use_graph = options.graph
        self._graph: cuda.GraphedStep | None = None

    def configure_optimizer(self) -> None:
        """Select the optimizer's kernels. Call it after restoring, which overwrites the choice."""
        group = self.optimizer.param_groups[0]
        is_fused = self.device.kind == "cuda"
        group["fused"] = is_fused or None
        # GradScaler then passes its overflow flag to the kernel, and the host never reads it.
        self.optimizer._step_supports_amp_scaling = is_fused  # type: ignore[attr-defined]
        for parameter in group["params"] if is_fused else ():
            # Fused SGD leaves the buffer uninitialized if the first step overflows.
            state = self.optimizer.state[parameter]
            buffer = torch.zeros_like(parameter)
            state["momentum_buffer"] = buffer.copy_(state.get("momentum_buffer", buffer))

    def run_step(self, batch: Batch, learning_rate: float) -> Tensor:
        group = self.optimizer.param_groups[0]
        if group["lr"] != learning_rate:
            group["lr"] = learning_rate
            self._release_graph()  # a graph holds the learning rate as a constant
        if len(batch.labels) == 1 and not self.micro_batch.divisible:
            # Batch norm after pooling rejects one image. Elsewhere two copies change nothing.
            batch = Batch(*(torch.cat([tensor, tensor]) for tensor in batch))
        if self.use_graph:
            try:
                if len(batch.labels) < self.batch_size:
                    return self._run_without_graph(*batch)
                self._graph = self._graph or cuda.GraphedStep(self._run_without_graph)
                return self._graph(*batch)
            except torch.OutOfMemoryError:
                self.use_graph = False  # a graph reserves its memory for the whole run
            self._release_graph()
        return self.micro_batch.fit(lambda _: self._run_without_graph(*batch))

    def _release_graph(self) -> None:
        if self._graph:
            torch.cuda.synchronize()
            self.optimizer.zero_grad()
            self._graph = None
            torch.cuda.empty_cache()

    def _run_without_graph(self, *tensors: Tensor) -> Tensor:
        batch = Batch(*tensors)
        arguments = (self.model, self.transform, batch, self.optimizer, self.scaler, self.device)
        return self.compiler.run(
            lambda: run_training_step(*arguments, self.micro_batch.size),
            is_full_batch=len(batch.labels) == self.batch_size,
        )


class BatchLoader:
    """Builds batches on the device. A small dataset stays there for the whole run."""

    def __init__(self, images: Images, recipe: Recipe, device: Device) -> None:
        self.images, self.recipe, self.device = images, recipe, device
        self._labels = torch.tensor(images.labels, device=device.kind)
        self._pixels = None
        if device.kind == "cuda" and images.pixels.nbytes <= MAX_RESIDENT_BYTES:
            self._pixels = torch.tensor(images.pixels, device=device.kind)

    def load_batch(self, step: int) -> Batch:
        host_indices, flip_mask = draw_batch(self.recipe, step)
        indices = copy_to_device(host_indices, self.device)
        if self._pixels is None:
            pixels = torch.from_numpy(self.images[host_indices.numpy()].pixels)
            pixels = copy_to_device(pixels, self.device)
        else:
            pixels = self._pixels[indices]
        flip_mask = copy_to_device(flip_mask, self.device)
        return Batch(pixels.permute(0, 3, 1, 2), flip_mask, self._labels[indices])


def train(
    model: nn.Module,
    images: Images,
    run: Run,
    device: Device,
    directory: Path,
    snapshot_steps: Collection[int] = (),
    options: cuda.CudaOptions | None = None,
) -> History:
    """Train `model` in place, resuming from any checkpoint in `directory`."""
    recipe = run.recipe
    snapshots = {*snapshot_steps, *(epoch * recipe.steps_per_epoch for epoch in SNAPSHOT_EPOCHS)}
    gmacs = 3 * run.model.gmacs * recipe.images_seen
    options = options or cuda.select_cuda_options(model, device, gmacs, recipe.steps)
    runner = StepRunner(model, run, device, options)
    loader = BatchLoader(images, recipe, device)
    checkpoint = Checkpoint(
        directory / CHECKPOINT, network=model, optimiser=runner.optimizer, scaler=runner.scaler
    )
    history = checkpoint.restore()
    runner.configure_optimizer()
    history.precisions.append(device.precision)
    history.devices.append(device.description)

    def create_divergence_error(cause: str, step: int) -> RunFailedError:
        return RunFailedError(
            f"{cause} at step {step:,} of {recipe.steps:,}, in {device.precision}. Lower `lr`, "
            "or if the precision is reduced, pass `-p precision float32`. To start afresh or to "
            f"give this run up, delete {directory.parent}."
        )

    unread_metrics = []
    with progress_bar("Training", recipe.steps, "step", done=len(history.loss)) as bar:
        for step in range(len(history.loss) + 1, recipe.steps + 1):
            batch = loader.load_batch(step - 1)
            unread_metrics.append(runner.run_step(batch, recipe.lr_at(step - 1)))
            is_last = step == recipe.steps
            if step % SYNC_INTERVAL_STEPS[device.kind] and step not in snapshots and not is_last:
                continue
            for loss, accuracy in torch.stack(unread_metrics).tolist():
                if not math.isfinite(loss):
                    raise create_divergence_error(f"The loss became {loss}", len(history.loss) + 1)
                history.loss.append(loss)
                history.accuracy.append(accuracy)
            if step in snapshots and not is_last:
                save_weights(model, directory / recipe.weights_after(step))
            if checkpoint.is_due or is_last:
                if not all(parameter.isfinite().all() for parameter in model.parameters()):
                    raise create_divergence_error("The weights stopped being finite", step)
                if checkpoint.is_due:
                    checkpoint.save(history)
            recent_loss = fmean(history.loss[-DISPLAYED_LOSS_STEP_COUNT:])
            bar.set_postfix(loss=f"{recent_loss:.3f}", refresh=False)
            bar.update(len(unread_metrics))
            unread_metrics.clear()
    runner._release_graph()
    model.zero_grad()
    return history


def draw_batch(recipe: Recipe, step: int) -> tuple[Tensor, Tensor]:
    """Return a step's image indices and flip mask, and seed dropout, so no RNG state is saved."""
    epoch, position = divmod(step, recipe.steps_per_epoch)
    order = _permute_indices(recipe.seed, epoch, recipe.train_images)
    indices = order[position * recipe.batch_size :][: recipe.batch_size]
    random = np.random.default_rng([recipe.seed, 1, step])
    torch.manual_seed(int(random.integers(2**63)))
    return torch.from_numpy(indices), torch.from_numpy(random.random(len(indices)) < 0.5)


@lru_cache(maxsize=1)
def _permute_indices(seed: int, epoch: int, image_count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 0, epoch]).permutation(image_count)
