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
# # Is OOD detection on ImageNet-O hard, or is AUPR misleading?
#
# ## What the paper found about OOD detection
#
# An *out-of-distribution* (OOD) sample belongs to none of a classifier's classes, so the classifier should
# be less confident about it than about an in-distribution image. ImageNet-O has 2,000 OOD samples, to be
# told from 10,000 ImageNet images by confidence alone. Earlier work reported a low area under the
# precision-recall curve (AUPR), and called the dataset very hard.
#
# The paper objects that AUPR depends on two arbitrary choices: which class counts as positive, and the
# fraction of OOD samples. The area under the ROC curve (AUROC) depends on neither. From section 4.1:
#
# > ImageNet-O is evidently not as hard to distinguish from ImageNet as it is believed to be
#
# It also finds BiT close to ViT-B/16 at equal clean accuracy, and the CNNs that do best under shift behind
# ViT-L/16. The [scorecard](scorecard.ipynb) has its whole Table 2.
#
# ## What was run

# %% tags=["parameters"]
model = "vit_b16"  # names, timm or transformers ids, or checkpoint files; or "all"
preprocessing = "paper"  # "paper" (standard), "native" or "both"
ood = "none"  # a directory of your own OOD images
scale = None  # "paper" (default on a GPU), "quick" or "smoke"
images = None  # the most images of each dataset, or "all"
draws = None  # bootstrap resamples
precision = "auto"  # or "float32", "bfloat16", "float16"
compute = True  # False only reads stored records
recompute = False  # True replaces your stored records

# %%
import numpy as np
from IPython.display import Markdown

from paperlib import analysis, claims, jobs, report
from paperlib.config import InferenceConfig, load_config

config = load_config(InferenceConfig, globals())
jobs.run_jobs(jobs.plan_inference(config, roles=["clean", "ood"]))

# %% [markdown]
# For ImageNet-O, both sides are scored in its 200 classes, as its authors do. Where it has not been run, a
# *proxy dataset* takes its place, with all 1,000 classes. A proxy's numbers cannot be compared with the paper's.

# %%
records = analysis.drop_superseded_proxies(
    analysis.load_records(config, "imagenet").query("role in ['clean', 'ood']")
)
report.show_provenance(records, by="dataset")

# %%
report.show_provenance(records, by="model")

# %% [markdown]
# ## AUPR by positive class
#
# The OOD score is the maximum softmax probability (MSP). We rank images by its log-odds, which has the same
# order without ties at 1. Try `"max_logit"`, `"energy"` or `"entropy"` here.

# %%
score = "msp"
standard = records.query("preprocessing == 'paper'")
scores = analysis.load_ood_scores(records, score=score)
keys = ["model", "dataset", "preprocessing"]
case = scores[(scores[keys] == scores[keys].iloc[0]).all(axis="columns")]
case.groupby("is_outlier")["ood_score"].describe()[["count", "mean", "std"]]

# %% [markdown]
# Here is AUPR for that first model, with scikit-learn. Weights bring the OOD samples to a sixth of the
# images, as in ImageNet-O. Changing the positive class flips both the labels and the scores.

# %%
from sklearn.metrics import average_precision_score

is_outlier, values = case["is_outlier"].to_numpy(), case["ood_score"].to_numpy()
weights = np.where(is_outlier, (1 / 6) / is_outlier.sum(), (5 / 6) / (~is_outlier).sum())
by_hand = {
    "ood": 100 * average_precision_score(is_outlier, -values, sample_weight=weights),
    "ind": 100 * average_precision_score(~is_outlier, values, sample_weight=weights),
}
print({positive: round(float(aupr), 2) for positive, aupr in by_hand.items()})

# %% [markdown]
# The same detector gets two very different values. The library computes both for every model, at the
# paper's two balances, 5:1 and 1:1, with 95% confidence intervals.

# %%
estimates = analysis.compute_ood_metrics(
    records,
    ["auroc", "aupr"],
    score=score,
    positive=["ood", "ind"],
    outlier_fraction=[1 / 6, 1 / 2],
)
expected = estimates.query("metric == 'aupr' and outlier_fraction < 0.5").head(2)
assert np.allclose(expected["value"], expected["positive"].map(by_hand))

