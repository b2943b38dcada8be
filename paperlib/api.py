"""The documented functions that `import paperlib` offers. `predict` is in external.evaluation."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from paperlib.errors import PaperlibError, UnknownChoiceError
from paperlib.external import formats, scoring
from paperlib.external.ood import OodScore
from paperlib.external.predictions import Predictions
from paperlib.external.scoring import ScoringOptions
from paperlib.external.summary import ESTIMATE_COLUMNS, SIDE_KEYS
from paperlib.stats.calibration import DEFAULT_BINS


def score(
    predictions: Any,
    *,
    ood: Any = None,
    bins: int = DEFAULT_BINS,
    temperature_from: Any = None,
    ood_score: OodScore = "msp",
    reference: Any = None,
    trust_class_order: bool = False,
) -> pd.DataFrame:
    """Measure accuracy, calibration and OOD detection, with 95% confidence intervals.

    Args:
        predictions: What :func:`predict` returned, a file's path, a data frame of label,
            prediction and confidence, or a dict of arrays or tensors such as
            ``{"logits": ..., "labels": ...}`` or ``{"probabilities": ..., "labels": ...}``.
        ood: The same model's predictions on OOD images, in any of those forms. They need no labels.
        bins: The number of bins of ECE and AdaECE.
        temperature_from: Predictions on held-out images. A temperature is fitted to them, and
            divides the logits of ``predictions`` and ``ood``.
        ood_score: ``"msp"``, ``"max_logit"``, ``"energy"``, ``"entropy"``, ``"mahalanobis"``,
            ``"knn"``, or a function from the NumPy array of logits to one score for each image,
            higher for in-distribution. A parameter named ``embeddings`` receives those.
        reference: Predictions with embeddings on other in-distribution images, such as the training
            set. ``"mahalanobis"`` and ``"knn"`` are fitted on them.
        trust_class_order: Score predictions even if another class order fits the labels far better.

    Returns:
        A row for each metric, with the columns ``value``, ``low``, ``high`` and ``n``. A fitted
        temperature has a row too, with only a value.
    """
    result = scoring.score_predictions(
        predictions,
        ood=ood,
        reference=reference,
        temperature_from=temperature_from,
        options=ScoringOptions(bins, ood_score, trust_class_order),
    )
    frame = result.get_estimates(result.sides[0].name)[ESTIMATE_COLUMNS].astype({"n": "Int64"})
    if result.temperature:
        frame.loc["temperature", "value"] = result.temperature
    return frame


def evaluate(
    model: Any,
    images: Any,
    *,
    bins: int = DEFAULT_BINS,
    ood_score: OodScore = "msp",
    reference: Any = None,
    trust_class_order: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Run :func:`predict`, and then :func:`score`.

    Args:
        model: As for :func:`predict`.
        images: As for :func:`predict`.
        bins: As for :func:`score`.
        ood_score: As for :func:`score`.
        reference: In-distribution images other than ``images``, in any of its forms, on which
            ``"mahalanobis"`` and ``"knn"`` are fitted.
        trust_class_order: As for :func:`score`.
        options: The other options of :func:`predict`, such as ``ood`` and ``checkpoint``.

    Returns:
        The frame of :func:`score`.
    """
    from paperlib.catalog.registry import CATALOG
    from paperlib.external.evaluation import open_inputs, run_model
    from paperlib.store.store import open_store

    scoring_options = ScoringOptions(bins, ood_score, trust_class_order)
    ood, classes, limit = (options.pop(name, None) for name in ("ood", "classes", "limit"))
    scoring_options.check_inputs("evaluate", ood is not None, reference is not None)
    options["trust_class_order"] = trust_class_order
    if scoring_options.needs_embeddings:
        options["embeddings"] = True
    inputs = open_inputs(images, ood, classes, limit, open_store(CATALOG))
    inputs.require_labels()
    if reference is not None:
        opened = open_inputs(reference, None, classes, limit, inputs.store)
        opened = replace(opened, class_list=opened.class_list or inputs.class_list)
        reference = run_model(model, opened, **options)
    predictions = run_model(model, inputs, **options)
    return score(predictions, reference=reference, **vars(scoring_options))


