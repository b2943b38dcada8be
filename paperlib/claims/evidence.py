"""Bodies of evidence: groups of estimates that share one experimental setting."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

import pandas as pd

from paperlib import analysis
from paperlib.analysis.frames import Row, list_rows
from paperlib.analysis.published import OUTLIER_FRACTIONS
from paperlib.catalog.datasets import DatasetSpec
from paperlib.catalog.imagenet import IMAGENET, IMAGENET_A, IMAGENET_O, IMAGENET_R, IMAGENET_SAMPLE
from paperlib.catalog.models import (
    FIGURE_1_MODELS,
    PAPER_MODELS,
    PAPER_PRETRAINED_MODELS,
    PRETRAINED_MODELS,
    TABLE_3_MODELS,
    ModelSpec,
)
from paperlib.catalog.preprocessing import MODE_LABELS
from paperlib.catalog.registry import CATALOG
from paperlib.config import Config
from paperlib.errors import UnpairedError
from paperlib.stats.estimates import Estimate, compute_unpaired_difference
from paperlib.stats.summaries import estimate_published

# ConvNeXt-B is a proxy for BiT, as a CNN pre-trained on ImageNet-21k. A plain ResNet is not.
BIT_LIKE_FAMILIES = ("BiT", "ConvNeXt")
MINUS = "\N{MINUS SIGN}"
_PAPER_DATASETS = (IMAGENET, IMAGENET_R, IMAGENET_A, IMAGENET_O)
_BUDGET_KEYS = ["train_images", "epochs", "batch_size", "optimizer", "weight_decay"]


class Kind(StrEnum):
    """The kinds of evidence, which are never pooled."""

    PUBLISHED = "published"
    REPRODUCED = "reproduced"
    RELATED = "related"


@dataclass(frozen=True, eq=False)
class Evidence:
    """The estimates of one setting.

    Unless `kind` is RELATED, `models` and `datasets` are the paper's, whether run or not.
    """

    kind: Kind
    label: str
    estimates: pd.DataFrame
    models: Sequence[ModelSpec]
    datasets: Sequence[DatasetSpec] = ()  # of an ImageNet benchmark
    is_paired: bool = True  # False for values that others published
    is_proxy: bool = False

    def select_family(self, *families: str) -> list[ModelSpec]:
        return [model for model in self.models if model.family in families]

    def find_row(
        self, model: ModelSpec, dataset: DatasetSpec, metric: str, **keys: Any
    ) -> Row | None:
        """Return the first matching row, which has the lowest seed, or None."""
        rows = self._rows.get((model.name, dataset.name, metric), [])
        return next((row for row in rows if all(row[k] == v for k, v in keys.items())), None)

    def subtract_rows(self, candidate: Row | None, baseline: Row | None) -> Estimate | None:
        """Return the difference, paired if both rows are measurements on the same images."""
        if not (candidate and baseline):
            return None
        if not self.is_paired or candidate["dataset"] != baseline["dataset"]:
            return compute_unpaired_difference(candidate["estimate"], baseline["estimate"])
        try:
            return analysis.compute_row_difference(candidate, baseline)
        except UnpairedError:
            return None

    @cached_property
    def _rows(self) -> dict[tuple[str, str, str], list[Row]]:
        rows: dict[tuple[str, str, str], list[Row]] = {}
        for row in list_rows(self.estimates):
            rows.setdefault((row["model"], row["dataset"], row["metric"]), []).append(row)
        return rows


def name_pair(candidate: ModelSpec, baseline: ModelSpec) -> str:
    """Return the name of the difference between two models."""
    return f"{candidate.label} {MINUS} {baseline.label}"


def get_estimate(row: Row | None) -> Estimate | None:
    """Return the estimate of a row that `Evidence.find_row` may not have found."""
    return row["estimate"] if row else None


def load_imagenet_evidence(config: Config, with_ood: bool) -> Iterator[Evidence]:
    """Yield the evidence on Tables 1 and 2, the closest to the paper's setting first."""
    records = _load_records(config, "imagenet").query("role != 'extra'")
    estimates = analysis.compute_classification_metrics(
        records, ["accuracy", "ece"], bins=config.bins
    )
    if with_ood:
        fractions = list(OUTLIER_FRACTIONS.values())
        ood = analysis.compute_ood_metrics(
            records, positive=["ood", "ind"], outlier_fraction=fractions
        )
        estimates = pd.concat([estimates, ood], ignore_index=True)
    yield load_published_imagenet_evidence()
    reproduced = _select_reproduced(estimates)
    label = "whole datasets, standard preprocessing"
    yield Evidence(Kind.REPRODUCED, label, reproduced, PAPER_MODELS, _PAPER_DATASETS)
    for benchmark in CATALOG.benchmarks:
        in_benchmark = estimates[estimates["benchmark"] == benchmark.name]
        for mode, group in in_benchmark.groupby("preprocessing", sort=False):
            is_proxy = benchmark.clean[0].status == "proxy"
            label = f"{'proxy' if is_proxy else 'real'} datasets, {MODE_LABELS[str(mode)]}"
            models, rows = _list_models(group), group
            if "clean" not in set(group["role"]):  # pairs are matched on the biased sample instead
                is_sample = estimates["dataset"] == IMAGENET_SAMPLE.name
                rows = pd.concat(
                    [estimates[is_sample & (estimates["preprocessing"] == mode)], group]
                )
                label += ", clean images from the biased sample"
            names = set(rows["dataset"])
            datasets = [d for b in CATALOG.benchmarks for d in b.roles if d.name in names]
            yield Evidence(Kind.RELATED, label, rows, models, datasets, is_proxy=is_proxy)
    timm = analysis.load_timm_published()
    timm["estimate"] = pd.Series(
        [estimate_published("accuracy", row["published"], row["n"]) for row in list_rows(timm)]
    )
    label = "timm's published values, native preprocessing"
    yield Evidence(Kind.RELATED, label, timm, PAPER_MODELS, _PAPER_DATASETS, is_paired=False)


