"""Small archives in the official layouts, and a loopback server that can inject download faults.

with ArchiveServer(directory) as server:
    imagenet_r = server.publish_files(IMAGENET_R, 120)  # the same dataset, small and local
    train, test = server.publish_arrays(CIFAR10.train, CIFAR10.test, size=200)
    server.faults["imagenet-r.tar"] = "disconnect"
imagenet = write_imagenet(data_directory, "parquet", generate_images(IMAGENET, 120))
"""

import io
import pickle
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow
from PIL import Image
from pyarrow import parquet
from scipy.io import savemat

from paperlib.catalog.datasets import add_corruption_parts
from paperlib.catalog.imagenet import IMAGENET
from paperlib.catalog.labels import get_label_space
from paperlib.data.download import get_archive_path
from paperlib.fileio import hash_file

LAYOUTS = ("classes", "flat", "flat_packed_devkit", "tar", "kaggle", "parquet", "parquet_names")
DEVKIT = "ILSVRC2012_devkit_t12"


def generate_images(dataset, count, image_size=40, wnids=None):
    """Return JPEG files of noise by id, named as `dataset` names them."""
    is_imagenet = dataset.layout == "ilsvrc"
    # OOD detection needs clean images of ImageNet-O's classes.
    wnids = wnids or get_label_space("imagenet_o" if is_imagenet else dataset.spaces[0]).names
    generator, files = np.random.default_rng(list(dataset.name.encode())), {}
    for number in range(1, count + 1):
        name = f"ILSVRC2012_val_{number:08d}.JPEG" if is_imagenet else f"0.{number:06d}_a _ b.jpg"
        pixels = generator.integers(256, size=(image_size, image_size, 3), dtype="u1")
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG")
        files[f"{wnids[number * 7 % len(wnids)]}/{name}"] = file.getvalue()
    return files


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def create_empty_files(directory, *names):
    write_files(directory, dict.fromkeys(names, b""))


