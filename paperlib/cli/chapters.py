"""Recognizing and reading notebooks in jupytext's percent format."""

import ast
import re
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from paperlib.paths import PROJECT

if TYPE_CHECKING:
    from nbformat import NotebookNode

DEFAULT_KERNEL = {"name": "python3", "language": "python", "display_name": "Python 3"}
CELL_MARKER_PATTERN = rb"(?m)^(\xef\xbb\xbf)?# ?%%"  # the first line may have a byte order mark
CONFIG_CALL_PATTERN = rb"(?m)^[^#\n]*\bload_config\(\s*\w+,\s*globals\(\)"


def is_percent_script(path: str | Path) -> bool:
    path = Path(path)
    if path.suffix != ".py" or not path.is_file():
        return False
    return re.search(CELL_MARKER_PATTERN, path.read_bytes()) is not None


def is_chapter(path: str | Path) -> bool:
    """Return whether `path` is a notebook of the book, or a script that calls `load_config`."""
    if not is_percent_script(path):
        return False
    if Path(path).resolve() in list_book_notebooks(PROJECT):
        return True
    source = Path(path).read_bytes()
    return b"paperlib" in source and re.search(CONFIG_CALL_PATTERN, source) is not None


def list_book_notebooks(project: Path) -> list[Path]:
    """Return the notebooks that the table of contents names, with the front page last."""
    contents = yaml.safe_load((project / "book" / "_toc.yml").read_bytes())
    pages = [page["file"] for part in contents["parts"] for page in part["chapters"]]
    paths = [project / "notebooks" / f"{page}.py" for page in [*pages, contents["root"]]]
    return [path for path in paths if path.exists()]


def read_percent_script(path: str | Path) -> "NotebookNode":
    import jupytext  # imported late, since every papermill process imports this module

    source = Path(path).read_text(encoding="utf-8-sig")
    notebook: NotebookNode = jupytext.reads(source, fmt="py:percent")
    notebook.metadata.setdefault("kernelspec", DEFAULT_KERNEL)
    return notebook


def list_parameter_names(notebook: "NotebookNode") -> list[str]:
    """Return the names that the cell tagged `parameters` assigns."""
    names = []
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            for node in ast.walk(ast.parse(cell.source)):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    names.append(node.id)
    return names
