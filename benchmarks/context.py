"""The sizes of the jobs, and the options, weights and directories that they share."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import synthetic
from paperlib.catalog.imagenet import IMAGENET
from paperlib.catalog.models import ModelSpec
from paperlib.compute.device import FAST_CUDA_VARIABLE, Device, select_device
from paperlib.data.weights import get_local_weights_path
from paperlib.paths import PROJECT

# Run at the start of a process, so that paperlib accepts the synthetic datasets as complete.
SITE_CUSTOMIZE = """
from paperlib.catalog import cifar, imagenet
task = cifar.CIFAR10
for dataset in (*imagenet.REAL_BENCHMARK.roles, task.train, *task.roles, *task.corrupted.parts):
    vars(dataset)["size"] = {sizes}.get(dataset.name.partition(".")[0], dataset.size)
"""


@dataclass(frozen=True)
class Size:
    """How much work each job does. Image counts are multiples of the batch sizes."""

    default_jobs: tuple[str, ...]
    repeat_count: int
    inference_models: tuple[str, ...]
    training_models: tuple[str, ...]
    peer_batch_sizes: tuple[int, ...]  # to try for validate.py
    inference_image_count: int
    study_image_count: int  # in each of the four datasets
    step_count: int
    step_batch_size: int
    cifar_counts: synthetic.CifarCounts
    prediction_count: int
    peer_resample_count: int


QUICK_CIFAR_COUNTS = synthetic.CifarCounts(train=2000, clean=1000, ood=500, corrupted=200)
CPU_JOBS = ("help", "chapters", "intervals", "steady", "study", "step", "finetune")
SIZES = {
    "tiny": Size(  # only shows that the benchmark works
        default_jobs=CPU_JOBS,
        repeat_count=1,
        inference_models=("resnet18",),
        training_models=("resnet18",),
        peer_batch_sizes=(4,),
        inference_image_count=16,
        study_image_count=12,
        step_count=3,
        step_batch_size=16,
        cifar_counts=synthetic.CifarCounts(train=32, clean=12, ood=12, corrupted=4),
        prediction_count=5_000,
        peer_resample_count=100,
    ),
    "cpu": Size(
        default_jobs=CPU_JOBS,
        repeat_count=3,
        inference_models=("vit_b16", "bit_r50x1", "swsl_resnext50_32x4d"),
        training_models=("resnet18",),
        peer_batch_sizes=(4, 16),
        inference_image_count=96,
        study_image_count=96,
        step_count=8,
        step_batch_size=16,
        cifar_counts=synthetic.CifarCounts(train=320, clean=160, ood=80, corrupted=32),
        prediction_count=50_000,
        peer_resample_count=200,
    ),
    "gpu": Size(
        default_jobs=("parity", "step", "study"),
        repeat_count=1,
        inference_models=("vit_b16", "convnext_b", "resnet50"),
        training_models=("vit_b16",),
        peer_batch_sizes=(256,),
        inference_image_count=32_768,
        study_image_count=7_680,
        step_count=120,
        step_batch_size=128,
        cifar_counts=synthetic.CifarCounts(train=50_000, clean=10_000, ood=10_000, corrupted=1_000),
        prediction_count=50_000,
        peer_resample_count=2_000,
    ),
}


@dataclass(frozen=True, eq=False)
class Context:
    size: Size
    precision: str
    timm_directory: Path | None
    peer_arguments: Sequence[str]
    directory: Path  # temporary

    def select_device(self, model: ModelSpec | None = None) -> Device:
        return select_device(self.precision, model.family if model else "")

    def create_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.directory))

    def require_weights(self, model: ModelSpec) -> Path:
        path = get_local_weights_path(model, self.directory)
        if not path.exists():
            synthetic.write_weights(model, path)
        return path

    def require_jpegs(self, count: int) -> Path:
        directory = self.directory / f"jpegs-{count}"
        if not directory.exists():
            synthetic.write_jpegs(directory, IMAGENET, count)
        return directory

    def create_data_directory(self, models: Sequence[ModelSpec]) -> Path:
        """Return a new data directory with the weights of `models`."""
        directory = self.create_directory()
        for model in models:
            link = get_local_weights_path(model, directory)
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(self.require_weights(model))
        return directory

    def create_environment(
        self,
        data_directory: Path | None = None,
        dataset_sizes: Mapping[str, int] | None = None,
        modules: Mapping[str, str] | None = None,
    ) -> dict[str, str]:
        """Return the environment of a user with an empty store and an empty compiler cache.

        `dataset_sizes` overrides the catalog's sizes. `modules` maps names to replacement source.
        """
        directory, modules = self.create_directory(), dict(modules or {})
        if dataset_sizes:
            modules["sitecustomize"] = SITE_CUSTOMIZE.format(sizes=dict(dataset_sizes))
        for name, source in modules.items():
            (directory / f"{name}.py").write_text(source)
        python_paths = [str(directory), str(PROJECT), os.environ.get("PYTHONPATH")]
        return os.environ | {
            "PAPERLIB_DATA": str(data_directory or directory / "data"),
            "PAPERLIB_STORE": str(directory / "store"),
            "HF_HUB_CACHE": str(directory / "hub"),
            "HF_HUB_OFFLINE": "1",
            FAST_CUDA_VARIABLE: os.environ.get(FAST_CUDA_VARIABLE, "1"),
            "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor"),
            "PYTHONPATH": os.pathsep.join(filter(None, python_paths)),
        }
