"""CIFAR, CIFAR-C and SVHN in their real formats, at a small size."""

import colorsys
import hashlib
import pickle
import shutil
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from scipy.io import savemat

from paperlib.catalog.cifar import CIFAR10, CIFAR100, SVHN, SVHN_SAMPLE, define_cifar_regenerated
from paperlib.catalog.datasets import REGENERATED_CORRUPTIONS, DatasetSlice
from paperlib.catalog.preprocessing import PAPER
from paperlib.data.array_datasets import find_array_files, read_pixels_and_labels, sort_by_hash
from paperlib.data.corruptions import corrupt_images
from paperlib.data.directory import DataDirectory
from paperlib.data.download import get_archive_path
from paperlib.data.smoke import write_parquet
from paperlib.errors import MissingInputError
from paperlib.fileio import hash_value
from tests.support.archives import replace_archive, write_files

PIXELS = np.random.default_rng(0).integers(256, size=(200, 32, 32, 3), dtype=np.uint8)


def generate_labels(dataset):
    return np.arange(len(PIXELS)) * 7 % dataset.class_count


def load_images(data, dataset, count, start=0):
    return data.open_images(DatasetSlice(dataset, count, start), PAPER)


def corrupt_array(pixels, corruption, severity):
    return np.stack(list(corrupt_images(pixels, corruption, severity)))


def write_batches(dataset, directory):
    """Write the official batches, which are flattened with the channel first."""
    key = "labels" if dataset.class_count == 10 else "fine_labels"
    row_groups = np.split(np.arange(200), len(dataset.members))
    for member, rows in zip(dataset.members, row_groups, strict=True):
        flattened = PIXELS[rows].transpose(0, 3, 1, 2).reshape(len(rows), -1)
        batch = {"data": flattened, key: generate_labels(dataset)[rows].tolist()}
        write_files(directory, {member: pickle.dumps(batch, protocol=4)})
    return replace(dataset, size=200, archive=None)


def pack_members(dataset, archive, directory):
    """Move the unpacked files into an archive, in reverse order."""
    path = get_archive_path(archive, directory)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for member in reversed(dataset.members):
            tar.add(directory / member, member)
    shutil.rmtree((directory / dataset.members[0]).parent)
    return replace_archive(replace(dataset, archive=archive), path)


@pytest.mark.parametrize(
    "official", [CIFAR10.train, CIFAR10.test, CIFAR100.train], ids=lambda dataset: dataset.name
)
def test_every_format_gives_the_images_in_pixel_hash_order(official, data, open_data):
    labels = generate_labels(official)
    expected = [
        min(PIXELS[labels == label], key=lambda image: hashlib.sha256(image.tobytes()).hexdigest())
        for label in range(official.class_count)
    ]

    def check_and_hash(dataset):
        source = load_images(open_data(), dataset, official.class_count)
        np.testing.assert_array_equal(source.pixels, expected)
        assert source.labels.tolist() == list(range(official.class_count))
        return open_data().hash_images(DatasetSlice(dataset, 150))

    unpacked = write_batches(official, data.path)
    digests = {check_and_hash(unpacked)}
    digests.add(check_and_hash(pack_members(unpacked, official.archive, data.path)))
    for shard, rows in enumerate(np.split(np.arange(200)[::-1], 2)):
        name = f"{official.directory}/plain_text/{official.split}-0000{shard}-of-00002.parquet"
        write_parquet(data.path / name, PIXELS[rows], labels[rows])
    assert digests == {check_and_hash(unpacked)} != {None}


def test_batches_are_read_as_torchvision_reads_them(data, monkeypatch):
    from torchvision import datasets

    dataset = write_batches(CIFAR10.train, data.path)
    monkeypatch.setattr(datasets.CIFAR10, "_check_integrity", lambda _: True)
    monkeypatch.setattr(datasets.CIFAR10, "_load_meta", lambda _: None)
    reference = datasets.CIFAR10(data.path)
    pixels, labels = read_pixels_and_labels(dataset, find_array_files(dataset, data.path))
    np.testing.assert_array_equal(pixels, reference.data)
    assert labels.tolist() == reference.targets


