"""Loading whatever a user names as a model: an id, a directory or a checkpoint file."""

import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from torch import nn

from paperlib.catalog.labels import IMAGENET_CLASS_COUNT
from paperlib.catalog.models import ModelSpec
from paperlib.compute import models
from paperlib.compute.adapters import (
    InputSpec,
    LoadedModel,
    find_imagenet_order,
    get_fixed_size,
    get_paper_preprocessing,
    get_timm_input,
)
from paperlib.compute.checkpoint_files import read_checkpoint
from paperlib.compute.checkpoint_metadata import (
    CONFIG_FILENAME,
    is_timm_config,
    parse_class_names,
    read_config_file,
    read_metadata,
)
from paperlib.compute.checkpoint_models import (
    HUB_PREFIX,
    TORCHVISION_PREFIX,
    build_torchvision_model,
    create_model,
    find_catalog_model,
    resolve_timm_name,
    restore_model,
    restore_transformers_model,
)
from paperlib.compute.transformers_models import build_transformers_model, load_transformers_model
from paperlib.data.directory import DataDirectory
from paperlib.errors import MissingInputError, PaperlibError
from paperlib.fileio import hash_value

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")
WEIGHTS_FILENAMES = ("model.safetensors", "pytorch_model.bin")  # in a saved model's directory
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def load_model(
    name: str,
    data: DataDirectory,
    checkpoint: Path | None = None,
    ema: bool | None = None,
    image_size: int | None = None,
) -> LoadedModel:
    """Load a classifier in float32, on the CPU.

    Args:
        name: A paperlib name, a timm id, a hub id, a saved model's directory or a checkpoint file.
        data: Where the catalog's weights are.
        checkpoint: A file or a saved model's directory, with weights for the architecture `name`.
        ema: Whether to select the checkpoint's EMA weights. None selects them if it has any.
        image_size: The size to build for, where the weights do not determine one.
    """
    if path := _find_local_path(name):
        if checkpoint and not _is_transformers_directory(path):
            raise PaperlibError(f"{name} has weights of its own. Remove --checkpoint.")
        if not checkpoint:
            return _load_path(path, None, ema, image_size)
        name = str(path)
    if checkpoint:
        return _load_path(checkpoint, name, ema, image_size)
    if ema is not None:
        raise PaperlibError(
            f"--ema and --no-ema select weights of a checkpoint file, not of {name}."
        )
    if spec := find_catalog_model(name):
        module = models.load_pretrained(spec, data.require_weights(spec))
        fixed_size = spec.paper.crop if get_fixed_size(module) else None
        native = InputSpec(spec.native, "native")
        return LoadedModel(module, spec.checkpoint, native, spec.checkpoint, fixed_size=fixed_size)
    if _is_transformers_name(name):
        return load_transformers_model(name)
    return _load_timm_model(resolve_timm_name(name))


def describe_external_model(name: str) -> ModelSpec | None:
    """Return the spec of a checkpoint file, a saved model's directory or a transformers hub id.

    Returns None if `name` is none of these.
    """
    path = _find_local_path(name)
    if not (path or _is_transformers_name(name)):
        return None
    model = _load_path(path, None, None, None) if path else load_transformers_model(name)
    _find_head_order(model, name)
    if not model.native.is_representable:
        raise PaperlibError(
            f"The preprocessing of {name} is not a resize and a square crop, which the chapters "
            "need. `paperlib evaluate` runs it."
        )
    is_transformers = not path or _is_transformers_directory(path if path.is_dir() else path.parent)
    spec_name, label, checkpoint, weights_path = name.replace("/", "--"), name, name, None
    if path:
        path = path.absolute()
        weights_path = _find_weights_file(path)
        label = path.name if path.is_dir() else f"{path.parent.name}/{path.name}"
        checkpoint = str(weights_path.parent) if is_transformers else model.architecture
        digest = hash_value([str(weights_path), model.arguments, model.class_names])
        spec_name = f"{re.sub(r'[^A-Za-z0-9_-]', '_', label)[-60:]}-{digest[:8]}"
    paper = get_paper_preprocessing(model)
    with torch.no_grad():
        parameter_count, multiply_adds = models.count_model_size(model.module, paper.crop)
    return ModelSpec(
        spec_name,
        label,
        get_model_family(model.module),
        checkpoint,
        parameter_count,
        multiply_adds / 1e9,
        model.native.preprocessing,
        paper,
        arguments=model.arguments,
        library="transformers" if is_transformers else "timm",
        weights_path=str(weights_path) if weights_path else None,
    )


def load_external_model(spec: ModelSpec, weights_path: Path) -> nn.Module:
    """Return the model of `describe_external_model`, with ImageNet's classes in their order."""
    if spec.weights_path:
        model = _load_path(weights_path, None, None, None)
    else:
        model = load_transformers_model(spec.checkpoint)
    order = _find_head_order(model, spec.label)
    if order and order != sorted(order):
        heads = model.module.get_classifier()
        for head in heads if isinstance(heads, tuple) else [heads]:
            if not hasattr(head, "weight"):
                raise PaperlibError(
                    f"The head of {spec.label} has ImageNet's classes in another order, and is "
                    "not one layer that can be reordered. `paperlib evaluate` runs it."
                )
            for parameter in head.parameters():
                parameter.data = parameter.data[order]
    module: nn.Module = model.module
    return module


