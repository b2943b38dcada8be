"""The `score` command, and the options and output that `evaluate` shares with it."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from paperlib.external.scoring import Scoring

REGRESSION_EXIT_STATUS = 3  # 1 is an error in the input, and 2 in the command line


def _refuse_repeats(_: click.Context, option: click.Parameter, values: tuple[str, ...]) -> Any:
    """Return the only value. Click would otherwise keep the last of several, without a message."""
    if len(values) > 1:
        raise click.UsageError(f"{option.opts[0]} is given {len(values)} times. Give it once.")
    return values[0] if values else None


def single_option[F: Callable[..., Any]](*declarations: str, **attributes: Any) -> Callable[[F], F]:
    """Return a decorator for an option that names an input, and may not be repeated."""
    return click.option(*declarations, multiple=True, callback=_refuse_repeats, **attributes)


# The defaults and names are literals, since importing their definitions would load NumPy.
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
bins_option = click.option(
    "--bins", type=int, default=15, show_default=True, help="The bin count of ECE and AdaECE."
)
ood_score_option = click.option(
    "--ood-score",
    metavar="NAME",
    default="msp",
    show_default=True,
    help="msp, max_logit, energy, entropy, mahalanobis or knn. The last two need --reference.",
)
trust_option = click.option(
    "--trust-class-order",
    is_flag=True,
    help="Score predictions even if they fit the labels far better in another class order.",
)


@click.command()
@click.argument("predictions", metavar="FILE")
@single_option("--ood", metavar="FILE", help="The same model's predictions on OOD images.")
@ood_score_option
@single_option("--reference", metavar="FILE", help="That model's embeddings of training images.")
@click.option(
    "--against",
    metavar="FILE",
    multiple=True,
    help="Another model's predictions, for paired differences. Repeat it for several models.",
)
@click.option("--against-ood", metavar="FILE", multiple=True, help="The --ood of each --against.")
@click.option(
    "--against-reference", metavar="FILE", multiple=True, help="The --reference of each --against."
)
@click.option(
    "--fail-if-worse",
    metavar="METRICS",
    multiple=True,
    help="Exit with status 3 if FILE is significantly worse in any of these, such as accuracy,ece.",
)
@bins_option
@single_option(
    "--temperature-from",
    metavar="FILE",
    help="Held-out predictions to fit a temperature to, for FILE and --ood.",
)
@trust_option
@json_option
def score(
    as_json: bool,
    bins: int,
    ood_score: str,
    trust_class_order: bool,
    fail_if_worse: tuple[str, ...],
    **sources: Any,
) -> None:
    """Score saved predictions from any framework.

    FILE is an .npz with `labels` and either `logits` or `probabilities`, a CSV or Parquet table
    with the columns label, prediction and confidence, or one of paperlib's records.
    """
    from paperlib.external import scoring

    options = scoring.ScoringOptions(bins, ood_score, trust_class_order)
    gated_metrics = ",".join(fail_if_worse).lower().replace(",", " ").split()
    if fail_if_worse:
        scoring.check_gate(gated_metrics, len(sources["against"]))
    result = scoring.score_predictions(**sources, options=options)
    regressions = result.find_regressions(gated_metrics)
    print_scoring(result, as_json)
    for baseline, metric in regressions:
        click.echo(f"Regression: {metric} is significantly worse than in {baseline!r}.", err=True)
    if regressions:
        raise SystemExit(REGRESSION_EXIT_STATUS)


def print_scoring(scoring: "Scoring", as_json: bool) -> None:
    """Print the metrics to standard output, as a table or as JSON."""
    from paperlib.external import summary

    if as_json:
        click.echo(json.dumps(summary.format_json(scoring), indent=2))
    else:
        click.echo(summary.format_text(scoring))
