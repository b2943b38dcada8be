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
# # How much of the paper is reproduced?
#
# ## Cells of each table
#
# A *cell* is one measurement in the paper's Tables 1 to 5. It counts as reproduced only if this code ran
# the paper's model on the whole dataset, with the paper's preprocessing and training recipe.

# %% tags=["parameters"]
draws = None  # bootstrap resamples

# %%
import numpy as np
import pandas as pd
from IPython.display import Markdown

from paperlib import analysis, report
from paperlib.config import InferenceConfig, load_config

config = load_config(InferenceConfig, globals(), scale="quick", compute=False)
cells = analysis.compute_scorecard(config)

# %% [markdown]
# A cell that is not reproduced lacks its *weights* if no model of its family has been run at all, and
# otherwise its *data* if its dataset has never been read. The rest lack only *GPU time*.

# %%
experiments = ["imagenet", "finetune", "snapshot"]
records = pd.concat([analysis.load_records(config, name) for name in experiments])
cells["status"] = np.select(
    [
        cells["is_reproduced"],
        ~cells["family"].isin(records["family"]),
        ~cells["dataset"].isin(records["dataset"]),
    ],
    ["Reproduced", "Lack weights", "Lack data"],
    "Lack GPU time",
)
cells["agrees"] = cells["is_reproduced"] & cells["contains_published"]

# %%
counts = pd.crosstab(cells["table"], cells["status"])
counts.insert(0, "Cells", counts.sum(axis="columns"))
counts["Interval contains the published value"] = cells.groupby("table")["agrees"].sum()
counts.loc["All"] = counts.sum()
order = ["Cells", "Reproduced", counts.columns[-1], "Lack weights", "Lack data", "Lack GPU time"]
report.show_table(
    counts.reindex(columns=order, fill_value=0).rename_axis(index="Table", columns=None),
    kind="prose",
)

# %% tags=["headline", "hide-input"]
Markdown(
    f"**{cells['is_reproduced'].sum()} of the paper's {len(cells)} published measurements are "
    f"reproduced, and {cells['agrees'].sum()} of those have the published value inside their 95% "
    "confidence interval.**"
)

# %% [markdown]
# ## The reproduced cells
#
# The intervals cover the sampling of the test images. They do not cover the randomness of training, which
# also separates our fine-tuned models from the paper's. Where both used the same weights and images, the
# two values should agree much more closely than the interval suggests.

# %%
reproduced = cells.query("is_reproduced")
keys = ["table", "model", "dataset", "epoch", "positive", "outlier_fraction", "metric"]
report.show_published(reproduced, index=keys)

# %% [markdown]
# ## Cells that miss the published value
#
# One agreement is no independent check: the label mapping behind Table 3's epoch 0 was
# [fitted to the published accuracy](../book/departures.md#label-mapping-and-other-choices-in-appendix-c) on a
# tenth of the CIFAR-10 test images. No other choice was tuned to a published value.

# %%
misses = reproduced.query("not agrees")
report.show_published(misses, index=keys) if len(misses) else Markdown("No cell misses.")

# %% [markdown]
# ## Commands for the remaining cells
#
# The BiT, IG and SWSL checkpoints are public, and so are all the datasets but ImageNet itself, which needs
# [registration](../book/datasets.md#imagenet). `paperlib plan` estimates the downloads and the GPU time,
# and [one command](../book/reproduce.md) runs everything. For one table:
#
# | Table | Command |
# |---|---|
# | 1 | `papermill notebooks/imagenet_shift.py -f params/paper.yml -p model all` |
# | 2 | `papermill notebooks/imagenet_o.py -f params/paper.yml -p model all` |
# | 3 | `papermill notebooks/finetune_dynamics.py -f params/paper.yml -p model bit_r101x3,vit_l16` |
# | 4 | `papermill notebooks/cifar_finetune.py -f params/paper.yml -p model all` |
# | 5 | the same, with `-p dataset cifar100` |
#
# ## The paper's tables, row by row
#
# Each published value stands next to the reproduced one, or "not run".
#
# ### Table 1: accuracy and calibration under distribution shift

# %% tags=["hide-output"]
cells.loc[~cells["is_reproduced"], ["value", "n"]] = np.nan
report.show_estimates(cells.query("table == 1"), index=["model", "dataset"])

# %% [markdown]
# ### Table 2: OOD detection on ImageNet-O

# %% tags=["hide-output"]
report.show_estimates(
    cells.query("table == 2"), index=["model", "positive"], columns=["outlier_fraction", "metric"]
)

# %% [markdown]
# ### Table 3: the first epochs of fine-tuning

# %% tags=["hide-output"]
report.show_estimates(cells.query("table == 3"), index=["model", "dataset", "epoch"])

# %% [markdown]
# ### Table 4: fine-tuning on CIFAR-10

# %% tags=["hide-output"]
report.show_published(cells.query("table == 4"))

# %% [markdown]
# ### Table 5: fine-tuning on CIFAR-100

# %% tags=["hide-output"]
report.show_published(cells.query("table == 5"))
