"""The paper's 17 ImageNet checkpoints, its ImageNet-21k checkpoints, and three added CNNs."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from paperlib.catalog import preprocessing
from paperlib.catalog.preprocessing import ALL_MODES, PAPER, RENORMALISED, Preprocessing

OTHER_FAMILY = "Other"  # a model outside the catalog that is neither a ViT nor a BiT
SUFFIX_21K = "21k"


@dataclass(frozen=True)
class ModelSpec:
    """A pretrained checkpoint and its architecture."""

    name: str  # the value of the `model` parameter, and a directory name in the store
    label: str  # as spelt in the published tables
    family: str
    checkpoint: str  # a timm id with its tag: a bare name changes meaning between timm releases
    parameter_count: int
    gmacs: float  # billions of multiply-adds for one image under the paper's preprocessing
    native: Preprocessing = PAPER
    paper: Preprocessing = PAPER
    url: str | None = None  # for weights that are not on the Hugging Face hub
    architecture: str | None = None  # the timm constructor, if `checkpoint` names none
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)  # of that constructor
    library: Literal["timm", "transformers"] = "timm"
    weights_path: str | None = None  # a user's checkpoint file

    def get_preprocessing(self, mode: str) -> Preprocessing:
        """Return the preprocessing that `mode` means for this model."""
        renormalised = replace(self.paper, mean=self.native.mean, std=self.native.std)
        return {"paper": self.paper, "native": self.native, RENORMALISED: renormalised}[mode]

    def get_mode(self, target: Preprocessing) -> str:
        """Return the first mode that means `target`. Equal preprocessings share one record."""
        return next(mode for mode in ALL_MODES if self.get_preprocessing(mode) == target)

    @property
    def distinct_modes(self) -> tuple[str, ...]:
        """The modes that do not repeat an earlier mode's preprocessing."""
        return tuple(
            mode for mode in ALL_MODES if self.get_mode(self.get_preprocessing(mode)) == mode
        )

    def get_gmacs(self, image_size: int) -> float:
        """Return the billions of multiply-adds for one image of `image_size` pixels a side."""
        return self.gmacs * (image_size / self.paper.crop) ** 2

    def get_upscaling(self, mode: str) -> Preprocessing:
        """Return the fine-tuning preprocessing: a bilinear resize with `mode`'s mean and std."""
        source, size = self.get_preprocessing(mode), self.paper.crop
        return Preprocessing(size, size, PAPER.interpolation, source.mean, source.std)

    def remove_cropping(self) -> "ModelSpec":
        """Return this model with preprocessings for datasets that are distributed cropped."""
        paper = replace(self.paper, resize=self.paper.crop)
        native = replace(self.native, resize=self.native.crop)
        if native.crop == paper.crop:  # nothing is interpolated, so the modes may share a record
            native = replace(native, interpolation=paper.interpolation)
        return replace(self, paper=paper, native=native)

    @property
    def published_label(self) -> str:
        """The name in Tables 4 and 5, which give the pre-training data separately."""
        return self.label.removesuffix(f"-{SUFFIX_21K}")

    @property
    def start(self) -> str | None:
        """The last pre-training dataset, "1k" or "21k". None for a model outside the catalog."""
        if self.name not in PRETRAINED_MODELS:
            return None
        return "1k" if self.name in IMAGENET_MODELS else SUFFIX_21K


def _define_bit(
    size: str, parameter_count: int, gmacs: float, native: Preprocessing = preprocessing.BIT_448
) -> ModelSpec:
    checkpoint = f"resnetv2_{size}_bit.goog_in21k_ft_in1k"
    name, label = f"bit_r{size}", f"BiT-R{size}"
    return ModelSpec(name, label, "BiT", checkpoint, parameter_count, gmacs, native)


def _define_vit(size: str, parameter_count: int, gmacs: float) -> ModelSpec:
    checkpoint = f"vit_{size}_patch16_224.augreg_in21k_ft_in1k"
    name, label = f"vit_{size[0]}16", f"ViT-{size[0].upper()}/16"
    return ModelSpec(name, label, "ViT", checkpoint, parameter_count, gmacs, preprocessing.VIT)


def _define_instagram(family: str, title: str, parameter_count: int, gmacs: float) -> ModelSpec:
    architecture = title.lower().replace("-", "_")
    tag = {"IG": "fb_wsl_ig1b_ft_in1k", "SWSL": "fb_swsl_ig1b_ft_in1k"}[family]
    name, label = f"{family.lower()}_{architecture}", f"{family}-{title}"
    return ModelSpec(name, label, family, f"{architecture}.{tag}", parameter_count, gmacs)


