import pytest
from playwright.sync_api import expect

from browser_tests.inspector import LAPTOP_WIDTH, PHONE_WIDTH, TABLET_WIDTH
from paperlib.paths import NOTEBOOKS, PROJECT

SOURCES = [*NOTEBOOKS.glob("*.py"), *(PROJECT / "book").glob("*.md")]
PAGES = sorted({"search", *(path.stem for path in SOURCES)})
WIDTHS = [PHONE_WIDTH, TABLET_WIDTH, LAPTOP_WIDTH]


def test_the_book_has_a_page_for_each_source_and_no_other(site):
    assert sorted(path.stem for path in site.glob("*.html")) == PAGES


@pytest.mark.parametrize("name", PAGES)
def test_a_page_has_no_faults(inspector, name):
    assert inspector.find_faults(f"{name}.html") == {}


def test_the_metrics_page_has_rendered_formulas(inspector):
    inspector.open_page("metrics.html", LAPTOP_WIDTH)
    assert inspector.page.locator("math[display=block]:visible").count() >= 4


@pytest.mark.parametrize("width", WIDTHS)
def test_the_menu_button_toggles_the_navigation(inspector, width):
    inspector.open_page("running.html", width)
    link = inspector.page.locator(".bd-docs-nav a[href='api.html']")
    button = inspector.page.locator(".primary-toggle")
    expect(button).to_have_count(1)
    if width == LAPTOP_WIDTH:  # the navigation starts open
        button.click()
        expect(inspector.page.locator(".bd-docs-nav")).not_to_be_in_viewport()
    else:
        expect(inspector.page.locator(".bd-docs-nav")).not_to_be_in_viewport()
    button.click()
    link.click()
    inspector.page.wait_for_url("**/api.html")


@pytest.mark.parametrize("width", WIDTHS)
def test_the_page_contents_lead_to_a_section(inspector, width):
    inspector.open_page("running.html", width)
    link = inspector.page.locator("#pst-page-toc-nav a[href='#the-papermill-command']")
    button = inspector.page.locator(".secondary-toggle")
    expect(button).to_have_count(1)
    if width == LAPTOP_WIDTH:  # the contents are always shown
        expect(button).to_be_hidden()
    else:
        expect(link).not_to_be_in_viewport()
        button.click()
    link.click()
    expect(inspector.page.locator("#the-papermill-command h2")).to_be_in_viewport()


@pytest.mark.parametrize("width", WIDTHS)
def test_a_page_shows_one_search_button(inspector, width):
    inspector.open_page("running.html", width)
    button = inspector.page.locator(".search-button__button:visible")
    expect(button).to_have_count(1)
    button.click()
    expect(inspector.page.locator("input[name=q]:visible")).to_have_count(1)


@pytest.mark.parametrize(
    ("query", "expected_page"),
    [
        ("resume", "finetuning"),
        ("gradient accumulation", "finetuning"),
        ("fp16", "running"),
        ("mixed precision", "running"),
        ("MSP", "better_tools"),
        ("dataset", "datasets"),
        ("OOD", "imagenet_o"),
        ("AdaECE", "metrics"),
    ],
)
def test_search_lists_the_page_of_a_term_among_the_first_three(inspector, query, expected_page):
    assert expected_page in inspector.search_pages(query)[:3]
    assert inspector.console_errors == inspector.external_requests == []


def test_search_lists_nothing_for_an_absent_term(inspector):
    assert inspector.search_pages("zzzabsentzzz") == []
