"""Scoring a user's predictions with the functions of `analysis`, as the chapters do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from paperlib import analysis
from paperlib.errors import PaperlibError, UnknownChoiceError, warn_once
from paperlib.external import validation
from paperlib.external.formats import load_predictions
from paperlib.external.ood import (
    OodScore,
    attach_outliers,
    create_scorer,
    is_normalized,
    list_parameters,
)
from paperlib.external.pairing import pair_sides
from paperlib.external.predictions import Predictions
from paperlib.stats import scores, temperature
from paperlib.stats.calibration import DEFAULT_BINS
from paperlib.stats.ood_scores import EMBEDDING_SCORES, LOGIT_SCORES
from paperlib.stats.summaries import adjust_holm

MAX_BINS = 1000
LOSS_METRICS = ("nll", "brier")  # they need every class's probability
FLOOR_METRICS = ("ece_floor", "adaece_floor")
# The documented name of each OOD metric, by its `metric` and `positive` in `analysis`.
OOD_METRIC_NAMES = {
    ("auroc", "ood"): "auroc",
    ("aupr", "ind"): "aupr_in",
    ("aupr", "ood"): "aupr_out",
    ("fpr95", "ind"): "fpr95_in",
    ("fpr95", "ood"): "fpr95_out",
}
COMPARED_METRICS = ("accuracy", "ece", "adaece", *LOSS_METRICS, *OOD_METRIC_NAMES.values())
DIFFERENCE_COLUMNS = [
    *("candidate", "baseline", "metric", "value", "low", "high", "n"),
    *("p_value", "adjusted_p_value", "better"),
]


@dataclass(frozen=True)
class ScoringOptions:
    """The options of `paperlib.score` that do not name an input."""

    bins: int = DEFAULT_BINS
    ood_score: OodScore = "msp"
    trust_class_order: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.bins, int | np.integer) and 1 <= self.bins <= MAX_BINS):
            raise PaperlibError(f"bins is {self.bins!r}. Give a whole number from 1 to {MAX_BINS}.")
        if not callable(self.ood_score):
            name = str(self.ood_score).strip().lower().replace("-", "_")
            if name not in (*LOGIT_SCORES, *EMBEDDING_SCORES):
                raise UnknownChoiceError(
                    "ood_score", self.ood_score, (*LOGIT_SCORES, *EMBEDDING_SCORES)
                )
            object.__setattr__(self, "ood_score", name)

    @property
    def ood_score_name(self) -> str:
        return str(getattr(self.ood_score, "__name__", self.ood_score))

    @property
    def needs_embeddings(self) -> bool:
        if callable(self.ood_score):
            return "embeddings" in list_parameters(self.ood_score)
        return self.ood_score in EMBEDDING_SCORES

    def check_inputs(self, name: str, has_outliers: bool, has_reference: bool) -> None:
        """Raise if the OOD score of the predictions `name` lacks an input, or would ignore one."""
        is_fitted = self.ood_score in EMBEDDING_SCORES
        if self.ood_score != "msp" and not has_outliers:
            raise PaperlibError(
                f"The OOD score {self.ood_score_name!r} needs outliers, and {name} has none. Give "
                "them with --ood (ood=)."
            )
        if is_fitted and not has_reference:
            raise PaperlibError(
                f"The OOD score {self.ood_score_name!r} is fitted on a reference dataset, and "
                f"{name} has none. Give in-distribution images other than the scored ones, such as "
                "the training set, with --reference or --against-reference (reference=)."
            )
        if has_reference and not is_fitted:
            raise PaperlibError(
                f"The OOD score {self.ood_score_name!r} uses no reference dataset. Omit the "
                f"reference, or select {' or '.join(EMBEDDING_SCORES)} with --ood-score "
                "(ood_score=)."
            )


@dataclass(frozen=True, eq=False)
class Scoring:
    """One model's metrics, and its paired differences from any others.

    Attributes:
        sides: The candidate, then each baseline, with unique names and their rows in one order.
        estimates: The columns `model`, `metric`, `value`, `low`, `high`, `n` and `estimate`.
        differences: DIFFERENCE_COLUMNS, for each baseline and each metric that both sides have.
        options: The options that were used.
        temperature: The fitted temperature that divides the candidate's logits, if any.
    """

    sides: list[Predictions]
    estimates: pd.DataFrame
    differences: pd.DataFrame
    options: ScoringOptions
    temperature: float | None = None

    def get_estimates(self, name: str) -> pd.DataFrame:
        """Return the estimates of the side `name`, indexed by metric."""
        return self.estimates[self.estimates["model"] == name].set_index("metric")

    def find_regressions(self, metrics: Sequence[str]) -> list[tuple[str, str]]:
        """Return each (baseline, metric) among `metrics` where the baseline is better."""
        better = self.differences.set_index(["baseline", "metric"])["better"]
        keys = [(side.name, metric) for side in self.sides[1:] for metric in dict.fromkeys(metrics)]
        for baseline, metric in keys:
            if (baseline, metric) not in better.index:
                raise PaperlibError(
                    f"--fail-if-worse names {metric}, which {self.sides[0].name} or {baseline} "
                    f"lacks. Give {'logits' if metric in LOSS_METRICS else 'outliers'} for both."
                )
        return [key for key in keys if better[key] == "baseline"]


def check_gate(metrics: Sequence[str], baseline_count: int) -> None:
    """Raise if a regression gate on `metrics` could never fail."""
    for metric in metrics or [""]:
        if metric not in COMPARED_METRICS:
            raise UnknownChoiceError("--fail-if-worse metric", metric, COMPARED_METRICS)
    if not baseline_count:
        raise PaperlibError("--fail-if-worse needs a baseline. Give it with --against.")


def score_predictions(
    predictions: Any,
    *,
    ood: Any = None,
    reference: Any = None,
    against: Sequence[Any] = (),
    against_ood: Sequence[Any] = (),
    against_reference: Sequence[Any] = (),
    temperature_from: Any = None,
    options: ScoringOptions = ScoringOptions(),
) -> Scoring:
    """Load, validate and score predictions. The arguments are those of `paperlib score`."""
    for flag, sources in (("ood", against_ood), ("reference", against_reference)):
        if sources and len(sources) != len(against):
            raise PaperlibError(
                f"--against-{flag} is given {len(sources)} times and --against {len(against)}. "
                f"Give one --against-{flag} for each --against, in the same order."
            )
    sides = [load_side(predictions, "predictions", ood, options)]
    for index, source in enumerate(against):
        side = load_side(source, "against", against_ood[index] if against_ood else None, options)
        if side.name in [other.name for other in sides]:
            side = replace(side, name=f"{side.name} ({index + 2})")
        sides.append(side)
    sides = pair_sides(sides)
    fitted_temperature = None
    if temperature_from is not None:
        held_out = load_side(temperature_from, "temperature_from", None, options)
        fitted_temperature = _fit_temperature(held_out, sides[0])
        sides[0] = _apply_temperature(sides[0], fitted_temperature)
    references = [reference, *(against_reference or [None for _ in against])]
    estimates = _estimate_sides(sides, references, options, FLOOR_METRICS)
    pairs = [(sides[0].name, side.name) for side in sides[1:]]
    differences = _compute_differences(estimates, pairs, 0.95)
    estimates = estimates.assign(metric=estimates["name"])
    columns = ["model", "metric", "value", "low", "high", "n", "estimate"]
    return Scoring(sides, estimates[columns], differences, options, fitted_temperature)


def compare_sides(
    sides: Sequence[Predictions],
    references: Sequence[Any],
    options: ScoringOptions,
    baseline: str | None,
    confidence_level: float,
) -> pd.DataFrame:
    """Return the differences of each side from `baseline`, or from every later side."""
    names = [side.name for side in sides]
    pairs = list(combinations(names, 2))
    if baseline is not None:
        pairs = [(name, baseline) for name in names if name != baseline]
    estimates = _estimate_sides(pair_sides(sides), references, options)
    return _compute_differences(estimates, pairs, confidence_level)


def load_side(source: Any, name: str, ood: Any, options: ScoringOptions) -> Predictions:
    """Load and validate one model's labelled predictions, with the outliers in `ood`."""
    predictions = attach_outliers(load_predictions(source, name), ood)
    validation.check_predictions(predictions, options.trust_class_order)
    return predictions


