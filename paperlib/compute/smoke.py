"""The weights of the smoke catalog's models."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

from paperlib.catalog.labels import get_label_space
from paperlib.catalog.models import ModelSpec
from paperlib.catalog.smoke import WNIDS
from paperlib.compute.device import Device
from paperlib.compute.models import build_model
from paperlib.compute.transforms import InputTransform
from paperlib.data.decoding import load_pixels


@torch.no_grad()
def fit_smoke_model(model: ModelSpec, digits: Mapping[Path, int]) -> nn.Module:
    """Return a seeded random body with a head that is fitted to the files in `digits`."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module: Any = build_model(model)
        if model.family == "ViT":  # from timm's small weights, SGD would need thousands of steps
            module.pos_embed.normal_()
            for parameter in module.blocks.parameters():
                if parameter.ndim == 2:
                    nn.init.xavier_normal_(parameter)
    pixels = torch.from_numpy(np.stack([load_pixels(path, model.paper) for path in digits]))
    inputs = InputTransform(model.paper, Device("cpu", "float32", ""))(pixels.permute(0, 3, 1, 2))
    features = module.forward_features(inputs.contiguous())
    features = module.forward_head(features, pre_logits=True).flatten(1)
    mean, std = features.mean(0), features.std(0) + 1e-3
    regression = LogisticRegression(alpha=10).fit((features - mean) / std, list(digits.values()))
    weights = torch.from_numpy(regression.coef_).float() / std
    classes = [get_label_space("imagenet").names.index(wnid) for wnid in WNIDS]
    head = module.get_classifier()
    head.weight.zero_().flatten(1)[classes] = weights
    head.bias.fill_(-10)[classes] = torch.from_numpy(regression.intercept_).float() - weights @ mean
    return module  # type: ignore[no-any-return]
