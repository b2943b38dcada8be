"""Simulate the coverage and width of the 95% confidence intervals.

    python -m benchmarks.coverage [--repeats 500] [--sizes 30 100] [--csv cells.csv]

Prints the summary of book/checks.md and every cell that misses its target, and then exits with
status 1 if there is one.
"""

import argparse
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, ndtr, ndtri

from paperlib import stats
from paperlib.stats import Estimate
from paperlib.stats.estimates import FloatArray
from paperlib.stats.scores import Columns

SIZES = (30, 100, 1000, 10_000)
ACCURACIES = (3, 50, 80, 98)
AUROCS = (80, 99)
CLASSIFICATION_METRICS = ("accuracy", "ece", "adaece", "nll", "brier", "aurc")
DETECTION_METRICS = ("auroc", "aupr_ood", "aupr_ind", "fpr95_ood", "fpr95_ind")
INLIERS_PER_OUTLIER = 5
RESAMPLE_COUNT = 100  # a tenth of the time for a noisier variance, which only lowers coverage
CORRELATION = 0.7  # between two models, of each image's difficulty and of its outcome
LOG_ODDS_STD = 1.5
MIN_COVERAGE, MAX_FALSE_WINNERS, MAX_WIDTH_RATIO = 93, 5, 1.5
NORMAL_QUANTILES = ndtri((np.arange(300_000) + 0.5) / 300_000)

type Sample = tuple[str, str, Estimate, float]  # statistic, scenario, estimate, true value


@dataclass(frozen=True)
class Classifier:
    """Each image has normally distributed true log-odds of a correct prediction.

    Attributes:
        stream: Classifiers with the same stream and skill make the same predictions.
        overconfidence: Added to the reported log-odds.
        skill: Added to the true log-odds.
        temperature: Divides the reported log-odds. The gap then changes sign at confidence 50%.
    """

    stream: int
    overconfidence: float
    skill: float = 0
    temperature: float = 1


CLASSIFIERS = {
    "calibrated": Classifier(0, 0),
    "overconfident": Classifier(0, 2),
    "other calibrated": Classifier(1, 0),
    "other overconfident": Classifier(1, 2),
    "weaker overconfident": Classifier(1, 2, skill=-0.5),
    "rescaled calibrated": Classifier(0, 0.2),
    "rescaled overconfident": Classifier(0, 1.6),
    "sharpened": Classifier(0, 0, temperature=0.6),
    "rescaled sharpened": Classifier(0, 0, temperature=0.7),
}
CLASSIFIER_PAIRS = (
    ("calibrated", "other calibrated"),
    ("overconfident", "other overconfident"),
    ("overconfident", "other calibrated"),
    ("overconfident", "weaker overconfident"),
    ("calibrated", "rescaled calibrated"),
    ("overconfident", "rescaled overconfident"),
    ("sharpened", "other calibrated"),
    ("sharpened", "rescaled sharpened"),
)
# The stream, and the factor on the distance between the inlier and outlier means.
DETECTORS = {"detector": (0, 1.0), "other": (1, 1.0), "weaker": (1, 0.85)}
DETECTOR_PAIRS = (("detector", "other"), ("detector", "weaker"))


@cache
def find_mean_log_odds(accuracy: float) -> float:
    def compute_error(mean: float) -> float:
        return float(100 * expit(mean + LOG_ODDS_STD * NORMAL_QUANTILES).mean() - accuracy)

    return float(brentq(compute_error, -10, 10))


