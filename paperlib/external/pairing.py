"""Checks that several models' predictions are of the same images, and their common row order."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from paperlib.analysis.views import align_ids
from paperlib.errors import UnpairedError, warn_once
from paperlib.external.predictions import Predictions
from paperlib.external.text_tables import normalize_class_name


def pair_sides(sides: Sequence[Predictions]) -> list[Predictions]:
    """Return `sides` with their images, inliers and outliers each in one order.

    Raises:
        UnpairedError: If two sides differ in their images, labels or class count.
    """
    paired = _order_rows(sides, "images")
    for first, second in combinations(paired, 2):
        _check_same_task(first, second)
    indexes = [index for index, side in enumerate(paired) if side.outliers]
    if 0 < len(indexes) < len(sides):
        name = next(side.name for side in sides if not side.outliers)
        warn_once(f"{name} has no outliers, so its OOD detection is not compared.")
    outliers = _order_rows([side.outliers for side in paired if side.outliers], "outliers")
    inliers = _order_rows([side.inliers or side for side in paired if side.outliers], "inliers")
    for index, side_outliers, side_inliers in zip(indexes, outliers, inliers, strict=True):
        side = paired[index]
        own_inliers = None if side_inliers is side else side_inliers
        paired[index] = replace(side, outliers=side_outliers, inliers=own_inliers)
    return paired


def _order_rows(parts: Sequence[Predictions], noun: str) -> list[Predictions]:
    """Put the parts that have ids in the order of the first. The others are paired by position."""
    anchor = next((part for part in parts if part.ids is not None), None)
    ordered = []
    for part in parts:
        if len(part) != len(parts[0]):
            raise UnpairedError(
                f"{parts[0].name} has {len(parts[0]):,} {noun} and {part.name} has {len(part):,}. "
                "A paired difference needs the same images on both sides."
            )
        if anchor and anchor.ids is not None and part.ids is not None:
            rows = align_ids(part.ids, anchor.ids)
            if rows.min() < 0:
                raise UnpairedError(
                    f"{anchor.name} has the id {str(anchor.ids[rows.argmin()])!r}, which "
                    f"{part.name} lacks. Give both the same {noun}, or omit the ids to pair the "
                    "rows by position."
                )
            if (np.diff(rows) < 0).any():
                part = part.select_rows(rows)
        ordered.append(part)
    return ordered


def _check_same_task(first: Predictions, second: Predictions) -> None:
    is_equal = first.labels == second.labels
    if first.classes and second.classes and not is_equal.all():  # the heads may differ in order
        first_names, second_names = (
            np.array([normalize_class_name(name) for name in side.classes or ()])
            for side in (first, second)
        )
        is_equal = first_names[first.labels] == second_names[second.labels]
    if not is_equal.all():
        raise UnpairedError(
            f"{first.name} and {second.name} have different labels in {(~is_equal).sum():,} rows, "
            f"first in row {is_equal.argmin():,} (counting from 0). A paired difference needs the "
            "same images, in the same order or with ids."
        )
    if first.class_count and second.class_count and first.class_count != second.class_count:
        raise UnpairedError(
            f"{first.name} chooses among {first.class_count:,} classes and {second.name} among "
            f"{second.class_count:,}, so their tasks differ. Evaluate both with one class list "
            "(--classes), or keep only the shared classes' columns."
        )
