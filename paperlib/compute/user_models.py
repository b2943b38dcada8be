"""From a user's model and options to a classifier with its preprocessing."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from paperlib.catalog.preprocessing import PAPER, Preprocessing
from paperlib.compute.adapters import (
    InputSpec,
    LoadedModel,
    change_image_size,
    get_fixed_size,
    get_paper_preprocessing,
    get_timm_input,
)
from paperlib.compute.checkpoint_metadata import parse_class_names
from paperlib.compute.checkpoint_models import find_catalog_model
from paperlib.compute.classifier import TimmClassifier
from paperlib.compute.device import select_device
from paperlib.compute.external_models import get_model_family, load_model
from paperlib.compute.memory import convert_out_of_memory
from paperlib.compute.transformers_models import (
    get_class_names,
    get_processor_input,
    is_image_processor,
)
from paperlib.compute.user_inference import (
    ModuleClassifier,
    UserModel,
    create_embedding_error,
    hash_module,
)
from paperlib.data.directory import DataDirectory
from paperlib.errors import PaperlibError
from paperlib.fileio import hash_value


@dataclass(frozen=True)
class ModelOptions:
    """The validated options of `paperlib.predict` that concern the model."""

    checkpoint: Path | None
    preprocessing: Any
    mean: tuple[float, float, float] | None
    std: tuple[float, float, float] | None
    image_size: int | None
    ema: bool | None
    precision: str
    embeddings: bool

    @property
    def has_overrides(self) -> bool:
        return bool(self.mean or self.std or self.image_size)

    @property
    def has_explicit_preprocessing(self) -> bool:
        return self.has_overrides or self.preprocessing != "native"


def open_model(model: Any, options: ModelOptions, data: DataDirectory) -> UserModel:
    """Return the classifier for a torch module, or for any name that `load_model` accepts."""
    with convert_out_of_memory():
        if isinstance(model, str | Path):
            name = model if isinstance(model, str) else str(model.expanduser().absolute())
            return _open_named_model(name, options, data)
        return _open_module(model, options)


def _open_named_model(name: str, options: ModelOptions, data: DataDirectory) -> UserModel:
    if callable(options.preprocessing):
        raise PaperlibError(
            "A transform as `preprocessing` needs a torch module. With a model's name, give "
            "'native', 'paper' or a Preprocessing."
        )
    model = load_model(name, data, options.checkpoint, options.ema, options.image_size)
    module, spec = model.module, find_catalog_model(name)
    if module.num_classes < 2:
        raise PaperlibError(
            f"{name} has a head with {module.num_classes} outputs. Name a classifier with one "
            "output for each of two or more classes."
        )
    if options.embeddings and isinstance(module.get_classifier(), nn.Identity):
        raise create_embedding_error()
    paper = get_paper_preprocessing(model)
    if spec:
        paper = change_image_size(spec.paper, model.fixed_size)
    input_spec = _select_input(model.native, paper, options)
    assert input_spec
    digest = hash_module(module)
    _set_input_size(model, input_spec.preprocessing.crop)
    label = spec.label if spec else name
    if options.checkpoint:
        label = f"{name} ({options.checkpoint.name})"
    elif not spec and "/" not in name and model.weights_description == model.architecture:
        label = model.architecture  # with timm's default tag
    cache_key = hash_value([digest, repr(module), repr(model.arguments), options.embeddings])
    device = select_device(options.precision, get_model_family(module))
    return UserModel(
        label,
        f"{model.weights_description}, digest {digest[:12]}",
        TimmClassifier(module, device, options.embeddings),
        input_spec,
        has_explicit_preprocessing=options.has_explicit_preprocessing,
        output_count=module.num_classes,
        class_names=model.class_names,
        default_class_order=model.default_class_order,
        cache_key=cache_key,
        gmacs=spec.get_gmacs(input_spec.preprocessing.crop) if spec else 0,
    )


def _set_input_size(model: LoadedModel, image_size: int) -> None:
    """Resample the position embeddings of a fixed-size timm model, if it supports that."""
    if model.fixed_size not in (None, image_size) and hasattr(model.module, "set_input_size"):
        model.module.set_input_size(img_size=(image_size, image_size))


def _open_module(module: Any, options: ModelOptions) -> UserModel:
    if not isinstance(module, nn.Module):
        raise PaperlibError(
            f"The model is a {type(module).__name__}. Give a model's name, or a torch.nn.Module."
        )
    if options.checkpoint or options.ema is not None:
        raise PaperlibError(
            "`checkpoint` and `ema` need a model's name. Load a module's weights yourself."
        )
    module = _remove_wrappers(module)
    native = transform = None
    class_names = get_class_names(getattr(module, "config", None))
    if is_image_processor(options.preprocessing):
        native = replace(get_processor_input(options.preprocessing), source="yours")
    elif callable(options.preprocessing):
        transform = options.preprocessing
    elif hasattr(module, "pretrained_cfg") and options.preprocessing == "native":
        native = get_timm_input(module, {}, "native")
    elif options.mean and options.std and options.image_size:
        native = InputSpec(PAPER, "the paper's geometry")
    size = get_fixed_size(module)
    input_spec = _select_input(native, change_image_size(PAPER, size and size[1]), options)
    name = type(module).__name__
    return UserModel(
        name,
        f"your {name} module",
        ModuleClassifier(module, options.precision, options.embeddings),
        input_spec,
        transform,
        options.has_explicit_preprocessing,
        class_names=class_names or _get_label_names(module),
    )


def _remove_wrappers(module: Any) -> Any:
    """Return the module inside torch.compile's and the data-parallel wrappers."""
    if isinstance(module, DataParallel | DistributedDataParallel):
        return _remove_wrappers(module.module)
    return _remove_wrappers(module._orig_mod) if hasattr(module, "_orig_mod") else module


def _get_label_names(module: Any) -> tuple[str, ...]:
    config = getattr(module, "pretrained_cfg", {})
    names = parse_class_names(config.get("label_names"))
    return names if len(names) == getattr(module, "num_classes", None) else ()


def _select_input(
    native: InputSpec | None, paper: Preprocessing, options: ModelOptions
) -> InputSpec | None:
    selected = native
    if isinstance(options.preprocessing, Preprocessing):
        selected = InputSpec(options.preprocessing, "yours")
    elif options.preprocessing == "paper":
        selected = InputSpec(paper, "paper")
    if not (selected and options.has_overrides):
        return selected
    preprocessing = change_image_size(selected.preprocessing, options.image_size)
    preprocessing = replace(
        preprocessing, mean=options.mean or preprocessing.mean, std=options.std or preprocessing.std
    )
    names = [name for name in ("mean", "std", "image_size") if getattr(options, name)]
    source = f"{selected.source}, with your {' and '.join(names)}"
    if preprocessing.crop != selected.preprocessing.crop:
        return InputSpec(preprocessing, source)
    return replace(selected, preprocessing=preprocessing, source=source)
