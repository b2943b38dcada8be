"""Listing directories of images, as archives and other operating systems leave them."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from paperlib.errors import PaperlibError, format_names, warn_once
from paperlib.fileio import hash_value

MAX_IMAGE_COUNT = 1_000_000
MAX_WRAPPER_DEPTH = 8
SUBSET_SEED = 0
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
    # These cannot be decoded. They count as images so that they raise an error and are not skipped.
    *(".heic", ".heif", ".jxl", ".jp2", ".svg", ".eps", ".psd", ".dng", ".cr2", ".nef", ".dcm"),
}
# These names match in any letter case, and an earlier name takes precedence.
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
CLASS_LIST_FILENAMES = ("classes.txt", "classes.csv")
IGNORED_FILENAMES = {
    *("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r")
}


@dataclass(frozen=True)
class DirectoryEntries:
    """The sorted entries of one directory."""

    directories: list[Path]
    images: list[Path]
    other_files: list[Path]

    @property
    def has_only_directories(self) -> bool:
        """Whether it has subdirectories and no image."""
        return bool(self.directories) and not self.images


def scan_directory(directory: Path) -> DirectoryEntries:
    """Return the entries of `directory`, except hidden ones and IGNORED_FILENAMES."""
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        raise PaperlibError(
            f"Cannot list {directory}: {error.strerror}. Give an unpacked directory of images."
        ) from error
    listing = DirectoryEntries([], [], [])
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in IGNORED_FILENAMES:
            continue
        path = directory / entry.name
        if entry.is_dir():
            listing.directories.append(path)
        elif not entry.is_file():
            raise PaperlibError(f"{path} is a broken link or a special file. Repair or remove it.")
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            listing.images.append(path)
        else:
            listing.other_files.append(path)
    return listing


def find_dataset_root(root: Path) -> Path:
    """Descend through wrappers that hold only one directory of directories, as archives create."""
    for _ in range(MAX_WRAPPER_DEPTH):
        entries = scan_directory(root)
        if entries.images or len(entries.directories) != 1:
            break
        if not scan_directory(entries.directories[0]).has_only_directories:
            break
        root = entries.directories[0]
    return root


def list_images(root: Path) -> dict[str, Path]:
    """Return every image below `root` by id, in id order. An id is the path relative to `root`."""
    images: dict[str, Path] = {}
    other_files: list[Path] = []
    for image_id, path in _walk_images(root, "", other_files, frozenset()):
        if image_id in images:
            raise PaperlibError(
                f"Duplicate image id {image_id!r}: {path} and {images[image_id]} are equal after "
                "Unicode NFC normalization. Rename one file."
            )
        images[image_id] = path
        if len(images) > MAX_IMAGE_COUNT:
            raise PaperlibError(f"{root} has more than {MAX_IMAGE_COUNT:,} images. Give a subset.")
    skipped = [
        str(path.relative_to(root))
        for path in other_files
        if path.name.lower() not in CLASS_LIST_FILENAMES
    ]
    if skipped:
        warn_once(f"Skipped files in {root} that have no image suffix: {format_names(skipped)}")
    if not images:
        raise PaperlibError(f"{root} contains no images. Give a directory of JPEG or PNG files.")
    return dict(sorted(images.items()))


def list_labelled_images(root: Path) -> tuple[list[str], dict[str, Path]]:
    """Return the sorted class names, even of empty directories, and images by `<class>/<file>`."""
    root = find_dataset_root(root)
    entries = scan_directory(root)
    if entries.images:
        raise PaperlibError(
            f"{entries.images[0]} is not in a class directory, so it has no label. Give a "
            "directory that contains one subdirectory per class and no other images."
        )
    splits = [path for path in entries.directories if path.name.lower() in TRAIN_NAMES + TEST_NAMES]
    for split in splits:
        if len(splits) > 1 and scan_directory(split).has_only_directories:
            raise PaperlibError(
                f"{root} contains the splits of a dataset, such as {split.name}/, instead of its "
                "classes. Give the directory of the test split."
            )
    return sorted(normalize_filename(path.name) for path in entries.directories), list_images(root)


def select_subset(files: dict[str, Path], count: int) -> dict[str, Path]:
    """Return a seeded subset in id order. It depends only on the ids, and subsets are nested."""
    if count >= len(files):
        return files
    selected = sorted(files, key=lambda image_id: hash_value([SUBSET_SEED, image_id]))[:count]
    return {image_id: files[image_id] for image_id in sorted(selected)}


def get_class_name(image_id: str) -> str:
    """Return the class directory of the id `<class>/<file>`."""
    return image_id.partition("/")[0]


def normalize_filename(name: str) -> str:
    """Return `name` in NFC, with any bytes that are not UTF-8 escaped. macOS stores NFD."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _walk_images(
    directory: Path, prefix: str, other_files: list[Path], ancestors: frozenset[Path]
) -> Iterator[tuple[str, Path]]:
    resolved = directory.resolve()
    if resolved in ancestors:
        raise PaperlibError(f"{directory} links to a directory that contains it. Remove the link.")
    entries = scan_directory(directory)
    other_files += entries.other_files
    for path in entries.images:
        yield prefix + normalize_filename(path.name), path
    for path in entries.directories:
        inner_prefix = f"{prefix}{normalize_filename(path.name)}/"
        yield from _walk_images(path, inner_prefix, other_files, ancestors | {resolved})
