"""The comparisons of claims 8 to 14, on Tables 3 to 5 and Figure 1."""

from collections.abc import Iterator
from itertools import product

from paperlib.catalog.cifar import CIFAR10, CIFAR100
from paperlib.catalog.datasets import DatasetSpec, Task
from paperlib.catalog.models import PRETRAINED_MODELS, SUFFIX_21K, ModelSpec
from paperlib.catalog.published import get_published_value
from paperlib.catalog.training import (
    PAPER_LEARNING_RATES,
    TrainingConfig,
    get_published_learning_rate,
)
from paperlib.claims.evidence import (
    BIT_LIKE_FAMILIES,
    MINUS,
    Evidence,
    Kind,
    get_estimate,
    name_pair,
)
from paperlib.claims.rules import (
    AUROC_MARGIN,
    CLEAN_ACCURACY_MARGIN,
    ECE_MARGIN,
    NEGATIVE,
    POSITIVE,
    Comparison,
    Region,
)
from paperlib.stats.estimates import Estimate, compute_unpaired_difference

TASKS = (CIFAR10, CIFAR100)
MIN_NORM_RATIO = 2  # our reading of the paper's "much further away"
SEPARATION_THRESHOLD = 90  # the percentage of a dataset whose nearest neighbour is in it

type Pair = tuple[ModelSpec, ModelSpec]


def compare_clean_results(evidence: Evidence) -> Iterator[Comparison]:
    cnns = [PRETRAINED_MODELS["bit_r101x3"]]
    if evidence.kind == Kind.RELATED:
        cnns = evidence.select_family(*BIT_LIKE_FAMILIES)
    for pair in product(cnns, [PRETRAINED_MODELS["vit_b16"]]):
        regions = {"accuracy": Region(low=-CLEAN_ACCURACY_MARGIN), "ece": Region(high=ECE_MARGIN)}
        for metric, region in regions.items():
            yield _compare_pair(evidence, pair, CIFAR10, CIFAR10.test, metric, region)
        easier, harder = (_subtract_runs(evidence, pair, t, t.test, "accuracy") for t in TASKS)
        change = compute_unpaired_difference(harder, easier) if harder and easier else None
        quantity = f"Accuracy difference on CIFAR-100 {MINUS} on CIFAR-10"
        yield Comparison(quantity, name_pair(*pair), NEGATIVE, change)


def compare_pretraining(evidence: Evidence) -> Iterator[Comparison]:
    groups = {
        "CNNs": (BIT_LIKE_FAMILIES, POSITIVE),
        "ViTs": (("ViT",), Region(high=CLEAN_ACCURACY_MARGIN)),
    }
    for name, (families, region) in groups.items():
        quantity = f"{name}: accuracy from ImageNet-21k {MINUS} from ImageNet-1K"
        pairs = [
            (PRETRAINED_MODELS[f"{model.name}_{SUFFIX_21K}"], model)
            for model in evidence.select_family(*families)
            if f"{model.name}_{SUFFIX_21K}" in PRETRAINED_MODELS
        ]
        for task, pair in product(TASKS, pairs):
            difference = _subtract_runs(evidence, pair, task, task.test, "accuracy")
            yield Comparison(quantity, f"{pair[1].label} on {task.label}", region, difference)
        if not pairs:
            yield Comparison(quantity, "a model with both checkpoints", region, None)


def compare_corruption_results(evidence: Evidence) -> Iterator[Comparison]:
    for task in TASKS:
        assert task.corrupted
        datasets = task.corrupted, task.regenerated
        yield from _compare_with_each_vit(evidence, task, datasets, "accuracy", NEGATIVE)
        yield from _compare_with_each_vit(evidence, task, datasets, "ece", POSITIVE)


def compare_ood_results(evidence: Evidence) -> Iterator[Comparison]:
    competitive = Region(low=-AUROC_MARGIN)
    for task, near_region in ((CIFAR10, competitive), (CIFAR100, NEGATIVE)):
        yield from _compare_with_each_vit(evidence, task, task.far_ood, "auroc", competitive)
        yield from _compare_with_each_vit(evidence, task, task.ood[:1], "auroc", near_region)


def compare_learning_rates(evidence: Evidence) -> Iterator[Comparison]:
    cnns, vits = evidence.select_family(*BIT_LIKE_FAMILIES), evidence.select_family("ViT")
    for task, pair in product(TASKS, product(cnns, vits)):
        high, low = (
            _subtract_runs(evidence, pair, task, task.test, "accuracy", rate)
            for rate in PAPER_LEARNING_RATES
        )
        if high and low:
            regions = (POSITIVE, NEGATIVE) if high.value > low.value else (NEGATIVE, POSITIVE)
            subject = f"{name_pair(*pair)} on {task.label}"
            for rate, region, estimate in zip(
                PAPER_LEARNING_RATES, regions, (high, low), strict=True
            ):
                yield Comparison(f"Accuracy difference at lr {rate:g}", subject, region, estimate)


