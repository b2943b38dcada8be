"""The `paperlib` command. Each command imports its modules itself, so `--help` starts quickly."""

import errno
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import click
from click.core import ParameterSource

from paperlib.cli.evaluation import evaluate
from paperlib.cli.scoring import score
from paperlib.errors import PaperlibError, UnknownChoiceError


class ErrorReportingGroup(click.Group):
    """Reports a fault of the input, the disk or the memory in one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PaperlibError as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:
            if error.errno == errno.EPIPE:  # as in `paperlib results | head`; click exits quietly
                raise
            raise click.ClickException(str(error)) from None
        except MemoryError as error:
            raise click.ClickException(f"Out of memory. {error}".strip()) from None


@click.group(cls=ErrorReportingGroup, commands=[evaluate, score])
def main() -> None:
    """Are Vision Transformers always more robust than CNNs? Results, the book, and your own models.

    PAPERLIB_DATA names the data directory, and PAPERLIB_STORE the directory of your own runs.
    """


def add_job_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that select the jobs of `plan`, `fetch` and `run`."""
    options = [
        click.option("--scale", default="paper", show_default=True, help="Or quick, or smoke."),
        click.option("--chapter", metavar="NAMES", help="Only these chapters, comma-separated."),
        click.option("--model", metavar="NAMES", help="Only these models, comma-separated."),
        click.option("--seed", default="0", show_default=True, help="Or several, as in 0,1,2."),
        click.option(
            "-p",
            "parameters",
            type=(str, str),
            multiple=True,
            metavar="NAME VALUE",
            help="A parameter of the chapters, as in -p lr published.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@main.command("plan")
@add_job_options
def print_plan(**selection: Any) -> None:
    """List the paper's jobs, what is stored or missing, sizes and times. Needs no network."""
    from paperlib.jobs.overview import format_overview
    from paperlib.jobs.sweep import plan_sweep

    click.echo(format_overview(plan_sweep(**selection)))


@main.command("fetch")
@add_job_options
def fetch_inputs(**selection: Any) -> None:
    """Download the public datasets and weights that the unfinished jobs need."""
    from paperlib.jobs.dispatch import fetch_sweep_inputs
    from paperlib.jobs.sweep import plan_sweep

    fetch_sweep_inputs(plan_sweep(**selection))


@main.command("run")
@add_job_options
@click.option("--cpu", is_flag=True, help="Do not require a GPU, and request none from Slurm.")
@click.option("--slurm", is_flag=True, help="Submit the jobs to Slurm, and wait for them.")
@click.option("--partition", help="Slurm's partition.")
@click.option("--account", help="Slurm's account.")
@click.option("--qos", help="Slurm's quality of service.")
@click.option("--constraint", help="Slurm's node features.")
@click.option("--gres", default="gpu:1", show_default=True, help="Slurm's request for one GPU.")
@click.option(
    "--time",
    "minutes",
    type=click.IntRange(15),
    default=240,
    show_default=True,
    help="The time limit of a Slurm job in minutes, after which it is requeued.",
)
@click.option(
    "--memory", type=click.IntRange(1), default=48, show_default=True, help="GB for a Slurm job."
)
@click.option(
    "--cores", type=click.IntRange(1), default=8, show_default=True, help="CPUs for a Slurm job."
)
@click.pass_context
def run_jobs(context: click.Context, /, cpu: bool, slurm: bool, **options: Any) -> None:
    """Run the unfinished jobs: one on each GPU of this machine, or on Slurm."""
    from paperlib.jobs.dispatch import run_sweep
    from paperlib.jobs.slurm import SlurmResources
    from paperlib.jobs.sweep import plan_sweep

    resources = {name: options.pop(name) for name in SlurmResources.__dataclass_fields__}
    for option in context.command.params:
        is_given = context.get_parameter_source(str(option.name)) != ParameterSource.DEFAULT
        if option.name in resources and is_given and not slurm:
            raise PaperlibError(f"{option.opts[0]} applies to Slurm. Add --slurm, or remove it.")
    run_sweep(plan_sweep(**options), cpu, SlurmResources(**resources) if slurm else None)


@main.command("results")
@click.option(
    "--format",
    "table_format",
    type=click.Choice(["csv", "latex", "markdown"], case_sensitive=False),
    default="csv",
    show_default=True,
    help="latex needs the booktabs package.",
)
@click.option("--table", metavar="NUMBERS", help="Only these tables of the paper, as in 4,5.")
@click.option("--model", metavar="NAMES", help="Only these models, as in vit_b16,resnet50.")
@click.option("--dataset", metavar="NAMES", help="Only these datasets, as in imagenet_a.")
@click.option("--metric", metavar="NAMES", help="Only these metrics, as in accuracy,ece.")
def print_results(table_format: Literal["csv", "latex", "markdown"], **filters: str | None) -> None:
    """Print every result, from your runs and the shipped records."""
    from paperlib import analysis
    from paperlib.config import InferenceConfig, load_config, split_list
    from paperlib.fileio import format_csv

    config = load_config(InferenceConfig, scale="quick", compute=False)
    estimates = analysis.compute_results(config)
    for option, listing in filters.items():
        if listing is None:
            continue
        # Metrics have the CSV's names, such as accuracy_gap. Models have their parameter values.
        names = estimates["table_metric" if option == "metric" else option].astype(str)
        for name in split_list(listing):
            if name not in set(names):
                raise UnknownChoiceError(option, name, names.unique(), "Only these have results.")
        estimates = estimates[names.isin(split_list(listing))]
    results = analysis.format_results(estimates)
    if table_format == "csv":
        click.echo(format_csv(results), nl=False)
    else:
        from paperlib.report.tables import format_table

        keys = ["model", "dataset", "setting", "metric", "preprocessing", "scale"]
        click.echo(format_table(results, table_format, index=keys), nl=False)


@main.command("book")
@click.argument("directory", required=False, type=click.Path(file_okay=False, path_type=Path))
def build_book(directory: Path | None) -> None:
    """Build the book from the stored records, into DIRECTORY or else _build/html."""
    from paperlib.cli.book import build_book
    from paperlib.paths import BUILD, IS_CLONE

    # Outside a clone, _build may belong to another project.
    index_path = build_book(directory or BUILD / "html", prune=IS_CLONE and not directory)
    click.echo(f"The book is at {index_path}")


@main.command("export")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
def export_records(directory: Path) -> None:
    """Write your runs to DIRECTORY as compact records, without logits."""
    from paperlib.catalog.registry import CATALOG
    from paperlib.store.export import export_store
    from paperlib.store.store import open_store

    paths = export_store(open_store(CATALOG), directory)
    click.echo(f"Wrote {len(paths)} records to {directory}")
