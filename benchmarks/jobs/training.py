"""A training step and a row of Table 4, against train.py and validate.py."""

import sys
import timeit
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file

from benchmarks import synthetic
from benchmarks.context import Context
from benchmarks.processes import call_worker, time_command
from benchmarks.results import Metrics, Row, check_close, check_metrics, create_ratio_row
from benchmarks.timm_scripts import (
    Flags,
    Peer,
    get_default_flags,
    search_flags,
    search_validation_flags,
)
from paperlib.catalog.cifar import CIFAR10
from paperlib.catalog.models import IMAGENET_MODELS, ModelSpec
from paperlib.catalog.training import TrainingConfig
from paperlib.compute.device import Device

STEP_TARGETS = {"cuda": 1.3, "mps": 1.2, "cpu": 1.2}
TABLE_4_TARGETS = {"cuda": 1.5, "mps": 2, "cpu": 2}
# So low that an epoch's loss hardly depends on the order of images, in which the sides differ.
STEP_LEARNING_RATE = 1e-6
LOSS_TOLERANCE = 0.6  # batch norm still depends on the order; wrong labels cost far more
FINETUNE_PARAMETERS = {
    **dict.fromkeys(("images", "train_images", "outlier_images", "corrupted_images"), "all"),
    "scale": "quick",
    "corruptions": "official",
    "lr": 0.001,
    "epochs": 2,
}


def check_parity(context: Context) -> Iterator[Row]:
    """Run the tests that compare the CUDA path with a plain float32 loop."""
    job = "The CUDA path against a plain float32 loop"
    if context.select_device().kind != "cuda":
        yield Row(job, result="not run: it needs a GPU")
        return
    command = [sys.executable, "-m", "pytest", "-q", "-n", 4, "tests/compute/test_cuda.py"]
    _, output = time_command(command, context.create_environment())
    yield Row(job, result=output.strip().splitlines()[-1])


def measure_step(context: Context) -> Iterator[Row]:
    """A training step in the steady state."""
    for name in context.size.training_models:
        yield _measure_model_step(context, IMAGENET_MODELS[name])


def _measure_model_step(context: Context, model: ModelSpec) -> Row:
    size, device, peer = context.size, context.select_device(model), Peer(context, model)
    count = size.step_count * size.step_batch_size
    training = TrainingConfig(STEP_LEARNING_RATE, 0, 1, size.step_batch_size, count)
    directory = synthetic.write_cifar_pngs(context.create_directory(), "step", count)
    pixels, labels = synthetic.generate_cifar("step", count)
    images_path = context.create_directory() / "images.npz"
    np.savez(images_path, pixels=pixels, labels=labels)
    weights_path, environment = _write_cifar_weights(context, model), context.create_environment()

    def run_peer(flags: Flags) -> tuple[float, float]:
        arguments = ["--initial-checkpoint", weights_path]
        timing, loss = peer.train(directory, arguments, training, flags, environment)
        return timing.seconds_per_image, loss

    flags = get_default_flags(context, training.batch_size)
    if device.kind == "cuda":
        flags = replace(flags, compile=True)
    else:
        changes = [{"channels_last": False}, {"compile": True}]
        flags = search_flags(lambda trial: run_peer(trial)[0], flags, changes)
    arguments = {"weights_path": weights_path, "images_path": images_path, **asdict(training)}
    repeats = []
    for _ in range(size.repeat_count):
        _, result = call_worker(
            "time_training", environment, model=model.name, precision=device.precision, **arguments
        )
        seconds_per_image, loss = run_peer(flags)
        check_close("The training loss", result["loss"], loss, LOSS_TOLERANCE)
        repeats.append((result["seconds_per_image"], seconds_per_image))
    job = f"A training step of {model.label} on {training.batch_size} images, {device.precision}"
    row = create_ratio_row(
        job, peer.format_command("train.py", flags), repeats, STEP_TARGETS[device.kind], "image"
    )
    gmacs_per_second = 3 * model.gmacs / np.median([seconds for seconds, _ in repeats])
    fraction = gmacs_per_second / _measure_matmul_gmacs(device)
    return replace(row, candidate=f"{row.candidate}, {fraction:.0%} of the matmul rate")


def _write_cifar_weights(context: Context, model: ModelSpec) -> Path:
    module = timm.create_model(model.checkpoint, checkpoint_path=context.require_weights(model))
    module.reset_classifier(synthetic.CLASS_COUNT)
    outputs = list(range(synthetic.CLASS_COUNT))
    synthetic.fit_head(module.train(), outputs, synthetic.CIFAR_SIZE, model.get_upscaling("paper"))
    path = context.create_directory() / "model.safetensors"
    save_file(module.state_dict(), path)
    return path


def _measure_matmul_gmacs(device: Device) -> float:
    """Return the best rate of a large matrix product, in billions of multiply-adds a second."""
    size = 2048 if device.kind == "cpu" else 8192
    matrix = torch.randn(size, size, device=device.kind).to(getattr(torch, device.precision))
    seconds = timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=10)
    return size**3 / 1e9 / min(seconds)


def measure_table_4_row(context: Context) -> Iterator[Row]:
    """Two epochs of fine-tuning, then the clean, OOD and 75 CIFAR-C evaluations."""
    model, counts = IMAGENET_MODELS[context.size.training_models[0]], context.size.cifar_counts
    device, peer = context.select_device(model), Peer(context, model)
    batch_size, data_directory = (
        context.size.step_batch_size,
        context.create_data_directory([model]),
    )
    sizes = synthetic.write_cifar_datasets(data_directory, counts)
    parameters = FINETUNE_PARAMETERS | {"batch_size": batch_size, "precision": context.precision}
    training = TrainingConfig(parameters["lr"], 0, parameters["epochs"], batch_size, counts.train)
    directories = {
        name: synthetic.write_cifar_pngs(context.create_directory(), name, count)
        for name, count in sizes.items()
    }
    training_directory = directories.pop(CIFAR10.train.name)
    pair_count = len(CIFAR10.corrupted.parts)
    training_flags = get_default_flags(context, batch_size)  # two epochs do not repay compilation
    validation_flags = search_validation_flags(peer, allows_compile=False)
    weights_arguments = ["--pretrained", "--pretrained-path", context.require_weights(model)]

    repeats = []
    for _ in range(context.size.repeat_count):
        environment = context.create_environment(data_directory, sizes)
        seconds, result = call_worker("run_finetuning", environment, model=model.name, **parameters)
        environment = context.create_environment()
        peer_seconds = peer.train(
            training_directory, weights_arguments, training, training_flags, environment
        )[0].seconds
        for name, directory in directories.items():
            # The sides shuffle differently, so only paperlib's weights give its metrics.
            timing, metrics = peer.validate_finetuned(
                directory, result["weights_path"], validation_flags, environment
            )
            peer_seconds += timing.seconds * (pair_count if name == CIFAR10.corrupted.name else 1)
            if name in (CIFAR10.test.name, CIFAR10.corrupted.name):
                check_metrics(name, Metrics(**result["metrics"][name]), metrics, device.precision)
        repeats.append((seconds, peer_seconds))
    job = (
        f"Fine-tuning {model.label} in {device.precision} for {training.epochs} epochs on "
        f"{counts.train:,} images, then the clean set, two OOD datasets, and {pair_count} "
        f"corruption-severity pairs of {counts.corrupted:,} images"
    )
    commands = (
        f"{peer.format_command('train.py', training_flags)}, then "
        f"{peer.format_command('validate.py', validation_flags)}; scaled up from one pair"
    )
    yield create_ratio_row(job, commands, repeats, TABLE_4_TARGETS[device.kind])
