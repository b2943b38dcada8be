"""Predictions as a table of label, prediction and confidence: CSV, Parquet or a data frame."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from paperlib.catalog.labels import NO_LABEL
from paperlib.errors import PaperlibError, warn_once
from paperlib.external.predictions import MAX_ROWS, Predictions, check_row_count
from paperlib.external.text_tables import iterate_rows, normalize_class_name, read_text
from paperlib.external.validation import MIN_IMAGE_COUNT, RANGE_TOLERANCE, drop_repeated_rows
from paperlib.fileio import format_csv, unescape_csv_formula
from paperlib.stats import scores

# The accepted headings of each column, in lower case and without spaces or punctuation.
HEADINGS = {
    "label": (
        *("label", "truelabel", "labels", "trueclass", "target", "truth", "groundtruth"),
        "ytrue",
    ),
    "prediction": (
        *("prediction", "predlabel", "predictions", "predictedlabel", "predictedclass"),
        *("predicted", "pred", "ypred"),
    ),
    "confidence": ("confidence", "conf", "confidences", "probability", "prob", "maxprob"),
    "id": ("id", "ids", "image", "imageid", "file", "filename", "path"),
}
MISSING_VALUES = {
    *("", "nan", "na", "n/a", "<na>", "null"),
    *("#n/a", "#value!", "#ref!", "#div/0!", "#name?"),
}

type Cells = dict[str, list[str]]  # by key of HEADINGS
type RowLocator = Callable[[int], str]  # names a row index in a message
type ClassCells = list[int | str]


def read_csv(path: Path, is_labelled: bool | None) -> Predictions:
    """Read delimited text."""
    name, text = str(path), read_text(path)
    if not text.strip():
        check_row_count(name, 0)
    rows = iterate_rows(text, lambda cells: is_header(cells, is_labelled), name)
    _, header = next(rows, (0, []))
    if not header:
        raise _create_header_error(name, text.strip().splitlines()[0], is_labelled)
    if len(header) == 1:
        if re.search(r'(?m)^""\r?$', text):  # how pandas writes NaN; it would pass for an empty row
            raise PaperlibError(f'{name} has a missing confidence (""). Fill it in, or delete it.')
        rows = ((number, [",".join(row)]) for number, row in rows)  # a comma is a decimal comma
    width = max(index for index, heading in enumerate(header) if heading) + 1
    indexes = _find_columns(header, name, is_labelled)
    cells: Cells = {role: [] for role in indexes}
    line_numbers: list[int] = []
    for line_number, row in rows:
        if any(row[width:]):
            raise PaperlibError(
                f"{name}, line {line_number:,} has more cells than the header. Name every column, "
                "and quote any value that contains the separator."
            )
        for role, index in indexes.items():
            cells[role].append(row[index] if index < len(row) else "")
        line_numbers.append(line_number)
        if len(line_numbers) > MAX_ROWS:
            break
    return _convert_cells(cells, name, lambda row: f"{name}, line {line_numbers[row]:,}")


def read_parquet(path: Path, is_labelled: bool | None) -> Predictions:
    """Read only the needed columns of a Parquet file."""
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            check_row_count(str(path), file.metadata.num_rows)
            # A nested column named `image` holds the images themselves.
            names = [f.name for f in file.schema_arrow if not pyarrow.types.is_nested(f.type)]
            indexes = _find_columns(names, str(path), is_labelled)
            table = file.read([names[index] for index in indexes.values()]).to_pydict()
    except MemoryError:  # Arrow's is also an ArrowException
        raise
    except (pyarrow.ArrowException, OSError) as error:
        raise PaperlibError(f"{path} is not a complete Parquet file. Save it again.") from error
    return convert_table(table, str(path), is_labelled)


def convert_table(table: Any, name: str, is_labelled: bool | None) -> Predictions:
    """Validate a data frame, or a mapping from headings to columns."""
    if hasattr(table, "reset_index") and _match_headings(table.index.names)["id"]:
        table = table.reset_index(drop=bool(_match_headings(table)["id"]))
    header = list(getattr(table, "columns", table))
    cells: Cells = {}
    for role, index in _find_columns(list(map(str, header)), name, is_labelled).items():
        column = table[header[index]]
        values = column.tolist() if hasattr(column, "detach") else column  # a torch tensor
        cells[role] = ["" if value is None else str(value).strip() for value in values]
    if len(set(map(len, cells.values()))) > 1:
        raise PaperlibError(f"The columns of {name} differ in length. Give one row for each image.")
    return _convert_cells(cells, name, lambda row: f"{name}, row {row:,} (counting from 0)")


def write_csv(file: BinaryIO, predictions: Predictions) -> None:
    """Write each image's id, label, prediction and confidence."""
    frame = predictions.to_frame()
    if predictions.ids is None:  # row indexes would not pair with another file's ids
        del frame["id"]
    file.write(format_csv(frame).encode())


