"""Splitting a user's directory into training, test and OOD images that share no pixels."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import PIL
from PIL import Image

from paperlib.catalog.datasets import CIFAR_IMAGE_SIZE
from paperlib.data.decoding import check_headers, decode_oriented_image
from paperlib.data.image_folder import (
    TEST_NAMES,
    TRAIN_NAMES,
    find_dataset_root,
    get_class_name,
    list_images,
    list_labelled_images,
    scan_directory,
)
from paperlib.data.loader import map_in_threads
from paperlib.errors import PaperlibError
from paperlib.fileio import cache_by_file_state, hash_value
from paperlib.progress import create_progress_bar

IMAGES_PER_TEST_IMAGE = 5
# A tenth of the training images, and so at least one, is held out to select a learning rate.
MIN_IMAGE_COUNTS = {"train": 10, "test": 2, "outliers": 2}


@dataclass(frozen=True)
class UserImage:
    """One of a user's image files."""

    path: Path
    class_name: str  # empty for an OOD image
    id: str  # the hash of its decoded pixels
    has_cifar_size: bool


@dataclass(frozen=True)
class Layout:
    """A user's training and test directories. The files are keyed by `<class>/<file>`."""

    root: Path
    classes: list[str]
    train_files: dict[str, Path]
    test_files: dict[str, Path]  # empty without a test directory
    test_directory: Path | None
    unused_paths: list[Path]  # next to the training and test directories


@dataclass(frozen=True)
class UserSplit:
    """The use of each of a user's images."""

    layout: Layout
    images: dict[str, list[UserImage]]  # by the keys of MIN_IMAGE_COUNTS, each in its fixed order
    excluded: dict[str, list[UserImage]]  # by the reason


def read_layout(directory: Path) -> Layout:
    """List a directory of class directories, or of `train/` and `test/` with those inside."""
    root = find_dataset_root(directory)
    entries = scan_directory(root)
    train_directory = _find_by_name(entries.directories, TRAIN_NAMES)
    test_directory = _find_by_name(entries.directories, TEST_NAMES)
    if train_directory and test_directory:
        paths = entries.directories + entries.images
        unused_paths = [path for path in paths if path not in (train_directory, test_directory)]
    else:
        # Otherwise `train` and `eval` would pass for two classes. A class may be named `train`.
        split_directory = train_directory or test_directory
        if split_directory and scan_directory(split_directory).has_only_directories:
            raise PaperlibError(
                f"{root} has {split_directory.name}/ but no "
                f"{'test' if train_directory else 'train'}/ next to it. Add that, or give "
                f"{split_directory} itself to have it split."
            )
        train_directory, test_directory, unused_paths = root, None, []
    classes, train_files = _list_nonempty_classes(train_directory)
    if len(classes) < 2:
        raise PaperlibError(
            f"{train_directory} has only one class, {classes[0]!r}. Add a directory of images "
            "for another."
        )
    test_classes, test_files = (
        _list_nonempty_classes(test_directory) if test_directory else ([], {})
    )
    for name in test_classes:
        if name not in classes:
            raise PaperlibError(
                f"{test_directory} has the class {name!r}, which {train_directory} lacks. Use the "
                "same spelling in both, add training images for it, or move it out."
            )
    return Layout(root, classes, train_files, test_files, test_directory, unused_paths)


def split_images(layout: Layout, ood_directory: Path | None, cache_directory: Path) -> UserSplit:
    """Exclude duplicates, split off test images if `layout` has none, and order each split."""
    train = _identify_images(layout.train_files, cache_directory)
    test = _identify_images(layout.test_files, cache_directory)
    ood_files = list_images(ood_directory) if ood_directory else {}
    outliers = _identify_images(ood_files, cache_directory, is_labelled=False)

    classes_by_id = defaultdict(set)
    for image in train + test:
        classes_by_id[image.id].add(image.class_name)
    excluded: dict[str, list[UserImage]] = defaultdict(list)
    first_uses: dict[str, str] = {}

    def remove_duplicates(images: Iterable[UserImage], use: str) -> list[UserImage]:
        distinct = []
        for image in images:
            if image.class_name and len(classes_by_id[image.id]) > 1:
                excluded["same pixels under two classes"].append(image)
            elif image.id in first_uses:
                excluded[f"same pixels as {first_uses[image.id]}"].append(image)
            else:
                first_uses[image.id] = use
                distinct.append(image)
        return distinct

    test = remove_duplicates(test, "a test image")  # first, so that the training copy is excluded
    train = remove_duplicates(train, "an image in its class")
    first_uses = dict.fromkeys(first_uses, "a training or test image")
    outliers = remove_duplicates(outliers, "another outlier")

    _check_class_sizes(layout, train)
    if not layout.test_directory:
        train, test = _split_off_test_images(train)
    splits = {"train": train, "test": test}
    if ood_directory:
        splits["outliers"] = outliers
    for name, images in splits.items():
        if len(images) < MIN_IMAGE_COUNTS[name]:
            raise PaperlibError(
                f"{ood_directory if name == 'outliers' else layout.root} has too few images: "
                f"{len(images)} for {name}, not counting duplicates, where "
                f"{MIN_IMAGE_COUNTS[name]} are needed. Add more."
            )
    ordered = {name: _interleave_classes(images) for name, images in splits.items()}
    return UserSplit(layout, ordered, dict(excluded))