def _estimate_sides(
    sides: Sequence[Predictions],
    references: Sequence[Any],
    options: ScoringOptions,
    extra_metrics: Sequence[str] = (),
) -> pd.DataFrame:
    """Return the estimates frame of `analysis`, with each metric's documented `name`."""
    for side, reference in zip(sides, references, strict=True):
        options.check_inputs(side.name, side.outliers is not None, reference is not None)
    frames = []
    for side, reference in zip(sides, references, strict=True):
        losses = [metric for metric in LOSS_METRICS if metric in side.columns]
        metrics = ["accuracy", "ece", "adaece", *losses, *extra_metrics]
        record = analysis.create_record(side.columns, model=side.name)
        frame = analysis.compute_classification_metrics(record, metrics, bins=options.bins)
        frames.append(frame.assign(name=frame["metric"]))
        if side.outliers:
            frames.append(_estimate_detection(side, side.outliers, reference, options.ood_score))
    estimates = pd.concat(frames, ignore_index=True)
    return estimates.sort_values("name", key=lambda names: names.isin(FLOOR_METRICS), kind="stable")


def _estimate_detection(
    side: Predictions, outliers: Predictions, reference: Any, ood_score: OodScore
) -> pd.DataFrame:
    scorer = create_scorer(ood_score, side, reference)
    records = pd.concat(
        analysis.create_record({"score": scorer(part)}, model=side.name, dataset=role, role=role)
        for role, part in (("clean", side.inliers or side), ("ood", outliers))
    )
    frame = analysis.compute_ood_metrics(
        records, ("auroc", "aupr", "fpr95"), score="score", positive=("ind", "ood")
    )
    keys = pd.MultiIndex.from_frame(frame[["metric", "positive"]])
    selected = frame.set_axis(keys).loc[list(OOD_METRIC_NAMES)]
    return selected.assign(name=list(OOD_METRIC_NAMES.values()))


