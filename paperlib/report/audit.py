"""An HTML report that needs no other file. A user's names reach it only as escaped text."""

import base64
import io
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from IPython.display import HTML
from matplotlib.figure import Figure
from PIL import Image

from paperlib.errors import PaperlibError
from paperlib.fileio import atomic_write
from paperlib.report.labels import format_number
from paperlib.report.style import CSS_PIXELS_PER_INCH, DOTS_PER_INCH
from paperlib.report.tables import show_table

STYLESHEET = Path(__file__).with_name("audit.css")
CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
THUMBNAIL_SIZE = 200
GRID_STYLE = "display:grid;grid-template-columns:repeat(auto-fill,minmax(9.5rem,1fr));gap:1rem"
CARD_STYLE = "margin:0;font-size:0.8rem;overflow-wrap:anywhere"
IMAGE_STYLE = "width:100%;aspect-ratio:1;object-fit:contain;background:#eee"


@dataclass
class HtmlReport:
    """The tables and figures of a notebook, collected for one HTML file.

    Args:
        title: The page's title and first heading.
    """

    title: str
    _parts: list[str] = field(default_factory=list, init=False, repr=False)

    def add[T](self, heading: str, content: T) -> T:
        """Append a section.

        Args:
            heading: The section's heading, and a figure's alternative text.
            content: A figure, a table, or the result of `show_mistakes`.

        Returns:
            `content`, so that a notebook displays it too.
        """
        self._parts += [f"<h2>{escape(heading)}</h2>", _render_html(content, heading)]
        return content

    def write(self, path: Path) -> None:
        """Write the report, and print its path.

        Args:
            path: The HTML file. It is replaced only once the new one is complete.
        """
        lines = [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(self.title)}</title><style>{STYLESHEET.read_text()}</style></head>",
            f"<body><h1>{escape(self.title)}</h1>",
            *self._parts,
            "</body></html>\n",
        ]
        try:
            with atomic_write(path) as file:
                file.write("\n".join(lines).encode(errors="backslashreplace"))
        except OSError as error:
            raise PaperlibError(
                f"Cannot write {path}: {error.strerror}. Give another path with `-p report`."
            ) from error
        print(f"The report is at {path}")


def show_mistakes(mistakes: pd.DataFrame, images: list[Image.Image]) -> Any:
    """Show misclassified images as a gallery, or as a table if `images` is empty.

    Args:
        mistakes: A frame with `id`, `label`, `prediction` and `confidence`, a fraction.
        images: The image of each row, or an empty list.

    Returns:
        An object that a notebook displays as HTML.
    """
    if mistakes.empty:
        return HTML("<p>No mistakes.</p>")
    table = mistakes[["id", "label", "prediction"]].astype(str)
    table["confidence"] = (100 * mistakes["confidence"]).map(format_number)
    if not images:
        return show_table(table.set_axis(["Image", "Label", "Predicted", "Confidence (%)"], axis=1))
    cards = []
    for image, row in zip(images, table.map(escape).to_numpy(), strict=True):
        image_id, label, prediction, confidence = row
        cards.append(
            f'<figure style="{CARD_STYLE}"><img src="{_encode_thumbnail(image)}" alt="{image_id}" '
            f'style="{IMAGE_STYLE}"><figcaption>Predicted <b>{prediction}</b> at {confidence}%<br>'
            f"Labelled <b>{label}</b><br>{image_id}</figcaption></figure>"
        )
    classes = "tex2jax_ignore mathjax_ignore"  # a file name may contain dollar signs
    return HTML(f'<div class="{classes}" style="{GRID_STYLE}">{"".join(cards)}</div>')


def _render_html(content: Any, heading: str) -> str:
    if not isinstance(content, Figure):
        return f"<div>{content._repr_html_()}</div>"
    png = io.BytesIO()
    content.savefig(png, format="png", dpi=DOTS_PER_INCH)
    width = round(content.get_figwidth() * CSS_PIXELS_PER_INCH)
    return f'<img src="{_encode_data_url(png, "png")}" width="{width}" alt="{escape(heading)}">'


def _encode_thumbnail(image: Image.Image) -> str:
    thumbnail = Image.fromarray(np.asarray(image))  # the pixels alone, without the file's metadata
    thumbnail.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    jpeg = io.BytesIO()
    thumbnail.save(jpeg, "JPEG", quality=85)
    return _encode_data_url(jpeg, "jpeg")


def _encode_data_url(content: io.BytesIO, subtype: str) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content.getvalue()).decode()}"
