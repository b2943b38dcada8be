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
# # Where do OOD samples lie in embedding space?
#
# ## What the paper found
#
# Figure 1 of the paper shows ViT-L/16's embeddings of CIFAR-10 and of two out-of-distribution (OOD)
# datasets, CIFAR-100 and SVHN, before and after one epoch on CIFAR-10. At first the datasets lie close to
# the origin and cannot be told apart. After the epoch, Appendix C says:
#
# > all three datasets are now projected much further away from the 0, and the t-SNE plot shows the
# > SVHN dataset is clearly distinguishable
#
# It gives no numbers, does not name the layer, and leaves CNNs and CIFAR-100 to future work.

# %% tags=["parameters"]
model = "vit_l16"  # a name or a timm id, or several with commas between
dataset = "cifar10"  # or "cifar100"
last_epoch = 2  # 0 evaluates the pretrained checkpoint, and trains nothing
seed = 0
preprocessing = "paper"  # "paper" (standard), "native" or "both"
scale = None  # "paper" (default on a GPU), "quick" or "smoke"
precision = "auto"  # or "float32", "bfloat16", "float16"
compute = True  # False only reads stored records
recompute = False  # True evaluates the snapshots again
# The scale sets the rest, as for cifar_finetune.py.
lr = None
batch_size = None
train_images = None
images = None  # the most test images, or "all"
outlier_images = None
draws = None  # bootstrap resamples

# %%
import numpy as np
from IPython.display import Markdown, display

from paperlib import analysis, claims, jobs, report
from paperlib.config import SnapshotConfig, load_config

config = load_config(SnapshotConfig, globals())
jobs.run_jobs(jobs.plan_snapshots(config, experiment="embedding"))

# %% [markdown]
# ## What was run
#
# An *embedding* here is the vector that enters the final linear layer, and its norm is Euclidean. In a
# ViT that is the class token after the final LayerNorm, and in ConvNeXt the pooled features after its
# LayerNorm. A LayerNorm all but fixes the norm, so we also measure its input. In a ResNet or a BiT the
# embedding is the pooled features.

# %%
records = analysis.load_records(config, "embedding").query("not is_alias")
settings = ["lr", "seed", "batch_size", "optimizer", "weight_decay", "preprocessing"]
variant_counts = records.groupby(["model", "task", "train_images"])[settings].nunique().max()
varying = [name for name in settings if variant_counts[name] > 1]
records["run"] = report.get_labels(records, ["model", "task", "train_images", *varying])
report.show_provenance(records, by="dataset")

# %%
report.show_provenance(records, by="model")

# %% [markdown]
# ## Figure 1: norms and t-SNE
#
# The figure shows the run that `model` and `dataset` name with the most training images. By default that
# is the paper's ViT-L/16. Set `run` to any value of `records["run"]` to see another.

# %%
is_selected = records["model"].isin(config.model_names) & (records["task"] == config.task.name)
ordered = records.assign(is_selected=is_selected).sort_values(
    ["is_selected", "train_images"], ascending=False, kind="stable"
)
run = next(iter(ordered["run"]), "not run")
points = analysis.load_predictions(
    records.query("run == @run"), columns=["label", "norm", "x", "y"]
)
print(run)

# %% tags=["hide-input"] mystnb={"image": {"alt": "A row for each epoch, with histograms of the embedding norm of three datasets, their t-SNE projection, and the test set's classes in that projection."}}
styles = report.get_styles(points, "dataset")
mapping = config.catalog.tasks[points["task"][0]].mapping if len(points) else None
edges = np.histogram_bin_edges(points["norm"].astype(float), 40)
with report.use_book_style():
    figure, grid = report.create_figure(max(points["epoch"].nunique(), 1), 3, row_height=1.9)
    for (left, middle, right), (epoch, rows) in zip(grid, points.groupby("epoch"), strict=False):
        for label, own in rows.groupby("dataset_label", sort=False):
            percentages = 100 * np.histogram(own["norm"], edges)[0] / len(own)
            legend_text = f"{label}, n = {len(own):,}"
            left.stairs(percentages, edges, color=styles[label]["color"], label=legend_text)
        left.set(xlabel="Norm", ylabel=f"Epoch {epoch:g}\nImages (%)")
        shuffled = rows.sample(frac=1, random_state=0)  # so that no dataset hides another
        colors = [styles[label]["color"] for label in shuffled["dataset_label"]]
        dots = {"s": np.clip(4000 / len(rows), 0.3, 4), "linewidths": 0, "rasterized": True}
        middle.scatter(shuffled["x"], shuffled["y"], c=colors, **dots)
        inliers = rows.query("role == 'clean'")
        color = styles[inliers["dataset_label"].iloc[0]]["color"]
        right.scatter(inliers["x"], inliers["y"], color=color, alpha=0.3, **dots)
        if mapping:
            for index, center in inliers.groupby("label")[["x", "y"]].median().iterrows():
                right.text(*center, mapping.names[index], ha="center", va="center", size=8.5)
        middle.set(xticks=[], yticks=[])
        right.set(xticks=[], yticks=[], xlim=middle.get_xlim(), ylim=middle.get_ylim())
    titles = ["Embedding norm", "t-SNE of all three datasets", "The test set's classes in it"]
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
display(figure)

