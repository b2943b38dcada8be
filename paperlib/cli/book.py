"""Executing the chapters on the stored records, and compiling them into the book."""

import base64
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path

import nbformat
import papermill
import yaml
from nbformat import NotebookNode

from paperlib.cli.chapters import list_book_notebooks, list_parameter_names, read_percent_script
from paperlib.cli.engine import ENGINE_NAME
from paperlib.cli.repository import find_repository_url
from paperlib.errors import PaperlibError
from paperlib.fileio import create_staging_directory
from paperlib.paths import PROJECT, get_data_directory, get_store_directory

BOOK_PARAMETERS = {"scale": "quick", "compute": False, "report": "none"}
PARAMETERS_COMMENT = "# The book was built with these values. Delete this cell to use those above."
URL_PLACEHOLDER = "REPOSITORY_URL"
HEADLINE_FIGURE = "headline.png"  # the first figure of the front page; the README shows a copy
BOOK_MARKER_PAGE = "imagenet_shift.html"  # identifies a directory that holds an earlier build
DOWNLOADS = "_build/downloads"  # in the source directory: the notebooks with cells in run order
MAX_WORKER_COUNT = 4
RESULTS_COMMAND = "from paperlib.cli.main import main; main(['results'])"
COMPILE_COMMAND = (
    "import sys; sys.modules['rfc3987_syntax'] = None;"  # see papermill_command.main
    "from jupyter_book.cli.main import main; main()"
)


def build_book(output_directory: Path, prune: bool = False, project: Path = PROJECT) -> Path:
    """Build the book, and return the path of its front page.

    An earlier build in `output_directory` is replaced only after the new one is complete. Its other
    files are deleted if `prune`, and otherwise kept.
    """
    output_directory = output_directory.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    has_files = any(output_directory.glob("[!.]*"))
    if has_files and not prune and not (output_directory / BOOK_MARKER_PAGE).exists():
        raise PaperlibError(
            f"{output_directory} has other files, which the book's could overwrite. Name a new or "
            "empty directory."
        )
    with create_staging_directory(output_directory / "book") as source_directory:
        _write_sources(project, source_directory)
        site_directory = _compile_sources(source_directory)
        _move_site(site_directory, output_directory, prune)
    return output_directory / "index.html"


def _write_sources(project: Path, source_directory: Path) -> None:
    settings = yaml.safe_load((project / "_config.yml").read_bytes())
    url = find_repository_url(settings["repository"]["url"], project)
    settings["repository"]["url"] = url or ""
    if url:
        link = {"name": "Source code", "url": url, "icon": "fa-solid fa-code-branch"}
        settings["sphinx"]["config"]["html_theme_options"]["icon_links"] = [link]
    shutil.copytree(project / "book", source_directory, dirs_exist_ok=True)
    (source_directory / "_config.yml").write_text(yaml.safe_dump(settings))

    (source_directory / DOWNLOADS).mkdir(parents=True)
    _execute_chapters(list_book_notebooks(project), source_directory)
    if url:
        for path in [*source_directory.glob("*.md"), *source_directory.rglob("*.ipynb")]:
            path.write_bytes(path.read_bytes().replace(URL_PLACEHOLDER.encode(), url.encode()))


