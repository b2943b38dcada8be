"""Running job groups as Slurm jobs, through submitit."""

import os
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from types import FrameType

import submitit
from huggingface_hub.constants import HF_HUB_CACHE
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.helpers import Checkpointable, clean_env

from paperlib.errors import PaperlibError, logger
from paperlib.jobs.groups import Failures, JobGroup, parse_group, run_group, serialize_group

MAX_TIMEOUT_REQUEUES = 100
MAX_RESUBMISSIONS = 100
MIN_POLL_INTERVAL_SECONDS = 2.0
MAX_POLL_INTERVAL_SECONDS = 60.0  # Slurm lists a job for MinJobAge after its end: 300 s by default
REPORT_TIMEOUT_SECONDS = 60.0  # a network file system may hide a new file for this long
# The final states of a job that Slurm interrupted and did not requeue, as with PreemptMode=CANCEL.
INTERRUPTED_STATES = ("PREEMPTED", "NODE_FAIL")
FINAL_STATES = (
    *INTERRUPTED_STATES,
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "OUT_OF_MEMORY", "TIMEOUT"),
)


@dataclass(frozen=True)
class SlurmResources:
    """What each Slurm job requests. None means the cluster's default."""

    partition: str | None
    account: str | None
    qos: str | None
    constraint: str | None
    gres: str | None
    minutes: int
    memory: int  # in GB
    cores: int

    def __post_init__(self) -> None:
        # submitit quotes these in the batch script, but a line break would end the directive.
        for name, value in asdict(self).items():
            if isinstance(value, str) and not (value and value.isprintable()):
                raise PaperlibError(f"--{name} is {value!r}. Give one line of text, or remove it.")

    def list_conflicting_variables(self) -> list[str]:
        """Return the environment variables that sbatch would prefer to the batch script."""
        optional = ("partition", "account", "qos", "constraint")
        names = [name for name in optional if getattr(self, name)]
        names += ["gres", "job_name", "timelimit", "mem_per_node", "no_requeue", "signal"]
        names += ["output", "error", "wait"]
        return [f"SBATCH_{name.upper()}" for name in names]


class _RequeueFailure(BaseException):
    """Carries an error of submitit's signal handler past every `except Exception` in a job."""


class SlurmTask(Checkpointable):
    """Runs a group, and has submitit requeue it when signalled. The store holds its progress."""

    def __call__(self, group_json: str) -> Failures:
        signal_number = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
        requeue_job = signal.getsignal(signal_number)
        assert callable(requeue_job)

        def handle_signal(number: int, frame: FrameType | None) -> None:
            try:
                requeue_job(number, frame)
            except Exception as error:
                raise _RequeueFailure from error

        signal.signal(signal_number, handle_signal)
        try:
            return run_group(parse_group(group_json))
        except _RequeueFailure as failure:
            raise RuntimeError(f"The job was not requeued: {failure.__cause__}") from failure


@dataclass(frozen=True)
class _QueueEntry:
    state: str
    name: str


@dataclass
class _Submission:
    job: "submitit.Job[Failures]"
    resubmission_count: int = 0
    end_time: float | None = None  # when this process first saw that it had ended


def run_on_slurm(
    groups: Sequence[JobGroup], resources: SlurmResources
) -> Iterator[tuple[JobGroup, Failures]]:
    """Submit the groups that are not queued already, and yield each with its failures."""
    if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        raise PaperlibError(
            "Slurm's commands are not on PATH. Use a login node, or remove --slurm."
        )
    queue = _read_queue()
    queued_ids = {queue[key].name: key for key in queue if queue[key].state not in FINAL_STATES}
    submissions = {}
    for group in groups:
        if group.name in queued_ids:
            job_id = queued_ids[group.name]
            submissions[group] = _Submission(submitit.SlurmJob(group.log_directory, job_id))
            print(f"Slurm job {job_id} is already queued: {group.jobs[0].title}", flush=True)
        else:
            submissions[group] = _Submission(_submit_group(group, resources))
    print(
        "Waiting. If this stops, the jobs continue, and the same command waits again.", flush=True
    )
    yield from _wait_for_jobs(submissions, resources)


