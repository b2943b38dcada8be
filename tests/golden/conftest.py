import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.golden import inputs


@pytest.fixture
def golden_paths():
    return json.loads((inputs.FIXTURES / "paths.json").read_text())


@pytest.fixture
def golden_root(tmp_path):
    """Return a directory with the `store` and `data` that commit 33b572f wrote."""
    root = tmp_path / "golden"
    with tarfile.open(inputs.FIXTURES / "store.tar.xz") as archive:
        archive.extractall(root, filter="data")
    inputs.write_proxy_dataset(root / "data")
    return root


@pytest.fixture
def run_command(golden_root):
    """Return a function that runs an installed command on the golden store, without a network."""
    environment = os.environ | {
        "PAPERLIB_DATA": str(golden_root / "data"),
        "PAPERLIB_STORE": str(golden_root / "store"),
        "HF_HUB_CACHE": str(golden_root / "hub"),
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }

    def run(*arguments):
        process = subprocess.run(
            [str(argument) for argument in arguments],
            cwd=golden_root,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run
