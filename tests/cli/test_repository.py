import subprocess

import pytest

from paperlib.cli.repository import convert_remote_to_url, find_repository_url
from paperlib.errors import PaperlibError

URL = "https://example.org/owner/name"


@pytest.mark.parametrize(
    "remote",
    [
        URL,
        f"{URL}.git\n",
        f"{URL}/",
        f"{URL}.git?token=secret",
        "https://user:secret@example.org/owner/name.git",
        "https://user:se@cret@example.org/owner/name",
        "git@example.org:owner/name.git",
        "ssh://git@example.org:2222/owner/name.git",
    ],
)
def test_a_remote_becomes_an_https_url_without_credentials(remote):
    assert convert_remote_to_url(remote) == URL


@pytest.mark.parametrize(
    "remote",
    [
        "",
        "/home/user/name.git",
        "../name",
        "file:///home/user/name",
        r"C:\Users\user\name",
        "user@example.org:/home/user/name.git",
        "user@example.org:~/name.git",
        "ssh://user@example.org/home/user/name.git",
        "http://localhost:3000/owner/name",
        "http://127.0.0.1:3000/owner/name",
        "https://user:se/cret@example.org/owner/name",
        'https://example.org/"><script>',
    ],
)
def test_a_local_or_malformed_remote_has_no_url(remote):
    assert convert_remote_to_url(remote) is None


def test_the_setting_takes_precedence_over_the_remote(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    assert find_repository_url("", tmp_path) is None
    remote = "https://user:secret@example.org/owner/name.git"
    subprocess.run(["git", "-C", tmp_path, "remote", "add", "origin", remote], check=True)
    assert find_repository_url("", tmp_path) == URL
    assert find_repository_url(f"{URL}2", tmp_path) == f"{URL}2"
    with pytest.raises(PaperlibError, match=r"repository\.url"):
        find_repository_url("/home/user/name", tmp_path)
    (tmp_path / "site-packages").mkdir()
    assert find_repository_url("", tmp_path / "site-packages") is None
