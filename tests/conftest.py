import os
import shutil
from pathlib import Path

import pytest

from paperlib.errors import warn_once
from paperlib.paths import PROJECT


@pytest.fixture(autouse=True)
def isolate_user_directories(tmp_path, monkeypatch):
    """No test reads or modifies the user's data and store, or sees another test's warnings."""
    monkeypatch.setenv("PAPERLIB_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("PAPERLIB_STORE", str(tmp_path / "store"))
    warn_once.cache_clear()


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("PAPERLIB_TEST_DATA") or PROJECT.parent / "shared" / "data")
    if not directory.is_dir():
        pytest.skip("PAPERLIB_TEST_DATA does not name a directory of real images")
    return directory


@pytest.fixture
def no_weights(monkeypatch):
    """Hide the cached pretrained weights, which would make a synthetic record stale."""
    monkeypatch.setattr("paperlib.data.directory.DataDirectory.find_weights", lambda *_: None)


@pytest.fixture(scope="session")
def smoke_data(tmp_path_factory):
    """A data directory with the smoke scale's images and weights. Do not modify it."""
    from paperlib.catalog.smoke import SMOKE_CATALOG
    from paperlib.jobs import prepare_smoke_data
    from paperlib.store.store import Store

    directory = tmp_path_factory.mktemp("smoke")
    prepare_smoke_data(Store(directory, directory / "data", SMOKE_CATALOG))
    return directory / "data"


@pytest.fixture
def smoke_directory(smoke_data, tmp_path):
    """This test's smoke store, with a private copy of `smoke_data` in `data/`."""
    shutil.copytree(smoke_data, tmp_path / "store/smoke/data")
    return tmp_path / "store/smoke"