def is_header(cells: Iterable[object], is_labelled: bool | None) -> bool:
    """Return whether `cells` name the required columns."""
    headings = list(cells)
    matches = _match_headings(headings)
    # Split at spaces, a title such as "Label, prediction and confidence" would name them too.
    return all(matches[role] for role in _list_required(is_labelled)) and "and" not in headings


def _list_required(is_labelled: bool | None) -> tuple[str, ...]:
    return ("label", "prediction", "confidence") if is_labelled else ("confidence",)


def _match_headings(header: Iterable[object]) -> dict[str, list[int]]:
    normalized = [re.sub(r"[\W_]", "", str(heading).lower()) for heading in header]
    return {
        role: [index for index, heading in enumerate(normalized) if heading in names]
        for role, names in HEADINGS.items()
    }


def _find_columns(header: Sequence[str], name: str, is_labelled: bool | None) -> dict[str, int]:
    matches = _match_headings(header)
    if is_labelled is None:
        is_labelled = is_header(header, True)
    for role in _list_required(is_labelled):
        if not matches[role]:
            raise _create_header_error(name, ",".join(header), is_labelled)
        if len(matches[role]) > 1:
            headings = " and ".join(repr(header[index]) for index in matches[role])
            raise PaperlibError(f"In {name}, {headings} could each be the {role}. Keep only one.")
    roles = (*_list_required(is_labelled), "id")
    return {role: matches[role][0] for role in roles if matches[role]}


def _create_header_error(name: str, first_line: str, is_labelled: bool | None) -> PaperlibError:
    return PaperlibError(
        f"{name} has no header that names the columns {', '.join(_list_required(is_labelled))}. It "
        f"starts with {first_line[:80]!r}. Add or rename the columns, or give an .npz file."
    )


def _convert_cells(cells: Cells, name: str, locate_row: RowLocator) -> Predictions:
    row_count = len(cells["confidence"])
    check_row_count(name, row_count)
    confidence = np.array(_parse_column(cells, "confidence", _parse_confidence, locate_row))
    columns: dict[str, NDArray[Any]] = {"label": np.full(row_count, NO_LABEL)}
    classes = ids = None
    if "label" in cells:
        label_cells = _parse_column(cells, "label", _parse_class, locate_row)
        prediction_cells = _parse_column(cells, "prediction", _parse_class, locate_row)
        (labels, predicted), classes = _index_classes(label_cells, prediction_cells, name)
        _check_top_confidence(confidence, labels, predicted, name)
        columns = {"label": labels, "prediction": predicted}
    if any(cells.get("id", ())):
        ids = np.array(_parse_column(cells, "id", unescape_csv_formula, locate_row))
    columns |= scores.convert_confidence(confidence)
    return drop_repeated_rows(Predictions(name, columns, ids=ids, classes=classes))


def _check_top_confidence(
    confidence: NDArray[Any], labels: NDArray[Any], predicted: NDArray[Any], name: str
) -> None:
    """Raise if the confidence is the probability of one fixed class, or of the true class."""
    class_count = len(np.union1d(labels, predicted))
    if class_count == 2 and len(confidence) >= MIN_IMAGE_COUNT and confidence.min() < 0.5:
        is_low_class = predicted == predicted[confidence.argmin()]
        low, high = confidence[is_low_class], confidence[~is_low_class]
        if low.max() <= high.min() if high.size else np.median(low) < 0.5:
            raise PaperlibError(
                f"In {name}, the prediction is a threshold on the confidence, so the column holds "
                "the probability p of one fixed class. Give the predicted class's probability, "
                "which is max(p, 1 - p) at a threshold of 0.5."
            )
    # A model with twice as many classes, as these values require, would predict some of them.
    low_count = np.count_nonzero(confidence < 0.5 / class_count)
    if class_count > 1 and low_count >= MIN_IMAGE_COUNT and np.isin(predicted, labels).all():
        raise PaperlibError(
            f"In {name}, {low_count:,} confidences are far below 1/{class_count:,}, the least that "
            f"the top of {class_count:,} classes can have. Give the predicted class's probability, "
            "normalized over the classes, and not the true class's."
        )


