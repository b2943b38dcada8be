"""The import contracts in pyproject.toml reject violations, and light imports stay light."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from paperlib.paths import PACKAGE, PROJECT

LAYERS_CONTRACT = "A layer imports only lower layers"
TORCH_CONTRACT = "Only compute imports the deep learning libraries"
STORE_CONTRACT = "compute never imports store"


def run_import_linter(directory, additions):
    """Lint a copy of the package with `additions`, a mapping from file name to source text."""
    ignored = shutil.ignore_patterns("shipped", "tables", "__pycache__")
    shutil.copytree(PACKAGE, directory / "paperlib", ignore=ignored)
    shutil.copy(PROJECT / "pyproject.toml", directory)
    for name, source in additions.items():
        (directory / "paperlib" / name).write_text(source)
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_the_package_keeps_the_contracts(tmp_path):
    process = run_import_linter(tmp_path, {})
    assert process.returncode == 0, process.stdout


@pytest.mark.parametrize(
    ("name", "source", "contract"),
    [
        ("stats/added.py", "from paperlib import report", LAYERS_CONTRACT),
        ("compute/added.py", "def load():\n    import paperlib.store.store", STORE_CONTRACT),
        ("report/added.py", "from paperlib import claims", LAYERS_CONTRACT),
        ("unlisted.py", "", LAYERS_CONTRACT),
        ("data/added.py", "def load():\n    import torch.nn", TORCH_CONTRACT),
        ("jobs/added.py", "from timm import create_model", TORCH_CONTRACT),
    ],
)
def test_a_violation_breaks_its_contract(tmp_path, name, source, contract):
    process = run_import_linter(tmp_path, {name: source})
    assert process.returncode == 1
    assert f"{contract} BROKEN" in process.stdout
    assert Path(name).stem in process.stdout


@pytest.mark.parametrize(
    ("statement", "unexpected_modules"),
    [
        ("import paperlib.cli.main", {"numpy", "pandas", "pydantic"}),
        ("import paperlib.stats", {"pandas", "scipy"}),
        ("from paperlib import analysis, claims, jobs, report", {"timm", "torch"}),
    ],
)
def test_an_import_does_not_load_heavy_libraries(statement, unexpected_modules):
    script = f"import sys; {statement}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not unexpected_modules.intersection(modules)
