"""Checks for predictions that are well formed but would give a wrong result.

Each check needs strong evidence, so that a model that is merely inaccurate passes.
"""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paperlib.errors import PaperlibError, format_names, warn_once
from paperlib.external.predictions import Predictions
from paperlib.stats import scores

MIN_IMAGE_COUNT = 10  # fewer images are no evidence of a mistake
SUM_TOLERANCE = 0.02  # of a row of probabilities; it covers bfloat16
RANGE_TOLERANCE = 1e-6  # float32 arithmetic leaves a probability this far outside [0, 1]
MAX_DECIMALS = 6
REPEAT_TOLERANCE = 1e-3  # relative; an image's outputs depend slightly on its batch
MIN_ACCURACY_GAIN = 0.2
MIN_REORDERED_ACCURACY = 0.5
MIN_SWAPPED_RECALL = 0.7  # above the mutual confusion of near-synonyms among ImageNet's classes
MAX_CHANCE_PROBABILITY = 1e-3  # bounds the rate of refusing a model at chance level
MIN_DISJOINT_IMAGE_COUNT = 100
PIXEL_ID_PATTERN = "[0-9a-f]{16}"  # the id of an image in CIFAR or SVHN, from its pixels
TRUST_HINT = "If the labels are right, pass --trust-class-order (trust_class_order=True)."


def check_predictions(predictions: Predictions, trust_class_order: bool = False) -> None:
    """Raise if labelled predictions, or their outliers, are evidently not what they claim to be."""
    if not predictions.is_labelled:
        raise PaperlibError(
            f"{predictions.name} has images without a label, so it cannot be scored. Give labelled "
            "images, and pass unlabelled ones as `ood`."
        )
    for part in (predictions, predictions.inliers, predictions.outliers):
        if part and part.logits is not None:
            check_logits(part.logits, part.name)
    if predictions.outliers:
        check_same_model(predictions.inliers or predictions, predictions.outliers)
    if not (trust_class_order or predictions.origin):
        _check_class_spelling(predictions)
        _check_class_order(predictions)


def check_logits(logits: NDArray[Any], name: str) -> None:
    """Raise if every row of `logits` is a probability distribution, as fractions or percentages."""
    if len(logits) < 2 or logits.min() < -RANGE_TOLERANCE:
        return
    if len(logits) < MIN_IMAGE_COUNT and not np.mod(logits, 1).any():
        return  # a typed example, such as [[1, 0], [0, 1]]
    for total in (1, 100):
        if not find_invalid_distributions(logits, total).size:
            raise PaperlibError(
                f"The logits of {name} are probabilities: no value is negative, and each row sums "
                f"to {total}. A second softmax would distort every metric but accuracy. Give the "
                "outputs before the softmax, or give fractions under the name `probabilities`."
            )


def find_invalid_distributions(values: NDArray[Any], total: int = 1) -> NDArray[np.intp]:
    """Return the rows that are not non-negative with the sum `total`, allowing for rounding."""
    rounding_error = find_rounding_step(values) / 2
    is_valid = np.empty(len(values), dtype=bool)
    for rows in scores.iterate_row_blocks(*values.shape):
        block = values[rows].astype(np.float64)
        excess = block.sum(axis=1) - total
        # A value that is 0 cannot have been rounded up.
        rounded_count = np.where(excess > 0, np.count_nonzero(block, axis=1), block.shape[1])
        is_valid[rows] = (
            (np.abs(excess) <= np.maximum(total * SUM_TOLERANCE, rounded_count * rounding_error))
            & (block.min(axis=1) >= -RANGE_TOLERANCE)
            & (block.max(axis=1) <= total + RANGE_TOLERANCE)
        )
    return np.flatnonzero(~is_valid)


def find_rounding_step(values: NDArray[Any]) -> float:
    """Return the largest of 0.1, 0.01, ... that divides all `values`. Whole numbers give 0."""
    decimals = 0
    for rows in scores.iterate_row_blocks(*values.shape):
        block = values[rows].astype(np.float64)
        while not np.allclose(block, block.round(decimals), rtol=2e-7, atol=0):  # float32's error
            decimals += 1
            if decimals > MAX_DECIMALS:
                return 0
    return 10.0**-decimals if decimals else 0


def check_same_model(predictions: Predictions, other: Predictions) -> None:
    """Raise if `other`, such as outliers or held-out images, cannot come from the same model."""
    class_count, other_count = predictions.class_count, other.class_count
    if class_count and other_count and class_count != other_count:
        raise PaperlibError(
            f"Class count mismatch: {predictions.name} has {class_count:,} classes and "
            f"{other.name} has {other_count:,}. Compute both with the same model and classes."
        )
    first, second = predictions.origin, other.origin
    if first and second and first.weights_digest != second.weights_digest:
        raise PaperlibError(
            f"{predictions.name} and {other.name} are records of different weights. Give two "
            "records of one model."
        )
    min_confidence = scores.get_confidence(other.columns).min()
    if class_count and not other_count and min_confidence < 1 / class_count - SUM_TOLERANCE:
        raise PaperlibError(
            f"{other.name} has the confidence {min_confidence:g}, which cannot be the largest of "
            f"the {class_count:,} probabilities of {predictions.name}. Give the top probability."
        )


