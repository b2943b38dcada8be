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
# # Do the conclusions survive temperature scaling and other OOD scores?
#
# ## What the paper used
#
# The paper judges calibration by the expected calibration error (ECE) of each model as released, and OOD
# detection by AUROC and AUPR. It states neither its number of bins nor its OOD score: this book takes 15 bins
# and the maximum softmax probability (MSP). Each choice could decide a comparison. The paper reports none of
# the measures below, so they have no published values.
#
# ## What was run
#
# These are the records of the two ImageNet chapters, measured again. Intervals are 95% confidence intervals,
# and are not corrected for multiple comparisons.

# %% tags=["parameters"]
model = "vit_b16"  # names, timm or transformers ids, or checkpoint files; or "all"
preprocessing = "paper"  # "paper" (standard), "native" or "both"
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
from paperlib.config import InferenceConfig, load_config

config = load_config(InferenceConfig, globals())
jobs.run_jobs(jobs.plan_inference(config, roles=["clean", "shift", "ood"]))

# %% [markdown]
# A temperature needs the logits of a clean dataset from the same run, so only records that have one are used.

# %%
all_records = analysis.load_records(config, "imagenet").query("role != 'extra'")
scalable = analysis.compute_classification_metrics(all_records, "nll", temperature_scaling=True)
records = all_records[
    all_records["dataset"].isin(analysis.drop_superseded_proxies(scalable)["dataset"])
]
report.show_provenance(records, by="dataset")

# %% [markdown]
# ## Temperature scaling
#
# *Temperature scaling* (Guo et al., 2017) divides all logits by one number, fitted to make the true labels
# most likely. No image helps to fit its own temperature: each half of the clean dataset gets the fit to the
# other half. The shift datasets get the fit to the whole clean dataset, as a deployed model would. The
# intervals hold the temperature fixed.

# %% mystnb={"image": {"alt": "ECE of each model before and after temperature scaling, with intervals, for each dataset and preprocessing."}}
estimates = analysis.compute_classification_metrics(
    records, ["ece", "nll", "brier"], bins=config.bins, temperature_scaling=[False, True]
)
report.plot_intervals(
    estimates.query("metric == 'ece'"),
    hue="temperature_scaling",
    row="dataset",
    col="preprocessing",
    sharex="row",
)

# %% [markdown]
# ## A CNN and a ViT on equal terms
#
# Like ViT-B/16, ConvNeXt-B was pre-trained on ImageNet-21k and fine-tuned on ImageNet-1K, and the two have
# nearly the same size. Their training recipes still differ, so a difference need not come from the architecture.
#
# A model that knows nothing, and says so, has no calibration error. Two *proper scoring rules* cannot be won
# that way: the negative log-likelihood (NLL) of the true class, and the Brier score, which is the squared
# distance to the one-hot label. Both reward accuracy as well as calibration. Below, a positive difference
# favours the ViT.

# %%
pair = ["convnext_b", "vit_b16"]
if not set(pair) <= set(records["model"]):
    pair = list(records.drop_duplicates("family")["model"][:2])
differences = analysis.compute_differences(estimates, baseline="family == 'ViT'")
matched = differences.query("model in @pair and baseline in @pair")
report.show_estimates(
    matched,
    index=["dataset", "preprocessing", "temperature_scaling"],
    caption="The CNN minus the ViT: ECE in percentage points, and NLL in nats.",
)

# %% [markdown]
# ## ECE by number of bins
#
# Few bins let overconfidence and underconfidence cancel. Many bins hold few images each, and their noise counts
# as error. Where a curve climbs along its dashed noise floor, ECE is measuring the size of the sample.

# %% mystnb={"image": {"alt": "ECE and its noise floor against the number of bins for one CNN and one ViT, on each dataset."}}
pair_records = records.query("model in @pair")
by_bins = analysis.compute_classification_metrics(
    pair_records, ["ece", "ece_floor"], bins=[5, 10, 15, 30, 50, 100]
)
report.plot_curves(
    by_bins.assign(published=float("nan")),
    x="bins",
    hue="model",
    style="metric",
    row="dataset",
    col="preprocessing",
    ylabel="ECE (%)",
    sharey="row",
)

# %% [markdown]
# ## Selective prediction
#
# In *selective prediction*, a model answers only for the images that it is most confident about. *Coverage* is
# the fraction answered, and *risk* is the error rate among those. The area under the risk-coverage curve (AURC)
# depends on accuracy and on the order of the confidences, but not on their level.

