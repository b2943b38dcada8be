"""The time and peak memory of each command, at one input size and at ten times that size."""

from collections.abc import Callable, Iterator
from dataclasses import astuple

import numpy as np

from benchmarks import synthetic
from benchmarks.context import Context
from benchmarks.jobs.training import FINETUNE_PARAMETERS
from benchmarks.processes import get_script_path, profile_command
from benchmarks.results import Row, Usage, create_growth_row
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.paths import NOTEBOOKS

type Usages = Iterator[tuple[str, Usage]]  # the description and usage of each command

FACTOR = 10
MODEL = IMAGENET_MODELS["resnet18"]  # the smallest, so that its constant memory hides the least
SCORED_CLASS_COUNT = 100
PAPERLIB = get_script_path("paperlib")


def measure_growth(profile: Callable[[Context, int], Usages], context: Context) -> Iterator[Row]:
    pairs = zip(profile(context, 1), profile(context, FACTOR), strict=True)
    for (job, small), (_, large) in pairs:
        yield create_growth_row(f"{job}, and {FACTOR} times as many", small, large, FACTOR)


def profile_imagenet(context: Context, factor: int) -> Usages:
    data_directory = context.create_data_directory([MODEL])
    count = factor * context.size.study_image_count
    sizes = synthetic.write_study_datasets(data_directory, count)
    options = ["--model", MODEL.name, "--chapter", "imagenet_o"]
    options += ["-p", "precision", context.precision]
    device_options = [] if context.select_device().kind == "cuda" else ["--cpu"]
    commands = {
        "paperlib plan": [PAPERLIB, "plan", *options],
        "paperlib run": [PAPERLIB, "run", *options, *device_options],
        "papermill notebooks/imagenet_shift.py": _create_chapter_command(
            context, "imagenet_shift", scale="paper"
        ),
        "paperlib results": [PAPERLIB, "results"],
        "paperlib export": [PAPERLIB, "export", context.create_directory()],
    }
    environment = context.create_environment(data_directory, sizes)  # the commands share a store
    for name, command in commands.items():
        usage, _ = profile_command(command, environment)
        yield f"`{name}`: {MODEL.label}, {count:,} images a dataset", usage


def profile_cifar(context: Context, factor: int) -> Usages:
    data_directory = context.create_data_directory([MODEL])
    counts = synthetic.CifarCounts(*(factor * n for n in astuple(context.size.cifar_counts)))
    sizes = synthetic.write_cifar_datasets(data_directory, counts)
    command = _create_chapter_command(context, "cifar_finetune", **FINETUNE_PARAMETERS)
    usage, _ = profile_command(command, context.create_environment(data_directory, sizes))
    yield f"The CIFAR chapter: {MODEL.label}, {counts.train:,} training images", usage


def profile_score(context: Context, factor: int) -> Usages:
    count, random = factor * context.size.prediction_count, np.random.default_rng(0)
    labels = random.integers(SCORED_CLASS_COUNT, size=count)
    logits = random.standard_normal((count, SCORED_CLASS_COUNT), np.float32)
    logits[np.arange(count), labels] += 3
    path = context.create_directory() / "logits.npz"
    np.savez(path, logits=logits, labels=labels)
    usage, _ = profile_command([PAPERLIB, "score", path], context.create_environment())
    yield f"`paperlib score`: {count:,} predictions over {SCORED_CLASS_COUNT} classes", usage


def profile_evaluate(context: Context, factor: int) -> Usages:
    count = factor * context.size.study_image_count
    command = [PAPERLIB, "evaluate", MODEL.name, context.require_jpegs(count), "--json"]
    environment = context.create_environment(context.create_data_directory([MODEL]))
    usage, _ = profile_command(command, environment)
    yield f"`paperlib evaluate`: {MODEL.label}, {count:,} images", usage


def _create_chapter_command(context: Context, name: str, **parameters: object) -> list[object]:
    command = [get_script_path("papermill"), NOTEBOOKS / f"{name}.py"]
    command.append(context.create_directory() / "executed.ipynb")
    for item in (parameters | {"model": MODEL.name, "precision": context.precision}).items():
        command += ["-p", *item]
    return command
