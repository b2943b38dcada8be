"""Dispatching fake jobs to processes, fake GPUs and a fake Slurm."""

import signal
import subprocess
import sys
from functools import partial

import pytest
from click.testing import CliRunner
from submitit.core.utils import UncompletedJobError

from paperlib.cli.main import main
from paperlib.errors import PaperlibError
from paperlib.jobs import groups, local, slurm
from paperlib.jobs.dispatch import run_sweep
from paperlib.paths import PROJECT, get_store_directory
from tests.support.fake_sweep import (
    create_sweep,
    install_fakes,
    is_finished,
    read_log,
    write_command,
)

RESOURCES = slurm.SlurmResources(None, None, None, None, "gpu:1", 240, 48, 8)


@pytest.fixture(autouse=True)
def add_command(tmp_path, monkeypatch):
    """Hide this machine's GPUs and scheduler. Return a function that adds a fake command."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("PYTHONPATH", str(PROJECT))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(slurm, "REPORT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(slurm, "MIN_POLL_INTERVAL_SECONDS", 0)
    install_fakes(monkeypatch.setattr)
    write_command(tmp_path / "bin", "srun", "")
    return partial(write_command, tmp_path / "bin")


def test_paper_scale_does_not_fall_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    sweep = create_sweep("a", scale="paper")
    with pytest.raises(PaperlibError, match="finds no GPU"):
        run_sweep(sweep)
    run_sweep(sweep, cpu=True)
    assert is_finished(sweep.jobs[0])


def test_two_processes_share_the_jobs():
    script = (
        "from tests.support.fake_sweep import create_sweep, dispatch, install_fakes\n"
        "install_fakes(); dispatch.run_sweep(create_sweep('a_awaits_b', *'bcd'))"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [process.wait(150) for process in processes] == [0, 0]
    assert sorted(name for name, _, _ in read_log()) == list("abcd")
    process_ids = {name: process_id for name, _, process_id in read_log()}
    assert process_ids["a"] != process_ids["b"]


def test_each_gpu_runs_one_group_and_a_crash_stops_no_other(add_command, monkeypatch):
    add_command("nvidia-smi", "echo GPU-x; echo GPU-y")
    sweep = create_sweep("a_awaits_b bug c", "b_awaits_a", "crash")
    with pytest.raises(PaperlibError) as error:
        run_sweep(sweep)
    assert "crash on smoke_clean\nIts process exited with status -9" in str(error.value)
    assert "bug on smoke_clean\nZeroDivisionError: a bug" in str(error.value)
    assert [job.model.name[0] for job in sweep.jobs if is_finished(job)] == list("acb")
    gpus = {name: gpu for name, gpu, _ in read_log()}
    assert (gpus["a"], gpus["b"], gpus["c"]) == ("GPU-x", "GPU-y", "GPU-x")
    for gpu in ("GPU-x", "GPU-y"):  # two processes never alternate on one GPU
        process_ids = [process_id for _, name, process_id in read_log() if name == gpu]
        assert process_ids == sorted(process_ids, key=process_ids.index)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    assert local.list_visible_gpus() == ["3", "5"]


def test_slurm_gets_the_options_and_a_vanished_job_fails(add_command, monkeypatch):
    add_command("squeue", 'test -z "$SQUEUE_STATES"')
    inherited = '"$SLURM_CONF$SLURM_JOB_ID$SBATCH_PARTITION$SBATCH_ACCOUNT"'
    add_command("sbatch", f"test {inherited} = sitelab && echo Submitted batch job 7")
    monkeypatch.setenv("SBATCH_PARTITION", "would override the option")
    monkeypatch.setenv("SBATCH_ACCOUNT", "lab")
    monkeypatch.setenv("SQUEUE_STATES", "would hide jobs")
    monkeypatch.setenv("SLURM_CONF", "site")
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    arguments = ["run", "--scale", "smoke", "--model", "smoke_cnn", "--slurm"]
    arguments += ["--partition", "a; b", "--time", "90", "--memory", "20"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 1
    assert "Slurm job 7 ended before it had finished" in result.output
    script = next(get_store_directory().glob("logs/*/7_submission.sh")).read_text().splitlines()
    for flag in ("partition='a; b'", "time=90", "mem=20G", "gres=gpu:1", "requeue"):
        assert f"#SBATCH --{flag}" in script
    assert not any("wckey" in line for line in script)
    assert any(line.startswith("export HF_HUB_CACHE=") for line in script)


@pytest.mark.parametrize(
    ("state", "is_resubmitted"), [("PREEMPTED", True), ("NODE_FAIL", True), ("CANCELLED", False)]
)
def test_job_that_slurm_interrupts_without_a_requeue_is_resubmitted(
    state, is_resubmitted, add_command, tmp_path
):
    sweep, first_marker = create_sweep("a"), tmp_path / "submitted"
    add_command("squeue", f"echo 7 {state} {sweep.groups[0].name}")
    add_command(
        "sbatch",
        f"if test -e '{first_marker}'; then : > '{get_store_directory()}/a.finished'; id=8\n"
        f"else : > '{first_marker}'; id=7; fi; echo Submitted batch job $id",
    )
    if is_resubmitted:
        run_sweep(sweep, resources=RESOURCES)
    else:
        with pytest.raises(PaperlibError, match="Slurm job 7 ended before"):
            run_sweep(sweep, resources=RESOURCES)
    assert is_finished(sweep.jobs[0]) == is_resubmitted


@pytest.mark.parametrize(
    "error",
    [
        UncompletedJobError("timed-out too many times"),
        subprocess.CalledProcessError(1, "scontrol requeue"),
        FileNotFoundError("scontrol"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_error_of_the_requeue_handler_ends_the_slurm_job(error, monkeypatch):
    started_jobs = []

    def raise_error(*_):
        raise error

    def receive_signal(job):
        started_jobs.append(job)
        signal.raise_signal(signal.SIGUSR2)

    monkeypatch.setattr(groups, "run_job", receive_signal)
    group_json = groups.serialize_group(create_sweep("a b").groups[0])
    previous_handler = signal.signal(signal.SIGUSR2, raise_error)
    try:
        with pytest.raises(RuntimeError, match="was not requeued") as raised:
            slurm.SlurmTask()(group_json)
    finally:
        signal.signal(signal.SIGUSR2, previous_handler)
    assert str(error) in str(raised.value)
    assert len(started_jobs) == 1
