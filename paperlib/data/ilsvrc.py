"""The distributions of the ILSVRC2012 validation set: their file names, labels and archives.

The official tar and Hugging Face's Parquet files are unpacked once. Images are read in id order,
which is not the order of the rows, and Parquet has no random access to a row.
"""

import io
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paperlib.catalog.datasets import DatasetSpec
from paperlib.catalog.labels import get_label_space
from paperlib.data.download import extract_archive, get_archive_path, has_checksum
from paperlib.errors import MissingInputError

DEVKIT = "ILSVRC2012_devkit_t12"
DEVKIT_MEMBERS = (
    f"{DEVKIT}/data/meta.mat",
    f"{DEVKIT}/data/ILSVRC2012_validation_ground_truth.txt",
)
KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC/val"
KAGGLE_LABELS = "LOC_val_solution.csv"
SHARD_PATTERN = "validation*.parquet"
PARQUET_BATCH_SIZE = 100
# Hugging Face appends the wnid to the official name.
_FILENAME = re.compile(r"(?P<stem>ILSVRC2012_val_\d{8})(_(?P<wnid>n\d{8}))?\.(?i:jpe?g)")
_KAGGLE_ROW = re.compile(r"(ILSVRC2012_val_\d{8})[^\w\r\n]+(n\d{8})")  # with any separator


def get_official_filename(filename: str) -> str | None:
    """Return the name of a validation image in the official tar, or None for any other file."""
    match = _FILENAME.fullmatch(filename)
    return f"{match['stem']}.JPEG" if match else None


def label_flat_files(paths: list[Path], labels_directory: Path) -> list[tuple[str, Path]]:
    """Return the id `<wnid>/<official file name>` and the path of each file."""
    matches = [_FILENAME.fullmatch(path.name) for path in paths]
    needs_labels = any(match and not match["wnid"] for match in matches)
    wnids = read_labels(labels_directory) if needs_labels else {}
    files = []
    for path, match in zip(paths, matches, strict=True):
        wnid = match and (match["wnid"] or wnids.get(match["stem"]))
        if not (match and wnid):
            raise MissingInputError(
                f"{path} is not an ImageNet validation image, or the labels in {labels_directory} "
                "lack it. Move it out, or download the labels again."
            )
        files.append((f"{wnid}/{match['stem']}.JPEG", path))
    return files


def read_labels(directory: Path) -> dict[str, str]:
    """Return the wnid of each file stem: from the devkit, its archive, or Kaggle's table."""
    from scipy.io.matlab import MatReadError

    read_errors = (OSError, EOFError, ValueError, LookupError, tarfile.TarError, zlib.error)
    source = directory / DEVKIT
    try:
        if all((directory / name).exists() for name in DEVKIT_MEMBERS):
            return _parse_devkit(*[(directory / name).read_bytes() for name in DEVKIT_MEMBERS])
        source = directory / f"{DEVKIT}.tar.gz"
        if source.exists():
            with tarfile.open(source) as tar:
                members = filter(None, map(tar.extractfile, DEVKIT_MEMBERS))
                return _parse_devkit(*[member.read() for member in members])
        source = directory / KAGGLE_LABELS
        if source.exists():
            rows = _KAGGLE_ROW.findall(source.read_text("latin-1"))
            if not rows:
                raise ValueError("no row has an image's name followed by a wnid")
            return dict(rows)
    except (*read_errors, MatReadError) as error:
        raise MissingInputError(
            f"{source} cannot be read as ImageNet's labels ({error}). Download it again."
        ) from error
    raise MissingInputError(
        f"ImageNet's labels are not in {directory}. Put {DEVKIT}.tar.gz from image-net.org there, "
        f"or Kaggle's {KAGGLE_LABELS}."
    )


def find_archives(dataset: DatasetSpec, directory: Path) -> list[Path]:
    """Return the official tar in `directory`, else the Parquet shards, else an empty list."""
    if dataset.archive and get_archive_path(dataset.archive, directory).exists():
        return [get_archive_path(dataset.archive, directory)]
    return sorted(directory.glob(SHARD_PATTERN)) or sorted(directory.glob(f"data/{SHARD_PATTERN}"))


def check_archives(dataset: DatasetSpec, paths: list[Path]) -> None:
    """Raise MissingInputError for absent labels or shards, without reading any image."""
    if paths[0].suffix == ".tar":
        read_labels(paths[0].parent)
        return
    from pyarrow import parquet

    row_count = 0
    for path in paths:
        with _report_unreadable_shard(path):
            row_count += parquet.read_metadata(path).num_rows
    if row_count != dataset.size:
        raise MissingInputError(
            f"{paths[0].parent / SHARD_PATTERN} contain {row_count:,} images, but {dataset.label} "
            f"has {dataset.size:,}, so they are incomplete or another dataset. Download every "
            "validation file of ILSVRC/imagenet-1k, and no other."
        )


def unpack_archives(dataset: DatasetSpec, paths: list[Path], output_directory: Path) -> None:
    """Write the images of the official tar or of the Parquet shards to `output_directory`."""
    output_directory.mkdir()
    if paths[0].suffix == ".tar":
        assert dataset.archive
        assert dataset.archive.checksum
        if not has_checksum(paths[0], dataset.archive.checksum):
            raise MissingInputError(
                f"{paths[0]} is incomplete or another file: its checksum is wrong. Download it "
                "again."
            )
        extract_archive(paths[0], output_directory)
        return
    for path in paths:
        for image_id, content in _iter_shard_images(path):
            (output_directory / image_id).parent.mkdir(exist_ok=True)
            (output_directory / image_id).write_bytes(content)


def _parse_devkit(metadata: bytes, ground_truth: bytes) -> dict[str, str]:
    """The devkit's class numbers are not in wnid order, so `metadata` translates them."""
    from scipy.io import loadmat

    synsets = loadmat(io.BytesIO(metadata), squeeze_me=True)["synsets"]
    wnids = dict(zip(map(int, synsets["ILSVRC2012_ID"]), synsets["WNID"], strict=True))
    return {
        f"ILSVRC2012_val_{number:08d}": wnids[int(class_number)]
        for number, class_number in enumerate(ground_truth.split(), start=1)
    }


def _iter_shard_images(path: Path) -> Iterator[tuple[str, bytes]]:
    from pyarrow import parquet

    wnids = dict(enumerate(get_label_space("imagenet").names))
    # Without a buffer size, or with pre-buffering, pyarrow reads the whole file ahead.
    with (
        _report_unreadable_shard(path),
        parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file,
    ):
        for batch in file.iter_batches(PARQUET_BATCH_SIZE, use_threads=False):
            for row in batch.to_pylist():
                image, label = row["image"], row["label"]
                filename = get_official_filename(Path(image["path"] or "").name)
                if not filename:
                    raise ValueError(f"{image['path']!r} is not a validation image's name")
                if label not in wnids or not image["bytes"]:
                    raise ValueError(f"{filename} lacks its pixels, or a label from 0 to 999")
                yield f"{wnids[label]}/{filename}", image["bytes"]


@contextmanager
def _report_unreadable_shard(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"it has no column {error}" if isinstance(error, KeyError) else error
        raise MissingInputError(
            f"{path} cannot be read as ImageNet ({cause}). Download it again from "
            "ILSVRC/imagenet-1k."
        ) from error
