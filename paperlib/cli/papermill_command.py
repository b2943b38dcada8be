"""The `papermill` command: stock papermill, with defaults and short errors for a chapter."""

import base64
import binascii
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import yaml
from tqdm import tqdm

from paperlib.cli.chapters import is_chapter
from paperlib.errors import PaperlibError, UnknownChoiceError
from paperlib.paths import NOTEBOOKS, PARAMS, PROJECT

RUNS_DIRECTORY = Path("_build/runs")


def main() -> None:
    if sys.stdin is None:  # papermill's command cannot be imported with a closed descriptor 0
        os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)
    # jsonschema would spend over a second on this optional parser, for a format no notebook has.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    from papermill.cli import papermill

    papermill.callback = partial(_dispatch_notebook, papermill.callback)
    papermill()


def _dispatch_notebook(run_stock: Callable[..., None], **options: Any) -> None:
    from papermill.exceptions import PapermillException

    source_path = _resolve_project_path(options["notebook_path"] or "")
    if not is_chapter(source_path):
        _reject_unknown_chapter(Path(source_path))
        run_stock(**options)
        return
    try:
        _run_chapter(run_stock, options | {"notebook_path": source_path})
    except KeyboardInterrupt:
        click.echo("\nInterrupted. The same command resumes from the last checkpoint.", err=True)
        sys.exit(128 + signal.SIGINT)
    except (PaperlibError, PapermillException, OSError, UnicodeError, binascii.Error) as error:
        raise click.ClickException(str(error)) from None


def _run_chapter(run_stock: Callable[..., None], options: dict[str, Any]) -> None:
    from papermill.exceptions import PapermillExecutionError

    from paperlib.cli.engine import ENGINE_NAME, ChapterEngine

    warnings.filterwarnings("ignore", "The specified file .* does not end in one of")
    parameters_yaml = yaml.safe_dump(_load_yaml_parameters(options))
    output_path = options["output_path"] or _create_output_path(options)
    options |= {"parameters_base64": (), "parameters_file": (), "output_path": output_path}
    options["parameters_yaml"] = (parameters_yaml,)
    options["engine"] = options["engine"] or ENGINE_NAME
    if not options["log_output"]:
        options["stdout_file"] = options["stdout_file"] or TerminalStream()
        options["stderr_file"] = options["stderr_file"] or TerminalStream()
    if options["progress_bar"] is None and output_path != "-":
        options["progress_bar"] = not options["log_output"]
    logging.getLogger("papermill.translators").setLevel(logging.ERROR)  # it asks for Black
    try:
        run_stock(**options)
    except PapermillExecutionError as error:
        raise PaperlibError(
            f"{error.ename}: {error.evalue}\n"
            f"The notebook up to that cell is in {ChapterEngine.output_path or output_path}"
        ) from None
    if output_path != "-" and not options["prepare_only"]:
        click.echo(f"Executed notebook: {ChapterEngine.output_path or output_path}")


def _load_yaml_parameters(options: dict[str, Any]) -> dict[str, Any]:
    """Merge the -b, -f and -y options, in papermill's order of precedence."""
    from papermill.iorw import NoDatesSafeLoader, papermill_io

    documents: list[tuple[str, str | bytes]] = []
    for text in options["parameters_base64"]:
        documents.append(("option -b", base64.b64decode(text)))
    for path in map(_resolve_project_path, options["parameters_file"]):
        # Given bytes, PyYAML decodes UTF-8 and UTF-16 by their byte order mark.
        is_file = Path(path).is_file()
        documents.append((path, Path(path).read_bytes() if is_file else papermill_io.read(path)))
    for text in options["parameters_yaml"]:
        documents.append(("option -y", text))

    parameters: dict[str, Any] = {}
    for source_name, document in documents:
        try:
            mapping = yaml.load(document, NoDatesSafeLoader)
        except yaml.YAMLError as error:
            cause = " ".join(str(error).split())
            raise PaperlibError(f"{source_name} is not valid YAML in UTF-8: {cause}") from None
        if not isinstance(mapping, dict | None):
            raise PaperlibError(
                f"{source_name} is not a mapping of parameters. Write one `name: value` on each "
                "line, with a space after the colon."
            )
        parameters.update({str(name): value for name, value in (mapping or {}).items()})
    return parameters


def _resolve_project_path(path: str) -> str:
    """Outside a clone, `notebooks/` and `params/` mean the directories installed with paperlib."""
    is_project_path = PROJECT / Path(path).parent in (NOTEBOOKS, PARAMS, PARAMS / "finetune")
    if is_project_path and not Path(path).exists() and (PROJECT / path).is_file():
        return str(PROJECT / path)
    return path


def _reject_unknown_chapter(source_path: Path) -> None:
    """With piped stdin, stock papermill would wait for a notebook to write to `source_path`."""
    if source_path.suffix != ".py" or source_path.exists():
        return
    directory = source_path.parent if source_path.parent.exists() else PROJECT / source_path.parent
    paths = sorted(filter(is_chapter, directory.glob("*.py")))
    if paths:
        names = [str(source_path.with_name(path.name)) for path in paths]
        raise click.ClickException(str(UnknownChoiceError("chapter", str(source_path), names)))


def _create_output_path(options: dict[str, Any]) -> str:
    """Name the output after the parameters, so that runs of different models keep theirs."""
    parts = [Path(path).stem for path in (options["notebook_path"], *options["parameters_file"])]
    for name, value in options["parameters"] + options["parameters_raw"]:
        parts.append(f"{name}={value}")
    RUNS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[^\w=.,-]", "_", "-".join(parts))
    stem = stem.encode()[:200].decode(errors="ignore")  # file names are limited in bytes
    return str(RUNS_DIRECTORY / f"{stem}.ipynb")


class TerminalStream:
    """Writes the kernel's messages and progress bars to stderr, around papermill's progress bar."""

    def write(self, text: str) -> None:
        if text.endswith("\n") and not text.startswith("\r"):
            tqdm.write(text, file=sys.stderr, end="")
        else:
            sys.stderr.write(text)

    def flush(self) -> None:
        sys.stderr.flush()
