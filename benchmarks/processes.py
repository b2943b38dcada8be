"""Running a command, and measuring its time and memory."""

import json
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.results import BenchmarkError, Usage
from paperlib.paths import PROJECT

type Environment = Mapping[str, str]

POLL_INTERVAL_SECONDS = 0.1
MAX_ERROR_CHARACTERS = 2000
RESULT_MARKER = "--result\n"  # precedes the JSON output of timm's scripts and of benchmarks.worker


def get_script_path(name: str) -> Path:
    return Path(sys.executable).with_name(name)


def time_command(command: Sequence[object], environment: Environment) -> tuple[float, str]:
    """Return the wall time in seconds, and standard output merged with standard error."""
    arguments, start_time = list(map(str, command)), time.perf_counter()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.run(arguments, cwd=PROJECT, env=environment, text=True, **pipes)
    if process.returncode:
        output = process.stdout[-MAX_ERROR_CHARACTERS:]
        raise BenchmarkError(f"{shlex.join(arguments)} failed:\n{output}")
    return time.perf_counter() - start_time, process.stdout


def parse_result(output: str) -> Any:
    return json.JSONDecoder().raw_decode(output.rpartition(RESULT_MARKER)[2])[0]


def call_worker(name: str, environment: Environment, **arguments: Any) -> tuple[float, Any]:
    """Run a function of benchmarks.worker in a new process. Return its wall time and result."""
    command = [sys.executable, "-m", "benchmarks.worker", name, json.dumps(arguments, default=str)]
    seconds, output = time_command(command, environment)
    return seconds, parse_result(output)


def profile_command(command: Sequence[object], environment: Environment) -> tuple[Usage, str]:
    """Also measure the peak resident memory, summed over the command's process tree."""
    import psutil  # the tests run without the `bench` extra

    parent, peak_bytes = psutil.Process(), 0
    unrelated = set(parent.children(recursive=True))  # such as idle compiler workers
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(time_command, command, environment)
        while wait([future], POLL_INTERVAL_SECONDS).not_done:
            with suppress(psutil.NoSuchProcess):
                processes = set(parent.children(recursive=True)) - unrelated
                peak_bytes = max(peak_bytes, sum(p.memory_info().rss for p in processes))
    seconds, output = future.result()
    return Usage(seconds, peak_bytes / 1e9), output
