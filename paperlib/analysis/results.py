"""Every stored result in one frame, and its form as the CSV of `paperlib results`."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import pandas as pd

from paperlib.analysis import frames, published, summaries
from paperlib.analysis.comparisons import compute_differences
from paperlib.analysis.frames import Row
from paperlib.analysis.measurements import SUBSAMPLING_METRIC
from paperlib.analysis.metrics import (
    compute_classification_metrics,
    compute_embedding_metrics,
    compute_ood_metrics,
)
from paperlib.analysis.records import EXPERIMENTS, load_records
from paperlib.catalog.labels import MAPPING_RULES
from paperlib.catalog.preprocessing import ALL_MODES, RENORMALISED
from paperlib.stats.calibration import DEFAULT_BINS
from paperlib.stats.detection import POSITIVE_CLASSES
from paperlib.stats.ood_scores import EMBEDDING_SCORES, LOGIT_SCORES

if TYPE_CHECKING:
    from paperlib.config import Config

CSV_COLUMNS = (
    *("table", "model", "dataset", "setting", "metric", "value"),
    *("low", "high", "n", "preprocessing", "scale", "published"),
)
NO_TABLE = 0  # for results that the paper has no table of
BIN_COUNTS = (5, 10, DEFAULT_BINS, 30, 100)
_PAPER_METRICS = ("accuracy", "ece", "adaece")
_METRICS_WITH_FLOORS = (*_PAPER_METRICS, "ece_floor", "adaece_floor")
_VITS = "family == 'ViT'"
_CSV_SCORES = {"msp": "softmax"}


def compute_results(config: "Config", experiments: Sequence[str] = EXPERIMENTS) -> pd.DataFrame:
    """Estimate everything that the book reports, from the stored records.

    Args:
        config: Any result of `load_config`.
        experiments: Any of `"imagenet"`, `"finetune"`, `"snapshot"` and `"embedding"`.

    Returns:
        The estimates and differences of those experiments, each with the columns that apply to it.
        `table`, `table_model`, `setting` and `table_metric` spell its cell as the CSV does.
    """
    iterators = {
        "imagenet": _iter_imagenet_results,
        "finetune": _iter_finetune_results,
        "snapshot": _iter_snapshot_results,
        "embedding": _iter_embedding_results,
    }
    rows: list[Row] = []
    for name in frames.check_choices("experiment", experiments, EXPERIMENTS):
        rows += iterators[name](config)
    names = dict.fromkeys(name for row in rows for name in row)
    return frames.create_frame(rows, CSV_COLUMNS, ["table_model", "table_metric"], names)


def format_results(results: pd.DataFrame) -> pd.DataFrame:
    """Convert results to the columns of `paperlib results`.

    Args:
        results: A frame from `compute_results`.

    Returns:
        A frame with the CSV's twelve columns, rounded to four decimals.
    """
    table = results.assign(model=results["table_model"], metric=results["table_metric"])
    digits = {"value": 4, "low": 4, "high": 4, "published": 2}
    table = table[list(CSV_COLUMNS)].astype(dict.fromkeys(digits, float)).round(digits)
    table[list(digits)] += 0.0  # turns -0.0 into 0.0
    # The runs of one model share their step 0.
    return table.drop_duplicates(ignore_index=True)


def compute_scorecard(config: "Config") -> pd.DataFrame:
    """Compare every measurement that the paper reports with its reproduction.

    Args:
        config: Any result of `load_config`.

    Returns:
        The result of `merge_published` for all five tables and every stored record.
    """
    official = "preprocessing == 'paper' and status == 'official'"
    imagenet = load_records(config, "imagenet").query(f"{official} and role != 'extra'")
    finetune = load_records(config, "finetune").query(f"{official} and is_paper_recipe")
    snapshot = load_records(config, "snapshot").query(official)
    fractions = list(published.OUTLIER_FRACTIONS.values())
    estimates = [
        compute_classification_metrics(imagenet),
        compute_ood_metrics(imagenet, positive=POSITIVE_CLASSES, outlier_fraction=fractions),
        compute_classification_metrics(snapshot),
        summaries.average_estimates(compute_classification_metrics(finetune)),
        compute_ood_metrics(finetune),
    ]
    return published.merge_published(pd.concat(estimates, ignore_index=True))


def _name_cells(
    estimates: pd.DataFrame,
    table: int | None,
    format_setting: Callable[[Row], str],
    minus: str = "",
    suffix: str = "",
) -> Iterator[Row]:
    """Yield the rows with their CSV names.

    Args:
        table: The paper's table, or None for that of each row's task.
        minus: For differences, a template of the subtrahend, with the row's columns as fields.
        suffix: The suffix of the metric's name. Differences get `_gap` by default.
    """
    for row in frames.list_rows(estimates):
        run = row["record"].run if table is None else None
        parts = [format_setting(row), f"minus={minus.format_map(row)}" if minus else ""]
        yield row | {
            "table": run.task.table if run else table,
            "table_model": run.model.published_label if run else row.get("model_label"),
            "setting": ";".join(filter(None, parts)),
            "table_metric": row["metric"] + (suffix or ("_gap" if minus else "")),
        }


def _iter_compared_cells(
    estimates: pd.DataFrame, table: int, format_setting: Callable[[Row], str]
) -> Iterator[Row]:
    """Yield the estimates, each CNN minus each ViT, and each preprocessing minus the paper's."""
    yield from _name_cells(estimates, table, format_setting)
    compared = estimates[estimates["corruption"].isna()]
    differences = compute_differences(compared, _VITS)
    yield from _name_cells(differences, table, format_setting, "{baseline_label}")
    effects = compute_differences(compared.query("not is_alias"), "preprocessing == 'paper'")
    yield from _name_cells(effects, table, format_setting, "paper")