def check_held_out(held_out: Predictions, predictions: Predictions) -> None:
    """Raise if a temperature would be fitted on the images that it is then scored on."""
    first, second = _list_row_keys(held_out), _list_row_keys(predictions)
    shared_count = len(set(first) & set(second))
    # Outputs of low precision coincide by chance, and then they also repeat within one file.
    are_distinct = all(len(set(keys)) > 0.99 * len(keys) for keys in (first, second))
    is_overlapping = are_distinct and shared_count > 0.1 * min(len(first), len(second))
    if is_overlapping or sorted(first) == sorted(second):
        raise PaperlibError(
            f"{held_out.name} and {predictions.name} share images, so the fitted temperature would "
            "understate the calibration error. Give `temperature_from` a held-out split."
        )


def check_disjoint_embeddings(reference: Predictions, scored: Predictions) -> None:
    """Raise if an image of `scored` is also in `reference`, whatever its id."""
    from scipy.spatial import KDTree

    reference_points, points = reference.require_embeddings(), scored.require_embeddings()
    if points.shape[1] != reference_points.shape[1]:
        raise PaperlibError(
            f"Embedding size mismatch: {scored.name} has {points.shape[1]:,} dimensions and "
            f"{reference.name} has {reference_points.shape[1]:,}. Use one model for both."
        )
    # Copies stay nearest neighbours under a random projection, where the search is fast.
    projection = np.random.default_rng(0).standard_normal((points.shape[1], 8), dtype=np.float32)
    _, nearest = KDTree(reference_points @ projection).query(points @ projection, eps=2)
    center = reference_points.mean(axis=0, dtype=np.float64)
    is_copy = np.empty(len(points), dtype=bool)
    for rows in scores.iterate_row_blocks(*points.shape):
        block = points[rows].astype(np.float64)
        distances = np.linalg.norm(block - reference_points[nearest[rows]], axis=1)
        tolerance = REPEAT_TOLERANCE
        if reference.ids is not None and scored.ids is not None:  # allow for mixed precision
            tolerance = np.where(reference.ids[nearest[rows]] == scored.ids[rows], 0.05, tolerance)
        is_copy[rows] = distances <= tolerance * np.linalg.norm(block - center, axis=1)
    if is_copy.any():
        rows_to_remove = np.unique(nearest[is_copy])
        names = rows_to_remove if reference.ids is None else reference.ids[rows_to_remove]
        raise PaperlibError(
            f"The reference dataset ({reference.name}) overlaps the scored images of "
            f"{scored.name}: {is_copy.sum():,} have the same embedding in both (reference rows "
            f"{format_names(list(map(str, names)))}). Remove those, or use the training split."
        )


def drop_repeated_rows(predictions: Predictions) -> Predictions:
    """Keep the first row of each id, as a distributed sampler's padding requires.

    Raises:
        PaperlibError: If two rows have the same id and different contents.
    """
    if predictions.ids is None:
        return predictions
    keys = predictions.ids
    if re.fullmatch(PIXEL_ID_PATTERN, keys[0]):  # CIFAR-100 has two images twice, in two classes
        keys = np.strings.add(keys, predictions.labels.astype(str))
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(first_rows[inverse] != np.arange(len(predictions)))
    if not repeats.size:
        return predictions
    originals = first_rows[inverse[repeats]]
    is_equal = np.ones(len(repeats), dtype=bool)
    columns = predictions.columns | {"confidence": scores.get_confidence(predictions.columns)}
    del columns["log_odds"]  # infinite at a confidence of 1
    for column in columns.values():
        tolerance = REPEAT_TOLERANCE if column.dtype.kind == "f" else 0
        is_equal &= np.isclose(column[repeats], column[originals], tolerance, tolerance, True)
    if not is_equal.all():
        row, original = repeats[is_equal.argmin()], originals[is_equal.argmin()]
        raise PaperlibError(
            f"{predictions.name} has the id {str(predictions.ids[row])!r} in rows {original:,} and "
            f"{row:,} (counting from 0), with different labels or predictions. Give each image one "
            "row and a unique id, or omit the ids."
        )
    warn_once(
        f"{predictions.name}: {len(repeats):,} of {len(predictions):,} rows repeat an earlier id "
        "and its prediction. Each image counts once."
    )
    return predictions.select_rows(np.sort(first_rows))


def is_clear_gain(other_correct_count: int, correct_count: int, image_count: int) -> bool:
    """Return whether another labelling gets at least 20 points and 10 images more right."""
    gain = other_correct_count - correct_count
    return gain >= max(MIN_IMAGE_COUNT, MIN_ACCURACY_GAIN * image_count)


