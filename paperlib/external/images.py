"""The images that a user names: a catalog dataset, a directory, or a torch dataset."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from paperlib.catalog import cifar
from paperlib.catalog.datasets import ArrayDatasetSpec, DatasetSlice, DatasetSpec
from paperlib.catalog.preprocessing import PAPER
from paperlib.catalog.registry import CATALOG
from paperlib.catalog.smoke import SMOKE_CATALOG
from paperlib.data import decoding, image_folder
from paperlib.data.directory import DataDirectory
from paperlib.data.loader import ImageSource
from paperlib.errors import PaperlibError

if TYPE_CHECKING:
    from paperlib.compute.torch_datasets import TorchImages

DATASETS: dict[str, DatasetSpec] = {
    **{dataset.name: dataset for benchmark in CATALOG.benchmarks for dataset in benchmark.roles},
    **{task.name: task.test for task in CATALOG.tasks.values()},
    **{dataset.name: dataset for dataset in (cifar.SVHN, cifar.SVHN_SAMPLE)},
}


@dataclass(frozen=True)
class Images:
    """Images in exactly one of three forms: `files`, `arrays` or `samples`."""

    title: str
    total_count: int | None  # before any limit
    ids: list[str] | None  # None for an IterableDataset
    dataset: DatasetSpec | None = None  # if they are a catalog dataset
    root: Path | None = None  # if they are a directory
    class_names: tuple[str, ...] = ()  # of the class directories, or of a torch dataset's labels
    files: dict[str, Path] = field(default_factory=dict)
    arrays: ImageSource | None = None
    samples: "TorchImages | None" = None

    @property
    def may_have_labels(self) -> bool:
        """False if the images certainly have no labels. A torch dataset has to be read first."""
        return self.dataset.is_labelled if self.dataset else bool(self.class_names or self.samples)

    def describe(self, image_count: int) -> str:
        """Return the title, the number of images and any caveat."""
        total_count = self.total_count or image_count
        subset = f"a seeded {image_count:,} of " if image_count < total_count else ""
        caveat = f". {self.dataset.caveat}" if self.dataset and self.dataset.caveat else ""
        return f"{self.title}, {subset}{total_count:,} images{caveat}"

    def decode_file(self, path: Path) -> Image.Image:
        """Decode a benchmark's file as its published results did, and a user's as a viewer does."""
        return decoding.decode_image(path) if self.dataset else decoding.decode_oriented_image(path)

    def load_image(self, image_id: str) -> Image.Image:
        """Return one image of `files` or `arrays`, at its own size."""
        if self.arrays is None:
            return self.decode_file(self.files[image_id])
        return Image.fromarray(self.arrays.load([(self.ids or []).index(image_id)])[0])

    def find_class_list(self) -> Path | None:
        """Return the class list that is next to the class directories."""
        filenames = image_folder.CLASS_LIST_FILENAMES
        entries = image_folder.scan_directory(self.root).other_files if self.root else []
        paths = [path for path in entries if path.name.lower() in filenames]
        if len(paths) > 1:
            raise PaperlibError(f"{self.root} has two class lists. Name one with --classes.")
        return paths[0] if paths else None


def find_dataset(source: Any) -> DatasetSpec | None:
    """Return the catalog dataset that `source` names. `./name` means a directory of that name."""
    smoke_datasets = {dataset.name: dataset for dataset in SMOKE_CATALOG.benchmarks[0].roles}
    if not isinstance(source, str):
        return None
    return (DATASETS | smoke_datasets).get(source.strip().lower())


def open_images(
    source: Any, data: DataDirectory, limit: int | None, is_ood: bool = False
) -> Images:
    """List and validate the images, without decoding them. OOD images need no class directories."""
    if dataset := find_dataset(source):
        return _open_dataset(dataset, data, limit)
    if isinstance(source, str | os.PathLike):
        return _open_directory(Path(source).expanduser(), limit, is_ood)
    from paperlib.compute.torch_datasets import open_torch_images

    samples = open_torch_images(source, limit)
    return Images(
        samples.title,
        samples.total_count,
        samples.ids,
        class_names=samples.class_names,
        samples=samples,
    )


def _open_dataset(dataset: DatasetSpec, data: DataDirectory, limit: int | None) -> Images:
    images = DatasetSlice(dataset, min(limit or dataset.size, dataset.size))
    data.require_images(images)
    if isinstance(dataset, ArrayDatasetSpec):
        arrays = data.open_images(images, PAPER)
        return Images(dataset.label, dataset.size, arrays.ids.tolist(), dataset, arrays=arrays)
    files = data.select_files(images)
    return Images(dataset.label, dataset.size, list(files), dataset, files=files)


def _open_directory(root: Path, limit: int | None, is_ood: bool) -> Images:
    if not root.is_dir():
        raise PaperlibError(
            f"{root} is neither a directory nor a dataset's name. Give an unpacked directory of "
            f"images, or one of {', '.join(DATASETS)}."
        )
    root = image_folder.find_dataset_root(root)
    class_names: list[str] = []
    if is_ood or not image_folder.scan_directory(root).directories:
        all_files = image_folder.list_images(root)
    else:
        class_names, all_files = image_folder.list_labelled_images(root)
    files = image_folder.select_subset(all_files, limit or len(all_files))
    decoding.check_headers(files.values())
    title = image_folder.normalize_filename(str(root))
    return Images(title, len(all_files), list(files), None, root, tuple(class_names), files)
