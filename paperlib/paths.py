"""The locations of the data directory, the store and the project's own files."""

import os
from pathlib import Path

from platformdirs import user_data_path

PACKAGE = Path(__file__).resolve().parent
TABLES = PACKAGE / "tables"
SHIPPED = PACKAGE / "shipped"

_WHEEL_PROJECT = PACKAGE / "project"  # where pyproject.toml installs notebooks, params and book
IS_CLONE = not _WHEEL_PROJECT.is_dir()
PROJECT = PACKAGE.parent if IS_CLONE else _WHEEL_PROJECT
NOTEBOOKS = PROJECT / "notebooks"
PARAMS = PROJECT / "params"
BUILD = (PROJECT if IS_CLONE else Path.cwd()) / "_build"


def get_data_directory() -> Path:
    """Return the directory of datasets and manually placed weights: PAPERLIB_DATA."""
    return _get_directory("PAPERLIB_DATA", "data")


def get_store_directory() -> Path:
    """Return the directory of the user's records and runs: PAPERLIB_STORE."""
    return _get_directory("PAPERLIB_STORE", "store")


def _get_directory(variable: str, default_name: str) -> Path:
    default = user_data_path("paperlib", appauthor=False) / default_name
    return Path(os.environ.get(variable) or default).expanduser().resolve()
