"""ImageNet's validation set in each of its distributions, and the datasets derived from it."""

import errno
import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from paperlib.catalog.cifar import CIFAR10_MAPPING
from paperlib.catalog.datasets import DatasetSlice, define_mapped
from paperlib.catalog.imagenet import IMAGENET, IMAGENET_SAMPLE, IMAGENET_VAL_5K
from paperlib.catalog.labels import get_label_space
from paperlib.catalog.preprocessing import PAPER
from paperlib.data.directory import DataDirectory
from paperlib.data.fetch import fetch_inputs, list_missing_inputs
from paperlib.data.file_datasets import list_files
from paperlib.data.ilsvrc import KAGGLE_LABELS, read_labels
from paperlib.errors import MissingInputError
from paperlib.fileio import hash_value
from tests.support.archives import (
    DEVKIT,
    LAYOUTS,
    create_empty_files,
    generate_images,
    write_files,
    write_imagenet,
)

FILES = generate_images(IMAGENET, 12)
TAR, SHARD = "imagenet/ILSVRC2012_img_val.tar", "imagenet/data/validation-00001-of-00002.parquet"


def hash_contents(files):
    return hash_value({name: hashlib.sha256(files[name]).hexdigest() for name in files})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_ids_and_digest(layout, data):
    dataset = write_imagenet(data.path, layout, FILES)
    assert data.has_dataset(dataset)
    assert list(data.list_files(dataset)) == sorted(FILES)
    assert data.hash_images(DatasetSlice(dataset, 12)) == hash_contents(FILES)
    assert list_missing_inputs([dataset], [], data) == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_val_5k_is_the_same_from_its_directory_and_from_every_layout(layout, data, tmp_path):
    files = generate_images(IMAGENET, 18, wnids=["n01440764", "n01443537", "n01484850"])
    lowest_numbered = dict(list(files.items())[:15])  # the classes alternate
    dataset = replace(IMAGENET_VAL_5K, size=15, parent=write_imagenet(data.path, layout, files))
    own_data = DataDirectory(tmp_path / "own", tmp_path / "digests")
    assert not own_data.has_dataset(dataset)
    write_files(own_data.path / dataset.directory, lowest_numbered)
    for source in (data, own_data):
        assert source.has_dataset(dataset)
        source.require_images(DatasetSlice(dataset, 15))
        assert list(source.list_files(dataset)) == sorted(lowest_numbered)
        assert source.hash_images(DatasetSlice(dataset, 15)) == hash_contents(lowest_numbered)


def test_mapped_dataset_has_the_mapped_images_and_labels(data):
    wnids = ["n02690373", "n02123045", "n03000134"]  # airliner, tabby cat, chainlink fence
    parent = write_imagenet(data.path, "classes", generate_images(IMAGENET, 6, wnids=wnids))
    mapped, downscaled = define_mapped(parent, 4, CIFAR10_MAPPING, "CIFAR-10")
    source = data.open_images(DatasetSlice(mapped, 4), PAPER)
    assert source.labels.tolist() == [3, 3, 0, 0]
    assert source.load([0]).shape == (1, 224, 224, 3)
    assert data.open_images(DatasetSlice(downscaled, 4), PAPER).load([0]).shape == (1, 32, 32, 3)


@pytest.mark.parametrize("count", [11, 13])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_missing_or_extra_image_is_reported_as_incomplete(layout, count, data):
    dataset = write_imagenet(data.path, layout, generate_images(IMAGENET, count), size=12)
    with pytest.raises(MissingInputError, match=rf"{count} images.* has 12, so .* incomplete"):
        data.list_files(dataset)
    assert data.hash_images(DatasetSlice(dataset, 12)) is None
    assert list_missing_inputs([dataset], [], data)


@pytest.mark.parametrize("layout", ["classes", "parquet", "parquet_names"])
def test_duplicate_does_not_replace_a_missing_image(layout, data):
    files = generate_images(IMAGENET, 11) | {"n01440764/ILSVRC2012_val_00000001.JPEG": b"copy"}
    with pytest.raises(MissingInputError, match=r"00000001\.JPEG 2 times, so it is incomplete"):
        data.list_files(write_imagenet(data.path, layout, files))


