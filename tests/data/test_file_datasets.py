"""Listing the catalog's datasets of image files."""

from dataclasses import replace

import pytest

from paperlib.catalog.imagenet import IMAGENET_A, IMAGENET_C, IMAGENET_R, REAL_BENCHMARK
from paperlib.catalog.labels import get_label_space
from paperlib.errors import MissingInputError
from tests.support.archives import create_empty_files


def test_unpacked_archive_is_listed_without_its_other_files(data):
    expected = ["n01498041/0.0001_ray _ ray_0.9.jpg", "n01531178/b.JPEG"]
    ignored = ["README.txt", ".ipynb_checkpoints/c.jpg", "n01498041/._d.jpg", "n01531178/Thumbs.db"]
    create_empty_files(data.path / "imagenet-a", *expected, *ignored, "__MACOSX/e.jpg")
    ids = list(data.list_files(replace(IMAGENET_A, size=2)))
    assert ids == expected
    assert get_label_space("imagenet_a").get_labels(ids) == [0, 1]


def test_unknown_class_directory_is_named(data):
    create_empty_files(data.path / "imagenet-a", "n01498041/a.jpg", "n01443537/b.jpg")
    with pytest.raises(MissingInputError, match="n01443537 is not a class of ImageNet-A"):
        data.list_files(replace(IMAGENET_A, size=2))


def test_incomplete_dataset_is_rejected(data):
    create_empty_files(data.path / "imagenet-r", "n01443537/b.jpg")
    with pytest.raises(MissingInputError, match=r"contains 1 images .* has 30,000"):
        data.list_files(IMAGENET_R)


def test_broken_link_makes_only_its_dataset_missing(data):
    create_empty_files(data.path / "imagenet-r", "n01443537/b.jpg")
    (data.path / "imagenet-r/n01443537/c.jpg").symlink_to("absent")
    with pytest.raises(MissingInputError, match=r"c\.jpg is a broken link"):
        data.list_files(replace(IMAGENET_R, size=2))


@pytest.mark.parametrize(
    "dataset", [*REAL_BENCHMARK.roles, IMAGENET_C.parts[0]], ids=lambda dataset: dataset.name
)
def test_missing_dataset_reports_its_url_and_directory(dataset, data):
    assert not data.has_dataset(dataset)
    with pytest.raises(MissingInputError) as error:
        data.list_files(dataset)
    origin = dataset.parent or dataset
    assert origin.archive.url in str(error.value)
    assert str(data.path / origin.directory) in str(error.value)
