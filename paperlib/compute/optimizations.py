"""Rewrites of a model that remove redundant work. Its outputs change only by rounding."""

from itertools import pairwise
from typing import Any

import torch
from timm.layers.attention import Attention
from timm.layers.std_conv import StdConv2d
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import batch_norm, scaled_dot_product_attention
from torch.nn.utils.fusion import fuse_conv_bn_eval

# In these modules a convolution's output goes directly to the batch norm registered after it.
_FUSIBLE_PARENTS = (ResNet, BasicBlock, Bottleneck, nn.Sequential)


@torch.no_grad()
def fold_constants(model: nn.Module) -> None:
    """Fold weight standardization and batch norm into the convolutions. For inference only."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is StdConv2d:
                setattr(parent, name, _standardize_weights(child))
        if type(model) is ResNet and type(parent) in _FUSIBLE_PARENTS:
            for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
                if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                    setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                    setattr(parent, norm_name, nn.Identity())


def skip_unread_tokens(model: nn.Module) -> None:
    """Compute only the class token in a ViT's last block, since the head reads no other."""
    if type(model) is not VisionTransformer or model.global_pool != "token":
        return
    block: Any = model.blocks[-1]
    if type(block) is Block and type(block.attn) is Attention and block.attn.gate is None:
        rates = [getattr(part, "p", 0) or getattr(part, "drop_prob", 0) for part in block.modules()]
        if not (model.training and any(rates)):
            block.__class__ = ClassTokenBlock  # not a wrapper, so that weights keep their names


def _standardize_weights(conv: StdConv2d) -> nn.Conv2d:
    folded = nn.Conv2d(
        conv.in_channels,
        conv.out_channels,
        **{name: getattr(conv, name) for name in ("kernel_size", "stride", "padding", "dilation")},
        groups=conv.groups,
        device="meta",
    )
    filters = conv.weight.reshape(1, conv.out_channels, -1)
    standardized = batch_norm(filters, None, None, training=True, momentum=0, eps=conv.eps)
    folded.weight = nn.Parameter(standardized.reshape_as(conv.weight))
    folded.bias = conv.bias
    return folded


class ClassTokenBlock(Block):
    """A transformer block that returns only the first token."""

    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        attention: Any = self.attn
        qkv = attention.qkv(self.norm1(tokens)).unflatten(-1, (3, attention.num_heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(
            attention.q_norm(query[:, :, :1]), attention.k_norm(key), value
        )
        attended = attention.proj(attention.norm(attended.transpose(1, 2).flatten(2)))
        token: Tensor = tokens[:, :1] + self.ls1(attended)
        update: Tensor = self.ls2(self.mlp(self.norm2(token)))
        return token + update
