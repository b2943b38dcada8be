"""The models, benchmarks and tasks that one study uses."""

from collections.abc import Mapping
from dataclasses import dataclass

from paperlib.catalog import cifar, imagenet, models
from paperlib.catalog.datasets import Benchmark, DatasetSpec, Task
from paperlib.catalog.models import ModelSpec


@dataclass(frozen=True, eq=False)
class Catalog:
    """Definitions by name. The smoke scale substitutes a catalog of its own."""

    imagenet_models: Mapping[str, ModelSpec]  # with an ImageNet-1K head
    pretrained_models: Mapping[str, ModelSpec]  # to fine-tune
    benchmarks: tuple[Benchmark, ...]
    extra_datasets: Mapping[str, DatasetSpec]  # shift datasets that run only on request
    tasks: Mapping[str, Task]
    baseline_model: str  # the ViT that fine-tuned models are compared with by default
    is_smoke: bool = False


CATALOG = Catalog(
    imagenet_models=models.IMAGENET_MODELS,
    pretrained_models=models.PRETRAINED_MODELS,
    benchmarks=(imagenet.REAL_BENCHMARK, imagenet.PROXY_BENCHMARK),
    extra_datasets={
        dataset.name: dataset for dataset in (imagenet.IMAGENET_C, imagenet.IMAGENET_9)
    },
    tasks={task.name: task for task in (cifar.CIFAR10, cifar.CIFAR100)},
    baseline_model="vit_b16",
)