def test_batch_pickled_by_python_2_is_read(tmp_path):
    def encode_str(raw):  # Python 2's str, which Python 3 cannot write
        return b"T" + len(raw).to_bytes(4, "little") + raw

    dtype = b"cnumpy\ndtype\n" + encode_str(b"u1") + b"K\x00K\x01\x87R(K\x03" + encode_str(b"|")
    dtype += b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + encode_str(b"b")
    array += b"\x87R(K\x01K\x01M\x00\x0c\x86" + dtype + b"\x89"
    array += encode_str(PIXELS[0].transpose(2, 0, 1).tobytes()) + b"tb"
    batch = b"\x80\x02}(" + encode_str(b"data") + array + encode_str(b"labels") + b"]K\x03au."
    (tmp_path / "test_batch").write_bytes(batch)
    pixels, labels = read_pixels_and_labels(CIFAR10.test, [tmp_path / "test_batch"])
    np.testing.assert_array_equal(pixels, PIXELS[:1])
    assert labels.tolist() == [3]


def test_batch_with_objects_other_than_arrays_is_rejected(data):
    dataset = write_batches(CIFAR10.test, data.path)
    (data.path / dataset.members[0]).write_bytes(pickle.dumps({"data": print}))
    with pytest.raises(MissingInputError, match=r"test_batch cannot be read.*builtins\.print"):
        load_images(data, dataset, 10)


def test_svhn_is_read_from_matlab_and_its_sample_is_another_dataset(data):
    write_parquet(data.path / "svhn/test.parquet", PIXELS[:50], np.arange(50) % 10)
    complete, sample = replace(SVHN, size=200), replace(SVHN_SAMPLE, size=50)
    assert data.hash_images(DatasetSlice(sample, 10))
    assert data.hash_images(DatasetSlice(complete, 10)) is None

    path = data.path / "test_32x32.mat"
    savemat(path, {"X": PIXELS.transpose(1, 2, 3, 0), "y": np.arange(200)[:, None] % 10 + 1})
    expected = sorted(PIXELS, key=lambda image: hashlib.sha256(image.tobytes()).digest())
    source = load_images(data, replace_archive(complete, path), 200)
    np.testing.assert_array_equal(source.pixels, expected)


def test_partial_file_is_never_used_as_the_complete_dataset(data, open_data):
    complete = sort_by_hash(PIXELS, generate_labels(CIFAR10.train))
    partial_digest = hash_value(complete.ids[:50].tolist())
    dataset = replace(CIFAR10.train, size=200, archive=None, partial_digest=partial_digest)
    path = data.path / "cifar10/train.parquet"
    write_parquet(path, complete.pixels[:50], complete.labels[:50])
    np.testing.assert_array_equal(load_images(data, dataset, 20, 5).pixels, complete.pixels[5:25])
    with pytest.raises(MissingInputError, match="only 50 of the 200"):
        data.require_images(DatasetSlice(dataset, 200))

    write_parquet(path, complete.pixels[10:60], complete.labels[10:60])
    with pytest.raises(MissingInputError, match=r"has 50 images.*incomplete"):
        open_data().require_images(DatasetSlice(dataset, 20))


@pytest.mark.parametrize(
    ("size", "label_offset", "cause"), [(28, 0, "32 by 32"), (32, 1, "from 0 to 9")]
)
def test_other_image_sizes_and_labels_are_rejected(size, label_offset, cause, data):
    labels = generate_labels(CIFAR10.test) + label_offset
    write_parquet(data.path / "cifar10/test.parquet", PIXELS[:, :size, :size], labels)
    with pytest.raises(MissingInputError, match=rf"test\.parquet cannot be read.*{cause}"):
        load_images(data, replace(CIFAR10.test, size=200), 10)


