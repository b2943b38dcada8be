"""Rebuilding a model from a checkpoint's weights and metadata."""

import difflib
import math
from dataclasses import replace
from typing import Any

import timm
import torch
import torchvision
from torch import nn

from paperlib.catalog.models import PRETRAINED_MODELS, ModelSpec
from paperlib.catalog.preprocessing import PAPER
from paperlib.catalog.smoke import SMOKE_CATALOG
from paperlib.compute.adapters import (
    InputSpec,
    LoadedModel,
    SplitModel,
    change_image_size,
    get_fixed_size,
    get_timm_input,
    require_rgb_input,
)
from paperlib.compute.checkpoint_files import Checkpoint, StateDict
from paperlib.compute.checkpoint_metadata import Metadata
from paperlib.compute.transformers_models import build_transformers_model, load_transformers_model
from paperlib.errors import MissingInputError, PaperlibError

HUB_PREFIX = "hf-hub:"
TORCHVISION_PREFIX = "torchvision:"
# Arguments of timm.create_model that make it read other files. A checkpoint never sets them.
LOADING_ARGUMENTS = (
    *("pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir"),
    *("num_classes", "device", "dtype"),
)


def find_catalog_model(name: str) -> ModelSpec | None:
    """Return the catalog's model that has this name, timm id or hub id."""
    name = name.strip().lower().removeprefix(HUB_PREFIX).removeprefix("hf_hub:")
    name = name.removeprefix("timm/")
    catalog = SMOKE_CATALOG
    models = {**PRETRAINED_MODELS, **catalog.imagenet_models, **catalog.pretrained_models}
    return next((spec for spec in models.values() if name in (spec.name, spec.checkpoint)), None)


def resolve_timm_name(name: str) -> str:
    """Return a timm id with its tag, since a bare name changes meaning between timm releases."""
    if name.startswith(TORCHVISION_PREFIX):
        return name
    if "/" in name:
        return HUB_PREFIX + name.removeprefix(HUB_PREFIX).removeprefix("hf_hub:")
    lower_case = name.strip().lower()
    tagged_names = timm.list_pretrained()
    if lower_case in tagged_names or ("." not in lower_case and timm.is_model(lower_case)):
        config = timm.models.get_pretrained_cfg(lower_case)
        return f"{config.architecture}.{config.tag}" if config and config.tag else lower_case
    similar = difflib.get_close_matches(lower_case, [*PRETRAINED_MODELS, *tagged_names])
    raise PaperlibError(
        f"Unknown model {name!r}. Give a paperlib name, a timm id, a hub id or a checkpoint file, "
        f"such as {', '.join(similar or ['vit_b16', 'resnet50'])}."
    )


def create_model(name: str, pretrained: bool = False, **arguments: Any) -> Any:
    """Build a timm id, `hf-hub:owner/name`, or `torchvision:name` with random weights."""
    try:
        if name.startswith(TORCHVISION_PREFIX):
            arguments = {key: value for key, value in arguments.items() if value is not None}
            return torchvision.models.get_model(name.removeprefix(TORCHVISION_PREFIX), **arguments)
        return timm.create_model(name, pretrained=pretrained, **arguments)
    except Exception as error:  # the constructors and HTTP clients share no narrower base class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if pretrained:
            raise MissingInputError(
                f"{name} could not be loaded ({cause}). Check its name, or download its weights "
                "and give them with --checkpoint."
            ) from error
        raise PaperlibError(
            f"{name} cannot be built with {arguments} ({cause}). Check its name, or pass your "
            "module to paperlib.evaluate."
        ) from error


def restore_model(
    checkpoint: Checkpoint, metadata: Metadata, name: str | None, image_size: int | None = None
) -> LoadedModel:
    """Return the timm or torchvision model that the checkpoint holds.

    Args:
        checkpoint: The weights, which determine the number of classes.
        metadata: The checkpoint's settings. They take precedence over the defaults of `name`.
        name: The architecture, or None if `metadata` has to name it.
        image_size: The size to build for, if neither `metadata` nor the weights determine one.
    """
    spec = find_catalog_model(name) if name else None
    named = (spec.architecture or spec.checkpoint) if spec else name and resolve_timm_name(name)
    architecture = _select_architecture(checkpoint, metadata, named)
    arguments = (spec.arguments if spec else {}) | metadata.arguments
    arguments = {key: value for key, value in arguments.items() if key not in LOADING_ARGUMENTS}
    require_rgb_input(arguments.pop("in_chans", 3))
    if architecture.startswith(TORCHVISION_PREFIX):
        model = _restore_torchvision_model(checkpoint, metadata, architecture, image_size)
    else:
        spec = spec if architecture == named else None
        model = _restore_timm_model(checkpoint, metadata, architecture, arguments, spec, image_size)
    return _add_metadata(model, checkpoint, metadata)