def find_class_order(labels: NDArray[Any], predicted: NDArray[Any]) -> dict[int, int] | None:
    """Return a one-to-one map from label to output that evidently fits better, or None.

    Either the map makes the model accurate as a whole, or it exchanges a few classes that the model
    consistently predicts as each other.
    """
    matches = _match_classes(labels, predicted)
    order = {label: output for label, output, _ in matches}
    if _is_better_order(order, labels, predicted):
        return order
    label_counts = dict(zip(*np.unique(labels, return_counts=True), strict=True))
    swaps = {
        label: output
        for label, output, count in matches
        if label != output and count >= MIN_SWAPPED_RECALL * label_counts[label]
    }
    while set(swaps) != set(swaps.values()):  # keep only the cycles
        swaps = {label: output for label, output in swaps.items() if output in swaps}
    mask = np.isin(labels, list(swaps))
    if swaps and _is_better_order(swaps, labels[mask], predicted[mask]):
        return {label: label for label in order if label not in swaps} | swaps
    return None


def _match_classes(labels: NDArray[Any], predicted: NDArray[Any]) -> list[tuple[int, int, int]]:
    """Match labels with outputs greedily, as (label, output, count), where count exceeds 2."""
    base = int(predicted.max()) + 1
    codes, counts = np.unique(labels.astype(np.int64) * base + predicted, return_counts=True)
    matches, matched_labels, matched_outputs = [], set(), set()
    for index in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts > 2)]:
        label, output = divmod(int(codes[index]), base)
        if label not in matched_labels and output not in matched_outputs:
            matches.append((label, output, int(counts[index])))
            matched_labels.add(label)
            matched_outputs.add(output)
    return sorted(matches)


def _is_better_order(order: dict[int, int], labels: NDArray[Any], predicted: NDArray[Any]) -> bool:
    image_count = len(labels)
    reordered = _reorder_labels(labels, order)
    correct_count = int((reordered == predicted).sum())
    accuracy = correct_count / image_count
    is_gain = is_clear_gain(correct_count, int((labels == predicted).sum()), image_count)
    if not is_gain or accuracy < MIN_REORDERED_ACCURACY:
        return False
    # A model that ignores the image reaches `chance`. The Chernoff bound, times the number of
    # possible maps, limits the probability that such a model reaches `accuracy`.
    output_counts = dict(zip(*np.unique(predicted, return_counts=True), strict=True))
    chance = sum(output_counts.get(output, 0) for output in reordered.tolist()) / image_count**2
    if accuracy <= chance:
        return False
    divergence = accuracy * math.log(accuracy / chance)
    if accuracy < 1:
        divergence += (1 - accuracy) * math.log((1 - accuracy) / (1 - chance))
    log_map_count = len(order) * math.log(len(output_counts))
    return log_map_count - image_count * divergence < math.log(MAX_CHANCE_PROBABILITY)


def _reorder_labels(labels: NDArray[Any], order: dict[int, int]) -> NDArray[np.int64]:
    return np.array([order.get(label, -1) for label in labels.tolist()])


def _check_class_order(predictions: Predictions) -> None:
    labels, predicted = predictions.labels, predictions.columns["prediction"]
    order = find_class_order(labels, predicted)
    if not order:
        return
    moved = [(label, output) for label, output in order.items() if label != output]
    pairs = [" as ".join(names) for names in predictions.get_class_names(np.array(moved))]
    raise PaperlibError(
        f"The class order of {predictions.name} does not fit its labels: it predicts "
        f"{format_names(pairs)}. In that order it would get "
        f"{np.mean(_reorder_labels(labels, order) == predicted):.0%} right, not "
        f"{np.mean(labels == predicted):.0%}. Make the labels, or the class list (--classes), "
        f"follow the order of the model's outputs. {TRUST_HINT}"
    )


def _check_class_spelling(predictions: Predictions) -> None:
    """Raise if a table names a class in one way as a label and in another as a prediction."""
    if predictions.logits is not None or not predictions.classes:
        return
    labels, predicted = predictions.labels, predictions.columns["prediction"]
    label_only, prediction_only = np.setdiff1d(labels, predicted), np.setdiff1d(predicted, labels)
    pairs = []
    if len(label_only) >= len(prediction_only):  # otherwise the model has additional classes
        mask = np.isin(labels, label_only) & np.isin(predicted, prediction_only)
        label_counts = np.bincount(labels)
        matches = _match_classes(labels[mask], predicted[mask]) if mask.any() else []
        for label, output, count in matches:
            if count >= max(MIN_IMAGE_COUNT, MIN_REORDERED_ACCURACY * label_counts[label]):
                pairs.append((label, output))
    if len(labels) >= MIN_DISJOINT_IMAGE_COUNT and not np.isin(predicted, labels).any():
        pairs.append((labels[0], predicted[0]))
    if pairs:
        label_name, predicted_name = (predictions.classes[index] for index in pairs[0])
        raise PaperlibError(
            f"In {predictions.name}, images labelled {label_name!r} are predicted as "
            f"{predicted_name!r}, and neither name occurs in the other column. Spell each class "
            f"the same in both columns. {TRUST_HINT}"
        )


def _list_row_keys(predictions: Predictions) -> list[tuple[float, ...]]:
    columns = [predictions.columns[name].tolist() for name in ("label", "log_odds", "entropy")]
    return list(zip(*columns, strict=True))
