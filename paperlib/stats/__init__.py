"""Statistics on NumPy arrays: metrics, confidence intervals and paired differences."""

from paperlib.stats.bootstrap import RESAMPLE_COUNT
from paperlib.stats.calibration import (
    DEFAULT_BINS,
    MIN_BIN_SIZE,
    assign_bins,
    compute_ece,
    compute_reliability_curve,
    estimate_ece,
    estimate_noise_floor,
)
from paperlib.stats.detection import (
    POSITIVE_CLASSES,
    compute_chance_aupr,
    compute_precision_recall_curve,
    compute_roc_curve,
    compute_subsampled_aupr,
    estimate_aupr,
    estimate_aupr_by_fraction,
    estimate_auroc,
    estimate_fpr95,
)
from paperlib.stats.embedding import (
    PCA_COMPONENTS,
    PERPLEXITY,
    compute_tsne,
    find_nearest_neighbors,
)
from paperlib.stats.estimates import (
    CurveEstimate,
    Estimate,
    average_estimates,
    combine_estimates,
    compute_paired_difference,
    compute_unpaired_difference,
)
from paperlib.stats.means import estimate_mean, estimate_median, estimate_median_ratio
from paperlib.stats.metrics import (
    CLASSIFICATION_METRICS,
    HIGHER_IS_BETTER,
    estimate_classification_metric,
)
from paperlib.stats.ood_scores import (
    EMBEDDING_SCORES,
    LOGIT_SCORES,
    compute_logit_score,
    fit_embedding_score,
)
from paperlib.stats.proportions import TransitionCounts, count_transitions, estimate_proportion
from paperlib.stats.scores import (
    compute_columns,
    compute_top_class,
    convert_confidence,
    get_confidence,
    get_correctness,
    iterate_row_blocks,
    restrict_logits,
)
from paperlib.stats.selective import compute_risk_coverage_curve, estimate_aurc
from paperlib.stats.summaries import (
    MIN_RANK_COUNT,
    adjust_holm,
    estimate_published,
    estimate_seed_mean,
    estimate_spearman,
)
from paperlib.stats.temperature import TEMPERATURE_BOUNDS, cross_fit_temperature, fit_temperature

__all__ = [
    "CLASSIFICATION_METRICS",
    "DEFAULT_BINS",
    "EMBEDDING_SCORES",
    "HIGHER_IS_BETTER",
    "LOGIT_SCORES",
    "MIN_BIN_SIZE",
    "MIN_RANK_COUNT",
    "PCA_COMPONENTS",
    "PERPLEXITY",
    "POSITIVE_CLASSES",
    "RESAMPLE_COUNT",
    "TEMPERATURE_BOUNDS",
    "CurveEstimate",
    "Estimate",
    "TransitionCounts",
    "adjust_holm",
    "assign_bins",
    "average_estimates",
    "combine_estimates",
    "compute_chance_aupr",
    "compute_columns",
    "compute_ece",
    "compute_logit_score",
    "compute_paired_difference",
    "compute_precision_recall_curve",
    "compute_reliability_curve",
    "compute_risk_coverage_curve",
    "compute_roc_curve",
    "compute_subsampled_aupr",
    "compute_top_class",
    "compute_tsne",
    "compute_unpaired_difference",
    "convert_confidence",
    "count_transitions",
    "cross_fit_temperature",
    "estimate_aupr",
    "estimate_aupr_by_fraction",
    "estimate_aurc",
    "estimate_auroc",
    "estimate_classification_metric",
    "estimate_ece",
    "estimate_fpr95",
    "estimate_mean",
    "estimate_median",
    "estimate_median_ratio",
    "estimate_noise_floor",
    "estimate_proportion",
    "estimate_published",
    "estimate_seed_mean",
    "estimate_spearman",
    "find_nearest_neighbors",
    "fit_embedding_score",
    "fit_temperature",
    "get_confidence",
    "get_correctness",
    "iterate_row_blocks",
    "restrict_logits",
]
