"""The catalog's datasets of image files: locating, unpacking and listing them."""

import tarfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paperlib.catalog.datasets import DatasetSpec
from paperlib.catalog.labels import get_label_space
from paperlib.data import ilsvrc
from paperlib.data.download import (
    describe_error,
    download_archive,
    extract_archive,
    get_archive_path,
)
from paperlib.data.image_folder import get_class_name, scan_directory
from paperlib.errors import MissingInputError, PaperlibError
from paperlib.fileio import create_staging_directory

BENCHMARK_SUFFIXES = {".jpg", ".jpeg", ".png"}


def find_image_directory(dataset: DatasetSpec, data_directory: Path) -> Path | None:
    """Return the directory of the dataset's own image files, or None."""
    candidates = [data_directory / dataset.directory]
    if dataset.layout == "ilsvrc":
        candidates.append(candidates[0].parent / ilsvrc.KAGGLE_IMAGES)
    return next((path for path in candidates if path.is_dir()), None)


def find_packed_files(dataset: DatasetSpec, data_directory: Path) -> list[Path]:
    """Return the files that ImageNet has yet to be unpacked from."""
    if dataset.layout != "ilsvrc" or find_image_directory(dataset, data_directory):
        return []
    return ilsvrc.find_archives(dataset, (data_directory / dataset.directory).parent)


def list_files(dataset: DatasetSpec, data_directory: Path) -> dict[str, Path]:
    """Return the images by id `<class>/<file name>`, in id order, unpacking ImageNet if needed.

    Raises:
        MissingInputError: The dataset is absent or incomplete.
    """
    packed_files = find_packed_files(dataset, data_directory)
    if packed_files:
        _unpack_imagenet(dataset, packed_files, data_directory)
    root = find_image_directory(dataset, data_directory)
    if not root:
        raise MissingInputError(
            f"{dataset.label} is not at {data_directory / dataset.directory}. "
            f"{_describe_remedy(dataset, data_directory)}"
        )
    return _list_complete_dataset(dataset, root, data_directory)


def select_first_per_class(files: dict[str, Path], count: int) -> dict[str, Path]:
    """Return the first `count` files of each class. `files` is in id order."""
    seen_counts: Counter[str] = Counter()
    selected = {}
    for image_id, path in files.items():
        class_name = get_class_name(image_id)
        seen_counts[class_name] += 1
        if seen_counts[class_name] <= count:
            selected[image_id] = path
    return selected


def download_dataset(dataset: DatasetSpec, data_directory: Path) -> None:
    """Download and unpack the dataset's archive, unless its directory exists."""
    assert dataset.archive
    root = data_directory / dataset.directory
    archive_path = get_archive_path(dataset.archive, data_directory)
    remedy = f"Run the command again, or unpack {archive_path} in {data_directory} yourself."
    with _stage_dataset(dataset, root, remedy) as staging_directory:
        if root.exists():  # written by another process or by the user, and never replaced
            return
        had_archive = archive_path.exists()
        download_archive(dataset.archive, archive_path)
        extract_archive(archive_path, staging_directory)
        list_files(dataset, staging_directory)
        (staging_directory / dataset.directory).rename(root)
        if not had_archive:
            archive_path.unlink()


def _unpack_imagenet(dataset: DatasetSpec, packed_files: list[Path], data_directory: Path) -> None:
    root = data_directory / dataset.directory
    ilsvrc.check_archives(dataset, packed_files)
    remedy = "If that directory is read-only, link to its files from a data directory of your own."
    with _stage_dataset(dataset, root, remedy) as staging_directory:
        if root.exists():  # written by another process
            return
        print(f"Unpacking {dataset.label} to {root}", flush=True)
        staged_root = staging_directory / root.name
        ilsvrc.unpack_archives(dataset, packed_files, staged_root)
        _list_complete_dataset(dataset, staged_root, data_directory, origin=packed_files[0])
        staged_root.rename(root)