def restore_transformers_model(
    checkpoint: Checkpoint, metadata: Metadata, name: str
) -> LoadedModel:
    """Return the transformers classifier `name`, with the checkpoint's weights."""
    if metadata.library != "transformers":
        return _add_metadata(load_transformers_model(name, checkpoint.state), checkpoint, metadata)
    module = build_transformers_model(name, len(checkpoint.state["head.weight"]))  # paperlib's run
    _load_state(module, checkpoint, name)
    return _add_metadata(LoadedModel(module, name, InputSpec(PAPER, ""), ""), checkpoint, metadata)


def _add_metadata(model: LoadedModel, checkpoint: Checkpoint, metadata: Metadata) -> LoadedModel:
    settings = ", ".join(f"{key}={value!r}" for key, value in model.arguments.items())
    description = f"{checkpoint.path}, in {model.architecture.partition('.')[0]}"
    if settings:
        description += f" ({settings})"
    if checkpoint.is_ema is not None:
        description += {
            True: ", EMA weights (--no-ema selects the plain ones)",
            False: ", plain weights (--ema selects their average)",
        }[checkpoint.is_ema]
    native = model.native
    if metadata.preprocessing:
        native = InputSpec(metadata.preprocessing, f"from {metadata.source}")
    return replace(
        model,
        native=native,
        weights_description=description,
        class_names=metadata.class_names,
        default_class_order=metadata.default_class_order,
    )


def _select_architecture(checkpoint: Checkpoint, metadata: Metadata, named: str | None) -> str:
    recorded = metadata.architecture
    if recorded and metadata.library == "torchvision":
        recorded = TORCHVISION_PREFIX + recorded
    elif recorded and recorded.startswith((HUB_PREFIX, "hf_hub:", TORCHVISION_PREFIX)):
        recorded = recorded.replace("hf_hub:", HUB_PREFIX)
    elif not (recorded and timm.is_model(recorded)):
        recorded = None  # such as the name of a class
    if not named:
        if not recorded:
            raise PaperlibError(
                f"{checkpoint.path} does not name its architecture. Name it, as in "
                f"`paperlib evaluate resnet50 IMAGES --checkpoint {checkpoint.path}`."
            )
        return recorded
    if not (recorded and (metadata.library or "." in recorded)):  # it may be any library's name
        return named
    if not recorded.startswith(HUB_PREFIX) and not named.startswith(HUB_PREFIX):
        recorded_base, named_base = (
            text.removeprefix(TORCHVISION_PREFIX).partition(".")[0] for text in (recorded, named)
        )
        if recorded_base != named_base:
            raise PaperlibError(
                f"{checkpoint.path} was trained as {recorded_base}, according to "
                f"{metadata.source}, not as {named_base}. Give the file itself as the model, or "
                "move it away from settings that are not its own."
            )
    return recorded


