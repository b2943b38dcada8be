"""The `papermill` command as users type it, on minimal notebooks."""

import json
import os
import pty
import signal
import subprocess
import sys
import termios
from pathlib import Path

import nbformat
import pytest

from paperlib.cli.chapters import DEFAULT_KERNEL, is_chapter
from paperlib.paths import NOTEBOOKS
from tests.support.commands import (
    MINIMAL_CHAPTER,
    PAPERMILL,
    STOCK_PAPERMILL,
    read_outputs,
    run_papermill,
)

USER_NOTEBOOK = nbformat.writes(
    nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell("print(6 * 7)")], metadata={"kernelspec": DEFAULT_KERNEL}
    )
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("chapter.py").write_text(MINIMAL_CHAPTER)
    yield
    assert (tmp_path / "chapter.py").read_text() == MINIMAL_CHAPTER


def read_last_output(path):
    return nbformat.read(path, as_version=4).cells[-1].outputs[0].text


def assert_short_failure(process, *expected_texts):
    assert process.returncode == 1
    assert "Executed notebook" not in process.stdout
    assert "Traceback" not in process.stderr
    for text in expected_texts:
        assert text in process.stderr


def test_every_notebook_of_the_project_is_a_chapter():
    assert [path.name for path in NOTEBOOKS.glob("*.py") if not is_chapter(path)] == []


def test_a_chapter_runs_on_a_terminal():
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [*PAPERMILL, "chapter.py", "-p", "compute", "false"]
    subprocess.run(command, stdin=terminal, stdout=terminal, stderr=terminal, check=True)
    os.close(terminal)
    screen_text = os.read(controller, 1 << 16).decode()
    os.close(controller)
    assert "100%" in screen_text
    assert read_outputs(screen_text)[0].text == "compute is False\n"


def test_a_chapter_ignores_piped_stdin():
    process = run_papermill("chapter.py", input=USER_NOTEBOOK)
    assert read_outputs(process.stdout)[0].text == "compute is True\n"


def test_a_chapter_runs_with_stdin_closed():
    command = ["bash", "-c", '"$0" "$@" <&-', *PAPERMILL]
    assert read_outputs(run_papermill("chapter.py", command).stdout)


def test_stock_options_apply_to_a_chapter():
    Path("elsewhere").mkdir()
    options = "-p model resnet18 --cwd elsewhere --inject-paths --stdout-file stdout.txt"
    process = run_papermill(f"chapter.py out-{{model}}.ipynb {options}")
    assert process.stdout == "Executed notebook: out-resnet18.ipynb\n"
    assert Path("elsewhere/stdout.txt").read_text() == "compute is True\n"
    assert nbformat.reads(run_papermill("chapter.py -").stdout, as_version=4).cells[-1].outputs
    assert "model" in run_papermill("chapter.py --help-notebook").stdout


def test_a_chapter_runs_in_this_interpreter_and_a_user_notebook_in_its_kernel(
    tmp_path, monkeypatch
):
    kernel_directory = tmp_path / "jupyter/kernels/python3"
    kernel_directory.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    specification = {"argv": argv, "language": "python", "env": {"KERNEL_OWNER": "user"}}
    (kernel_directory / "kernel.json").write_text(json.dumps(specification))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    cell = "# %%\nimport os\nprint(os.environ.get('KERNEL_OWNER'))\n"
    for source, expected in ((MINIMAL_CHAPTER + cell, "None\n"), (cell, "user\n")):
        Path("script.py").write_text(source)
        assert run_papermill("script.py out.ipynb").returncode == 0
        assert read_last_output("out.ipynb") == expected