def _parse_column[T](
    cells: Cells, role: str, parse: Callable[[str], T], locate_row: RowLocator
) -> list[T]:
    values = {}
    for cell in dict.fromkeys(cells[role]):
        try:
            if cell.lower() in MISSING_VALUES:
                raise ValueError("is missing. Fill it in, or delete the row")
            values[cell] = parse(cell)
        except ValueError as error:
            location = locate_row(cells[role].index(cell))
            raise PaperlibError(f"{location}: the {role} {cell[:40]!r} {error}.") from None
    return [values[cell] for cell in cells[role]]


def _parse_confidence(cell: str) -> float:
    number = cell.lstrip("'").replace(",", ".")  # no confidence has a thousands separator
    try:  # by exponent, since dividing by 100 could move a value across a bin edge
        value = float(f"{number[:-1].strip()}e-2" if number.endswith("%") else number)
    except ValueError:
        value = np.nan
    if not 0 <= value <= 1 + RANGE_TOLERANCE:
        raise ValueError("is not between 0 and 1. Give the top probability, as 0.93 or 93%")
    return min(value, 1.0)


def _parse_class(cell: str) -> int | str:
    if re.fullmatch(r"'?\+?\d{1,9}([.,]0{1,2})?", cell):
        return int(re.split("[.,]", cell.lstrip("'"))[0])
    if re.fullmatch(r"[-+\N{MINUS SIGN}]?(\d[\d.,]*(e[-+]?\d+)?|inf)", cell, re.IGNORECASE):
        if re.fullmatch(r"\d\.\d+e\+\d\d", cell, re.IGNORECASE) and float(cell) % 1 == 0:
            return int(float(cell))  # as numpy.savetxt writes integers
        raise ValueError("is out of range. Give a class name, or a plain whole number from 0 up")
    return " ".join(unicodedata.normalize("NFC", unescape_csv_formula(cell)).split())


def _index_classes(
    labels: ClassCells, predicted: ClassCells, name: str
) -> tuple[NDArray[np.int64], tuple[str, ...] | None]:
    """Return both columns as class indexes of shape (2, row_count), with any class names."""
    label_types, prediction_types = set(map(type, labels)), set(map(type, predicted))
    if label_types == prediction_types == {int}:
        indexes = np.array([labels, predicted])
        is_shifted = indexes.min(axis=1).tolist() == [1, 0] and np.ptp(indexes.max(axis=1)) == 1
        if is_shifted and np.mean(indexes[0] - 1 == indexes[1]) > 0.5:
            raise PaperlibError(
                f"In {name}, the labels count from 1 and the predictions from 0. Count both alike."
            )
        return indexes, None
    label_names, predicted_names = list(map(str, labels)), list(map(str, predicted))
    canonical = _merge_spellings(set(label_names), set(predicted_names), name)
    classes = sorted(set(canonical.values()))
    index_by_class = {class_name: index for index, class_name in enumerate(classes)}
    label_indexes = [index_by_class[canonical[spelling]] for spelling in label_names]
    predicted_indexes = [index_by_class[canonical[spelling]] for spelling in predicted_names]
    if label_types != prediction_types and set(label_indexes).isdisjoint(predicted_indexes):
        raise PaperlibError(
            f"In {name}, no prediction is spelt like any label: {predicted[0]!r} and "
            f"{labels[0]!r}, for example. Give both as numbers, or both as names."
        )
    return np.array([label_indexes, predicted_indexes]), tuple(classes)


def _merge_spellings(label_names: set[str], predicted_names: set[str], name: str) -> dict[str, str]:
    """Map each spelling to its class. Similar spellings are one class unless labels have both."""
    groups = defaultdict(list)
    for spelling in sorted(label_names | predicted_names):
        key = re.sub(r"(?<=\w)[-_](?=\w)", " ", normalize_class_name(spelling))
        groups[key].append(spelling)
    canonical: dict[str, str] = {}
    for spellings in groups.values():
        among_labels = [spelling for spelling in spellings if spelling in label_names]
        if len(among_labels) < 2:
            canonical |= dict.fromkeys(spellings, (among_labels or spellings)[0])
            continue
        listing = " and ".join(map(repr, among_labels))
        if predicted_names.intersection(spellings) != set(among_labels):
            raise PaperlibError(
                f"In {name}, the labels {listing} could be one class or several. Spell each class "
                "in one way, or give class indexes."
            )
        warn_once(f"In {name}, {listing} count as different classes: both columns have each.")
        canonical |= {spelling: spelling for spelling in spellings}
    return canonical
