"""The catalog of the smoke scale: tiny models on scikit-learn's digits, never a result."""

from dataclasses import replace
from typing import Any

from paperlib.catalog import preprocessing
from paperlib.catalog.cifar import define_cifar_regenerated
from paperlib.catalog.datasets import ArrayDatasetSpec, Benchmark, DatasetSpec, Task, define_mapped
from paperlib.catalog.imagenet import define_imagenet_9, define_imagenet_c
from paperlib.catalog.labels import NO_LABEL, LabelMapping, get_label_space
from paperlib.catalog.models import ModelSpec
from paperlib.catalog.registry import Catalog

# Digits 0 to 4 get five wnids that ImageNet-A, -R and -O all have. Digits 5 to 9 are OOD.
WNIDS = ("n01784675", "n01820546", "n01910747", "n02317335", "n02655020")
DATASET_SIZE = 150
MAPPED_IMAGE_COUNT = 121  # the clean images of digits 0 to 3
IMAGE_SIZE = 36
SOURCE = "scikit-learn's digits."
CAVEAT = "A test of the code, not a result."


def _define_model(
    kind: str, family: str, parameter_count: int, gmacs: float, architecture: str, **arguments: Any
) -> ModelSpec:
    name = f"smoke_{kind.lower()}"
    return ModelSpec(
        name,
        f"Smoke {kind}",
        family,
        name,
        parameter_count,
        gmacs,
        native=replace(preprocessing.VIT, resize=IMAGE_SIZE - 2, crop=32),
        paper=replace(preprocessing.PAPER, resize=IMAGE_SIZE, crop=32),
        architecture=architecture,
        arguments=arguments,
    )


VIT = _define_model(
    "ViT",
    "ViT",
    65_224,
    0.001,
    "vit_tiny_patch16_224",
    img_size=32,
    patch_size=8,
    embed_dim=32,
    depth=2,
    num_heads=2,
)
CNN = _define_model(
    "CNN", "ResNet", 255_784, 0.003, "resnet18", layers=(1, 1, 1, 1), channels=(64, 32, 32, 64)
)
BIT = _define_model("BiT", "BiT", 188_168, 0.005, "resnetv2_50x1_bit", channels=(128,), stem_chs=32)


def _define_files(name: str, *spaces: str, is_labelled: bool = True) -> DatasetSpec:
    return DatasetSpec(
        name=f"smoke_{name}",
        label=f"Smoke {name}",
        size=DATASET_SIZE,
        directory=f"smoke_{name}",
        spaces=spaces,
        source=SOURCE,
        caveat=CAVEAT,
        is_labelled=is_labelled,
    )


def _define_arrays(
    name: str, size: int = DATASET_SIZE, split: str = "test", is_labelled: bool = True
) -> ArrayDatasetSpec:
    return ArrayDatasetSpec(
        name=f"smoke_packed_{name}",
        label=f"Smoke {name}",
        size=size,
        directory=f"smoke_packed_{name}",
        source=SOURCE,
        caveat=CAVEAT,
        is_labelled=is_labelled,
        class_count=len(WNIDS) if is_labelled else 1,
        split=split,
    )


def _map_wnids(wnids: tuple[str, ...]) -> tuple[int, ...]:
    names = get_label_space("imagenet").names
    return tuple(wnids.index(name) if name in wnids else NO_LABEL for name in names)


BENCHMARK = Benchmark(
    "smoke",
    clean=(_define_files("clean", "imagenet", "imagenet_o"),),
    shift=(_define_files("noisy", "imagenet_r"), _define_files("faint", "imagenet_a")),
    ood=(_define_files("outliers", "imagenet_o", is_labelled=False),),
)
# The last digit has no ImageNet class, like CIFAR-10's deer.
MAPPING = LabelMapping(
    tuple(f"digit {digit}" for digit in range(len(WNIDS))),
    wide=_map_wnids(WNIDS[:4]),
    narrow=_map_wnids(WNIDS[:3]),
)
TASK = Task(
    label="Smoke digits",
    table=4,
    train=_define_arrays("training", 4 * DATASET_SIZE, "train"),
    test=_define_arrays("digits"),
    corrupted=None,
    regenerated=define_cifar_regenerated(_define_arrays("digits")),
    near_ood=_define_arrays("outliers", is_labelled=False),
    far_ood=(_define_arrays("negatives", is_labelled=False),),
    mapping=MAPPING,
    mapped=define_mapped(BENCHMARK.clean[0], MAPPED_IMAGE_COUNT, MAPPING, "Smoke digits"),
)
SMOKE_CATALOG = Catalog(
    imagenet_models={model.name: model for model in (VIT, CNN)},
    pretrained_models={model.name: model for model in (VIT, BIT)},
    benchmarks=(BENCHMARK,),
    extra_datasets={
        "imagenet_c": define_imagenet_c("Smoke corruptions", 8, SOURCE),
        "imagenet_9": define_imagenet_9("Smoke backgrounds", 40, SOURCE),
    },
    tasks={TASK.name: TASK},
    baseline_model=VIT.name,
    is_smoke=True,
)
