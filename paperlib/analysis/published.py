"""Published values as frames, and the cell of the paper that an estimate corresponds to."""

import csv
import math
from functools import cache
from typing import Any

import pandas as pd

from paperlib.analysis import frames
from paperlib.analysis.frames import Row
from paperlib.catalog import models
from paperlib.catalog.datasets import DatasetSpec, MappedDatasetSpec
from paperlib.catalog.imagenet import IMAGENET, IMAGENET_O, REAL_BENCHMARK
from paperlib.catalog.models import ModelSpec
from paperlib.catalog.published import (
    PUBLISHED_TABLE,
    SIZES_TABLE,
    TIMM_TABLE,
    get_published_value,
)
from paperlib.catalog.registry import CATALOG
from paperlib.catalog.training import RunSpec, TrainingConfig
from paperlib.stats.calibration import DEFAULT_BINS
from paperlib.stats.summaries import estimate_published
from paperlib.store import schema

type Cell = tuple[int, str, str, str, str]  # table, model, dataset, setting and metric

OUTLIER_FRACTIONS = {"imbalanced": 1 / 6, "balanced": 1 / 2}  # of Table 2
IMAGENET_O_INLIER_COUNT = 10_000  # the validation images of its 200 classes
_SIZE_METRIC = "params_millions"
_SIZED_MODELS = (*models.IMAGENET_MODELS.values(), *models.PATCH_32_MODELS.values())
_PAPER_OPTIONS = {
    "preprocessing": "paper",
    "status": "official",
    "bins": DEFAULT_BINS,
    "temperature_scaling": False,
    "score": "msp",
}
_MODEL_COLUMNS = ("model", "model_label", "family", "parameters", "multiply_adds")
_CELL_COLUMNS = (
    *("table", "experiment", *_MODEL_COLUMNS, "benchmark", "dataset", "dataset_label", "role"),
    *("preprocessing", "task", "task_label", "start", "lr", "epoch", "positive"),
    *("outlier_fraction", "metric", "published", "n", "estimate"),
)
_REPRODUCED_COLUMNS = ("value", "low", "high", "n", "scale", "estimate")


def load_published(table: int | list[int] | None = None) -> pd.DataFrame:
    """Load the measurements that the paper reports.

    Args:
        table: The number of a table from 1 to 5, or several. None loads all.

    Returns:
        One row for each cell, in the paper's order, with the key columns of an estimates frame,
        `table` and `published`. `n` is the size of the paper's test set. `estimate` has the
        interval that this size implies for accuracy and AUROC. There is no `value` column, which
        is reserved for reproduced numbers.
    """
    return frames.create_frame([row for _, row in _select_cells(table)], _CELL_COLUMNS)


def merge_published(estimates: pd.DataFrame, table: int | list[int] | None = None) -> pd.DataFrame:
    """Put each published cell next to its reproduction.

    Of several estimates of one cell, the one on the most images is used, and of those the first,
    which has the lowest seed. Its distance from the published value never enters the selection.

    Args:
        estimates: A frame of estimates. Those without a published value are ignored.
        table: The number of a table, or several. None selects all.

    Returns:
        The rows of `load_published`, with the reproduced `value`, `low`, `high`, `n`, `scale` and
        `estimate`, which are missing for a cell that was not run. `is_reproduced` requires the
        whole dataset. `contains_published` tells whether the interval contains the published
        value, allowing for its rounding to two decimals.
    """
    is_metric = estimates["baseline"].isna() if "baseline" in estimates else True
    candidates = frames.list_rows(estimates[estimates["published"].notna() & is_metric])
    reproduced: dict[Cell | None, Row] = {}
    for row in sorted(candidates, key=lambda row: (row["scale"] != "paper", -row["n"])):
        reproduced.setdefault(find_cell(row), {name: row[name] for name in _REPRODUCED_COLUMNS})
    not_run = dict.fromkeys(_REPRODUCED_COLUMNS, math.nan)
    rows = [row | reproduced.get(cell, not_run) for cell, row in _select_cells(table)]
    merged = frames.create_frame(rows, _CELL_COLUMNS, _REPRODUCED_COLUMNS)
    return merged.assign(
        is_reproduced=merged["scale"] == "paper",
        contains_published=merged["published"].between(
            merged["low"] - 0.005, merged["high"] + 0.005
        ),
    )


