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
# # Does each claim hold?
#
# ## The verdicts
#
# This chapter computes no predictions. It judges the paper's 14 claims, in our wording, on whatever the
# other chapters have stored.

# %% tags=["parameters"]
draws = None  # bootstrap resamples
bins = 15  # of ECE

# %%
from IPython.display import Markdown

from paperlib import claims, report
from paperlib.config import InferenceConfig, load_config

config = load_config(InferenceConfig, globals(), scale="quick", compute=False)
verdicts = claims.judge_claims(config)
summary = claims.summarize_verdicts(verdicts)
report.show_verdicts(summary)

# %% tags=["headline", "hide-input"]
best = claims.select_best_evidence(summary)
counts = best["verdict"].value_counts()
is_decided = best["verdict"].isin(["supported", "contradicted"])
reproduced_count = (is_decided & (best["kind"] == "reproduced")).sum()
Markdown(
    f"**Of the {len(best)} claims, {counts.get('supported', 0)} are supported and "
    f"{counts.get('contradicted', 0)} contradicted by the closest available evidence, and "
    f"{reproduced_count or 'none'} of those verdicts come from the paper's own models and data.**"
)

# %% [markdown]
# ## Three kinds of evidence
#
# They are never pooled, and only the second is a reproduction.
#
# **The paper's tables** have no confidence intervals, so we derive them from the sizes of its test sets:
# Clopper-Pearson for accuracy, and Hanley and McNeil's formula for AUROC. They cannot be paired, which
# makes them wide. A published ECE or AUPR allows no interval at all.
#
# **A reproduction** is a run of this code with the paper's models, whole datasets, preprocessing and
# training recipe. Its differences are paired wherever both sides saw the same images.
#
# **Related experiments** may or may not carry over to the paper's setting. ConvNeXt-B is a proxy for BiT
# there, as a CNN pre-trained on ImageNet-21k. A proxy dataset is used only for a claim that no real
# dataset tests. [timm's published values](preprocessing.ipynb) for the paper's models come last. Runs of
# fewer than 60 epochs do not count towards claims 8 to 11, since they reward fast learners.
#
# ## The decision rule
#
# A claim is a set of comparisons. Each places an estimate in a region: above zero for *better*, or inside
# a margin for *comparable*.
#
# | A comparison | If its whole interval lies | The claim is then |
# |---|---|---|
# | holds | in the claimed region | **supported**, if all its comparisons hold |
# | fails | outside it | **contradicted**, if any one fails |
# | is undecided | on both sides | **inconclusive**, as it is if only some were run |
#
# Claims 3, 7 and 14 state only that something *can* happen. One example supports them, and none can
# contradict them.
#
# The margins are 1 point for clean accuracy and ECE, and 2 points for accuracy under shift and AUROC. The
# paper gives none. We fixed the margins before any run, and the criteria below afterwards.
#
# Intervals are Bonferroni-corrected for the number of comparisons of one claim on one body of evidence,
# so they are wider than those in the chapters. They cover the sampling of the test images, and not the
# randomness of training.

# %%
criteria = summary.drop_duplicates("claim").set_index("claim")[["text", "criterion", "source"]]
report.show_table(criteria.rename(columns=str.capitalize).rename_axis("Claim"), kind="prose")

# %% [markdown]
# ## The comparisons that we measured
#
# Each has its uncorrected 95% interval, as in the chapters, and the corrected one that decides its
# outcome. Change the query to see other rows.

# %%
is_measured = (verdicts["kind"] != "published") & ~verdicts["evidence"].str.contains("timm")
report.show_comparisons(verdicts[is_measured].query("claim <= 3"))

# %% [markdown]
# Claims 4 to 14:

# %% tags=["hide-output"]
report.show_comparisons(verdicts[is_measured].query("claim > 3"))

# %% [markdown]
# ## The comparisons of published values

# %% tags=["hide-output"]
report.show_comparisons(verdicts[~is_measured])

# %% [markdown]
# ## Run it yourself
#
# ```sh
# papermill notebooks/verdicts.py
# ```
