"""Running the installed commands on small notebooks."""

import subprocess
import sys
from pathlib import Path

import nbformat

PAPERMILL = [str(Path(sys.executable).with_name("papermill"))]
STOCK_PAPERMILL = [sys.executable, "-m", "papermill"]
MINIMAL_CHAPTER = """# %% [markdown]
# # A minimal chapter

# %% tags=["parameters"]
model = "vit_b16"
scale = "quick"
compute = True

# %%
from paperlib.config import InferenceConfig, load_config

config = load_config(InferenceConfig, globals())
print("compute is", config.compute)
"""


def run_papermill(arguments, command=PAPERMILL, **options):
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    return subprocess.run([*command, *arguments.split()], capture_output=True, text=True, **options)


def read_outputs(stdout):
    """Return the outputs of the notebook that `stdout` names, after checking that all cells ran."""
    last_line = stdout.strip().splitlines()[-1]
    assert last_line.startswith("Executed notebook: "), stdout
    notebook = nbformat.read(last_line.removeprefix("Executed notebook: "), as_version=4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]