def load_timm_published() -> pd.DataFrame:
    """Load the top-1 accuracies that timm reports under each model's native preprocessing.

    Returns:
        One row for each model and dataset, with timm's value as `published`, the side of its input
        in `pixels`, and the paper's value for the standard preprocessing as `paper_published`.
    """
    by_label = {model.label: model for model in _SIZED_MODELS}
    rows = []
    with TIMM_TABLE.open() as file:
        for entry in csv.DictReader(file):
            model = by_label[entry["model"]]
            for dataset, role in REAL_BENCHMARK.roles.items():
                if entry.get(dataset.name):
                    paper_value = get_published_value(1, model.label, dataset.name, "", "accuracy")
                    row = describe_model(model) | _describe_dataset(dataset, role)
                    row |= {"preprocessing": "native", "pixels": int(entry["pixels"])}
                    row |= {"metric": "accuracy", "published": float(entry[dataset.name])}
                    rows.append(row | {"paper_published": paper_value, "n": dataset.size})
    return pd.DataFrame(rows)


def load_model_sizes() -> pd.DataFrame:
    """Load the size of each ImageNet-1K architecture, and of the two ViTs with 32-pixel patches.

    Returns:
        One row for each model, with its counted `parameters`, its `multiply_adds` for one image of
        224 pixels, and the paper's count of parameters as `published_millions`.
    """
    rows = []
    for model in _SIZED_MODELS:
        millions = get_published_value(1, model.label, "", "", _SIZE_METRIC)
        rows.append(describe_model(model) | {"published_millions": millions})
    return pd.DataFrame(rows)


def describe_model(model: ModelSpec) -> Row:
    """Return the columns that describe `model`."""
    return {
        "model": model.name,
        "model_label": model.label,
        "family": model.family,
        "parameters": model.parameter_count,
        "multiply_adds": _read_multiply_adds().get(model.name, round(model.gmacs * 1e9)),
    }


def find_published_value(row: Row) -> float:
    """Return the paper's value for the estimate in `row`, or NaN."""
    cell = find_cell(row)
    value = get_published_value(*cell) if cell else None
    return math.nan if value is None else value


def find_cell(row: Row) -> Cell | None:
    """Return the cell that `row` would fill, or None if it deviates from the paper's protocol."""
    experiment = row["experiment"]
    if experiment not in ("imagenet", "finetune", "snapshot"):
        return None
    if any(not frames.is_missing(row.get(k)) and row[k] != v for k, v in _PAPER_OPTIONS.items()):
        return None
    if any(frames.get_key(row, frames.PART_KEYS)):
        return None
    view, is_ood = row["record"], row["role"] == "ood"
    model, run = view.source.key.model, view.run
    if model not in (models.PAPER_PRETRAINED_MODELS if run else models.PAPER_MODELS):
        return None
    target = row["dataset"], row["metric"]
    if experiment == "imagenet":
        if is_ood and row["inlier_dataset"] != IMAGENET.name:
            return None
        setting = format_ood_setting(row) if is_ood else ""
        return 2 if is_ood else 1, model.label, target[0], setting, target[1]
    if experiment == "snapshot":
        return 3, model.label, target[0], format_step_setting(row, with_seed=False), target[1]
    if is_ood:
        paper_options = "ood", run.task.get_outlier_fraction(view.dataset)
        if (row["positive"], row["outlier_fraction"]) != paper_options:
            return None
    setting = format_run_setting(run.replace_training(seed=0))
    return run.task.table, model.published_label, target[0], setting, target[1]


def format_ood_setting(row: Row) -> str:
    """Return the positive class and the balance as Table 2 spells them."""
    fraction = row["outlier_fraction"]
    names = [name for name, value in OUTLIER_FRACTIONS.items() if math.isclose(value, fraction)]
    return f"positive={row['positive']};{names[0] if names else f'outlier_fraction={fraction:g}'}"


