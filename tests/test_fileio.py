import os
import subprocess
import sys

import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from paperlib.fileio import escape_csv_formula, format_csv, hash_files, unescape_csv_formula


def test_atomic_write_keeps_the_previous_file_when_the_process_is_killed(tmp_path):
    target = tmp_path / "record.npz"
    target.write_bytes(b"good")
    script = (
        "import os, pathlib, sys; from paperlib.fileio import atomic_write\n"
        "with atomic_write(pathlib.Path(sys.argv[1])) as file:\n"
        "    file.write(b'ha'); file.flush(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, target]).returncode == -9
    assert target.read_bytes() == b"good"


def test_hash_files_detects_a_change_that_keeps_size_and_mtime(tmp_path):
    path = tmp_path / "image"
    path.write_bytes(b"black")
    digest, status = hash_files({"a": path}, tmp_path / "cache"), path.stat()
    path.write_bytes(b"white")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert hash_files({"a": path}, tmp_path / "cache") != digest


def test_hash_files_works_without_a_writable_cache(tmp_path):
    path = tmp_path / "image"
    path.write_bytes(b"black")
    assert hash_files({"a": path}, path / "cache") == hash_files({"a": path}, tmp_path / "cache")


def test_format_csv_escapes_formulas_but_not_negative_numbers():
    frame = pd.DataFrame({"name": ["=SUM(A1)", "cat"], "value": [-1.5, 2.0]})
    assert format_csv(frame) == "name,value\n'=SUM(A1),-1.5\ncat,2.0\n"


@settings(derandomize=True, deadline=None)
@given(st.text("'=+-@a\t", max_size=5))
def test_formula_escaping_is_invertible(text):
    escaped = escape_csv_formula(text)
    assert not escaped.startswith(("=", "+", "-", "@", "\t"))
    assert unescape_csv_formula(escaped) == text