def compare(
    a: Any,
    b: Any,
    *,
    ood: tuple[Any, Any] = (None, None),
    bins: int = DEFAULT_BINS,
    ood_score: OodScore = "msp",
    reference: tuple[Any, Any] = (None, None),
    trust_class_order: bool = False,
) -> pd.DataFrame:
    """Measure the paired differences ``a`` minus ``b`` on the same images.

    Args:
        a: Predictions, in any form that :func:`score` takes.
        b: Another model's. Rows are paired by id if both have ids, and otherwise by position.
        ood: Each model's predictions on the same OOD images, unless ``a`` and ``b`` have them.
        bins: As for :func:`score`.
        ood_score: As for :func:`score`.
        reference: Each model's ``reference``, as for :func:`score`.
        trust_class_order: As for :func:`score`.

    Returns:
        A row for each metric that both have. ``a`` and ``b`` hold each side's value, and
        ``value``, ``low``, ``high`` and ``n`` the difference. ``better`` is ``"a"``, ``"b"``, or
        ``"unclear"`` if the interval contains 0.
    """
    for parameter, pair in (("ood", ood), ("reference", reference)):
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise PaperlibError(f"{parameter} needs a pair: one source for `a`, and one for `b`.")
    result = scoring.score_predictions(
        a,
        ood=ood[0],
        reference=reference[0],
        against=[b],
        against_ood=ood[1:],
        against_reference=reference[1:],
        options=ScoringOptions(bins, ood_score, trust_class_order),
    )
    frame = result.differences.set_index("metric").astype({"n": "Int64"})
    for key, side in zip("ab", result.sides, strict=True):
        frame[key] = result.get_estimates(side.name)["value"]
    return frame[["a", "b", *ESTIMATE_COLUMNS]].assign(better=frame["better"].map(SIDE_KEYS))


def compare_models(
    predictions: Mapping[str, Any],
    baseline: str | None = None,
    confidence_level: float = 0.95,
    *,
    ood: Mapping[str, Any] | None = None,
    bins: int = DEFAULT_BINS,
    ood_score: OodScore = "msp",
    reference: Mapping[str, Any] | None = None,
    trust_class_order: bool = False,
) -> pd.DataFrame:
    """Measure the paired differences among several models on the same images.

    Args:
        predictions: Each model's name, with its predictions in any form that :func:`score` takes.
        baseline: The name of the model that the others are compared with. By default, each model
            is compared with every later one.
        confidence_level: The level of each interval, and of the test behind ``better``.
        ood: Each model's predictions on the same OOD images, unless ``predictions`` have them.
        bins: As for :func:`score`.
        ood_score: As for :func:`score`.
        reference: Each model's ``reference``, as for :func:`score`.
        trust_class_order: As for :func:`score`.

    Returns:
        A row for each pair and metric: ``candidate``, ``baseline``, ``metric``, the difference
        (``value``, ``low``, ``high``, ``n``), ``p_value``, and ``adjusted_p_value``, by Holm's
        method over the pairs of that metric. ``better`` is ``"candidate"`` or ``"baseline"`` if the
        adjusted p-value is below ``1 - confidence_level``, and otherwise ``"unclear"``.
    """
    options = ScoringOptions(bins, ood_score, trust_class_order)
    if not isinstance(predictions, Mapping) or len(predictions) < 2:
        raise PaperlibError("predictions needs two or more models, as {'name': predictions, ...}.")
    if not (isinstance(confidence_level, float) and 0 < confidence_level < 1):
        raise PaperlibError(
            f"confidence_level is {confidence_level!r}. Give a fraction, such as 0.95."
        )
    if baseline is not None and baseline not in predictions:
        raise UnknownChoiceError("baseline", baseline, map(str, predictions))
    for parameter, sources in (("ood", ood), ("reference", reference)):
        if sources is not None and not (
            isinstance(sources, Mapping) and sources.keys() <= predictions.keys()
        ):
            raise PaperlibError(f"{parameter} needs a dict with the model names of `predictions`.")
    sides = []
    for name, source in predictions.items():
        side = scoring.load_side(source, str(name), (ood or {}).get(name), options)
        sides.append(replace(side, name=str(name)))
    references = [(reference or {}).get(name) for name in predictions]
    baseline_name = None if baseline is None else str(baseline)
    return scoring.compare_sides(sides, references, options, baseline_name, confidence_level)


def save(predictions: Predictions, path: str | os.PathLike[str]) -> None:
    """Write predictions for :func:`load`, :func:`score` or ``paperlib score`` to read.

    Args:
        predictions: What :func:`predict` returned.
        path: An ``.npz`` file keeps the logits, any embeddings and any outliers. A ``.csv`` file
            keeps each image's id, label, prediction and confidence, and is refused if embeddings or
            outliers would be lost. An existing file is replaced only if it holds predictions.
    """
    if not isinstance(predictions, Predictions):
        predictions = load(predictions)
    formats.save_predictions(predictions, Path(path).expanduser())


def load(source: Any) -> Predictions:
    """Read and validate predictions.

    Args:
        source: A file's path, or any other form that :func:`score` takes. Labels are optional.

    Returns:
        The predictions, with their logits, ids, embeddings and outliers.
    """
    return formats.load_predictions(source, "predictions", is_labelled=None)