@pytest.mark.parametrize(
    ("arguments", "expected_texts"),
    [
        ("chapter.py -p modle vit_b16", ["'modle'", "model, scale, compute"]),
        ("chapter.py -p scale huge", ["'huge'", "paper, quick, smoke"]),
        ("chapter.py -k absent", ["'absent'", "python3"]),
        ("chapter.py absent/out.ipynb", ["absent"]),
        ("notebooks/imagenet.py", ["'notebooks/imagenet.py'", "notebooks/imagenet_o.py"]),
    ],
)
def test_a_misspelled_name_fails_before_any_work(arguments, expected_texts):
    process = run_papermill(arguments)
    assert_short_failure(process, *expected_texts)
    assert "compute is" not in process.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_parameters_file_is_read_in_any_marked_encoding(encoding):
    Path("mine.yml").write_text("model: café\r\ncompute: false\r\nscale: paper\r\n", encoding)
    arguments = 'chapter.py out.ipynb --prepare-only -f mine.yml -y {"scale":"smoke"}'
    assert run_papermill(arguments).returncode == 0
    parameters = nbformat.read("out.ipynb", as_version=4).metadata.papermill.parameters
    assert parameters == {"model": "café", "compute": False, "scale": "smoke"}


@pytest.mark.parametrize(
    "content",
    [b"scale:smoke", b"scale: [", b"model: caf\xe9", "scale: smoke".encode("utf-16-le"), None],
)
def test_an_invalid_parameters_file_is_named_in_one_line(content):
    if content:
        Path("mine.yml").write_bytes(content)
    process = run_papermill("chapter.py -f mine.yml")
    assert_short_failure(process, "mine.yml")
    assert len(process.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("statement", "expected_text"),
    [
        ("raise SystemExit(0)", "exited before the end"),
        ("1 / 0", "ZeroDivisionError"),
        ("import os; os._exit(1)", "kernel was terminated"),
    ],
)
def test_a_chapter_that_stops_early_fails(statement, expected_text):
    Path("early.py").write_text(f"{MINIMAL_CHAPTER}\n# %%\n{statement}\n\n# %%\nprint('last')\n")
    assert_short_failure(run_papermill("early.py"), expected_text)


def test_an_interrupt_says_how_to_resume():
    cell = "\n# %%\nimport time\nprint('waiting', flush=True)\ntime.sleep(600)\n"
    Path("slow.py").write_text(MINIMAL_CHAPTER + cell)
    with subprocess.Popen(
        [*PAPERMILL, "slow.py"],
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a runner may ignore it
    ) as process:
        assert any("waiting" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        stderr = process.stderr.read()
    assert process.returncode == 130
    assert "The same command resumes" in stderr
    assert "Traceback" not in stderr


def test_a_user_notebook_runs_as_under_stock_papermill():
    Path("mine.ipynb").write_text(USER_NOTEBOOK)
    to_stdout = run_papermill("mine.ipynb -p unknown 1")
    assert nbformat.reads(to_stdout.stdout, as_version=4).cells[-1].outputs[0].text == "42\n"
    from_stdin = run_papermill("piped.ipynb", input=USER_NOTEBOOK)
    assert (from_stdin.returncode, from_stdin.stdout) == (0, "")
    assert read_last_output("piped.ipynb") == "42\n"


@pytest.mark.parametrize(
    "source",
    [
        '# %% tags=["parameters"]\nmodel = str(1)\n# %%\nfrom paperlib import PaperlibError\n',
        "# %%\nfrom paperlib import PaperlibError\n",
        "\N{BYTE ORDER MARK}# %%\r\nimport paperlib\r\n",
    ],
)
def test_a_user_script_that_imports_paperlib_runs_as_under_stock_papermill(source):
    Path("mine.py").write_text(f"{source}print(model, unknown)\n", "utf-8")
    process = run_papermill("mine.py out.ipynb -p model my_model -p unknown 1")
    assert (process.returncode, process.stdout) == (0, ""), process.stderr
    assert "Passed unknown parameter: unknown" in process.stderr
    assert read_last_output("out.ipynb") == "my_model 1\n"


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        (STOCK_PAPERMILL, "chapter.py"),
        (STOCK_PAPERMILL, "./elsewhere/../chapter.py --cwd elsewhere"),
        (PAPERMILL, "chapter.py chapter.py"),
    ],
)
def test_no_command_overwrites_a_source(command, arguments):
    Path("elsewhere").mkdir()
    process = run_papermill(arguments, command, input=USER_NOTEBOOK)
    assert process.returncode == 1
    assert "never overwritten" in process.stderr


def test_the_stock_command_runs_a_chapter_given_an_output_path():
    assert run_papermill("./chapter.py out.ipynb", STOCK_PAPERMILL).returncode == 0
    assert read_last_output("out.ipynb") == "compute is True\n"
