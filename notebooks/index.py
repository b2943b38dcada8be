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
# # Are Vision Transformers always more robust than CNNs?
#
# **[The paper](https://openreview.net/pdf?id=CSXa8LJMttt) says no.** Pinto, Torr and Dokania (2021) claim
# that at equal clean accuracy, convolutional networks (CNNs) withstand distribution shift as well as
# Vision Transformers (ViTs), although the ViTs are better calibrated. This book is an independent
# reproduction, computed from per-image predictions each time that it is built.
#
# ## What we found
#
# Our CNN is ConvNeXt-B, which is newer than the paper. It has ViT-B/16's size and pre-training data.
# The two are compared with each under its own preprocessing.

# %% tags=["hide-input"]
from IPython.display import Markdown, display

from paperlib import analysis, report
from paperlib.config import InferenceConfig, load_config

config = load_config(InferenceConfig, globals(), scale="quick", compute=False)
records = analysis.drop_superseded_proxies(
    analysis.load_records(config, "imagenet").query(
        "role in ['clean', 'shift'] and model in ['vit_b16', 'convnext_b']"
    )
)
estimates = analysis.compute_classification_metrics(records, ["accuracy", "ece"])
pair = analysis.compute_differences(estimates, "family == 'ViT'").query("preprocessing == 'native'")
effects = analysis.compute_differences(estimates, "preprocessing == 'paper'")
cells = analysis.compute_scorecard(config)
reproduced = cells.query("is_reproduced")


def describe_result(row):
    note = "a proxy dataset, " if row.status == "proxy" else ""
    if row.status != "proxy" and row.n < row.record.dataset.size:
        note = "a random subset, "
    return f"{report.format_estimate(row)} points ({row.dataset_label}, {note}n = {row.n:,})"


def select_wording(row, candidate, baseline, undecided):
    return {"candidate": candidate, "baseline": baseline}.get(row.better, undecided)


findings = []
shifted = pair.query("role == 'shift'")
for accuracy in shifted.query("metric == 'accuracy'").head(1).itertuples():
    on_dataset = "dataset == @accuracy.dataset"
    (ece,) = shifted.query(f"metric == 'ece' and {on_dataset}").itertuples()
    clean = pair.query("role == 'clean' and metric == 'accuracy'")
    robustness = select_wording(
        accuracy,
        "A CNN can be more robust than an equally accurate ViT",
        "The ViT is more robust than an equally accurate CNN",
        "An equally accurate CNN and ViT are about as robust",
    )
    calibration = select_wording(
        ece,
        "The ViT is not always better calibrated",
        "The ViT is better calibrated under shift",
        "Neither is clearly better calibrated under shift",
    )
    findings += [
        f"**{robustness}:** ConvNeXt-B minus ViT-B/16 is {describe_result(accuracy)} in accuracy, "
        f"while their clean accuracies differ by {describe_result(clean.iloc[0])}.",
        f"**{calibration}:** ConvNeXt-B minus ViT-B/16 is {describe_result(ece)} in calibration error "
        "(ECE, lower is better), which a higher accuracy may help.",
    ]
    for effect in effects.query(
        f"model == 'vit_b16' and metric == 'accuracy' and {on_dataset}"
    ).itertuples():
        size = select_wording(effect, "handicaps", "favours", "hardly affects")
        findings.append(
            f"**The paper's preprocessing {size} ViT-B/16:** switching to the model's own changes its accuracy by "
            f"{describe_result(effect)}."
        )
for cell in (
    reproduced.query("dataset == 'imagenet_a' and metric == 'accuracy'").head(1).itertuples()
):
    outcome = "reproduces" if cell.contains_published else "does not reproduce"
    findings.insert(
        0,
        f"**The paper's ImageNet-A result for {cell.model_label} {outcome}:** accuracy is "
        f"{report.format_estimate(cell)} on all {cell.n:,.0f} images, and {cell.published:.2f} as published.",
    )
Markdown("\n".join(f"- {text}" for text in findings) + "\n\nBrackets are 95% confidence intervals.")

# %% [markdown]
# ## What is reproduced

# %% tags=["hide-input"]
missing_families = sorted(set(cells["family"]) - set(reproduced["family"]))
official = cells.drop_duplicates("dataset").query("table != 3")
missing_datasets = official.loc[~official["dataset"].isin(reproduced["dataset"]), "dataset_label"]
Markdown(
    f"**{len(reproduced)} of the paper's {len(cells)} published measurements** are reproduced with its own "
    f"models and data, and {reproduced['contains_published'].sum()} of them have the published value inside "
    "their 95% confidence interval. Those on CIFAR-10 at epoch 0 are no independent check, since our "
    "label mapping was fitted to one of them. "
    + (
        f"The paper's CNNs ({', '.join(missing_families)}) have **not been run**, so every CNN result above "
        "uses ConvNeXt-B instead. "
        if missing_families
        else ""
    )
    + (f"No cell is reproduced on {', '.join(missing_datasets)}. " if len(missing_datasets) else "")
    + "The [scorecard](scorecard.ipynb) has every cell."
)

# %% tags=["hide-input"] mystnb={"image": {"alt": "Reproduced minus published value, with its confidence interval, for each reproduced measurement of the paper."}}
shown = reproduced.head(24)
names = (
    report.get_labels(shown, ["model", "dataset"])
    + "\n"
    + report.get_labels(shown, ["metric", "epoch"])
)
distances = shown[["value", "low", "high"]].sub(shown["published"], axis="index")
figure = report.plot_intervals(
    distances.assign(
        cell=names + shown["published"].map(": {:.2f}".format),
        baseline="published",
        family=shown["family"],
    ),
    y="cell",
)
figure.set_size_inches(3.9, 0.7 + 0.38 * len(shown))
figure.axes[0].set_xlabel("Reproduced minus\npublished (points)")
display(figure)

# %% [markdown]
# Each label ends with the published value. ECE and AdaECE are calibration errors, and the
# [glossary](../book/glossary.md) has the other terms.
#
# ## Read on
#
# - [The verdict](verdicts.ipynb) on each of the paper's 14 claims, and the chapters behind them, beginning
#   with [distribution shift](imagenet_shift.ipynb).
# - [Test your own model](../book/your_model.md) in the same way, or [run a new study](new_study.ipynb).
# - [Background](../book/background.md), and our [deviations from the paper](../book/departures.md).
# - {download}`Every result as CSV <results.csv>`, with [its columns](../book/records.md#results-as-csv).
#
# ## Install and run
#
# You need Python 3.14 or later and `make`, but no GPU and no data.
#
# ```sh
# git clone REPOSITORY_URL paperlib && cd paperlib
# make book
# ```
#
# [Running the chapters](../book/running.md) continues from there.
