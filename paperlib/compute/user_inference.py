"""Inference with a user's model, on files, arrays or the samples of a torch dataset."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from paperlib.catalog.preprocessing import PAPER, Preprocessing
from paperlib.compute.adapters import InputSpec
from paperlib.compute.classifier import Classifier, Outputs, TimmClassifier, concatenate_outputs
from paperlib.compute.cuda import configure_cudnn
from paperlib.compute.device import Device
from paperlib.compute.inference import Arrays, check_finite, run_inference
from paperlib.compute.memory import convert_out_of_memory
from paperlib.compute.transforms import InputTransform
from paperlib.data.decoding import Pixels, resize_and_crop
from paperlib.data.loader import ImageSource
from paperlib.errors import PaperlibError
from paperlib.fileio import hash_value

SAMPLE_CHUNK_SIZE = 128
CACHE_KEY_LIBRARIES = ("torch", "timm", "pillow")

type Transform = Callable[[Image.Image], Any]
type ProgressCallback = Callable[[int], object]


class ModuleClassifier(Classifier):
    """A user's module, called on its own device in evaluation mode, and left unchanged."""

    def __init__(self, module: nn.Module, precision: str, embeddings: bool) -> None:
        weights = (weight for weight in module.parameters() if weight.is_floating_point())
        self._weight = next(weights, torch.empty(0))
        self._embeddings = embeddings
        if precision == "auto":
            precision = str(self._weight.dtype).removeprefix("torch.")
        location = self._weight.device
        super().__init__(module, Device(location.type, precision, str(location).upper()))
        self.check_output_count: Callable[[int], object] = lambda _: None

    def compute_outputs(
        self, pixels: Tensor, preprocessing: Preprocessing | None, batch_size: int
    ) -> Outputs:
        """Without `preprocessing`, `pixels` are the module's input."""
        transform = InputTransform(preprocessing, self.device) if preprocessing else nn.Identity()
        transform.to(self._weight.device)
        modes = {part: part.training for part in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad(), configure_cudnn():
                batches = (batch.to(self._weight.device) for batch in pixels.split(batch_size))
                # A module that calls `view` needs the default memory format.
                results = [self._forward(transform(batch).contiguous()) for batch in batches]
        finally:
            for part, mode in modes.items():
                part.training = mode
        return concatenate_outputs(results)

    def _forward(self, inputs: Tensor) -> Outputs:
        if inputs.is_floating_point():
            inputs = inputs.to(self._weight.dtype)
        with self._record_head_inputs() as head_inputs, self.device.autocast():
            output = self.model(inputs)
        logits: Any = output.get("logits") if isinstance(output, dict) else output
        logits = getattr(logits, "logits", logits)
        is_matrix = isinstance(logits, Tensor) and logits.ndim == 2
        if not (is_matrix and len(logits) == len(inputs) and logits.shape[1] > 1):
            actual = list(logits.shape) if isinstance(logits, Tensor) else type(output).__name__
            raise PaperlibError(
                f"The module returns {actual} for {len(inputs)} images. Wrap it so that it returns "
                "logits, with a row for each image and a column for each class."
            )
        self.check_output_count(logits.shape[1])
        outputs = {"logits": logits.float().cpu()}
        if self._embeddings:
            if logits.shape not in head_inputs:
                raise create_embedding_error()
            outputs["embedding"] = head_inputs[logits.shape].flatten(1).float().cpu()
        return outputs

    @contextmanager
    def _record_head_inputs(self) -> Iterator[dict[torch.Size, Tensor]]:
        """Yield the input of the last linear or convolutional layer with each output shape."""
        head_inputs = {}

        def record(_layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            if output.ndim > 1 and output[0].numel() in output.shape[1:]:
                head_inputs[output.flatten(1).shape] = inputs[0]

        layers = [part for part in self.model.modules() if isinstance(part, nn.Linear | nn.Conv2d)]
        handles = [layer.register_forward_hook(record) for layer in layers if self._embeddings]
        try:
            yield head_inputs
        finally:
            for handle in handles:
                handle.remove()


@dataclass(frozen=True)
class UserModel:
    """A classifier, with the preprocessing that the user's options select."""

    name: str
    weights_description: str
    classifier: Classifier
    input: InputSpec | None  # None for a module with `transform`, or with no preprocessing
    transform: Transform | None = None
    has_explicit_preprocessing: bool = False
    output_count: int | None = None  # a module's is unknown until it has run
    class_names: tuple[str, ...] = ()
    default_class_order: str | None = None
    cache_key: str | None = None  # None for a module, whose code may have changed
    gmacs: float = 0  # for one image, where known

    @property
    def about(self) -> dict[str, str]:
        """Descriptions of the weights, the preprocessing and the device."""
        device = self.classifier.device
        return {
            "weights": self.weights_description,
            "preprocessing": self.input.description if self.input else "your transform",
            "device": f"{device.description}, {device.precision}",
        }

    def remove_cropping(self, is_enlarged: bool) -> "UserModel":
        """Return the model for images that are distributed cropped, or are 32 pixels a side."""
        if not self.input:
            return self
        preprocessing = replace(self.input.preprocessing, resize=self.input.preprocessing.crop)
        if is_enlarged:
            preprocessing = replace(preprocessing, interpolation=PAPER.interpolation)
        return replace(self, input=InputSpec(preprocessing, self.input.source))

    def require_preprocessing(self) -> None:
        """Raise unless the model can take images that are not tensors yet."""
        if not (self.input or self.transform):
            raise PaperlibError(
                "This module does not say how its images are prepared. Pass its test transform as "
                "`preprocessing`, or 'paper' for the usual ImageNet one."
            )

    def prepare_pixels(self, image: Image.Image) -> Pixels:
        """Return the resized and cropped image, of shape (height, width, 3)."""
        assert self.input
        if self.input.geometry:
            return self.input.geometry(image)
        return np.asarray(resize_and_crop(image, self.input.preprocessing))

    def run_source(
        self, images: ImageSource, progress_callback: ProgressCallback, cache_directory: Path
    ) -> Arrays:
        """Return the outputs for decoded pixels. Those of files are cached by content."""
        assert self.input
        preprocessing, resume_directory = self.input.preprocessing, None
        if self.cache_key:
            versions = [version(name) for name in CACHE_KEY_LIBRARIES]
            key = [self.cache_key, self.input.description, asdict(self.classifier.device), versions]
            resume_directory = cache_directory / hash_value(key)[:16]
        with self._convert_model_errors():
            if isinstance(self.classifier, TimmClassifier):
                self.classifier.prepare(self.gmacs * len(images), preprocessing)
            return run_inference(
                self.classifier,
                images,
                preprocessing,
                progress_callback,
                resume_directory=resume_directory,
            )

    def convert_sample(self, sample: Any) -> tuple[Tensor, bool]:
        """Return an image as a tensor, and whether that holds uint8 pixels to be normalized."""
        if isinstance(sample, np.ndarray) and sample.dtype == np.uint8:
            is_channels_first = sample.ndim == 3 and sample.shape[0] <= 3 and sample.shape[2] > 4
            sample = torch.tensor(sample) if is_channels_first else Image.fromarray(sample)
        elif isinstance(sample, np.ndarray):
            sample = torch.tensor(sample)
        if isinstance(sample, Tensor) and sample.dtype == torch.uint8 and self.input:
            sample = Image.fromarray(sample.movedim(0, -1).squeeze(-1).cpu().numpy())
        if isinstance(sample, Tensor) and not self.transform:
            if self.has_explicit_preprocessing:
                raise PaperlibError(
                    "The dataset returns tensors, which are the model's input as they are. Remove "
                    "`preprocessing`, `mean`, `std` and `image_size`, or the dataset's transform."
                )
            return sample, False
        if not isinstance(sample, Image.Image):
            raise PaperlibError(
                f"The dataset returns a {type(sample).__name__} as its image. Return a PIL image, "
                "or the model's input tensor and no `preprocessing`."
            )
        self.require_preprocessing()
        if not self.transform:
            return torch.tensor(self.prepare_pixels(sample.convert("RGB"))).permute(2, 0, 1), True
        if not isinstance(inputs := self.transform(sample), Tensor):
            raise PaperlibError("The transform has to return a tensor. End it with ToTensor.")
        return inputs, False

    def run_tensors(
        self,
        samples: Iterable[tuple[Tensor, bool]],
        ids: list[str] | None,
        progress_callback: ProgressCallback,
    ) -> Arrays:
        """Return the outputs for the results of `convert_sample`."""
        chunks: list[Arrays] = []
        for chunk in batched(samples, SAMPLE_CHUNK_SIZE):
            tensors = [tensor for tensor, _ in chunk]
            if len(shapes := {tuple(tensor.shape) for tensor in tensors}) > 1:
                raise PaperlibError(
                    f"The images have different shapes, such as {min(shapes)} and {max(shapes)}. "
                    "Resize and crop them in the transform."
                )
            inputs = torch.stack(tensors).detach().cpu()
            with self._convert_model_errors():
                preprocessing = self._select_preprocessing(inputs, is_pixels=chunk[0][1])
                outputs = self.classifier.submit(inputs, preprocessing)()
            arrays = {name: tensor.numpy() for name, tensor in outputs.items()}
            rows = range(len(chunks) * SAMPLE_CHUNK_SIZE, (len(chunks) + 1) * SAMPLE_CHUNK_SIZE)
            names = ids[rows.start : rows.stop] if ids else [f"row {row}" for row in rows]
            check_finite(arrays, names, self.classifier.device.precision)
            chunks.append(arrays)
            progress_callback(len(chunk))
        if not chunks:
            raise PaperlibError("The dataset is empty. Give one with at least one image.")
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def _select_preprocessing(self, inputs: Tensor, is_pixels: bool) -> Any:
        if is_pixels and self.input:
            return self.input.preprocessing
        if isinstance(self.classifier, ModuleClassifier):
            return None
        size = inputs.shape[-1]  # this one cancels the division by 255, and changes nothing else
        return Preprocessing(size, size, PAPER.interpolation, (0, 0, 0), (1 / 255,) * 3)

    @contextmanager
    def _convert_model_errors(self) -> Iterator[None]:
        try:
            with convert_out_of_memory():
                yield
        except (RuntimeError, AssertionError, ValueError) as error:  # mostly a size mismatch
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise PaperlibError(
                f"{self.name} failed on its input ({cause}). Check the image size and the "
                f"preprocessing: {self.about['preprocessing']}."
            ) from error


def create_embedding_error() -> PaperlibError:
    return PaperlibError(
        "The model's logits do not come from a final linear layer, so it has no embeddings. "
        "Compute them yourself, and pass them to paperlib.score under `embeddings`."
    )


def hash_module(module: nn.Module) -> str:
    """Return the SHA-256 of the names and values in the module's state dict."""
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()
