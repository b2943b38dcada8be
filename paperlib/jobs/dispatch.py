"""Fetching a sweep's inputs, and dispatching its unfinished jobs to workers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from paperlib.data.fetch import fetch_inputs
from paperlib.errors import PaperlibError
from paperlib.jobs import local
from paperlib.jobs.groups import Failures, JobGroup, is_finished
from paperlib.jobs.overview import estimate_group_seconds, format_job_counts
from paperlib.jobs.slurm import SlurmResources, run_on_slurm
from paperlib.jobs.sweep import Sweep


def fetch_sweep_inputs(sweep: Sweep) -> None:
    """Download what the unfinished jobs need. Raise PaperlibError at the end if any is missing."""
    pending = [job for job in sweep.jobs if not is_finished(job)]
    failures = fetch_inputs(sweep.list_missing_inputs(pending), sweep.store.data)
    if failures:
        heading = "These inputs are still missing. Any others are present."
        raise PaperlibError("\n".join([heading, *failures]))
    print("Every dataset and weights file that the jobs need is present.")


def run_sweep(sweep: Sweep, cpu: bool = False, resources: SlurmResources | None = None) -> None:
    """Run the unfinished jobs. Raise PaperlibError at the end if any failed.

    Args:
        sweep: The result of `plan_sweep`.
        cpu: Allow the paper scale without a GPU, and request none from Slurm.
        resources: What to request for each Slurm job. None means this machine.
    """
    job_count = len(sweep.jobs)
    pending = {job for job in sweep.jobs if not is_finished(job)}
    print(format_job_counts(job_count, len(pending)), flush=True)
    groups = [
        replace(group, requires_gpu=sweep.scale == "paper" and not cpu)
        for group in sweep.groups
        if pending.intersection(group.jobs)
    ]
    if resources and cpu:
        resources = replace(resources, gres=None)
    failures: Failures = {}
    for group, group_failures in _dispatch_groups(groups, resources) if groups else ():
        failures |= group_failures
        for job in filter(pending.__contains__, group.jobs):
            print(f"{'Failed' if job.title in failures else 'Finished'}: {job.title}", flush=True)
    print(f"Stored: {job_count - len(failures)} of {job_count} jobs.", flush=True)
    if failures:
        raise PaperlibError(_format_failures(failures))


def _dispatch_groups(
    groups: Sequence[JobGroup], resources: SlurmResources | None
) -> Iterator[tuple[JobGroup, Failures]]:
    for group in groups:
        try:
            group.log_directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PaperlibError(
                f"Cannot write to {group.store_directory} ({error.strerror}). Set PAPERLIB_STORE "
                "to a writable directory with free space."
            ) from None
    # Starting the longest first makes parallel workers end at about the same time.
    longest_first = sorted(groups, key=lambda group: -sum(estimate_group_seconds(group).values()))
    if resources:
        return run_on_slurm(longest_first, resources)
    gpus = local.list_visible_gpus()
    if len(gpus) > 1:
        return local.run_on_gpus(longest_first, gpus)
    return local.run_in_process(groups)


def _format_failures(failures: Failures) -> str:
    titles_by_cause = defaultdict(list)
    for title, cause in failures.items():
        titles_by_cause[cause].append(title)
    lines = ["These jobs failed. The same command retries them, and keeps finished work."]
    for cause, titles in titles_by_cause.items():
        lines += ["", *(f"  {title}" for title in titles), cause]
    return "\n".join(lines)
