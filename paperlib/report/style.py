"""The book's figure style: sizes, colours and markers."""

import io
from contextlib import AbstractContextManager
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.typing import NDArray

from paperlib.catalog.models import OTHER_FAMILY
from paperlib.report.labels import Keys, get_labels, to_list

WIDE, NARROW = 7.0, 3.9  # figure widths in inches. A narrow figure fits a phone without scrolling
DOTS_PER_INCH = 170
CSS_PIXELS_PER_INCH = 104  # so that text has one size in every figure

# Okabe and Ito's colours. Each is paired with a marker, so that colour is never the only cue.
_BLUE, _ORANGE, _GREEN, _PINK = "#0072B2", "#E69F00", "#009E73", "#CC79A7"
_VERMILION, _SKY, _BLACK = "#D55E00", "#56B4E9", "#000000"
_PALETTE = tuple(
    zip((_BLUE, _ORANGE, _GREEN, _PINK, _VERMILION, _SKY, _BLACK), "os^DPv*", strict=True)
)
_FAMILIES = ("ViT", "BiT", "IG", "SWSL", "ConvNeXt", "ResNet", OTHER_FAMILY)
# Values that have the same colour and marker in every figure.
_FIXED_STYLES: dict[str, dict[str, tuple[str, str]]] = {
    "family": dict(zip(_FAMILIES, _PALETTE, strict=True)),
    "preprocessing": {
        "paper": (_BLACK, "o"),
        "native": (_GREEN, "s"),
        "renormalised": (_PINK, "D"),
    },
    "dataset": {
        "cifar10": _PALETTE[0],
        "cifar100": _PALETTE[1],
        "svhn": _PALETTE[2],
        "svhn_sample": _PALETTE[2],
    },
    "model": {
        "vit_b16": (_BLUE, "o"),
        "vit_l16": (_BLACK, "X"),
        "convnext_b": (_VERMILION, "P"),
        "resnet50": (_SKY, "v"),
        "resnet18": (_PINK, "^"),
    },
}


class BookFigure(Figure):
    """A figure that displays itself in a notebook without pyplot."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with use_book_style():  # ticks are created, and so styled, when the figure is drawn
            super().savefig(*arguments, **options)

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, bytes], dict[str, Any]]:
        png = io.BytesIO()
        with use_book_style():
            sizes = [
                float(text.get_fontsize()) for text in self.findobj(Text) if text.get_visible()
            ]
        metadata = {"MinimumFontSize": str(min(sizes))}  # the browser tests check legibility by it
        self.savefig(png, format="png", dpi=DOTS_PER_INCH, metadata=metadata)
        width = round(self.get_figwidth() * CSS_PIXELS_PER_INCH)
        return {"image/png": png.getvalue()}, {"image/png": {"width": width}}


def use_book_style() -> AbstractContextManager[None]:
    """Return a context manager that applies the book's matplotlib settings.

    Returns:
        The context manager. The caller's settings are restored when it exits.
    """
    return matplotlib.style.context(Path(__file__).with_name("book.mplstyle"))


def create_figure(
    row_count: int = 1,
    column_count: int = 1,
    *,
    row_height: float = 2.3,
    width: float | None = None,
    **options: Any,
) -> tuple[Figure, NDArray[Any]]:
    """Create a grid of axes. Call it inside `use_book_style`.

    Args:
        row_count: The number of rows of axes.
        column_count: The number of columns of axes.
        row_height: The height of each row, in inches.
        width: The figure's width in inches. By default 3.9 for one column, and otherwise 7.
        **options: Arguments of `Figure.subplots`, such as `sharex`.

    Returns:
        The figure, and its axes in an array of shape (row_count, column_count).
    """
    width = width or (NARROW if column_count == 1 else WIDE)
    figure = BookFigure(figsize=(width, row_count * row_height + 0.6))
    return figure, np.asarray(figure.subplots(row_count, column_count, squeeze=False, **options))


def get_styles(frame: pd.DataFrame, keys: Keys) -> dict[str, dict[str, Any]]:
    """Assign a colour and a marker to each group of rows.

    Args:
        frame: Any frame.
        keys: The column or columns that define the groups.

    Returns:
        For each text of `get_labels(frame, keys)`, matplotlib's `color` and `marker` arguments.
    """
    names = to_list(keys)
    labels = get_labels(frame, names)
    fixed = _FIXED_STYLES.get(names[0], {}) if len(names) == 1 else {}
    values = frame[names[0]] if fixed else labels
    styles = {label: fixed.get(str(value)) for label, value in zip(labels, values, strict=True)}
    used_colors = {style[0] for style in styles.values() if style}
    colors = cycle([color for color, _ in _PALETTE if color not in used_colors] or [_BLACK])
    markers = cycle("os^DPv*Xh<>")  # more markers than colours, so that pairs repeat late
    result = {}
    for label, style in styles.items():
        color, marker = style or (next(colors), next(markers))
        result[label] = {"color": color, "marker": marker}
    return result
