"""paperlib's side of the jobs, in a new process: python -m benchmarks.worker FUNCTION JSON"""

import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import RESULT_MARKER
from paperlib import analysis, jobs
from paperlib.catalog.labels import get_label_space
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.config import FinetuneConfig, InferenceConfig, load_config

WARMUP_STEP_COUNT = 4


def run_study(**parameters: Any) -> dict[str, Any]:
    """Compute the records of Tables 1 and 2. Return the metrics by model and dataset."""
    config = load_config(InferenceConfig, scale="paper", **parameters)
    plan = jobs.plan_inference(config, roles=("clean", "shift", "ood"))
    data_directory = Path(os.environ["PAPERLIB_DATA"])
    selected_jobs = []
    for job in plan.jobs:
        parts = [p for p in job.split() if (data_directory / p.keys[0].dataset.directory).exists()]
        selected_jobs.append(job.join(parts))
    jobs.run_jobs(jobs.Plan(config, tuple(selected_jobs)))

    from paperlib.store.store import open_store

    store, metrics = open_store(config.catalog), {}
    for job in selected_jobs:
        for key in job.keys:
            record = store.find_largest_record(key, source="user")
            # An OOD image has no label, but validate.py takes its directory for one.
            labels = get_label_space(key.dataset.spaces[0]).get_labels(record.load_ids())
            name = f"{key.model.name} on {key.dataset.name}"
            metrics[name] = _compute_metrics(record.load_columns(), labels)
    return metrics


def run_finetuning(**parameters: Any) -> dict[str, Any]:
    """Fine-tune and test one model. Return its weights path, and its metrics by dataset."""
    config = load_config(FinetuneConfig, **parameters)
    jobs.run_jobs(jobs.plan_finetuning(config))
    (weights_path,) = Path(os.environ["PAPERLIB_STORE"]).glob("finetuned/*/*/model.safetensors")
    records = analysis.load_records(config, experiment="finetune")
    records = records[records["model"].isin(config.model_names) & (records["role"] != "ood")]
    metrics = {}
    for _, record in records.drop_duplicates("dataset").iterrows():
        columns = analysis.load_predictions(record)
        metrics[record["dataset"]] = _compute_metrics(columns, columns["label"])
    return {"weights_path": str(weights_path), "metrics": metrics}


def time_inference(model: str, weights_path: str, directory: str, precision: str) -> dict[str, Any]:
    """Time the path from JPEG files to logits, after loading and compiling as for a long job."""
    from paperlib.compute.classifier import TimmClassifier
    from paperlib.compute.device import select_device
    from paperlib.compute.inference import run_inference
    from paperlib.compute.models import load_pretrained
    from paperlib.data.loader import open_files
    from paperlib.stats.scores import compute_columns

    spec = IMAGENET_MODELS[model]
    device = select_device(precision, spec.family)
    classifier = TimmClassifier(load_pretrained(spec, Path(weights_path)), device)
    classifier.prepare(math.inf, spec.paper)
    files = {f"{p.parent.name}/{p.name}": p for p in sorted(Path(directory).glob("*/*"))}
    warmup_files = dict(list(files.items())[: 8 * device.batch_size])
    run_inference(classifier, open_files(warmup_files, spec.paper), spec.paper)
    start_time = time.perf_counter()
    logits = run_inference(classifier, open_files(files, spec.paper), spec.paper)["logits"]
    seconds = time.perf_counter() - start_time
    labels = np.array(get_label_space("imagenet").get_labels(list(files)))
    metrics = _compute_metrics(compute_columns(logits, labels), labels)
    return {"seconds_per_image": seconds / len(files), "metrics": metrics}


def time_training(
    model: str, weights_path: str, images_path: str, precision: str, **training: Any
) -> dict[str, float]:
    """Time one epoch, with the optimizations of the paper's full recipe and after a warm-up."""
    import torch

    from paperlib.catalog.cifar import CIFAR10
    from paperlib.catalog.training import RunSpec, TrainingConfig
    from paperlib.compute import cuda
    from paperlib.compute.device import select_device
    from paperlib.compute.models import load_finetuned
    from paperlib.compute.training import BatchLoader, StepRunner
    from paperlib.data.loader import ImageSource

    spec, config, arrays = IMAGENET_MODELS[model], TrainingConfig(**training), np.load(images_path)
    device = select_device(precision, spec.family)
    module = load_finetuned(spec, Path(weights_path), CIFAR10.train.class_count)
    options = cuda.select_cuda_options(module, device, math.inf, sys.maxsize)
    run = RunSpec(spec, CIFAR10, config, spec.get_upscaling("paper"))
    runner = StepRunner(module, run, device, options)
    runner.configure_optimizer()
    images = ImageSource(arrays["labels"].astype(str), arrays["labels"], arrays["pixels"])
    loader = BatchLoader(images, config, device)

    def run_steps(count: int) -> float:
        rows = [runner.run_step(loader.load_batch(s), config.learning_rate) for s in range(count)]
        return torch.stack(rows)[:, 0].mean().item()  # reading the loss waits for the device

    run_steps(WARMUP_STEP_COUNT if device.kind == "cuda" else 1)
    start_time = time.perf_counter()
    loss = run_steps(config.step_count)
    return {"seconds_per_image": (time.perf_counter() - start_time) / len(images), "loss": loss}


def time_intervals(path: str, resample_count: int) -> dict[str, Any]:
    """Time the estimates without the imports, which the peer's time excludes too."""
    import scipy.stats  # noqa: F401

    from paperlib import stats

    columns = dict(np.load(path))
    is_outlier = columns.pop("is_outlier")
    scores = columns["confidence"][~is_outlier], columns["confidence"][is_outlier]
    start_time = time.perf_counter()
    columns |= stats.convert_confidence(columns["confidence"])
    estimates = {
        name: stats.estimate_classification_metric(name, columns)
        for name in ("accuracy", "ece", "adaece")
    }
    estimates["auroc"] = stats.estimate_auroc(*scores)
    estimates["aupr"] = stats.estimate_aupr(*scores, resample_count=resample_count)
    values = {name: [e.value, e.low, e.high] for name, e in estimates.items()}
    return {"seconds": time.perf_counter() - start_time, "estimates": values}


def _compute_metrics(columns: Any, labels: Any) -> dict[str, Any]:
    loss = float(columns["nll"].mean()) if (columns["label"] >= 0).all() else None
    accuracy = 100 * float(np.mean(columns["prediction"] == labels))
    return {"image_count": len(labels), "accuracy": accuracy, "loss": loss}


if __name__ == "__main__":
    result = globals()[sys.argv[1]](**json.loads(sys.argv[2]))
    print(RESULT_MARKER + json.dumps(result))
