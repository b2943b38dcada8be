"""Predictions as named arrays: a mapping in memory, or an .npz file."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from paperlib.errors import PaperlibError, warn_once
from paperlib.external import records, validation
from paperlib.external.predictions import Predictions, check_row_count
from paperlib.stats import scores

OUTPUT_KINDS = ("logits", "probabilities")
PART_PREFIXES = {"outliers": "ood_", "inliers": "ind_"}
MAX_UNPACKED_BYTES = 8 * 10**9  # ImageNet's 50,000 images in 21,843 classes take 4.4 GB
MAX_MAGNITUDE = 1e30  # sums and differences of such values still fit in float32
MIN_PROBABILITY = np.finfo(np.float64).eps  # scikit-learn's floor, which keeps the NLL finite


def read_npz(path: Path, is_labelled: bool | None) -> Predictions:
    """Read a user's arrays or one of the store's records."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise PaperlibError(
                    f"{path} unpacks to more than {MAX_UNPACKED_BYTES // 10**9} GB. Give a sample "
                    "of its rows, or a table of label, prediction and confidence."
                )
        with np.load(path, allow_pickle=False) as arrays:
            if records.is_record(arrays):
                return records.read_record(path, is_labelled)
            return convert_arrays(arrays, str(path), is_labelled)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise PaperlibError(
            f"{path} cannot be read as an .npz file ({cause}). Write it with "
            "numpy.savez(path, logits=..., labels=...), from arrays of numbers."
        ) from error


def write_npz(file: BinaryIO, predictions: Predictions) -> None:
    """Write everything that `predictions` holds."""
    arrays: dict[str, Any] = {
        "about": json.dumps(predictions.about),
        "labels": predictions.labels if predictions.is_labelled else None,
        "classes": predictions.classes or None,
    }
    parts = {prefix: getattr(predictions, name) for name, prefix in PART_PREFIXES.items()}
    for prefix, part in ({"": predictions} | parts).items():
        if not part:
            continue
        logits = part.require_logits("an .npz file")
        if "confidence" in part.columns:  # they were given as probabilities
            arrays[f"{prefix}probabilities"] = np.exp(logits) * (logits > np.log(MIN_PROBABILITY))
        else:
            arrays[f"{prefix}logits"] = logits
        arrays |= {f"{prefix}ids": part.ids, f"{prefix}embeddings": part.embeddings}
    present = {name: array for name, array in arrays.items() if array is not None}
    np.savez(file, allow_pickle=False, **present)


def has_outputs(names: Any) -> bool:
    """Return whether the array names include `logits` or `probabilities`."""
    return any(_normalize_key(name) in OUTPUT_KINDS for name in names)


def convert_arrays(arrays: Mapping[str, Any], name: str, is_labelled: bool | None) -> Predictions:
    """Validate named arrays. The name alone declares logits or probabilities."""
    reader = _ArrayReader(arrays, name)
    predictions = reader.read_part("", is_labelled)
    if not predictions:
        raise PaperlibError(
            f"{name} has no array named `logits` or `probabilities`, only "
            f"{', '.join(map(repr, list(arrays)[:10])) or 'nothing'}. Name it for what it holds."
        )
    return replace(
        predictions,
        outliers=reader.read_part(PART_PREFIXES["outliers"], is_labelled=False),
        inliers=reader.read_part(PART_PREFIXES["inliers"], is_labelled=False),
        about=reader.read_about(),
    )


def convert_to_array(value: Any, location: str) -> NDArray[Any]:
    """Convert a tensor on any device, a list or a series. `location` names it in messages."""
    if hasattr(value, "detach"):  # a torch tensor, perhaps in bfloat16, which NumPy lacks
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
        return np.asarray(value.numpy())
    try:
        array = np.asarray(value)
        # pandas gives object arrays for text, nullable types and columns of vectors.
        return np.array(array.tolist()) if array.dtype == object else array
    except (ValueError, RuntimeError, TypeError) as error:
        raise PaperlibError(f"{location} is not one array. Concatenate any batches.") from error


