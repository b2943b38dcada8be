"""Running a plan: report what is stored, then lock and run each unfinished job."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from filelock import FileLock

from paperlib.errors import JobFailedError, MissingInputError, PaperlibError, warn_once
from paperlib.fileio import hash_value
from paperlib.jobs.job import Job, JobContext, Plan, Workload, convert_os_error, format_budget
from paperlib.jobs.serialization import serialize_job
from paperlib.jobs.smoke import open_prepared_store

FETCH_REMEDY = "Run `paperlib fetch` with the same options, on a machine with internet access."


class JobsFailedError(PaperlibError):
    """Some jobs failed, and the others ran. `failures` maps a job's title to its error."""

    def __init__(self, failures: dict[str, PaperlibError]) -> None:
        super().__init__(failures)
        self.failures = failures

    def __str__(self) -> str:
        lines = [f"{title}: {error}" for title, error in self.failures.items()]
        return "\n".join(["These jobs failed. Any others are stored.", *lines])


def run_jobs(plan: Plan, offline: bool = False) -> None:
    """Print what is stored and a time estimate, then compute what is missing.

    Nothing is computed if the parameter `compute` is false. An interrupted call resumes.

    Args:
        plan: The result of `plan_inference`, `plan_finetuning` or `plan_snapshots`.
        offline: Download nothing, and count a job with an absent input as failed.

    Raises:
        JobsFailedError: After all other jobs have run, if any job failed.
    """
    config = plan.config
    print(f"Scale: {config.scale}.", flush=True)
    if config.catalog.is_smoke:
        print("This tests the code, and none of its numbers is a result.", flush=True)
        open_prepared_store(config)
    plan.report_inputs()
    runner = _Runner(plan, offline)
    for jobs in plan.iterate_stages():
        runner.run_stage(jobs)
    plan.report_results()
    if runner.failures:
        raise JobsFailedError(runner.failures)
    shutil.rmtree(runner.marker_directory, ignore_errors=True)


def format_duration(seconds: float) -> str:
    """Return a rounded duration, such as "roughly 5 minutes"."""
    if seconds < 90:
        return "a minute or less"
    if seconds < 5400:
        return f"roughly {seconds / 60:.0f} minutes"
    return f"roughly {seconds / 3600:.1f} hours"


