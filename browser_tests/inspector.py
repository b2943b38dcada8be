"""Serving a directory on loopback, and finding the faults of its pages without a network."""

import re
from contextlib import contextmanager
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup
from PIL import Image

PHONE_WIDTH, TABLET_WIDTH, LAPTOP_WIDTH = 390, 820, 1280
MIN_ALT_TEXT_WORD_COUNT = 5  # Sphinx falls back on the file name
MIN_TEXT_SIZE = 10  # CSS pixels


class SilentRequestHandler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass


@contextmanager
def serve_directory(directory):
    """Yield the base URL of `directory`."""
    handler = partial(SilentRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def parse_page(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


@cache
def list_anchors(path):
    return {element["id"] for element in parse_page(path).select("[id]")}


def compute_text_size(path, displayed_width):
    """Return the smallest font size of a figure in CSS pixels, or 0 if its PNG does not say."""
    with Image.open(path) as image:
        if "MinimumFontSize" not in image.info:
            return 0
        width_in_points = 72 * image.width / image.info["dpi"][0]
        return float(image.info["MinimumFontSize"]) * displayed_width / width_in_points


class PageInspector:
    def __init__(self, browser, directory, base_url):
        self.directory, self.base_url = directory, base_url
        self.console_errors, self.external_requests = [], []
        self.page = browser.new_page()
        self.page.add_init_script(path=Path(__file__).with_name("checks.js"))
        self.page.on("pageerror", lambda error: self.console_errors.append(str(error)))
        self.page.on("console", self._record_console_error)
        self.page.context.route(re.compile(f"^(?!{re.escape(base_url)})"), self._block_request)

    def open_page(self, name, width):
        self.page.goto("about:blank")  # so that the previous page adds no more errors
        self.console_errors, self.external_requests = [], []
        self.page.set_viewport_size({"width": width, "height": 850})
        self.page.goto(self.base_url + name)

    def find_faults(self, name):
        """Return the page's faults by the name of their check. Checks that pass are omitted."""
        self.open_page(name, LAPTOP_WIDTH)
        self.page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        links = self.page.evaluate("[...document.querySelectorAll('a[href]')].map(a => a.href)")
        faults = {
            "link": list(filter(self._is_broken_link, links)),
            "image": self._run_check("listBrokenImages"),
            "formula": self._run_check("listUnrenderedFormulas"),
            "clipped table": self._run_check("listClippedTables"),
            "alt text": [
                url
                for url, alt_text, _ in self._run_check("measureFigures")
                if len(alt_text.split()) < MIN_ALT_TEXT_WORD_COUNT
            ],
        }
        for width in (LAPTOP_WIDTH, TABLET_WIDTH, PHONE_WIDTH):
            self.page.set_viewport_size({"width": width, "height": 850})
            for check, details in self._find_layout_faults().items():
                faults.setdefault(check, []).extend(f"at {width} px: {text}" for text in details)
        faults["console"] = self.console_errors
        faults["external request"] = sorted(set(self.external_requests))
        return {check: details for check, details in faults.items() if details}

    def search_pages(self, query):
        """Type `query` into the front page's search, and return the listed pages in order."""
        self.open_page("index.html", LAPTOP_WIDTH)
        self.page.locator(".search-button__button:visible").first.click()
        search_box = self.page.locator("input[name=q]:visible").first
        search_box.fill(query)
        search_box.press("Enter")
        self.page.wait_for_url("**/search.html*")
        self.page.locator(".search-summary", has_text=re.compile("finished|not match")).wait_for()
        links = self.page.locator("#search-results li > a").all()
        names = [urlsplit(link.get_attribute("href")).path for link in links]
        return list(dict.fromkeys(name.removesuffix(".html") for name in names))

    def download_notebook(self, chapter):
        """Return the notebook that the chapter's download button serves, or None."""
        page = parse_page(self.directory / f"{chapter}.html")
        link = page.select_one(f".dropdown-download-buttons a[href$='/{chapter}.ipynb']")
        if not link:
            return None
        response = self.page.request.get(self.base_url + link["href"])
        return response.text() if response.ok else None

    def _run_check(self, name):
        return self.page.evaluate(f"checks.{name}()")

    def _find_layout_faults(self):
        small_text = []
        for url, alt_text, width in self._run_check("measureFigures"):
            size = compute_text_size(self._resolve_url(url), width)
            if size < MIN_TEXT_SIZE:
                small_text.append(f"{size:.1f} px in {alt_text}")
        return {
            "horizontal scroll": self._run_check("listOverflow"),
            "figure size": self._run_check("listMisshapenFigures"),
            "figure text": small_text,
            "table labels": self._run_check("listTablesWithoutLabels"),
        }

    def _record_console_error(self, message):
        if message.type == "error":
            self.console_errors.append(f"{message.text} {message.location['url']}")

    def _block_request(self, route):
        self.external_requests.append(route.request.url)
        route.abort()

    def _resolve_url(self, url):
        return self.directory / unquote(urlsplit(url).path).lstrip("/")

    def _is_broken_link(self, url):
        """Links to other sites are not followed."""
        if not url.startswith(self.base_url):
            return False
        path, anchor = self._resolve_url(url), unquote(urlsplit(url).fragment)
        return not path.is_file() or bool(anchor and anchor not in list_anchors(path))
