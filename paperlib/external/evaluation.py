"""From a model and images to predictions."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from paperlib.catalog.cifar import CIFAR10_CLASSES
from paperlib.catalog.datasets import ArrayDatasetSpec
from paperlib.catalog.labels import IMAGENET_CLASS_COUNT, NO_LABEL, LabelSpace, get_label_space
from paperlib.catalog.preprocessing import MAX_IMAGE_SIZE, MODES, Preprocessing
from paperlib.catalog.registry import CATALOG
from paperlib.data.image_folder import get_class_name
from paperlib.data.loader import MAX_PHOTO_WORKERS, ImageSource, map_in_threads
from paperlib.errors import PaperlibError, UnknownChoiceError
from paperlib.external import labels as labelling_rules
from paperlib.external.class_lists import ClassList, read_class_list
from paperlib.external.images import Images, open_images
from paperlib.external.labels import Labelling
from paperlib.external.predictions import Predictions
from paperlib.progress import create_progress_bar
from paperlib.stats import scores
from paperlib.store.schema import COMPUTE_VERSION
from paperlib.store.store import Store, open_store

if TYPE_CHECKING:
    from paperlib.compute.user_inference import UserModel

PRECISIONS = ("auto", "float32", "bfloat16", "float16")
CACHE_DIRECTORY = "evaluated"  # in the store

type PathLike = str | os.PathLike[str]


def predict(
    model: Any,
    images: Any,
    *,
    ood: Any = None,
    checkpoint: PathLike | None = None,
    classes: PathLike | Sequence[str] | None = None,
    preprocessing: Any = "native",
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    image_size: int | None = None,
    ema: bool | None = None,
    limit: int | None = None,
    precision: str = "auto",
    embeddings: bool = False,
    trust_class_order: bool = False,
) -> Predictions:
    """Run a model on images.

    Args:
        model: A paperlib name, a timm id, a hub id, a saved model's directory, a checkpoint file
            that names its architecture, or any ``torch.nn.Module`` that returns logits. A module
            runs in evaluation mode on the device that it is on, and is left unchanged.
        images: A dataset's name, a directory with a subdirectory for each class, a directory of
            unlabelled images, or a torch ``Dataset`` or ``DataLoader``. A dataset's float tensors
            are the model's input as they are. Its PIL images and uint8 pixels are preprocessed.
        ood: OOD images, in any of those forms. They need no labels.
        checkpoint: A file of weights for the named architecture.
        classes: The head's class names in order, or the path of a class list.
        preprocessing: ``"native"`` for the checkpoint's own, ``"paper"``, or a
            :class:`Preprocessing`. With a module, also a transformers image processor, or any
            transform from a PIL image to the input tensor. Only timm's modules have a native one.
        mean: One or three values from 0 to 1, in place of the mean of ``preprocessing``.
        std: The same for its standard deviation.
        image_size: The side of the crop in pixels, in place of that of ``preprocessing``.
        ema: Whether to use the checkpoint's EMA weights. By default they are used if it has any.
        limit: Take a seeded subset of at most this many images, and as many OOD images.
        precision: ``"auto"``, ``"float32"``, ``"bfloat16"`` or ``"float16"``. For a module,
            ``"auto"`` is the type of its weights.
        embeddings: Whether to keep the input of the last linear layer, as ``embeddings``.
        trust_class_order: Accept the labels even if another class order fits far better.

    Returns:
        The predictions, for :func:`score`, :func:`compare` or :func:`save`.
    """
    inputs = open_inputs(images, ood, classes, limit, open_store(CATALOG))
    return run_model(
        model,
        inputs,
        checkpoint=checkpoint,
        preprocessing=preprocessing,
        mean=mean,
        std=std,
        image_size=image_size,
        ema=ema,
        precision=precision,
        embeddings=embeddings,
        trust_class_order=trust_class_order,
    )


@dataclass(frozen=True)
class Inputs:
    """The validated images and class list, on which any number of models can run."""

    images: Images
    outliers: Images | None
    class_list: ClassList | None
    store: Store

    def require_labels(self) -> None:
        """Raise if the images have no labels, and so cannot be scored."""
        if not self.images.may_have_labels:
            raise PaperlibError(
                f"{self.images.title} has no labels. Give it as the OOD images, with --ood, or "
                "give a directory with a subdirectory for each class."
            )


def open_inputs(images: Any, ood: Any, classes: Any, limit: int | None, store: Store) -> Inputs:
    """Validate the images and the class list, before torch is imported or weights are fetched."""
    _check_integer("limit", limit)
    opened = open_images(images, store.data, limit)
    outliers = None if ood is None else open_images(ood, store.data, limit, is_ood=True)
    if opened.dataset and classes is not None:
        raise PaperlibError(
            f"{opened.title} has classes of its own. Remove the class list, or give the dataset's "
            "directory in place of its name."
        )
    classes = opened.find_class_list() if classes is None else classes
    class_list = None
    if isinstance(classes, str | os.PathLike):
        class_list = read_class_list(Path(classes).expanduser())
    elif isinstance(classes, set | dict):
        raise PaperlibError("`classes` is not a list. Give the names in the order of the outputs.")
    elif classes is not None:
        class_list = ClassList.from_names("the list given", classes)
    return Inputs(opened, outliers, class_list, store)


def run_model(
    model: Any,
    inputs: Inputs,
    *,
    checkpoint: PathLike | None = None,
    preprocessing: Any = "native",
    mean: Any = None,
    std: Any = None,
    image_size: int | None = None,
    ema: bool | None = None,
    precision: str = "auto",
    embeddings: bool = False,
    trust_class_order: bool = False,
) -> Predictions:
    """Return the predictions of `model` on `inputs`. The options are those of `predict`."""
    if precision not in PRECISIONS:
        raise UnknownChoiceError("precision", precision, PRECISIONS)
    is_object = isinstance(preprocessing, Preprocessing) or callable(preprocessing)
    if not is_object and preprocessing not in MODES:
        raise UnknownChoiceError("preprocessing", preprocessing, MODES)
    _check_integer("image_size", image_size, MAX_IMAGE_SIZE)
    mean, std = _parse_channels("mean", mean), _parse_channels("std", std)
    if callable(preprocessing) and (mean or std or image_size):
        raise PaperlibError(
            "`mean`, `std` and `image_size` cannot modify a transform. Remove them."
        )
    from paperlib.compute.user_models import ModelOptions, open_model

    path = None if checkpoint is None else Path(checkpoint).expanduser()
    options = ModelOptions(path, preprocessing, mean, std, image_size, ema, precision, embeddings)
    runner = _Runner(open_model(model, options, inputs.store.data), inputs)
    return runner.predict(trust_class_order)


@dataclass(frozen=True)
class _Outputs:
    arrays: dict[str, NDArray[np.float32]]
    sample_labels: NDArray[np.int64]  # those of a torch dataset
    about: dict[str, str]


class _Runner:
    """One model on one `Inputs`."""

    def __init__(self, model: "UserModel", inputs: Inputs) -> None:
        self.model, self.inputs = model, inputs
        self.get_labelling = cache(self._create_labelling)

    def predict(self, trust_class_order: bool) -> Predictions:
        model, images, outliers = self.model, self.inputs.images, self.inputs.outliers
        if any(part and not part.samples for part in (images, outliers)):
            model.require_preprocessing()
        if model.output_count:
            self.get_labelling(model.output_count)
        else:  # a head that does not fit is refused at the module's first batch
            model.classifier.check_output_count = self.get_labelling  # type: ignore[attr-defined]
        outlier_space = self._find_outlier_space()

        outputs = self._run(images)
        labelling = self.get_labelling(outputs.arrays["logits"].shape[1])
        labels = self._get_labels(labelling, outputs.sample_labels, len(outputs.arrays["logits"]))
        about = outputs.about | {"images": images.describe(len(labels)), "labels": labelling.rule}
        predictions = self._create_predictions(outputs, labelling.space, images.ids, labels)
        predictions = replace(predictions, classes=labelling.class_names, about=about)
        if predictions.is_labelled and not (trust_class_order or images.dataset):
            predicted = predictions.columns["prediction"]
            labelling_rules.check_labelling(labelling, labels, predicted, model.name)
        if not outliers:
            return predictions

        outlier_outputs = self._run(outliers)
        about["outliers"] = outliers.describe(len(outlier_outputs.arrays["logits"]))
        space = labelling.space
        if outlier_space:
            space = outlier_space
            inliers = self._create_predictions(outputs, space, images.ids)
            inliers = inliers.select_rows(np.array(space.get_labels(images.ids or ())) != NO_LABEL)
            predictions = replace(predictions, inliers=inliers)
            about["outliers"] += (
                f", against the {len(inliers):,} images in its {len(space.names)} classes"
            )
        outlier_predictions = self._create_predictions(outlier_outputs, space, outliers.ids)
        return replace(predictions, outliers=outlier_predictions, about=about)

    def _find_outlier_space(self) -> LabelSpace | None:
        """Return the label space of ImageNet-O, to which both sides are then restricted."""
        images, outliers = self.inputs.images, self.inputs.outliers
        if not (images.dataset and outliers and outliers.dataset):
            return None
        if outliers.dataset.spaces[0] not in images.dataset.spaces[1:]:
            return None
        space = get_label_space(outliers.dataset.spaces[0])
        if set(space.get_labels(images.ids or ())) == {NO_LABEL}:
            raise PaperlibError(f"No image is in the classes of {outliers.title}. Raise the limit.")
        return space

    def _get_head_order(self, output_count: int) -> list[int] | None:
        """Return the output of each ImageNet or CIFAR-10 class, if the head names those classes."""
        from paperlib.compute.adapters import find_imagenet_order

        names, dataset = self.model.class_names, self.inputs.images.dataset
        class_list = self.inputs.class_list
        if len(names) != output_count or (class_list and len(class_list.names) == output_count):
            return None
        if dataset and sorted(names) == sorted(CIFAR10_CLASSES):
            return [names.index(name) for name in CIFAR10_CLASSES]
        if dataset and sorted(names) == sorted(map(str, range(output_count))):
            return [names.index(str(index)) for index in range(output_count)]
        return find_imagenet_order(names)

    def _create_labelling(self, output_count: int) -> Labelling:
        images, class_list = self.inputs.images, self.inputs.class_list
        names = self.model.class_names if len(self.model.class_names) == output_count else ()
        order = self._get_head_order(output_count)
        if images.dataset and images.dataset.is_labelled:
            return self._label_dataset(output_count, bool(names) and not order)
        if order:  # the logits are reordered to match
            names = tuple(names[output] for output in order)
        directories = images.class_names
        is_numbered = output_count == IMAGENET_CLASS_COUNT and all(map(str.isdecimal, directories))
        head_list = ClassList.from_names("the checkpoint", names) if names else None
        library = self.model.default_class_order
        if (
            library
            and not (names or class_list or is_numbered)
            and len(directories) == output_count
        ):
            sorted_names = labelling_rules.sort_directories(directories, library)
            head_list = ClassList.from_names(f"{library}'s training script", sorted_names)
        if directories:
            root = images.root or Path(images.title)
            if not order and labelling_rules.has_wnids(directories, output_count):
                class_list = class_list or head_list  # any names that it has are not ImageNet's
            return labelling_rules.label_directories(
                directories, root, output_count, class_list, head_list
            )
        rule = "the dataset's labels are output indexes" if images.samples else "none"
        if class_list or head_list:
            labelling = labelling_rules.label_directories(
                (), Path(), output_count, class_list, head_list
            )
            return replace(labelling, rule=f"{rule}; {labelling.rule}")
        return labelling_rules.label_by_index(output_count, rule)

    def _label_dataset(self, output_count: int, has_other_classes: bool) -> Labelling:
        dataset = self.inputs.images.dataset
        assert dataset
        is_array = isinstance(dataset, ArrayDatasetSpec)
        expected = (
            dataset.class_count if isinstance(dataset, ArrayDatasetSpec) else IMAGENET_CLASS_COUNT
        )
        if output_count != expected or (has_other_classes and not is_array):
            raise PaperlibError(
                f"The head of {self.model.name} has {output_count:,} outputs, which do not fit the "
                f"{expected:,} classes that {dataset.label} needs. Name a model that was trained "
                "on those classes."
            )
        if is_array:
            return labelling_rules.label_by_index(output_count, "the dataset's own numbers")
        space = get_label_space(dataset.spaces[0])
        return Labelling(space, {}, f"as in the chapters, in {len(space.names):,} classes")

    def _get_labels(
        self, labelling: Labelling, sample_labels: NDArray[np.int64], image_count: int
    ) -> NDArray[Any]:
        images = self.inputs.images
        if not images.may_have_labels:
            return np.full(image_count, NO_LABEL)
        if images.arrays is not None:
            return np.asarray(images.arrays.labels)
        if images.dataset:
            return np.array(labelling.space.get_labels(images.files))
        if not images.samples:
            return np.array([labelling.labels[get_class_name(name)] for name in images.files])
        labels = [labelling.labels[name] for name in images.class_names]
        labels = labels or list(range(len(labelling.space.names)))
        if sample_labels.max() >= len(labels):
            raise PaperlibError(
                f"{images.title} has the label {sample_labels.max()}, but there are only "
                f"{len(labels):,} classes. Number the labels from 0."
            )
        return np.array([*labels, NO_LABEL])[sample_labels]

    def _create_predictions(
        self, outputs: _Outputs, space: LabelSpace, ids: list[str] | None, labels: Any = None
    ) -> Predictions:
        logits = outputs.arrays["logits"]
        order = self._get_head_order(logits.shape[1])
        if order and order != sorted(order):
            logits = logits[:, order]
        if space.members != tuple((index,) for index in range(logits.shape[1])):
            logits = scores.restrict_logits(logits, space.members)
        embeddings = outputs.arrays.get("embedding")
        return Predictions.from_logits(self.model.name, logits, labels, ids, embeddings=embeddings)

    def _run(self, images: Images) -> _Outputs:
        model = self.model
        if images.arrays is not None or (images.dataset and images.dataset.is_cropped):
            model = model.remove_cropping(is_enlarged=images.arrays is not None)
        about = model.about
        labels: list[int] = []

        def iter_samples() -> Iterator[Any]:
            assert images.samples
            for image, label in images.samples.iter_samples():
                labels.append(label)
                tensor, is_pixels = model.convert_sample(image)
                if not (is_pixels or model.transform):
                    about["preprocessing"] = "the dataset's own transform"
                yield tensor, is_pixels

        title = Path(images.title).name[:30]
        with create_progress_bar(title, len(images.ids or ()), "image") as progress:
            if images.samples:
                arrays = model.run_tensors(iter_samples(), images.ids, progress.update)
            elif model.transform:
                samples = _transform_images(images, model)
                arrays = model.run_tensors(samples, images.ids, progress.update)
            else:
                decoder = "benchmark" if images.dataset else "oriented"
                directory = self.inputs.store.directory / CACHE_DIRECTORY
                directory /= f"{decoder}-{COMPUTE_VERSION}"
                arrays = model.run_source(_open_source(images, model), progress.update, directory)
        return _Outputs(arrays, np.array(labels, np.int64), about)


def _transform_images(images: Images, model: "UserModel") -> Iterator[Any]:
    if images.arrays is not None and images.arrays.pixels is not None:
        return map(model.convert_sample, map(Image.fromarray, images.arrays.pixels))
    paths = images.files.values()
    return map_in_threads(lambda path: model.convert_sample(images.decode_file(path)), paths)


def _open_source(images: Images, model: "UserModel") -> ImageSource:
    if images.arrays is not None:
        return images.arrays
    return ImageSource(
        np.array(images.ids),
        paths=list(images.files.values()),
        load_file=lambda path: model.prepare_pixels(images.decode_file(path)),
        max_workers=MAX_PHOTO_WORKERS,
    )


def _check_integer(parameter: str, value: Any, maximum: float = float("inf")) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not (
        isinstance(value, int | np.integer) and 0 < value <= maximum
    ):
        upper = f"to {maximum:,}" if np.isfinite(maximum) else "up"
        raise PaperlibError(f"{parameter} is {value!r}. Make it an integer from 1 {upper}.")


def _parse_channels(parameter: str, value: Any) -> Any:
    """Return three floats from one or three numbers, or from text with commas between them."""
    if value is None:
        return None
    error = PaperlibError(
        f"{parameter} is {value!r}. Give one number or three, such as 0.5 or 0.48,0.46,0.41, on a "
        "scale from 0 to 1. Divide values for 8-bit pixels by 255."
    )
    items = value.strip("()[] ").replace(",", " ").split() if isinstance(value, str) else value
    try:
        numbers = np.broadcast_to(np.asarray(items, float).ravel(), 3)
    except (ValueError, TypeError):
        raise error from None
    if not ((numbers >= 0) & (numbers <= 1)).all() or (parameter == "std" and not numbers.all()):
        raise error
    return tuple(numbers.tolist())
