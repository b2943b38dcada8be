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
# # Are ViTs more robust to distribution shift?
#
# ## What the paper found
#
# Under *distribution shift*, a classifier's classes stay the same while its images change. The paper
# evaluates 17 ImageNet checkpoints on drawings and other renditions (ImageNet-R), and on
# photographs selected to fool a ResNet (ImageNet-A). It measures accuracy, and the *expected
# calibration error* (ECE): how far a model's confidence is from its accuracy.
#
# A better model tends to be better on every dataset, so the paper compares models of equal clean
# accuracy. It concludes in section 4.1:
#
# > comparing models with similar levels of in-domain accuracy, the performance of CNNs are either
# > comparable or superior to transformers. However, [...] ViT exhibits significantly better
# > calibration also under data-shift.
#
# ## What was run
#
# The parameters choose which predictions are computed. The chapter then shows every stored *record*:
# one model's per-image predictions on one dataset.

# %% tags=["parameters"]
model = "vit_b16"  # names, timm or transformers ids, or checkpoint files; or "all"
preprocessing = "paper"  # "paper" (standard), "native" or "both"
extra = "none"  # "imagenet_c", "imagenet_9", or a directory of your own images
bins = 15  # of ECE and AdaECE
scale = None  # "paper" (default on a GPU), "quick" or "smoke"
images = None  # the most images of each dataset, or "all"
draws = None  # bootstrap resamples
precision = "auto"  # or "float32", "bfloat16", "float16"
compute = True  # False only reads stored records
recompute = False  # True replaces your stored records

# %%
import numpy as np
import pandas as pd
from IPython.display import Markdown

from paperlib import analysis, claims, jobs, report
from paperlib.config import InferenceConfig, load_config

config = load_config(InferenceConfig, globals())
jobs.run_jobs(jobs.plan_inference(config, roles=["clean", "shift"]))

# %% [markdown]
# A *proxy dataset* takes the place of a real one that has not been run. Its numbers cannot be compared
# with the paper's, and it is dropped as soon as a real dataset has both a CNN and a ViT.

# %%
all_records = analysis.load_records(config, "imagenet")
records = analysis.drop_superseded_proxies(all_records.query("role in ['clean', 'shift']"))
report.show_provenance(records, by="dataset")

# %%
report.show_provenance(records, by="model")

# %% [markdown]
# ## Accuracy and calibration
#
# A record has one row for each image. `confidence` is the softmax probability of the predicted class.

# %%
record = records.query("role == 'shift'").iloc[0]
predictions = analysis.load_predictions(record)
predictions[["label", "prediction", "confidence", "is_correct"]].head()

# %% [markdown]
# ECE sorts the images into bins of equal width by confidence. In each bin it takes the distance
# between accuracy and mean confidence, and it weights the bins by their size. AdaECE uses bins of
# equal size instead. Here is ECE for that one record.

# %%
edges = np.linspace(0, 1, config.bins + 1)
groups = predictions.groupby(pd.cut(predictions["confidence"], edges))
distances = (groups["is_correct"].mean() - groups["confidence"].mean()).abs()
ece = 100 * (distances * groups.size()).sum() / len(predictions)

expected = analysis.compute_classification_metrics(
    records.loc[[record.name]], "ece", bins=config.bins
)
assert np.isclose(ece, expected["value"].item())
print(f"{record.model_label} on {record.dataset_label}: ECE {ece:.2f}%")

# %% [markdown]
# The library does the same for every record, and adds a 95% confidence interval. The *noise floor*
# is the ECE that a perfectly calibrated model would score on as many images, so a value near its
# floor shows no miscalibration. *Standard* preprocessing is the one that the paper applies to every
# model, and *native* preprocessing is the one that each checkpoint was trained for.

# %%
estimates = analysis.compute_classification_metrics(
    records, ["accuracy", "ece", "adaece", "ece_floor"], bins=config.bins
)
report.show_estimates(
    estimates.query("not is_alias"),
    index=["dataset", "model", "preprocessing"],
    caption="Percent, with 95% confidence intervals.",
)

# %% [markdown]
# ## Published and reproduced values
#
# Only the paper's own models, on its whole datasets and under its preprocessing, fill a cell of its
# Table 1. The [scorecard](scorecard.ipynb) says what the other cells are waiting for.

# %%
cells = analysis.merge_published(estimates, table=1)
report.show_published(cells.query("is_reproduced"))

# %% [markdown]
# ## Robustness at equal clean accuracy
#
# At a given clean accuracy, a model is more robust the higher it lies. These are the paper's published
# values for all its 17 models. IG and SWSL are CNNs pre-trained on up to a billion weakly labelled images.

# %% mystnb={"image": {"alt": "Published accuracy and ECE on ImageNet-R and ImageNet-A against ImageNet accuracy, for 17 models in four families."}}
published = analysis.add_clean_accuracy(analysis.load_published(table=1), "published")
report.plot_scatter(
    published.query("role == 'shift' and metric != 'adaece'"),
    x="clean_accuracy",
    y="published",
    hue="family",
    row="metric",
    col="dataset",
    ylabel="Published value (%)",
)

