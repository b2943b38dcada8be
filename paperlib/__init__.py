"""An executable reproduction of "Are Vision Transformers Always More Robust Than CNNs?"."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from paperlib.catalog.preprocessing import Preprocessing
from paperlib.errors import PaperlibError

if TYPE_CHECKING:
    from paperlib.api import compare, compare_models, evaluate, load, save, score
    from paperlib.external.evaluation import predict
    from paperlib.external.predictions import Predictions
    from paperlib.report.plots import plot_intervals
    from paperlib.report.tables import format_table

__all__ = [
    "PaperlibError",
    "Predictions",
    "Preprocessing",
    "compare",
    "compare_models",
    "evaluate",
    "format_table",
    "load",
    "plot_intervals",
    "predict",
    "save",
    "score",
]

# The other lazy names are in paperlib.api.
_MODULES = {
    "Predictions": "paperlib.external.predictions",
    "format_table": "paperlib.report.tables",
    "plot_intervals": "paperlib.report.plots",
    "predict": "paperlib.external.evaluation",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the commands start without NumPy and pandas."""
    if name not in __all__:
        raise AttributeError(f"module 'paperlib' has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, "paperlib.api")), name)


def __dir__() -> list[str]:
    return __all__
