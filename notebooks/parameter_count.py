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
# # Is a larger model more robust?
#
# ## What the paper found
#
# To compare two architectures one has to select a model of each, and earlier work selected models with
# about as many parameters. The paper pairs them by clean accuracy instead. Appendix D argues:
#
# > although assuming the number of parameters of a model to be a proxy of its capacity is a crude
# > but often convenient approximation, it can be misleading.
#
# It gives one example and no statistic. Its Tables 1 and 2 allow a test: a good basis for pairing
# should rank the models in about the order of their robustness.

# %% tags=["parameters"]
model = "vit_b16"  # names, timm or transformers ids, or checkpoint files; or "all"
bins = 15  # of ECE
scale = None  # "paper" (default on a GPU), "quick" or "smoke"
images = None  # the most images of each dataset, or "all"
draws = None  # bootstrap resamples
precision = "auto"  # or "float32", "bfloat16", "float16"
compute = True  # False only reads stored records
recompute = False  # True counts parameters and multiply-adds again; records are kept

# %%
import pandas as pd
from IPython.display import Markdown

from paperlib import analysis, claims, jobs, report
from paperlib.config import InferenceConfig, load_config

config = load_config(InferenceConfig, globals(), recompute=False)
jobs.run_jobs(jobs.plan_inference(config, roles=["clean", "shift", "ood"]))
if load_config(InferenceConfig, globals()).recompute:
    jobs.recount_model_sizes()

# %% [markdown]
# ## Parameters, FLOPs and clean accuracy as predictors
#
# We try three bases. Each architecture is traced on one image of 224 pixels a side. Its parameters
# include the 1,000-class head. Its multiply-adds, half its FLOPs, are those of convolutions and matrix
# products, including attention.

# %% mystnb={"image": {"alt": "Published accuracy on ImageNet-R and ImageNet-A and AUROC on ImageNet-O for 17 models, against their parameter count."}}
published = analysis.load_published(table=[1, 2]).query(
    "metric in ['accuracy', 'ece'] or (metric == 'auroc' and positive == 'ood' and outlier_fraction < 0.5)"
)
points = published.query("role != 'clean' and metric != 'ece'")
report.plot_scatter(
    points.assign(millions=points["parameters"] / 1e6),
    x="millions",
    y="published",
    hue="family",
    col=["dataset", "metric"],
    log_x=True,
    xlabel="Parameters (millions)",
    ylabel="Published value (%)",
)

# %% [markdown]
# Spearman's rank correlation is 1 if two rankings agree, 0 if they are unrelated, and $-1$ if one
# reverses the other. A lower ECE is better, so a useful predictor of it has a negative sign.

# %%
predictors = ["parameters", "multiply_adds", "clean_accuracy"]
correlations = analysis.compute_rank_correlations(published, predictors, column="published")
report.show_estimates(
    correlations,
    index=["dataset", "metric"],
    columns="against",
    caption="Rank correlations of the published values, with 95% confidence intervals. n counts models.",
)

# %% [markdown]
# A family shares its design and its training data, which leaves size as the main difference between its
# members. So size should predict better within one.

# %%
within = analysis.compute_rank_correlations(
    published, "parameters", by_family=True, column="published"
)
report.show_estimates(
    within,
    index=["dataset", "metric"],
    columns="family",
    caption="Rank correlations with parameter count within each family of four or more models.",
)

# %% [markdown]
# **These models are not a random sample.** They are the checkpoints that a few laboratories released,
# and relatives resemble each other. The intervals (Bonett and Wright, 2000) treat them as independent,
# ignore the noise in each score, and are not corrected for multiple comparisons. Clean accuracy also has
# an advantage: it is measured on the trained model, and so reflects the training data.
#
# ## The same test on our runs
#
# These are the records of the [shift chapter](imagenet_shift.ipynb#what-was-run) under standard
# preprocessing, and are never pooled with the published values. A few models give very wide intervals,
# and size is confounded with data: the added ResNets are small, and saw ImageNet-1K alone.

# %%
records = analysis.load_records(config, "imagenet", modes=["paper"])
records = analysis.drop_superseded_proxies(records.query("role != 'extra'"))
estimates = pd.concat(
    [
        analysis.compute_classification_metrics(records, ["accuracy", "ece"], bins=config.bins),
        analysis.compute_ood_metrics(records, "auroc"),
    ]
)
report.show_estimates(
    analysis.compute_rank_correlations(estimates, predictors),
    index=["dataset", "metric"],
    columns="against",
    caption="Rank correlations of the measured values. n counts models.",
)

# %% [markdown]
# ## More parameters, less computation
#
# The paper's example is the ViT with patches of 32 pixels instead of 16. Both sizes of it "contain
# almost 2 million parameters more", it says, "yet they always dramatically underperform". A larger patch
# needs a larger first layer, which adds parameters. It also gives a quarter as many tokens, and every
# later layer works once for each token.

# %%
sizes = analysis.load_model_sizes().set_index("model_label").rename_axis("Model")
table = pd.DataFrame(
    {
        "Parameters (millions)": sizes["parameters"] / 1e6,
        "Multiply-adds (billions)": sizes["multiply_adds"] / 1e9,
        "Published parameters (millions)": sizes["published_millions"],
    }
)
report.show_table(table.loc[["ViT-B/16", "ViT-B/32", "ViT-L/16", "ViT-L/32"]], kind="prose")

# %% [markdown]
# Table 1 truncates each parameter count to whole millions. Of its 17 counts, these differ from ours by
# more than that:

# %%
errors = table["Parameters (millions)"] - table["Published parameters (millions)"]
report.show_table(table[errors.abs() >= 1], kind="prose")

# %% [markdown]
# ## Verdict
#
# [One rule](verdicts.ipynb) judges each claim on each kind of evidence.

# %%
summary = claims.summarize_verdicts(claims.judge_claims(config, chapter="parameter_count"))
report.show_verdicts(summary)

# %% tags=["headline", "hide-input"]
tests = correlations.query("metric != 'ece'")
counts = (tests["low"] > 0).groupby(tests["against"]).sum()
is_misleading = claims.select_best_evidence(summary)["verdict"][7] == "supported"
Markdown(
    f"**{'Not reliably' if is_misleading else 'The runs do not decide'}:** across the paper's 17 "
    f"models, parameter count predicts robustness significantly on {counts['parameters']} of "
    f"{tests['dataset'].nunique()} datasets, and clean accuracy on {counts['clean_accuracy']}."
)

# %% [markdown]
# ## Run it yourself
#
# This counts every architecture again, which needs neither weights nor images:
#
# ```sh
# papermill notebooks/parameter_count.py -p recompute true
# ```
#
# Evaluating all models on all images needs a GPU:
#
# ```sh
# papermill notebooks/parameter_count.py -f params/paper.yml -p model all
# ```