@pytest.mark.parametrize("layout", ["tar", "parquet"])
def test_archives_are_unpacked_by_fetching_and_not_by_listing_or_hashing(layout, data):
    dataset = write_imagenet(data.path, layout, FILES)
    (entry,) = list_missing_inputs([dataset], [], data)
    assert (entry.download_bytes, entry.manual_steps) == (0, "")
    assert data.hash_images(DatasetSlice(dataset, 12)) is None
    assert data.hash_images(DatasetSlice(replace(IMAGENET_VAL_5K, parent=dataset), 5)) is None
    assert not (data.path / dataset.directory).exists()
    assert fetch_inputs([entry], data) == []
    assert list_missing_inputs([dataset], [], data) == []
    assert data.hash_images(DatasetSlice(dataset, 12)) == hash_contents(FILES)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("tar", TAR),
        ("tar", f"imagenet/{DEVKIT}.tar.gz"),
        ("flat", f"imagenet/{DEVKIT}/data/meta.mat"),
        ("kaggle", "imagenet/LOC_val_solution.csv"),
        ("parquet", SHARD),
    ],
)
def test_truncated_file_is_rejected(layout, name, data):
    dataset, path = write_imagenet(data.path, layout, FILES), data.path / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(MissingInputError, match=r"(?i)download (it|the labels) again"):
        data.list_files(dataset)


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("label", -1, "label from 0 to 999"),
        ("image", {"bytes": b"x", "path": None}, "not a validation image's name"),
        ("label", None, "no column 'label'"),
    ],
)
def test_other_parquet_files_are_rejected(column, value, cause, data):
    dataset = write_imagenet(data.path, "parquet", FILES)
    table = parquet.read_table(data.path / SHARD).drop_columns(column)
    if value is not None:
        table = table.append_column(column, pyarrow.array([value] * len(table)))
    parquet.write_table(table, data.path / SHARD)
    with pytest.raises(MissingInputError, match=rf"00002\.parquet cannot be read.*{cause}"):
        data.list_files(dataset)
    assert not (data.path / dataset.directory).exists()


def test_interrupted_unpacking_is_never_used(data, monkeypatch):
    dataset = write_imagenet(data.path, "parquet", FILES)
    create_empty_files(data.path / "imagenet/.val.unfinished/val", "n01440764/leftover.JPEG")

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", raise_disk_full)
        with pytest.raises(MissingInputError, match="the disk is full"):
            data.list_files(dataset)
    assert list(data.list_files(dataset)) == sorted(FILES)


def test_flat_images_without_labels_report_where_the_labels_go(data):
    dataset = write_imagenet(data.path, "flat", FILES)
    shutil.rmtree(data.path / "imagenet" / DEVKIT)
    (entry,) = list_missing_inputs([dataset], [], data)
    assert f"not in {data.path / 'imagenet'}. Put {DEVKIT}.tar.gz" in entry.manual_steps


@pytest.mark.parametrize("separator", [",", ";", "\t", ' ,"'])
def test_kaggle_labels_are_read_after_a_spreadsheet_saved_them(separator, tmp_path):
    row = f"ILSVRC2012_val_00000007{separator}n01440764 1 2"
    lines = ["Labels", "imageid,predictionstring", row, ",", ""]
    (tmp_path / KAGGLE_LABELS).write_text("\r\n".join(lines), "utf-8-sig")
    assert read_labels(tmp_path) == {"ILSVRC2012_val_00000007": "n01440764"}


def test_real_devkit_labels_50000_flat_files_and_selects_val_5k(real_data, data):
    if not (real_data / DEVKIT).is_dir():
        pytest.skip("the real data has no devkit")
    shutil.copytree(real_data / DEVKIT, data.path / "imagenet" / DEVKIT)
    (data.path / "imagenet/val").mkdir()
    for number in range(1, 50_001):
        (data.path / f"imagenet/val/ILSVRC2012_val_{number:08d}.JPEG").touch()
    ids = data.list_files(IMAGENET).keys()
    assert set(np.bincount(get_label_space("imagenet").get_labels(ids))) == {50}
    assert list_files(IMAGENET_SAMPLE, real_data).keys() <= ids
    selected_ids = list(data.list_files(IMAGENET_VAL_5K))
    assert len(selected_ids) == 5000
    numbers = [int(image_id[-13:-5]) for image_id in selected_ids[:5]]
    assert numbers == [293, 2138, 3014, 6697, 7197]  # as in the public copy of val-5k
