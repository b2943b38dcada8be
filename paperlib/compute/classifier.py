"""Running a network quickly."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paperlib.compute.compiled import Compiled, compile_for, repays
from paperlib.compute.device import Device
from paperlib.compute.memory import Pieces
from paperlib.compute.network import exact_cudnn, forward, normalise
from paperlib.compute.shortcuts import freeze, skip_unread_tokens
from paperlib.compute.streams import MOST_STREAMS, in_streams
from paperlib.errors import PaperlibError
from paperlib.preprocessing import Preprocessing


class FastClassifier:
    """Inference in the device's fast precision. Takes over `network`."""

    def __init__(self, network: nn.Module, device: Device) -> None:
        self.device, self.pieces = device, Pieces(device.batch_size)
        freeze(network.eval())
        skip_unread_tokens(network)
        self.network = device.place(network)
        self._compiled: dict[int, Compiled | None] = {}  # for the latest input size
        self._is_long = False

    def prepare_for(self, gmacs: float, preprocessing: Preprocessing) -> None:
        """Takes the billions of multiply-adds that come next, and compiles if they repay it."""
        side = preprocessing.crop
        self._is_long = repays(gmacs, self.network, self.device)
        if self._is_long and side not in self._compiled:
            self._compiled = {side: compile_for(self.network, side, self.device)}

    def __call__(self, pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
        return self.pieces.fit(partial(self._logits, pixels, preprocessing))

    def _logits(self, pixels: Tensor, preprocessing: Preprocessing, at_once: int) -> Tensor:
        batches = pixels.to(self.device.kind, non_blocking=True).split(at_once)
        # Any other batch size or number of streams would be compiled all over again.
        fits = self._is_long and len(batches) >= MOST_STREAMS
        compiled = self._compiled.get(preprocessing.crop) if fits else None

        def run(batch: Tensor) -> Tensor:
            is_full = len(batch) == self.device.batch_size
            network = compiled if compiled and is_full else self.network
            return self._forward(network, batch, preprocessing)

        with exact_cudnn():
            return torch.cat(in_streams(run, batches, self.device)).cpu()

    def _forward(self, network: Any, batch: Tensor, preprocessing: Preprocessing) -> Tensor:
        return forward(network, batch, preprocessing, self.device)


class ModuleClassifier(FastClassifier):
    """A user's module, called as it is and where it is, and left as it was found."""

    def __init__(self, module: nn.Module, precision: str, normalising: bool) -> None:
        weight = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))
        self._like, self.network, self._normalising = weight, module, normalising
        precision = str(weight.dtype).removeprefix("torch.") if precision == "auto" else precision
        self.device = Device(weight.device.type, precision, str(weight.device).upper())
        self.pieces = Pieces(self.device.batch_size)

    def _logits(self, pixels: Tensor, preprocessing: Preprocessing, at_once: int) -> Tensor:
        modes = {part: part.training for part in self.network.modules()}
        self.network.eval()
        try:
            with torch.no_grad(), self.device.autocast(), exact_cudnn():
                return torch.cat([self._call(b, preprocessing) for b in pixels.split(at_once)])
        finally:
            for part, mode in modes.items():
                part.training = mode

    def _call(self, batch: Tensor, preprocessing: Preprocessing) -> Tensor:
        batch = batch.to(self._like.device)
        inputs = normalise(batch, preprocessing) if self._normalising else batch
        answer = self.network(inputs.to(self._like.dtype) if inputs.is_floating_point() else inputs)
        logits = getattr(answer, "logits", answer)  # as the transformers library wraps them
        if not (isinstance(logits, Tensor) and logits.ndim == 2 and logits.shape[1] > 1):
            got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise PaperlibError(
                f"The module returns {got} for {len(batch)} images. Wrap it so that it returns "
                "logits, with a row for each image and a column for each class."
            )
        return logits.float().cpu()
