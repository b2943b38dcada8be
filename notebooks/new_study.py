# ---
# jupyter:
#   jupytext:
#     text_representation:
#       extension: .py
#       format_name: percent
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Run your own robustness study
#
# This page compares three models on a clean test set, under a distribution shift and in
# out-of-distribution (OOD) detection. It ends with a LaTeX table and a PDF figure.
#
# ```{note}
# This is a demonstration, and none of its numbers says anything about ViTs or CNNs. The models are
# tiny, have one seed each, and are trained for seconds on scikit-learn's 8 x 8 digits.
# ```

# %% tags=["parameters"]
bins = 15  # of the expected calibration error (ECE)

# %% [markdown]
# ## Models and datasets
#
# A study starts from trained models and directories of images. The collapsed cell makes both, so that
# the page runs without downloads. `test` has the digits 0 to 4, in one subdirectory per class. `noisy`
# has the same images with Gaussian noise, and `outliers` has the digits 5 to 9.

# %% tags=["hide-cell"]
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from paperlib.config import Config, load_config

bins = load_config(Config, globals()).bins
temporary_directory = TemporaryDirectory()
directory = Path(temporary_directory.name)
digits = load_digits()
pixels, targets = digits.images / 16, digits.target
is_training = np.arange(len(targets)) < 900
noise = np.random.default_rng(0).normal(0, 0.3, pixels.shape)
for name, values, mask in [
    ("test", pixels, targets < 5),
    ("noisy", (pixels + noise).clip(0, 1), targets < 5),
    ("outliers", pixels, targets >= 5),
]:
    for index in np.flatnonzero(mask & ~is_training):
        path = directory / name / str(targets[index]) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * values[index]).round().astype(np.uint8)).save(path)


def train_model(model):
    mask = is_training & (targets < 5)
    inputs = torch.tensor(pixels[mask], dtype=torch.float32)[:, None].expand(-1, 3, -1, -1)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(80):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), torch.tensor(targets[mask])).backward()
        optimizer.step()
    return model


torch.manual_seed(0)
vit = train_model(VisionTransformer(8, 4, num_classes=5, embed_dim=32, depth=1, num_heads=2))
cnn = train_model(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 5)))
mlp = train_model(nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.ReLU(), nn.Linear(32, 5)))

# %% [markdown]
# ## Predict
#
# Each model runs once on each dataset. For a real study, put [any model](../book/your_model.md) in
# `models`, such as `"vit_b16"`, `"microsoft/resnet-50"` or `"run/model_best.pth.tar"`, and remove
# `preprocessing`, since those bring their own.

# %% tags=["remove-stderr"]
import pandas as pd
from IPython.display import display

import paperlib

models = {"Tiny ViT": vit, "Tiny CNN": cnn, "MLP": mlp}
preprocessing = paperlib.Preprocessing(8, 8, "bilinear", mean=(0, 0, 0), std=(1, 1, 1))
clean, shifted = {}, {}
for name, model in models.items():
    clean[name] = paperlib.predict(
        model, directory / "test", ood=directory / "outliers", preprocessing=preprocessing
    )
    shifted[name] = paperlib.predict(model, directory / "noisy", preprocessing=preprocessing)

# %% [markdown]
# ## Score, and export a LaTeX table
#
# `score` returns a frame with a 95% confidence interval for each metric. We stack the six frames and
# keep three metrics. AUROC exists only for the clean images, which are the ones paired with outliers.

# %%
scores = {("Clean", name): paperlib.score(clean[name], bins=bins) for name in models}
scores |= {("Noisy", name): paperlib.score(shifted[name], bins=bins) for name in models}
estimates = pd.concat(scores, names=["dataset", "model"]).reset_index()
estimates = estimates.query("metric in ['accuracy', 'ece', 'auroc']")
table = paperlib.format_table(estimates, "latex", index=["dataset", "metric"], columns="model")
(directory / "results.tex").write_text(table)
print(table)

# %% [markdown]
# ## Compare, and export a PDF figure
#
# Overlapping intervals do not show that two models are equal. The models saw the same images, so
# `compare_models` tests the paired differences, with Holm's correction for the three pairs.

# %% mystnb={"image": {"alt": "Paired differences in accuracy and ECE on noisy digits, for each pair of the three models, with confidence intervals around zero."}}
differences = paperlib.compare_models(shifted, bins=bins).query("metric in ['accuracy', 'ece']")
figure = paperlib.plot_intervals(differences)
figure.savefig(directory / "differences.pdf")
display(figure)

# %% [markdown]
# An interval that crosses 0 leaves the pair undecided. `better` names a side only where the adjusted
# p-value is below 0.05.

# %%
differences[["candidate", "baseline", "metric", "value", "adjusted_p_value", "better"]].round(3)

# %% [markdown]
# The files went to a temporary directory: give your own paths to keep them. To put a model or a
# dataset next to the paper's models instead, pass it to a chapter with
# [`-p model`](../book/your_model.md#add-a-model-to-the-chapters).