def _restore_timm_model(
    checkpoint: Checkpoint,
    metadata: Metadata,
    architecture: str,
    arguments: dict[str, Any],
    spec: ModelSpec | None,
    image_size: int | None,
) -> LoadedModel:
    with torch.device("meta"):  # shapes only
        template = create_model(architecture, **arguments)
    heads = template.pretrained_cfg["classifier"]
    head = checkpoint.state.get(f"{heads if isinstance(heads, str) else heads[0]}.weight")
    if (default_size := get_fixed_size(template)) and "img_size" not in arguments:
        size = _find_trained_size(template, checkpoint.state, metadata, image_size)
        if size and size != default_size:
            arguments = arguments | {"img_size": size[0] if size[0] == size[1] else size}
    module = create_model(
        architecture, num_classes=None if head is None else len(head), **arguments
    )
    _load_state(module, checkpoint, architecture)
    fixed_size = get_fixed_size(module)
    data_config = metadata.data_config
    if "img_size" in arguments and fixed_size:
        size = arguments["img_size"]
        fixed_size = (size, size) if isinstance(size, int) else tuple(size)
        data_config = {"input_size": (3, *fixed_size)} | data_config
    if metadata.data_config:
        native = get_timm_input(module, data_config, f"from {metadata.source}")
    elif spec:
        preprocessing = change_image_size(spec.native, fixed_size and fixed_size[1])
        native = InputSpec(preprocessing, f"native to {spec.checkpoint}")
    else:
        native = get_timm_input(module, data_config, f"native to {architecture}")
    width = fixed_size[1] if fixed_size else None
    return LoadedModel(module.eval(), architecture, native, "", arguments, fixed_size=width)


def _find_trained_size(
    template: Any, state: StateDict, metadata: Metadata, image_size: int | None
) -> tuple[int, int] | None:
    """Return the image size of a fixed-size model: as recorded, or else as its weights imply."""
    if "input_size" in metadata.data_config:
        _, height, width = metadata.data_config["input_size"]
        return height, width
    position_embedding = getattr(template, "pos_embed", None)
    grid = getattr(getattr(template, "patch_embed", None), "grid_size", None)
    if grid and "pos_embed" in state and getattr(position_embedding, "ndim", 0) == 3:
        patch_count = grid[0] * grid[1] + state["pos_embed"].shape[1] - template.pos_embed.shape[1]
        if patch_count == grid[0] * grid[1]:
            return None
        image_size = math.isqrt(max(patch_count, 1)) * template.patch_embed.patch_size[0]
    return (image_size, image_size) if image_size else None


def _restore_torchvision_model(
    checkpoint: Checkpoint, metadata: Metadata, architecture: str, image_size: int | None
) -> LoadedModel:
    state = checkpoint.state
    if "body" in {key.partition(".")[0] for key in state}:  # saved by paperlib's fine-tuning
        module = build_torchvision_model(architecture, len(state["head.weight"]))
        _load_state(module, checkpoint, architecture)
    else:
        template = create_model(architecture).state_dict()
        head_key = next(key for key in reversed(template) if key.endswith(".weight"))
        class_count = len(state.get(head_key, template[head_key]))
        model = create_model(architecture, num_classes=class_count)
        _load_state(model, checkpoint, architecture)
        module = SplitModel(model, class_count).eval()
    fixed_size = getattr(module.body, "image_size", None)
    preprocessing = change_image_size(PAPER, fixed_size or image_size)
    native = InputSpec(preprocessing, "torchvision's default")
    if metadata.data_config:
        module.pretrained_cfg = {"interpolation": PAPER.interpolation}  # type: ignore[assignment]
        native = get_timm_input(module, metadata.data_config, f"from {metadata.source}")
    return LoadedModel(module, architecture, native, "", fixed_size=fixed_size)


def build_torchvision_model(architecture: str, class_count: int) -> SplitModel:
    """Return `torchvision:name` with random weights."""
    return SplitModel(create_model(architecture, num_classes=class_count), class_count).eval()


def _load_state(module: nn.Module, checkpoint: Checkpoint, architecture: str) -> None:
    expected = module.state_dict()
    # Older batch norm layers lack their counter, which inference never reads.
    counters = {key: expected[key] for key in expected if key.endswith(".num_batches_tracked")}
    state = counters | checkpoint.state
    mismatches = [f"lacks {key}" for key in expected if key not in state]
    mismatches += [f"has an extra {key}" for key in state if key not in expected]
    mismatches += [
        f"has {key} with shape {list(state[key].shape)}, not {list(tensor.shape)}"
        for key, tensor in expected.items()
        if key in state and state[key].shape != tensor.shape
    ]
    if mismatches:
        others = f", and differs in {len(mismatches) - 1:,} more" if mismatches[1:] else ""
        raise PaperlibError(
            f"{checkpoint.path} does not fit {architecture}: it {mismatches[0]}{others}. Name the "
            "architecture and --image-size that were trained, or pass your module to "
            "paperlib.evaluate."
        )
    module.load_state_dict(state, strict=True)
