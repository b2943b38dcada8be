"""Optimizations for CUDA: regional compilation, cuDNN autotuning and CUDA graphs."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from timm.models.convnext import ConvNeXt, ConvNeXtBlock
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from timm.models.resnetv2 import PreActBottleneck, ResNetV2
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import linear

from paperlib.compute.device import Device

# The architectures whose optimized results were compared with eager float32 on a GPU.
VERIFIED_ARCHITECTURES = (VisionTransformer, ResNetV2, ResNet, ConvNeXt)
BLOCK_TYPES = (Block, PreActBottleneck, Bottleneck, BasicBlock, ConvNeXtBlock)
# Billions of multiply-adds. Counting work and not time, a resumed job makes the same choice.
COMPILE_THRESHOLD_GMACS = 5_000_000
MIN_GRAPH_STEP_COUNT = 100
GRAPH_WARMUP_STEP_COUNT = 2
MAX_COMPILED_SHAPES = 64
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CudaOptions:
    compile: bool = False  # also enables cuDNN's autotuner
    graph: bool = False


def select_cuda_options(
    model: nn.Module, device: Device, gmacs: float, step_count: int = 0
) -> CudaOptions:
    """Enable each optimization whose start-up cost a job of this size recovers."""
    if device.kind != "cuda" or type(model) not in VERIFIED_ARCHITECTURES:
        return CudaOptions()
    return CudaOptions(gmacs >= COMPILE_THRESHOLD_GMACS, step_count >= MIN_GRAPH_STEP_COUNT)


def list_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the repeated residual blocks of `model`."""
    return [module for module in model.modules() if isinstance(module, BLOCK_TYPES)]


def cast_block_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast once the weights that autocast would cast for every batch. For inference only."""
    for block in list_blocks(model):
        for module in block.modules():
            if type(module) in (nn.Linear, nn.Conv2d):
                module.to(dtype)


class PatchProjection(nn.Conv2d):
    """A convolution over non-overlapping patches, computed as one matrix product."""

    def forward(self, inputs: Tensor) -> Tensor:
        height, width = self.kernel_size
        patches = inputs.unflatten(3, (-1, width)).unflatten(2, (-1, height))
        patches = patches.permute(0, 2, 4, 3, 5, 1).flatten(3)
        weight = self.weight.permute(0, 2, 3, 1).flatten(1)
        return linear(patches, weight, self.bias).permute(0, 3, 1, 2)


def replace_patch_convolution(model: nn.Module) -> None:
    """Use PatchProjection in a ViT, since cuDNN is slow for three input channels."""
    if type(model) is not VisionTransformer:
        return
    projection = model.patch_embed.proj
    if type(projection) is not nn.Conv2d or projection.stride != projection.kernel_size:
        return
    remainders = [a % b for a, b in zip(model.patch_embed.img_size, projection.stride, strict=True)]
    if not any(remainders):
        projection.__class__ = PatchProjection  # not a wrapper, so that weights keep their names


class Compiler:
    """Compiles modules in place, and falls back to eager execution if compilation fails.

    Identical blocks share their compiled code, so compilation time does not grow with depth.
    """

    def __init__(self) -> None:
        self.is_enabled = False
        self._has_compiled_modules = False

    def compile_modules(self, modules: Sequence[nn.Module]) -> None:
        if not self._has_compiled_modules:
            torch.compiler.reset()  # an earlier model's shapes count towards the limit
            self.is_enabled = self._has_compiled_modules = True
        for module in modules:
            module.compile(dynamic=False)

    def run(self, function: Callable[[], Tensor], is_full_batch: bool) -> Tensor:
        """Call `function`. A partial batch runs eagerly, since it would be compiled again."""
        if not self._has_compiled_modules:
            with _configure_cudnn(autotune=False):
                return function()
        from torch._dynamo import config
        from torch._dynamo.exc import TorchDynamoException

        if self.is_enabled and is_full_batch:
            try:
                with config.patch(recompile_limit=MAX_COMPILED_SHAPES), _configure_cudnn(True):
                    return function()
            except TorchDynamoException as error:
                logger.warning("Continuing without torch.compile: %s", str(error).split("\n")[0])
                self.is_enabled = False
        with torch.compiler.set_stance("force_eager"), _configure_cudnn(autotune=False):
            return function()


def _configure_cudnn(autotune: bool):  # type: ignore[no-untyped-def]
    # TF32 would run float32 convolutions, such as BiT's head, with 10-bit mantissas.
    return torch.backends.cudnn.flags(enabled=True, benchmark=autotune, allow_tf32=False)


class GraphedStep:
    """Replays `step(*tensors)` as a CUDA graph. Every call executes exactly one step."""

    def __init__(self, step: Callable[..., Tensor]) -> None:
        self._step = step
        self._stream = torch.cuda.Stream()
        self._call_count = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._output = torch.empty(0)

    def __call__(self, *tensors: Tensor) -> Tensor:
        self._inputs = self._inputs or [tensor.clone() for tensor in tensors]
        for graph_input, tensor in zip(self._inputs, tensors, strict=True):
            graph_input.copy_(tensor)
        self._call_count += 1
        if self._call_count <= GRAPH_WARMUP_STEP_COUNT:
            return self._run_warmup_step()
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._stream):
                self._output = self._step(*self._inputs)
            self._graph = graph
        self._graph.replay()
        return self._output.clone()

    def _run_warmup_step(self) -> Tensor:
        """Compilation, autotuning and workspace allocation cannot happen during capture."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return self._step(*self._inputs)
        finally:
            torch.cuda.synchronize()
