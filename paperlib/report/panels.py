"""Splitting a frame into a grid of panels that share one legend."""

import math
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from paperlib.report.labels import METRIC_UNITS, Keys, get_labels, is_difference, to_list
from paperlib.report.style import create_figure

MAX_COLUMNS = 3
CHARACTERS_PER_INCH = 14  # at the legend's font size


def escape_text(text: str) -> str:
    """Keep matplotlib from reading a name that contains dollar signs as a formula."""
    return text.replace("$", r"\$")


class PanelGrid:
    """One panel for each combination of `row` and `col`. Without `row`, the panels wrap."""

    def __init__(
        self,
        frame: pd.DataFrame,
        row: Keys,
        col: Keys,
        col_wrap: int = MAX_COLUMNS,
        **options: Any,
    ) -> None:
        self.frame, self.row, self.col = frame, to_list(row), to_list(col)
        self._row_labels, self._column_labels = get_labels(frame, row), get_labels(frame, col)
        rows, columns = self._row_labels.unique(), self._column_labels.unique()
        self._positions = [(r, c) for r in rows for c in columns]
        self.column_count = len(columns) if self.row else min(col_wrap, len(columns))
        row_count = math.ceil(len(self._positions) / self.column_count)
        self.figure, self.axes = create_figure(row_count, self.column_count, **options)
        for axes in self.axes.flat[len(self._positions) :]:
            axes.remove()

    def __iter__(self) -> Iterator[tuple[Axes, pd.DataFrame]]:
        """Yield each titled panel that has rows, with those rows."""
        title_width = int(CHARACTERS_PER_INCH * (self.figure.get_figwidth() - 1.4))
        for axes, (row, column) in zip(self.axes.flat, self._positions, strict=False):
            lines = (
                textwrap.fill(text, title_width // self.column_count) for text in (row, column)
            )
            axes.set_title(escape_text("\n".join(filter(None, lines))))
            axes.tick_params(labelbottom=True)
            rows = self.frame[(self._row_labels == row) & (self._column_labels == column)]
            if rows.empty:
                axes.text(0.5, 0.5, "not run", ha="center", color="0.4", transform=axes.transAxes)
                axes.tick_params(labelbottom=False, bottom=False)
                axes.grid(visible=False)
            else:
                yield axes, rows

    def add_legend(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        """Add a legend above the panels, with the `Line2D` arguments of each label."""
        labels = [escape_text(label) for label in entries if label]
        if not labels:
            return
        handles = [Line2D([], [], **entries[label]) for label in entries if label]
        entry_width = max(map(len, labels)) + 6
        column_count = max(1, int(CHARACTERS_PER_INCH * self.figure.get_figwidth() / entry_width))
        self.figure.legend(handles, labels, loc="outside upper center", ncols=column_count)
        legend_height = 0.19 * (math.ceil(len(labels) / column_count) - 1)
        self.figure.set_figheight(self.figure.get_figheight() + legend_height)

    def label_axes(self, xlabel: str, ylabel: str = "") -> Figure:
        """Label the axes once for all the panels, and return the figure."""
        if self.axes.size == 1:
            self.axes[0, 0].set(xlabel=textwrap.fill(xlabel, 44), ylabel=ylabel)
            return self.figure
        self.figure.supxlabel(xlabel)
        if ylabel:
            self.figure.supylabel(ylabel)
        return self.figure


def get_value_label(estimates: pd.DataFrame) -> str:
    """Return the axis label of the `value` column: the metric, its unit, and any baseline."""
    metrics = estimates["metric"].unique() if "metric" in estimates else []
    name = get_labels(estimates, "metric").iloc[0] if len(metrics) == 1 else "Value"
    units = {METRIC_UNITS.get(metric, "%") for metric in metrics}
    unit = units.pop() if len(units) == 1 else ""
    if is_difference(estimates):
        name = f"{name} difference" if len(metrics) == 1 else "Difference"
        unit = unit.replace("%", "percentage points")
    return f"{name} ({unit})" if unit else name


def create_empty_figure() -> Figure:
    """Return the figure of a frame without rows."""
    figure, axes = create_figure(row_height=0)
    axes[0, 0].set_axis_off()
    figure.text(0.5, 0.5, "Not run", ha="center", va="center", color="0.4")
    return figure
