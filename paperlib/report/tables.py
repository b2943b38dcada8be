"""Tables of estimates, as HTML for a notebook and as LaTeX or Markdown for a paper."""

import re
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from paperlib.errors import UnknownChoiceError
from paperlib.report.labels import (
    Keys,
    find_varying_keys,
    format_estimate,
    format_number,
    get_labels,
    get_title,
    is_difference,
    normalize_frame,
    require_unique,
    to_list,
)

if TYPE_CHECKING:
    from pandas.io.formats.style import Styler

NOT_RUN = "not run"
_P_VALUE_COLUMNS = ("p_value", "adjusted_p_value")
_LATEX_SYMBOLS = {
    "\N{MINUS SIGN}": "$-$",
    "\N{DOWNWARDS ARROW}": r"$\downarrow$",
    "\N{UPWARDS ARROW}": r"$\uparrow$",
    "|": r"\textbar{}",
}


def show_table(
    table: pd.DataFrame, *, caption: str = "", kind: Literal["numbers", "prose"] = "numbers"
) -> "Styler":
    """Style any frame as a table of the book. All text is escaped.

    Args:
        table: The cells. A line after the first in a cell is set in small type. The index is shown
            unless it is an unnamed range.
        caption: The text above the table.
        kind: `"numbers"` keeps each line unbroken, and `"prose"` wraps it.

    Returns:
        A pandas `Styler`, which a notebook displays.
    """
    if table.empty:
        table = pd.DataFrame({"Result": [NOT_RUN]})
    elif any(table.index.names) or not pd.api.types.is_integer_dtype(table.index):
        table = _move_index_to_columns(table)
    from pandas.io.formats.style import Styler

    styler = Styler(table.reset_index(drop=True), cell_ids=False).hide(axis="index")
    styler = styler.format(_format_html_cell)
    styler = styler.format_index(_format_html_cell, axis="columns")
    styler = styler.set_table_attributes(f'class="paperlib-table {kind}" tabindex="0"')
    return styler.set_caption(escape(caption)) if caption else styler


def show_estimates(
    estimates: pd.DataFrame, *, index: Keys = "model", columns: Keys = "metric", caption: str = ""
) -> "Styler":
    """Tabulate estimates or differences with their intervals, n and any published value.

    Args:
        estimates: A frame with `value`, `low`, `high` and `n`, and optionally `published`.
        index: The column or columns that name the table's rows.
        columns: The columns that name the table's columns. The first of several groups the others.
        caption: The text above the table.

    Returns:
        A pandas `Styler`. A combination without a value reads "not run".
    """
    frame = normalize_frame(estimates)
    if frame.empty:
        return show_table(frame, caption=caption)
    cells = [_format_cell(row) for row in frame.itertuples()]
    return show_table(_pivot_cells(frame, cells, index, columns), caption=caption)


def show_published(
    estimates: pd.DataFrame, *, index: Keys = ("model", "dataset", "metric"), caption: str = ""
) -> "Styler":
    """Tabulate published values next to the reproduced ones.

    Args:
        estimates: A frame with `published`, `value`, `low`, `high` and `n`. Rows without a
            published value are omitted.
        index: The column or columns that name the table's rows.
        caption: The text above the table.

    Returns:
        A pandas `Styler` with the published value, the reproduced value and its interval, their
        difference, and n.
    """
    frame = normalize_frame(estimates).dropna(subset="published")
    require_unique(frame, to_list(index))
    is_signed = is_difference(frame)
    table = pd.DataFrame({get_title(key): get_labels(frame, key) for key in to_list(index)})
    table = table.loc[:, (table != "").any()]
    for key in to_list(index):  # under its own heading, "epoch 1" is just "1"
        if get_title(key) in table:
            table[get_title(key)] = table[get_title(key)].str.removeprefix(f"{key} ")
    table["Published"] = [format_number(value, is_signed) for value in frame["published"]]
    table["Reproduced"] = [format_estimate(row) for row in frame.itertuples()]
    table["Difference"] = [
        format_number(difference, signed=True) if pd.notna(difference) else ""
        for difference in frame["value"] - frame["published"]
    ]
    table["n"] = frame["n"].map(_format_count)
    return show_table(table, caption=caption)