class _ArrayReader:
    """Reads each array on demand, so that unrelated arrays in a file are never decoded."""

    def __init__(self, arrays: Mapping[str, Any], name: str) -> None:
        self._arrays, self._name = arrays, name
        self._keys = {_normalize_key(key): key for key in arrays}

    def read_part(self, prefix: str, is_labelled: bool | None) -> Predictions | None:
        keys = [prefix + kind for kind in OUTPUT_KINDS if prefix + kind in self._keys]
        outputs = self._read_array(keys[0]) if keys else None
        if outputs is None:
            return None
        location = self._locate(keys[0])
        _check_matrix(outputs, location, "class, so two columns for two classes", min_width=2)
        row_count, class_count = outputs.shape
        classes = None if prefix else self._read_text("classes", class_count, "columns")
        if is_labelled is None:
            is_labelled = "labels" in self._keys
        labels = self._read_labels(row_count, class_count, classes) if is_labelled else None
        name = location if prefix else self._name
        if keys[0].endswith("logits"):
            validation.check_logits(outputs, name)
            predictions = Predictions.from_logits(name, outputs, labels)
        else:
            predictions = _convert_probabilities(name, outputs, labels, location)
        predictions = replace(
            predictions,
            ids=self._read_text(f"{prefix}ids", row_count, "rows"),
            classes=None if classes is None else tuple(classes.tolist()),
            embeddings=self._read_embeddings(f"{prefix}embeddings", row_count),
        )
        if self.read_about():  # paperlib wrote it, so a repeated id is a copy within the dataset
            return predictions
        return validation.drop_repeated_rows(predictions)

    def read_about(self) -> dict[str, str]:
        try:
            about = json.loads(str(self._read_array("about")))
            return {key: str(value) for key, value in about.items()}
        except (ValueError, AttributeError, PaperlibError):  # absent, or not written by paperlib
            return {}

    def _locate(self, key: str) -> str:
        return f"`{key}` in {self._name}"

    def _read_array(self, key: str) -> NDArray[Any] | None:
        try:
            value = self._arrays[self._keys[key]] if key in self._keys else None
        except ValueError as error:
            if "allow_pickle" not in str(error):  # NumPy has no exception type for this
                raise
            dtype = "str" if key.endswith(("ids", "classes")) else "float"
            raise PaperlibError(
                f"{self._locate(key)} is an array of pickled objects, which could run code when "
                "read. A pandas column or a ragged list is saved that way. Save "
                f"numpy.asarray({key}, dtype={dtype}) instead."
            ) from error
        return None if value is None else convert_to_array(value, self._locate(key))

    def _read_text(self, key: str, length: int, axis_name: str) -> NDArray[np.str_] | None:
        array = self._read_array(key)
        if array is None:
            return None
        return _convert_to_text(_flatten_vector(array, length, axis_name, self._locate(key)))

    def _read_embeddings(self, key: str, row_count: int) -> NDArray[Any] | None:
        embeddings = self._read_array(key)
        if embeddings is not None:
            _check_matrix(embeddings, self._locate(key), "dimension", min_width=1)
            _flatten_vector(embeddings[:, 0], row_count, "rows", self._locate(key))
        return embeddings

    def _read_labels(
        self, row_count: int, class_count: int, classes: NDArray[np.str_] | None
    ) -> NDArray[np.int64]:
        labels, location = self._read_array("labels"), self._locate("labels")
        if labels is None:
            raise PaperlibError(
                f"{self._name} has no array named `labels`. Add each row's true class."
            )
        labels = _flatten_vector(labels, row_count, "rows", location)
        remedy = (
            f"The predictions have {class_count:,} classes, so labels are whole numbers from 0 to "
            f"{class_count - 1}, or names from an array `classes`."
        )
        indexes = labels
        if labels.dtype.kind not in "fiub":
            if classes is None or len(set(classes)) < class_count:
                raise PaperlibError(f"{location} are not numbers. {remedy}")
            lookup = {name: index for index, name in enumerate(classes)}
            indexes = np.array([lookup.get(name, -1) for name in _convert_to_text(labels)])
        invalid_rows = np.flatnonzero(~np.isin(indexes, np.arange(class_count)))
        if invalid_rows.size:
            raise PaperlibError(
                f"{location} has {labels[invalid_rows[0]]} in row {invalid_rows[0]:,} (counting "
                f"from 0), which is out of range. {remedy}"
            )
        return indexes.astype(np.int64)


