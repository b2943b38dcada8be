import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

from paperlib import report
from paperlib.errors import PaperlibError


@pytest.fixture
def estimates():
    keys = pd.MultiIndex.from_product(
        [["vit_b16", r"$\oops$"], ["paper", "native"], ["accuracy", "ece"]],
        names=["model", "preprocessing", "metric"],
    )
    frame = keys.to_frame(index=False).assign(value=np.arange(8.0) + 10, n=100)
    frame["published"] = np.where(frame.index == 0, 9.5, np.nan)
    return frame.assign(low=frame["value"] - 1, high=frame["value"] + 2)


def get_texts(figure):
    return {text.get_text() for text in figure.findobj(Text)}


def test_plot_intervals_draws_each_interval_on_its_own_line_and_panel(estimates):
    figure = report.plot_intervals(estimates, hue="preprocessing")
    assert [axes.get_title() for axes in figure.axes] == ["Accuracy", "ECE"]
    segments = [s for lines in figure.axes[1].collections for s in lines.get_segments()]
    drawn = sorted((round(start[1]), start[0], end[0]) for start, end in segments)
    assert drawn == [(0, 10, 13), (0, 12, 15), (1, 14, 17), (1, 16, 19)]


def test_plot_intervals_draws_published_values_hollow(estimates):
    axes = report.plot_intervals(estimates, hue="preprocessing").axes[0]
    hollow = [line.get_xdata() for line in axes.lines if line.get_markerfacecolor() == "none"]
    assert [x for x in np.concatenate(hollow) if np.isfinite(x)] == [9.5]


def test_difference_plots_are_labelled_and_include_zero(estimates):
    differences = estimates.query("metric == 'ece'").assign(baseline="b")
    figure = report.plot_intervals(differences, hue="preprocessing")
    assert figure.axes[0].get_xlabel() == "ECE difference (percentage points)"
    assert figure.axes[0].get_xlim()[0] <= 0
    assert "standard preprocessing" in get_texts(figure)
    assert "paper" not in get_texts(figure)


def test_plot_intervals_rejects_rows_that_would_overlap(estimates):
    with pytest.raises(PaperlibError, match="differ in preprocessing"):
        report.plot_intervals(estimates)


def test_plot_histograms_normalizes_each_group():
    samples = pd.DataFrame({"score": [0, 0, 0, 1, 1.0], "dataset": list("aaaab")})
    axes = report.plot_histograms(samples, x="score", hue="dataset", bins=2).axes[0]
    heights = {tuple(patch.get_data().values) for patch in axes.patches}
    assert heights == {(75, 25), (0, 100)}


def test_plot_heatmap_places_each_value(estimates):
    figure = report.plot_heatmap(estimates, x="metric", y="preprocessing", col="model")
    assert figure.axes[1].images[0].get_array().tolist() == [[14, 15], [16, 17]]


PLOTS = {
    "intervals": lambda frame: report.plot_intervals(frame, hue="preprocessing"),
    "curves": lambda frame: report.plot_curves(frame, x="low", hue="model", style="metric"),
    "scatter": lambda frame: report.plot_scatter(frame, x="low", hue="model", log_x=True),
    "histograms": lambda frame: report.plot_histograms(frame, x="value", col="model"),
    "heatmap": lambda frame: report.plot_heatmap(frame, x="metric", y=["model", "preprocessing"]),
}


@pytest.mark.parametrize("name", PLOTS)
def test_figures_save_as_pdf_and_svg_and_leave_settings_unchanged(name, estimates, tmp_path):
    settings = dict(matplotlib.rcParams)
    figure = PLOTS[name](estimates)
    figure.savefig(tmp_path / "figure.pdf")
    figure.savefig(tmp_path / "figure.svg")
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")
    assert "<svg" in (tmp_path / "figure.svg").read_text()
    assert dict(matplotlib.rcParams) == settings


@pytest.mark.parametrize("name", PLOTS)
def test_an_empty_frame_gives_a_figure_that_says_not_run(name, estimates):
    assert "Not run" in get_texts(PLOTS[name](estimates.iloc[:0]))