class _Runner:
    def __init__(self, plan: Plan, offline: bool) -> None:
        self.plan, self.config, self.store, self.offline = plan, plan.config, plan.store, offline
        self.failures: dict[str, PaperlibError] = {}
        # Markers let an interrupted or failed `recompute` skip the jobs that it had finished.
        digest = hash_value(self.config.model_dump(mode="json"))
        self.marker_directory = self.store.directory / f".recompute-{digest[:12]}"

    def run_stage(self, jobs: Sequence[Job]) -> None:
        parts = {job: job.split() for job in jobs}
        workloads = self._find_workloads(parts)
        self._print_status(parts, workloads)
        if not workloads:
            return
        if not self.offline:
            self._download_images(workloads)
        with closing(JobContext(self.store, list(workloads))) as context:
            for job in jobs:
                try:
                    for part in filter(workloads.__contains__, parts[job]):
                        self._run_job(part, context)
                except (MissingInputError, JobFailedError) as error:
                    self._record_error(job, error)

    def _should_recompute(self, job: Job) -> bool:
        return self.config.recompute and not self._get_marker(job).exists()

    def _get_marker(self, job: Job) -> Path:
        return self.marker_directory / hash_value(serialize_job(job))

    def _find_workloads(self, parts: dict[Job, Sequence[Job]]) -> dict[Job, Workload]:
        """Return the parts that can run, and report the absent images of the others."""
        workloads = {}
        absent: dict[object, list[MissingInputError]] = defaultdict(list)
        for job in parts if self.config.compute else ():
            for part in parts[job]:
                workload = part.find_workload(self.store, self._should_recompute(part))
                if not workload:
                    continue
                try:
                    if self.offline or part.IS_SKIPPABLE:
                        self._require_images(workload)
                    workloads[part] = workload
                except MissingInputError as error:
                    if self.offline:
                        self.failures[part.title] = error
                    elif self.config.recompute or part.get_status(self.store) == "missing":
                        dataset = workload.slices[0].dataset
                        absent[dataset.archive or dataset].append(error)
        for errors in absent.values():  # ImageNet-C has 15 to 20 directories in each archive
            first, *others = dict.fromkeys(map(str, errors))
            warn_once(f"{first} The same goes for {len(others)} more parts." if others else first)
        return workloads

    def _require_images(self, workload: Workload) -> None:
        data = self.store.data
        for images in dict.fromkeys(workload.slices):
            if self.offline and not data.has_dataset(images.dataset):
                raise MissingInputError(
                    f"{images.dataset.label} is not in {data.path}. {FETCH_REMEDY}"
                )
            data.require_images(images, allow_download=not self.offline)

    def _download_images(self, workloads: dict[Job, Workload]) -> None:
        """Get all datasets first, so that days of training never end at a missing test set."""
        later_jobs = [job for job in self.plan.jobs if not job.IS_SKIPPABLE]
        later = [job.find_workload(self.store, self._should_recompute(job)) for job in later_jobs]
        for workload in filter(None, [*workloads.values(), *later]):
            self._require_images(workload)

    def _run_job(self, job: Job, context: JobContext) -> None:
        from paperlib.compute.memory import convert_out_of_memory

        lock_path = job.get_lock_path(self.store)
        with convert_os_error(self.store), FileLock(lock_path), convert_out_of_memory():
            recompute = self._should_recompute(job)
            workload = job.find_workload(self.store, recompute)
            if not workload:  # another process has finished it
                return
            needs_download = not self.store.data.find_weights(job.model)
            if self.offline and workload.needs_pretrained_weights and needs_download:
                raise MissingInputError(
                    f"The weights of {job.model.label} are absent. {FETCH_REMEDY}"
                )
            job.execute(context, workload, recompute)
            if recompute:
                self._get_marker(job).mkdir(parents=True, exist_ok=True)

    def _record_error(self, job: Job, error: PaperlibError) -> None:
        warn_once(f"{job.title}: {error}")
        if self.offline or not (job.IS_SKIPPABLE and isinstance(error, MissingInputError)):
            # The traceback's frames would keep the model in the device's memory.
            self.failures[job.title] = type(error)(*error.args)

    def _print_status(
        self, parts: dict[Job, Sequence[Job]], workloads: dict[Job, Workload]
    ) -> None:
        titles: dict[str, list[str]] = defaultdict(list)
        forecasts = []
        for job in parts:
            groups: dict[str, list[Job]] = defaultdict(list)
            for part in parts[job]:
                groups["pending" if part in workloads else part.get_status(self.store)].append(part)
            for status, group in groups.items():
                titles[status].append(job.join(group).title)
            if "pending" in groups:
                pending = [workloads[part] for part in groups["pending"]]
                forecasts.append(_format_forecast(job.join(groups["pending"]), pending))
        print(f"Reused from your store: {'; '.join(titles['stored']) or 'nothing'}.")
        print(f"Reused from the shipped records: {'; '.join(titles['shipped']) or 'nothing'}.")
        if self.config.recompute and self.marker_directory.exists():
            print("This command resumes: an earlier call had recomputed some of its jobs.")
        elif not self.config.recompute and (titles["stored"] or titles["shipped"]):
            print("To compute those again, pass `-p recompute true`.")
        if titles["missing"]:
            print(f"Not run: {'; '.join(titles['missing'])}.")
        print("\n".join(forecasts) or "To compute: nothing but the statistics.", flush=True)


def _format_forecast(job: Job, workloads: Sequence[Workload]) -> str:
    from paperlib.compute.device import estimate_seconds, select_device

    device = select_device(job.config.precision, job.model.family)
    image_count = sum(workload.tested_image_count for workload in workloads)
    gmacs = sum(workload.count_gmacs(job.model) for workload in workloads)
    seconds = estimate_seconds(gmacs, image_count if job.IS_SKIPPABLE else 0, device)
    work, run = f"{image_count:,} test images", workloads[0].training
    if run:
        work = f"{format_budget(run.training)} from {run.model.checkpoint}, then {work},"
    return (
        f"To compute: {job.title}. That is {work} in {device.precision} on {device.description}: "
        f"{format_duration(seconds)}, plus any downloads. {workloads[0].note}"
    ).rstrip()
