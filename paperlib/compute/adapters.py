"""One interface for a timm, torchvision or transformers classifier."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from timm.data.config import resolve_data_config
from timm.data.imagenet_info import ImageNetInfo
from timm.data.transforms_factory import create_transform
from torch import Tensor, nn

from paperlib.catalog.labels import IMAGENET_CLASS_COUNT
from paperlib.catalog.preprocessing import PAPER, Preprocessing
from paperlib.errors import PaperlibError

HEAD_ATTRIBUTES = ("classifier", "fc", "head", "heads")
# Libraries spell a few of ImageNet's names differently, such as the two classes called "crane".
MIN_RECOGNIZED_CLASS_COUNT = 950

type Geometry = Callable[[Image.Image], NDArray[np.uint8]]  # to shape (height, width, 3)


@dataclass(frozen=True)
class InputSpec:
    """The preprocessing of a model's images, and where it came from."""

    preprocessing: Preprocessing
    source: str
    # A library's own resize and crop, in place of the equivalent or nearest one in `preprocessing`.
    geometry: Geometry | None = None
    geometry_description: str = ""
    is_representable: bool = True  # `preprocessing` is equivalent to `geometry`

    @property
    def description(self) -> str:
        steps = self.preprocessing
        resize = f"{steps.interpolation} to {steps.resize}"
        if steps.crop_mode == "squash":
            resize += f" x {steps.resize}"
        parts = [resize, f"crop {steps.crop}", f"mean {steps.mean}", f"std {steps.std}"]
        return f"{self.source} ({', '.join(filter(None, [*parts, self.geometry_description]))})"


@dataclass(frozen=True)
class LoadedModel:
    """A classifier with its weights, and what its source says about it."""

    module: Any  # an nn.Module with timm's forward_features, forward_head and num_classes
    architecture: str
    native: InputSpec
    weights_description: str
    arguments: dict[str, Any] = field(default_factory=dict)  # of the architecture's constructor
    class_names: tuple[str, ...] = ()
    default_class_order: str | None = None
    fixed_size: int | None = None  # the only image size that it accepts


class SplitModel(nn.Module):
    """A torchvision or transformers classifier with timm's methods. Modifies `model` in place.

    The last linear layer is separated, so that it can run in float32 and its input is the
    embedding. A model that averages two heads, or ends in a convolution, stays in one piece.
    """

    def __init__(self, model: nn.Module, class_count: int) -> None:
        super().__init__()
        self.body = model
        self.head: nn.Module = nn.Identity()
        self.num_classes = class_count
        layers = {name: part for name, part in model.named_modules() if isinstance(part, nn.Linear)}
        name = next(reversed(layers), "")
        if name.partition(".")[0] in HEAD_ATTRIBUTES and not any("dist" in key for key in layers):
            self.head = layers[name]
            model.set_submodule(name, nn.Identity())

    def get_classifier(self) -> nn.Module:
        return self.head

    def forward_features(self, inputs: Tensor) -> Tensor:
        output = self.body(inputs)
        features: Tensor = getattr(output, "logits", output)
        return features

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        return features if pre_logits else self.head(features)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(inputs))


def get_fixed_size(module: Any) -> tuple[int, int] | None:
    """Return the height and width that a timm model was built for, if it accepts no other."""
    config = getattr(module, "pretrained_cfg", {})
    if not config.get("fixed_input_size"):
        return None
    size = getattr(getattr(module, "patch_embed", None), "img_size", None)
    height, width = size or config["input_size"][1:]
    return height, width


def get_timm_input(module: Any, data_config: dict[str, Any], source: str) -> InputSpec:
    """Return a timm model's preprocessing, in which `data_config` overrides its defaults."""
    if size := get_fixed_size(module):
        data_config = {"input_size": (3, *size)} | data_config
    config = resolve_data_config(data_config, module.pretrained_cfg)
    channel_count, height, width = config["input_size"]
    require_rgb_input(channel_count)
    resize = int(width / config["crop_pct"])
    is_representable = height == width <= resize and config["crop_mode"] in ("center", "squash")
    preprocessing = Preprocessing(
        max(resize, width),
        width,
        config["interpolation"],
        config["mean"],
        config["std"],
        config["crop_mode"] if is_representable else "center",
    )
    if is_representable:
        return InputSpec(preprocessing, source)
    transform = create_transform(**config, normalize=False)
    return InputSpec(
        preprocessing,
        source,
        lambda image: transform(image).permute(1, 2, 0).numpy(),
        f"height {height}, crop fraction {config['crop_pct']}, crop mode {config['crop_mode']}",
        is_representable=False,
    )


def require_rgb_input(channel_count: int) -> None:
    """Raise unless a model's input has three channels."""
    if channel_count != 3:
        raise PaperlibError(
            f"The model takes {channel_count} channels, not RGB images. Pass the module to "
            "paperlib.evaluate in Python, with its transform as `preprocessing`."
        )


def change_image_size(preprocessing: Preprocessing, image_size: int | None) -> Preprocessing:
    """Return `preprocessing` with a crop of `image_size`, and the same crop fraction."""
    if not image_size:
        return preprocessing
    resize = image_size * preprocessing.resize // preprocessing.crop
    return replace(preprocessing, resize=resize, crop=image_size)


def get_paper_preprocessing(model: LoadedModel) -> Preprocessing:
    """Return the paper's preprocessing, at the model's own size if that is fixed."""
    return change_image_size(PAPER, model.fixed_size)


def find_imagenet_order(class_names: Sequence[str]) -> list[int] | None:
    """Return the output index of each ImageNet-1K class, or None if the names are other classes.

    A name may be a wnid, a class index, WordNet's list of synonyms, or the first synonym.
    """
    if len(class_names) != IMAGENET_CLASS_COUNT:
        return None
    names = [name.strip().lower().replace("_", " ") for name in class_names]
    candidates = [_index_imagenet_names().get(name, set()) for name in names]
    if sum(map(bool, candidates)) < MIN_RECOGNIZED_CLASS_COUNT:
        return None
    unambiguous = {min(indexes) for indexes in candidates if len(indexes) == 1}
    class_indexes = []
    for output, indexes in enumerate(candidates):
        remaining = indexes if len(indexes) == 1 else indexes - unambiguous
        # A name that does not determine a class is valid only at that class's own index.
        class_indexes.append(min(remaining) if len(remaining) == 1 else output)
    if len(set(class_indexes)) != IMAGENET_CLASS_COUNT:
        return None
    return [int(output) for output in np.argsort(class_indexes)]


@cache
def _index_imagenet_names() -> dict[str, set[int]]:
    info = ImageNetInfo()
    indexes: dict[str, set[int]] = {}
    for index, wnid in enumerate(info.label_names()):
        synonyms = info.index_to_description(index).lower()
        for name in (wnid, str(index), synonyms, synonyms.partition(",")[0]):
            indexes.setdefault(name, set()).add(index)
    return indexes
