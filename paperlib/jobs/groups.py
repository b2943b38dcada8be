"""The jobs that one worker process runs. As a script, this module is that worker."""

import json
import os
import re
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

from paperlib.errors import PaperlibError
from paperlib.fileio import hash_value
from paperlib.jobs.job import Job, Plan
from paperlib.jobs.runner import JobsFailedError, run_jobs
from paperlib.jobs.serialization import parse_job, serialize_job
from paperlib.jobs.snapshots import SnapshotJob, plan_snapshots
from paperlib.store.store import open_store

type Failures = dict[str, str]  # from a job's title to the cause and the remedy


@dataclass(frozen=True, eq=False)
class JobGroup:
    """A job, followed by the jobs that depend on its weights."""

    jobs: tuple[Job, ...]
    # The directories are explicit because a cluster may not pass the environment on.
    data_directory: Path
    store_directory: Path
    requires_gpu: bool = False

    @property
    def name(self) -> str:
        """Identifies the same first job on the same store, in any process."""
        prefix = re.sub(r"[^\w.]+", "-", self.jobs[0].title)[:48]
        digest = hash_value([serialize_job(self.jobs[0]), str(self.store_directory)])
        return f"{prefix}-{digest[:8]}"

    @property
    def log_directory(self) -> Path:
        return self.store_directory / "logs" / self.name

    def list_unfinished(self, cause: str) -> Failures:
        """Attribute `cause` to each job that is not in the store, for a worker with no report."""
        return {job.title: cause for job in self.jobs if not is_finished(job)}


def serialize_group(group: JobGroup) -> str:
    """Return the JSON text that `parse_group` inverts."""
    return json.dumps(
        {
            "jobs": [serialize_job(job) for job in group.jobs],
            "data_directory": str(group.data_directory),
            "store_directory": str(group.store_directory),
            "requires_gpu": group.requires_gpu,
        }
    )


def parse_group(text: str) -> JobGroup:
    """Return the group that `serialize_group` described."""
    stored = json.loads(text)
    return JobGroup(
        tuple(map(parse_job, stored["jobs"])),
        Path(stored["data_directory"]),
        Path(stored["store_directory"]),
        stored["requires_gpu"],
    )


def is_finished(job: Job) -> bool:
    """Return whether the store has all of the job's results, valid and from the current inputs."""
    store = open_store(job.config.catalog)
    return job.has_files(store) and not job.find_workload(store)


def run_group(group: JobGroup) -> Failures:
    """Run the group's unfinished jobs in this process, and return the failures."""
    os.environ["PAPERLIB_DATA"] = str(group.data_directory)
    os.environ["PAPERLIB_STORE"] = str(group.store_directory)
    dependency = group.jobs[0]
    failures: Failures = {}
    for job in group.jobs:
        try:
            if is_finished(job):
                continue
            if dependency.title in failures:
                raise PaperlibError(f"It needs the weights of {dependency.title}, which failed.")
            if group.requires_gpu:
                _require_gpu()
            print(f"Starting: {job.title}", flush=True)
            run_job(job)
        except JobsFailedError as error:
            failures[job.title] = " ".join(dict.fromkeys(map(str, error.failures.values())))
        except PaperlibError as error:
            failures[job.title] = str(error)
        except Exception as error:  # a bug in one job must not stop the others
            traceback.print_exc()
            failures[job.title] = f"{type(error).__name__}: {error}"
    return failures


def run_job(job: Job) -> None:
    """Run one job without downloading anything, since dozens of jobs may start at once."""
    if isinstance(job, SnapshotJob) and job.is_joint:  # a sample of the far OOD dataset may serve
        plan = plan_snapshots(job.config, "embedding", models=[job.model])
        job = next(other for other in plan.jobs if other.title == job.title)
    run_jobs(Plan(job.config, (job,)), offline=True)


def run_worker(group_path: str, report_path: str) -> None:
    """Run the group in the JSON file `group_path`, and write its failures to `report_path`."""
    failures = run_group(parse_group(Path(group_path).read_text()))
    Path(report_path).write_text(json.dumps(failures))


def _require_gpu() -> None:
    from paperlib.compute.device import select_device

    if select_device().kind == "cpu":
        raise PaperlibError(
            "torch finds no GPU, and the paper scale takes years without one. Use a machine with "
            "a GPU, --slurm or --scale quick, or else pass --cpu."
        )


if __name__ == "__main__":
    run_worker(*sys.argv[1:])
