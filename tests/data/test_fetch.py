"""Listing missing inputs, and fetching them from a loopback server."""

import errno
import hashlib
import resource
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from paperlib.catalog.cifar import CIFAR10, SVHN
from paperlib.catalog.datasets import DatasetSlice
from paperlib.catalog.imagenet import IMAGENET_A, IMAGENET_O, IMAGENET_R, IMAGENET_V2
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.catalog.preprocessing import PAPER
from paperlib.catalog.registry import CATALOG
from paperlib.data.fetch import fetch_inputs, list_missing_inputs
from paperlib.data.weights import get_hub_revision
from paperlib.errors import MissingInputError
from tests.support.archives import generate_images, replace_archive, write_files

RESNET = IMAGENET_MODELS["resnet18"]


def fetch_datasets(data, *datasets):
    return fetch_inputs(list_missing_inputs(datasets, [], data), data)


def list_filenames(directory):
    return sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))


def test_each_download_is_listed_once_with_its_size(data, no_weights):
    datasets = [dataset for benchmark in CATALOG.benchmarks for dataset in benchmark.roles]
    for task in CATALOG.tasks.values():
        datasets += [task.train, *task.roles, *task.mapped, *task.corrupted.parts]
    missing = list_missing_inputs(datasets, [RESNET, RESNET], data)
    assert [entry.label for entry in missing] == [
        *("ImageNet", "ImageNet-R", "ImageNet-A", "ImageNet-V2", "ImageNet-O"),
        *("cifar-10-python.tar.gz", "cifar-100-python.tar.gz", "test_32x32.mat"),
        *("CIFAR-10-C.tar", "CIFAR-100-C.tar", "ResNet-18 weights"),
    ]
    assert all(entry.download_bytes > 40e6 and entry.disk_bytes > 40e6 for entry in missing)
    assert [entry.label for entry in missing if entry.manual_steps] == ["ImageNet"]
    assert str(data.path / "imagenet") in missing[0].manual_steps
    assert fetch_inputs(missing[:1], data) == [missing[0].manual_steps]
    assert not data.path.exists()


def test_import_loads_neither_torch_nor_an_http_client():
    script = "import sys, paperlib.data.fetch; assert not {'torch', 'httpx2'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_kind_of_archive_is_fetched_once_and_can_be_read(server, data):
    file_datasets = [server.publish_files(spec, 12) for spec in (IMAGENET_R, IMAGENET_O)]
    train, test = server.publish_arrays(CIFAR10.train, CIFAR10.test, size=20)
    (corrupted,) = server.publish_arrays(CIFAR10.corrupted, size=20)
    array_datasets = [train, test, corrupted.parts[-1], *server.publish_arrays(SVHN, size=20)]
    assert fetch_datasets(data, *file_datasets, *array_datasets) == []
    assert list_missing_inputs(file_datasets + array_datasets, [], data) == []
    assert sorted(server.requests) == list_filenames(server.directory)
    assert not list(data.path.glob("imagenet*.tar"))
    for dataset in file_datasets:
        contents = {name: path.read_bytes() for name, path in data.list_files(dataset).items()}
        assert contents == generate_images(dataset, 12)
    for dataset in array_datasets:
        assert len(data.open_images(DatasetSlice(dataset, 20), PAPER)) == 20
    # Other users of a shared data directory can read it.
    modes = {(root / "test_32x32.mat").stat().st_mode for root in (data.path, server.directory)}
    assert len(modes) == 1


@pytest.mark.parametrize("is_compressed", [False, True])
def test_imagenet_v2_gets_wnid_ids_whether_or_not_it_is_gzipped(is_compressed, server, data):
    dataset = server.publish_files(IMAGENET_V2, 20, is_compressed)
    assert fetch_datasets(data, dataset) == []
    assert (data.path / dataset.directory / "7").is_dir()
    assert list(data.list_files(dataset)) == sorted(generate_images(dataset, 20))


@pytest.mark.parametrize("fault", ["disconnect", "truncate", "corrupt"])
def test_failed_download_is_not_used_and_the_others_continue(fault, server, data):
    datasets = [server.publish_files(IMAGENET_R, 12), *server.publish_arrays(SVHN, size=20)]
    datasets.append(server.publish_files(IMAGENET_A, 12))
    server.faults = {"imagenet-r.tar": fault, "test_32x32.mat": fault}
    failures = fetch_datasets(data, *datasets)
    assert [failure.partition(":")[0] for failure in failures] == ["ImageNet-R", "test_32x32.mat"]
    assert fault == "disconnect" or "checksum is wrong" in failures[0]
    assert list_filenames(data.path) == ["imagenet-a"]
    server.faults = {}
    assert fetch_datasets(data, *datasets) == []
    assert server.requests.count("imagenet-a.tar") == 1


def test_dead_link_is_named(server, data):
    dataset = server.publish_files(IMAGENET_R, 12)
    (server.directory / "imagenet-r.tar").unlink()
    (failure,) = fetch_datasets(data, dataset)
    assert "404" in failure
    assert dataset.archive.url in failure


def test_write_error_is_named(server, data, capsys):
    dataset = server.publish_files(IMAGENET_R, 12)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:  # capsys keeps the test's own output off the disk
        (failure,) = fetch_datasets(data, dataset)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in failure
    assert list_filenames(data.path) == []