def load_published_imagenet_evidence() -> Evidence:
    """Return the paper's Tables 1 and 2."""
    cells = analysis.load_published([1, 2])
    return Evidence(Kind.PUBLISHED, "Tables 1 and 2", cells, PAPER_MODELS, _PAPER_DATASETS, False)


def load_finetune_evidence(config: Config) -> Iterator[Evidence]:
    """Yield the evidence on Tables 4 and 5, the longest training first."""
    records = _load_records(config, "finetune").query("held_out == 0")
    classification = analysis.compute_classification_metrics(
        records, ["accuracy", "ece"], bins=config.bins
    )
    parts = [
        analysis.average_estimates(classification),
        analysis.compute_ood_metrics(records, "auroc"),
    ]
    estimates = pd.concat(parts, ignore_index=True).sort_values("seed", kind="stable")
    models, cells = PAPER_PRETRAINED_MODELS, analysis.load_published([4, 5])
    yield Evidence(Kind.PUBLISHED, "Tables 4 and 5", cells, models, is_paired=False)
    label = "the paper's recipe, whole datasets"
    yield Evidence(Kind.REPRODUCED, label, _select_reproduced(estimates), models)
    yield from _group_by_budget(estimates, "{epochs} epochs on {train_images:,} images")


def load_snapshot_evidence(config: Config) -> Iterator[Evidence]:
    """Yield the evidence on Table 3, the longest epoch first."""
    records = _load_records(config, "snapshot")
    estimates = analysis.compute_classification_metrics(records, "accuracy")
    cells = analysis.load_published(3)
    yield Evidence(Kind.PUBLISHED, "Table 3", cells, TABLE_3_MODELS, is_paired=False)
    yield from _split_first_epoch(estimates, TABLE_3_MODELS)


def load_embedding_evidence(config: Config) -> Iterator[Evidence]:
    """Yield the evidence on Figure 1, which has no published values."""
    records = _load_records(config, "embedding").query("task == 'cifar10' and family == 'ViT'")
    metrics = ["same_set_neighbour", "median_norm_ratio", "median_norm_before_ratio"]
    yield from _split_first_epoch(
        analysis.compute_embedding_metrics(records, metrics), FIGURE_1_MODELS
    )


def _load_records(config: Config, experiment: str) -> pd.DataFrame:
    """Omit the smoke scale and a user's datasets and models, which do not test the claims."""
    records = analysis.load_records(config, experiment)
    return records[records["model"].isin(list(PRETRAINED_MODELS)) & (records["status"] != "user")]


def _select_reproduced(estimates: pd.DataFrame) -> pd.DataFrame:
    return estimates.query("scale == 'paper' and preprocessing == 'paper'")


def _list_models(estimates: pd.DataFrame) -> list[ModelSpec]:
    return [PRETRAINED_MODELS[name] for name in estimates["model"].unique()]


def _split_first_epoch(estimates: pd.DataFrame, models: Sequence[ModelSpec]) -> Iterator[Evidence]:
    """Keep each model's one training in each setting, so that two are never combined."""
    run_keys = ["model", "preprocessing", *_BUDGET_KEYS, "lr", "seed"]
    trainings = [
        training
        for _, training in estimates.groupby(run_keys, sort=False)
        if {0, 1} <= set(training["epoch"])
    ]
    trainings.sort(key=lambda rows: (-rows["is_paper_recipe"].sum(), -rows["dataset"].nunique()))
    selected: dict[object, pd.DataFrame] = {}
    for training in trainings:
        selected.setdefault(tuple(training.iloc[0][run_keys[:-2]]), training)
    estimates = pd.concat(selected.values()) if selected else estimates.iloc[:0]
    label = "the paper's recipe, whole datasets"
    yield Evidence(Kind.REPRODUCED, label, _select_reproduced(estimates), models)
    yield from _group_by_budget(estimates, "an epoch of {train_images:,} images")


def _group_by_budget(estimates: pd.DataFrame, label_template: str) -> Iterator[Evidence]:
    groups = [group for _, group in estimates.groupby([*_BUDGET_KEYS, "preprocessing"], sort=False)]
    groups.sort(key=lambda group: -(group["epochs"] * group["train_images"]).max())
    for group in groups:
        if group["is_alias"].all():
            continue
        first = list_rows(group.iloc[:1])[0]
        parts = [label_template.format(**first), f"batch size {first['batch_size']}"]
        if first["optimizer"] != "sgd" or first["weight_decay"]:
            parts.append(f"{first['optimizer']} with weight decay {first['weight_decay']:g}")
        if first["preprocessing"] != "paper":
            parts.append(MODE_LABELS[first["preprocessing"]])
        yield Evidence(Kind.RELATED, ", ".join(parts), group, _list_models(group))
