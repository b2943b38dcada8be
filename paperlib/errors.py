"""Exceptions whose message names a cause and a remedy."""

import logging
from collections.abc import Iterable, Sequence
from functools import cache

logger = logging.getLogger("paperlib")


class PaperlibError(Exception):
    """An error that the user can correct. The message names the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        # IPython calls this instead of printing a stack trace.
        return [f"{type(self).__name__}: {self}"]


class MissingInputError(PaperlibError):
    """Images or weights are absent or incomplete. Jobs that do not need them continue."""


class CorruptFileError(PaperlibError):
    """A stored file cannot be read, and has to be recomputed."""


class JobFailedError(PaperlibError):
    """One job ran out of memory or produced non-finite values. Other jobs continue."""


class UnpairedError(PaperlibError):
    """Two sets of predictions cover different images, so no paired difference exists."""


class UnknownChoiceError(PaperlibError):
    """`value` is not among the valid values of `parameter`."""

    def __init__(self, parameter: str, value: object, valid: Iterable[str], hint: str = "") -> None:
        super().__init__(parameter, value, tuple(valid), hint)

    def __str__(self) -> str:
        parameter, value, valid, hint = self.args
        return f"Unknown {parameter} {value!r}. Valid names: {', '.join(valid)}. {hint}".rstrip()


def format_names(names: Sequence[str], max_count: int = 5) -> str:
    """Join the first `max_count` names with commas, and count the others."""
    listing = ", ".join(names[:max_count])
    if len(names) > max_count:
        return f"{listing} and {len(names) - max_count:,} more"
    return listing


@cache
def warn_once(message: str) -> None:
    """Log `message` as a warning, at most once per process."""
    logger.warning(message)
