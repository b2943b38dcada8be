"""A user's directories as a fine-tuning task, a shift dataset and an OOD dataset."""

import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from paperlib.catalog.datasets import DatasetSlice
from paperlib.catalog.labels import get_label_space
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.catalog.preprocessing import PAPER
from paperlib.config import InferenceConfig, load_config
from paperlib.data.user_datasets import define_user_dataset, define_user_task
from paperlib.errors import PaperlibError

UPSCALING = IMAGENET_MODELS["resnet18"].get_upscaling("paper")


@pytest.fixture
def write_images():
    """Return a function that writes `counts[name]` distinct noise images to each class."""
    generator = np.random.default_rng(0)

    def write_classes(directory, counts, shape=(40, 56)):
        for name, count in counts.items():
            (directory / name).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                pixels = generator.integers(88, 168, (*shape, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(directory / name / f"{index}.png")
        return directory

    return write_classes


@pytest.fixture
def define_task(tmp_path):
    return lambda directory, ood=None: define_user_task(directory, ood, tmp_path / "digests")


@pytest.fixture
def pets(tmp_path, write_images):
    return write_images(tmp_path / "pets", {"Cat": 20, "dog": 10, "emu": 10})


def list_paths(dataset):
    return [image.path for image in dataset.images]


def test_split_takes_a_fifth_of_each_class_whatever_the_file_names(pets, define_task):
    task = define_task(pets)
    class_counts = Counter(path.parent.name for path in list_paths(task.test))
    assert class_counts == {"Cat": 4, "dog": 2, "emu": 2}
    assert sorted(list_paths(task.train) + list_paths(task.test)) == sorted(pets.rglob("*.png"))
    for path in list(pets.rglob("*.png")):
        path.rename(path.with_stem(path.stem[::-1] + "x"))
    assert define_task(pets.rename(pets.with_name("moved"))).name == task.name


def test_task_name_changes_with_pixels_and_labels(pets, define_task, write_images):
    names = {define_task(pets).name}
    write_images(pets, {"Cat": 1})
    names.add(define_task(pets).name)
    (pets / "Cat/0.png").rename(pets / "emu/moved.png")
    names.add(define_task(pets).name)
    (pets / "emu").rename(pets / "fox")
    names.add(define_task(pets).name)
    assert len(names) == 4


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["Val"], "Val"), (["valid", "TEST"], "TEST"), (["validation", "val"], "val")],
)
def test_test_directory_is_used_whole_and_labelled_by_name(
    names, expected, tmp_path, write_images, define_task, data
):
    root = tmp_path / "archive" / "set"
    write_images(root / "Train", dict.fromkeys("abc", 4))
    for name in names:
        write_images(root / name, {"c": 3})
    test = define_task(root.parent).test
    assert sorted(list_paths(test)) == sorted((root / expected).rglob("*.png"))
    assert data.open_images(DatasetSlice(test, 3), UPSCALING).labels.tolist() == [2, 2, 2]
    assert [path.name for path in test.user_split.layout.unused_paths] == [
        name for name in names if name != expected
    ]


def test_class_may_be_named_train(tmp_path, write_images, define_task):
    task = define_task(write_images(tmp_path / "vehicles", {"car": 8, "train": 8}))
    assert task.train.classes == ["car", "train"]


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"a": 20}, "only one class, 'a'. Add"),
        ({"a": 9, "b": 9, "c": 0}, "no image of the class 'c'. Add"),
        ({"a": 20, "b": 1}, "too few images of the class 'b'.*Add"),
        ({"a": 3, "b": 3}, "too few images: 4 for train.*10 are needed"),
        ({"train/a": 9, "train/b": 9, "test/B": 2}, "class 'B', which .*train lacks"),
        ({"train/a": 9, "train/b": 9, "eval/a": 2}, "no test/ next to it"),
        ({"train": 9, "test": 9}, "not in a class directory"),
    ],
)
def test_unusable_directory_gets_a_one_line_error(
    counts, message, tmp_path, write_images, define_task
):
    with pytest.raises(PaperlibError, match=message) as error:
        define_task(write_images(tmp_path / "set", counts))
    assert str(tmp_path / "set") in str(error.value)
    assert "\n" not in str(error.value)


def test_duplicates_are_used_once_and_listed_as_excluded(tmp_path, write_images, define_task):
    root, ood = tmp_path / "set", write_images(tmp_path / "ood", {"": 3})
    write_images(root / "train", {"a": 7, "b": 7})
    write_images(root / "test", {"a": 2, "b": 2})
    originals = {
        root / "train/a/leak.bmp": root / "test/a/0.png",
        root / "train/a/twin.bmp": root / "train/a/1.png",
        root / "train/a/wrong.bmp": root / "train/b/2.png",
        ood / "known.bmp": root / "train/a/3.png",
    }
    for copy, original in originals.items():
        Image.open(original).save(copy)
    task, expected_excluded = define_task(root, ood), {*originals, root / "train/b/2.png"}
    used = {*list_paths(task.train), *list_paths(task.test), *list_paths(task.near_ood)}
    assert used == {*root.rglob("*.*"), *ood.iterdir()} - expected_excluded
    excluded = task.test.user_split.excluded.values()
    assert {image.path for images in excluded for image in images} == expected_excluded