# %% mystnb={"image": {"alt": "Risk against coverage for one CNN and one ViT, with bands, for each dataset and preprocessing."}}
report.plot_curves(
    analysis.compute_curves(pair_records, "risk_coverage"),
    hue="model",
    row="dataset",
    col="preprocessing",
    xlabel="Coverage (%)",
    ylabel="Risk (%)",
    sharey="row",
)

# %%
aurcs = analysis.compute_classification_metrics(pair_records, "aurc")
report.show_estimates(
    aurcs,
    index=["dataset", "model"],
    columns="preprocessing",
    caption="AURC in percent. Lower is better.",
)

# %% [markdown]
# ## OOD scores: MSP, max logit, energy and entropy
#
# Each score is a function of the unscaled logits, and needs no further training.
#
# | Score | An image looks in-distribution if |
# |---|---|
# | MSP (Hendrycks and Gimpel, 2017) | its top probability is high |
# | max logit (Hendrycks et al., 2022) | its top logit is high |
# | energy (Liu et al., 2020) | the log-sum-exp of its logits is high |
# | entropy | its probabilities have low entropy |
#
# The Dempster-Shafer score (Sensoy et al., 2018) ranks images exactly as energy does, so it is not shown.
# *FPR95* is the false-positive rate at a true-positive rate of 95%. With `positive="ind"`, it is the fraction
# of OOD samples accepted when 95% of in-distribution images are. With `"ood"`, it is the fraction of
# in-distribution images rejected when 95% of OOD samples are.

# %% mystnb={"image": {"alt": "AUROC and FPR95 of four OOD scores for each model, with intervals, under each preprocessing."}}
ood_records = analysis.drop_superseded_proxies(all_records.query("role != 'shift'"))
detection = analysis.compute_ood_metrics(
    ood_records, ["auroc", "fpr95"], score=["msp", "max_logit", "energy", "entropy"], positive="ind"
)
report.plot_intervals(detection, hue="score", row=["dataset", "preprocessing"], sharex="col")

# %% [markdown]
# ## Which differences survive?
#
# Take each CNN-ViT comparison that the paper's measure decides. Does the alternative measure favour the same model?

# %%
ood_differences = analysis.compute_differences(detection.query("metric == 'auroc'"))
alternatives = {
    "ECE after temperature scaling": (
        differences.query("metric == 'ece'"),
        "temperature_scaling",
        False,
        True,
    ),
    "AUROC by max logit": (ood_differences, "score", "msp", "max_logit"),
    "AUROC by energy": (ood_differences, "score", "msp", "energy"),
    "AUROC by entropy": (ood_differences, "score", "msp", "entropy"),
}

# %%
keys = ["model", "baseline", "dataset", "preprocessing"]
rows = {}
for name, (frame, option, default, alternative) in alternatives.items():
    decided = frame[frame[option] == default].dropna(subset="better")
    both = decided.merge(frame[frame[option] == alternative], on=keys)
    same, undecided = (both["better_x"] == both["better_y"]).sum(), both["better_y"].isna().sum()
    rows[name] = [len(both), same, undecided, len(both) - same - undecided]
survival = pd.DataFrame(rows, index=["Decided", "Same model", "Undecided", "Other model"]).T
report.show_table(survival)

# %% tags=["headline", "hide-input"]
scaled = survival.loc["ECE after temperature scaling"]
datasets = "proxy datasets" if (records["status"] == "proxy").any() else "real datasets"
answer = "Mostly" if scaled["Same model"] > scaled["Decided"] / 2 else "Often not"
Markdown(
    f"**{answer if scaled['Decided'] else 'Not tested'}:** of {scaled['Decided']} significant ECE differences "
    f"between a CNN and a ViT on {datasets}, {scaled['Same model']} remain after temperature scaling, and "
    f"{scaled['Other model']} reverse."
)

# %% [markdown]
# ## Run it yourself
#
# This runs the matched pair on the datasets that it finds, and reuses the records of the two ImageNet chapters.
# `-f params/paper.yml -p model all` runs every model and image, which needs a GPU.
#
# ```sh
# papermill notebooks/better_tools.py -p model vit_b16,convnext_b -p preprocessing both
# ```
