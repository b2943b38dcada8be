"""Listing a user's directories, and selecting subsets."""

import os

import pytest

from paperlib.data.image_folder import list_labelled_images, select_subset
from paperlib.errors import PaperlibError
from tests.support.archives import create_empty_files


def test_unpacked_archive_is_listed_like_a_clean_directory(tmp_path, caplog):
    ignored = [".ipynb_checkpoints/a.png", "cat/._a.JPG", "cat/Thumbs.db", ".DS_Store"]
    images = ["cafe\N{COMBINING ACUTE ACCENT}/c.webp", "cat/a.JPG", "dog/deep/b.png"]
    images.append(os.fsdecode(b"dog/\xe9.png"))
    create_empty_files(tmp_path / "set", *ignored, *images, "dog/notes.txt")
    create_empty_files(tmp_path, "__MACOSX/set/cat/a.JPG", "README.md")
    classes, files = list_labelled_images(tmp_path)
    assert classes == ["café", "cat", "dog"]
    assert list(files) == ["café/c.webp", "cat/a.JPG", r"dog/\xe9.png", "dog/deep/b.png"]
    assert caplog.text.rstrip().endswith(": dog/notes.txt")


def test_list_images_rejects_unlabelled_files_and_symlink_loops(tmp_path):
    create_empty_files(tmp_path, "cat/a.png", "dog/b.png", "stray.png")
    with pytest.raises(PaperlibError, match=r"stray\.png is not in a class directory"):
        list_labelled_images(tmp_path)
    (tmp_path / "stray.png").unlink()
    for target, cause in [(tmp_path, "a directory that contains it"), ("absent", "broken link")]:
        (tmp_path / "cat/link").symlink_to(target)
        with pytest.raises(PaperlibError, match=cause):
            list_labelled_images(tmp_path)
        (tmp_path / "cat/link").unlink()


def test_splits_are_not_read_as_classes(tmp_path):
    create_empty_files(tmp_path, "Train/cat/a.png", "test/cat/b.png")
    with pytest.raises(PaperlibError, match="Give the directory of the test split"):
        list_labelled_images(tmp_path)


def test_subsets_are_nested_and_independent_of_file_order():
    files = dict.fromkeys(f"n{index % 10}/{index}.jpg" for index in range(500))
    subset = select_subset(files, 50)
    assert len(subset) == 50
    assert subset.keys() < select_subset(files, 200).keys()
    assert list(select_subset(dict(reversed(files.items())), 50)) == list(subset)
    assert len({image_id.partition("/")[0] for image_id in subset}) == 10