def build_external_model(spec: ModelSpec, class_count: int | None = None) -> nn.Module:
    """Return the architecture of `spec` with random weights. `class_count` resizes its head."""
    if spec.library == "transformers":
        return build_transformers_model(spec.checkpoint, class_count)
    if not class_count:
        assert spec.weights_path
        with torch.device("cpu"):  # only the file knows the size of its head
            class_count = _load_path(Path(spec.weights_path), None, None, None).module.num_classes
    if spec.checkpoint.startswith(TORCHVISION_PREFIX):
        return build_torchvision_model(spec.checkpoint, class_count)
    module: nn.Module = create_model(spec.checkpoint, num_classes=class_count, **spec.arguments)
    return module.eval()


def _find_local_path(name: str) -> Path | None:
    """Return the path that `name` means. A model id is never shadowed by an unrelated directory."""
    path = Path(name).expanduser()
    if path.is_dir():
        is_model = (path / CONFIG_FILENAME).is_file() or (path / WEIGHTS_FILENAMES[0]).is_file()
        is_path = path.is_absolute() or name.startswith(".") or name.endswith("/")
        return path if is_path or (is_model and not find_catalog_model(name)) else None
    is_path = (
        path.is_absolute() or name.startswith(".") or name.lower().endswith(CHECKPOINT_SUFFIXES)
    )
    if is_path and not path.exists():
        raise PaperlibError(f"There is no checkpoint file at {path}. Check the path.")
    return path if path.is_file() and (is_path or not find_catalog_model(name)) else None


def _find_weights_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for filename in WEIGHTS_FILENAMES:
        if (path / filename).is_file():
            return path / filename
    raise PaperlibError(
        f"{path} has no {' or '.join(WEIGHTS_FILENAMES)}. Give the path of one file of weights."
    )


def _is_transformers_directory(directory: Path) -> bool:
    config = read_config_file(directory / CONFIG_FILENAME)
    return "model_type" in config and not is_timm_config(config)


def _is_transformers_name(name: str) -> bool:
    if Path(name).is_absolute():
        return _is_transformers_directory(Path(name))
    if not HUB_ID.fullmatch(name) or name.lower().startswith("timm/"):
        return False
    try:
        config_path = Path(hf_hub_download(name, CONFIG_FILENAME))
    except Exception as error:  # the HTTP clients share no narrower base class
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise MissingInputError(
            f"{name} is neither a file nor a model that the Hugging Face hub returns ({cause}). "
            "Check the name."
        ) from error
    return _is_transformers_directory(config_path.parent)


def _load_path(
    path: Path, name: str | None, ema: bool | None, image_size: int | None
) -> LoadedModel:
    directory = path if path.is_dir() else path.parent
    is_saved_model = path.is_dir() or (path.name in WEIGHTS_FILENAMES and path.is_file())
    if is_saved_model and _is_transformers_directory(directory):
        if ema:
            raise PaperlibError(f"{path} has no EMA weights. Remove --ema.")
        return load_transformers_model(str(directory))
    checkpoint = read_checkpoint(_find_weights_file(path), ema)
    metadata = read_metadata(checkpoint)
    if metadata.library == "transformers" and metadata.architecture:
        return restore_transformers_model(checkpoint, metadata, metadata.architecture)
    if name and (_is_transformers_directory(Path(name)) or _is_transformers_name(name)):
        return restore_transformers_model(checkpoint, metadata, name)
    return restore_model(checkpoint, metadata, name, image_size)


def _load_timm_model(name: str) -> LoadedModel:
    if name.startswith(TORCHVISION_PREFIX):
        raise PaperlibError(
            f"{name} names an architecture only. Give its weights with --checkpoint."
        )
    module = create_model(name, pretrained=True).eval()
    size = get_fixed_size(module)
    return LoadedModel(
        module,
        name,
        get_timm_input(module, {}, "native"),
        name.removeprefix(HUB_PREFIX),
        class_names=parse_class_names(module.pretrained_cfg.get("label_names")),
        fixed_size=size[1] if size else None,
    )


def _find_head_order(model: LoadedModel, name: str) -> list[int] | None:
    """Return the output of each ImageNet class. Raise if 1,000 outputs are other classes."""
    if len(model.class_names) != IMAGENET_CLASS_COUNT:
        return None
    order = find_imagenet_order(model.class_names)
    if not order:
        raise PaperlibError(
            f"The 1,000 classes of {name} ({', '.join(model.class_names[:3])}, ...) are not "
            "ImageNet-1K's, which the chapters need. `paperlib evaluate` runs it on your images."
        )
    return order


def get_model_family(module: Any) -> str:
    """Return "ViT", "BiT" or OTHER_FAMILY, for a transformers model too."""
    config = getattr(getattr(module, "body", None), "config", None)
    families = {"vit": "ViT", "deit": "ViT", "bit": "BiT"}
    return families.get(getattr(config, "model_type", "")) or models.get_family(module)
