"""Figures and tables of data frames. No function here knows a chapter."""

from paperlib.report.labels import format_estimate, format_number, get_labels
from paperlib.report.plots import (
    plot_curves,
    plot_heatmap,
    plot_histograms,
    plot_intervals,
    plot_scatter,
)
from paperlib.report.style import create_figure, get_styles, use_book_style
from paperlib.report.tables import (
    format_table,
    show_estimates,
    show_provenance,
    show_published,
    show_table,
)
from paperlib.report.verdicts import show_comparisons, show_verdicts

__all__ = [
    "create_figure",
    "format_estimate",
    "format_number",
    "format_table",
    "get_labels",
    "get_styles",
    "plot_curves",
    "plot_heatmap",
    "plot_histograms",
    "plot_intervals",
    "plot_scatter",
    "show_comparisons",
    "show_estimates",
    "show_provenance",
    "show_published",
    "show_table",
    "show_verdicts",
    "use_book_style",
]