def _submit_group(group: JobGroup, resources: SlurmResources) -> "submitit.Job[Failures]":
    if "%" in str(group.log_directory) or not str(group.log_directory).isprintable():
        raise PaperlibError(
            f"Slurm cannot log to {str(group.store_directory)!r}. Set PAPERLIB_STORE to a path "
            "without % or control characters."
        )
    executor = submitit.SlurmExecutor(group.log_directory, max_num_timeout=MAX_TIMEOUT_REQUEUES)
    executor.update_parameters(
        job_name=group.name,
        partition=resources.partition,
        account=resources.account,
        qos=resources.qos,
        constraint=resources.constraint,
        gres=resources.gres,
        time=resources.minutes,
        mem=f"{resources.memory}G",
        ntasks_per_node=1,
        cpus_per_task=resources.cores,
        # Slurm 22.05's srun does not inherit the cores, and a cluster may export no variables.
        srun_args=[f"--cpus-per-task={resources.cores}", "--export=ALL"],
        setup=[f"export HF_HUB_CACHE={shlex.quote(HF_HUB_CACHE)}"],
        wckey=None,  # some clusters reject submitit's default
        stderr_to_stdout=True,
        additional_parameters={"requeue": True},  # a cluster's default may be not to
    )
    # A submission from inside an allocation must not inherit its resources, but `clean_env` also
    # removes the location of the cluster's configuration and the user's defaults.
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("SLURM_CONF", "SBATCH_"))
        and name not in resources.list_conflicting_variables()
    }
    try:
        with clean_env():
            os.environ.update(variables)
            job = executor.submit(SlurmTask(), serialize_group(group))  # type: ignore[no-untyped-call]
    except (FailedJobError, FailedSubmissionError) as error:
        raise PaperlibError(
            f"Slurm rejected {group.jobs[0].title}: {str(error).strip()}\nCheck the options "
            "against `sinfo`, and run the command again. Accepted jobs stay in the queue."
        ) from None
    print(f"Slurm job {job.job_id} is submitted: {group.jobs[0].title}", flush=True)
    return job


def _wait_for_jobs(
    submissions: dict[JobGroup, _Submission], resources: SlurmResources
) -> Iterator[tuple[JobGroup, Failures]]:
    # submitit's own wait uses sacct, so without accounting it never sees that a job was killed.
    start_time = time.monotonic()
    while submissions:
        interval = max((time.monotonic() - start_time) / 20, MIN_POLL_INTERVAL_SECONDS)
        time.sleep(min(interval, MAX_POLL_INTERVAL_SECONDS))
        try:
            queue = _read_queue()
        except PaperlibError as error:
            logger.warning("%s Still waiting.", error)
            continue
        for group, submission in list(submissions.items()):
            job, count = submission.job, submission.resubmission_count
            state = queue[job.job_id].state if job.job_id in queue else None
            if state and state not in FINAL_STATES:
                submission.end_time = None
                continue
            submission.end_time = submission.end_time or time.monotonic()
            has_timed_out = time.monotonic() - submission.end_time >= REPORT_TIMEOUT_SECONDS
            if state in INTERRUPTED_STATES and count < MAX_RESUBMISSIONS:
                print(f"Slurm job {job.job_id} ended as {state}, and is resubmitted.", flush=True)
                submissions[group] = _Submission(_submit_group(group, resources), count + 1)
            elif job.paths.result_pickle.exists() or has_timed_out:
                del submissions[group]
                yield group, _read_failures(group, job)


def _read_failures(group: JobGroup, job: "submitit.Job[Failures]") -> Failures:
    has_report = job.paths.result_pickle.exists() and not job.exception()
    reported = job.result() if has_report else {}
    # The store decides, since a job that an earlier command queued may have had a smaller group.
    unfinished = group.list_unfinished(
        f"Slurm job {job.job_id} ended before it had finished. See {job.paths.stdout}"
    )
    return {title: reported.get(title, cause) for title, cause in unfinished.items()}


def _read_queue() -> dict[str, _QueueEntry]:
    """Return the user's unfinished and recently finished jobs, by id."""
    command = ["squeue", "--me", "--all", "--states=all", "--noheader", "--format=%i %T %j"]
    environment = {name: os.environ[name] for name in os.environ if not name.startswith("SQUEUE_")}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if result.returncode:
        raise PaperlibError(f"squeue failed ({result.stderr.strip()}).")
    queue = {}
    for line in result.stdout.splitlines():
        job_id, state, name = f"{line} ".split(" ", 2)
        queue[job_id] = _QueueEntry(state, name.strip())
    return queue
