"""Records in, data frames out. Nothing here computes a missing record."""

from paperlib.analysis.comparisons import (
    compute_differences,
    compute_row_difference,
    count_transitions,
)
from paperlib.analysis.frames import KEY_COLUMNS
from paperlib.analysis.metrics import (
    compute_classification_metrics,
    compute_curves,
    compute_embedding_metrics,
    compute_ood_metrics,
    load_ood_scores,
)
from paperlib.analysis.published import (
    load_model_sizes,
    load_published,
    load_timm_published,
    merge_published,
)
from paperlib.analysis.records import (
    create_record,
    drop_superseded_proxies,
    load_predictions,
    load_records,
    load_training_history,
    select_images,
)
from paperlib.analysis.results import compute_results, compute_scorecard, format_results
from paperlib.analysis.summaries import (
    add_clean_accuracy,
    align_estimates,
    average_estimates,
    compute_background_gap,
    compute_mce,
    compute_rank_correlations,
    summarize_seeds,
)

__all__ = [
    "KEY_COLUMNS",
    "add_clean_accuracy",
    "align_estimates",
    "average_estimates",
    "compute_background_gap",
    "compute_classification_metrics",
    "compute_curves",
    "compute_differences",
    "compute_embedding_metrics",
    "compute_mce",
    "compute_ood_metrics",
    "compute_rank_correlations",
    "compute_results",
    "compute_row_difference",
    "compute_scorecard",
    "count_transitions",
    "create_record",
    "drop_superseded_proxies",
    "format_results",
    "load_model_sizes",
    "load_ood_scores",
    "load_predictions",
    "load_published",
    "load_records",
    "load_timm_published",
    "load_training_history",
    "merge_published",
    "select_images",
    "summarize_seeds",
]
