"""Running job groups on this machine: in this process, or in one process per GPU."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from paperlib.errors import warn_once
from paperlib.jobs.groups import Failures, JobGroup, run_group, serialize_group

POLL_INTERVAL_SECONDS = 0.2
WORKER_COMMAND = (sys.executable, "-m", "paperlib.jobs.groups")


def list_visible_gpus() -> list[str]:
    """Return the GPUs as CUDA_VISIBLE_DEVICES names them, without importing torch."""
    if not shutil.which("nvidia-smi"):
        return []
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is not None:
        return [gpu.strip() for gpu in visible_devices.split(",") if gpu.strip() not in ("", "-1")]
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stdout.split() if result.returncode == 0 else []


def run_in_process(groups: Sequence[JobGroup]) -> Iterator[tuple[JobGroup, Failures]]:
    """Run the groups one after another, and yield each with its failures."""
    pending = list(groups)
    while pending:
        claim = _claim_group(pending)
        if not claim:
            time.sleep(POLL_INTERVAL_SECONDS)
            continue
        group, lock = claim
        try:
            failures = run_group(group)
        finally:
            lock.release()
        yield group, failures


def run_on_gpus(
    groups: Sequence[JobGroup], gpus: Sequence[str]
) -> Iterator[tuple[JobGroup, Failures]]:
    """Run each group in a new process, so that a crash fails one group and frees its GPU."""
    pending = list(groups)
    workers: dict[str, _Worker] = {}
    try:
        while pending or workers:
            for gpu in gpus:
                claim = None if gpu in workers else _claim_group(pending)
                if claim:
                    workers[gpu] = _Worker(*claim, gpu)
            time.sleep(POLL_INTERVAL_SECONDS)
            for gpu, worker in list(workers.items()):
                if worker.process.poll() is not None:
                    failures = worker.read_failures()
                    workers.pop(gpu).close()
                    yield worker.group, failures
    finally:
        for worker in workers.values():
            worker.close()


def _claim_group(pending: list[JobGroup]) -> tuple[JobGroup, BaseFileLock] | None:
    """Lock the first group that no other process has locked, and remove it from `pending`.

    The others stay pending, so that this process later verifies or resumes them.
    """
    for group in pending:
        lock = FileLock(group.log_directory / "claim.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        pending.remove(group)
        return group, lock
    if pending:
        warn_once("Another process is running the remaining jobs. Waiting for it.")
    return None


class _Worker:
    """A process that runs one locked group on one GPU."""

    def __init__(self, group: JobGroup, lock: BaseFileLock, gpu: str) -> None:
        self.group, self._lock = group, lock
        self._log_path = group.log_directory / "local.log"
        self._directory = tempfile.TemporaryDirectory()
        self._report_path = Path(self._directory.name, "failures.json")
        group_path = Path(self._directory.name, "group.json")
        group_path.write_text(serialize_group(group))
        print(f"On GPU {gpu}: {group.jobs[0].title}. Its log is {self._log_path}", flush=True)
        with self._log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                [*WORKER_COMMAND, group_path, self._report_path],
                env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu},
                stdout=log_file,
                stderr=subprocess.STDOUT,
            )

    def read_failures(self) -> Failures:
        if self.process.returncode:
            return self.group.list_unfinished(
                f"Its process exited with status {self.process.returncode}. See {self._log_path}"
            )
        return dict(json.loads(self._report_path.read_text()))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._directory.cleanup()
        self._lock.release()
