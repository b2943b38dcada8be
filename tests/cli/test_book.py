"""The book builder, on a project of two minimal chapters. browser_tests/ checks the real book."""

import shutil

import nbformat
import pytest
import yaml

from paperlib.cli import book
from paperlib.errors import PaperlibError
from paperlib.paths import PROJECT, get_store_directory
from tests.support.commands import MINIMAL_CHAPTER

FRONT_PAGE = f"""{MINIMAL_CHAPTER}
# %% [markdown]
# Clone REPOSITORY_URL, and read [the chapter](imagenet_shift.ipynb).

# %% tags=["headline"]
print("The answer is", 6 * 7)

# %%
import sys

from paperlib.paths import get_store_directory

print("stored in", get_store_directory())
_ = sys.stderr.write("a progress" + " message")
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    directory = tmp_path / "project"
    for name in ("book", "notebooks"):
        (directory / name).mkdir(parents=True)
    settings = yaml.safe_load((PROJECT / "_config.yml").read_bytes())
    settings["repository"]["url"] = "https://user:secret@example.org/owner/name.git"
    (directory / "_config.yml").write_text(yaml.safe_dump(settings))
    for name in ("references.bib", "search_scorer.js"):
        shutil.copy(PROJECT / "book" / name, directory / "book")
    parts = [{"caption": "Chapters", "chapters": [{"file": "imagenet_shift"}]}]
    contents = {"format": "jb-book", "root": "index", "parts": parts}
    (directory / "book/_toc.yml").write_text(yaml.safe_dump(contents))
    (directory / "notebooks/index.py").write_text(FRONT_PAGE)
    (directory / "notebooks/imagenet_shift.py").write_text(MINIMAL_CHAPTER)
    monkeypatch.setattr(book, "RESULTS_COMMAND", "print('table,model')")
    return directory


@pytest.fixture
def previous_site(tmp_path):
    directory = tmp_path / "site"
    directory.mkdir()
    for name in ("index.html", "imagenet_shift.html", "CNAME"):
        (directory / name).write_text("previous")
    return directory


def read_site(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if path.suffix != ".lock"}


@pytest.mark.parametrize("prune", [False, True])
def test_a_build_replaces_the_previous_site_and_leaks_nothing(project, previous_site, prune):
    index_path = book.build_book(previous_site, prune, project)
    page = index_path.read_text()
    assert "compute is False" in page
    assert 'href="https://example.org/owner/name"' in page
    assert "stored in $PAPERLIB_STORE" in page
    assert (previous_site / "CNAME").exists() != prune
    download_path = previous_site / "_sources/index.ipynb"
    assert page.index("The answer is 42") < page.index("compute is False")
    download = nbformat.read(download_path, as_version=4)
    assert download.cells[-2].source.startswith('print("The answer')
    for text in (page, download_path.read_text()):
        for leak in ("secret", "REPOSITORY_URL", "progress message", str(get_store_directory())):
            assert leak not in text


@pytest.mark.parametrize(
    ("cell", "expected_message"),
    [
        ("# %%\n1 / 0", "Chapter imagenet_shift failed.* ZeroDivisionError"),
        ("# %%\nraise SystemExit(0)", "Chapter imagenet_shift failed.* exited"),
        ("# %% [markdown]\n# [A link](absent.md)", "Jupyter Book reported"),
    ],
)
def test_a_failed_build_keeps_the_previous_site(project, previous_site, cell, expected_message):
    (project / "notebooks/imagenet_shift.py").write_text(f"{MINIMAL_CHAPTER}\n{cell}\n")
    expected = read_site(previous_site)
    with pytest.raises(PaperlibError, match=expected_message):
        book.build_book(previous_site, True, project)
    assert read_site(previous_site) == expected


def test_a_directory_with_other_files_is_refused(project, previous_site):
    (previous_site / "imagenet_shift.html").unlink()
    with pytest.raises(PaperlibError, match="has other files"):
        book.build_book(previous_site, False, project)
    assert read_site(previous_site) == {"index.html": "previous", "CNAME": "previous"}
