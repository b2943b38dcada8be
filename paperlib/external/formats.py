"""Loading predictions from any supported source, and saving them."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from paperlib.errors import PaperlibError
from paperlib.external import arrays, records, tables, text_tables
from paperlib.external.predictions import Predictions
from paperlib.fileio import atomic_write

READERS = {
    ".npz": arrays.read_npz,
    **dict.fromkeys((".parquet", ".pq"), tables.read_parquet),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), tables.read_csv),
}
WRITERS = {".npz": arrays.write_npz, ".csv": tables.write_csv}
CLASS_LIST_FILENAME = "classes.csv"


def load_predictions(source: Any, name: str, is_labelled: bool | None = True) -> Predictions:
    """Validate a path, a mapping of arrays or a data frame. `Predictions` pass unchanged.

    Args:
        source: The predictions.
        name: The name in messages of a source that has none of its own.
        is_labelled: True requires labels, False ignores them, and None reads any that exist.
    """
    if isinstance(source, Predictions):
        return source
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source).expanduser(), is_labelled)
    is_mapping = isinstance(source, Mapping)
    if is_mapping and (arrays.has_outputs(source) or not tables.is_header(source, False)):
        return arrays.convert_arrays(source, name, is_labelled)
    if is_mapping or hasattr(source, "columns"):
        return tables.convert_table(source, name, is_labelled)
    raise PaperlibError(
        f"`{name}` is a {type(source).__name__}, which does not say what it holds. Pass "
        "{'logits': ..., 'labels': ...}, the same with 'probabilities', a data frame or a path."
    )


def save_predictions(predictions: Predictions, path: Path) -> None:
    """Write `predictions` atomically, in the format that the suffix of `path` names."""
    check_output_path(
        path,
        has_outliers=predictions.outliers is not None,
        has_embeddings=predictions.embeddings is not None,
    )
    try:
        with atomic_write(path) as file:
            WRITERS[path.suffix.lower()](file, predictions)
    except OSError as error:
        raise PaperlibError(f"Cannot write {path}: {error.strerror}. Give another path.") from error


def check_output_path(
    path: Path,
    inputs: Iterable[str | os.PathLike[str] | None] = (),
    has_outliers: bool = False,
    has_embeddings: bool = False,
) -> None:
    """Raise if saving predictions to `path` would fail or lose data.

    Args:
        path: The output file. It may replace earlier predictions, but no other file.
        inputs: The files and directories that the command reads. Other values are ignored.
        has_outliers: Whether the predictions will have outliers.
        has_embeddings: Whether they will have embeddings.
    """
    suffix = path.suffix.lower()
    if suffix not in WRITERS:
        raise PaperlibError(f"Cannot save predictions as {path}. End its name with .npz or .csv.")
    if suffix == ".csv" and (has_outliers or has_embeddings):
        raise PaperlibError(
            f"A .csv file cannot hold the {'outliers' if has_outliers else 'embeddings'}, which "
            f"would be lost. Save to {path.with_suffix('.npz')}."
        )
    try:
        _check_destination(path, [Path(name).expanduser() for name in inputs if name])
    except OSError as error:
        raise PaperlibError(f"Cannot write {path}: {error.strerror}. Give another path.") from error


def _check_destination(path: Path, inputs: list[Path]) -> None:
    target = path.resolve()
    for source in map(Path.resolve, inputs):
        is_class_list = target.name.lower() == CLASS_LIST_FILENAME and source in target.parents
        if source == target or is_class_list:
            raise PaperlibError(f"{path} is an input of this command. Save to another path.")
    if target.exists() and not _is_replaceable(target):
        raise PaperlibError(
            f"{path} exists and is not a file of saved predictions, so it is not overwritten. Save "
            "to another path, or delete it first."
        )
    directory = next(parent for parent in target.parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise PaperlibError(f"Cannot write {path}: {directory} is not a writable directory.")


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    if not path.stat().st_size:
        return True
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
        return arrays.has_outputs(names) and not records.is_record(names)
    text = text_tables.read_text(path)
    return any(text_tables.iterate_rows(text, lambda row: tables.is_header(row, True), str(path)))


def _read_file(path: Path, is_labelled: bool | None) -> Predictions:
    reader = READERS.get(path.suffix.lower())
    try:
        if not path.is_file():
            raise PaperlibError(f"There is no file at {path}. Check the path.")
        if not path.stat().st_size:
            raise PaperlibError(f"{path} is empty. Save one row for each image.")
        if not reader:
            raise PaperlibError(
                f"{path} is not named as an .npz, .csv or .parquet file. Save it as one of those."
            )
        return reader(path, is_labelled)
    except OSError as error:
        raise PaperlibError(f"Cannot read {path}: {error.strerror}.") from error
    except MemoryError as error:
        raise PaperlibError(
            f"Out of memory while reading {path}. Allow the process more memory, or give a sample "
            "of the rows or a table of label, prediction and confidence."
        ) from error
