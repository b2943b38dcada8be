"""Describing and building a model, and reading and writing its weights."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, cast

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from timm.layers.std_conv import StdConv2d
from timm.models.resnetv2 import ResNetV2
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from paperlib.catalog.labels import IMAGENET_CLASS_COUNT
from paperlib.catalog.models import OTHER_FAMILY, PRETRAINED_MODELS, ModelSpec
from paperlib.catalog.preprocessing import PAPER, Preprocessing
from paperlib.errors import MissingInputError, PaperlibError, UnknownChoiceError
from paperlib.fileio import atomic_write

METADATA_KEY = "paperlib"  # in the header of a safetensors file


def describe_model(name: str) -> ModelSpec:
    """Return the spec of a timm id, a transformers hub id or directory, or a checkpoint file.

    A timm id with no tag gets timm's default tag. The id of a catalog model gives that model.
    """
    model = _describe_timm_model(name.lower().removeprefix("timm/"))
    model = model or _import_external_models().describe_external_model(name)
    if not model:
        hint = "A timm id, a transformers hub id or directory, or a checkpoint file works too."
        raise UnknownChoiceError("model", name, [*PRETRAINED_MODELS, "all"], hint)
    return model


@cache
def _describe_timm_model(name: str) -> ModelSpec | None:
    tagged_names = timm.list_pretrained()
    if name not in tagged_names and not any(tag.startswith(f"{name}.") for tag in tagged_names):
        return None
    config = timm.models.get_pretrained_cfg(name)
    if config is None or config.hf_hub_id != f"timm/{config.architecture}.{config.tag}":
        return None
    checkpoint = f"{config.architecture}.{config.tag}"
    for model in PRETRAINED_MODELS.values():
        if model.checkpoint == checkpoint:
            return model
    image_size = config.input_size[-1] if config.fixed_input_size else PAPER.crop
    paper = scale_paper_preprocessing(image_size)
    try:
        native = convert_pretrained_config(config.to_dict())
    except PaperlibError:  # fine-tuning needs only these two; `check_imagenet_model` refuses it
        native = replace(paper, mean=config.mean, std=config.std)  # type: ignore[arg-type]
    with torch.device("meta"):
        module = timm.create_model(checkpoint).eval()
    parameter_count, multiply_adds = count_model_size(module, paper.crop)
    family, gmacs = get_family(module), multiply_adds / 1e9
    return ModelSpec(
        checkpoint, checkpoint, family, checkpoint, parameter_count, gmacs, native, paper
    )


def scale_paper_preprocessing(image_size: int) -> Preprocessing:
    """Return the paper's preprocessing, with its crop ratio, for a fixed input size."""
    return replace(PAPER, resize=image_size * PAPER.resize // PAPER.crop, crop=image_size)


def convert_pretrained_config(config: Mapping[str, Any]) -> Preprocessing:
    """Return the preprocessing that `timm.data.create_transform` applies for `config`."""
    _, height, width = config["input_size"]
    crop_mode: Any = config.get("crop_mode") or "center"
    crop_fraction = config.get("crop_pct") or PAPER.crop / PAPER.resize
    if height != width or crop_mode == "border" or crop_fraction > 1:
        raise PaperlibError(
            f"The model's preprocessing has input_size={config['input_size']}, crop_mode="
            f"{crop_mode!r} and crop_pct={crop_fraction}. paperlib supports only square inputs "
            "without padding. Choose another checkpoint."
        )
    resize = math.floor(width / crop_fraction)
    return Preprocessing(
        resize, width, config["interpolation"], config["mean"], config["std"], crop_mode
    )


def get_family(module: nn.Module) -> str:
    """Return "ViT", "BiT" or OTHER_FAMILY."""
    if isinstance(module, VisionTransformer):
        return "ViT"
    is_bit = isinstance(module, ResNetV2) and isinstance(module.stem[0], StdConv2d)
    return "BiT" if is_bit else OTHER_FAMILY


def count_model_size(module: nn.Module, image_size: int) -> tuple[int, int]:
    """Return the parameter count, and the multiply-adds for one image of `image_size` pixels."""
    with next(module.parameters()).device, FlopCounterMode(display=False) as counter:
        module(torch.zeros(1, 3, image_size, image_size))
    return _count_parameters(module), counter.get_total_flops() // 2


def measure_model(model: ModelSpec) -> tuple[int, int]:
    """Return `count_model_size` under the paper's preprocessing, without loading any weights."""
    with torch.device("meta"):
        return count_model_size(build_model(model), model.paper.crop)


def get_class_count(model: ModelSpec) -> int:
    """Return the number of outputs of the pretrained head, or 0 if there is none."""
    with torch.device("meta"):
        return cast(int, build_model(model).num_classes)


def check_imagenet_model(model: ModelSpec) -> None:
    """Refuse a model that lacks an ImageNet-1K head or a supported native preprocessing."""
    class_count = get_class_count(model)
    if class_count != IMAGENET_CLASS_COUNT:
        raise PaperlibError(
            f"{model.label} has {class_count:,} outputs, and this chapter needs an ImageNet-1K "
            "head with 1,000. Name a checkpoint that was last trained on ImageNet-1K, or fine-tune "
            "this one with notebooks/cifar_finetune.py."
        )
    config = None if _is_external(model) else timm.models.get_pretrained_cfg(model.checkpoint)
    if config:
        convert_pretrained_config(config.to_dict())


def build_model(model: ModelSpec, class_count: int | None = None) -> nn.Module:
    """Return the architecture with random weights. `class_count` resizes its head."""
    if _is_external(model):
        return cast(nn.Module, _import_external_models().build_external_model(model, class_count))
    module: nn.Module = timm.create_model(
        model.architecture or model.checkpoint, num_classes=class_count, **model.arguments
    )
    parameter_count = _count_parameters(module)
    if class_count is None and parameter_count != model.parameter_count:
        raise MissingInputError(
            f"timm {timm.__version__} builds {model.checkpoint} with {parameter_count:,} "
            f"parameters instead of {model.parameter_count:,}. Install the timm release that "
            "pyproject.toml names."
        )
    return module.eval()


def load_pretrained(model: ModelSpec, weights_path: Path) -> nn.Module:
    """Return the pretrained model in float32, on the CPU. Every key must match."""
    if _is_external(model):
        return cast(nn.Module, _import_external_models().load_external_model(model, weights_path))
    with torch.device("meta"):  # random initialization takes longer than reading the weights
        module = build_model(model)
    if _has_unsaved_tensors(module):
        module = build_model(model)
    with _check_weights(weights_path, model.checkpoint, "Delete it to download it again."):
        if model.url:
            state = torch.load(weights_path, "cpu", weights_only=True)
        else:
            state = load_file(weights_path)
        module.load_state_dict(state, strict=True, assign=True)
    return module.float()


def load_with_new_head(
    model: ModelSpec, weights_path: Path, class_count: int, seed: int = 0
) -> nn.Module:
    """Return the pretrained body with a head of `class_count` outputs, initialized as by timm."""
    torch.manual_seed(seed)
    module = build_model(model, class_count)
    prefixes = tuple(f"{name}." for name in _list_head_names(module))
    pretrained = load_pretrained(model, weights_path).state_dict()
    body = {key: value for key, value in pretrained.items() if not key.startswith(prefixes)}
    head = {key: value for key, value in module.state_dict().items() if key.startswith(prefixes)}
    module.load_state_dict(body | head, strict=True)
    return module


def load_finetuned(model: ModelSpec, weights_path: Path, class_count: int) -> nn.Module:
    """Return the model whose weights `save_weights` wrote."""
    module = build_model(model, class_count)
    remedy = "Delete it, and run the command again."
    with _check_weights(weights_path, f"a fine-tuned {model.label}", remedy):
        module.load_state_dict(load_file(weights_path), strict=True)
    return module


def save_weights(module: nn.Module, path: Path, metadata: Mapping[str, Any]) -> None:
    """Write a safetensors file, with `metadata` as JSON under METADATA_KEY."""
    state = {
        key: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, value in module.state_dict().items()
    }
    with atomic_write(path) as file:
        file.write(save(state, {METADATA_KEY: json.dumps(metadata)}))


def _is_external(model: ModelSpec) -> bool:
    return model.library == "transformers" or model.weights_path is not None


def _import_external_models() -> Any:
    from paperlib.compute import external_models  # it imports this module

    return external_models


def _list_head_names(module: Any) -> list[str]:
    names = getattr(module, "pretrained_cfg", {}).get("classifier")
    if names:
        return [names] if isinstance(names, str) else list(names)
    return [name for name, part in module.named_modules() if part is module.get_classifier()]


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _has_unsaved_tensors(module: nn.Module) -> bool:
    """Return whether the constructor computes a tensor that `state_dict` omits, as Swin's does."""
    saved_names = module.state_dict().keys()
    if any(name not in saved_names for name, _ in module.named_buffers()):
        return True
    return any(any(map(torch.is_tensor, vars(part).values())) for part in module.modules())


@contextmanager
def _check_weights(path: Path, model_label: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, RuntimeError, EOFError, UnpicklingError) as error:
        cause = str(error).partition("\n")[0] or "the file is empty"
        raise MissingInputError(
            f"{path} does not hold the weights of {model_label} ({cause}). {remedy}"
        ) from error