PAPER_MODELS = (
    _define_bit("50x1", 25_549_352, 4.1),
    _define_bit("50x3", 217_319_080, 36.1),
    _define_bit("101x1", 44_541_480, 7.8),
    _define_bit("101x3", 387_934_888, 69.5),
    _define_bit("152x2", 236_335_208, 45.8),
    _define_bit("152x4", 936_533_224, 182.8, preprocessing.BIT_480),
    _define_vit("base", 86_567_656, 17.6),
    _define_instagram("IG", "ResNeXt101-32x8d", 88_791_336, 16.4),
    _define_instagram("IG", "ResNeXt101-32x16d", 194_026_792, 36.2),
    _define_instagram("IG", "ResNeXt101-32x32d", 468_530_472, 87.1),
    replace(
        _define_instagram("IG", "ResNeXt101-32x48d", 828_411_176, 153.3),
        url="https://download.pytorch.org/models/ig_resnext101_32x48-3e41cc8a.pth",
        architecture="resnext101_32x32d",
        arguments={"base_width": 48},
    ),
    _define_instagram("SWSL", "ResNet50", 25_557_032, 4.1),
    _define_instagram("SWSL", "ResNeXt50-32x4d", 25_028_904, 4.2),
    _define_instagram("SWSL", "ResNeXt101-32x4d", 44_177_704, 8.0),
    _define_instagram("SWSL", "ResNeXt101-32x8d", 88_791_336, 16.4),
    _define_instagram("SWSL", "ResNeXt101-32x16d", 194_026_792, 36.2),
    _define_vit("large", 304_326_632, 61.6),
)

ADDED_MODELS = (
    ModelSpec(
        "convnext_b",
        "ConvNeXt-B",
        "ConvNeXt",
        "convnext_base.fb_in22k_ft_in1k",
        88_591_464,
        15.4,
        preprocessing.CONVNEXT,
    ),
    ModelSpec(
        "resnet50",
        "ResNet-50",
        "ResNet",
        "resnet50.a1_in1k",
        25_557_032,
        4.1,
        preprocessing.RESNET_A1,
    ),
    ModelSpec(
        "resnet18",
        "ResNet-18",
        "ResNet",
        "resnet18.a1_in1k",
        11_689_512,
        1.8,
        preprocessing.RESNET_A1,
    ),
)

IMAGENET_MODELS = {model.name: model for model in PAPER_MODELS + ADDED_MODELS}


def _define_21k(name: str, parameter_count: int) -> ModelSpec:
    model = IMAGENET_MODELS[name]
    return replace(
        model,
        name=f"{name}_{SUFFIX_21K}",
        label=f"{model.label}-{SUFFIX_21K}",
        checkpoint=model.checkpoint.removesuffix("_ft_in1k"),
        parameter_count=parameter_count,
        native=preprocessing.BIT_224 if model.family == "BiT" else model.native,
    )


# The 12 checkpoints that Tables 4 and 5 fine-tune.
PAPER_PRETRAINED_MODELS = (
    *(IMAGENET_MODELS[f"bit_r{size}"] for size in ("50x1", "50x3", "101x1", "101x3")),
    IMAGENET_MODELS["vit_b16"],
    IMAGENET_MODELS["vit_l16"],
    _define_21k("bit_r50x3", 345_399_315),
    _define_21k("bit_r101x1", 87_248_787),
    _define_21k("bit_r101x3", 516_015_123),
    _define_21k("bit_r152x2", 321_728_979),
    _define_21k("vit_b16", 102_595_923),
    _define_21k("vit_l16", 325_690_707),
)
PRETRAINED_MODELS = {model.name: model for model in PAPER_PRETRAINED_MODELS} | IMAGENET_MODELS
TABLE_3_MODELS = (IMAGENET_MODELS["bit_r101x3"], IMAGENET_MODELS["vit_l16"])
FIGURE_1_MODELS = (IMAGENET_MODELS["vit_l16"],)

# Appendix D's examples, by the name of the /16 model that each is compared with. Never run.
PATCH_32_MODELS = {
    "vit_b16": ModelSpec(
        "vit_b32", "ViT-B/32", "ViT", "vit_base_patch32_224.augreg_in21k_ft_in1k", 88_224_232, 4.4
    ),
    "vit_l16": ModelSpec(
        "vit_l32",
        "ViT-L/32",
        "ViT",
        "vit_large_patch32_384.orig_in21k_ft_in1k",  # timm's 224-pixel checkpoint has no head
        306_535_400,
        15.4,
        arguments={"img_size": 224},
    ),
}
