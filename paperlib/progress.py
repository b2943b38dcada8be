"""Progress bars."""

import sys
from typing import NoReturn

from tqdm import tqdm


def create_progress_bar(title: str, total: int, unit: str, initial: int = 0) -> "tqdm[NoReturn]":
    """Return a progress bar on standard error."""
    # Each redraw is a kernel message that papermill stores, so redraws are limited to one a second.
    return tqdm(
        desc=title,
        total=total,
        initial=initial,
        unit=unit,
        file=sys.stderr,
        ncols=79,
        mininterval=1,
    )
