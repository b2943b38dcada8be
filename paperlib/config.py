"""A notebook's parameters, validated and completed before any work starts."""

import os
from collections.abc import Mapping
from ctypes import CDLL, byref, c_int
from ctypes.util import find_library
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from paperlib.catalog.datasets import Task
from paperlib.catalog.models import ModelSpec
from paperlib.catalog.preprocessing import MODES
from paperlib.catalog.registry import CATALOG, Catalog
from paperlib.catalog.smoke import SMOKE_CATALOG
from paperlib.catalog.training import (
    PAPER_LEARNING_RATES,
    SNAPSHOT_EPOCHS,
    get_published_learning_rate,
)
from paperlib.errors import PaperlibError, UnknownChoiceError
from paperlib.paths import PARAMS, get_store_directory

SCALES = ("paper", "quick", "smoke")


def _fold_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def split_list(value: Any) -> tuple[str, ...]:
    """Return the distinct items of a list, or of text with commas between the items."""
    if isinstance(value, list | tuple):
        items = list(value)
    else:
        text = str(value)
        items = [text] if os.path.exists(os.path.expanduser(text)) else text.split(",")
    return tuple(dict.fromkeys(filter(None, (str(item).strip() for item in items))))


def _parse_directory(value: Any) -> str:
    path = os.path.expanduser(str(value))  # papermill passes a directory called 2024 as a number
    if not os.path.isdir(path):
        raise ValueError("not a directory")
    return os.path.abspath(path)


def _parse_name_or_directory(value: Any, names: Mapping[str, object]) -> str:
    name = _fold_case(str(value))
    return str(name) if name in names else _parse_directory(value)


def _parse_datasets(value: Any, names: Mapping[str, object]) -> tuple[str, ...]:
    items = (item for item in split_list(value) if item.lower() != "none")
    return tuple(dict.fromkeys(_parse_name_or_directory(item, names) for item in items))


AnyCase = BeforeValidator(_fold_case)
# Below 100 images, a subset may miss a CIFAR-100 class, or all of ImageNet-O's classes.
ImageCount = Annotated[
    Annotated[int, Field(ge=100)] | Literal["all"],
    AnyCase,
    Field(description="an integer of 100 or more, or 'all'"),
]
# Parsed from text, since pydantic would accept True as 1.
LearningRate = Annotated[float, Field(gt=0, le=1), BeforeValidator(str)]
Family = Annotated[Literal["vit", "bit", "ig", "swsl", "convnext", "resnet", "other"], AnyCase]


class Config(BaseModel):
    """The parameters that every chapter has. The field names are the notebooks' parameters."""

    # papermill passes `-p compute false` as a string, which pydantic reads as False.
    model_config = ConfigDict(frozen=True, extra="forbid")
    # The directories below params/ that hold the defaults of each scale.
    DEFAULTS_DIRECTORIES: ClassVar[tuple[str, ...]] = (".",)

    scale: Annotated[Literal["paper", "quick", "smoke"], AnyCase]
    images: ImageCount
    draws: Annotated[int, Field(ge=100, le=20_000, description="an integer from 100 to 20,000")]
    bins: Annotated[int, Field(ge=1, le=1000, description="an integer from 1 to 1,000")] = 15
    model: Annotated[
        tuple[str, ...],
        BeforeValidator(split_list),
        Field(min_length=1, description="a model's name, several with commas between, or 'all'"),
    ] = ("vit_b16",)
    preprocessing: Annotated[Literal["paper", "native", "both"], AnyCase] = "paper"
    precision: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = "auto"
    compute: bool = True
    recompute: bool = False

    @model_validator(mode="after")
    def _check_recompute(self) -> Self:
        if self.recompute and not self.compute:
            raise PaperlibError("recompute is true but compute is false. Remove one of the two.")
        return self

    @property
    def model_names(self) -> tuple[str, ...]:
        """The items of `model`. Only catalog names are folded to lower case: paths keep theirs."""
        known_names = {"all", *CATALOG.pretrained_models}
        names = (name.lower() if name.lower() in known_names else name for name in self.model)
        return tuple(dict.fromkeys(names))

    @property
    def modes(self) -> tuple[str, ...]:
        return MODES if self.preprocessing == "both" else (self.preprocessing,)

    @cached_property
    def catalog(self) -> Catalog:
        """The scale's catalog, with any of the user's directories that the parameters name."""
        return self._add_user_datasets(SMOKE_CATALOG if self.scale == "smoke" else CATALOG)

    def _add_user_datasets(self, catalog: Catalog) -> Catalog:
        return catalog


