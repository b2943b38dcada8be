"""From a model's outputs to the columns and the provenance of a record."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from paperlib.catalog.datasets import DatasetSlice, DatasetSpec
from paperlib.catalog.labels import NO_LABEL, TOP_CLASS_SPACES, LabelMapping, get_label_space
from paperlib.catalog.models import ModelSpec
from paperlib.data.weights import get_hub_revision
from paperlib.stats import scores
from paperlib.store.items import Provenance
from paperlib.store.store import Store

if TYPE_CHECKING:
    from paperlib.compute.device import Device

type Spaces = dict[str, dict[str, NDArray[Any]]]  # per-image columns by label space

LIBRARIES = ("paperlib", "torch", "timm", "pillow", "numpy")


def create_provenance(
    store: Store,
    model: ModelSpec,
    weights_path: Path,
    device: "Device",
    slices: Sequence[DatasetSlice] = (),
) -> Provenance:
    """Return the provenance of running the weights in `weights_path` on `slices`."""
    images_digest = store.hash_slices(slices) if slices else None
    return Provenance(
        weights_digest=store.data.hash_weights(weights_path),
        weights_revision=get_hub_revision(weights_path),
        images_digest=images_digest or "",
        precision=device.precision,
        device=device.description,
        versions={name: version(name) for name in (*LIBRARIES, model.library)},
    )


def score_imagenet_logits(
    dataset: DatasetSpec, ids: NDArray[np.str_], logits: NDArray[np.float32]
) -> Spaces:
    """Return the columns of ImageNet-1K `logits` in each label space of `dataset`."""
    spaces = {}
    for name in dataset.spaces:
        space = get_label_space(name)
        labels = np.array(space.get_labels(ids) if dataset.is_labelled else [NO_LABEL] * len(ids))
        if name in TOP_CLASS_SPACES:
            columns = scores.compute_top_class(logits)
            predictions = np.array(space.map_classes(columns["prediction"].tolist()), np.int32)
            spaces[name] = columns | {"label": labels.astype(np.int32), "prediction": predictions}
            continue
        blocks = [  # restricting copies the logits, so it is done a block at a time
            scores.compute_columns(
                scores.restrict_logits(logits[rows], space.members), labels[rows]
            )
            for rows in scores.iterate_row_blocks(*logits.shape)
        ]
        spaces[name] = {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}
    return spaces


def map_imagenet_logits(mapping: LabelMapping, logits: NDArray[np.float32]) -> Spaces:
    """Return the prediction and log-odds under each rule. A prediction may be NO_LABEL.

    Args:
        mapping: The map from ImageNet-1K's classes to the task's labels.
        logits: An array of shape (image_count, 1000).

    Returns:
        For each of the rules `top1`, `narrow` and `sum`, a dict of arrays of shape (image_count,).
    """
    from scipy.special import logsumexp

    wide = np.array(mapping.wide)
    top_class = scores.compute_top_class(logits)
    sums = [
        logsumexp(logits[:, wide == label].astype(np.float64), axis=1)
        for label in mapping.mapped_labels
    ]
    rules = {
        "top1": (top_class, mapping.wide),
        "narrow": (top_class, mapping.narrow),
        "sum": (scores.compute_top_class(np.stack(sums, axis=1)), mapping.mapped_labels),
    }
    return {
        rule: columns | {"prediction": np.array(labels, np.int32)[columns["prediction"]]}
        for rule, (columns, labels) in rules.items()
    }
