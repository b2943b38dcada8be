"""The public URL of the project's repository."""

import re
import shutil
import subprocess
from pathlib import Path

from paperlib.errors import PaperlibError

# Hosting services use the SSH user `git`. With another user, the path is a directory on the host.
_HOST = r"(?P<host>(?:[\w-]+\.)+[A-Za-z][\w-]*)"
_PATH = r"(?P<path>\w[\w./-]*?)(?:\.git)?/?(?:[?#].*)?"
REMOTE_PATTERNS = (
    rf"https?://(?:[^/]*@)?{_HOST}(?P<port>:\d+)?/{_PATH}",
    rf"(?:ssh://git@|git://){_HOST}(?::\d+)?/{_PATH}",
    rf"git@{_HOST}:{_PATH}",
)


def find_repository_url(configured_url: str | None, project_directory: Path) -> str | None:
    """Return `configured_url`, or else the URL of the remote `origin`, without credentials."""
    if configured_url:
        url = convert_remote_to_url(configured_url)
        if not url:
            raise PaperlibError(
                "repository.url in _config.yml is not a repository's URL. Make it "
                "https://HOST/OWNER/NAME, or leave it empty to use the git remote."
            )
        return url
    # Without this check git would report the remote of any enclosing repository.
    if not (project_directory / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "-C", str(project_directory), "config", "--get", "remote.origin.url"]
    return convert_remote_to_url(subprocess.run(command, capture_output=True, text=True).stdout)


def convert_remote_to_url(remote: str) -> str | None:
    """Return the HTTPS URL of a git remote, or None if the remote is a local path."""
    for pattern in REMOTE_PATTERNS:
        match = re.fullmatch(pattern, remote.strip())
        if match:
            return f"https://{match['host']}{match.groupdict().get('port') or ''}/{match['path']}"
    return None
