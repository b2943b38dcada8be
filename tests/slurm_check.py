"""A smoke sweep on a real one-node Slurm, with a job that is signalled and pre-empted twice.

    make slurm-check

It needs root, and Debian's slurm-wlm, munge and iproute2. It takes minutes, so it is not part of
the tests. The cluster has its own key and configuration, in namespaces whose only network is
loopback. No process that is started in them outlives the check.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REQUIRED_COMMANDS = ("unshare", "ip", "munged", "slurmctld", "slurmd", "sbatch")
UNSHARE = ("unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child")
RUN_COMMAND = (
    *(Path(sys.executable).with_name("paperlib"), "run", "--scale", "smoke"),
    *("--model", "smoke_vit", "-p", "epochs", "40"),
    *("--slurm", "--memory", "2", "--cores", "1", "--time", "30"),
)
PREEMPTING_COMMAND = (
    *("sbatch", "--partition=high", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true"),
)
TIMEOUT_SECONDS = 600
CONFIGURATION = """\
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=15
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
JobRequeue=0
KillWait=2
SchedulerParameters=sched_interval=2,batch_sched_delay=0
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000 Gres=gpu:2
PartitionName=low Nodes=localhost PriorityTier=1 Default=YES
PartitionName=high Nodes=localhost PriorityTier=2 PreemptMode=OFF
"""


def run_command(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)


def wait_until(description, get_value):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"Timed out waiting until {description}."
        time.sleep(0.3)
    print(f"ok: {description}", flush=True)
    return value


def start_cluster(directory):
    socket.sethostname("localhost")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # With only 127.0.0.1, the resolver concludes that the machine has no IPv4.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    (directory / "munge.key").touch(0o600)
    (directory / "munge.key").write_bytes(os.urandom(128))
    (directory / "slurm.conf").write_text(CONFIGURATION.format(directory=directory))
    # Fake devices, so that Slurm can grant a request for a GPU.
    (directory / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
    daemons = []

    def start_daemon(*command):
        with (directory / f"{command[0]}.log").open("w") as log_file:
            daemons.append(subprocess.Popen(command, stdout=log_file, stderr=log_file))

    files = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
    start_daemon("munged", "--foreground", f"--socket={directory}/munge.socket", *files)
    wait_until("munge is up", (directory / "munge.socket").exists)
    start_daemon("slurmctld", "-D")
    start_daemon("slurmd", "-D")
    wait_until("the node is idle", lambda: run_command("sinfo", "-ho", "%t").stdout == "idle\n")
    return daemons


def check_sweep(directory):
    store = directory / "the store"
    os.environ.update(PAPERLIB_STORE=str(store), PAPERLIB_DATA=str(directory / "data"))
    rejected = run_command(*RUN_COMMAND, "--partition", f"x; touch {directory}/executed")
    assert rejected.returncode == 1, rejected
    assert "invalid partition" in rejected.stderr, rejected
    assert not (directory / "executed").exists()
    print("ok: an invalid partition is rejected", flush=True)

    command = [*RUN_COMMAND, "--partition", "low"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first_process:
        next(line for line in first_process.stdout if line.startswith("Waiting"))
        first_process.kill()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    log_pattern = "logs/*packed*/*_log.out"
    first_log = wait_until("a job starts", lambda: next(store.glob(log_pattern), None))
    job_id = first_log.name.partition("_")[0]

    def count_trainings():
        texts = [path.read_text() for path in store.glob(log_pattern)]
        return sum(len(re.findall(r"Running .*?Training", text, re.DOTALL)) for text in texts)

    wait_until("it trains", lambda: count_trainings() == 1)
    run_command("scancel", "--signal=USR2", job_id)  # as Slurm does before the time limit
    wait_until("it has requeued itself, and trains again", lambda: count_trainings() == 2)
    run_command(*PREEMPTING_COMMAND)
    wait_until("Slurm has pre-empted and requeued it", lambda: count_trainings() == 3)
    run_command("scontrol", "update", "PartitionName=low", "PreemptMode=CANCEL")
    run_command(*PREEMPTING_COMMAND)
    wait_until("Slurm has cancelled it, and it is resubmitted", lambda: count_trainings() == 4)

    output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    print(output, end="")
    assert process.returncode == 0
    assert "is submitted" not in output.partition("Waiting")[0], "Queued jobs were submitted again."
    assert f"Slurm job {job_id} ended as PREEMPTED" in output
    assert "Stored: 4 of 4" in output
    assert not list(store.glob("smoke/replays/*/*"))
    print("ok: the job finished after 3 interruptions, and its snapshots were not replayed")


def main():
    if os.geteuid() or not all(map(shutil.which, REQUIRED_COMMANDS)):
        sys.exit("Run this as root, after `apt-get install slurm-wlm munge iproute2`.")
    if os.getpid() != 1:
        os.execvp(UNSHARE[0], [*UNSHARE, sys.executable, __file__])
    directory = Path(tempfile.mkdtemp(prefix="slurm-check-"))
    directory.chmod(0o755)  # munge requires it
    print(f"The logs stay in {directory} if this fails.", flush=True)
    daemons = start_cluster(directory)
    check_sweep(directory)
    for daemon in reversed(daemons):  # they write their state as they stop
        daemon.terminate()
        daemon.wait(TIMEOUT_SECONDS)
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
