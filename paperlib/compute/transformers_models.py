"""Image classifiers of the transformers library, which is an optional dependency."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from paperlib.catalog.preprocessing import Preprocessing
from paperlib.compute.adapters import InputSpec, LoadedModel, SplitModel
from paperlib.compute.checkpoint_files import StateDict
from paperlib.compute.checkpoint_metadata import parse_class_names
from paperlib.data.decoding import resize_and_crop
from paperlib.errors import MissingInputError, PaperlibError

PLACEHOLDER_LABEL = re.compile(r"LABEL_\d+")
FIXED_SIZE_MODEL_TYPES = ("vit", "deit", "beit", "data2vec-vision", "clip", "siglip", "ijepa")
MAX_PIXEL_DIFFERENCE = 3  # in levels of 255, for the rounding of a resize


def load_transformers_model(name: str, state: StateDict | None = None) -> LoadedModel:
    """Load a classifier by hub id or directory. `state` replaces its weights.

    Code in the repository is never run.
    """
    transformers = _import_transformers()
    with _convert_loading_errors(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise PaperlibError(f"{name} is a {config.model_type} model. Name an image classifier.")
        for key, tensor in (state or {}).items():
            if key.startswith("classifier.") and key.endswith(".bias"):
                config.num_labels = len(tensor)
                config.id2label = {index: f"LABEL_{index}" for index in range(len(tensor))}
        model, report = _get_model_class(config).from_pretrained(
            None if state else name,
            config=config,
            state_dict=state,
            dtype=torch.float32,
            output_loading_info=True,
        )
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    if missing := sorted(report["missing_keys"]):  # transformers initializes them at random
        raise PaperlibError(
            f"The weights for {name} lack {missing[0]}. Name a trained image classifier."
        )
    return LoadedModel(
        SplitModel(model, config.num_labels).eval(),
        name,
        get_processor_input(processor),
        f"{name}, in transformers' {type(model).__name__}",
        class_names=get_class_names(config),
        fixed_size=config.image_size if config.model_type in FIXED_SIZE_MODEL_TYPES else None,
    )


def build_transformers_model(name: str, class_count: int | None = None) -> SplitModel:
    """Return the architecture of the classifier `name`, with random weights."""
    with _convert_loading_errors(name):
        config = _import_transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)
    model_class = _get_model_class(config)
    config.num_labels = class_count or config.num_labels
    return SplitModel(model_class(config), config.num_labels).eval()


def get_class_names(config: Any) -> tuple[str, ...]:
    """Return the names in a transformers config's `id2label`, unless they are placeholders."""
    names = parse_class_names(getattr(config, "id2label", None))
    return () if all(map(PLACEHOLDER_LABEL.fullmatch, names)) else names


def is_image_processor(value: Any) -> bool:
    return any(base.__name__ == "BaseImageProcessor" for base in type(value).__mro__)


def get_processor_input(processor: Any) -> InputSpec:
    """Return an image processor's own resize and crop, and the nearest `Preprocessing`."""
    geometry = partial(_apply_geometry, processor)
    # The mean and std are solved from two outputs, since processors differ in how they rescale.
    black, white = (
        processor(Image.new("RGB", (64, 64), color), return_tensors="pt")["pixel_values"][0]
        for color in ("black", "white")
    )
    _, height, width = black.shape
    offset = black[:, height // 2, width // 2].double()
    std = 1 / (white[:, height // 2, width // 2].double() - offset)
    mean = -offset * std
    size = dict(processor.size)
    resize = size.get("shortest_edge") or size.get("width") or width
    is_squashed = not size.get("shortest_edge")
    if crop_fraction := getattr(processor, "crop_pct", None):  # ConvNeXt's, also used by ResNet
        is_squashed = is_squashed or resize >= 384
        resize = resize if is_squashed else int(resize / crop_fraction)
    preprocessing = Preprocessing(
        max(resize, width),
        width,
        Image.Resampling(processor.resample).name.lower(),
        tuple(round(value, 5) + 0.0 for value in mean.tolist()),
        tuple(round(value, 5) for value in std.tolist()),
        "squash" if is_squashed else "center",
    )
    spec = InputSpec(preprocessing, "native", geometry, f"by {type(processor).__name__}")
    return replace(spec, is_representable=_is_equivalent(spec))


def _apply_geometry(processor: Any, image: Image.Image) -> NDArray[np.uint8]:
    batch = processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")
    pixels: NDArray[np.uint8] = batch["pixel_values"][0].permute(1, 2, 0).byte().numpy()
    return pixels


def _is_equivalent(spec: InputSpec) -> bool:
    """Return whether the processor and its `Preprocessing` agree on an image of colour ramps."""
    assert spec.geometry
    ramp = Image.linear_gradient("L")
    channels = [ramp, ramp.rotate(90), Image.new("L", ramp.size)]
    size = spec.preprocessing.resize
    image = Image.merge("RGB", channels).resize((3 * size, 2 * size))
    expected = spec.geometry(image).astype(int)
    actual = np.asarray(resize_and_crop(image, spec.preprocessing))
    tolerance = MAX_PIXEL_DIFFERENCE + 255 / size  # transformers rounds a crop's offset down
    return actual.shape == expected.shape and bool(abs(actual - expected).max() <= tolerance)


def _get_model_class(config: Any) -> Any:
    classes = _import_transformers().MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    if not isinstance(classes, tuple):
        return classes
    saved_names = config.architectures or ()  # DeiT and LeViT have a second class, with a teacher
    return next((option for option in classes if option.__name__ in saved_names), classes[0])


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise PaperlibError(
            "This model needs the transformers library. Run `pip install transformers`."
        ) from error
    return transformers


@contextmanager
def _convert_loading_errors(name: str) -> Iterator[None]:
    try:
        yield
    except PaperlibError:
        raise
    except Exception as error:  # transformers, safetensors and HTTP errors share no base class
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise MissingInputError(
            f"transformers cannot load {name} ({cause}). Name a classifier that was saved with "
            "save_pretrained, together with its image processor."
        ) from error
