"""Running timm's validate.py and train.py with their fastest flags, and reading their logs."""

import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean

import click
from joblib import cpu_count

from benchmarks import synthetic
from benchmarks.context import Context
from benchmarks.processes import Environment, parse_result, time_command
from benchmarks.results import BenchmarkError, Metrics
from paperlib.catalog.datasets import DatasetSpec
from paperlib.catalog.imagenet import IMAGENET
from paperlib.catalog.labels import get_label_space
from paperlib.catalog.models import ModelSpec
from paperlib.catalog.preprocessing import Preprocessing
from paperlib.catalog.training import MOMENTUM, TrainingConfig

# paperlib's recipe: horizontal flips only, plain momentum, a constant rate, and no validation.
RECIPE_ARGUMENTS = (
    "--scale 1 1 --ratio 1 1 --color-jitter 0 --smoothing 0 --weight-decay 0 --opt momentum "
    f"--momentum {MOMENTUM} --sched step --decay-rate 1 --warmup-epochs 0 --opt-kwargs fused=True "
    "--train-interpolation bilinear --val-split= --val-interval 1000 --checkpoint-hist 1"
)
CUDA_LOG_INTERVAL = 10  # train.py waits for the device whenever it logs


@dataclass(frozen=True)
class Flags:
    batch_size: int
    worker_count: int
    channels_last: bool = True
    compile: bool = False


@dataclass(frozen=True)
class Timing:
    seconds: float
    image_count: int
    seconds_per_image: float  # in the steady state

    @property
    def startup_seconds(self) -> float:
        return self.seconds - self.image_count * self.seconds_per_image


def average_steady_state(batch_seconds: Sequence[float]) -> float:
    """Return the mean without the first quarter, which includes autotuning and compilation."""
    skipped_count = math.ceil(len(batch_seconds) / 4) if len(batch_seconds) > 1 else 0
    return fmean(batch_seconds[skipped_count:])


def search_flags(measure: Callable[[Flags], float], flags: Flags, changes: Sequence[dict]) -> Flags:
    """Apply each of `changes` in order, and keep it if it succeeds and lowers `measure`."""
    best_cost = measure(flags) if changes else math.inf
    for change in changes:
        try:
            cost = measure(replace(flags, **change))
        except BenchmarkError as error:
            click.echo(f"The peer runs without {change}. {error}", err=True)
            continue
        if cost < best_cost:
            flags, best_cost = replace(flags, **change), cost
    return flags


