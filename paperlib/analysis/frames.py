"""The columns that the frames share, and operations on their rows."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import pandas as pd

from paperlib.errors import UnknownChoiceError

type Row = dict[str, Any]

RUN_KEYS = (
    *("task", "lr", "seed", "epochs", "batch_size", "train_images", "held_out"),
    *("optimizer", "weight_decay"),
)
PART_KEYS = ("corruption", "severity", "variant")
OPTION_KEYS = ("bins", "temperature_scaling", "rule", "score", "positive", "outlier_fraction")
# The columns that identify a row. Every other column describes it, or holds its result.
KEY_COLUMNS = (
    *("experiment", "model", "dataset", "preprocessing", *RUN_KEYS, "step", *PART_KEYS),
    *("metric", *OPTION_KEYS, "against"),
)
RESULT_COLUMNS = ("metric", "value", "low", "high", "n", "published", "estimate", "formula")
DIFFERENCE_COLUMNS = ("candidate_value", "baseline_value", "p_value", "better")
_NUMERIC_COLUMNS = {
    "int": (
        *("n", "bins", "seed", "epochs", "batch_size", "train_images", "held_out", "step"),
        *("images_seen", "parameters", "multiply_adds", "label", "prediction"),
    ),
    "float": (
        *("value", "low", "high", "published", "candidate_value", "p_value", "std", "x"),
        *("lr", "weight_decay", "epoch", "severity", "outlier_fraction", "chance", "loss"),
        *("log_odds", "confidence"),
    ),
}


def list_rows(frame: pd.DataFrame) -> list[Row]:
    """Return the rows of `frame` as dictionaries."""
    names = [str(name) for name in frame.columns]
    columns = [frame[name].tolist() for name in names]
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def create_frame(rows: Sequence[Row], *column_groups: Iterable[str]) -> pd.DataFrame:
    """Return a frame of `rows` that has the given columns even if it is empty."""
    names = dict.fromkeys(name for group in column_groups for name in group)
    frame = pd.DataFrame(rows, columns=list(names))
    if rows:
        return frame
    # An empty object column would turn the column that it is concatenated with into objects too.
    return frame.astype({name: _get_dtype(name.removeprefix("baseline_")) for name in names})


def _get_dtype(name: str) -> str:
    if name.startswith("is_") or name == "temperature_scaling":
        return "bool"
    return next((dtype for dtype, names in _NUMERIC_COLUMNS.items() if name in names), "str")


def list_keys(frame: pd.DataFrame, exclude: Iterable[str] = ()) -> list[str]:
    """Return the key columns of `frame`, with those that identify the baseline of a difference."""
    excluded = set(exclude)
    candidates = [*KEY_COLUMNS, *(f"baseline_{key}" for key in KEY_COLUMNS)]
    return [name for name in candidates if name in frame and name not in excluded]


def get_key(row: Row, names: Iterable[str]) -> tuple[Any, ...]:
    """Return the values of `names`. A missing value is None, since NaN is unequal to itself."""
    return tuple(None if is_missing(row.get(name)) else row[name] for name in names)


def group_rows(rows: Iterable[Row], names: Sequence[str]) -> dict[tuple[Any, ...], list[Row]]:
    """Group `rows` by the values of `names`, in the order of first appearance."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(get_key(row, names), []).append(row)
    return groups


def is_missing(value: Any) -> bool:
    """Return whether `value` is None or NaN."""
    return value is None or value is pd.NA or value != value


def to_list(value: Any) -> list[Any]:
    """Return the distinct items of a collection, or a scalar as a list of one item."""
    return list(dict.fromkeys(value)) if pd.api.types.is_list_like(value) else [value]


def expand_options(options: Mapping[str, Any]) -> list[Row]:
    """Return every combination of `options`, each of which is one value or a list of values."""
    combinations = product(*map(to_list, options.values()))
    return [dict(zip(options, values, strict=True)) for values in combinations]


def check_choices(parameter: str, values: Any, valid: Sequence[str]) -> list[str]:
    """Return `values` as a list, or raise UnknownChoiceError for one that is not in `valid`."""
    for value in to_list(values):
        if value not in valid:
            raise UnknownChoiceError(parameter, value, valid)
    return to_list(values)
