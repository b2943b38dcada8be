"""Time paperlib against timm's scripts and SciPy, and print a Markdown table.

The sides alternate on the same synthetic images and random weights, in the same precision. A missed
target is reported. Different results, or a failed command, give a non-zero exit status.
"""

import platform
import shlex
import tempfile
import time
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import click
from joblib import cpu_count

from benchmarks.context import QUICK_CIFAR_COUNTS, SIZES, Context
from benchmarks.jobs import embedding, growth, inference, intervals, reading, training
from benchmarks.results import HEADER, BenchmarkError, Row
from paperlib.catalog.models import IMAGENET_MODELS

LIBRARIES = ("torch", "timm", "pillow", "numpy", "scipy", "scikit-learn")
TIMM_JOBS = {
    "steady": inference.measure_steady_state,
    "study": inference.measure_study,
    "step": training.measure_step,
    "finetune": training.measure_table_4_row,
}
JOBS = TIMM_JOBS | {
    "parity": training.check_parity,
    "intervals": intervals.measure_intervals,
    "help": reading.measure_help,
    "chapters": reading.measure_chapters,
    "book": reading.measure_book,
    "tsne": embedding.measure_embedding_analysis,
    "growth-imagenet": partial(growth.measure_growth, growth.profile_imagenet),
    "growth-cifar": partial(growth.measure_growth, growth.profile_cifar),
    "growth-score": partial(growth.measure_growth, growth.profile_score),
    "growth-evaluate": partial(growth.measure_growth, growth.profile_evaluate),
}


@click.command(help=__doc__, epilog=f"Jobs: {', '.join(JOBS)}.")
@click.argument("jobs", nargs=-1, type=click.Choice(list(JOBS)), metavar="[JOB]...")
@click.option(
    "--timm",
    "timm_directory",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="A checkout of timm's repository, for validate.py and train.py.",
)
@click.option("--size", "size_name", type=click.Choice(list(SIZES)), default="cpu")
@click.option("--repeats", "--turns", "repeat_count", type=click.IntRange(1), help="Of each job.")
@click.option(
    "--model",
    "models",
    type=click.Choice([name for name, model in IMAGENET_MODELS.items() if not model.architecture]),
    multiple=True,
    metavar="NAME",
    help="Replaces the size's models. It can be repeated.",
)
@click.option("--quick-cifar", is_flag=True, help="Fine-tune on the image counts of `quick`.")
@click.option(
    "--precision", type=click.Choice(["auto", "float32", "bfloat16", "float16"]), default="auto"
)
@click.option("--peer-flags", default="", help="More flags for timm's scripts, other than -b.")
def main(jobs, timm_directory, size_name, repeat_count, models, quick_cifar, precision, peer_flags):
    if timm_directory and not (timm_directory / "validate.py").exists():
        raise click.BadParameter(f"{timm_directory} has no validate.py.", param_hint="--timm")
    size = SIZES[size_name]
    size = replace(size, repeat_count=repeat_count or size.repeat_count)
    if models:
        size = replace(size, inference_models=models, training_models=models)
    if quick_cifar:
        size = replace(size, cifar_counts=QUICK_CIFAR_COUNTS)

    failed_jobs = []
    with tempfile.TemporaryDirectory(prefix="paperlib-bench-") as directory:
        context = Context(size, precision, timm_directory, shlex.split(peer_flags), Path(directory))
        versions = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
        click.echo(
            f"{context.select_device().description}, {cpu_count()} CPU cores. Python "
            f"{platform.python_version()}, {versions}. Size: {size_name}.\n\n{HEADER}"
        )
        for job in jobs or size.default_jobs:
            if job in TIMM_JOBS and not timm_directory:
                click.echo(Row(job, result="not run: it needs `TIMM=<a checkout of timm>`"))
                continue
            start_time = time.perf_counter()
            try:
                for row in JOBS[job](context):
                    click.echo(row)
            except BenchmarkError as error:
                failed_jobs.append(job)
                click.echo(Row(job, result="**failed**"))
                click.echo(error, err=True)
            click.echo(f"The job {job} took {time.perf_counter() - start_time:.0f} s.", err=True)
    if failed_jobs:
        raise click.ClickException(f"These jobs failed: {', '.join(failed_jobs)}.")


if __name__ == "__main__":
    main()
