"""`fetch`, `run` and `results` at the paper scale, from an empty directory, on small inputs."""

import io
import os
import subprocess
import sys
import time

import numpy as np
import pandas as pd

from tests.support import small_paper
from tests.support.archives import ArchiveServer

COMMAND = (sys.executable, "-c", "from paperlib.cli.main import main; main()")
JOB_OPTIONS = (*small_paper.JOB_OPTIONS, "-p", "lr", "published")
TIMEOUT_SECONDS = 600


def load_finetuned_logits(store):
    return {path.name: np.load(path)["logits"] for path in store.glob("finetuned/*/*/cifar*.npz")}


def test_sweep_runs_from_an_empty_directory_and_resumes_after_termination(tmp_path):
    store, second_store = tmp_path / "store", tmp_path / "second"

    def run_command(*arguments):
        return subprocess.run([*COMMAND, *arguments], env=environment, timeout=TIMEOUT_SECONDS)

    with ArchiveServer(tmp_path / "server") as server:
        environment = os.environ | small_paper.publish_inputs(server, tmp_path)
        server.faults["imagenet-a.tar"] = "truncate"
        assert run_command("fetch", *JOB_OPTIONS).returncode == 1
        server.faults.clear()
        assert run_command("fetch", *JOB_OPTIONS).returncode == 0
    filenames = [path.name for path in server.directory.iterdir()]
    assert sorted(server.requests) == sorted([*filenames, "imagenet-a.tar"])

    # The server is closed now, as the internet is to a cluster's compute nodes.
    assert run_command("run", "--cpu", *JOB_OPTIONS).returncode == 0
    assert len(list(store.glob("records/*/*.npz"))) == 5
    assert len(list(store.glob("snapshots/*/cifar10+cifar100+svhn-*.npz"))) == 3
    assert len(list(store.glob("snapshots/*/imagenet_mapped*.npz"))) == 2 * 3
    assert not (store / "replays").exists()

    output = subprocess.check_output([*COMMAND, "results"], env=environment, text=True)
    reproduced = pd.read_csv(io.StringIO(output)).query("scale == 'paper' and published.notna()")
    assert {1, 2} <= set(reproduced["table"])

    environment["PAPERLIB_STORE"] = str(second_store)
    arguments = ("run", "--cpu", "--chapter", "cifar_finetune", *JOB_OPTIONS)
    with subprocess.Popen([*COMMAND, *arguments], env=environment) as process:
        while not (first := next(second_store.glob("finetuned/*/*.partial/*/cifar*.npz"), None)):
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    assert not load_finetuned_logits(second_store)
    modification_time = first.stat().st_mtime_ns
    assert run_command(*arguments).returncode == 0
    (resumed,) = second_store.glob(f"finetuned/*/*/{first.name}")
    assert resumed.stat().st_mtime_ns == modification_time
    assert len(load_finetuned_logits(second_store)) == 2 + 75
    np.testing.assert_equal(load_finetuned_logits(second_store), load_finetuned_logits(store))