report.show_estimates(
    estimates.query("metric == 'aupr' and preprocessing == 'paper'"),
    index=["dataset", "model"],
    columns=["positive", "outlier_fraction"],
    caption="AUPR in percent, under standard preprocessing. ImageNet-O's authors report the first column.",
)

# %% [markdown]
# ## AUPR by fraction of OOD samples
#
# The scores stay fixed, and only the weights change. Each AUPR follows its chance level, which is the
# fraction of the positive class.

# %% mystnb={"image": {"alt": "AUPR against the fraction of OOD samples for each model, with the chance level, for both choices of the positive class."}}
shown = standard[standard["model"].isin(standard["model"].unique()[:5])]
fractions = [0.02, 0.1, 1 / 6, 0.3, 0.5, 0.7, 0.85, 0.95]
curves = analysis.compute_ood_metrics(
    shown, "aupr", score=score, positive=["ood", "ind"], outlier_fraction=fractions
)
report.plot_curves(
    curves, x="outlier_fraction", hue="model", row="dataset", col="positive", reference="chance"
)

# %% [markdown]
# The paper balances the classes by repeating each OOD sample, which equals weighting it. Its footnote 4 says
# that dropping in-distribution images at random gives the same AUPR on average. This is the difference
# between the two. The images stay fixed, so its interval and n are over subsamples.

# %%
report.show_estimates(
    analysis.compute_ood_metrics(
        shown, "aupr_subsampled_minus_repeated", score=score, positive=["ood", "ind"]
    ),
    index=["dataset", "model"],
    columns="positive",
    caption="Balanced AUPR by subsampling minus that by weighting, in percentage points.",
)

# %% [markdown]
# ## AUROC, and the ROC curve
#
# AUROC is the same in all four settings, and its chance level is always 50%.

# %%
aurocs = estimates.query("metric == 'auroc' and positive == 'ood' and outlier_fraction < 0.5")
report.show_estimates(
    aurocs, index=["dataset", "model"], columns="preprocessing", caption="AUROC in percent."
)

# %% mystnb={"image": {"alt": "ROC curve of each model with OOD samples as the positive class, above the diagonal of chance."}}
report.plot_curves(
    analysis.compute_curves(shown, "roc", score=score),
    hue="model",
    col="dataset",
    reference="chance",
    xlabel="False-positive rate (%)",
    ylabel="True-positive rate (%)",
)

# %% [markdown]
# ## Paired differences between CNNs and ViTs
#
# Right of zero, the CNN is the better OOD detector. These intervals are not corrected for multiple
# comparisons, whereas those of the verdict are.

# %% mystnb={"image": {"alt": "Paired differences in AUROC between each CNN and each ViT under both preprocessings, with intervals."}}
differences = analysis.compute_differences(aurocs, baseline="family == 'ViT'")
report.plot_intervals(differences, y=["model", "baseline"], hue="preprocessing", row="dataset")

# %% [markdown]
# ## Verdict
#
# [One rule](verdicts.ipynb) judges each claim on each kind of evidence.

# %%
summary = claims.summarize_verdicts(claims.judge_claims(config, chapter="imagenet_o"))
report.show_verdicts(summary)

# %% tags=["headline", "hide-input"]
first, second = expected.itertuples()
is_supported = claims.select_best_evidence(summary)["verdict"][4] == "supported"
Markdown(
    f"**{'AUPR is misleading' if is_supported else 'The runs do not decide'}:** on {first.dataset_label} "
    f"({'a proxy for ImageNet-O, ' if first.status == 'proxy' else ''}n = {first.n:,}), the same "
    f"{first.model_label} scores {report.format_estimate(first)} with OOD samples as the positive class, and "
    f"{report.format_estimate(second)} with in-distribution images."
)

# %% [markdown]
# ## Run it yourself
#
# This runs one model on the datasets that it finds, and says where to get the others. Add
# `-p ood path/to/directory` for your own OOD images.
#
# ```sh
# papermill notebooks/imagenet_o.py -p model vit_b16
# ```
#
# All of Table 2 needs a GPU. [Running the chapters](../book/running.md) lists the parameters.
#
# ```sh
# papermill notebooks/imagenet_o.py -f params/paper.yml -p model all
# ```
