"""Downloading, verifying and extracting published files."""

import errno
import hashlib
import os
import tarfile
from pathlib import Path

from filelock import FileLock
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from paperlib.catalog.datasets import Archive
from paperlib.errors import MissingInputError

USER_AGENT = "paperlib (dataset download)"  # Zenodo rejects the HTTP clients' default agents
MAX_SERVER_ERROR_ATTEMPTS = 4


class ChecksumError(ValueError):
    """A file's content does not match its published checksum."""


def get_archive_path(archive: Archive, directory: Path) -> Path:
    """Return the path of `archive` in `directory`."""
    return directory / archive.url.rpartition("/")[2]


def has_checksum(path: Path, checksum: str) -> bool:
    """Return whether `path` exists and matches `<algorithm>:<hex digest, or its first digits>`."""
    if not path.exists():
        return False
    algorithm, _, expected = checksum.partition(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest().startswith(expected)


def download_archive(archive: Archive, target: Path) -> None:
    """Download `archive` to `target`, which appears or is replaced only after verification.

    An interrupted download leaves `.<name>.partial` beside `target`, and the next call resumes it.
    """
    assert archive.checksum, f"{archive.url} has no checksum"
    partial_path = target.with_name(f".{target.name}.partial")
    try:
        with FileLock(target.with_name(f".{target.name}.lock")):
            if has_checksum(target, archive.checksum):
                return
            if not has_checksum(partial_path, archive.checksum):
                _complete_download(archive.url, archive.checksum, partial_path)
            partial_path.replace(target)
    except Exception as error:  # the HTTP client's exceptions have no narrower base class
        raise MissingInputError(
            f"The download failed ({describe_error(error)}). Run the command again, or get "
            f"{archive.url} and save it as {target}."
        ) from error


def extract_archive(path: Path, output_directory: Path) -> None:
    """Extract a tar file, compressed or not. No member or link may leave `output_directory`."""
    with tarfile.open(path) as tar:
        tar.extractall(output_directory, filter="data")


def describe_error(error: BaseException) -> str:
    """Return the cause of `error` in a few words. HTTP clients' messages have several lines."""
    if isinstance(error, ChecksumError):
        return "its checksum is wrong"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the disk is full: free some space first"
    if status_code := _get_status_code(error):
        return f"HTTP status {status_code}"
    return getattr(error, "strerror", None) or type(error).__name__


def _get_status_code(error: BaseException) -> int:
    return int(getattr(getattr(error, "response", None), "status_code", 0))


def _complete_download(url: str, checksum: str, partial_path: Path) -> None:
    try:
        _append_remaining_bytes(url, partial_path)
    except Exception as error:
        if _get_status_code(error) != 416:  # the partial file is as long as the remote one
            raise
    if not has_checksum(partial_path, checksum):
        partial_path.unlink()
        raise ChecksumError(url)


@retry(
    retry=retry_if_exception(lambda error: _get_status_code(error) >= 500),
    stop=stop_after_attempt(MAX_SERVER_ERROR_ATTEMPTS),
    wait=wait_exponential(),
    reraise=True,
)
def _append_remaining_bytes(url: str, path: Path) -> None:
    # It retries broken connections with Range requests, but not server errors. It sends no token.
    from huggingface_hub.file_download import http_get

    with path.open("ab") as file:
        headers = {"User-Agent": USER_AGENT, "Accept-Encoding": "identity"}
        http_get(url, file, resume_size=file.tell(), headers=headers, displayed_filename=url)
        file.flush()
        os.fsync(file.fileno())