def format_run_setting(run: RunSpec) -> str:
    """Return the setting of Tables 4 and 5, followed by each deviation from the paper's recipe."""
    rate = run.training.learning_rate
    defaults = schema.serialize_training(TrainingConfig(rate))
    parts = [f"start={run.model.start}"] if run.model.start else []
    parts.append(f"lr={rate:g}")
    for name, value in schema.serialize_training(run.training).items():
        if value != defaults.get(name):
            parts.append(f"{name}={value}")
    return ";".join(parts)


def format_step_setting(row: Row, with_seed: bool = True) -> str:
    """Return the setting of Table 3, followed by each deviation from the paper's protocol."""
    run, step = row["record"].run, int(row["step"])
    epoch, batch_index = divmod(step, run.training.steps_per_epoch)
    position = f"step={step}" if batch_index else f"epoch={epoch}"
    if not step:
        return position if row["rule"] == "top1" else f"{position};rule={row['rule']}"
    if not run.begins_as_published:
        return f"{position};{format_run_setting(run)}"
    return f"{position};seed={run.training.seed}" if with_seed and run.training.seed else position


def _describe_dataset(dataset: DatasetSpec, role: str) -> Row:
    return {"dataset": dataset.name, "dataset_label": dataset.label, "role": role}


def _select_cells(table: int | list[int] | None) -> list[tuple[Cell, Row]]:
    tables = ["1", "2", "3", "4", "5"]
    if table is not None:
        tables = frames.check_choices("table", list(map(str, frames.to_list(table))), tables)
    return [(cell, row) for cell, row in _read_cells() if str(cell[0]) in tables]


@cache
def _read_cells() -> list[tuple[Cell, Row]]:
    with PUBLISHED_TABLE.open() as file:
        _header, *entries = csv.reader(file)
    cells = []
    for table, label, dataset, setting, metric, value in entries:
        if metric != _SIZE_METRIC:
            cell = int(table), label, dataset, setting, metric
            row, sizes = _describe_cell(cell)
            estimate = estimate_published(metric, float(value), *sizes)
            row |= {"published": estimate.value, "n": estimate.n, "estimate": estimate}
            cells.append((cell, row))
    return cells


def _describe_cell(cell: Cell) -> tuple[Row, list[int]]:
    """Return the key columns of `cell`, and the sizes of the groups of images behind it."""
    table, label, dataset_name, setting, metric = cell
    options: dict[str, Any] = dict(item.partition("=")[::2] for item in setting.split(";"))
    if options.get("start") == models.SUFFIX_21K:
        label = f"{label}-{models.SUFFIX_21K}"
    model = next(model for model in models.PRETRAINED_MODELS.values() if model.label == label)
    row = describe_model(model) | {"table": table, "preprocessing": "paper", "metric": metric}
    task = next((task for task in CATALOG.tasks.values() if task.table == max(table, 4)), None)
    assert task
    roles = REAL_BENCHMARK.roles if table < 3 else task.roles | dict.fromkeys(task.mapped, "clean")
    dataset = next(dataset for dataset in roles if dataset.name == dataset_name)
    row |= _describe_dataset(dataset, roles[dataset])
    sizes = [dataset.size]
    if table < 3:
        row |= {"experiment": "imagenet", "benchmark": REAL_BENCHMARK.name}
        if dataset == IMAGENET_O:
            fraction = OUTLIER_FRACTIONS[setting.partition(";")[2]]
            row |= {"positive": options["positive"], "outlier_fraction": fraction}
            sizes.insert(0, IMAGENET_O_INLIER_COUNT)
        return row, sizes
    row |= {"task": task.name, "task_label": task.label, "start": model.start}
    if table == 3:
        if task.mapping and not isinstance(dataset, MappedDatasetSpec):
            sizes = [dataset.size * len(task.mapping.mapped_labels) // len(task.mapping.names)]
        return row | {"experiment": "snapshot", "epoch": float(options["epoch"])}, sizes
    if roles[dataset] == "ood":
        row |= {"positive": "ood", "outlier_fraction": task.get_outlier_fraction(dataset)}
        sizes.insert(0, task.test.size)
    return row | {"experiment": "finetune", "lr": float(options["lr"])}, sizes


@cache
def _read_multiply_adds() -> dict[str, int]:
    with SIZES_TABLE.open() as file:
        return {row["model"]: int(row["multiply_adds"]) for row in csv.DictReader(file)}
