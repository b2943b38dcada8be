"""The transformation from a decoded image to a model's input."""

from dataclasses import dataclass, replace
from typing import Literal

from paperlib.errors import PaperlibError, UnknownChoiceError

MODES = ("paper", "native")
# The paper's geometry with a checkpoint's own mean and std: the step between the two modes.
RENORMALISED = "renormalised"
ALL_MODES = (*MODES, RENORMALISED)
# "paper" next to a number would read as a published value.
MODE_LABELS = {
    "paper": "standard preprocessing",
    "native": "native preprocessing",
    RENORMALISED: "native mean and std only",
}
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
MAX_IMAGE_SIZE = 4096


@dataclass(frozen=True)
class Preprocessing:
    """Resize an image, crop its centre and normalise it.

    Args:
        resize: The length of the shorter side after resizing, in pixels.
        crop: The side of the square centre crop, in pixels. At most ``resize``.
        interpolation: Pillow's resampling filter, such as ``"bilinear"`` or ``"bicubic"``.
        mean: The value subtracted from each RGB channel, on a scale from 0 to 1.
        std: The value that each RGB channel is then divided by.
        crop_mode: ``"center"`` keeps the aspect ratio. ``"squash"`` resizes both sides to
            ``resize``.
    """

    resize: int
    crop: int
    interpolation: str
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    crop_mode: Literal["center", "squash"] = "center"

    def __post_init__(self) -> None:
        if not 0 < self.crop <= self.resize <= MAX_IMAGE_SIZE:
            raise PaperlibError(
                f"Preprocessing has resize={self.resize} and crop={self.crop}, but needs "
                f"0 < crop <= resize <= {MAX_IMAGE_SIZE}: a larger crop would be black padding."
            )
        if self.interpolation.lower() not in INTERPOLATIONS:
            raise UnknownChoiceError("interpolation", self.interpolation, INTERPOLATIONS)
        if self.crop_mode not in ("center", "squash"):
            raise UnknownChoiceError("crop_mode", self.crop_mode, ("center", "squash"))
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise PaperlibError(
                f"Preprocessing has mean={self.mean} and std={self.std}. Give three values for "
                "each, with a positive std."
            )
        object.__setattr__(self, "mean", tuple(self.mean))  # a list would not be hashable
        object.__setattr__(self, "std", tuple(self.std))

    @property
    def geometry(self) -> tuple[int, int, str, str]:
        """The fields that determine the pixels before normalisation."""
        return self.resize, self.crop, self.interpolation, self.crop_mode


PAPER = Preprocessing(256, 224, "bilinear", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

# The checkpoints' own settings, written out so that a record can be found without importing timm.
VIT = Preprocessing(248, 224, "bicubic", (0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
BIT_224 = replace(VIT, resize=256, interpolation="bilinear")
BIT_448 = replace(BIT_224, resize=448, crop=448)
BIT_480 = replace(BIT_224, resize=480, crop=480)
CONVNEXT = replace(PAPER, interpolation="bicubic")
RESNET_A1 = replace(CONVNEXT, resize=235)