def compare_first_epoch(evidence: Evidence) -> Iterator[Comparison]:
    test = CIFAR10.test
    for model in evidence.select_family("ViT", *BIT_LIKE_FAMILIES):
        full_size, downscaled = (
            _select_dataset(evidence, (model,), CIFAR10.mapped[start::2], "accuracy")
            for start in (0, 1)
        )
        rows = {
            (dataset, epoch): evidence.find_row(model, dataset, "accuracy", epoch=epoch)
            for dataset, epoch in product((test, full_size, downscaled), (0, 1))
        }
        for dataset, region in ((test, POSITIVE), (full_size, NEGATIVE)):
            change = evidence.subtract_rows(rows[dataset, 1], rows[dataset, 0])
            quantity = f"Accuracy on {dataset.label}: epoch 1 {MINUS} epoch 0"
            yield Comparison(quantity, model.label, region, change)
        for epoch, region in enumerate((NEGATIVE, POSITIVE)):
            difference = evidence.subtract_rows(rows[test, epoch], rows[downscaled, epoch])
            quantity = f"Accuracy at epoch {epoch}: {test.label} {MINUS} {downscaled.label}"
            yield Comparison(quantity, model.label, region, difference)


def compare_embeddings(evidence: Evidence) -> Iterator[Comparison]:
    for model in evidence.models:
        far = _select_dataset(evidence, (model,), CIFAR10.far_ood, "same_set_neighbour")
        for dataset in (CIFAR10.test, CIFAR10.ood[0], far):
            rows = [
                evidence.find_row(model, dataset, metric, epoch=1, train_images=CIFAR10.train.size)
                for metric in ("median_norm_ratio", "median_norm_before_ratio")
            ]
            largest = max(filter(None, rows), key=lambda row: row["value"], default=None)
            quantity, subject = (
                "Median norm, epoch 1 over epoch 0",
                f"{model.label}, {dataset.label}",
            )
            yield Comparison(quantity, subject, Region(low=MIN_NORM_RATIO), get_estimate(largest))
        regions = Region(high=SEPARATION_THRESHOLD), Region(low=SEPARATION_THRESHOLD)
        for epoch, region in enumerate(regions):
            row = evidence.find_row(model, far, "same_set_neighbour", epoch=epoch)
            quantity = f"Nearest neighbours within {far.label} at epoch {epoch}"
            yield Comparison(quantity, model.label, region, get_estimate(row))


def _subtract_runs(
    evidence: Evidence,
    pair: Pair,
    task: Task,
    dataset: DatasetSpec,
    metric: str,
    learning_rate: float | None = None,
) -> Estimate | None:
    """Each model has its published learning rate, unless `learning_rate` sets one for both."""
    keys: dict[str, object] = {"task": task.name}
    if evidence.is_paired and not learning_rate:
        # A short run measures how fast a model adapts, which bears only on the rate's effect.
        keys["epochs"] = TrainingConfig(0).epochs
    rows = (
        evidence.find_row(
            model,
            dataset,
            metric,
            lr=learning_rate or get_published_learning_rate(model, task),
            **keys,
        )
        for model in pair
    )
    return evidence.subtract_rows(*rows)


def _select_dataset(
    evidence: Evidence,
    models: tuple[ModelSpec, ...],
    datasets: tuple[DatasetSpec, ...],
    metric: str,
) -> DatasetSpec:
    """Return the first of `datasets` that all `models` have. The first is the paper's."""
    for dataset in datasets:
        if all(evidence.find_row(model, dataset, metric) for model in models):
            return dataset
    return datasets[0]


def _compare_pair(
    evidence: Evidence, pair: Pair, task: Task, dataset: DatasetSpec, metric: str, region: Region
) -> Comparison:
    name = "Accuracy" if metric == "accuracy" else metric.upper()
    quantity = f"{name} difference on {dataset.label}"
    if dataset != task.test:
        quantity += f", fine-tuned on {task.label}"
    difference = _subtract_runs(evidence, pair, task, dataset, metric)
    return Comparison(quantity, name_pair(*pair), region, difference)


def _compare_with_each_vit(
    evidence: Evidence, task: Task, datasets: tuple[DatasetSpec, ...], metric: str, region: Region
) -> Iterator[Comparison]:
    cnns = evidence.select_family(*BIT_LIKE_FAMILIES)
    if evidence.kind != Kind.RELATED:
        # The best by its published value, so that no reproduced result enters the selection.
        select_best = min if metric == "ece" else max
        cnns = [select_best(cnns, key=lambda cnn: _get_table_value(cnn, task, datasets[0], metric))]
    for pair in product(cnns, evidence.select_family("ViT")):
        dataset = _select_dataset(evidence, pair, datasets, metric)
        yield _compare_pair(evidence, pair, task, dataset, metric, region)


def _get_table_value(model: ModelSpec, task: Task, dataset: DatasetSpec, metric: str) -> float:
    setting = f"start={model.start};lr={get_published_learning_rate(model, task):g}"
    value = get_published_value(task.table, model.published_label, dataset.name, setting, metric)
    assert value is not None
    return value
