"""Sweeps whose jobs only log where they ran. As a script, this module is their worker.

A job's behaviour depends on its model's name: "crash" is killed, "bug" raises, and "a_awaits_b"
does not end before the job "b" has started.
"""

import os
import signal
import sys
import time
from dataclasses import replace

from paperlib.catalog import smoke
from paperlib.config import InferenceConfig, load_config
from paperlib.jobs import dispatch, groups, plan_inference
from paperlib.jobs.sweep import Sweep
from paperlib.paths import get_data_directory, get_store_directory
from paperlib.store.store import open_store

TIMEOUT_SECONDS = 120


def create_sweep(*group_names, scale="smoke"):
    """Return a sweep with a group for each argument, which has spaces between its jobs' names."""
    config = load_config(InferenceConfig, scale="smoke")
    job_groups = []
    for names in group_names:
        models = [replace(smoke.VIT, name=name) for name in names.split()]
        jobs = plan_inference(config, ["clean"], models=models, inspect_data=False).jobs
        job_groups.append(groups.JobGroup(jobs, get_data_directory(), get_store_directory()))
    return Sweep(scale, open_store(config.catalog), tuple(job_groups))


def read_log():
    """Return the name, GPU and process id of each job, in the order in which they started."""
    return [line.split() for line in (get_store_directory() / "log").read_text().splitlines()]


def is_finished(job):
    return (get_store_directory() / f"{job.model.name}.finished").exists()


def run_job(job):
    name, _, awaited_name = job.model.name.partition("_awaits_")
    with (get_store_directory() / "log").open("a") as file:
        file.write(f"{name} {os.environ.get('CUDA_VISIBLE_DEVICES') or 'none'} {os.getpid()}\n")
    if name == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if name == "bug":
        raise ZeroDivisionError("a bug")
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while awaited_name and awaited_name not in [row[0] for row in read_log()]:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    (get_store_directory() / f"{job.model.name}.finished").touch()


def install_fakes(set_attribute=setattr):
    set_attribute(groups, "run_job", run_job)
    set_attribute(groups, "is_finished", is_finished)
    set_attribute(dispatch, "is_finished", is_finished)
    set_attribute(dispatch.local, "WORKER_COMMAND", (sys.executable, "-m", __spec__.name))


def write_command(directory, name, script):
    """Write an executable shell script."""
    directory.mkdir(exist_ok=True)
    (directory / name).write_text(f"#!/bin/sh\n{script}\n")
    (directory / name).chmod(0o755)


if __name__ == "__main__":
    install_fakes()
    groups.run_worker(*sys.argv[1:])