def write_tar(path, files, is_compressed=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if is_compressed else "w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def replace_archive(dataset, path, **changes):
    """Return `dataset` with the size and checksum of the file `path`."""
    checksum = f"sha256:{hash_file(path)}"
    archive = replace(dataset.archive, size=path.stat().st_size, checksum=checksum, **changes)
    return replace(dataset, archive=archive)


def write_imagenet(data_directory, layout, files, size=None):
    """Write `files`, which are in numerical order. Return a spec that expects `size` of them."""
    directory, dataset = data_directory / "imagenet", replace(IMAGENET, size=size or len(files))
    wnids, names = zip(*(image_id.split("/") for image_id in files), strict=True)
    flat_files = dict(zip(names, files.values(), strict=True))
    if layout == "classes":
        write_files(directory / "val", files)
    elif layout == "kaggle":
        write_files(directory / "ILSVRC/Data/CLS-LOC/val", flat_files)
        rows = [
            f"{Path(name).stem},{wnid} 1 2 30 40 {wnid} 5 6 7 8 "
            for wnid, name in zip(wnids, names, strict=True)
        ]
        lines = ["ImageId,PredictionString", *reversed(rows), ""]
        (directory / "LOC_val_solution.csv").write_text("\n".join(lines))
    elif layout == "parquet":
        _write_shards(directory / "data", files)
    elif layout == "parquet_names":
        write_files(directory / "val", {_get_hub_name(name): files[name] for name in files})
    elif layout == "flat":
        write_files(directory / "val", flat_files)
        write_files(directory, _generate_devkit(wnids))
    else:
        write_tar(directory / f"{DEVKIT}.tar.gz", _generate_devkit(wnids), is_compressed=True)
        if layout == "tar":
            path = get_archive_path(dataset.archive, directory)
            write_tar(path, flat_files)
            return replace_archive(dataset, path)
        write_files(directory / "val", flat_files)
    return dataset


def _get_hub_name(image_id):
    wnid, name = image_id.split("/")
    return name.replace(".JPEG", f"_{wnid}.JPEG")


def _write_shards(directory, files, shard_count=2):
    directory.mkdir(parents=True, exist_ok=True)
    for shard in range(shard_count):
        ids = list(files)[shard::shard_count]
        table = {
            "image": [{"bytes": files[name], "path": _get_hub_name(name)} for name in ids],
            "label": get_label_space("imagenet").get_labels(ids),
        }
        path = directory / f"validation-{shard:05d}-of-{shard_count:05d}.parquet"
        parquet.write_table(pyarrow.table(table), path, row_group_size=100)


def _generate_devkit(wnids):
    order = get_label_space("imagenet").names[::-1]  # like the real devkit's, not the sorted order
    numbers = {wnid: number for number, wnid in enumerate(order, start=1)}
    rows = [(number, wnid) for wnid, number in numbers.items()]
    synsets = np.array(rows, [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    ground_truth = "".join(f"{numbers[wnid]}\n" for wnid in wnids)
    return {
        f"{DEVKIT}/data/meta.mat": _serialize_value(savemat, {"synsets": synsets}),
        f"{DEVKIT}/data/ILSVRC2012_validation_ground_truth.txt": ground_truth.encode(),
    }


def _serialize_value(save, value):
    file = io.BytesIO()
    save(file, value)
    return file.getvalue()


def _generate_members(dataset, size):
    generator = np.random.default_rng(list(dataset.name.encode()))
    row_count = 5 * size if dataset.parts else size // len(dataset.members)
    labels, members = np.arange(row_count) % size * 7 % dataset.class_count, {}
    for member in dataset.members:
        pixels = generator.integers(256, size=(row_count, 32, 32, 3), dtype="u1")
        if dataset.parts:
            array = labels.astype("u1") if "labels" in member else pixels
            members[member] = _serialize_value(np.save, array)
        else:
            key = "labels" if dataset.class_count == 10 else "fine_labels"
            batch = {"data": pixels.reshape(row_count, -1), key: labels.tolist()}
            members[member] = pickle.dumps(batch, protocol=4)
    return members


class ArchiveServer:
    """Serves `directory` with Range support, and logs each request's file name and headers.

    `faults` maps a file name to one of:
        "disconnect": every response ends after three quarters of the file.
        "disconnect_once": only the first does.
        "truncate": the same, with no Content-Length, so that the client sees no error.
        "corrupt": one byte differs.
        "unavailable_once": the first response has status 503.
        "stall": three quarters are sent, `has_stalled` is set, and the response never ends.
    """

    def __init__(self, directory):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self.faults, self.requests, self.headers = directory, {}, [], []
        self.supports_ranges = True
        self.has_stalled, self.is_closed = threading.Event(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_RequestHandler, self))
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=partial(self._server.serve_forever, 0.01)).start()
        return self

    def __exit__(self, *_):
        self.is_closed.set()
        self._server.shutdown()
        self._server.server_close()

    def publish_files(self, dataset, size, is_compressed=False):
        """Serve a small ImageNet-R, -A, -O or -V2, and return its spec."""
        members = {f"{dataset.directory}/README.txt": b"Classes\n"}
        for image_id, content in generate_images(dataset, size).items():
            wnid, name = image_id.split("/")
            if dataset.layout == "indices":
                wnid = get_label_space("imagenet").names.index(wnid)
            members[f"{dataset.directory}/{wnid}/{name}"] = content
        path = get_archive_path(dataset.archive, self.directory)
        write_tar(path, members, is_compressed)
        return self._describe_dataset(dataset, size, path)

    def publish_arrays(self, *datasets, size):
        """Serve one archive with CIFAR's two splits, a CIFAR-C or SVHN, and return the specs."""
        path = get_archive_path(datasets[0].archive, self.directory)
        if path.suffix == ".mat":
            pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3, size), dtype="u1")
            savemat(path, {"X": pixels, "y": np.arange(size)[:, None] % 10 + 1})
        else:
            members = {}
            for dataset in datasets:
                members |= _generate_members(dataset, size)
            write_tar(path, members, is_compressed=path.suffix == ".gz")
        return tuple(self._describe_dataset(dataset, size, path) for dataset in datasets)

    def _describe_dataset(self, dataset, size, path):
        served = replace_archive(replace(dataset, size=size), path, url=f"{self.url}/{path.name}")
        return add_corruption_parts(replace(served, parts=())) if dataset.parts else served


class _RequestHandler(BaseHTTPRequestHandler):
    def __init__(self, archive_server, *arguments):
        self.archive_server = archive_server
        super().__init__(*arguments)

    def do_GET(self):
        server, name = self.archive_server, self.path.rpartition("/")[2]
        server.requests.append(name)
        server.headers.append(self.headers)
        fault = server.faults.get(name, "")
        if fault.endswith("_once"):
            fault = server.faults.pop(name).removesuffix("_once")
        if fault == "unavailable" or not (server.directory / name).is_file():
            self.send_error(503 if fault == "unavailable" else 404)
            return
        body = bytearray((server.directory / name).read_bytes())
        start = 0
        if server.supports_ranges and "Range" in self.headers:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        if start >= len(body):
            self.send_error(416)
            return
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        if fault != "truncate":
            self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        if fault == "corrupt":
            body[len(body) // 2] ^= 1
        end = len(body) * 3 // 4 if fault in ("disconnect", "truncate", "stall") else len(body)
        self.wfile.write(body[start:end])
        if fault == "stall":
            server.has_stalled.set()
            server.is_closed.wait()

    def log_message(self, *_):
        pass
