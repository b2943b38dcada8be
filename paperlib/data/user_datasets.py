"""A user's directories as catalog entries, named by their content."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from paperlib.catalog.datasets import (
    CIFAR_IMAGE_SIZE,
    REGENERATED_CORRUPTIONS,
    ArrayDatasetSpec,
    DatasetSpec,
    Task,
    define_regenerated,
)
from paperlib.catalog.labels import (
    IMAGENET_CLASS_COUNT,
    find_wnids,
    get_label_space,
    select_label_space,
)
from paperlib.data.corruptions import PHOTO_SIZE
from paperlib.data.decoding import check_headers
from paperlib.data.image_folder import (
    find_dataset_root,
    list_images,
    list_labelled_images,
    normalize_filename,
)
from paperlib.data.user_split import (
    IMAGES_PER_TEST_IMAGE,
    UserImage,
    UserSplit,
    hash_user_images,
    read_layout,
    split_images,
)
from paperlib.errors import PaperlibError
from paperlib.fileio import cache_by_file_state, hash_files, hash_value
from paperlib.paths import get_store_directory

CAVEAT = "Your own images. The paper has no result for them."
MAX_NAME_PREFIX_LENGTH = 40


@dataclass(frozen=True, kw_only=True, eq=False)
class UserDatasetSpec(DatasetSpec):
    """A user's shift or OOD dataset for an ImageNet-1K classifier. `directory` is absolute."""

    files: dict[str, Path] = field(repr=False)  # by id, in id order


@dataclass(frozen=True, kw_only=True, eq=False)
class UserSplitSpec(ArrayDatasetSpec):
    """The training, test or OOD images of a user's fine-tuning task."""

    user_split: UserSplit = field(repr=False)
    corruption_size: int  # the image size at which corruptions are generated

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the labels."""
        return self.user_split.layout.classes

    @property
    def images(self) -> list[UserImage]:
        """The split's images, in their fixed order."""
        return self.user_split.images[self.split]


def define_user_task(directory: Path, ood_directory: Path | None, cache_directory: Path) -> Task:
    """Return the fine-tuning task of a directory of class directories, after decoding each image.

    Every dataset of the task is a UserSplitSpec, whose `user_split` gives the use of each file.
    """
    layout = read_layout(directory)
    user_split = split_images(layout, ood_directory, cache_directory)
    digests = {split: hash_user_images(images) for split, images in user_split.images.items()}
    task_name = f"folder_{hash_value([digests['train'], digests['test']])[:16]}"
    if all(image.has_cifar_size for image in user_split.images["test"]):
        corruption_size, benchmark = CIFAR_IMAGE_SIZE, "CIFAR-C"
    else:
        corruption_size, benchmark = PHOTO_SIZE, "ImageNet-C"

    def define_split(split: str, name: str, label: str, source: str) -> UserSplitSpec:
        return UserSplitSpec(
            name=name,
            label=label,
            size=len(user_split.images[split]),
            source=normalize_filename(source),
            status="user",
            caveat=CAVEAT,
            is_labelled=split != "outliers",
            class_count=len(layout.classes),
            split=split,
            user_split=user_split,
            corruption_size=corruption_size,
        )

    test_source = f"One in {IMAGES_PER_TEST_IMAGE} of each class in {layout.root}."
    if layout.test_directory:
        test_source = f"The images in {layout.test_directory}."
    test = define_split("test", task_name, "Test images", test_source)
    ood = None
    if ood_directory:
        ood_name = f"outliers_{digests['outliers'][:16]}"
        ood = define_split("outliers", ood_name, "OOD images", f"The images in {ood_directory}.")
    regenerated_source = (
        f"The test images under {len(REGENERATED_CORRUPTIONS)} corruptions at severities 1, 3 and "
        f"5, generated at {corruption_size} pixels with {benchmark}'s constants (Hendrycks and "
        "Dietterich, 2019)."
    )
    return Task(
        label=normalize_filename(directory.name),
        table=0,
        train=define_split("train", f"{task_name}_train", "the training images", ""),
        test=test,
        corrupted=None,
        regenerated=define_regenerated(test, regenerated_source, CAVEAT),
        near_ood=ood,
    )