def _compute_differences(
    estimates: pd.DataFrame, pairs: Sequence[tuple[str, str]], confidence_level: float
) -> pd.DataFrame:
    """Return DIFFERENCE_COLUMNS for each (candidate, baseline) pair of model names."""
    if not pairs:
        return pd.DataFrame(columns=DIFFERENCE_COLUMNS)
    frames = []
    for candidate, baseline in pairs:
        rows = estimates[estimates["model"].isin([candidate, baseline])]
        frames.append(
            analysis.compute_differences(
                rows, "model == @baseline", confidence_level=confidence_level, errors="raise"
            )
        )
    frame = pd.concat(frames, ignore_index=True)
    frame = frame.assign(candidate=frame["model"], metric=frame["name"])
    frame["adjusted_p_value"] = frame.groupby("metric")["p_value"].transform(adjust_holm)
    is_significant = frame["adjusted_p_value"] < 1 - confidence_level
    frame["better"] = frame["better"].where(is_significant).fillna("unclear")
    return frame[DIFFERENCE_COLUMNS]


def _fit_temperature(held_out: Predictions, predictions: Predictions) -> float:
    for part in (held_out, predictions):
        part.require_logits("a temperature")
        if "entropy" not in part.columns:
            raise PaperlibError(
                f"{part.name} has rounded probabilities, whose small values no temperature can "
                "restore. Give logits or unrounded probabilities."
            )
    validation.check_same_model(predictions, held_out)
    validation.check_held_out(held_out, predictions)
    fitted = temperature.fit_temperature(held_out.require_logits("a temperature"), held_out.labels)
    if scores.get_correctness(held_out.columns).all():
        raise PaperlibError(
            f"Every prediction in {held_out.name} is correct, so the NLL has no minimum and no "
            "temperature is determined. Give `temperature_from` more held-out images."
        )
    if np.isclose(fitted, temperature.TEMPERATURE_BOUNDS, rtol=1e-3).any():
        warn_once(f"The temperature fitted on {held_out.name} stopped at its bound, {fitted:.3g}.")
    return fitted


def _apply_temperature(predictions: Predictions, value: float) -> Predictions:
    logits = predictions.require_logits("a temperature")
    scaled = np.divide(logits, value, dtype=np.result_type(logits, np.float32))
    columns = scores.compute_columns(scaled, predictions.labels)
    columns["prediction"] = predictions.columns["prediction"]  # rounding could tie two logits
    if is_normalized(predictions):  # scaling does not restore the logits' offset
        del columns["max_logit"], columns["logsumexp"]
    outliers, inliers = (
        _apply_temperature(part, value) if part else None
        for part in (predictions.outliers, predictions.inliers)
    )
    return replace(predictions, columns=columns, logits=scaled, outliers=outliers, inliers=inliers)