# %% [markdown]
# Each projection is a seeded t-SNE of the 50 leading principal components, with a perplexity of 30.
# Distances between its clusters mean little, and each epoch has a projection of its own. So the
# projections only illustrate. The next sections measure, in the original space.
#
# ## Do the norms grow?
#
# We divide the median norm after one epoch by that at epoch 0, on the same images. A factor of 1 is no
# change. A run on a subset has shorter epochs than the paper's 50,000 images, so it cannot rule out a
# growth that comes later. A model with no final LayerNorm has no marks on the right.

# %% mystnb={"image": {"alt": "The factor by which one epoch changes the median norm, for each run and dataset, after and before the final LayerNorm."}}
ratios = analysis.compute_embedding_metrics(
    records.query("epoch <= 1"), ["median_norm_ratio", "median_norm_before_ratio"]
)
growth = ratios.query("epoch == 1")
layers = {"median_norm_ratio": "Embedding", "median_norm_before_ratio": "Before the LayerNorm"}
figure = report.plot_intervals(
    growth.assign(layer=growth["metric"].map(layers)),
    y="run",
    hue="dataset",
    col="layer",
    sharex=True,
    xlabel="Median norm at epoch 1, as a multiple of that at epoch 0",
)
for axes in figure.axes if len(growth) else []:
    axes.axvline(1, color="0.4", linewidth=0.8)
display(figure)

# %% [markdown]
# ## The norm as an OOD score
#
# The AUROC takes a small norm as the sign of an OOD sample. Chance level is 50, and a lower value means
# that the OOD samples have the larger norms. No interval in this chapter is corrected for multiple
# comparisons, except those of the [verdict](#verdict).

# %%
norms = analysis.compute_embedding_metrics(
    records.query("run == @run"),
    ["median_norm", "auroc_norm", "median_norm_before", "auroc_norm_before"],
)
report.show_estimates(
    norms.sort_values("metric", ascending=False, kind="stable"),
    index=["metric", "dataset"],
    columns="epoch",
    caption=f"{run}. With 95% confidence intervals.",
)

# %% [markdown]
# ## Do the datasets separate?
#
# For each image we find the nearest other image among all three datasets, by Euclidean distance. The table
# gives how often that neighbour is from the image's own dataset. If the datasets were fully mixed, it
# would be the dataset's fraction of the images. The intervals treat the images as independent.

# %%
neighbours = analysis.compute_embedding_metrics(
    records.query("epoch <= 1"), ["same_set_neighbour", "same_class_neighbour"]
)
for name, group in neighbours.query("metric == 'same_set_neighbour'").groupby("task_label"):
    caption = f"Fine-tuned on {name}: nearest neighbour in the same dataset (%)."
    index = ["model", "train_images", *varying, "epoch"]
    display(report.show_estimates(group, index=index, columns="dataset", caption=caption))

# %% [markdown]
# Within the test set, the nearest neighbour shows how well the classes cluster.

# %%
report.show_estimates(
    neighbours.query("metric == 'same_class_neighbour' and role == 'clean'"),
    index="run",
    columns="epoch",
    caption="Nearest neighbour in the same class. Percent, with 95% confidence intervals.",
)

# %% [markdown]
# ## Verdict
#
# [One rule](verdicts.ipynb) judges each claim on each kind of evidence.

# %%
summary = claims.summarize_verdicts(claims.judge_claims(config, chapter="embeddings"))
report.show_verdicts(summary)

# %% tags=["headline", "hide-input"]
best = claims.select_best_evidence(summary).loc[13]
answer = {
    "supported": "Far from the origin, with SVHN apart after one epoch, as the paper found",
    "contradicted": "Not where the paper puts them",
    "inconclusive": "Our runs do not decide whether they move as the paper found",
}.get(best["verdict"], "No stored run tests the paper's claim")
shown = neighbours.query("run == @run and role == 'ood' and epoch == 0")
shown = shown.query("metric == 'same_set_neighbour'")
headline = f"**{answer}**"
if len(growth) and len(shown):
    far_ood = shown.iloc[-1]
    headline += (
        f": {far_ood['value']:.0f}% of {far_ood['dataset_label']} images have their nearest "
        f"neighbour in their own dataset before any fine-tuning, and across all runs, datasets and "
        f"layers one epoch multiplies the median norm by {growth['value'].min():.2f} to "
        f"{growth['value'].max():.2f}"
    )
Markdown(f"{headline}.")

# %% [markdown]
# ## Run it yourself
#
# This uses the snapshots of your own fine-tuning run, or else replays its first two epochs.
# [Fine-tuning](../book/finetuning.md#snapshots) covers the parameters.
#
# ```sh
# papermill notebooks/embeddings.py -p model vit_l16
# ```
#
# This looks at a CNN that is fine-tuned on CIFAR-100:
#
# ```sh
# papermill notebooks/embeddings.py -p model convnext_b -p dataset cifar100
# ```
