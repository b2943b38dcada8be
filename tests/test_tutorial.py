"""The two pages that teach the Python interface."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from paperlib.cli.chapters import read_percent_script
from paperlib.paths import NOTEBOOKS, PROJECT
from tests.support.user_models import compute_reference_logits, run_notebook_cells


def test_tutorial_runs_and_finds_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace, output = (PROJECT / "book/tutorial.md").read_text(), {}, ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, namespace)
            continue
        for program, *arguments in map(shlex.split, block.splitlines()):
            command = [Path(sys.executable).with_name(program), *arguments]
            output += subprocess.check_output(command, text=True, stdin=subprocess.DEVNULL)

    logits = compute_reference_logits(namespace["cnn"], ToTensor(), "test")
    is_correct = logits.argmax(1) == ImageFolder("test").targets
    assert namespace["results"].value["accuracy"] == pytest.approx(100 * is_correct.mean())
    ece = namespace["differences"].loc["ece"]
    assert ece.better == "a"
    assert f"{ece.value:+.2f} [{ece.low:+.2f}, {ece.high:+.2f}]" in output
    assert namespace["rescaled"].value["temperature"] < 1
    assert namespace["rescaled"].value["ece"] < ece.b / 2
    report = BeautifulSoup(Path("audit.html").read_text(), "html.parser")
    assert len(report.select("figure img")) == min(12, (~is_correct).sum()) > 0


def test_new_study_exports_a_table_and_a_figure_in_under_30_lines():
    cells = read_percent_script(NOTEBOOKS / "new_study.py").cells
    visible = [cell for cell in cells if "hide-cell" not in cell.metadata.get("tags", ())]
    assert sum(len(cell.source.splitlines()) for cell in visible if cell.cell_type == "code") < 30

    namespace = run_notebook_cells("new_study")
    directory = namespace["directory"]
    logits = compute_reference_logits(namespace["cnn"], ToTensor(), directory / "noisy")
    accuracy = 100 * (logits.argmax(1) == ImageFolder(directory / "noisy").targets).mean()
    table = (directory / "results.tex").read_text()
    (row,) = [line for line in table.splitlines() if "Noisy" in line and "Accuracy" in line]
    assert f"{accuracy:.2f}" in row.split("&")[2]
    assert (directory / "differences.pdf").read_bytes().startswith(b"%PDF")
    assert len(namespace["differences"]) == 3 * 2
    namespace["temporary_directory"].cleanup()
