"""Inference from JPEG files, against validate.py."""

from collections.abc import Iterator
from itertools import product

from benchmarks import synthetic
from benchmarks.context import Context
from benchmarks.processes import call_worker
from benchmarks.results import Metrics, Row, check_metrics, create_ratio_row
from benchmarks.timm_scripts import Peer, search_validation_flags
from paperlib.catalog.imagenet import IMAGENET
from paperlib.catalog.models import IMAGENET_MODELS

STEADY_STATE_TARGET, BIT_STEADY_STATE_TARGET = 1.2, 1.5
STUDY_TARGET = 2


def measure_steady_state(context: Context) -> Iterator[Row]:
    """One model at a time, without start-up or compilation."""
    count = context.size.inference_image_count
    directory = context.require_jpegs(count)
    for name in context.size.inference_models:
        model, environment = IMAGENET_MODELS[name], context.create_environment()
        peer, precision = Peer(context, model), context.select_device(model).precision
        flags = search_validation_flags(peer, allows_compile=True)
        arguments = {"weights_path": context.require_weights(model), "directory": directory}
        repeats = []
        for _ in range(context.size.repeat_count):
            _, result = call_worker(
                "time_inference", environment, model=name, precision=precision, **arguments
            )
            timing, metrics = peer.validate(directory, IMAGENET, flags, environment)
            check_metrics(name, Metrics(**result["metrics"]), metrics, precision)
            repeats.append((result["seconds_per_image"], timing.seconds_per_image))
        job = f"{model.label} in the steady state, {precision}, {count:,} JPEG files"
        target = BIT_STEADY_STATE_TARGET if model.family == "BiT" else STEADY_STATE_TARGET
        command = peer.format_command("validate.py", flags)
        yield create_ratio_row(job, command, repeats, target, unit="image")


def measure_study(context: Context) -> Iterator[Row]:
    """Tables 1 and 2 from an empty store, against one validate.py per model and dataset."""
    models = [IMAGENET_MODELS[name] for name in context.size.inference_models]
    data_directory, count = context.create_data_directory(models), context.size.study_image_count
    sizes = synthetic.write_study_datasets(data_directory, count)
    peers = [Peer(context, model) for model in models]
    # The peer would compile again for each dataset, which takes longer than it saves.
    flags = {peer: search_validation_flags(peer, allows_compile=False) for peer in peers}
    parameters = {"model": context.size.inference_models, "precision": context.precision}

    repeats, repeats_without_startup = [], []
    for _ in range(context.size.repeat_count):
        environment = context.create_environment(data_directory, sizes)
        seconds, results = call_worker("run_study", environment, **parameters)
        timings = []
        for peer, dataset in product(peers, synthetic.STUDY_DATASETS):
            name = f"{peer.model.name} on {dataset.name}"
            timing, metrics = peer.validate(
                data_directory / dataset.directory,
                dataset,
                flags[peer],
                context.create_environment(),
            )
            precision = context.select_device(peer.model).precision
            check_metrics(name, Metrics(**results[name]), metrics, precision)
            timings.append(timing)
        total_seconds = sum(timing.seconds for timing in timings)
        repeats.append((seconds, total_seconds))
        startup_seconds = sum(timing.startup_seconds for timing in timings)
        repeats_without_startup.append((seconds, total_seconds - startup_seconds))

    labels = ", ".join(model.label for model in models)
    job = f"Tables 1 and 2: {labels}, on {len(sizes)} datasets of {count:,} JPEG files"
    commands = ", ".join(dict.fromkeys(p.format_command("validate.py", flags[p]) for p in peers))
    yield create_ratio_row(job, commands, repeats, STUDY_TARGET)
    job = "The same, with start-up counted for paperlib only"
    yield create_ratio_row(job, commands, repeats_without_startup, STUDY_TARGET)