def compute_log_odds(
    classifier: Classifier, accuracy: float, normals: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the reported log-odds, and the true probability of a correct prediction."""
    true_log_odds = find_mean_log_odds(accuracy) + classifier.skill + LOG_ODDS_STD * normals
    log_odds = true_log_odds / classifier.temperature + classifier.overconfidence
    return log_odds, expit(true_log_odds)


def compute_losses(log_odds: FloatArray, correctness: FloatArray) -> dict[str, FloatArray]:
    """Return the two-class losses, or their expectations if `correctness` is a probability."""
    confidence = expit(log_odds)
    return {
        "nll": np.logaddexp(0, log_odds) - correctness * log_odds,
        "brier": 2 * (confidence**2 - 2 * confidence * correctness + correctness),
    }


@cache
def compute_true_classification(classifier: Classifier, accuracy: float) -> dict[str, float]:
    """Integrate each metric over the population, independently of the library."""
    log_odds, probability = compute_log_odds(classifier, accuracy, NORMAL_QUANTILES)
    risks = np.cumsum(1 - probability[::-1]) / np.arange(1, len(log_odds) + 1)
    gaps = 100 * (expit(log_odds) - probability) / len(log_odds)
    ece = np.abs(np.bincount((15 * expit(log_odds)).astype(int), gaps)).sum()
    adaece = np.abs(gaps.reshape(15, -1).sum(axis=1)).sum()
    values = {name: loss.mean() for name, loss in compute_losses(log_odds, probability).items()}
    values |= {"accuracy": 100 * probability.mean(), "aurc": 100 * risks.mean()}
    return values | {"ece": ece, "adaece": adaece}


@cache
def compute_true_detection(distance: float) -> dict[str, float]:
    """Integrate each metric for unit normal scores whose means are `distance` apart."""
    recalls, false_rates = ndtr(NORMAL_QUANTILES), ndtr(NORMAL_QUANTILES - distance)
    fpr95 = 100 * ndtr(ndtri(0.95) - distance)
    return {
        "auroc": 100 * ndtr(distance / math.sqrt(2)),
        "aupr_ood": 100 * np.mean(recalls / (recalls + false_rates * INLIERS_PER_OUTLIER)),
        "aupr_ind": 100 * np.mean(recalls / (recalls + false_rates / INLIERS_PER_OUTLIER)),
        "fpr95_ood": fpr95,
        "fpr95_ind": fpr95,
    }


def generate_correlated_normals(generator: np.random.Generator, n: int) -> FloatArray:
    first, noise = generator.standard_normal((2, n))
    return np.stack([first, CORRELATION * first + math.sqrt(1 - CORRELATION**2) * noise])


def generate_columns(generator: np.random.Generator, n: int, accuracy: float) -> dict[str, Columns]:
    difficulty = generate_correlated_normals(generator, n)
    outcomes = ndtr(generate_correlated_normals(generator, n))
    columns: dict[str, Columns] = {}
    for name, classifier in CLASSIFIERS.items():
        log_odds, probability = compute_log_odds(
            classifier, accuracy, difficulty[classifier.stream]
        )
        is_correct = outcomes[classifier.stream] < probability
        columns[name] = {"label": np.ones(n, bool), "prediction": is_correct, "log_odds": log_odds}
        columns[name] = {**columns[name], **compute_losses(log_odds, is_correct.astype(float))}
    return columns


def sample_classification(
    generator: np.random.Generator, n: int, accuracy: float, metrics: Sequence[str]
) -> Iterator[Sample]:
    columns = generate_columns(generator, n, accuracy)
    for metric in metrics:
        singles, pairs = ["calibrated", "overconfident", "sharpened"], CLASSIFIER_PAIRS
        if metric in ("accuracy", "aurc"):  # overconfidence changes neither
            singles, pairs = ["overconfident"], (pairs[1], pairs[3])
        estimates, true_values = {}, {}
        for name in set(singles).union(*pairs):
            estimates[name] = stats.estimate_classification_metric(
                metric, columns[name], resample_count=RESAMPLE_COUNT
            )
            true_values[name] = compute_true_classification(CLASSIFIERS[name], accuracy)[metric]
        yield from list_samples(metric, estimates, true_values, singles, pairs)


def sample_detection(
    generator: np.random.Generator, n: int, auroc: float, metrics: Sequence[str]
) -> Iterator[Sample]:
    inlier_noise = generate_correlated_normals(generator, n)
    outliers = generate_correlated_normals(generator, n // INLIERS_PER_OUTLIER)
    for metric in metrics:
        kind, _, positive = metric.partition("_")
        estimates, true_values = {}, {}
        for name, (stream, factor) in DETECTORS.items():
            distance = factor * math.sqrt(2) * ndtri(auroc / 100)
            scores = inlier_noise[stream] + distance, outliers[stream]
            if kind == "auroc":
                estimates[name] = stats.estimate_auroc(*scores)
            else:
                estimate = stats.estimate_aupr if kind == "aupr" else stats.estimate_fpr95
                estimates[name] = estimate(
                    *scores, positive=positive, resample_count=RESAMPLE_COUNT
                )
            true_values[name] = compute_true_detection(distance)[metric]
        yield from list_samples(metric, estimates, true_values, ["detector"], DETECTOR_PAIRS)


def list_samples(
    metric: str,
    estimates: dict[str, Estimate],
    true_values: dict[str, float],
    singles: Iterable[str],
    pairs: Iterable[tuple[str, str]],
) -> list[Sample]:
    samples = [(metric, name, estimates[name], true_values[name]) for name in singles]
    for candidate, baseline in pairs:
        difference = stats.compute_paired_difference(estimates[candidate], estimates[baseline])
        true_value = true_values[candidate] - true_values[baseline]
        samples.append((f"paired {metric}", f"{candidate} - {baseline}", difference, true_value))
    return samples


def simulate_cells(n: int, level: int, metrics: Sequence[str], repeats: int) -> pd.DataFrame:
    """Return a row for each statistic and scenario at one size and one accuracy or AUROC `level`.

    `width_ratio` is the mean width over the central 95% range of the point estimates. A false
    winner is an interval that lies wholly on a side of 0 where the true difference is not.
    """
    sample = sample_detection if metrics[0] in DETECTION_METRICS else sample_classification
    generator = np.random.default_rng([n, level])
    results = defaultdict(list)
    for _ in range(repeats):
        for statistic, scenario, estimate, true_value in sample(generator, n, level, metrics):
            results[statistic, scenario, true_value].append(
                (estimate.value, estimate.low, estimate.high)
            )
    rows = []
    for (statistic, scenario, true_value), limits in results.items():
        value, low, high = np.transpose(limits)
        spread = np.ptp(np.percentile(value, [2.5, 97.5]))
        is_false_winner = ((low > 0) & (true_value <= 0)) | ((high < 0) & (true_value >= 0))
        rows.append(
            {
                "statistic": statistic,
                "scenario": scenario,
                "n": n,
                "level": level,
                "coverage": 100 * np.mean((low <= true_value) & (true_value <= high)),
                "false_winners": 100 * is_false_winner.mean() if " - " in scenario else math.nan,
                "width_ratio": np.mean(high - low) / spread if spread else math.nan,
            }
        )
    return pd.DataFrame(rows)


def is_clearly_miscalibrated(cell: pd.Series) -> bool:
    """Return whether both true ECEs of a paired cell exceed 5 standard errors of the accuracy."""
    if cell["statistic"] not in ("paired ece", "paired adaece"):
        return False
    for name in cell["scenario"].split(" - "):
        true_values = compute_true_classification(CLASSIFIERS[name], cell["level"])
        variance = true_values["accuracy"] * (100 - true_values["accuracy"]) / cell["n"]
        if true_values["ece"] <= 5 * math.sqrt(variance):
            return False
    return True


def find_misses(cells: pd.DataFrame, repeats: int) -> pd.DataFrame:
    """Return the cells that miss a target. A rate must miss by over two simulation errors."""
    tolerance = 2 * math.sqrt(MAX_FALSE_WINNERS * (100 - MAX_FALSE_WINNERS) / repeats)
    is_miss = cells["coverage"] < MIN_COVERAGE - tolerance
    is_miss |= cells["false_winners"] > MAX_FALSE_WINNERS + tolerance
    is_too_wide = cells["width_ratio"] > MAX_WIDTH_RATIO
    return cells[is_miss | (is_too_wide & cells.apply(is_clearly_miscalibrated, axis=1))]


def summarize_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Return by statistic the lowest coverage and the median width ratio at each size."""
    groups = cells.groupby(["statistic", "n"], sort=False)
    coverage = groups["coverage"].min().map("{:.1f}".format)
    widths = groups["width_ratio"].median().map(" ({:.1f})".format)
    summary = (coverage + widths).unstack().reindex(cells["statistic"].unique())
    return summary.assign(false_winners=cells.groupby("statistic")["false_winners"].max().round(1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=500)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--csv", help="write every cell to this file")
    arguments = parser.parse_args()
    frames = []
    for levels, metrics in [(ACCURACIES, CLASSIFICATION_METRICS), (AUROCS, DETECTION_METRICS)]:
        for n in arguments.sizes:
            frames += [simulate_cells(n, level, metrics, arguments.repeats) for level in levels]
    cells = pd.concat(frames, ignore_index=True)
    if arguments.csv:
        cells.to_csv(arguments.csv, index=False)
    misses = find_misses(cells, arguments.repeats)
    print(summarize_cells(cells).to_string())
    print(f"\n{len(misses)} of {len(cells)} cells miss a target.")
    if len(misses):
        print(misses.round(2).to_string(index=False))
    return 1 if len(misses) else 0


if __name__ == "__main__":
    sys.exit(main())
