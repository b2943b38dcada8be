"""Retrying and resuming a download from a loopback server."""

import hashlib
import multiprocessing
import threading

import numpy as np
import pytest

from paperlib.catalog.datasets import Archive
from paperlib.data.download import download_archive
from paperlib.errors import MissingInputError

CONTENT = np.random.default_rng(0).bytes(16 * 2**20)
BUFFER_SIZE = 10 * 2**20  # the client writes whole buffers


@pytest.fixture
def archive(server):
    (server.directory / "a.tar").write_bytes(CONTENT)
    return Archive(f"{server.url}/a.tar", checksum=f"md5:{hashlib.md5(CONTENT).hexdigest()}")


@pytest.fixture
def target(tmp_path):
    return tmp_path / "data" / "a.tar"


def list_ranges(server):
    return [headers["Range"] for headers in server.headers]


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_disconnect_at_75_percent_is_resumed(supports_ranges, server, archive, target):
    server.faults["a.tar"], server.supports_ranges = "disconnect_once", supports_ranges
    download_archive(archive, target)
    assert target.read_bytes() == CONTENT
    assert list_ranges(server) == [None, f"bytes={BUFFER_SIZE}-"]


def test_failed_download_is_resumed_by_the_next_call(server, archive, target):
    server.faults["a.tar"] = "disconnect"
    with pytest.raises(MissingInputError, match="Run the command again"):
        download_archive(archive, target)
    assert not target.exists()
    server.faults.clear()
    server.headers.clear()
    download_archive(archive, target)
    assert target.read_bytes() == CONTENT
    assert list_ranges(server) == [f"bytes={BUFFER_SIZE}-"]


def test_terminated_download_is_resumed(server, archive, target):
    server.faults["a.tar"] = "stall"
    partial_path = target.with_name(".a.tar.partial")
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=download_archive, args=(archive, target))
    process.start()
    for _ in range(1200):
        if partial_path.exists() and partial_path.stat().st_size == BUFFER_SIZE:
            break
        threading.Event().wait(0.05)
    process.kill()
    process.join()
    assert not target.exists()
    server.faults.clear()
    download_archive(archive, target)
    assert target.read_bytes() == CONTENT
    assert list_ranges(server)[-1] == f"bytes={BUFFER_SIZE}-"
    assert not partial_path.exists()


def test_server_error_is_retried(server, archive, target):
    server.faults["a.tar"] = "unavailable_once"
    download_archive(archive, target)
    assert target.read_bytes() == CONTENT


@pytest.mark.parametrize("size", [100, len(CONTENT)])
def test_corrupt_partial_file_is_discarded(size, archive, target):
    target.parent.mkdir()
    target.with_name(".a.tar.partial").write_bytes(bytes(size))
    with pytest.raises(MissingInputError, match="checksum is wrong"):
        download_archive(archive, target)
    download_archive(archive, target)
    assert target.read_bytes() == CONTENT


def test_request_has_the_project_user_agent_and_no_token(server, archive, target, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "placeholder")
    download_archive(archive, target)
    (headers,) = server.headers
    assert headers["User-Agent"].startswith("paperlib")
    assert "Authorization" not in headers
