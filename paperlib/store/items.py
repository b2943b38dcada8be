"""The identities of stored items, and their provenance."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from paperlib.catalog.datasets import DatasetSlice, DatasetSpec, MappedDatasetSpec
from paperlib.catalog.models import ModelSpec
from paperlib.catalog.preprocessing import Preprocessing
from paperlib.catalog.training import RunSpec


@dataclass(frozen=True)
class RecordKey:
    """The identity of a record. Computing it needs neither weights nor images.

    A fine-tuned model's key has `run`, a snapshot's has `snapshot_digest`, and a pretrained
    model's has neither.
    """

    model: ModelSpec
    dataset: DatasetSpec
    preprocessing: Preprocessing
    image_count: int  # below the dataset's size: its seeded subset
    run: RunSpec | None = None
    snapshot_digest: str | None = None

    @classmethod
    def for_pretrained(
        cls, model: ModelSpec, dataset: DatasetSpec, mode: str, image_count: int = 0
    ) -> "RecordKey":
        """Return the key of the pretrained `model` under the preprocessing `mode`."""
        source = model.remove_cropping() if dataset.is_cropped else model
        return cls(model, dataset, source.get_preprocessing(mode), image_count)

    @classmethod
    def for_run(cls, run: RunSpec, dataset: DatasetSpec, image_count: int = 0) -> "RecordKey":
        """Return the key of the final model of `run`."""
        return cls(run.model, dataset, run.preprocessing, image_count, run=run)

    @property
    def images(self) -> DatasetSlice:
        is_held_out = self.run and self.dataset.name == self.run.task.held_out.name
        start = self.run.training.train_images if self.run and is_held_out else 0
        return DatasetSlice(self.dataset, self.image_count, start)

    @property
    def gmacs(self) -> float:
        """Billions of multiply-adds for all its images."""
        return self.image_count * self.model.get_gmacs(self.preprocessing.crop)

    @property
    def title(self) -> str:
        """Its name in messages."""
        return f"{self.run.title if self.run else self.model.label} on {self.dataset.label}"


@dataclass(frozen=True)
class Provenance:
    """The inputs and the environment that produced a stored item."""

    weights_digest: str
    weights_revision: str | None
    images_digest: str
    precision: str
    device: str
    versions: dict[str, str] = field(hash=False)


@dataclass(frozen=True, eq=False)
class StoredRun:
    """A run whose training has finished."""

    spec: RunSpec
    directory: Path
    provenance: Provenance  # its digests are of the pretrained weights and the training images
    weights_digest: str  # of the final weights, which each of its records must name
    loss: NDArray[np.float32]  # shape (step_count,)
    accuracy: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class SnapshotManifest:
    """The snapshots of one training. Step 0 is the pretrained checkpoint, with its own head.

    A snapshot's records are filed under the digest of its weights. So all of a model's runs share
    step 0, and two trainings are never mixed.
    """

    run: RunSpec  # truncated to its first epochs
    provenance: Provenance  # of the training
    digests: Mapping[int, str]  # of the weights after each number of steps
    is_replayed: bool = False  # trained for its snapshots, and not part of a finished run

    @property
    def epoch_steps(self) -> list[int]:
        """Step 0 and the steps that end an epoch."""
        return [step for step in self.digests if step % self.run.training.steps_per_epoch == 0]

    @property
    def is_trained(self) -> bool:
        return len(self.digests) > 1

    def get_key(self, step: int, dataset: DatasetSpec, image_count: int = 0) -> RecordKey:
        """Return the key of the snapshot after `step` steps."""
        model, preprocessing = self.run.model, self.run.preprocessing
        if isinstance(dataset, MappedDatasetSpec):  # photographs get the usual centre crop
            preprocessing = replace(preprocessing, resize=model.paper.resize)
        digest = self.digests[step]
        return RecordKey(model, dataset, preprocessing, image_count, snapshot_digest=digest)
