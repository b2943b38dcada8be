"""The interface that the runner and the sweep share with the three job types."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from paperlib.catalog.datasets import DatasetSlice, DatasetSpec
from paperlib.catalog.models import ModelSpec
from paperlib.catalog.training import RunSpec, TrainingConfig
from paperlib.config import Config
from paperlib.errors import JobFailedError
from paperlib.store.store import Store, open_store

if TYPE_CHECKING:
    from paperlib.compute.classifier import TimmClassifier
    from paperlib.compute.pixel_cache import PixelCache

type Status = Literal["stored", "shipped", "missing"]

FLOAT_BYTES = 4
COLUMN_BYTES = 150  # an image's id and per-image columns
MAX_OUTPUT_WIDTH = 1024  # ImageNet's logits, or ViT-L/16's embedding
PASSES_PER_TRAINING_IMAGE = 3  # a backward pass costs about two forward passes


@dataclass(frozen=True)
class CostEstimate:
    """The size of a whole job."""

    trained_image_count: int  # over all epochs
    tested_image_count: int
    stored_bytes: int


@dataclass(frozen=True)
class Workload:
    """What a job still has to compute."""

    tests: tuple[DatasetSlice, ...]  # one item for each pass over a slice
    image_size: int
    training: RunSpec | None = None
    reference: DatasetSlice | None = None  # embedded to fit the OOD scores
    needs_pretrained_weights: bool = True
    note: str = ""  # appended to the time estimate

    @property
    def slices(self) -> list[DatasetSlice]:
        """The images that it reads."""
        training_slice = self.training.training_slice if self.training else None
        return list(filter(None, [training_slice, self.reference, *self.tests]))

    @property
    def tested_image_count(self) -> int:
        return sum(images.count for images in self.tests)

    def count_gmacs(self, model: ModelSpec) -> float:
        """Return its billions of multiply-adds."""
        pass_count = self.tested_image_count + (self.reference.count if self.reference else 0)
        if self.training:
            training = self.training.training
            pass_count += PASSES_PER_TRAINING_IMAGE * training.epochs * training.train_images
        return pass_count * model.get_gmacs(self.image_size)


@dataclass
class JobContext:
    """The state that consecutive jobs of one `run_jobs` call share."""

    store: Store
    pending_jobs: list["Job"] = field(default_factory=list)
    classifiers: dict[ModelSpec, "TimmClassifier"] = field(default_factory=dict)  # one at most
    pixel_cache: "PixelCache | None" = None

    def close(self) -> None:
        self.classifiers.clear()
        if self.pixel_cache:
            self.pixel_cache.close()


@dataclass(frozen=True, eq=False)
class Job(ABC):
    """Work on one model that can run in a process of its own."""

    # Whether a chapter continues without it if its images or weights are absent.
    IS_SKIPPABLE: ClassVar[bool] = False

    config: Config

    if TYPE_CHECKING:  # a field of one subclass and a property of the others

        @property
        def model(self) -> ModelSpec: ...

    @property
    @abstractmethod
    def title(self) -> str:
        """Its name in messages."""

    @abstractmethod
    def list_slices(self) -> list[DatasetSlice]:
        """Return the images that the whole job reads."""

    @abstractmethod
    def estimate_cost(self) -> CostEstimate:
        """Return the size of the whole job, without opening any file."""

    @abstractmethod
    def has_files(self, store: Store) -> bool:
        """Return whether it looks finished by file names alone, ignoring corrupt or stale files."""

    @abstractmethod
    def get_status(self, store: Store) -> Status:
        """Return where its complete result is. This hashes the weights and images."""

    @abstractmethod
    def find_workload(self, store: Store, recompute: bool = False) -> Workload | None:
        """Return what it has to compute, or None if it is finished."""

    @abstractmethod
    def get_lock_path(self, store: Store) -> Path:
        """Return the lock file that excludes other processes from the same outputs."""

    @abstractmethod
    def execute(self, context: JobContext, workload: Workload, recompute: bool) -> None:
        """Compute and store `workload`. The caller holds the lock."""

    def list_datasets(self) -> list[DatasetSpec]:
        """Return the distinct datasets of `list_slices`."""
        return list(dict.fromkeys(images.dataset for images in self.list_slices()))

    def split(self) -> Sequence["Job"]:
        """Return the parts that are locked, stored and reported separately."""
        return [self]

    def join(self, parts: Sequence["Job"]) -> "Job":
        """Return the job that consists of some of the items of `split`."""
        return self


@dataclass(frozen=True, eq=False)
class Plan:
    """The jobs that a chapter's parameters request. `run_jobs` runs the unfinished ones."""

    config: Config
    jobs: tuple[Job, ...]

    def __repr__(self) -> str:
        return f"Plan({'; '.join(job.title for job in self.jobs)})"

    @cached_property
    def store(self) -> Store:
        return open_store(self.config.catalog)

    def select_jobs(self) -> Sequence[Job]:
        """Return the jobs whose results were requested."""
        return self.jobs

    def iterate_stages(self) -> Iterator[Sequence[Job]]:
        """Yield groups of jobs. A group may depend on the results of the previous one."""
        yield self.jobs

    def report_inputs(self) -> None:
        """Describe the inputs, before any job runs."""

    def report_results(self) -> None:
        """Describe the results, after all jobs have run."""


@contextmanager
def convert_os_error(store: Store) -> Iterator[None]:
    """Turn an OSError, such as that of a full disk, into a JobFailedError with a remedy."""
    try:
        yield
    except OSError as error:
        raise JobFailedError(
            f"Cannot access {error.filename or store.directory} ({error.strerror or error}). Free "
            "disk space, correct the permissions or set PAPERLIB_STORE to another directory, then "
            "repeat the command to resume."
        ) from error


def format_budget(training: TrainingConfig) -> str:
    """Return the epochs, image count and batch size of `training`, for a message."""
    epochs = "1 epoch" if training.epochs == 1 else f"{training.epochs} epochs"
    return f"{epochs} on {training.train_images:,} images in batches of {training.batch_size}"
