"""Tables of verdicts, and of the comparisons behind them."""

import math
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pandas as pd

from paperlib.report.labels import format_estimate, format_number
from paperlib.report.tables import show_table

if TYPE_CHECKING:
    from pandas.io.formats.style import Styler

KIND_LABELS = {
    "published": "The paper's tables",
    "reproduced": "Reproduction",
    "related": "Related experiments",
}
OUTCOME_LABELS = {
    "supported": "hold",
    "contradicted": "fail",
    "inconclusive": "undecided",
    "not_tested": "not run",
}


def show_verdicts(summary: pd.DataFrame) -> "Styler":
    """Tabulate the verdict on each claim, with one column for each kind of evidence.

    Args:
        summary: A frame from `claims.summarize_verdicts`.

    Returns:
        A pandas `Styler`.
    """
    rows, classes = [], []
    for number, group in summary.groupby("claim", sort=False):
        row, row_classes = {"Claim": f"{number}. {group['text'].iloc[0]}"}, {"Claim": ""}
        for kind, label in KIND_LABELS.items():
            primary, *others = group[group["kind"] == kind].itertuples()
            lines = [str(primary.verdict)]
            if primary.evidence:
                lines += [f"{primary.evidence!s}: {_count_outcomes(primary)}"]
                lines += [f"{other.verdict!s} on {other.evidence!s}" for other in others]
            row[label], row_classes[label] = "\n".join(lines), lines[0].replace(" ", "-")
        rows.append(row)
        classes.append(row_classes)
    styler = show_table(pd.DataFrame(rows), kind="prose").set_td_classes(pd.DataFrame(classes))
    return styler.set_table_attributes('class="paperlib-table prose claims" tabindex="0"')


def show_comparisons(verdicts: pd.DataFrame) -> "Styler":
    """Tabulate the comparisons that were run, with uncorrected and corrected intervals.

    Args:
        verdicts: A frame from `claims.judge_claims`, or some of its rows.

    Returns:
        A pandas `Styler` with one row for each comparison.
    """
    rows = []
    for row in verdicts.dropna(subset="value").itertuples():
        corrected = SimpleNamespace(value=row.value, low=row.corrected_low, high=row.corrected_high)
        interval = format_estimate(corrected).partition(" ")[2]
        rows.append(
            {
                "Comparison": f"{row.subject}\n{row.quantity}\nclaim {row.claim}: {row.evidence}",
                "Estimate [95% interval]": f"{format_estimate(row)}\nn = {row.n:,.0f}",
                "Bonferroni-corrected": f"{interval}\nfor {row.comparison_count} comparisons"
                if interval
                else "no interval",
                "Claimed": _format_region(row),
                "Outcome": row.outcome,
            }
        )
    return show_table(pd.DataFrame(rows), kind="prose")


def _count_outcomes(row: Any) -> str:
    counts = {label: getattr(row, name) for name, label in OUTCOME_LABELS.items()}
    return ", ".join(f"{count} {label}" for label, count in counts.items() if count)


def _format_region(row: Any) -> str:
    low, high = (format_number(limit, digits=0) for limit in (row.claimed_low, row.claimed_high))
    if math.isinf(row.claimed_low):
        return f"below {high}"
    return f"above {low}" if math.isinf(row.claimed_high) else f"{low} to {high}"
