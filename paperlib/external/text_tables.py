"""Delimited text files as people and spreadsheets save them."""

import csv
import io
import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from paperlib.errors import PaperlibError

MAX_TEXT_BYTES = 500 * 10**6
MAX_LINES_ABOVE_HEADER = 100
SEPARATORS = ",;\t| "

type Row = tuple[int, list[str]]  # a line number, counted from 1, and that line's cells


def read_text(path: Path) -> str:
    """Decode a file by its byte-order mark, or else as UTF-8, Windows-1252 or Latin-1."""
    from bs4.dammit import UnicodeDammit

    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise PaperlibError(f"{path} is over {MAX_TEXT_BYTES // 10**6} MB. Give a part of it.")
        content = path.read_bytes()
    except OSError as error:
        raise PaperlibError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252", "latin-1"])
    return decoded.unicode_markup or ""


def iterate_rows(text: str, is_header: Callable[[list[str]], bool], name: str) -> Iterator[Row]:
    """Yield the header and each row below it, except empty rows and repeats of the header.

    The header is the first line that satisfies `is_header` under any of SEPARATORS. If there is
    none, nothing is yielded.
    """
    lines = io.StringIO(text, newline="")
    try:
        for header_line, line in enumerate(islice(lines, MAX_LINES_ABOVE_HEADER), start=1):
            for separator in SEPARATORS:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                header = _strip_cells(cells)
                if not is_header(header):
                    continue
                yield header_line, header
                reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
                for row in map(_strip_cells, reader):
                    if any(row) and row != header:
                        yield header_line + reader.line_num, row
                return
    except csv.Error as error:
        raise PaperlibError(f"{name} is not a table ({error}). Save it as CSV.") from error


def normalize_class_name(name: str) -> str:
    """Fold letter case, Unicode forms, whitespace, and the final full stop that Windows drops."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def _strip_cells(cells: list[str]) -> list[str]:
    # Concatenated files have a byte-order mark before each header.
    return [cell.strip().lstrip("\N{ZERO WIDTH NO-BREAK SPACE}") for cell in cells]
