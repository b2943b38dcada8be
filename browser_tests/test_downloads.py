"""Each notebook that the book offers for download runs to its end, outside the project."""

import nbformat
import pytest
from nbclient import NotebookClient

from paperlib.cli.engine import CurrentInterpreterKernelManager
from paperlib.paths import NOTEBOOKS


def list_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def count_figures(notebook):
    outputs = [output for cell in list_code_cells(notebook) for output in cell.outputs]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("chapter", sorted(path.stem for path in NOTEBOOKS.glob("*.py")))
def test_a_downloaded_notebook_runs_to_its_end(inspector, chapter, tmp_path, monkeypatch):
    monkeypatch.setenv("PAPERLIB_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("PAPERLIB_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = nbformat.reads(inspector.download_notebook(chapter), as_version=4)
    expected_figure_count = count_figures(notebook)
    for cell in list_code_cells(notebook):
        cell.outputs, cell.execution_count = [], None
    client = NotebookClient(notebook, kernel_manager_class=CurrentInterpreterKernelManager)
    client.execute(cwd=tmp_path)
    assert list_code_cells(notebook)[-1].execution_count == len(list_code_cells(notebook))
    assert count_figures(notebook) == expected_figure_count