def test_prefix_keeps_the_class_proportions(tmp_path, write_images, define_task, data):
    task = define_task(write_images(tmp_path / "set", {"a": 150, "b": 50}, (4, 4)))
    source = data.open_images(DatasetSlice(task.train, 100), UPSCALING)
    assert np.bincount(source.labels).tolist() == [75, 25]
    held_out = data.open_images(DatasetSlice(task.held_out, 10, start=100), UPSCALING)
    assert len(set(held_out.ids) - set(source.ids)) == 10


@pytest.mark.parametrize(
    ("shape", "size", "deviation"), [((250, 300), 224, 0.08), ((32, 32), 32, 0.04)]
)
def test_images_keep_their_resolution_and_get_corruptions_for_it(
    shape, size, deviation, tmp_path, write_images, define_task, data
):
    from torchvision.transforms import functional

    task = define_task(write_images(tmp_path / "set", {"a": 6, "b": 6}, shape))
    clean = data.open_images(DatasetSlice(task.test, 2), UPSCALING).pixels
    noisy = data.open_images(DatasetSlice(task.regenerated.parts[0], 2), UPSCALING).pixels
    resized = functional.resize(Image.open(list_paths(task.test)[0]), size)
    np.testing.assert_array_equal(clean[0], functional.center_crop(resized, size))
    assert np.std(noisy / 255 - clean / 255) == pytest.approx(deviation, rel=0.05)


def test_modified_or_corrupt_image_is_named(pets, write_images, define_task, data):
    task = define_task(pets)
    write_images(pets, {"emu": 10})
    with pytest.raises(PaperlibError, match=r"emu/\d\.png changed during the run"):
        data.open_images(DatasetSlice(task.train, 32), UPSCALING)
    (pets / "Cat/3.png").write_bytes((pets / "Cat/3.png").read_bytes()[:500])
    with pytest.raises(PaperlibError, match=r"Cannot decode .*Cat/3\.png"):
        define_task(pets)


def test_full_disk_is_reported_before_decoding(pets, define_task, data, monkeypatch):
    usage = shutil.disk_usage(pets)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(PaperlibError, match=r"32 images at 224 pixels take .* Free some space"):
        data.open_images(DatasetSlice(define_task(pets).train, 32), UPSCALING)


@pytest.mark.parametrize(
    "names",
    [
        ("1", "6"),
        ("001", "006"),
        ("Goldfish", "sting_ray"),
        ("goldfish, Carassius auratus", "N01498041"),
        ("n01443537-goldfish", "6"),
    ],
)
def test_class_directories_give_the_same_dataset_under_any_naming(
    names, tmp_path, write_images, data, open_data
):
    directory = write_images(tmp_path / "shift", {"n01443537": 2, "n01498041": 1})
    expected = define_user_dataset(directory, is_labelled=True)
    expected_digest = open_data().hash_images(DatasetSlice(expected, 3))
    for path, name in zip(sorted(directory.iterdir()), names, strict=True):
        path.rename(directory / name)
    dataset = define_user_dataset(directory, is_labelled=True)
    source = data.open_images(DatasetSlice(dataset, 3), PAPER)
    assert (dataset.name, dataset.spaces) == (expected.name, ("imagenet",))
    assert get_label_space("imagenet").get_labels(source.ids) == [1, 1, 6]
    assert source.load([0, 2]).shape == (2, 224, 224, 3)
    assert data.hash_images(DatasetSlice(dataset, 3)) == expected_digest is not None


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["crane", "tench"], "'crane' .* ambiguous: it names n02012849 and n03126707"),
        (["dog", "tench"], "'dog' .* is not an ImageNet-1K class"),
        (["7", "1000"], "'1000' .* is not an ImageNet-1K class"),
        (["0", "tench"], "both name the class n01440764"),
        (["0", "1", "2"], "numbered 0 to 2"),
        (["1", "2", "3"], "numbered 1 to 3"),
    ],
)
def test_unknown_or_ambiguous_class_directories_are_rejected(
    names, message, tmp_path, write_images
):
    with pytest.raises(PaperlibError, match=message):
        define_user_dataset(write_images(tmp_path / "shift", dict.fromkeys(names, 1)), True)


def test_exactly_the_classes_of_imagenet_r_are_scored_among_those(tmp_path, write_images):
    counts = dict.fromkeys(get_label_space("imagenet_r").names, 0) | {"n01443537": 1}
    dataset = define_user_dataset(write_images(tmp_path / "shift", counts), is_labelled=True)
    assert dataset.spaces == ("imagenet_r",)


def test_directories_with_the_same_name_get_distinct_names_and_labels(tmp_path, write_images):
    directories = [write_images(tmp_path / parent / "val", {"": 2}) for parent in "ab"]
    config = load_config(InferenceConfig, scale="quick", ood=directories)
    first, second = config.catalog.benchmarks[0].ood[-2:]
    assert list(first.files) == list(second.files) == ["0.png", "1.png"]
    assert first.name != second.name
    assert (first.label, second.label) == ("a/val", "b/val")


def test_unreadable_image_is_rejected_when_the_dataset_is_defined(tmp_path, write_images):
    directory = write_images(tmp_path / "ood", {"": 2})
    (directory / "photo.heic").write_bytes(b"ftypheic")
    with pytest.raises(PaperlibError, match=r"Cannot decode .*photo\.heic"):
        define_user_dataset(directory, is_labelled=False)