class InferenceConfig(Config):
    """The parameters of the chapters that evaluate ImageNet-1K classifiers."""

    extra: Annotated[
        tuple[str, ...],
        BeforeValidator(lambda value: _parse_datasets(value, CATALOG.extra_datasets)),
        Field(
            description="'imagenet_c', 'imagenet_9', the path of an existing directory of class "
            "directories, several of these with commas between, or 'none'"
        ),
    ] = ()
    ood: Annotated[
        tuple[str, ...],
        BeforeValidator(lambda value: _parse_datasets(value, {})),
        Field(description="the path of an existing directory of images, or several with commas"),
    ] = ()

    def _add_user_datasets(self, catalog: Catalog) -> Catalog:
        """Add the directories in `extra` and `ood` to the first benchmark."""
        directories = [name for name in self.extra if name not in catalog.extra_datasets]
        if not (directories or self.ood):
            return catalog
        from paperlib.data.user_datasets import define_user_datasets

        shift = tuple(define_user_datasets(list(map(Path, directories)), is_labelled=True))
        ood = tuple(define_user_datasets(list(map(Path, self.ood)), is_labelled=False))
        first, *others = catalog.benchmarks
        extended = replace(first, shift=first.shift + shift, ood=first.ood + ood)
        return replace(catalog, benchmarks=(extended, *others))


class FinetuneConfig(Config):
    """The parameters of the fine-tuning chapter."""

    DEFAULTS_DIRECTORIES: ClassVar[tuple[str, ...]] = (".", "finetune")

    dataset: Annotated[
        str,
        BeforeValidator(lambda value: _parse_name_or_directory(value, CATALOG.tasks)),
        Field(description="'cifar10', 'cifar100', or an existing directory of class directories"),
    ] = "cifar10"
    outliers: Annotated[
        Annotated[str, BeforeValidator(_parse_directory)] | None,
        Field(description="the path of an existing directory of images"),
    ] = None
    optimizer: Annotated[Literal["sgd", "adamw"], AnyCase] = "sgd"
    lr: Annotated[
        LearningRate | Literal["published", "both", "pick"] | dict[Family, LearningRate],
        AnyCase,
        Field(
            description="a number above 0 and up to 1, 'published', 'both', 'pick', or a mapping "
            "to such numbers from ViT, BiT, IG, SWSL, ConvNeXt, ResNet and other"
        ),
    ]
    epochs: Annotated[
        Annotated[int, Field(ge=1, le=1000)] | Literal["auto"],
        AnyCase,
        Field(description="an integer from 1 to 1,000, or 'auto'"),
    ]
    batch_size: Annotated[int, Field(ge=2, le=8192, description="an integer from 2 to 8,192")]
    weight_decay: Annotated[
        float, Field(ge=0, le=1, description="a number from 0 to 1"), BeforeValidator(str)
    ] = 0.0
    seed: Annotated[
        tuple[Annotated[int, Field(ge=0, lt=2**32)], ...],
        BeforeValidator(split_list),
        Field(min_length=1, description="a non-negative integer, or several as in 0,1,2"),
    ] = (0,)
    train_images: ImageCount
    outlier_images: ImageCount
    corruptions: Annotated[Literal["official", "regenerated", "none"], AnyCase]
    corrupted_images: ImageCount
    snapshot_steps: Annotated[
        tuple[Annotated[int, Field(ge=1)], ...],
        BeforeValidator(split_list),
        Field(max_length=20, description="up to 20 steps with commas between, as in 5,10,25"),
    ] = ()

    @field_validator("lr", "epochs", "batch_size", "train_images", mode="before")
    @classmethod
    def _select_default(cls, value: Any, info: ValidationInfo) -> Any:
        """Resolve a mapping by optimizer, then one by dataset, as the files in params/ hold."""
        name = info.data.get("dataset")
        for key in (info.data.get("optimizer"), name if name in CATALOG.tasks else "folder"):
            if isinstance(value, dict) and key in value:
                value = value[key]
        return value

    @model_validator(mode="after")
    def _check_outliers(self) -> Self:
        if self.outliers and not self.is_user_dataset:
            raise PaperlibError(
                f"Parameter outliers applies to your own directory, and {self.dataset} uses the "
                "paper's OOD datasets. Remove it."
            )
        return self

    @property
    def is_user_dataset(self) -> bool:
        return self.dataset not in CATALOG.tasks

    @property
    def task(self) -> Task:
        """The task that `dataset` names. A user's catalog and the smoke catalog have only one."""
        tasks = self.catalog.tasks
        return tasks.get(self.dataset) or next(iter(tasks.values()))

    def get_learning_rates(self, model: ModelSpec, task: Task) -> tuple[float, ...]:
        """Return the learning rates that `lr` means for `model`."""
        if isinstance(self.lr, dict):
            rates = {str(family): rate for family, rate in self.lr.items()}
            rate = rates.get(model.family.lower(), rates.get("other"))
            if not rate:
                raise PaperlibError(f"Parameter lr has no value for {model.family}. Add one.")
            return (rate,)
        if self.lr == "published":
            return (get_published_learning_rate(model, task),)
        return PAPER_LEARNING_RATES if isinstance(self.lr, str) else (self.lr,)

    def _add_user_datasets(self, catalog: Catalog) -> Catalog:
        """Replace the tasks with the user's, so that its runs never mix with the paper's."""
        if not self.is_user_dataset:
            return catalog
        from paperlib.data.user_datasets import define_user_task

        ood_directory = Path(self.outliers) if self.outliers else None
        task = define_user_task(
            Path(self.dataset), ood_directory, get_store_directory() / "digests"
        )
        return replace(catalog, tasks={task.name: task})