def test_cifar_c_is_memory_mapped_from_its_tar_or_its_directory(data):
    official, labels = CIFAR10.corrupted, (np.arange(200) // 3 % 10).astype(np.uint8)
    assert len(official.parts) == 75
    (data.path / official.directory).mkdir(parents=True)
    for index, member in enumerate(official.members):
        np.save(data.path / member, labels if "labels" in member else PIXELS + np.uint8(index))

    def check_part(part):
        source = load_images(data, part, 40)
        assert isinstance(source.pixels, np.memmap)
        np.testing.assert_array_equal(source.pixels, PIXELS[80:120] + np.uint8(2))
        np.testing.assert_array_equal(source.labels, labels[80:120])
        for severity in (0, 6):
            with pytest.raises(MissingInputError, match="severities 1 to 5"):
                load_images(data, replace(part, severity=severity), 40)

    unpacked = replace(official, size=40, archive=None, corruption="shot_noise", severity=3)
    check_part(unpacked)
    check_part(pack_members(unpacked, official.archive, data.path))


def test_missing_or_partial_dataset_is_downloaded_once(server, data, open_data):
    (dataset,) = server.publish_arrays(CIFAR10.test, size=200)
    write_parquet(data.path / "cifar10/test.parquet", PIXELS[:30], np.arange(30) % 10)
    with pytest.raises(MissingInputError, match="incomplete"):
        data.require_images(DatasetSlice(dataset, 200), allow_download=False)
    data.require_images(DatasetSlice(dataset, 200))
    open_data().require_images(DatasetSlice(dataset, 100))
    assert len(load_images(data, dataset, 200)) == 200
    assert data.hash_images(DatasetSlice(dataset, 200))
    assert len(server.requests) == 1


def test_truncated_archive_is_never_kept_or_used(server, data):
    (dataset,) = server.publish_arrays(CIFAR10.test, size=200)
    (path,) = server.directory.iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(MissingInputError, match=r"checksum is wrong.*get http.*save it as"):
        data.require_images(DatasetSlice(dataset, 10))
    assert all(path.suffix == ".lock" for path in data.path.iterdir())
    shutil.copy(path, data.path)
    with pytest.raises(MissingInputError, match=r"tar\.gz cannot be read.*checksum is wrong"):
        data.require_images(DatasetSlice(dataset, 10))


def test_regenerated_part_corrupts_the_test_images_and_has_their_digest(data):
    test = write_batches(CIFAR10.test, data.path)
    part = define_cifar_regenerated(test).parts[1]
    expected = corrupt_array(load_images(data, test, 20).pixels, "gaussian_noise", 3)
    np.testing.assert_array_equal(load_images(data, part, 20).pixels, expected)
    assert data.hash_images(DatasetSlice(part, 20)) == data.hash_images(DatasetSlice(test, 20))


@pytest.mark.parametrize("name", REGENERATED_CORRUPTIONS)
def test_corruption_grows_with_severity_and_is_the_same_for_a_prefix(name):
    from sklearn.datasets import load_sample_image

    photos = load_sample_image("china.jpg")[:384:4, :128:4].reshape(3, 32, 32, 3)
    corrupted = [corrupt_array(photos, name, severity) for severity in (1, 3, 5)]
    errors = [np.abs(pixels.astype(int) - photos).mean() for pixels in corrupted]
    assert 0 < errors[0] < errors[1] < errors[2]
    np.testing.assert_array_equal(corrupt_array(photos[:2], name, 5), corrupted[2][:2])


def test_corruptions_have_the_strength_of_cifar_c():
    grey, image = np.full((20, 32, 32, 3), 128, np.uint8), PIXELS[:1].copy()
    assert corrupt_array(grey, "gaussian_noise", 3).std() == pytest.approx(0.08 * 255, rel=0.02)
    assert corrupt_array(image, "contrast", 5).std() == pytest.approx(0.15 * image.std(), rel=0.05)
    assert len(np.unique(corrupt_array(image, "pixelate", 5)[0], axis=0)) == int(32 * 0.65)
    image[0, 0, 0] = 0
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in image.reshape(-1, 3) / 255]
    expected = [colorsys.hsv_to_rgb(h, s, min(v + 0.3, 1)) for h, s, v in hsv]
    brightened = corrupt_array(image, "brightness", 5).reshape(-1, 3)
    np.testing.assert_allclose(brightened, 255 * np.array(expected), atol=0.501)


@pytest.mark.parametrize("task", [CIFAR10, CIFAR100], ids=lambda task: task.name)
def test_real_training_subset_is_balanced_and_has_the_lowest_hashes(task, real_data, tmp_path):
    data, class_count = DataDirectory(real_data, tmp_path), task.train.class_count
    source = load_images(data, task.train, 2000)
    assert set(np.bincount(source.labels)) == {2000 // class_count}
    # Of a class's uniform hashes, the lowest twenty-fifth ends near 1/25 of their range.
    quantiles = [int(image_id, 16) / 16**16 for image_id in source.ids[-class_count:]]
    assert np.mean(quantiles) == pytest.approx(2000 / 50_000, rel=0.1)
