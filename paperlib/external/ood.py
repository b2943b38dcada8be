"""Attaching outliers to predictions, and the out-of-distribution (OOD) score of each image."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paperlib.errors import PaperlibError
from paperlib.external import records, validation
from paperlib.external.arrays import convert_to_array
from paperlib.external.formats import load_predictions
from paperlib.external.predictions import Predictions
from paperlib.stats import ood_scores

type OodScore = str | Callable[..., Any]
type Scorer = Callable[[Predictions], NDArray[Any]]

UNNORMALIZED_SCORES = ("max_logit", "energy")  # they depend on the offset that a softmax removes
LOG_PROBABILITY_TOLERANCE = 0.05  # of the log-sum-exp; it covers bfloat16


def attach_outliers(predictions: Predictions, source: Any) -> Predictions:
    """Return `predictions` with the outliers in `source`, or unchanged if that is None."""
    if source is None:
        return predictions
    outliers = load_predictions(source, f"the outliers of {predictions.name}", is_labelled=False)
    origin, outlier_origin = predictions.origin, outliers.origin
    inliers = None
    if origin and outlier_origin and origin.space != outlier_origin.space:
        # ImageNet-O is detected within its 200 classes, on both sides.
        inliers = records.read_record(origin.path, True, outlier_origin.space)
    about = {key: text for key, text in predictions.about.items() if key != "outliers"}
    return replace(predictions, outliers=outliers, inliers=inliers, about=about)


def create_scorer(ood_score: OodScore, predictions: Predictions, reference: Any) -> Scorer:
    """Return a function from predictions to scores, where higher means more in-distribution.

    Args:
        ood_score: The name of a score, or a function of `logits`, `embeddings` or both.
        predictions: The predictions, with outliers, that will be scored.
        reference: The source of the embeddings that "mahalanobis" and "knn" are fitted on.
    """
    if callable(ood_score):
        return partial(_call_score_function, ood_score)
    if ood_score in ood_scores.LOGIT_SCORES:
        return partial(_compute_logit_score, ood_score)
    reference = load_predictions(reference, "reference", is_labelled=None)
    validation.check_same_model(predictions, reference)
    for part in filter(None, (predictions, predictions.outliers)):
        validation.check_disjoint_embeddings(reference, part)
    labels = reference.labels if reference.is_labelled else None
    score = ood_scores.fit_embedding_score(ood_score, reference.require_embeddings(), labels)
    return lambda part: score(part.require_embeddings())


def is_normalized(predictions: Predictions) -> bool:
    """Return whether the outputs were probabilities or log-probabilities."""
    return bool(np.abs(predictions.columns.get("logsumexp", 0)).max() < LOG_PROBABILITY_TOLERANCE)


def list_parameters(function: Callable[..., Any]) -> list[str]:
    """Return the parameter names of `function`, or none for a built-in without a signature."""
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        return []


def _compute_logit_score(name: str, predictions: Predictions) -> NDArray[Any]:
    if name in UNNORMALIZED_SCORES and is_normalized(predictions):
        raise PaperlibError(
            f"The OOD score {name!r} needs unnormalized logits, and {predictions.name} has "
            "probabilities or their logarithms. Give the outputs before the softmax, or use 'msp'."
        )
    if name != "msp" and "entropy" not in predictions.columns:
        predictions.require_logits(f"the OOD score {name!r}")
    return ood_scores.compute_logit_score(name, predictions.columns)


def _call_score_function(function: Callable[..., Any], predictions: Predictions) -> NDArray[Any]:
    parameters = list_parameters(function)
    arguments, keywords = [], {}
    if parameters[:1] != ["embeddings"]:
        arguments.append(predictions.require_logits("an ood_score function").copy())
    elif "logits" in parameters:
        keywords["logits"] = predictions.require_logits("an ood_score function").copy()
    if "embeddings" in parameters:
        keywords["embeddings"] = predictions.require_embeddings().copy()
    values = convert_to_array(function(*arguments, **keywords), "The result of ood_score")
    if values.shape != (len(predictions),) or values.dtype.kind not in "fiub":
        raise PaperlibError(
            f"ood_score returned shape {values.shape} and type {values.dtype} for "
            f"{predictions.name}. Return one number for each of its {len(predictions):,} images."
        )
    if np.isnan(values).any():
        raise PaperlibError(
            f"ood_score returned NaN for row {np.isnan(values).argmax():,} of {predictions.name}. "
            "Return a number for each image."
        )
    return values.astype(np.float64)