def show_provenance(records: pd.DataFrame, by: Literal["model", "dataset"] = "model") -> "Styler":
    """Tabulate the weights and hardware, or the images, behind the records.

    Args:
        records: A frame from `analysis.load_records`.
        by: `"model"` lists each checkpoint, with its revision, precision, device and libraries.
            `"dataset"` lists each dataset, with its size, source and caveats.

    Returns:
        A pandas `Styler`.
    """
    if by not in ("model", "dataset"):
        raise UnknownChoiceError("value of by", by, ("model", "dataset"))
    rows = []
    for _, group in records.groupby(by, sort=False, observed=True):
        label = get_labels(group, by).iloc[0]
        if by == "model":
            weights = [*group["checkpoint"], *("revision " + group["revision"].dropna().str[:10])]
            hardware = group["precision"].astype(str) + ", " + group["device"].astype(str)
            run_with = _join_lines([*hardware, *group["versions"]])
            rows.append({"Model": label, "Weights": _join_lines(weights), "Run with": run_with})
        else:
            counts = get_labels(group.sort_values("n"), "n")
            name = _join_lines([label, *group["dataset"], *counts])
            first = group.iloc[0]
            rows.append({"Dataset": name, "Source": first["source"], "Caveat": first["caveat"]})
    return show_table(pd.DataFrame(rows), kind="prose")


def format_table(
    estimates: pd.DataFrame,
    format: Literal["latex", "markdown"] = "latex",
    *,
    index: Keys = None,
    columns: Keys = None,
) -> str:
    """Format estimates or differences as a table for a paper. All names are escaped.

    Args:
        estimates: A frame with `value`, `low` and `high`, such as the result of `score`,
            `compare_models` or `analysis.compute_classification_metrics`.
        format: `"latex"`, which needs the booktabs package, or `"markdown"`.
        index: The column or columns that name the table's rows. By default, every key that varies.
        columns: The columns that name the table's columns, such as `"metric"`. By default the table
            has one row for each estimate.

    Returns:
        The table's source text.
    """
    from tabulate import tabulate

    if format not in ("latex", "markdown"):
        raise UnknownChoiceError("format", format, ("latex", "markdown"))
    frame = normalize_frame(estimates)
    keys = to_list(index) or [key for key in _find_keys(frame) if key not in to_list(columns)]
    cells = [format_estimate(row) for row in frame.itertuples()]
    if columns:
        table = _move_index_to_columns(_pivot_cells(frame, cells, keys, columns))
    else:
        table = _list_cells(frame, cells, keys)
    header = [", ".join(filter(None, to_list(name))) for name in table.columns]
    rows = [[" ".join(str(cell).split()) for cell in row] for row in [header, *table.to_numpy()]]
    if format == "markdown":
        rows = [[_escape_markdown(cell) for cell in row] for row in rows]
        return str(tabulate(rows, "firstrow", "pipe", disable_numparse=True)) + "\n"
    source = tabulate(rows, "firstrow", "latex_booktabs", disable_numparse=True)
    # After the previous row's line break, LaTeX would read a leading [ or * as its argument.
    source = re.sub(r"(?m)^( *)([\[*])", r"\1{\2}", source)
    return source.translate(str.maketrans(_LATEX_SYMBOLS)) + "\n"


def _find_keys(frame: pd.DataFrame) -> list[str]:
    keys = {"metric", "candidate", "baseline", *find_varying_keys(frame)}
    return [name for name in frame.columns if name in keys]