def _iter_imagenet_results(config: "Config") -> Iterator[Row]:
    all_records = load_records(config, "imagenet", modes=ALL_MODES)
    estimates = compute_classification_metrics(
        all_records.query("role != 'extra'"), _METRICS_WITH_FLOORS
    )
    yield from _iter_compared_cells(estimates, 1, lambda _: "")
    steps = compute_differences(
        estimates, f"preprocessing == '{RENORMALISED}'", candidate="preprocessing == 'native'"
    )
    yield from _name_cells(steps, 1, lambda _: "", RENORMALISED)
    changes = compute_differences(
        compute_differences(estimates, _VITS),
        "preprocessing == 'paper'",
        candidate="preprocessing == 'native'",
    )
    yield from _name_cells(changes, 1, lambda _: "", "{baseline_label};minus=paper", "_gap_change")

    records = all_records.query(f"role != 'extra' and preprocessing != '{RENORMALISED}'")
    fractions = list(published.OUTLIER_FRACTIONS.values())
    areas = compute_ood_metrics(records, positive=POSITIVE_CLASSES, outlier_fraction=fractions)
    yield from _iter_compared_cells(areas, 2, published.format_ood_setting)
    subsampled = compute_ood_metrics(
        records, SUBSAMPLING_METRIC, positive=POSITIVE_CLASSES, outlier_fraction=0.5
    )
    yield from _name_cells(subsampled, 2, published.format_ood_setting)

    outcomes = [
        estimates.query("metric in ('accuracy', 'ece')"),
        areas.query("metric == 'auroc' and positive == 'ood' and outlier_fraction < 0.5"),
    ]
    yield from _iter_correlations(pd.concat(outcomes).query("preprocessing == 'paper'"))
    yield from _iter_further_metrics(records)
    yield from _iter_extra_results(all_records.query("role == 'extra'"))


def _iter_correlations(estimates: pd.DataFrame) -> Iterator[Row]:
    overall = summaries.compute_rank_correlations(estimates)
    by_family = summaries.compute_rank_correlations(estimates, by_family=True)
    keys = ["dataset", "metric", "against", "n"]
    overall_keys = {frames.get_key(row, keys) for row in frames.list_rows(overall)}
    for row in frames.list_rows(overall) + frames.list_rows(by_family):
        # A family that holds every model would repeat the overall row.
        if row["family"] == "all" or frames.get_key(row, keys) not in overall_keys:
            yield row | {
                "table": NO_TABLE,
                "table_model": row["family"],
                "setting": f"against={row['against']}",
                "table_metric": f"{row['metric']}_spearman",
            }


