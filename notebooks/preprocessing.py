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
# # Does preprocessing change the comparison?
#
# ## Standard and native preprocessing
#
# The paper does not ask this question. It applies the *standard* ImageNet preprocessing to all 17
# models, and finds that CNNs as accurate as ViT-B/16 on clean images are [at least as
# robust](imagenet_shift.ipynb). One pipeline for all looks fair. But each checkpoint was trained on
# inputs of a certain size and range, its *native* preprocessing, and the standard one suits only some.

# %% tags=["parameters"]
model = "vit_b16"  # names, timm or transformers ids, or checkpoint files; or "all"
bins = 15  # of ECE
scale = None  # "paper" (default on a GPU), "quick" or "smoke"
images = None  # the most images of each dataset, or "all"
draws = None  # bootstrap resamples
precision = "auto"  # or "float32", "bfloat16", "float16"
compute = True  # False only reads stored records
recompute = False  # True replaces your stored records

# %%
import pandas as pd
from IPython.display import Markdown

from paperlib import analysis, jobs, report
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.config import InferenceConfig, load_config

config = load_config(InferenceConfig, globals())
modes = ["paper", "renormalised", "native"]
jobs.run_jobs(jobs.plan_inference(config, roles=["clean", "shift"], modes=modes))

# %%
pipelines = {"Standard; native to IG and SWSL": IMAGENET_MODELS["vit_b16"].paper}
for name in ["vit_b16", "bit_r50x1", "convnext_b", "resnet50"]:
    pipelines[f"Native to {IMAGENET_MODELS[name].label}"] = IMAGENET_MODELS[name].native
table = pd.DataFrame(map(vars, pipelines.values()), index=list(pipelines))
report.show_table(table.drop(columns="crop_mode"), kind="prose")

# %% [markdown]
# ## What timm reports for the same checkpoints
#
# The timm library distributes these checkpoints, and publishes their accuracy under native
# preprocessing (Ross Wightman, pytorch-image-models, results of October 2021). Where the two pipelines
# coincide, as for IG and SWSL, the two sources should agree.

# %% mystnb={"image": {"alt": "Accuracy published by timm against accuracy published in the paper, for 17 models on ImageNet, ImageNet-R and ImageNet-A."}}
timm_values = analysis.load_timm_published()
report.plot_scatter(
    timm_values,
    x="paper_published",
    y="published",
    hue="family",
    col="dataset",
    diagonal=True,
    xlabel="Accuracy published in the paper, standard preprocessing (%)",
    ylabel="Published by timm, native (%)",
)

# %% [markdown]
# ViT and BiT both lie above the diagonal. A loss that all models shared would leave their order
# unchanged, so here is the paper's own comparison in both sources: each BiT that matches ViT-B/16 in
# Table 1, minus ViT-B/16.

# %%
sources = timm_values.rename(columns={"paper_published": "paper's table", "published": "timm"})
wide = sources.pivot(index="model_label", columns="dataset_label", values=["paper's table", "timm"])
wide_differences = wide - wide.loc["ViT-B/16"]
is_matched = wide_differences["paper's table", "ImageNet"].abs() <= 1
report.show_table(
    wide_differences[is_matched].drop("ViT-B/16").rename_axis(index="Model", columns=[None, None]),
    caption="Published accuracy minus that of ViT-B/16, in percentage points.",
)

# %% [markdown]
# Two tables by different authors are no controlled experiment. BiT's native images have at least four
# times the pixels, the paper names no timm release, and timm reports no calibration. So we change the
# preprocessing ourselves, and nothing else.
#
# ## What was run
#
# One set of weights sees the same images under standard and native preprocessing. A third variant has
# the standard resizing and crop with the *native mean and std only*. It is run where it differs from
# both. The [shift chapter](imagenet_shift.ipynb#what-was-run) describes the datasets.

# %%
all_records = analysis.drop_superseded_proxies(
    analysis.load_records(config, "imagenet", modes=modes).query("role in ['clean', 'shift']")
)
records = all_records.query("not is_alias")
report.show_provenance(records)

# %% [markdown]
# ## Normalisation or geometry?
#
# Each line is a paired difference from standard preprocessing, with a 95% confidence interval that is
# not corrected for multiple comparisons. Where the two markers of a model coincide, the normalisation
# explains the whole effect. The distance between them is the effect of size, crop and interpolation.
# The proxy datasets are mostly square and already resized, so they say little about that part.

# %% mystnb={"image": {"alt": "Paired change in accuracy and ECE from standard preprocessing to native normalisation and to native preprocessing, for each model and dataset."}}
estimates = analysis.compute_classification_metrics(records, ["accuracy", "ece"], bins=config.bins)
effects = analysis.compute_differences(estimates, baseline="preprocessing == 'paper'")
report.plot_intervals(
    effects,
    hue="preprocessing",
    row="dataset",
    xlabel="Difference from standard preprocessing (percentage points)",
)

# %% [markdown]
# For the ViTs, these are the accuracies behind the figure. timm publishes 43.11 for ViT-B/16 and 55.33
# for ViT-L/16 on ImageNet-A under native preprocessing.

# %%
report.show_estimates(
    estimates.query("family == 'ViT' and metric == 'accuracy'"),
    index=["dataset", "model"],
    columns="preprocessing",
    caption="Accuracy in percent, with 95% confidence intervals.",
)

# %% [markdown]
# ## Does the winner change?
#
# The first two columns are a CNN minus a ViT under each preprocessing. The third is their difference:
# how far native preprocessing moves the comparison.

# %%
endpoints = all_records.query("preprocessing != 'renormalised'")
accuracies = analysis.compute_classification_metrics(endpoints, "accuracy")
gaps = analysis.compute_differences(accuracies, baseline="family == 'ViT'")
changes = analysis.compute_differences(gaps, baseline="preprocessing == 'paper'")
report.show_estimates(
    pd.concat([gaps, changes.assign(preprocessing="change")]).query("family != 'ResNet'"),
    index=["dataset", "model", "baseline"],
    columns="preprocessing",
    caption="Accuracy of the first model minus the second, in percentage points.",
)

# %% tags=["headline", "hide-input"]
shift_effects = effects.query(
    "metric == 'accuracy' and role == 'shift' and preprocessing == 'native'"
)
answer = "**Not run.**"
if not shift_effects.empty:
    largest = shift_effects.loc[shift_effects["value"].abs().idxmax()]
    is_significant = ((changes["low"] > 0) | (changes["high"] < 0)).any()
    answer = (
        f"**{'Yes' if is_significant else 'Not significantly'}:** native preprocessing changes "
        f"{largest.model_label}'s accuracy on {largest.dataset_label} by "
        f"{report.format_estimate(largest)} points (n = {largest.n:,}"
        f"{', a proxy dataset' if largest.status == 'proxy' else ''}), the most of any model."
    )
Markdown(answer)

# %% [markdown]
# ## Run it yourself
#
# This runs one model under each of its preprocessings, and reuses the shift chapter's records. Add
# `-f params/paper.yml -p model all` for every model and image, which needs a GPU.
#
# ```sh
# papermill notebooks/preprocessing.py -p model vit_b16
# ```