def _list_cells(frame: pd.DataFrame, cells: list[str], keys: list[str]) -> pd.DataFrame:
    table = pd.DataFrame({get_title(key): get_labels(frame, key) for key in keys}, frame.index)
    for side in ("a", "b"):  # the two values behind each difference of `compare`
        if side in frame:
            rows = frame.assign(value=frame[side], low=float("nan")).itertuples()
            table[side] = [format_estimate(row, signed=False) for row in rows]
    table["Difference [interval]" if is_difference(frame) else "Value [interval]"] = cells
    for name in _P_VALUE_COLUMNS:
        if name in frame:
            table[get_title(name)] = frame[name].map("{:.2g}".format, na_action="ignore")
    if "published" in frame and frame["published"].notna().any():
        table["Published"] = frame["published"].map(format_number, na_action="ignore")
    if "n" in frame:
        table["n"] = frame["n"].map(_format_count)
    return table.fillna("")


def _pivot_cells(frame: pd.DataFrame, cells: list[str], index: Keys, columns: Keys) -> pd.DataFrame:
    """Arrange `cells` in the order of first appearance, with n wherever it is constant."""
    row_keys, column_keys = to_list(index), to_list(columns)
    require_unique(frame, [*row_keys, *column_keys])
    long = pd.DataFrame({"row": get_labels(frame, row_keys), "cell": cells})
    long["group"] = get_labels(frame, column_keys[:1] if len(column_keys) > 1 else None)
    long["column"] = get_labels(frame, column_keys[1:] or column_keys)
    long["n"] = frame["n"].map(_format_count) if "n" in frame else ""
    counted = long[long["n"] != ""]
    is_by_column = (counted.groupby(["group", "column"])["n"].nunique() <= 1).all()
    is_by_row = (counted.groupby("row")["n"].nunique() <= 1).all()
    if not (is_by_column or is_by_row):
        long.loc[counted.index, "cell"] += "\nn = " + counted["n"]
    order = long[["group", "column"]].drop_duplicates()
    order = order.iloc[pd.factorize(order["group"])[0].argsort(kind="stable")]
    table = long.pivot(index="row", columns=["group", "column"], values="cell")
    row_order = pd.factorize(get_labels(frame, row_keys[:1]))[0].argsort(kind="stable")
    table = table.reindex(
        index=long["row"].iloc[row_order].unique(), columns=pd.MultiIndex.from_frame(order)
    )
    table = table.fillna(NOT_RUN)
    if is_by_column and not counted.empty:
        counts = counted.groupby(["group", "column"])["n"].first()
        table.loc["n"] = counts.reindex(table.columns).fillna("")
    elif is_by_row and not counted.empty:
        table["", "n"] = counted.groupby("row")["n"].first().reindex(table.index).fillna("")
    if len(column_keys) < 2:
        table = table.droplevel("group", axis="columns")
    table.index.name = ", ".join(map(get_title, row_keys)).capitalize()
    return table.set_axis(table.columns.set_names([None] * table.columns.nlevels), axis="columns")


def _move_index_to_columns(table: pd.DataFrame) -> pd.DataFrame:
    names = [name or "" for name in table.index.names]
    level = table.columns.nlevels - 1
    return table.reset_index(names=names, col_level=level, allow_duplicates=True)


def _format_cell(row: Any) -> str:
    text = format_estimate(row).replace(" [", "\n[")
    published = getattr(row, "published", float("nan"))
    if pd.isna(published):
        return text
    return f"{text}\npublished {format_number(published, hasattr(row, 'baseline'))}"


def _format_count(count: Any) -> str:
    return "" if pd.isna(count) else f"{count:,.0f}"


def _format_html_cell(cell: Any) -> str:
    if pd.isna(cell):
        return ""
    text = format_number(cell) if isinstance(cell, float) else str(cell)
    first, *notes = escape(text).split("\n")
    return "<br>".join([first, *(f"<small>{note}</small>" for note in notes)])


def _join_lines(lines: Iterable[str]) -> str:
    return "\n".join(dict.fromkeys(lines))


def _escape_markdown(text: str) -> str:
    # A bracket that is not followed by a target, as in an interval, is already plain text.
    return re.sub(r"[\\`*_<>|$&~]|(?<=\])[(\[]", r"\\\g<0>", text)
