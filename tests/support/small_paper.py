"""The paper's datasets and ViT-L/16 at a small size, served from a loopback address.

    python -m tests.support.small_paper DIRECTORY

runs `make reproduce` on them, with the whole book. That takes minutes, so the tests build less.
None of the numbers in that book is a result.
"""

import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from paperlib import paths
from paperlib.catalog import smoke
from paperlib.catalog.cifar import CIFAR10, SVHN
from paperlib.catalog.imagenet import IMAGENET, REAL_BENCHMARK
from paperlib.catalog.labels import NO_LABEL
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.fileio import hash_file

IMAGE_COUNT = 100
MODEL = IMAGENET_MODELS["vit_l16"]  # it has a job in every chapter
JOB_OPTIONS = ("--model", MODEL.name, "-p", "dataset", "cifar10", "-p", "epochs", "2")
FILE_DATASETS = (*REAL_BENCHMARK.shift, *REAL_BENCHMARK.ood)
ARRAY_ARCHIVES = ((CIFAR10.train, CIFAR10.test), (CIFAR10.corrupted,), (CIFAR10.near_ood,), (SVHN,))
MAPPED_DATASETS = CIFAR10.mapped[:2]
ARRAY_DATASETS = tuple(dataset for datasets in ARRAY_ARCHIVES for dataset in datasets)
SPECS = (*FILE_DATASETS, *ARRAY_DATASETS, MODEL)


def publish_inputs(server, directory):
    """Return the environment of a user who has put ImageNet in place, and has nothing else."""
    import timm
    import torch

    from tests.support.archives import generate_images, write_imagenet

    small_specs = [server.publish_files(dataset, IMAGE_COUNT) for dataset in FILE_DATASETS]
    for datasets in ARRAY_ARCHIVES:
        small_specs += server.publish_arrays(*datasets, size=IMAGE_COUNT)
    files = generate_images(IMAGENET, IMAGE_COUNT)
    write_imagenet(directory / "data", "flat", files)
    mapped_count = sum(label != NO_LABEL for label in CIFAR10.mapping.get_labels(files))

    path = server.directory / "weights.pth"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = timm.create_model(smoke.VIT.architecture, **smoke.VIT.arguments)
        torch.save(model.state_dict(), path)
    path = path.rename(path.with_stem(f"weights-{hash_file(path)[:8]}"))
    names = {name: getattr(MODEL, name) for name in ("name", "label", "checkpoint")}
    small_specs.append(replace(smoke.VIT, **names, url=f"{server.url}/{path.name}"))

    (directory / "specs.pickle").write_bytes(pickle.dumps((small_specs, mapped_count)))
    (directory / "sitecustomize.py").write_text(
        "from tests.support.small_paper import shrink_catalog\nshrink_catalog(__file__)\n"
    )
    return {
        "PYTHONPATH": f"{directory}{os.pathsep}{paths.PROJECT}",
        "PAPERLIB_DATA": str(directory / "data"),
        "PAPERLIB_STORE": str(directory / "store"),
        "HF_HUB_CACHE": str(directory / "hub"),
        "HF_ENDPOINT": server.url,
        "CUDA_VISIBLE_DEVICES": "",
        "no_proxy": "127.0.0.1",
    }


def shrink_catalog(script_path):
    """Modify the catalog in place at the start of every Python process, kernels included."""
    directory = Path(script_path).parent
    small_specs, mapped_count = pickle.loads((directory / "specs.pickle").read_bytes())
    for spec, small_spec in zip(SPECS, small_specs, strict=True):
        vars(spec).update(vars(small_spec))
    vars(IMAGENET)["size"] = IMAGE_COUNT
    for dataset in MAPPED_DATASETS:
        vars(dataset)["size"] = mapped_count
    paths.BUILD = directory / "build"
    paths.SHIPPED = directory / "no shipped records"


def run_make(directory):
    from tests.support.archives import ArchiveServer

    command = ["make", "-o", "install", "reproduce", f"JOBS={' '.join(JOB_OPTIONS)}", "WHERE=--cpu"]
    with ArchiveServer(directory / "server") as server:
        environment = os.environ | publish_inputs(server, directory)
        return subprocess.run(command, cwd=paths.PROJECT, env=environment).returncode


if __name__ == "__main__":
    sys.exit(run_make(Path(sys.argv[1]).resolve()))