# %% [markdown]
# The next figure has our own predictions. ConvNeXt-B takes BiT's place as a CNN that, like both ViTs,
# was pre-trained on ImageNet-21k. The two ResNets saw ImageNet-1K alone. Clean accuracy is that on the
# first clean dataset above.

# %% mystnb={"image": {"alt": "Measured accuracy on each shift dataset against clean accuracy, with intervals, under standard and native preprocessing."}}
points = analysis.add_clean_accuracy(estimates.drop(columns="benchmark"))
report.plot_scatter(
    points.query("role == 'shift' and metric == 'accuracy'"),
    x="clean_accuracy",
    hue="model",
    row="dataset",
    col="preprocessing",
    sharey="row",
)

# %% [markdown]
# ## Paired differences between CNNs and ViTs
#
# Two intervals can overlap although the difference is clear, because both models fail on the same
# hard images. A *paired difference* compares them image by image. Change `baseline` to compare with
# another model, as in `"model == 'resnet50'"`. These intervals are not corrected for multiple
# comparisons, whereas those of the [verdict](#verdict) are.

# %% mystnb={"image": {"alt": "Paired differences in accuracy and ECE between each CNN and each ViT on each dataset, with intervals."}}
differences = analysis.compute_differences(estimates, baseline="family == 'ViT'")
report.plot_intervals(
    differences.query("metric != 'adaece' and family != 'ResNet'"),
    y=["model", "baseline"],
    hue="preprocessing",
    row="dataset",
    xlabel="First model minus second model (percentage points)",
)

# %% [markdown]
# Right of zero, the first model is more accurate (left) or worse calibrated (right). The plain ResNets
# are omitted, since they are far less accurate on clean images. A difference between two checkpoints
# reflects their training as well as their architecture, and [preprocessing](preprocessing.ipynb) too.
#
# ## Reliability diagrams
#
# ECE hides the direction of the error. A curve below the diagonal is overconfident, and one above it is
# underconfident. At most five models are drawn.

# %% mystnb={"image": {"alt": "Reliability diagrams of accuracy against confidence for each model, dataset and preprocessing."}}
shown = records[records["model"].isin(records["model"].unique()[-5:])]
report.plot_curves(
    analysis.compute_curves(shown, "reliability", bins=config.bins),
    hue="model",
    row="dataset",
    col="preprocessing",
    reference="x",
    reference_label="perfect calibration",
    xlabel="Confidence (%)",
    ylabel="Accuracy (%)",
)

# %% [markdown]
# ## Corruptions and backgrounds
#
# The paper leaves two more shifts to future work. ImageNet-C adds noise, blur, weather and digital
# artefacts, and is summarised by the mean corruption error (mCE). ImageNet-9 swaps the backgrounds, and
# its *background gap* is the accuracy lost to a background of another class. `-p extra
# imagenet_c,imagenet_9` computes [both](../book/datasets.md#imagenet-c-and-imagenet-9).

# %%
parts = analysis.compute_classification_metrics(
    all_records.query("role == 'extra'"), ["accuracy", "ece"], bins=config.bins
)
summaries = [
    analysis.average_estimates(parts),
    analysis.compute_mce(parts),
    analysis.compute_background_gap(parts),
]
report.show_estimates(
    pd.concat(summaries), index=["dataset", "variant", "model", "preprocessing"], columns="metric"
)

# %% [markdown]
# ## Verdict
#
# [One rule](verdicts.ipynb) judges each claim on each kind of evidence.

# %%
summary = claims.summarize_verdicts(claims.judge_claims(config, chapter="imagenet_shift"))
report.show_verdicts(summary)

# %% tags=["headline", "hide-input"]
best = claims.select_best_evidence(summary)
robustness = {
    "supported": "No: at equal clean accuracy a CNN is at least as robust as a ViT",
    "contradicted": "Yes: at equal clean accuracy a CNN is less robust than a ViT",
}.get(best["verdict"][1], "The runs do not decide whether an equally accurate CNN is as robust")
calibration = {
    "supported": "and the ViTs are better calibrated",
    "contradicted": "and the ViTs are not always better calibrated",
}.get(best["verdict"][2], "and they do not decide whether the ViTs are better calibrated")
settings = "; ".join(filter(None, best["evidence"][[1, 2]].unique())) or "not tested"
Markdown(f"**{robustness}, {calibration}** ({settings}).")

# %% [markdown]
# ## Run it yourself
#
# This runs one model on the datasets that it finds, and says where to get the others:
#
# ```sh
# papermill notebooks/imagenet_shift.py -p model vit_b16
# ```
#
# This adds two other models and a dataset of your own:
#
# ```sh
# papermill notebooks/imagenet_shift.py -p extra path/to/directory \
#     -p model vit_b16,resnet18.tv_in1k,microsoft/resnet-50
# ```
#
# All of Table 1 needs a GPU. [Running the chapters](../book/running.md) lists the parameters.
#
# ```sh
# papermill notebooks/imagenet_shift.py -f params/paper.yml -p model all
# ```
