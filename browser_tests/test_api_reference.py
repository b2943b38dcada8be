"""The API reference is complete, and covers every library function that a notebook shows."""

import ast
import inspect
import pkgutil

import pytest

import paperlib
from browser_tests.inspector import parse_page
from paperlib.cli.chapters import read_percent_script
from paperlib.external.audit import Audit
from paperlib.paths import NOTEBOOKS

HIDING_TAGS = {"hide-input", "hide-cell"}


@pytest.fixture(scope="module")
def entries(site):
    """Map each documented object to its description."""
    signatures = parse_page(site / "api.html").select("dl.py:not(.property, .attribute) > dt[id]")
    return {pkgutil.resolve_name(tag["id"]): tag.find_next_sibling("dd") for tag in signatures}


def find_field(description, title):
    for term in description.select(":scope > dl.field-list > dt"):
        if term.get_text().startswith(title):
            return term.find_next_sibling("dd")
    return None


def list_shown_functions(path):
    """Return paperlib's functions that the notebook names outside its hidden cells, by name."""
    imported_names, expressions = {}, set()
    for cell in read_percent_script(path).cells:
        if cell.cell_type != "code":
            continue
        is_hidden = not HIDING_TAGS.isdisjoint(cell.metadata.get("tags", ()))
        for node in ast.walk(ast.parse(cell.source)):
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    imported_names[alias.asname or alias.name] = f"{node.module}.{alias.name}"
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    imported_names[alias.asname or alias.name] = alias.name
            elif isinstance(node, ast.Name | ast.Attribute) and not is_hidden:
                expressions.add(ast.unparse(node))
    functions = {}
    for expression in expressions:
        first_name, *attributes = expression.split(".")
        name = ".".join([imported_names.get(first_name, ""), *attributes])
        if name.startswith("paperlib.") and all(map(str.isidentifier, attributes)):
            target = pkgutil.resolve_name(name)
            if inspect.isroutine(target):
                functions[name] = target
    return functions


def test_every_top_level_name_has_an_entry(entries):
    assert [name for name in paperlib.__all__ if getattr(paperlib, name) not in entries] == []


def test_every_function_that_a_notebook_shows_has_an_entry(entries):
    functions = {}
    for path in NOTEBOOKS.glob("*.py"):
        functions |= list_shown_functions(path)
    assert {"paperlib.analysis.load_records", "paperlib.config.load_config"} <= functions.keys()
    assert sorted(name for name, function in functions.items() if function not in entries) == []


def test_every_entry_describes_each_parameter_and_its_return_type(entries):
    omissions = []
    for target, description in entries.items():
        if target in (paperlib.PaperlibError, paperlib.Predictions, Audit):  # never constructed
            continue
        parameters_field = find_field(description, "Parameters")
        described_names = set()
        for item in parameters_field.select("p:has(> strong)") if parameters_field else ():
            if item.get_text().partition("\N{EN DASH}")[2].strip():
                described_names.update(item.strong.get_text().replace("*", "").split(", "))
        for name in inspect.signature(target).parameters.keys() - described_names - {"self"}:
            omissions.append(f"{target.__qualname__}: {name}")
        if inspect.isroutine(target) and not find_field(description, "Return type"):
            omissions.append(f"{target.__qualname__}: return type")
    assert omissions == []
