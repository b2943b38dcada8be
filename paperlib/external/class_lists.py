"""A user's list of class names, optionally with the ImageNet classes that each one covers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from paperlib.catalog.labels import get_label_space
from paperlib.errors import PaperlibError
from paperlib.external.text_tables import iterate_rows, read_text
from paperlib.fileio import unescape_csv_formula

WNID = re.compile(r"n\d{8}", re.IGNORECASE)
NAME_HEADINGS = {"folder", "directory", "class", "name", "class_name", "class name"}
WNID_HEADINGS = {"wnids", "wnid"}
INDEX_HEADINGS = {"index", "id", "label", "output"}
MAX_HEADER_WORD_COUNT = 6  # a longer line is a title


@dataclass(frozen=True)
class ClassList:
    """Class names in the order of a head's outputs."""

    source: str  # its name in messages
    names: tuple[str, ...]
    wnids: tuple[tuple[str, ...], ...] = ()  # for each name, the ImageNet classes that it covers

    @classmethod
    def from_names(cls, source: str, names: Sequence[str]) -> "ClassList":
        """Create a list. Names that all start with a wnid, as in ImageNet's lists, become wnids."""
        names = tuple(map(str, names))
        if names and all(map(WNID.match, names)):
            names = tuple(name[:9].lower() for name in names)
            return cls(source, names, tuple((name,) for name in names))
        return cls(source, names)


def read_class_list(path: Path) -> ClassList:
    """Read one name per line, or a table with a `folder` column and optionally a `wnids` one."""

    def is_header(cells: list[str]) -> bool:
        headings = {cell.lower() for cell in cells}
        is_table = headings & WNID_HEADINGS or path.suffix.lower() in (".csv", ".tsv")
        is_short = len(" ".join(cells).split()) <= MAX_HEADER_WORD_COUNT
        return bool(headings & NAME_HEADINGS and is_table and is_short)

    text = read_text(path)
    rows = [cells for _, cells in iterate_rows(text, is_header, str(path))]
    if not rows:
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        return ClassList.from_names(str(path), lines)
    header = [cell.lower() for cell in rows[0]]

    def get_column(headings: set[str]) -> list[str]:
        indexes = [index for index, heading in enumerate(header) if heading in headings]
        return ["".join(row[indexes[0] :][:1]) for row in rows[1:]] if indexes else []

    names = tuple(map(unescape_csv_formula, get_column(NAME_HEADINGS)))
    if any(any(row[len(header) :]) for row in rows) or not all(names):
        raise PaperlibError(
            f"{path} has a row with no name, or with more cells than the header. Give each class "
            "one row, with spaces between its wnids."
        )
    indexes = [re.sub(r"[.,]0+$", "", cell) for cell in get_column(INDEX_HEADINGS)]
    if indexes and indexes != [str(index) for index in range(len(names))]:
        raise PaperlibError(f"{path} does not number its rows 0, 1, 2 and so on. Sort them.")
    wnids = tuple(_parse_wnids(cell.lower()) for cell in get_column(WNID_HEADINGS))
    return ClassList(str(path), names, wnids) if wnids else ClassList.from_names(str(path), names)


def _parse_wnids(cell: str) -> tuple[str, ...]:
    """Return the wnids in `cell`, where `first-last` is an inclusive range of ImageNet's."""
    imagenet = get_label_space("imagenet").names
    wnids: list[str] = []
    for first, last in re.findall(r"(\w+)(?:\s*[-\N{EN DASH}]\s*(\w+))?", cell):
        if first in imagenet and last in imagenet:
            start, end = sorted([imagenet.index(first), imagenet.index(last)])
            wnids += imagenet[start : end + 1]
        else:
            wnids += filter(None, (first, last))
    return tuple(wnids)
