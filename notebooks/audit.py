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
# # An audit of one model
#
# This notebook puts any model through the chapters' tests, and writes one HTML report that you can
# pass on. With nothing named, as in the book, it audits ResNet-50 on the ImageNet sample, from the
# shipped records. [Your own model](../book/your_model.md#the-audit-report) explains the parameters.
#
# ```sh
# papermill notebooks/audit.py -p model resnet50 -p checkpoint mine.pth -p images photos -p against vit_b16
# ```

# %% tags=["parameters"]
model = "resnet50"  # anything that `paperlib evaluate` accepts
checkpoint = None  # your weights for that architecture
predictions = None  # a file that `paperlib score` reads, in place of a model
images = None  # a dataset's name, or a directory of class directories
classes = None  # a class list
ood = None  # a dataset's name or a directory; with `predictions`, a file
against = None  # another model, or a file of its predictions
against_checkpoint = None
temperature_from = None  # a file of held-out predictions
preprocessing = "native"  # or "paper"
mean = None  # these three override the model's preprocessing
std = None
image_size = None
ema = None  # False selects a checkpoint's plain weights
trust_class_order = False
limit = None  # at most this many images, and as many OOD images
bins = 15
report = None  # the HTML file, by default in _build/audits; "none" writes none
scale = None  # "smoke" audits a tiny model on digits, as a test
draws = None  # bootstrap resamples of the OOD curves
precision = "auto"  # or "float32", "bfloat16", "float16"
compute = True  # False only reads stored records

# %% [markdown]
# ## What was run
#
# `run_audit` runs the model and any baseline, or reads their predictions, and scores them.
# `document.add` keeps a table or a figure for the report.

# %%
import pandas as pd
from IPython.display import display

from paperlib import analysis
from paperlib.config import load_config
from paperlib.external.audit import AuditConfig, run_audit
from paperlib.external.summary import list_facts, list_notes
from paperlib.report import plot_curves, show_estimates, show_table
from paperlib.report.audit import HtmlReport, show_mistakes

config = load_config(AuditConfig, globals())
audit = run_audit(config)
document = HtmlReport(f"An audit of {audit.predictions.name}")

facts = pd.DataFrame(list_facts(audit.scoring), columns=["Item", "Value"])
document.add("What was run", show_table(facts, kind="prose"))

# %% [markdown]
# ## Accuracy, calibration and OOD detection
#
# [The metrics page](metrics.ipynb) explains each by example. Read ECE next to its noise floor: that
# is what a perfectly calibrated model would score on this many images.

# %%
notes = " ".join(list_notes(audit.scoring))
table = show_estimates(audit.scoring.estimates, index="metric", columns="model", caption=notes)
document.add("Metrics", table)

# %% [markdown]
# With `against`, both models see the same images, so each difference is paired. It is significant
# where its interval excludes 0.

# %%
differences = audit.scoring.differences
if not differences.empty:
    table = show_estimates(differences, index="metric", columns="baseline")
    display(document.add("Paired differences: the model minus the baseline", table))

# %% [markdown]
# ## Reliability diagram
#
# Images are binned by confidence, and each point is one bin's accuracy. Below the diagonal, the model
# is overconfident. Equal-width bins would leave a small dataset with too few images in each, so under
# 1,000 images we use equal-count bins of at least 20.

# %% mystnb={"image": {"alt": "Accuracy against confidence with a confidence band, next to the diagonal of perfect calibration."}}
image_count = len(audit.predictions)
is_small = image_count < 1000
bin_count = min(config.bins, max(1, image_count // 20)) if is_small else config.bins
curves = analysis.compute_curves(audit.get_records(), bins=bin_count, adaptive=is_small)
figure = plot_curves(
    curves,
    hue="model",
    reference="x",
    reference_label="Perfect calibration",
    xlabel="Confidence (%)",
    ylabel="Accuracy (%)",
)
document.add("Reliability diagram, with pointwise 95% bands", figure)

# %% [markdown]
# ## OOD detection curves
#
# With `ood`, an image counts as out-of-distribution (OOD) if its maximum softmax probability (MSP) is
# below a threshold. The ROC curve sweeps that threshold, with OOD as the positive class.

# %% mystnb={"image": {"alt": "The ROC curve of OOD detection with a confidence band, next to the chance diagonal."}}
records = audit.get_records(with_outliers=True)
roc = analysis.compute_curves(records, "roc", resample_count=config.draws)
if not roc.empty:
    axes = {"xlabel": "False positive rate (%)", "ylabel": "True positive rate (%)"}
    figure = plot_curves(roc, hue="model", reference="chance", **axes)
    display(document.add("ROC curve of OOD detection", figure))

# %% [markdown]
# A precision-recall curve depends on which class is positive, and so does its chance level.

# %% mystnb={"image": {"alt": "Precision against recall for each positive class, with confidence bands and chance levels."}}
precision_recall = analysis.compute_curves(
    records, "precision_recall", positive=["ood", "ind"], resample_count=config.draws
)
if not precision_recall.empty:
    axes = {"xlabel": "Recall (%)", "ylabel": "Precision (%)"}
    figure = plot_curves(precision_recall, hue="model", col="positive", reference="chance", **axes)
    display(document.add("Precision-recall curves of OOD detection", figure))

# %% [markdown]
# ## The most confident mistakes
#
# Some of these are usually wrong labels. Images that are on the machine appear as pictures.

# %%
mistakes = audit.list_mistakes()
worst = mistakes.head(12)
heading = f"The {len(worst)} most confident of {len(mistakes):,} mistakes"
document.add(heading, show_mistakes(worst, audit.load_images(worst["id"])))

# %% [markdown]
# ## Among the study's models
#
# If the images are one of the study's datasets, by name or as an exact copy, its stored models are
# scored on the same images. The star marks the audited model.

# %%
peers = audit.load_peers()
if len(peers) > 1:
    estimates = analysis.compute_classification_metrics(
        peers, ["accuracy", "ece"], bins=config.bins
    )
    accuracy = estimates.query("metric == 'accuracy'").sort_values("value", ascending=False)
    audited = peers["model"].iloc[0]
    gaps = analysis.compute_differences(accuracy, "model == @audited")
    ranking = pd.concat([accuracy, estimates.query("metric == 'ece'")])
    display(document.add("Among the study's models", show_estimates(ranking)))
    display(document.add("Each model minus the audited one", show_estimates(gaps)))

# %% [markdown]
# The paper's own figures are comparable only on a whole dataset, so only then are they listed.

# %%
published = audit.load_published().pivot(index="model_label", columns="metric", values="published")
if not published.empty:
    published = published.sort_values("accuracy", ascending=False).rename_axis("Model")
    table = show_table(published.set_axis(["Accuracy (%)", "ECE (%)"], axis=1).map("{:.2f}".format))
    display(document.add("Published by the paper, under its preprocessing", table))

# %% [markdown]
# ## The report
#
# It holds every table and figure above, with small copies of any images shown.

# %%
if config.report_path:
    document.write(config.report_path)
