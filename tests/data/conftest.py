import pytest

from paperlib.data.directory import DataDirectory
from tests.support.archives import ArchiveServer


@pytest.fixture
def open_data(tmp_path):
    """Return a function that opens the same data directory with nothing memoised."""
    return lambda: DataDirectory(tmp_path / "data", tmp_path / "digests")


@pytest.fixture
def data(open_data):
    return open_data()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda _: None)  # the delay between retries
    with ArchiveServer(tmp_path / "server") as server:
        yield server