def _normalize_key(key: object) -> str:
    return str(key).strip().lower()


def _convert_to_text(array: NDArray[Any]) -> NDArray[np.str_]:
    if array.dtype.kind == "S":
        return np.strings.decode(array, "utf-8", "backslashreplace")
    return np.array(list(map(str, array.tolist())))


def _flatten_vector(
    array: NDArray[Any], length: int, axis_name: str, location: str
) -> NDArray[Any]:
    if array.shape not in ((length,), (length, 1)):
        raise PaperlibError(
            f"{location} has shape {array.shape}, but there are {length:,} {axis_name} of "
            "predictions. Give one value for each."
        )
    return array.reshape(length)


def _check_matrix(values: NDArray[Any], location: str, column_name: str, min_width: int) -> None:
    check_row_count(location, len(values) if values.ndim else 1)
    if values.dtype.kind not in "fiu" or values.ndim != 2 or values.shape[1] < min_width:
        raise PaperlibError(
            f"{location} has shape {values.shape} and type {values.dtype}. Give numbers, with a "
            f"row for each image and a column for each {column_name}."
        )
    # The extremes propagate NaN, and need no second array of this size.
    low, high = values.min(axis=1).astype(np.float64), values.max(axis=1).astype(np.float64)
    invalid_rows = np.flatnonzero(~(np.maximum(high, -low) < MAX_MAGNITUDE))
    if invalid_rows.size:
        row = invalid_rows[0]
        raise PaperlibError(
            f"{location} has {'NaN' if np.isnan(high[row]) else 'an infinite value'} in row "
            f"{row:,} (counting from 0), and {len(invalid_rows):,} of its rows are not finite. "
            "Predict again in float32, and drop the columns of masked classes."
        )


def _convert_probabilities(
    name: str, probabilities: NDArray[Any], labels: NDArray[np.int64] | None, location: str
) -> Predictions:
    sums = probabilities.sum(axis=1, dtype=np.float64)
    invalid_rows = validation.find_invalid_distributions(probabilities)
    if invalid_rows.size:
        row = invalid_rows[0]
        raise PaperlibError(
            f"{location} runs from {probabilities[row].min():.8g} to "
            f"{probabilities[row].max():.8g} in row {row:,} (counting from 0) and sums to "
            f"{sums[row]:g}. Probabilities lie between 0 and 1 and sum to 1. If these are logits "
            "or log-probabilities, name the array `logits`."
        )
    logits = probabilities.astype(np.float64)
    np.log(np.clip(logits, MIN_PROBABILITY, 1, out=logits), out=logits)
    predictions = Predictions.from_logits(name, logits, labels)
    columns = predictions.columns
    del columns["max_logit"], columns["logsumexp"]  # the softmax has removed the logits' offset
    columns |= scores.convert_confidence(np.minimum(probabilities.max(axis=1), 1))
    if validation.find_rounding_step(probabilities) and np.abs(sums - 1).max() > 1e-6:
        columns = _correct_rounded_columns(name, columns, probabilities)
    return replace(predictions, columns=columns)


def _correct_rounded_columns(
    name: str, columns: dict[str, NDArray[Any]], probabilities: NDArray[Any]
) -> dict[str, NDArray[Any]]:
    """Rounding has removed the small probabilities, whose mass must not go to the large ones."""
    corrected = {key: column for key, column in columns.items() if key not in ("entropy", "nll")}
    labels = columns["label"]
    if labels.min() < 0:
        return corrected
    likelihood = probabilities[np.arange(len(labels)), labels].astype(np.float64)
    squared_norms = np.einsum("ij,ij->i", probabilities, probabilities, dtype=np.float64)
    corrected["brier"] = squared_norms - 2 * likelihood + 1
    if likelihood.min() > 0:
        return corrected | {"nll": -np.log(likelihood)}
    warn_once(
        f"{name} has no NLL: the true class's probability was rounded to 0 in "
        f"{np.sum(likelihood <= 0):,} of {len(labels):,} rows. Give logits or unrounded "
        "probabilities."
    )
    return corrected