def test_full_disk_during_extraction_needs_no_second_download(server, data, monkeypatch):
    dataset, copy_file, results = server.publish_files(IMAGENET_R, 12), tarfile.copyfileobj, []

    def fail_on_last_file(*arguments):
        results.append(copy_file(*arguments))
        if len(results) == 13:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tarfile, "copyfileobj", fail_on_last_file)
    (failure,) = fetch_datasets(data, dataset)
    assert "the disk is full" in failure
    assert list_filenames(data.path) == ["imagenet-r.tar"]
    assert fetch_datasets(data, dataset) == []
    assert server.requests == ["imagenet-r.tar"]


def test_concurrent_fetches_download_once(server, data):
    datasets = [server.publish_files(IMAGENET_R, 12), *server.publish_arrays(SVHN, size=20)]
    missing = list_missing_inputs(datasets, [], data)
    with ThreadPoolExecutor() as executor:
        assert list(executor.map(fetch_inputs, [missing] * 2, [data] * 2)) == [[], []]
    assert len(server.requests) == 2


@pytest.mark.parametrize("uses_link", [False, True])
def test_archive_cannot_write_outside_its_directory(uses_link, server, data):
    dataset, path = server.publish_files(IMAGENET_R, 12), server.directory / "imagenet-r.tar"
    with tarfile.open(path, "a") as tar:
        if uses_link:
            link = tarfile.TarInfo("up")
            link.type, link.linkname = tarfile.SYMTYPE, str(data.path)
            tar.addfile(link)
        tar.addfile(tarfile.TarInfo("up/stray" if uses_link else "../stray"))
    (failure,) = fetch_datasets(data, replace_archive(dataset, path))
    assert "could not be unpacked" in failure
    assert list_filenames(data.path) == ["imagenet-r.tar"]


def test_user_archive_is_used_if_complete_and_replaced_if_truncated(server, data):
    datasets = [server.publish_files(IMAGENET_R, 12), *server.publish_arrays(SVHN, size=20)]
    shutil.copytree(server.directory, data.path)
    (data.path / "test_32x32.mat").write_bytes((data.path / "test_32x32.mat").read_bytes()[:-1])
    assert fetch_datasets(data, *datasets) == []
    assert server.requests == ["test_32x32.mat"]
    assert list_filenames(data.path) == ["imagenet-r", "imagenet-r.tar", "test_32x32.mat"]


def test_incomplete_directory_is_named_and_not_replaced(server, data):
    dataset = server.publish_files(IMAGENET_R, 12)
    write_files(data.path / dataset.directory, generate_images(dataset, 11))
    (failure,) = fetch_datasets(data, dataset)
    assert "incomplete" in failure
    assert len(data.list_files(replace(dataset, size=11))) == 11
    assert server.requests == []


@pytest.mark.parametrize("content", [b"weights", b"weighty"])
@pytest.mark.parametrize(
    ("model", "repository"),
    [
        (RESNET, "timm/resnet18.a1_in1k"),
        (replace(RESNET, checkpoint="example/model", library="transformers"), "example/model"),
    ],
)
def test_hub_weights_are_kept_only_with_the_right_checksum(
    model, repository, content, data, tmp_path, monkeypatch
):
    cache, blob = tmp_path / "hub", f"blobs/{hashlib.sha256(b'weights').hexdigest()}"

    def download_file(repository_id, name):
        assert repository_id == repository
        root = cache / f"models--{repository.replace('/', '--')}"
        write_files(root, {blob: content, "refs/main": b"abc", "snapshots/abc/README.md": b""})
        (root / "snapshots/abc" / name).symlink_to(f"../../{blob}")
        return str(root / "snapshots/abc" / name)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    failures = fetch_inputs(list_missing_inputs([], [model], data), data)
    if content == b"weights":
        assert failures == list_missing_inputs([], [model], data) == []
        assert get_hub_revision(data.find_weights(model)) == "abc"
    else:
        assert "checksum is wrong" in failures[0]
        assert list_missing_inputs([], [model], data)
        assert not list(cache.glob("*/blobs/*"))


def test_weights_at_a_url_are_verified_by_the_digits_in_their_name(server, data):
    digits = hashlib.sha256(b"weights").hexdigest()[:8]
    write_files(server.directory, {f"a-{digits}.pth": b"weights", "a-00000000.pth": b"weights"})
    model = replace(RESNET, checkpoint="example", url=f"{server.url}/a-00000000.pth")
    with pytest.raises(MissingInputError, match="checksum is wrong"):
        data.require_weights(model)
    path = data.require_weights(replace(model, url=f"{server.url}/a-{digits}.pth"))
    assert (path, path.read_bytes()) == (data.path / "weights/example.pth", b"weights")


def test_user_weights_are_found_as_a_file_or_in_a_directory(data, tmp_path):
    path = tmp_path / "export" / "pytorch_model.bin"
    model = replace(RESNET, library="transformers", weights_path=str(path.parent))
    with pytest.raises(MissingInputError, match=r"are not at .*export"):
        data.require_weights(model)
    write_files(path.parent, {path.name: b"weights"})
    assert data.find_weights(model) == path
    assert data.find_weights(replace(RESNET, weights_path=str(path))) == path
