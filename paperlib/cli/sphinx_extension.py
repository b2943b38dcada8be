"""A Sphinx extension: formulas as MathML, and a scroll container for each figure."""

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx
from sphinx.util.typing import ExtensionMetadata
from sphinx.writers.html5 import HTML5Translator

MAX_NARROW_FIGURE_WIDTH = 420  # CSS pixels. A wider figure scrolls on a phone


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_html_math_renderer("mathml", (_render_inline_math, None), (_render_block_math, None))
    app.connect("doctree-resolved", _wrap_figures)
    return {"parallel_read_safe": True}


def _render_inline_math(translator: HTML5Translator, formula: nodes.math) -> None:
    translator.body.append(f'<span class="math">{convert(formula.astext())}</span>')
    raise nodes.SkipNode


def _render_block_math(translator: HTML5Translator, formula: nodes.math_block) -> None:
    start_tag = translator.starttag(formula, "div", CLASS="math")
    translator.body.append(f"{start_tag}{convert(formula.astext(), display='block')}</div>\n")
    raise nodes.SkipNode


def _wrap_figures(_app: Sphinx, document: nodes.document, _page_name: str) -> None:
    """Pass each figure's width to book.css, which limits how far the figure shrinks."""
    for image in list(document.findall(nodes.image)):
        width = str(image.get("width", "")).removesuffix("px")
        if not width.isdigit():
            continue
        size_class = "wide" if int(width) > MAX_NARROW_FIGURE_WIDTH else "narrow"
        start_tag = f'<div class="paperlib-figure {size_class}" style="--width: {width}px">'
        start, end = (nodes.raw("", tag, format="html") for tag in (start_tag, "</div>"))
        image.replace_self([start, image.deepcopy(), end])