class SnapshotConfig(FinetuneConfig):
    """The parameters of the two chapters that evaluate the first epochs of fine-tuning."""

    last_epoch: Annotated[int, Field(ge=0, le=SNAPSHOT_EPOCHS[-1], description="0, 1 or 2")] = (
        SNAPSHOT_EPOCHS[-1]
    )

    @model_validator(mode="after")
    def _check_snapshots(self) -> Self:
        if self.is_user_dataset:
            raise PaperlibError(
                "Parameter dataset is a directory, which only `papermill "
                "notebooks/cifar_finetune.py` accepts. Make it 'cifar10' or 'cifar100'."
            )
        if self.lr == "pick":
            raise PaperlibError(
                "Parameter lr is 'pick', which only `papermill notebooks/cifar_finetune.py` "
                "accepts. Give the learning rate that it selected."
            )
        if self.snapshot_steps and not self.last_epoch:
            raise PaperlibError("snapshot_steps is set but last_epoch is 0. Remove one of the two.")
        return self


def load_config[C: Config](
    config_type: type[C], namespace: Mapping[str, Any] | None = None, /, **parameters: Any
) -> C:
    """Validate a chapter's parameters, and complete them from the scale's files in `params/`.

    Args:
        config_type: `InferenceConfig`, `FinetuneConfig` or `SnapshotConfig`.
        namespace: A notebook's `globals()`. Names that are not parameters are ignored.
        **parameters: Parameters that take precedence over `namespace`. None means the default.

    Returns:
        An immutable instance of `config_type`.
    """
    fields = config_type.model_fields
    for name in parameters:
        if name not in fields:
            raise UnknownChoiceError("parameter", name, fields)
    arguments = {name: value for name, value in (namespace or {}).items() if name in fields}
    arguments = {
        name: value for name, value in (arguments | parameters).items() if value is not None
    }
    scale = _fold_case(str(arguments.get("scale") or get_default_scale()))
    if scale not in SCALES:
        raise UnknownChoiceError("scale", arguments["scale"], SCALES)
    for directory in config_type.DEFAULTS_DIRECTORIES:
        arguments = yaml.safe_load((PARAMS / directory / f"{scale}.yml").read_bytes()) | arguments
    try:
        return config_type(**arguments)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        expected = fields[name].description if name in fields else None
        raise PaperlibError(
            f"Parameter {name} is {arguments.get(name)!r}. "
            f"Make it {expected or _list_constraints(error, name)}."
        ) from None


def _list_constraints(error: ValidationError, name: str) -> str:
    messages = [detail["msg"] for detail in error.errors() if detail["loc"][0] == name]
    return " or ".join(dict.fromkeys(text.removeprefix("Input should be ") for text in messages))


@cache
def get_default_scale() -> str:
    """Return "paper" if the CUDA driver sees a GPU, and otherwise "quick"."""
    # The driver answers in milliseconds, whereas importing torch takes seconds.
    library = find_library("cuda") or find_library("nvcuda")
    if not library:
        return "quick"
    driver, device_count = CDLL(library), c_int(0)
    has_failed = driver.cuInit(0) or driver.cuDeviceGetCount(byref(device_count))
    return "paper" if device_count.value and not has_failed else "quick"
