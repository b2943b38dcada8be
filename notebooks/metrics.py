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
# # ECE, AdaECE, AUROC and AUPR, by example
#
# Besides accuracy, the paper reports four numbers. **ECE** and **AdaECE** ask whether a model is correct as
# often as it claims: lower is better. **AUROC** and **AUPR** ask whether it is less confident about
# out-of-distribution (OOD) samples: higher is better. All four are in percent, and all start from the model's
# *confidence*, its maximum softmax probability.
#
# Every example on this page is synthetic, and says nothing about ViTs or CNNs. Each is computed by hand, and
# checked against the functions that score the real models.

# %% tags=["parameters"]
bins = 3  # of the worked example. The chapters use 15

# %%
import numpy as np
import pandas as pd

from paperlib import analysis, report, stats
from paperlib.config import InferenceConfig, load_config

config = load_config(InferenceConfig, globals(), scale="quick", compute=False)
correct = [0.3, 0.6, 0.7, 0.75, 0.8, 0.85, 0.88, 0.95, 0.99]
incorrect = [0.25, 0.45, 0.55, 0.91, 0.97]
confidence = np.array(correct + incorrect)
is_correct = np.arange(len(confidence)) < len(correct)

# %% [markdown]
# ## ECE
#
# A model is *calibrated* if 80% of the predictions that it makes with 80% confidence are correct, and likewise
# at every other level. One prediction cannot show that, so the *expected calibration error* sorts them into $M$
# bins of equal width:
#
# $$
# \text{ECE} = \sum_{m=1}^{M} \frac{n_m}{n} \, \left| a_m - c_m \right|
# $$
#
# Bin $m$ holds $n_m$ of the $n$ predictions, with accuracy $a_m$ and mean confidence $c_m$.


# %%
def summarize_bins(inner_edges):
    predictions = pd.DataFrame({"confidence": 100 * confidence, "accuracy": 100 * is_correct})
    groups = predictions.groupby(np.searchsorted(inner_edges, confidence))
    table = groups.mean().assign(n=groups.size())
    distances = (table["accuracy"] - table["confidence"]).abs()
    return table.assign(contribution=distances * table["n"] / len(confidence))


fractions = np.arange(1, config.bins) / config.bins
equal_width = summarize_bins(fractions)
ece = equal_width["contribution"].sum()
assert np.isclose(ece, stats.compute_ece(confidence, is_correct, config.bins))
report.show_table(equal_width, caption=f"One row for each bin. ECE is {ece:.2f}%.")

# %% [markdown]
# Calibrated does not mean accurate. A model that guesses among ten equally common classes, and always claims
# 10%, is perfectly calibrated.
#
# ## AdaECE
#
# A good classifier is usually confident, so most of its predictions fall in the last bin, where errors in
# opposite directions cancel. The *adaptive* ECE keeps the formula and moves the edges, so that each bin holds
# about $n / M$ predictions.

# %%
count = len(confidence)
equal_size = summarize_bins(np.interp(fractions * count, np.arange(count), np.sort(confidence)))
adaece = equal_size["contribution"].sum()
assert np.isclose(adaece, stats.compute_ece(confidence, is_correct, config.bins, adaptive=True))
report.show_table(equal_size, caption=f"One row for each bin. AdaECE is {adaece:.2f}%.")

# %% [markdown]
# A *reliability diagram* draws those rows. A bin below the diagonal is overconfident, and one above it is
# underconfident.

# %% mystnb={"image": {"alt": "Accuracy against mean confidence of the synthetic example's bins, with equal widths and with equal sizes, around the diagonal."}}
diagram = pd.concat([equal_width.assign(binning="ECE"), equal_size.assign(binning="AdaECE")])
report.plot_curves(
    diagram,
    x="confidence",
    y="accuracy",
    hue="binning",
    reference="confidence",
    reference_label="calibrated",
    xlabel="Mean confidence (%)",
    ylabel="Accuracy (%)",
)

# %% [markdown]
# If every bin errs in the same direction, the edges do not matter. Both metrics are then the distance between
# overall accuracy and mean confidence, which is why the paper often reports one value for both.
#
# ## The ECE noise floor
#
# By chance alone, a bin's accuracy misses its confidence a little, and the absolute value turns every miss into
# error. So even a perfectly calibrated model scores above zero, and more so on a small test set. Here is such a
# model, with confidences from 50% to 100% in 15 bins.

