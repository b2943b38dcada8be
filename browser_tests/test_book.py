"""What the built book must contain, and what it must not."""

import numpy as np
import pytest
from PIL import Image

from browser_tests.inspector import parse_page
from paperlib import analysis
from paperlib.paths import PROJECT


def test_the_scorecard_lists_every_published_value(site):
    rows = parse_page(site / "scorecard.html").select(".paperlib-table tbody tr")
    shown_values = {
        text.removeprefix("published ") for row in rows for text in row.stripped_strings
    }
    expected_values = set(analysis.load_published()["published"].map("{:.2f}".format))
    assert expected_values <= shown_values
    assert "not run" in shown_values


@pytest.mark.parametrize("chapter", ["imagenet_shift", "imagenet_o", "cifar_finetune"])
def test_a_chapter_answers_below_its_title_and_shows_its_code(site, chapter):
    article = parse_page(site / f"{chapter}.html").select_one("article")
    answer = article.h1.find_next_sibling()
    assert "cell" in answer["class"]
    assert not answer.select(".cell_input")
    assert len(answer.get_text().split()) > 8
    assert len(article.select(".cell > .cell_input")) >= 8
    assert len(article.select(".cell_output img")) >= 3
    assert f"papermill notebooks/{chapter}.py -f params/paper.yml" in article.get_text()


def test_the_front_page_offers_the_results(site):
    link = parse_page(site / "index.html").select_one("a.download")
    assert (site / link["href"]).read_text().startswith("table,model,")


def test_the_verdicts_page_has_the_14_claims(site):
    rows = parse_page(site / "verdicts.html").select_one("table.claims").select("tbody tr")
    assert [row.td.get_text().partition(".")[0] for row in rows] == list(map(str, range(1, 15)))


def test_no_local_path_or_smoke_result_reaches_the_book(site):
    for path in [*site.glob("*.html"), *site.rglob("*.ipynb"), *site.rglob("*.csv")]:
        text = path.read_text(encoding="utf-8")
        for leak in (str(PROJECT), str(site.parent), "site-packages", "Smoke ViT"):
            assert leak not in text, path


def test_the_readme_shows_the_current_front_page_figure(site):
    # Compared at low resolution, since matplotlib releases differ in single pixels.
    built, shown = (
        np.array(Image.open(directory / "headline.png").convert("L").resize((60, 70)), int)
        for directory in (site, PROJECT / "book")
    )
    assert abs(built - shown).max() < 25, "Copy _build/html/headline.png to book/."
