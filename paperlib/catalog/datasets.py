"""The types that describe a dataset, and the benchmarks and tasks built from datasets."""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal

from paperlib.catalog.labels import HEAD, LabelMapping

CIFAR_IMAGE_SIZE = 32
SEVERITIES = (1, 2, 3, 4, 5)
# The benchmark of CIFAR-C and ImageNet-C. Their archives hold four more for validation.
CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
# The corruptions that `data.corruptions` can generate.
REGENERATED_CORRUPTIONS = (
    "gaussian_noise",
    "gaussian_blur",
    "brightness",
    "contrast",
    "pixelate",
    "jpeg_compression",
)
REGENERATED_SEVERITIES = (1, 3, 5)

type ImageLimit = int | Literal["all"]


@dataclass(frozen=True)
class Archive:
    """A published file."""

    url: str
    size: int | None = None  # in bytes
    checksum: str | None = None  # "<algorithm>:<hex digest>". Without one it is never downloaded
    is_gated: bool = False  # the download needs an account


@dataclass(frozen=True, kw_only=True)
class DatasetSpec:
    """Image files in one directory per class. Subclasses describe the other storage formats."""

    name: str  # hashed into the paths of records
    label: str
    size: int
    directory: str = ""  # relative to the data directory
    # "names": class directories are named as in the first label space. "indices": they are
    # ImageNet class indices. "ilsvrc": any distribution of the ILSVRC2012 validation set.
    layout: Literal["names", "indices", "ilsvrc"] = "names"
    spaces: tuple[str, ...] = ("imagenet",)  # the label spaces that it is scored in, its own first
    source: str = ""
    # Only an "official" dataset can fill a cell of the paper. A "subset" is unbiased.
    status: Literal["official", "subset", "proxy", "user"] = "official"
    caveat: str = ""  # what a reader has to know before trusting a result on it
    archive: Archive | None = None
    is_labelled: bool = True
    is_cropped: bool = False  # distributed at the input size, and so never cropped again
    allows_subsets: bool = True
    parent: "DatasetSpec | None" = None  # the dataset that its images are derived from
    images_per_class: int | None = None  # it is the lowest-numbered files of each class of `parent`
    # A dataset with `parts` holds several versions of the same images, with a record for each.
    parts: "tuple[DatasetSpec, ...]" = field(default=(), compare=False, repr=False)
    corruption: str | None = None  # of a part
    severity: int | None = None
    variant: str | None = None

    def __hash__(self) -> int:
        return hash(self.name)

    def limit_count(self, limit: ImageLimit) -> int:
        """Return how many images are used if at most `limit` are requested."""
        return self.size if limit == "all" or not self.allows_subsets else min(self.size, limit)


@dataclass(frozen=True, kw_only=True, eq=False)
class ArrayDatasetSpec(DatasetSpec):
    """32-pixel images in a few large files. `directory` holds their Parquet form.

    With a `parent`, the images are corruptions of the parent's, generated when they are loaded.
    """

    spaces: tuple[str, ...] = (HEAD,)
    class_count: int
    split: str = "test"
    members: tuple[str, ...] = ()  # the archive's files that hold these images
    partial_digest: str | None = None  # of the ids of a partial copy that follows the hash order


@dataclass(frozen=True, kw_only=True, eq=False)
class MappedDatasetSpec(DatasetSpec):
    """The images of `parent` whose ImageNet classes have a label in `mapping`."""

    mapping: LabelMapping = field(repr=False)
    downscaled_size: int | None = None  # each crop is reduced to this size, then enlarged again


@dataclass(frozen=True, kw_only=True, eq=False)
class JointDatasetSpec(DatasetSpec):
    """A test set and its OOD datasets, concatenated for one t-SNE projection."""

    members: tuple[ArrayDatasetSpec, ...]


@dataclass(frozen=True)
class DatasetSlice:
    """`count` images of a dataset, in its fixed order: a smaller slice lies inside a larger one."""

    dataset: DatasetSpec
    count: int
    start: int = 0


@dataclass(frozen=True)
class Benchmark:
    """Datasets for an ImageNet-1K classifier."""

    name: str
    clean: tuple[DatasetSpec, ...]  # the first that has a record is the others' reference
    shift: tuple[DatasetSpec, ...]
    ood: tuple[DatasetSpec, ...]

    @property
    def roles(self) -> dict[DatasetSpec, str]:
        """Each dataset with its role: "clean", "shift" or "ood"."""
        groups = {"clean": self.clean, "shift": self.shift, "ood": self.ood}
        return {dataset: role for role, datasets in groups.items() for dataset in datasets}


