"""The chapters' cells, executed in this process. The browser tests run them in a kernel."""

import sys

import jupytext
import numpy as np
import pandas as pd
import pytest

from paperlib import analysis
from paperlib.config import InferenceConfig, load_config
from paperlib.paths import NOTEBOOKS

COMPUTING_CHAPTERS = [
    *("imagenet_shift", "imagenet_o", "preprocessing", "parameter_count", "better_tools"),
    *("cifar_finetune", "finetune_dynamics", "embeddings"),
]
MAX_VISIBLE_CELL_LINES = 25


def read_code_cells(chapter):
    cells = jupytext.read(NOTEBOOKS / f"{chapter}.py").cells
    return [(c.source, c.metadata.get("tags", [])) for c in cells if c.cell_type == "code"]


def execute_chapter(chapter, **parameters):
    namespace = {"display": lambda *_: None}
    for source, tags in read_code_cells(chapter):
        exec(source, namespace)
        if "parameters" in tags:
            namespace |= parameters
    return namespace


@pytest.mark.parametrize("chapter", sorted(path.stem for path in NOTEBOOKS.glob("*.py")))
def test_no_cell_is_removed_and_visible_cells_are_short(chapter):
    for source, tags in read_code_cells(chapter):
        assert not {"remove-cell", "remove-input"} & set(tags)
        if not {"hide-input", "hide-cell"} & set(tags):
            assert len(source.splitlines()) <= MAX_VISIBLE_CELL_LINES, source


@pytest.mark.parametrize("chapter", COMPUTING_CHAPTERS)
def test_a_chapter_computes_at_smoke_scale_and_each_cell_can_run_again(chapter, smoke_directory):
    namespace = execute_chapter(chapter, scale="smoke")
    assert list(smoke_directory.rglob("*.npz"))
    for source, tags in reversed(read_code_cells(chapter)):
        if "parameters" not in tags and "run_jobs(" not in source:
            exec(source, namespace)


@pytest.mark.usefixtures("no_weights")
def test_the_shift_chapters_estimates_are_rows_of_the_results_csv():
    estimates = execute_chapter("imagenet_shift", scale="quick", compute=False)["estimates"]
    config = load_config(InferenceConfig, scale="quick", compute=False)
    results = analysis.format_results(analysis.compute_results(config, ["imagenet"]))
    keys = ["model", "dataset", "preprocessing", "metric"]
    merged = pd.merge(
        estimates.assign(model=estimates["model_label"]),
        results[results["setting"].fillna("") == ""],
        on=keys,
        validate="one_to_one",
    )
    assert len(merged) == len(estimates) > 0
    for name in ("value", "low", "high"):
        np.testing.assert_allclose(merged[f"{name}_x"], merged[f"{name}_y"], atol=1e-4)


@pytest.mark.usefixtures("no_weights")
def test_a_chapter_reads_the_shipped_records_without_importing_torch(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("paperlib.compute")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch", None)  # importing it now raises ImportError
    assert len(execute_chapter("preprocessing", scale="quick", compute=False)["records"]) > 0
