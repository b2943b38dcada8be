"""Figures of estimates. Filled markers are reproduced values, and hollow ones are published."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from paperlib.report.labels import (
    Keys,
    get_labels,
    get_title,
    is_difference,
    normalize_frame,
    require_unique,
    to_list,
)
from paperlib.report.panels import PanelGrid, create_empty_figure, escape_text, get_value_label
from paperlib.report.style import NARROW, WIDE, get_styles, use_book_style

PUBLISHED_STYLE: dict[str, Any] = {"markerfacecolor": "none", "markersize": 7.5, "linestyle": ""}
REFERENCE_STYLE: dict[str, Any] = {"color": "0.5", "linestyle": ":", "linewidth": 1}
LINE_STYLES = ("-", "--", "-.", ":")
MAX_MARKED_POINTS = 20  # a curve with more points has no markers


def plot_intervals(
    estimates: pd.DataFrame,
    *,
    y: Keys = None,
    hue: Keys = None,
    col: Keys = None,
    row: Keys = None,
    xlabel: str | None = None,
    margin: float = 0,
    sharex: bool | str = False,
    col_wrap: int = 3,
) -> Figure:
    """Plot estimates or differences with their confidence intervals, one per line.

    Args:
        estimates: A frame with `value`, `low` and `high`, and optionally `published`.
        y: The column or columns that name the lines. By default the model or the compared pair.
        hue: The columns that set colour and marker within a line. By default the model family.
        col: The columns that name the panels of a row. By default the metric, unless it is in
            another argument.
        row: The columns that name the rows of panels.
        xlabel: The label of the value axis. By default the metric and its unit.
        margin: The half-width of a shaded band around 0, for differences that count as equal.
        sharex: Whether the panels share their value axis, as in `Figure.subplots`.
        col_wrap: The most panels in a row, if `row` is not given.

    Returns:
        The figure. `figure.savefig("name.pdf")` saves it, as PDF, SVG or PNG.
    """
    frame = normalize_frame(estimates)
    if frame.empty:
        return create_empty_figure()
    y = y or _get_default_lines(frame)
    keys = [*to_list(y), *to_list(hue), *to_list(row)]
    if col is None and "metric" in frame and "metric" not in keys and frame["metric"].nunique() > 1:
        col = "metric"
    require_unique(frame, [*keys, *to_list(col)])
    color_keys = hue or ("family" if "family" in frame else None)
    frame = frame.assign(_line=get_labels(frame, y), _hue=get_labels(frame, color_keys))
    styles, lines = get_styles(frame, color_keys), list(frame["_line"].unique())
    group_count = len(styles) if hue else 1
    offsets = 0.7 * (np.arange(group_count) - (group_count - 1) / 2) / group_count
    row_height = 0.6 + len(lines) * (0.12 + 0.11 * group_count)
    is_wide = get_labels(frame, col).nunique() > 1 and col_wrap > 1
    width = WIDE if is_wide else min(WIDE, max(NARROW, 2.7 + max(map(len, lines)) / 14))
    with use_book_style():
        grid = PanelGrid(
            frame,
            row,
            col,
            col_wrap,
            row_height=row_height,
            width=width,
            sharex=sharex,
            sharey=True,
        )
        for axes, panel in grid:
            for index, (label, style) in enumerate(styles.items()):
                rows = panel[panel["_hue"] == label]
                positions = rows["_line"].map(lines.index).to_numpy(float)
                _draw_intervals(axes, rows, positions + offsets[index if hue else 0], style)
            if is_difference(frame):
                axes.axvspan(-margin, margin, color="0.88", linewidth=0, zorder=0)
                axes.axvline(0, color="0.3", linewidth=0.8)
            axes.locator_params(axis="x", nbins=4)
        grid.axes[0, 0].set_yticks(range(len(lines)), [escape_text(line) for line in lines])
        grid.axes[0, 0].set_ylim(len(lines) - 0.5, -0.5)
        grid.add_legend((styles if hue else {}) | _get_published_legend(frame))
        return grid.label_axes(xlabel or get_value_label(frame))


def plot_curves(
    curves: pd.DataFrame,
    *,
    x: str = "x",
    y: str = "value",
    hue: Keys = None,
    style: Keys = None,
    col: Keys = None,
    row: Keys = None,
    reference: str | None = None,
    reference_label: str | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    log_x: bool = False,
    sharey: bool | str = True,
    col_wrap: int = 3,
) -> Figure:
    """Plot one column against another as lines, with a band between any `low` and `high`.

    Args:
        curves: A frame with one row for each point, in the order in which they are joined.
        x: The numeric column of the horizontal axis.
        y: The numeric column of the vertical axis.
        hue: The column or columns that set the colour.
        style: The columns that set the dash pattern.
        col: The columns that name the panels of a row.
        row: The columns that name the rows of panels.
        reference: A column to draw as a dotted line, such as the chance level. Name the `x` column
            for the diagonal.
        reference_label: The legend entry of that line. By default the column's name.
        xlabel: The label of the horizontal axis. By default from `x`.
        ylabel: The label of the vertical axis. By default from `y`, or the metric.
        log_x: Whether the horizontal axis is logarithmic.
        sharey: Whether the panels share their vertical axis, as in `Figure.subplots`.
        col_wrap: The most panels in a row, if `row` is not given.

    Returns:
        The figure.
    """
    frame = normalize_frame(curves)
    if frame.empty:
        return create_empty_figure()
    frame = frame.assign(_hue=get_labels(frame, hue), _style=get_labels(frame, style))
    styles = get_styles(frame, hue)
    dashes = {
        label: LINE_STYLES[index % len(LINE_STYLES)]
        for index, label in enumerate(frame["_style"].unique())
    }
    with use_book_style():
        grid = PanelGrid(frame, row, col, col_wrap, sharey=sharey)
        for axes, panel in grid:
            for _, rows in panel.groupby(["_hue", "_style"], sort=False):
                line = styles[rows["_hue"].iloc[0]] | {"linestyle": dashes[rows["_style"].iloc[0]]}
                _draw_curve(axes, rows, x, y, line)
                if reference:
                    axes.plot(rows[x], rows[reference], **REFERENCE_STYLE)
            _scale_x_axis(axes, panel[x], log_x)
        legend = styles | {label: {"color": "0.3", "linestyle": d} for label, d in dashes.items()}
        if reference:
            legend[reference_label or reference.replace("_", " ")] = REFERENCE_STYLE
        grid.add_legend(legend | (_get_published_legend(frame) if y == "value" else {}))
        return grid.label_axes(xlabel or get_title(x), ylabel or _get_axis_label(frame, y))


def plot_scatter(
    points: pd.DataFrame,
    *,
    x: str,
    y: str = "value",
    hue: Keys = None,
    col: Keys = None,
    row: Keys = None,
    hollow: str | None = None,
    diagonal: bool = False,
    xlabel: str | None = None,
    ylabel: str | None = None,
    log_x: bool = False,
    sharey: bool | str = False,
    col_wrap: int = 3,
) -> Figure:
    """Plot one column against another as points, with any interval of `value` as an error bar.

    Args:
        points: A frame with one row for each point.
        x: The numeric column of the horizontal axis.
        y: The numeric column of the vertical axis.
        hue: The column or columns that set colour and marker.
        col: The columns that name the panels of a row.
        row: The columns that name the rows of panels.
        hollow: A second column for the vertical axis, such as `"published"`, with hollow markers.
        diagonal: Whether to draw the line on which both coordinates are equal.
        xlabel: The label of the horizontal axis. By default from `x`.
        ylabel: The label of the vertical axis. By default from `y`, or the metric.
        log_x: Whether the horizontal axis is logarithmic.
        sharey: Whether the panels share their vertical axis, as in `Figure.subplots`.
        col_wrap: The most panels in a row, if `row` is not given.

    Returns:
        The figure.
    """
    frame = normalize_frame(points)
    if frame.empty:
        return create_empty_figure()
    frame = frame.assign(_hue=get_labels(frame, hue))
    no_line: dict[str, Any] = {"linestyle": ""}
    styles = {label: style | no_line for label, style in get_styles(frame, hue).items()}
    with use_book_style():
        grid = PanelGrid(frame, row, col, col_wrap, row_height=2.5, sharey=sharey)
        for axes, panel in grid:
            for label, rows in panel.groupby("_hue", sort=False):
                style = styles[str(label)]
                if y == "value" and "low" in rows:
                    axes.vlines(rows[x], rows["low"], rows["high"], color=style["color"])
                axes.plot(rows[x], rows[y], **style | (PUBLISHED_STYLE if y == "published" else {}))
                if hollow:
                    axes.plot(rows[x], rows[hollow], **style | PUBLISHED_STYLE)
            if diagonal:
                axes.axline((panel[x].mean(), panel[x].mean()), slope=1, **REFERENCE_STYLE)
            _scale_x_axis(axes, panel[x], log_x)
        legend = styles
        if hollow:
            legend = styles | {hollow: PUBLISHED_STYLE | {"color": "0.3", "marker": "o"}}
        grid.add_legend(legend)
        return grid.label_axes(xlabel or get_title(x), ylabel or _get_axis_label(frame, y))


def plot_histograms(
    samples: pd.DataFrame,
    *,
    x: str,
    hue: Keys = None,
    col: Keys = None,
    row: Keys = None,
    bins: int = 30,
    xlabel: str | None = None,
    col_wrap: int = 3,
) -> Figure:
    """Plot the distribution of a per-image column, as a percentage of each group.

    Args:
        samples: A frame with one row for each image.
        x: The numeric column.
        hue: The column or columns that define the groups within a panel.
        col: The columns that name the panels of a row.
        row: The columns that name the rows of panels.
        bins: The number of equal-width bins in each panel.
        xlabel: The label of the horizontal axis. By default from `x`.
        col_wrap: The most panels in a row, if `row` is not given.

    Returns:
        The figure.
    """
    frame = normalize_frame(samples)
    if frame.empty:
        return create_empty_figure()
    frame = frame.assign(_hue=get_labels(frame, hue))
    colors = {label: {"color": style["color"]} for label, style in get_styles(frame, hue).items()}
    with use_book_style():
        grid = PanelGrid(frame, row, col, col_wrap, row_height=1.9)
        for axes, panel in grid:
            edges = np.histogram_bin_edges(panel[x], bins)
            for label, rows in panel.groupby("_hue", sort=False):
                percentages = 100 * np.histogram(rows[x], edges)[0] / len(rows)
                axes.stairs(percentages, edges, fill=True, alpha=0.15, **colors[str(label)])
                axes.stairs(percentages, edges, linewidth=1.3, **colors[str(label)])
        grid.add_legend(colors)
        return grid.label_axes(xlabel or get_title(x), "Images (%)")


def plot_heatmap(estimates: pd.DataFrame, *, x: Keys, y: Keys, col: Keys = None) -> Figure:
    """Plot values as an annotated grid, with one colour scale for all the panels.

    Args:
        estimates: A frame with `value`.
        x: The column or columns that name the grid's columns.
        y: The columns that name its rows.
        col: The columns that name the panels.

    Returns:
        The figure. Differences get a diverging colour scale that is white at 0.
    """
    frame = normalize_frame(estimates)
    if frame.empty:
        return create_empty_figure()
    require_unique(frame, [*to_list(x), *to_list(y), *to_list(col)])
    frame = frame.assign(_x=get_labels(frame, x), _y=get_labels(frame, y))
    columns, rows = frame["_x"].unique(), frame["_y"].unique()
    scale = {"cmap": "Blues", "vmin": frame["value"].min(), "vmax": frame["value"].max()}
    if is_difference(frame):
        limit = frame["value"].abs().max()
        scale = {"cmap": "RdBu", "vmin": -limit, "vmax": limit}
    with use_book_style():
        grid = PanelGrid(frame, None, col, row_height=1 + 0.22 * len(rows), sharey=True)
        for axes, panel in grid:
            table = panel.pivot(index="_y", columns="_x", values="value")
            values = table.reindex(index=rows, columns=columns).to_numpy(float)
            image = axes.imshow(values, aspect="auto", **scale)
            for row_index, column_index in np.argwhere(np.isfinite(values)).tolist():
                value = values[row_index, column_index]
                is_dark = np.mean(image.cmap(image.norm(value))[:3]) < 0.5
                color = "white" if is_dark else "black"
                axes.text(
                    column_index, row_index, f"{value:.1f}", ha="center", va="center", c=color
                )
            axes.set_xticks(range(len(columns)), map(escape_text, columns), rotation=30, ha="right")
            axes.set_yticks(range(len(rows)), map(escape_text, rows))
            axes.grid(visible=False)
        grid.figure.suptitle(get_value_label(frame), fontsize="medium")
        return grid.figure


def _get_default_lines(frame: pd.DataFrame) -> list[str]:
    if "candidate" in frame:
        return ["candidate", "baseline"]
    return ["model"] if "model" in frame else []


def _get_axis_label(frame: pd.DataFrame, column: str) -> str:
    return get_value_label(frame) if column == "value" else get_title(column)


def _get_published_legend(frame: pd.DataFrame) -> dict[str, dict[str, Any]]:
    if "published" not in frame or frame["published"].isna().all():
        return {}
    marker = {"color": "0.3", "marker": "o"}
    return {"reproduced": marker | {"linestyle": ""}, "published": marker | PUBLISHED_STYLE}


def _draw_intervals(axes: Axes, rows: pd.DataFrame, positions: Any, style: dict[str, Any]) -> None:
    axes.hlines(positions, rows["low"].astype(float), rows["high"].astype(float), style["color"])
    axes.plot(rows["value"].astype(float), positions, linestyle="", **style)
    if "published" in rows:
        axes.plot(rows["published"].astype(float), positions, **style | PUBLISHED_STYLE)


def _draw_curve(axes: Axes, rows: pd.DataFrame, x: str, y: str, style: dict[str, Any]) -> None:
    positions = rows[x].astype(float)
    if y == "value" and "low" in rows:
        color = style["color"]
        axes.fill_between(positions, rows["low"], rows["high"], color=color, alpha=0.18, lw=0)
    if y == "value" and "published" in rows:
        axes.plot(positions, rows["published"].astype(float), **style | PUBLISHED_STYLE)
    marker = style["marker"] if len(rows) <= MAX_MARKED_POINTS else ""
    line_style: dict[str, Any] = style | {"marker": marker, "markersize": 3.5}
    axes.plot(positions, rows[y], **line_style)


def _scale_x_axis(axes: Axes, values: "pd.Series[Any]", log_x: bool) -> None:
    if log_x:
        axes.set_xscale("log")
        # Plain numbers, since an exponent would be the smallest text in the book.
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axes.tick_params(axis="x", which="minor", labelbottom=False)
    else:
        is_integer = bool((values.dropna() % 1 == 0).all())
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=is_integer, steps=[1, 2, 2.5, 5, 10]))