def hash_pixels(image: Image.Image) -> str:
    """Return the id of a decoded image: 16 hex digits of the SHA-256 of its size and pixels."""
    digest = hashlib.sha256(f"{image.width}x{image.height}".encode())
    digest.update(image.tobytes())
    return digest.hexdigest()[:16]


def hash_user_images(images: Iterable[UserImage]) -> str:
    """Return the digest of the images' pixels and classes, in order."""
    return hash_value([(image.id, image.class_name) for image in images])


def _find_by_name(directories: Sequence[Path], names: Sequence[str]) -> Path | None:
    return next((path for name in names for path in directories if path.name.lower() == name), None)


def _list_nonempty_classes(directory: Path) -> tuple[list[str], dict[str, Path]]:
    classes, files = list_labelled_images(directory)
    empty_classes = sorted(set(classes) - set(map(get_class_name, files)))
    if empty_classes:
        raise PaperlibError(
            f"{directory} has no image of the class {empty_classes[0]!r}. Add some, or remove its "
            "directory."
        )
    return classes, files


def _identify_images(
    files: Mapping[str, Path], cache_directory: Path, is_labelled: bool = True
) -> list[UserImage]:
    def identify_file(path: Path) -> tuple[str, bool]:
        image = decode_oriented_image(path)
        return hash_pixels(image), image.size == (CIFAR_IMAGE_SIZE, CIFAR_IMAGE_SIZE)

    def identify_files() -> str:
        check_headers(files.values())
        identities = []
        with create_progress_bar("Checking", len(files), "image") as progress_bar:
            for identity in map_in_threads(identify_file, files.values()):
                identities.append(identity)
                progress_bar.update()
        return json.dumps(identities)

    if not files:
        return []
    cache_key = f"pixel ids by Pillow {PIL.__version__}"
    identities = json.loads(cache_by_file_state(files, cache_directory, identify_files, cache_key))
    return [
        UserImage(path, get_class_name(name) if is_labelled else "", *identity)
        for (name, path), identity in zip(files.items(), identities, strict=True)
    ]


def _check_class_sizes(layout: Layout, train: Iterable[UserImage]) -> None:
    counts = Counter(image.class_name for image in train)
    min_count, purpose = (1, "training") if layout.test_directory else (2, "a split")
    for name in layout.classes:
        if counts[name] < min_count:
            raise PaperlibError(
                f"{layout.root} has too few images of the class {name!r} for {purpose}: "
                f"{counts[name]}, not counting duplicates. Add more, or remove the class."
            )


def _group_by_class(images: Iterable[UserImage]) -> list[list[UserImage]]:
    """Sort each class by pixel hash: a shuffle that depends on no file name or seed."""
    groups = defaultdict(list)
    for image in sorted(images, key=lambda image: (image.class_name, image.id)):
        groups[image.class_name].append(image)
    return list(groups.values())


def _split_off_test_images(images: Iterable[UserImage]) -> tuple[list[UserImage], list[UserImage]]:
    train, test = [], []
    for group in _group_by_class(images):
        test_count = max(1, round(len(group) / IMAGES_PER_TEST_IMAGE))
        test += group[:test_count]
        train += group[test_count:]
    return train, test


def _interleave_classes(images: Iterable[UserImage]) -> list[UserImage]:
    """Put one image of each class first, then the classes in proportion: a prefix is stratified."""
    positions = {}
    for group in _group_by_class(images):
        for rank, image in enumerate(group):
            positions[image] = rank / len(group)
    return sorted(positions, key=positions.__getitem__)
