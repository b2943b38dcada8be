"""The store's own records, read by path as predictions."""

from collections.abc import Container
from pathlib import Path

from paperlib.catalog.labels import (
    HEAD,
    MAPPING_RULES,
    NO_LABEL,
    TOP_CLASS_SPACES,
    get_label_space,
)
from paperlib.errors import PaperlibError
from paperlib.external.predictions import Predictions, RecordOrigin
from paperlib.stats import scores
from paperlib.store import files, schema


def is_record(array_names: Container[str]) -> bool:
    """Return whether an .npz file with these arrays was written by the store."""
    return "header" in array_names and "labels" not in array_names


def read_record(path: Path, is_labelled: bool | None, space: str | None = None) -> Predictions:
    """Read the label space `space` of a record, or its dataset's own.

    If `is_labelled`, images outside the space's classes are omitted, as in the chapters.
    """
    with files.open_arrays(path) as arrays:
        header = files.read_header(arrays, path)
        spaces = [key.removesuffix(".log_odds") for key in arrays if key.endswith(".log_odds")]
        if not spaces:
            raise PaperlibError(
                f"{path} is a stored file without predictions. Give a record: "
                "<dataset>-<digest>-<image count>.npz."
            )
        space = space or spaces[0]
        if space not in spaces:
            raise PaperlibError(
                f"{path} is scored in the label space {spaces[0]!r}, and its outliers in "
                f"{space!r}. Give the records of two datasets with the same classes."
            )
        prefix = f"{space}."
        columns = {k.removeprefix(prefix): arrays[k] for k in arrays if k.startswith(prefix)}
        ids, logits = arrays["id"], arrays.get("logits")
        provenance = schema.parse_provenance(header["provenance"])
        checkpoint, dataset_name = schema.parse_key_names(header["declared"])
    if space in (*MAPPING_RULES, *TOP_CLASS_SPACES):  # not a softmax over these classes
        logits = None
    elif logits is not None and space not in (HEAD, "imagenet"):
        logits = scores.restrict_logits(logits, get_label_space(space).members)
    about = {
        "weights": f"{checkpoint} (digest {provenance.weights_digest[:12]})",
        "images": dataset_name,
        "labels": f"as in the chapters, in the label space {space}",
        "precision": f"{provenance.precision} on {provenance.device}",
    }
    origin = RecordOrigin(path, space, provenance.weights_digest)
    predictions = Predictions(str(path), columns, logits, ids, about=about, origin=origin)
    if not is_labelled or predictions.is_labelled:
        return predictions
    if (predictions.labels == NO_LABEL).all():
        raise PaperlibError(
            f"{path} is a record of OOD images, which have no labels. Pass it as --ood, with the "
            "record of a labelled dataset."
        )
    return predictions.select_rows(predictions.labels != NO_LABEL)
