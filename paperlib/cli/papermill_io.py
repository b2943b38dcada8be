"""Lets any papermill, the stock command included, read a percent script and never overwrite one.

papermill loads this module through the `papermill.io` entry point. Do not import it directly.
"""

import os

import nbformat
from papermill.exceptions import PapermillException
from papermill.iorw import LocalHandler, papermill_io

from paperlib.cli.chapters import is_percent_script, read_percent_script


class PercentScriptHandler(LocalHandler):  # type: ignore[misc]
    def read(self, path: str) -> str:
        if is_percent_script(self._resolve_path(path)):
            return str(nbformat.writes(read_percent_script(self._resolve_path(path))))
        return str(super().read(path))

    def write(self, buf: str, path: str) -> None:
        if is_percent_script(self._resolve_path(path)):
            raise PapermillException(
                f"{path} is a notebook's source and is never overwritten. Name an .ipynb file as "
                "the output, or restore the project's papermill command with `make install`."
            )
        super().write(buf, path)

    def _resolve_path(self, path: str) -> str:
        return os.path.join(self._cwd or "", path)


HANDLER = PercentScriptHandler()
# Entry points match by path prefix, which cannot cover every spelling of a path. A path with no
# match goes to the last handler named "local", and only the private list can add one there.
papermill_io._handlers.append(("local", HANDLER))
