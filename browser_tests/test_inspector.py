"""Each check passes a valid page and fails a faulty one."""

import uuid

import pytest
from matplotlib.figure import Figure

from browser_tests.inspector import PageInspector, serve_directory

ALT = 'alt="An empty figure of two inches"'
VALID_PAGE = """<!doctype html><link rel="icon" href="figure.png"><h1 id="top">Valid</h1>
<a href="#top">up</a> <span class="math"><math><mi>x</mi></math></span>
"""
TABLE = """<div style="overflow-x: auto"><table style="width: {width}px">
<thead style="{header}"><tr><th>Model<th>Value</thead>
<tbody><tr><td style="width: 50px; {label}">ViT<td>1</tbody></table></div>"""
STICKY = "position: sticky; left: 0"
DOWNLOAD_BUTTON = '<div class="dropdown-download-buttons"><a href="./{}.ipynb">notebook</a></div>'


@pytest.fixture(scope="module")
def inspector(browser, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    figure = Figure(figsize=(2, 2), dpi=100)
    figure.savefig(directory / "figure.png", metadata={"MinimumFontSize": "9"})
    figure.savefig(directory / "unmarked.png")
    with serve_directory(directory) as base_url:
        yield PageInspector(browser, directory, base_url)


def write_page(inspector, content, name=None):
    """Write a valid page with `content`. The default name is new, so no cache holds it."""
    name = name or f"{uuid.uuid4()}.html"
    (inspector.directory / name).write_text(f"{VALID_PAGE}<article>{content}</article>")
    return name


def test_a_valid_page_has_no_faults(inspector):
    figure = f'<img src="figure.png" {ALT} style="width: 162px">'  # 9 pt becomes 10.1 px
    table = TABLE.format(width=800, header="", label=STICKY)
    assert inspector.find_faults(write_page(inspector, figure + table)) == {}


@pytest.mark.parametrize(
    ("check", "content"),
    [
        ("console", "<script>console.error('logged')</script>"),
        ("console", "<script>throw new Error('thrown')</script>"),
        ("link", '<a href="absent.html">a page</a>'),
        ("link", '<a href="#absent">an anchor</a>'),
        ("formula", r'<span class="math">\(x^2\)</span>'),
        ("formula", r'<span class="math"><math><mi>\unknown</mi></math></span>'),
        ("formula", "<p>$$ x^2 $$</p>"),
        ("alt text", '<img src="figure.png" alt="_images/figure.png">'),
        ("horizontal scroll", '<details><p style="width: 400px">collapsed</p></details>'),
        ("figure size", f'<img src="figure.png" {ALT} style="width: 200px; height: 50px">'),
        ("figure size", f'<img src="figure.png" {ALT} style="width: 200px; min-width: 100%">'),
        ("figure text", f'<img src="figure.png" {ALT} style="width: 158px">'),
        ("figure text", f'<img src="figure.png" {ALT} style="max-width: 30%">'),
        ("figure text", f'<img src="unmarked.png" {ALT}>'),
        ("clipped table", TABLE.format(width=1300, header="", label=STICKY)),
        ("table labels", TABLE.format(width=800, header="", label="")),
        ("table labels", TABLE.format(width=300, header="display: none", label=STICKY)),
    ],
)
def test_a_fault_fails_its_check_and_no_other(inspector, check, content):
    assert inspector.find_faults(write_page(inspector, content)).keys() == {check}


def test_a_missing_image_is_reported(inspector):
    assert "image" in inspector.find_faults(write_page(inspector, f'<img src="absent.png" {ALT}>'))


def test_a_request_to_another_server_is_reported_and_blocked(inspector):
    with serve_directory(inspector.directory) as other_url:
        content = f'<img src="{other_url}figure.png" {ALT}>'
        faults = inspector.find_faults(write_page(inspector, content))
    assert faults["external request"] == faults["image"] == [f"{other_url}figure.png"]


@pytest.mark.parametrize(
    ("content", "chapter", "expected"),
    [
        (DOWNLOAD_BUTTON.format("present"), "present", "{}"),
        (DOWNLOAD_BUTTON.format("absent"), "absent", None),
        ("", "present", None),
    ],
)
def test_a_download_needs_a_link_and_a_file(inspector, content, chapter, expected):
    (inspector.directory / "present.ipynb").write_text("{}")
    write_page(inspector, content, f"{chapter}.html")
    assert inspector.download_notebook(chapter) == expected
