"""One model's predictions on one dataset, from any source."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from paperlib.catalog.labels import NO_LABEL
from paperlib.errors import PaperlibError
from paperlib.stats import scores

MAX_ROWS = 1_000_000


@dataclass(frozen=True)
class RecordOrigin:
    """The stored record that predictions were read from."""

    path: Path
    space: str  # the label space
    weights_digest: str


@dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    """What :func:`~paperlib.predict` returns, and the other functions accept.

    Attributes:
        name: Their name in messages and tables.
        logits: Shape (image_count, class_count), in the classes that are scored. None for a table.
        ids: Each image's path relative to its dataset, where known.
        classes: The name of each label, where known.
        outliers: The predictions on the ``ood`` images, if there are any.
        about: Descriptions of the weights, images, labelling, preprocessing and precision.
        embeddings: Shape (image_count, dimension), from ``predict(..., embeddings=True)``.
    """

    name: str
    columns: dict[str, NDArray[Any]]  # one value per image, as in a record
    logits: NDArray[Any] | None = None
    ids: NDArray[np.str_] | None = None
    classes: tuple[str, ...] | None = None
    outliers: "Predictions | None" = None
    inliers: "Predictions | None" = None  # the outliers' counterpart, if it is not these rows
    about: dict[str, str] = field(default_factory=dict)
    embeddings: NDArray[Any] | None = None
    origin: RecordOrigin | None = None

    @classmethod
    def from_logits(
        cls,
        name: str,
        logits: NDArray[Any],
        labels: ArrayLike | None = None,
        ids: Sequence[str] | NDArray[Any] | None = None,
        **attributes: Any,
    ) -> "Predictions":
        """Compute the per-image columns of `logits`. Without `labels`, every row is unlabelled."""
        labels = np.full(len(logits), NO_LABEL) if labels is None else labels
        id_array = None if ids is None else np.asarray(ids, dtype=str)
        return cls(name, scores.compute_columns(logits, labels), logits, id_array, **attributes)

    def __len__(self) -> int:
        return len(self.columns["log_odds"])

    def __repr__(self) -> str:
        return f"<Predictions of {self.name} on {len(self):,} images>"

    @property
    def labels(self) -> NDArray[Any]:
        """Each image's true class, as a column index of ``logits``, or -1 if it has none."""
        return self.columns["label"]

    @property
    def is_labelled(self) -> bool:
        return bool((self.labels != NO_LABEL).all())

    @property
    def class_count(self) -> int | None:
        """The number of classes that the model chose among, where known."""
        return None if self.logits is None else self.logits.shape[1]

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each image, with ``id``, ``label``, ``prediction`` and ``confidence``.

        Classes are names where those are known, and otherwise indexes. An unlabelled image has a
        missing label. Without ids, ``id`` is the row index. Any outliers have their own frame:
        ``predictions.outliers.to_frame()``.
        """
        frame = pd.DataFrame({"id": np.arange(len(self)) if self.ids is None else self.ids})
        for name in ("label", "prediction"):
            indexes = self.columns.get(name, np.full(len(self), NO_LABEL))
            frame[name] = pd.Series(self.get_class_names(indexes) if self.classes else indexes)
            if (indexes == NO_LABEL).any():
                frame[name] = frame[name].convert_dtypes().mask(indexes == NO_LABEL)
        return frame.assign(confidence=scores.get_confidence(self.columns))

    def get_class_names(self, indexes: NDArray[Any]) -> NDArray[np.str_]:
        """Return the name of each class index, or the index as text if there are no names."""
        return np.array(self.classes)[indexes] if self.classes else indexes.astype(str)

    def select_rows(self, rows: NDArray[Any]) -> "Predictions":
        """Return the predictions at `rows`, which are indexes or a mask."""
        return replace(
            self,
            columns={name: column[rows] for name, column in self.columns.items()},
            logits=None if self.logits is None else self.logits[rows],
            ids=None if self.ids is None else self.ids[rows],
            embeddings=None if self.embeddings is None else self.embeddings[rows],
        )

    def require_logits(self, purpose: str) -> NDArray[Any]:
        """Return `logits`, or raise an error that says that `purpose` needs them."""
        if self.logits is None:
            raise PaperlibError(
                f"{self.name} has only each image's top class, and {purpose} needs all classes. "
                "Give an .npz file with `logits` or `probabilities`."
            )
        return self.logits

    def require_embeddings(self) -> NDArray[Any]:
        """Return `embeddings`, or raise an error that says how to get them."""
        if self.embeddings is None:
            raise PaperlibError(
                f"{self.name} has no embeddings, which this OOD score needs. Use "
                "predict(..., embeddings=True), or add an array `embeddings` to the file."
            )
        return self.embeddings


def check_row_count(name: str, row_count: int) -> None:
    """Raise unless the source `name` has from 1 to MAX_ROWS rows."""
    if not row_count:
        raise PaperlibError(f"{name} holds no predictions. Save one row for each image.")
    if row_count > MAX_ROWS:
        raise PaperlibError(f"{name} has more than {MAX_ROWS:,} rows. Give a sample of them.")