# %% mystnb={"image": {"alt": "The mean ECE of a perfectly calibrated synthetic model against the number of test images. It falls towards zero as the test set grows."}}
random = np.random.default_rng(0)
floors = []
for image_count in [100, 300, 1000, 3000, 10_000, 50_000]:
    levels = np.linspace(0.5, 1, image_count)
    errors = [stats.compute_ece(levels, random.random(image_count) < levels) for _ in range(40)]
    floors.append({"test_images": image_count, "ece": np.mean(errors)})
report.plot_curves(
    pd.DataFrame(floors), x="test_images", y="ece", log_x=True, ylabel="Mean ECE (%)"
)

# %% [markdown]
# An ECE near its floor is no evidence of miscalibration, and ECEs from test sets of different sizes cannot be
# compared directly.
#
# ## AUROC
#
# The simplest OOD detector flags every image whose confidence is below a threshold. With OOD samples as the
# *positive* class, the *true-positive rate*, or *recall*, is the fraction of them that it flags. The
# *false-positive rate* is the fraction of in-distribution images that it flags.
#
# The receiver operating characteristic (ROC) curve plots one rate against the other over all thresholds. The area
# under it is the probability that an OOD sample gets a lower confidence than an in-distribution image:
#
# $$
# \text{AUROC} = P(c_{\text{out}} < c_{\text{in}}) + \frac{1}{2} P(c_{\text{out}} = c_{\text{in}})
# $$

# %%
inliers = np.array([0.4, 0.55, 0.7, 0.78, 0.85, 0.9, 0.94, 0.98])
outliers = np.array([0.3, 0.48, 0.6, 0.82])
auroc = 100 * np.less.outer(outliers, inliers).mean()
assert np.isclose(auroc, stats.estimate_auroc(inliers, outliers).value)
print(f"AUROC {auroc:.2f}%. Chance level is 50%.")

# %% [markdown]
# ## AUPR
#
# *Precision* is the fraction of the flagged images that are positive. If the $k$th threshold has precision $P_k$
# and recall $R_k$, the area under the precision-recall curve, or *average precision*, is
#
# $$
# \text{AUPR} = \sum_{k} (R_k - R_{k-1}) \, P_k
# $$

# %%
is_outlier = np.isin(np.sort([*inliers, *outliers]), outliers)
precisions = np.cumsum(is_outlier) / np.arange(1, len(is_outlier) + 1)
aupr = 100 * precisions[is_outlier].mean()
assert np.isclose(aupr, stats.estimate_aupr(inliers, outliers).value)
print(f"AUPR {aupr:.2f}%. Chance level is the positive fraction, {is_outlier.mean():.2%}.")

# %% [markdown]
# ## Why AUPR can mislead
#
# Each of the ROC curve's two rates is taken within one class, whereas precision mixes the classes. If a fraction
# $s$ of the images is positive, and $F_k$ is the false-positive rate, then
#
# $$
# P_k = \frac{s \, R_k}{s \, R_k + (1 - s) \, F_k}
# $$
#
# So adding in-distribution images lowers the AUPR of finding OOD samples, although the detector is no worse. With
# the other positive class, the same change raises it.

# %%
records = pd.concat(
    analysis.create_record({"log_odds": values}, model="example", dataset=role, role=role)
    for role, values in {"clean": inliers, "ood": outliers}.items()
)
estimates = analysis.compute_ood_metrics(
    records, positive=["ood", "ind"], outlier_fraction=[1 / 2, 1 / 3, 1 / 6, 1 / 50]
)
report.show_estimates(
    estimates,
    index="outlier_fraction",
    columns=["metric", "positive"],
    caption="The same twelve confidences, weighted to four fractions of OOD samples.",
)

# %% [markdown]
# An AUPR can be read only next to its positive class and its chance level. That is the paper's point about
# [ImageNet-O](imagenet_o.ipynb). [Methods](../book/methods.md) covers ties, bin edges and confidence intervals,
# and the [background](../book/background.md) gives each metric's source.