def _iter_further_metrics(records: pd.DataFrame) -> Iterator[Row]:
    """Yield the metrics, OOD scores and temperature scaling that the paper does not use."""
    proper = ("accuracy", "nll", "brier")
    classification = pd.concat(
        [
            compute_classification_metrics(records, [*proper, "aurc"]),
            compute_classification_metrics(records, ["ece", "ece_floor"], bins=BIN_COUNTS),
            compute_classification_metrics(
                records, [*proper, "ece", "ece_floor"], temperature_scaling=True
            ),
        ]
    )
    auroc = compute_ood_metrics(records, "auroc", score=LOGIT_SCORES)
    fpr95 = compute_ood_metrics(records, "fpr95", score=LOGIT_SCORES, positive=POSITIVE_CLASSES)
    for estimates in (classification, auroc, fpr95):
        estimates["published"] = float("nan")  # these cells are not the paper's
        yield from _name_cells(estimates.query("not is_alias"), NO_TABLE, _format_options)
        differences = compute_differences(
            estimates, f"{_VITS} and not is_alias", candidate="family != 'ViT'"
        )
        yield from _name_cells(differences, NO_TABLE, _format_options, "{baseline_label}")
    effects = compute_differences(classification.query("not is_alias"), "~temperature_scaling")
    yield from _name_cells(effects, NO_TABLE, _format_options, "unscaled")
    gains = compute_differences(auroc.query("not is_alias"), "score == 'msp'")
    yield from _name_cells(gains, NO_TABLE, _format_options, _CSV_SCORES["msp"])


def _format_options(row: Row) -> str:
    if row["role"] == "ood":
        score = f"score={_CSV_SCORES.get(row['score'], row['score'])}"
        return f"{score};positive={row['positive']}" if row["metric"] == "fpr95" else score
    temperature = f"temperature={'fitted' if row['temperature_scaling'] else 1}"
    return f"{temperature};bins={row['bins']}" if "ece" in row["metric"] else temperature


def _iter_extra_results(records: pd.DataFrame) -> Iterator[Row]:
    estimates = compute_classification_metrics(records, ["accuracy", "ece", "ece_floor"])
    corrupted = estimates.query("corruption.notna() and metric == 'accuracy'")
    parts = [
        summaries.average_estimates(estimates),
        summaries.compute_mce(estimates),
        summaries.compute_background_gap(estimates),
        summaries.average_estimates(corrupted, "severity"),
    ]
    yield from _iter_compared_cells(pd.concat(parts), NO_TABLE, _format_part)


def _format_part(row: Row) -> str:
    keys = [key for key in ("corruption", "variant") if not frames.is_missing(row[key])]
    return ";".join(f"{key}={row[key]}" for key in keys)


def _iter_finetune_results(config: "Config") -> Iterator[Row]:
    records = load_records(config, "finetune")
    classification = compute_classification_metrics(records, _METRICS_WITH_FLOORS)
    ood = compute_ood_metrics(records, score=["msp", "entropy", *EMBEDDING_SCORES])

    def format_setting(row: Row) -> str:
        return published.format_run_setting(row["record"].run)

    def format_shared_setting(row: Row) -> str:
        return published.format_run_setting(row["record"].run.replace_training(seed=0))

    for estimates in (summaries.average_estimates(classification), ood):
        runs = estimates.query("held_out == 0 and metric not in ('ece_floor', 'adaece_floor')")
        differences = compute_differences(runs, "is_baseline")
        seed_means = summaries.summarize_seeds(runs)
        rows = [
            *_name_cells(estimates, None, format_setting),
            *_name_cells(differences, None, format_setting, "{baseline_label}"),
            *_name_cells(seed_means, None, format_shared_setting, suffix="_over_seeds"),
        ]
        for row in rows:
            if row.get("score", "msp") != "msp":
                metric = f"{row['metric']}_{row['score']}"
                row["table_metric"] = row["table_metric"].replace(row["metric"], metric, 1)
            yield row


def _iter_snapshot_results(config: "Config") -> Iterator[Row]:
    metrics = ("accuracy", "balanced_accuracy", "ece", "adaece", "ece_floor")
    records = load_records(config, "snapshot")
    estimates = compute_classification_metrics(records, metrics, rule=MAPPING_RULES)
    yield from _name_cells(estimates, 3, published.format_step_setting)


def _iter_embedding_results(config: "Config") -> Iterator[Row]:
    def format_setting(row: Row) -> str:
        run_setting = published.format_run_setting(row["record"].run)
        return f"epoch={row['epoch']:g};trained_on={row['task']};{run_setting}"

    estimates = compute_embedding_metrics(load_records(config, "embedding"))
    yield from _name_cells(estimates, NO_TABLE, format_setting)