def define_user_dataset(directory: Path, is_labelled: bool) -> UserDatasetSpec:
    """Return a shift dataset, or if not `is_labelled` an OOD dataset, for ImageNet-1K classifiers.

    A shift dataset has one directory per class, and an OOD dataset has any layout. Both are scored
    among all 1,000 classes, unless the class directories are exactly ImageNet-A's or ImageNet-R's.
    """
    cache_directory = get_store_directory() / "digests"
    source = f"The images in {normalize_filename(str(directory))}."
    if is_labelled:
        class_names, listing = list_labelled_images(directory)
        wnids = resolve_class_directories(class_names, directory)
        files = {}
        for image_id, path in listing.items():
            class_name, _, relative_path = image_id.partition("/")
            files[f"{wnids[class_name]}/{relative_path}"] = path
        files = dict(sorted(files.items()))
        space = select_label_space(wnids.values())
        source += f" Scored among {len(get_label_space(space).names):,} classes."
    else:
        files, space = list_images(find_dataset_root(directory)), "imagenet"

    def check_files() -> str:
        check_headers(files.values())
        return "checked"

    cache_by_file_state(files, cache_directory, check_files, "headers")
    digest = hash_value([is_labelled, space, hash_files(files, cache_directory)])
    label = normalize_filename(directory.name)
    prefix = re.sub("[^a-z0-9]+", "_", label.lower())[:MAX_NAME_PREFIX_LENGTH].strip("_")
    return UserDatasetSpec(
        name=f"{prefix or 'dataset'}_{digest[:8]}",
        label=label,
        size=len(files),
        directory=str(directory),
        spaces=(space,),
        source=source,
        status="user",
        caveat=CAVEAT,
        is_labelled=is_labelled,
        files=files,
    )


def define_user_datasets(directories: Sequence[Path], is_labelled: bool) -> list[UserDatasetSpec]:
    """Return the distinct datasets of `directories`, each labelled by a unique path suffix."""
    datasets: dict[str, UserDatasetSpec] = {}
    for directory in directories:
        dataset = define_user_dataset(directory, is_labelled)
        other_parts = [other.parts for other in directories if other != directory]
        length = 1
        while directory.parts[-length:] in [parts[-length:] for parts in other_parts]:
            length += 1
        label = normalize_filename(Path(*directory.parts[-length:]).as_posix())
        datasets.setdefault(dataset.name, replace(dataset, label=label))
    return list(datasets.values())


def resolve_class_directories(names: Sequence[str], root: Path) -> dict[str, str]:
    """Return the wnid of each class directory, named by wnid, class index or class name."""
    numbers = sorted(int(name) for name in names if name.isdecimal())
    is_enumeration = numbers in (list(range(len(names))), list(range(1, len(names) + 1)))
    if is_enumeration and numbers != list(range(IMAGENET_CLASS_COUNT)):
        raise PaperlibError(
            f"The class directories of {root} are numbered {numbers[0]} to {numbers[-1]}, which "
            "may be the dataset's own numbering instead of ImageNet's class indices, 0 to 999. "
            "Name each directory by its wnid, such as n01440764."
        )
    names_by_wnid: dict[str, str] = {}
    for name in names:
        wnids = find_wnids(name)
        if not wnids:
            raise PaperlibError(
                f"The directory {name!r} in {root} is not an ImageNet-1K class. Name it by wnid "
                "(n01440764), class index (0) or class name (tench), or move it out."
            )
        if len(wnids) > 1:
            raise PaperlibError(
                f"The directory {name!r} in {root} is ambiguous: it names {' and '.join(wnids)}. "
                "Rename it to one of these wnids."
            )
        if wnids[0] in names_by_wnid:
            raise PaperlibError(
                f"The directories {names_by_wnid[wnids[0]]!r} and {name!r} in {root} both name "
                f"the class {wnids[0]}. Merge them."
            )
        names_by_wnid[wnids[0]] = name
    return {name: wnid for wnid, name in names_by_wnid.items()}
