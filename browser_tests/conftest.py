"""Tests of the built book, which `make browser` builds from the shipped records alone."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from browser_tests.inspector import PageInspector, serve_directory
from paperlib.paths import BUILD

# A GitHub runner may have Chrome instead.
BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER_PATH = next(filter(None, map(shutil.which, BROWSER_NAMES)), None)


def pytest_addoption(parser):
    parser.addoption("--site", type=Path, default=BUILD / "html", help="the built book")


def pytest_configure(config):
    if not BROWSER_PATH:
        raise pytest.UsageError("Chromium is not on the PATH. On Debian: apt install chromium")
    if not (config.getoption("site") / "index.html").exists():
        raise pytest.UsageError(f"No book is in {config.getoption('site')}. Run `make browser`.")


@pytest.fixture(scope="session")
def site(pytestconfig):
    return pytestconfig.getoption("site").resolve()


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER_PATH)


@pytest.fixture(scope="session")
def inspector(browser, site):
    with serve_directory(site) as base_url:
        yield PageInspector(browser, site, base_url)
