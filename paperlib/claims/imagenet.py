"""The comparisons of claims 1 to 7, on Tables 1 and 2."""

from collections.abc import Iterator
from itertools import combinations, product
from typing import Any

from paperlib.analysis.published import OUTLIER_FRACTIONS
from paperlib.catalog.datasets import DatasetSpec
from paperlib.catalog.models import IMAGENET_MODELS, ModelSpec
from paperlib.catalog.registry import CATALOG
from paperlib.claims.evidence import (
    BIT_LIKE_FAMILIES,
    MINUS,
    Evidence,
    Kind,
    get_estimate,
    load_published_imagenet_evidence,
    name_pair,
)
from paperlib.claims.rules import (
    AUROC_MARGIN,
    CLEAN_ACCURACY_MARGIN,
    NEGATIVE,
    POSITIVE,
    SHIFT_ACCURACY_MARGIN,
    Comparison,
    Region,
)

WEAKLY_SUPERVISED_FAMILIES = ("IG", "SWSL")
SIZE_TOLERANCE = 0.05  # the fraction by which two equal parameter counts may differ
# The setting that ImageNet-O's authors report.
DEFAULT_OOD_SETTING = {"positive": "ood", "outlier_fraction": OUTLIER_FRACTIONS["imbalanced"]}

type Pair = tuple[ModelSpec, ModelSpec]


def compare_shift_accuracy(evidence: Evidence) -> Iterator[Comparison]:
    region = Region(low=-SHIFT_ACCURACY_MARGIN)
    for dataset, pair in product(_select_role(evidence, "shift"), list_matched_pairs(evidence)):
        yield _compare_pair(evidence, pair, dataset, "accuracy", region)


def compare_calibration(evidence: Evidence) -> Iterator[Comparison]:
    clean = _select_role(evidence, "clean")[:1]
    for dataset in (*clean, *_select_role(evidence, "shift")):
        cnns = evidence.select_family(*BIT_LIKE_FAMILIES)
        if dataset in clean:
            cnns += evidence.select_family(*WEAKLY_SUPERVISED_FAMILIES)
        for pair in product(cnns, evidence.select_family("ViT")):
            yield _compare_pair(evidence, pair, dataset, "ece", POSITIVE)


def compare_weak_supervision(evidence: Evidence) -> Iterator[Comparison]:
    for dataset, pair in product(_select_role(evidence, "shift"), _list_weak_pairs(evidence)):
        yield _compare_pair(evidence, pair, dataset, "accuracy", POSITIVE)


def compare_aupr_settings(evidence: Evidence) -> Iterator[Comparison]:
    changes: dict[str, dict[str, Any]] = {
        f"AUPR at 5:1, in-distribution positive {MINUS} OOD positive": {"positive": "ind"},
        f"AUPR with OOD positive, 1:1 {MINUS} 5:1": {
            "outlier_fraction": OUTLIER_FRACTIONS["balanced"]
        },
    }
    for dataset, quantity, model in product(
        _select_role(evidence, "ood"), changes, evidence.models
    ):
        changed = evidence.find_row(
            model, dataset, "aupr", **DEFAULT_OOD_SETTING | changes[quantity]
        )
        default = evidence.find_row(model, dataset, "aupr", **DEFAULT_OOD_SETTING)
        yield Comparison(quantity, model.label, POSITIVE, evidence.subtract_rows(changed, default))


def compare_ood_difficulty(evidence: Evidence) -> Iterator[Comparison]:
    region = Region(-AUROC_MARGIN, AUROC_MARGIN)
    for dataset in _select_role(evidence, "ood"):
        for model in evidence.models:
            auroc = get_estimate(evidence.find_row(model, dataset, "auroc"))
            yield Comparison(f"AUROC on {dataset.label}", model.label, Region(low=50), auroc)
        pairs = list_matched_pairs(evidence)
        for pair in pairs:
            yield _compare_pair(evidence, pair, dataset, "auroc", region)
        if not pairs:
            yield Comparison("AUROC difference", "a pair of equal clean accuracy", region, None)


def compare_ood_of_robust_cnns(evidence: Evidence) -> Iterator[Comparison]:
    for dataset, pair in product(_select_role(evidence, "ood"), _list_weak_pairs(evidence)):
        yield _compare_pair(evidence, pair, dataset, "auroc", NEGATIVE)


def compare_equal_sizes(evidence: Evidence) -> Iterator[Comparison]:
    pairs = [pair for pair in combinations(evidence.models, 2) if _is_equal_size_pair(pair)]
    for dataset, pair in product(_select_role(evidence, "shift"), pairs):
        comparison = _compare_pair(evidence, pair, dataset, "accuracy", POSITIVE)
        region = Region(low=SHIFT_ACCURACY_MARGIN)
        if comparison.estimate and comparison.estimate.value < 0:  # either model may be ahead
            region = Region(high=-SHIFT_ACCURACY_MARGIN)
        yield Comparison(comparison.quantity, comparison.subject, region, comparison.estimate)


def list_matched_pairs(evidence: Evidence) -> list[Pair]:
    """Return each BiT, or its proxy, with each ViT of about the same clean accuracy.

    A reproduction uses the paper's pairs, so that they do not depend on what was run.
    """
    basis = load_published_imagenet_evidence() if evidence.kind == Kind.REPRODUCED else evidence
    pairs = []
    for pair in product(basis.select_family(*BIT_LIKE_FAMILIES), basis.select_family("ViT")):
        differences = (
            _compare_pair(basis, pair, dataset, "accuracy", POSITIVE).estimate
            for dataset in _select_role(basis, "clean")
        )
        difference = next(filter(None, differences), None)
        if difference and abs(difference.value) <= CLEAN_ACCURACY_MARGIN:
            pairs.append(pair)
    return pairs


def _select_role(evidence: Evidence, role: str) -> list[DatasetSpec]:
    roles = {d: name for benchmark in CATALOG.benchmarks for d, name in benchmark.roles.items()}
    return [dataset for dataset in evidence.datasets if roles[dataset] == role]


def _compare_pair(
    evidence: Evidence, pair: Pair, dataset: DatasetSpec, metric: str, region: Region
) -> Comparison:
    rows = (evidence.find_row(model, dataset, metric) for model in pair)
    name = "Accuracy" if metric == "accuracy" else metric.upper()
    quantity = f"{name} difference on {dataset.label}"
    return Comparison(quantity, name_pair(*pair), region, evidence.subtract_rows(*rows))


def _list_weak_pairs(evidence: Evidence) -> list[Pair]:
    cnns = evidence.select_family(*WEAKLY_SUPERVISED_FAMILIES)
    return [(cnn, IMAGENET_MODELS["vit_l16"]) for cnn in cnns]


def _is_equal_size_pair(pair: Pair) -> bool:
    """IG and SWSL share their architectures, and so count as one family."""
    smaller, larger = sorted(model.parameter_count for model in pair)
    families = {model.family for model in pair}
    is_one_family = len(families) == 1 or families == set(WEAKLY_SUPERVISED_FAMILIES)
    return larger <= smaller * (1 + SIZE_TOLERANCE) and not is_one_family
