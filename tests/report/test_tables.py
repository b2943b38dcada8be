import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from paperlib import report
from paperlib.errors import PaperlibError

HOSTILE_NAME = "[a_b] & 50% <i>x</i> | $y$ *z* [l](u)"


@pytest.fixture
def estimates():
    return pd.DataFrame(
        {
            "model": ["vit_b16", "vit_b16", "resnet50"],
            "model_label": ["ViT-B/16", "ViT-B/16", "ResNet-50"],
            "metric": ["accuracy", "ece", "accuracy"],
            "value": [23.934, 22.97, 10.0],
            "low": [22.971, 22.0, 9.3],
            "high": [24.916, 23.9, 10.7],
            "n": [7500, 7500, 7500],
            "published": [24.12, np.nan, np.nan],
        }
    )


def parse_rows(html):
    rows = BeautifulSoup(html, "html.parser").select("tbody tr")
    return [[cell.get_text(" ").strip() for cell in row.select("td")] for row in rows]


def read_cells(styler):
    return parse_rows(styler.to_html())


def test_show_estimates_gives_interval_published_value_and_n(estimates):
    assert read_cells(report.show_estimates(estimates)) == [
        ["ViT-B/16", "23.93 [22.97, 24.92] published 24.12", "22.97 [22.00, 23.90]"],
        ["ResNet-50", "10.00 [9.30, 10.70]", "not run"],
        ["n", "7,500", "7,500"],
    ]


@pytest.mark.parametrize(
    ("counts", "last_row"),
    [
        ([100, 100, 200], ["ResNet-50", "10.00 [9.30, 10.70]", "not run", "200"]),
        ([100, 300, 200], ["ResNet-50", "10.00 [9.30, 10.70] n = 200", "not run"]),
    ],
)
def test_show_estimates_reports_each_n_when_counts_differ(estimates, counts, last_row):
    assert read_cells(report.show_estimates(estimates.assign(n=counts)))[-1] == last_row


def test_show_estimates_groups_columns_by_the_first_key(estimates):
    frame = pd.concat([estimates.assign(dataset="a"), estimates.assign(dataset="b")])
    table = report.show_estimates(frame.sort_values("metric"), columns=["dataset", "metric"]).data
    assert list(table.columns) == [
        ("", "Model"),
        ("a", "Accuracy"),
        ("a", "ECE"),
        ("b", "Accuracy"),
        ("b", "ECE"),
    ]


def test_show_estimates_rejects_rows_that_share_a_cell(estimates):
    frame = pd.concat([estimates.assign(seed=0), estimates.assign(seed=1)])
    with pytest.raises(PaperlibError, match="differ in seed"):
        report.show_estimates(frame)


def test_show_published_marks_missing_values_as_not_run(estimates):
    estimates.loc[1, ["value", "low", "high", "n", "published"]] = [*[np.nan] * 4, 23.12]
    assert read_cells(report.show_published(estimates, index="metric")) == [
        ["Accuracy", "24.12", "23.93 [22.97, 24.92]", "\N{MINUS SIGN}0.19", "7,500"],
        ["ECE", "23.12", "not run", "", ""],
    ]


@pytest.mark.parametrize("key", ["index", "columns"])
def test_html_keeps_names_as_text(estimates, key):
    other = {"index": "columns", "columns": "index"}[key]
    frame = estimates.iloc[:2].assign(model_label=HOSTILE_NAME)
    arguments = {key: "model", other: "metric"}
    html = report.show_estimates(frame, caption=HOSTILE_NAME, **arguments).to_html()
    assert "<i>" not in html
    assert html.count("&lt;i&gt;x&lt;/i&gt;") == 2


def test_markdown_renders_names_unchanged(estimates):
    estimates.loc[2, "model_label"] = HOSTILE_NAME
    html = MarkdownIt().enable("table").render(report.format_table(estimates, "markdown"))
    rows = parse_rows(html)
    assert rows[0] == ["ViT-B/16", "Accuracy", "23.93 [22.97, 24.92]", "24.12", "7,500"]
    assert rows[2][0] == HOSTILE_NAME


def test_latex_is_ascii_booktabs_with_escaped_names(estimates):
    differences = estimates.assign(baseline="b", value=-1.5, low=-2.0, high=0.5)
    differences.loc[2, "model_label"] = HOSTILE_NAME
    source = report.format_table(differences, "latex", index="model", columns="metric")
    assert source.isascii()
    assert all(rule in source for rule in (r"\toprule", r"\midrule", r"\bottomrule"))
    assert r"{[}a\_b] \& 50\% \ensuremath{<}i" in source
    assert r"\textbar{} \$y\$" in source
    assert "$-$1.50 [$-$2.00, +0.50]" in source


def test_format_table_reads_the_metric_from_a_named_index():
    scores = pd.DataFrame(
        {"value": [0.12345], "low": [0.1], "high": [0.2], "n": [8]},
        index=pd.Index(["nll"], name="metric"),
    )
    row = report.format_table(scores, "markdown").splitlines()[-1]
    assert [cell.strip() for cell in row.split("|")[1:-1]] == ["NLL", "0.123 [0.100, 0.200]", "8"]
