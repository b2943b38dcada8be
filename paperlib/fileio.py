"""Atomic writes, content digests and CSV escaping."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from filelock import FileLock

if TYPE_CHECKING:
    import pandas as pd

FORMULA_PATTERN = r"[=+\-@\t\r]"


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is complete and, if `durable`, synced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_staging_directory(target: Path) -> Iterator[Path]:
    """Yield an empty directory next to `target`, under a lock, and delete it afterwards."""
    staging_directory = target.with_name(f".{target.name}.unfinished")
    with FileLock(target.with_name(f".{target.name}.lock")):
        shutil.rmtree(staging_directory, ignore_errors=True)  # left by a terminated process
        staging_directory.mkdir()
        try:
            yield staging_directory
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def remove_temporary_files(directory: Path) -> None:
    """Delete the files of interrupted atomic writes. No other process may write to `directory`."""
    for path in directory.glob(".*.tmp"):
        path.unlink()


def hash_value(value: object) -> str:
    """Return the SHA-256 of `value` as JSON with sorted keys. Stored paths depend on it."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_file_cached(path: Path) -> str:
    """Return `hash_file(path)`, reading an unmodified file once per process."""
    return _hash_file_in_state(path, get_file_state(path))


@lru_cache(maxsize=1 << 17)
def _hash_file_in_state(path: Path, _state: tuple[int, ...]) -> str:
    return hash_file(path)


def hash_files(files: Mapping[str, Path], cache_directory: Path) -> str:
    """Return one SHA-256 over the names and contents of `files`."""

    def compute_digest() -> str:
        return hash_value({name: hash_file_cached(path) for name, path in files.items()})

    return cache_by_file_state(files, cache_directory, compute_digest, "contents")


def get_file_state(path: Path) -> tuple[int, ...]:
    """Return a value that changes with any write: ctime moves even if size and mtime do not."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cache_by_file_state(
    files: Mapping[str, Path], cache_directory: Path, compute: Callable[[], str], cache_key: str
) -> str:
    """Return `compute()`, which is called again only after one of `files` has been modified.

    The cache is optional: if it cannot be written, the value is still returned.
    """
    states = {name: get_file_state(path) for name, path in files.items()}
    path = cache_directory / hash_value([cache_key, states])
    if path.exists():
        return path.read_text()
    value = compute()
    with suppress(OSError), atomic_write(path) as file:
        file.write(value.encode())
    return value


def escape_csv_formula(text: str) -> str:
    """Prefix text that a spreadsheet would evaluate as a formula with an apostrophe."""
    return f"'{text}" if re.match(f"'*{FORMULA_PATTERN}", text) else text


def unescape_csv_formula(text: str) -> str:
    """Invert `escape_csv_formula`."""
    return text[1:] if re.match(f"'+{FORMULA_PATTERN}", text) else text


def format_csv(frame: "pd.DataFrame") -> str:
    """Return `frame` as CSV without its index, with any formula in a text cell escaped."""
    escaped = frame.map(lambda cell: escape_csv_formula(cell) if isinstance(cell, str) else cell)
    return escaped.to_csv(index=False, lineterminator="\n")