@dataclass(frozen=True)
class Peer:
    """timm's scripts for one model."""

    context: Context
    model: ModelSpec

    def format_command(self, script: str, flags: Flags) -> str:
        return f"`{script} {' '.join(self._list_speed_arguments(flags))}`"

    def validate(
        self, directory: Path, dataset: DatasetSpec, flags: Flags, environment: Environment
    ) -> tuple[Timing, Metrics]:
        space = get_label_space(dataset.spaces[0])
        arguments = ["--checkpoint", self.context.require_weights(self.model)]
        arguments += [*_list_input_arguments(self.model.paper)]
        arguments += ["--class-map", self._write_lines(space.names)]
        if dataset != IMAGENET:
            arguments += ["--valid-labels", self._write_lines([i for (i,) in space.members])]
        return self._validate(directory, arguments, flags, environment)

    def validate_finetuned(
        self, directory: Path, weights_path: Path, flags: Flags, environment: Environment
    ) -> tuple[Timing, Metrics]:
        arguments = ["--checkpoint", weights_path, *self._list_cifar_arguments()]
        return self._validate(directory, arguments, flags, environment)

    def train(
        self,
        directory: Path,
        weights_arguments: Sequence[object],
        training: TrainingConfig,
        flags: Flags,
        environment: Environment,
    ) -> tuple[Timing, float]:
        """Return the timing, and the mean loss of the last epoch."""
        interval = CUDA_LOG_INTERVAL if self.context.select_device().kind == "cuda" else 1
        arguments = [*weights_arguments, *self._list_cifar_arguments(), *RECIPE_ARGUMENTS.split()]
        arguments += ["--lr", training.learning_rate, "--epochs", training.epochs]
        arguments += ["--log-interval", interval, "--output", self.context.create_directory()]
        seconds, log = self._run("train.py", directory, arguments, flags, environment)
        # The running means give the total time. Single steps are asynchronous on a GPU.
        pattern = r"Train: 0 \[ *(\d+)/.*?Time:.*?\(([\d.]+)s, +([\d.]+)/s\)"
        totals = {
            int(step) + 1: (int(step) + 1) * flags.batch_size / float(rate)
            for step, _, rate in re.findall(pattern, log)
        }
        first, last = sorted(totals)[len(totals) // 3], max(totals)
        per_image = (totals[last] - totals[first]) / (last - first) / flags.batch_size
        last_epoch = max(parse_result(log), key=lambda epoch: epoch["epoch"])
        image_count = training.epochs * training.train_images
        return Timing(seconds, image_count, per_image), last_epoch["train"]["loss"]

    def _validate(
        self, directory: Path, arguments: list[object], flags: Flags, environment: Environment
    ) -> tuple[Timing, Metrics]:
        arguments = [*arguments, "--log-freq", 1]
        seconds, log = self._run("validate.py", directory, arguments, flags, environment)
        batch_seconds = list(map(float, re.findall(r"Time: ([\d.]+)s", log)))
        image_count = len(list(directory.glob("*/*")))
        timing = Timing(
            seconds, image_count, average_steady_state(batch_seconds) / flags.batch_size
        )
        loss = re.findall(r"Loss: +\S+ \( *(\S+)\)", log)[-1]  # the JSON result omits it
        return timing, Metrics(image_count, parse_result(log)["top1"], float(loss))

    def _run(
        self,
        script: str,
        directory: Path,
        arguments: list[object],
        flags: Flags,
        environment: Environment,
    ) -> tuple[float, str]:
        device = self.context.select_device(self.model)
        if device.precision == "float32":  # both scripts would otherwise use TF32 on a GPU
            environment = {**environment, "NVIDIA_TF32_OVERRIDE": "0"}
        # -P keeps the checkout's own timm off the path, so that both sides use the installed one.
        command = [sys.executable, "-P", self.context.timm_directory / script]
        command += ["--data-dir", directory, "--model", self.model.checkpoint]
        command += ["--device", device.kind, *arguments, *self._list_speed_arguments(flags)]
        return time_command(command, environment)

    def _list_speed_arguments(self, flags: Flags) -> list[str]:
        device = self.context.select_device(self.model)
        switches = {
            "--channels-last": flags.channels_last,
            "--torchcompile": flags.compile,
            "--pin-mem": device.kind == "cuda",
            f"--amp --amp-dtype {device.precision}": device.precision != "float32",
        }
        enabled = " ".join(switch for switch, is_enabled in switches.items() if is_enabled)
        counts = f"-b {flags.batch_size} -j {flags.worker_count}"
        return [*counts.split(), *enabled.split(), *self.context.peer_arguments]

    def _list_cifar_arguments(self) -> list[object]:
        class_map = self._write_lines(range(synthetic.CLASS_COUNT))
        arguments = ["--num-classes", synthetic.CLASS_COUNT, "--class-map", class_map]
        return arguments + _list_input_arguments(self.model.get_upscaling("paper"))

    def _write_lines(self, lines: Sequence[object]) -> Path:
        path = self.context.create_directory() / "lines.txt"
        path.write_text("".join(f"{line}\n" for line in lines))
        return path


def _list_input_arguments(preprocessing: Preprocessing) -> list[object]:
    return [
        *("--img-size", preprocessing.crop, "--interpolation", preprocessing.interpolation),
        *("--crop-pct", preprocessing.crop / preprocessing.resize),
        *("--mean", *preprocessing.mean, "--std", *preprocessing.std),
    ]


def get_default_flags(context: Context, batch_size: int) -> Flags:
    """On a CPU, workers take cores from the model."""
    is_cuda = context.select_device().kind == "cuda"
    return Flags(batch_size, cpu_count() if is_cuda else max(1, cpu_count() // 4))


@cache
def search_validation_flags(peer: Peer, allows_compile: bool) -> Flags:
    """Try the flags one at a time. A GPU gets the usual ones, since decoding limits it."""
    context, (batch_size, *other_sizes) = peer.context, peer.context.size.peer_batch_sizes
    changes = [{"batch_size": size} for size in other_sizes]
    if context.select_device().kind != "cuda":
        changes += [{"channels_last": False}, {"worker_count": 0}]
    if allows_compile:
        changes.append({"compile": True})

    def measure(flags: Flags) -> float:
        directory = context.require_jpegs(context.size.inference_image_count)
        timing, _ = peer.validate(directory, IMAGENET, flags, context.create_environment())
        return timing.seconds_per_image

    return search_flags(measure, get_default_flags(context, batch_size), changes)
