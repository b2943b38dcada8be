"""A scoring as text for a terminal, and as JSON."""

from collections.abc import Callable
from string import ascii_uppercase
from typing import Any

import pandas as pd

from paperlib.external.scoring import COMPARED_METRICS, Scoring
from paperlib.stats.bootstrap import RESAMPLE_COUNT
from paperlib.stats.detection import compute_chance_aupr
from paperlib.stats.scores import get_confidence, get_correctness

METRIC_TITLES = {
    "accuracy": "Accuracy (%)",
    "ece": "ECE (%)",
    "adaece": "AdaECE (%)",
    "nll": "NLL",
    "brier": "Brier score",
    "auroc": "AUROC (%)",
    "aupr_in": "AUPR, inliers positive (%)",
    "aupr_out": "AUPR, outliers positive (%)",
    "fpr95_in": "FPR95, inliers positive (%)",
    "fpr95_out": "FPR95, outliers positive (%)",
}
ESTIMATE_COLUMNS = ["value", "low", "high", "n"]
SIDE_KEYS = {"candidate": "a", "baseline": "b", "unclear": "unclear"}


def format_json(scoring: Scoring) -> dict[str, Any]:
    """Return the object that `--json` prints."""
    sides = []
    for side in scoring.sides:
        metrics = scoring.get_estimates(side.name)[ESTIMATE_COLUMNS].to_dict("index")
        sides.append({**metrics, "about": {"name": side.name, **side.about}})
    result: dict[Any, Any] = sides[0] | {"bins": scoring.options.bins, "draws": RESAMPLE_COUNT}
    if scoring.sides[0].outliers:
        result["ood_score"] = scoring.options.ood_score_name
    if scoring.temperature:
        result["temperature"] = {"value": scoring.temperature}
    if len(sides) == 2:
        differences = scoring.differences.set_index("metric")
        differences["better"] = differences["better"].map(SIDE_KEYS)
        result["against"] = sides[1]
        result["difference"] = differences[[*ESTIMATE_COLUMNS, "p_value", "better"]].to_dict(
            "index"
        )
    if len(sides) > 1:
        result |= {"baselines": sides[1:], "comparisons": scoring.differences.to_dict("records")}
    return result


def format_text(scoring: Scoring) -> str:
    """Return what was run, the table of metrics, and the notes on reading it."""
    from tabulate import tabulate

    facts = "\n".join(f"{term}: {text}" for term, text in list_facts(scoring))
    table = tabulate(build_table(scoring), "firstrow", disable_numparse=True)
    text = "\n\n".join([facts, table, "\n".join(list_notes(scoring))])
    # A file name could otherwise send escape sequences to the terminal.
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def list_facts(scoring: Scoring) -> list[tuple[str, str]]:
    """Return (term, description) pairs of what was run. What all sides share is listed once.

    Args:
        scoring: The metrics of one or more models, such as `Audit.scoring`.

    Returns:
        The pairs, in display order.
    """
    shared = {
        term: text
        for term, text in scoring.sides[0].about.items()
        if all(side.about.get(term) == text for side in scoring.sides)
    }
    facts = []
    for letter, side in zip(_list_letters(scoring), scoring.sides, strict=True):
        facts.append((letter or "Predictions", side.name))
        facts += [(f"{letter}'s {k}", text) for k, text in side.about.items() if k not in shared]
    return facts + [(term[:1].upper() + term[1:], text) for term, text in shared.items()]