@dataclass(frozen=True, kw_only=True)
class Task:
    """The dataset that a model is fine-tuned on, and the datasets that it is then tested on."""

    label: str
    table: int  # the paper's table, or 0
    train: ArrayDatasetSpec
    test: ArrayDatasetSpec
    corrupted: DatasetSpec | None  # the published corruptions
    regenerated: DatasetSpec
    near_ood: ArrayDatasetSpec | None
    far_ood: tuple[ArrayDatasetSpec, ...] = ()  # the official dataset, then any proxy for it
    mapping: LabelMapping | None = field(default=None, repr=False)
    mapped: tuple[MappedDatasetSpec, ...] = ()

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def name(self) -> str:
        return self.test.name

    @property
    def is_user_task(self) -> bool:
        return self.test.status == "user"

    @property
    def held_out(self) -> ArrayDatasetSpec:
        """The training images that a learning-rate trial is tested on."""
        return replace(
            self.train,
            name=f"{self.name}_held_out",
            label="Held-out training images",
            source=f"The last tenth of the images that a run takes from {self.train.label}.",
            status="user" if self.is_user_task else "proxy",
            caveat="Used only to select a learning rate. The paper does not say how it selected.",
        )

    @property
    def ood(self) -> tuple[ArrayDatasetSpec, ...]:
        return (self.near_ood, *self.far_ood) if self.near_ood else self.far_ood

    @property
    def roles(self) -> dict[DatasetSpec, str]:
        """Each test dataset with its role: "clean", "held_out", "ood" or "shift"."""
        roles: dict[DatasetSpec, str] = {self.test: "clean", self.held_out: "held_out"}
        roles |= dict.fromkeys(self.ood, "ood")
        return roles | dict.fromkeys(filter(None, (self.corrupted, self.regenerated)), "shift")

    @property
    def joint_datasets(self) -> list[JointDatasetSpec]:
        """The test set with the near OOD dataset and each far OOD dataset."""
        if not self.near_ood:
            return []
        return [join_datasets(self.test, self.near_ood, far) for far in self.far_ood]

    def get_outlier_fraction(self, dataset: DatasetSpec) -> float:
        """Return the OOD fraction of the complete datasets. AUPR is weighted to it."""
        complete = self.far_ood[0] if dataset in self.far_ood else dataset
        return complete.size / (complete.size + self.test.size)


def join_datasets(*members: ArrayDatasetSpec) -> JointDatasetSpec:
    """Return the concatenation of `members`."""
    is_official = all(member.status == "official" for member in members)
    return JointDatasetSpec(
        name="+".join(member.name for member in members),
        label=", ".join(member.label for member in members),
        size=sum(member.size for member in members),
        spaces=(),
        status="official" if is_official else "proxy",
        members=members,
    )


def add_corruption_parts[D: DatasetSpec](
    dataset: D, corruptions: tuple[str, ...] = CORRUPTIONS, severities: tuple[int, ...] = SEVERITIES
) -> D:
    """Return `dataset` with a part for each corruption-severity pair."""
    parts = tuple(
        replace(dataset, name=f"{dataset.name}.{name}.{level}", corruption=name, severity=level)
        for name, level in product(corruptions, severities)
    )
    return replace(dataset, parts=parts)


def define_regenerated[D: ArrayDatasetSpec](test: D, source: str, caveat: str) -> D:
    """Return the corruptions that are generated from `test`."""
    dataset = replace(
        test,
        name=f"{test.name}_regenerated",
        label="Regenerated corruptions",
        source=source,
        status="user" if test.status == "user" else "proxy",
        caveat=caveat,
        parent=test,
    )
    return add_corruption_parts(dataset, REGENERATED_CORRUPTIONS, REGENERATED_SEVERITIES)


def define_mapped(
    parent: DatasetSpec, size: int, mapping: LabelMapping, task_label: str
) -> tuple[MappedDatasetSpec, MappedDatasetSpec]:
    """Return the `size` images of `parent` that `mapping` covers: as they are, and downscaled."""
    mapped = MappedDatasetSpec(
        name=f"{parent.name}_mapped",
        label=f"{parent.label}, mapped",
        size=size,
        spaces=(),
        source=f"{parent.source} Only the classes that map to {task_label}.",
        status=parent.status,
        caveat=parent.caveat,
        parent=parent,
        mapping=mapping,
    )
    downscaled = replace(
        mapped,
        name=f"{mapped.name}_{CIFAR_IMAGE_SIZE}px",
        label=f"{parent.label} \N{DOWNWARDS ARROW}{CIFAR_IMAGE_SIZE}\N{UPWARDS ARROW}224",
        source=f"{mapped.source} Reduced to {CIFAR_IMAGE_SIZE} pixels, then enlarged again.",
        downscaled_size=CIFAR_IMAGE_SIZE,
    )
    return mapped, downscaled
