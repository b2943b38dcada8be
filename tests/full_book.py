"""Build the book from synthetic records of the paper's size.

    python tests/full_book.py DIRECTORY

It takes minutes, so it is not part of the tests. None of the numbers in that book is a result.
"""

import os
import sys
import time
from pathlib import Path

import click


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
@click.option("--store-only", is_flag=True, help="Write the records, and do not build the book.")
def main(directory, store_only):
    # Real weights in the hub's cache would make the synthetic records stale.
    for variable in ("PAPERLIB_DATA", "PAPERLIB_STORE", "HF_HUB_CACHE"):
        os.environ[variable] = str(directory / variable.lower())
    # The hub's client reads its variable on import.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from paperlib.cli.book import build_book
    from tests.support.paper_store import write_paper_store

    if not (directory / "paperlib_store").exists():
        write_paper_store()
    if not store_only:
        start = time.perf_counter()
        print(f"Built {build_book(directory / 'book')} in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
