"""Reading results: the command's help, a chapter from the shipped records, and the book."""

import re
import sys
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.context import Context
from benchmarks.processes import get_script_path, profile_command, time_command
from benchmarks.results import BenchmarkError, Row, Usage, create_limit_row, format_result
from paperlib.cli import chapters
from paperlib.cli.book import BOOK_PARAMETERS
from paperlib.paths import PROJECT

MAX_HELP_SECONDS = 0.5
MAX_CHAPTER_SECONDS = 15
MAX_BOOK_USAGE = Usage(seconds=300, gigabytes=4)


def measure_help(context: Context) -> Iterator[Row]:
    command, environment = [get_script_path("paperlib"), "--help"], context.create_environment()
    seconds = [time_command(command, environment)[0] for _ in range(context.size.repeat_count)]
    yield create_limit_row("`paperlib --help`", seconds, MAX_HELP_SECONDS)


def measure_chapters(context: Context) -> Iterator[Row]:
    """A stub of torch creates a marker file, so that even a caught ImportError is detected."""
    for path in chapters.list_book_notebooks(PROJECT):
        directory = context.create_directory()
        command = [get_script_path("papermill"), path, directory / "executed.ipynb"]
        for name in chapters.list_parameter_names(chapters.read_percent_script(path)):
            if name in BOOK_PARAMETERS:
                command += ["-p", name, BOOK_PARAMETERS[name]]
        marker = directory / "imported"
        stub = f"open({str(marker)!r}, 'w').close()\nraise ImportError('torch was imported')\n"
        seconds, _ = time_command(command, context.create_environment(modules={"torch": stub}))
        if marker.exists():
            raise BenchmarkError(f"{path} imported torch.")
        job = f"The chapter `{path.stem}` from the shipped records, without importing torch"
        yield create_limit_row(job, [seconds], MAX_CHAPTER_SECONDS)


def measure_book(context: Context) -> Iterator[Row]:
    command = [sys.executable, "-m", "tests.full_book", context.create_directory()]
    usage, output = profile_command(command, context.create_environment())
    # The script's own figure excludes generating the records.
    usage = replace(usage, seconds=float(re.findall(r"Built .* in (\d+) s", output)[-1]))
    is_met = usage.seconds < MAX_BOOK_USAGE.seconds and usage.gigabytes < MAX_BOOK_USAGE.gigabytes
    job = "The book from paper-scale records, with the peak memory of all its processes"
    yield Row(
        job, "none", str(usage), target=f"under {MAX_BOOK_USAGE}", result=format_result(is_met)
    )