def build_table(scoring: Scoring) -> list[list[str]]:
    """Return the header, then a row for each metric, or for each metric and baseline."""
    letters = dict(zip([side.name for side in scoring.sides], _list_letters(scoring), strict=True))
    name, *baselines = letters
    estimates = {model: scoring.get_estimates(model) for model in letters}
    differences = scoring.differences.set_index(["baseline", "metric"])
    header = ["Value"]
    if len(baselines) == 1:
        header = ["A", "B", "A - B", "Better"]
    elif baselines:
        header = ["A", "Against", "Its value", "A - it", "Adjusted p", "Better"]
    rows = [["Metric", *header, "n"]]
    for metric in estimates[name].index.intersection(list(COMPARED_METRICS), sort=False):
        for baseline in baselines or [name]:
            cells = [_format_cell(estimates[name], metric, metric)]
            if (baseline, metric) in differences.index:
                row = differences.loc[(baseline, metric), :].to_dict()
                winners = {"candidate": "A", "baseline": letters[baseline], "unclear": "unclear"}
                cells.append(_format_cell(estimates[baseline], metric, metric))
                cells.append(_format_cell(differences, (baseline, metric), metric, "+"))
                if len(baselines) > 1:
                    cells.insert(1, letters[baseline])
                    cells.append(f"{row['adjusted_p_value']:.2g}")
                cells.append(winners[row["better"]])
            elif len(baselines) > 1:
                cells.append(letters[baseline])
            cells += [""] * (len(header) - len(cells))
            rows.append([METRIC_TITLES[metric], *cells, f"{estimates[name]['n'][metric]:,}"])
    return rows


def list_notes(scoring: Scoring) -> list[str]:
    """Return the sentences that give the table's reference values and methods.

    Args:
        scoring: The metrics of one or more models, such as `Audit.scoring`.

    Returns:
        One string for each note.
    """
    first, is_comparison = scoring.sides[0], len(scoring.sides) > 1

    def describe_sides(describe: Callable[[int], str]) -> str:
        letters = enumerate(_list_letters(scoring))
        return " and ".join(describe(i) + (f" ({c})" if c else "") for i, c in letters)

    def describe_floor(index: int) -> str:
        return f"{scoring.get_estimates(scoring.sides[index].name)['value']['ece_floor']:.2f}"

    def describe_overconfidence(index: int) -> str:
        columns = scoring.sides[index].columns
        points = 100 * (get_confidence(columns) - get_correctness(columns)).mean()
        return f"{abs(points):.2f} points too {'high' if points > 0 else 'low'}"

    notes = [
        "In brackets: 95% confidence intervals.",
        f"With {scoring.options.bins} bins and this n, perfect calibration would score an ECE of "
        f"{describe_sides(describe_floor)}.",
        f"Against the accuracy, the mean confidence is {describe_sides(describe_overconfidence)}.",
    ]
    if first.outliers:
        fraction = len(first.outliers) / (len(first.outliers) + len(first.inliers or first))
        notes.append(
            f"The OOD score is {scoring.options.ood_score_name}. The chance level of AUPR is "
            f"{compute_chance_aupr('ind', fraction):.2f} with inliers positive, and "
            f"{compute_chance_aupr('ood', fraction):.2f} with outliers positive."
        )
    if scoring.temperature:
        subject = "A's logits" if is_comparison else "The logits"
        notes.append(f"{subject} are divided by the fitted temperature, {scoring.temperature:.4f}.")
    if len(scoring.sides) > 2:
        notes.append("'Better' uses Holm's adjusted p-value, over the comparisons of each metric.")
    if is_comparison:
        has_ids = all(side.ids is not None for side in scoring.sides)
        notes.append(
            f"Rows are paired by {'id' if has_ids else 'position, where ids are absent'}. "
            "'Unclear' means that the difference is not significant, not that it is 0."
        )
    return notes


def _list_letters(scoring: Scoring) -> list[str]:
    if len(scoring.sides) == 1:
        return [""]
    positions = [divmod(index, len(ascii_uppercase)) for index in range(len(scoring.sides))]
    return [f"{ascii_uppercase[index]}{cycle or ''}" for cycle, index in positions]


def _format_cell(frame: pd.DataFrame, key: Any, metric: str, sign: str = "") -> str:
    specification = f"{sign}z.{4 if metric in ('nll', 'brier') else 2}f"
    value, low, high = (format(frame[name][key], specification) for name in ESTIMATE_COLUMNS[:3])
    return f"{value} [{low}, {high}]"