def _execute_chapters(paths: list[Path], source_directory: Path) -> None:
    """Write each executed chapter and results.csv. The threads only wait for subprocesses."""
    logging.getLogger("papermill.translators").setLevel(logging.ERROR)  # it asks for Black
    variables = {
        "PAPERLIB_DATA": str(get_data_directory()),  # absolute, since the kernels start elsewhere
        "PAPERLIB_STORE": str(get_store_directory()),
        "PAPERLIB_STATISTICS_CACHE": str(source_directory / "_build" / "statistics"),
        # Processes that each start a thread for every core slow each other to half speed.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    worker_count = min(MAX_WORKER_COUNT, os.cpu_count() or 1)
    with _set_environment(variables), ThreadPoolExecutor(worker_count) as pool:
        futures = [pool.submit(_write_results, source_directory / "results.csv")]
        futures += [pool.submit(_execute_chapter, path, source_directory) for path in paths]
        try:
            for future in as_completed(futures):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def _set_environment(variables: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous)


def _write_results(path: Path) -> None:
    with path.open("wb") as file:
        process = subprocess.run([sys.executable, "-P", "-c", RESULTS_COMMAND], stdout=file)
    if process.returncode:
        raise PaperlibError("`paperlib results` failed, so the book was not changed.")


def _execute_chapter(path: Path, source_directory: Path) -> None:
    print(f"Executing {path.stem}", file=sys.stderr)
    notebook = read_percent_script(path)
    try:
        names = list_parameter_names(notebook)
        notebook = papermill.execute_notebook(
            notebook,
            None,
            {name: value for name, value in BOOK_PARAMETERS.items() if name in names},
            engine_name=ENGINE_NAME,
            progress_bar=False,
            stderr_file=sys.stderr,
            resources={"metadata": {"path": str(source_directory / "_build")}},  # the kernel's cwd
        )
    except (papermill.PapermillExecutionError, PaperlibError, SyntaxError) as error:
        cause = str(error)
        if isinstance(error, papermill.PapermillExecutionError):
            cause = f"cell {error.exec_count} raised {error.ename}: {error.evalue}"
        raise PaperlibError(
            f"Chapter {path.stem} failed, so the book was not changed: {cause}\n"
            f"For the traceback, run `papermill notebooks/{path.name}` and open its output."
        ) from None
    _prepare_for_publication(notebook)
    nbformat.write(notebook, source_directory / DOWNLOADS / f"{path.stem}.ipynb")
    _move_headline(notebook)
    nbformat.write(notebook, source_directory / f"{path.stem}.ipynb")


def _move_headline(notebook: NotebookNode) -> None:
    """Show the output of each cell tagged `headline` directly below the chapter's title."""
    first_cell, *cells = notebook.cells
    headlines = [cell for cell in cells if "headline" in cell.metadata.tags]
    for cell in headlines:
        cell.metadata.tags = ["remove-input"]
        cells.remove(cell)
    title, _, first_cell.source = first_cell.source.partition("\n")
    notebook.cells = [nbformat.v4.new_markdown_cell(title), *headlines, first_cell, *cells]


def _prepare_for_publication(notebook: NotebookNode) -> None:
    """Remove progress messages and local paths, which the downloadable notebook would carry."""
    for key in ("papermill", "jupytext"):
        notebook.metadata.pop(key, None)
    for cell in notebook.cells:
        for key in ("papermill", "execution"):
            cell.metadata.pop(key, None)
        if cell.cell_type != "code":
            cell.source = cell.source.replace("](../book/", "](")
            continue
        if "injected-parameters" in cell.metadata.tags:
            cell.metadata.tags.append("remove-cell")
            cell.source = cell.source.replace("# Parameters", PARAMETERS_COMMENT, 1)
        log_streams = ("stderr", "stdout") if "run_jobs(" in cell.source else ("stderr",)
        cell.outputs = [output for output in cell.outputs if output.get("name") not in log_streams]
        for output in cell.outputs:
            if output.output_type == "stream":
                output.text = output.text.replace(str(get_store_directory()), "$PAPERLIB_STORE")
                output.text = output.text.replace(str(get_data_directory()), "$PAPERLIB_DATA")
                output.text = output.text.replace(f"{PROJECT}{os.sep}", "")


def _compile_sources(source_directory: Path) -> Path:
    arguments = ["build", str(source_directory), "--warningiserror", "--keep-going", "-q"]
    command = [sys.executable, "-P", "-c", COMPILE_COMMAND, *arguments]
    process = subprocess.run(command, cwd=source_directory, stdout=subprocess.DEVNULL)
    site_directory = source_directory / "_build" / "html"
    if process.returncode or not (site_directory / "index.html").exists():
        raise PaperlibError(
            "Jupyter Book reported the errors above, so the book was not changed. They name "
            "temporary copies of the files in book/ and notebooks/."
        )
    shutil.copytree(source_directory / DOWNLOADS, site_directory / "_sources", dirs_exist_ok=True)
    for cell in nbformat.read(source_directory / "index.ipynb", as_version=4).cells:
        for output in cell.get("outputs", ()):
            if "image/png" in output.get("data", {}):
                png = base64.b64decode(output.data["image/png"])
                (site_directory / HEADLINE_FIGURE).write_bytes(png)
                return site_directory
    return site_directory


def _move_site(site_directory: Path, output_directory: Path, prune: bool) -> None:
    """Rename each file into place. Unlike a copy, that cannot fail halfway on a full disk."""
    new_paths = set()
    for path in sorted(site_directory.rglob("*")):
        target = output_directory / path.relative_to(site_directory)
        new_paths.add(target)
        if path.is_dir():
            target.mkdir(exist_ok=True)
        else:
            path.replace(target)
    if prune:
        for path in [*output_directory.glob("[!.]*"), *output_directory.glob("[!.]*/**/*")]:
            if path.is_file() and path not in new_paths:
                path.unlink()