@contextmanager
def _stage_dataset(dataset: DatasetSpec, root: Path, remedy: str) -> Iterator[Path]:
    try:
        with create_staging_directory(root) as staging_directory:
            yield staging_directory
    except (OSError, tarfile.TarError) as error:
        raise MissingInputError(
            f"{dataset.label} could not be unpacked to {root} ({describe_error(error)}). {remedy}"
        ) from error


def _list_complete_dataset(
    dataset: DatasetSpec, root: Path, data_directory: Path, origin: Path | None = None
) -> dict[str, Path]:
    try:
        files = _assign_ids(dataset, root, data_directory)
    except PaperlibError as error:  # jobs that do not need this dataset can continue
        raise MissingInputError(str(error)) from error
    if dataset.is_labelled:
        class_names = {get_class_name(image_id) for image_id, _ in files}
        unknown_names = sorted(class_names - set(get_label_space(dataset.spaces[0]).names))
        if unknown_names:
            raise MissingInputError(
                f"The directory {root / unknown_names[0]} is not a class of {dataset.label}. "
                "Move it out, or give it its class's name."
            )
    remedy = _describe_remedy(dataset, data_directory)
    if dataset.archive:
        remedy = f"Move it away, and get the dataset again. {remedy}"
    if len(files) != dataset.size:
        raise MissingInputError(
            f"{origin or root} contains {len(files):,} images in its classes, but {dataset.label} "
            f"has {dataset.size:,}, so it is incomplete or another dataset. {remedy}"
        )
    if _is_ilsvrc(dataset):  # a second copy of one image would hide the absence of another
        filenames = Counter(image_id.partition("/")[2] for image_id, _ in files)
        filename, copy_count = filenames.most_common(1)[0]
        if copy_count > 1:
            raise MissingInputError(
                f"{origin or root} contains {filename} {copy_count} times, so it is incomplete. "
                f"{remedy}"
            )
    return dict(sorted(files))


def _assign_ids(dataset: DatasetSpec, root: Path, data_directory: Path) -> list[tuple[str, Path]]:
    wnids = {}
    if dataset.layout == "indices":
        wnids = {str(index): wnid for index, wnid in enumerate(get_label_space("imagenet").names)}
    entries = scan_directory(root)
    files = []
    for directory in entries.directories:
        class_name = wnids.get(directory.name, directory.name)
        for path in _select_benchmark_images(scan_directory(directory).images):
            official_name = ilsvrc.get_official_filename(path.name) if _is_ilsvrc(dataset) else None
            files.append((f"{class_name}/{official_name or path.name}", path))
    if dataset.layout == "ilsvrc" and not files:
        labels_directory = (data_directory / dataset.directory).parent
        return ilsvrc.label_flat_files(_select_benchmark_images(entries.images), labels_directory)
    return files


def _select_benchmark_images(paths: list[Path]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in BENCHMARK_SUFFIXES]


def _is_ilsvrc(dataset: DatasetSpec) -> bool:
    return (dataset.parent or dataset).layout == "ilsvrc"


def _describe_remedy(dataset: DatasetSpec, data_directory: Path) -> str:
    archive = dataset.archive
    if dataset.parent:
        parent_remedy = _describe_remedy(dataset.parent, data_directory)
        return f"Without that directory it is read from {dataset.parent.label}. {parent_remedy}"
    if not archive:
        return "It has no archive: restore the directory, or remove it to use the shipped records."
    if archive.is_gated:
        return (
            f"ImageNet is gated: register at image-net.org, and put {archive.url} and "
            f"{ilsvrc.DEVKIT}.tar.gz, from the same site, in "
            f"{(data_directory / dataset.directory).parent}. That directory may instead contain "
            "the validation Parquet files of huggingface.co/datasets/ILSVRC/imagenet-1k, or "
            f"Kaggle's {ilsvrc.KAGGLE_IMAGES} and {ilsvrc.KAGGLE_LABELS}."
        )
    if archive.checksum:
        return f"Run `paperlib fetch`, or download {archive.url} and unpack it in {data_directory}."
    return f"Download {archive.url} and unpack it in {data_directory}."
