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
# # Does one fine-tuning recipe close the gap on CIFAR?
#
# ## What the paper found
#
# ViT and BiT each come with a fine-tuning recipe, so a difference between them may be due to the
# recipe. The paper gives both the same one: 60 epochs of SGD on CIFAR images enlarged to 224 pixels,
# with flips, no Mixup and no weight decay. It concludes in section 5:
#
# > the performance gap between the two on CIFAR-10 is negligible, while it widens on CIFAR-100.
#
# Each model is tested on clean images, on corrupted ones (CIFAR-C), and on out-of-distribution (OOD)
# detection against the other CIFAR dataset and against house numbers (SVHN).

# %% tags=["parameters"]
model = (
    "vit_b16"  # names, timm or transformers ids, or checkpoint files; or "all" for the paper's 12
)
dataset = "cifar10"  # "cifar100", or a directory of your own class directories
outliers = None  # with your own dataset: a directory of OOD images
seed = 0  # or several, as in "0,1,2"
preprocessing = "paper"  # "paper" (standard), "native" or "both"
optimizer = None  # "sgd", as in the paper, or "adamw"
weight_decay = None  # 0 in the paper
bins = 15  # of ECE and AdaECE
scale = None  # "paper" (default on a GPU), "quick" or "smoke"
precision = "auto"  # or "float32", "bfloat16", "float16"
compute = True  # False only reads stored runs
recompute = False  # True trains your stored runs again
# The scale sets the rest, through params/finetune/.
lr = None  # a number, "published", "both", or "pick" to select on held-out training images
epochs = None
batch_size = None
train_images = None  # each count is a maximum, or "all"
images = None  # of the test set
outlier_images = None
corrupted_images = None  # of each corruption-severity pair
corruptions = None  # "official", "regenerated" or "none"
snapshot_steps = None  # keeps the weights after these steps of the first epoch, as in "5,10,25"
draws = None  # bootstrap resamples

# %%
import ast

import pandas as pd
from IPython.display import Markdown, display

from paperlib import analysis, claims, jobs, paths, report
from paperlib.config import FinetuneConfig, load_config

config = load_config(FinetuneConfig, globals())
jobs.run_jobs(jobs.plan_finetuning(config))

# %% [markdown]
# The paper's 12 checkpoints were all pre-trained on ImageNet-21k. Those marked *21k* stopped there, and
# the others were then trained on ImageNet-1K. Here are its published values minus those of ViT-B/16,
# with one panel for each training set. It has one seed and no confidence intervals.

# %% mystnb={"image": {"alt": "Published differences from ViT-B/16 in clean accuracy, corrupted accuracy and AUROC, for 11 checkpoints on CIFAR-10 and CIFAR-100."}}
published = analysis.load_published([4, 5]).query("metric in ['accuracy', 'auroc']")
vit = published.query("model == 'vit_b16'")[["task", "dataset", "published"]]
gaps = published.query("model != 'vit_b16'").merge(vit, on=["task", "dataset"])
gaps = gaps.assign(value=gaps["published_x"] - gaps["published_y"], baseline="vit_b16")
gaps["test"] = gaps["role"].map({"clean": "clean", "shift": "corrupted", "ood": "other CIFAR"})
gaps["test"] = gaps["test"].mask(gaps["dataset"] == "svhn", "SVHN")
figure = report.plot_heatmap(gaps, x=["metric", "test"], y="model", col="task")
figure.suptitle("Published value minus ViT-B/16's (percentage points)", fontsize="medium")
display(figure)

# %% [markdown]
# ## What was run
#
# The parameters choose which runs are trained. The chapter then shows every stored run. Runs are
# comparable only if they share a *recipe*: the training set, the number of epochs and so on. We name
# each recipe by the settings that vary, and each run by its model and learning rate.

# %%
stored = analysis.load_records(config, "finetune")
stored = stored[stored["preprocessing"].isin(stored.query("not is_alias")["preprocessing"])]
settings = ["batch_size", "optimizer", "weight_decay", "preprocessing"]
varying = [name for name in settings if stored[name].nunique() > 1]
stored["recipe"] = report.get_labels(stored, ["task", "epochs", "train_images", *varying])
stored["run"] = report.get_labels(stored, ["model", "lr"])

all_seeds = stored.query("held_out == 0")
first_seed = all_seeds.groupby(["recipe", "run"])["seed"].transform("min")
records = all_seeds[all_seeds["seed"] == first_seed]
report.show_provenance(records, by="dataset")

# %%
report.show_provenance(records, by="model")

# %% [markdown]
# ## The training step
#
# This is the source of the function that trains every model here. A batch that does not fit in memory
# is split into micro-batches, whose gradients add up to the batch's. The
# [methods](../book/methods.md#fine-tuning) list each choice that the paper leaves open.

# %%
source = (paths.PACKAGE / "compute" / "training.py").read_text()
functions = {getattr(node, "name", None): node for node in ast.parse(source).body}
Markdown(f"```python\n{ast.get_source_segment(source, functions['run_training_step'])}\n```")

# %% [markdown]
# ## Accuracy and calibration
#
# A corrupted dataset has a record for each corruption-severity pair. Each metric is computed within a
# pair, and then averaged. The ECE *noise floor* is what a perfectly calibrated model would score on as
# many images, which is a lot for a few hundred. The paper's recipe has 60 epochs on 50,000 images. A
# shorter one favours models that adapt quickly, and is no verdict on architectures.

# %%
by_pair = analysis.compute_classification_metrics(
    records, ["accuracy", "ece", "adaece", "ece_floor"], bins=config.bins
)
estimates = analysis.average_estimates(by_pair, over=["corruption", "severity"])
for name, group in estimates.groupby("recipe", sort=False):
    caption = f"{name}. Percent, with 95% confidence intervals over test images."
    display(report.show_estimates(group, index=["run", "dataset"], caption=caption))

# %% [markdown]
# ## Paired differences from ViT-B/16
#
# Both sides of a difference share the recipe, the seed and the test images. The baseline is ViT-B/16 at
# its default learning rate, or at the nearest that is stored. On your own dataset it is the first model
# that you name. These intervals are not corrected for multiple comparisons, whereas those of the
# [verdict](#verdict) are.

# %%
differences = analysis.compute_differences(estimates, baseline="is_baseline")
for name, group in differences.query("metric != 'adaece'").groupby("recipe", sort=False):
    caption = f"{name}. Each run minus the baseline, in points, with 95% confidence intervals."
    columns = ["dataset", "metric"]
    display(report.show_estimates(group, index="run", columns=columns, caption=caption))

# %% [markdown]
# The figures below show one recipe: of those for the selected `dataset`, the longest that has a
# comparison. Set `recipe` to any value of `records["recipe"]` to see another.

# %%
candidates = pd.concat([differences, estimates])
candidates = pd.concat([candidates[candidates["task"] == config.task.name], candidates])
recipe = next(iter(candidates["recipe"]), "not run")
print(recipe)

# %% mystnb={"image": {"alt": "Paired differences from the baseline in accuracy and ECE on clean and corrupted images, with intervals."}}
report.plot_intervals(
    differences.query("recipe == @recipe and metric != 'adaece'"),
    y="run",
    row="dataset",
    xlabel="Run minus baseline (percentage points)",
)

# %% [markdown]
# Right of zero, a run is more accurate (left) or worse calibrated (right) than the baseline.
#
# ## Training curves
#
# A loss that is still falling at the right edge marks a model that the recipe stopped early. Its
# results say more about its speed of learning than about where it would end.

# %% mystnb={"image": {"alt": "Training loss against epoch, with a line for each run."}}
history = analysis.load_training_history(records.query("recipe == @recipe"))
history["window"] = 40 * (history["step"] - 1) // history["step"].max()
smoothed = history.groupby(["model", "model_label", "family", "lr", "window"], sort=False)
report.plot_curves(
    smoothed[["epoch", "loss"]].mean().reset_index(),
    x="epoch",
    y="loss",
    hue="family",
    style="lr",
    col="model",
    ylabel="Training loss (nats)",
)

# %% [markdown]
# ## Corruption robustness
#
# A trustworthy model may lose accuracy as the severity grows, but its confidence should fall with it,
# which keeps its ECE flat. An undertrained model is underconfident, and its ECE can even fall, as its
# accuracy drops towards its confidence. The figures show the six runs with the highest accuracy
# under corruption.

# %% mystnb={"image": {"alt": "Accuracy and ECE against the severity of corruption, with intervals and a line for each run."}}
corrupted = by_pair.query("recipe == @recipe and role == 'shift' and metric in ['accuracy', 'ece']")
ranking = corrupted.query("metric == 'accuracy'").groupby("run")["value"].mean()
leading = corrupted[corrupted["run"].isin(ranking.nlargest(6).index)]
by_severity = analysis.average_estimates(leading, over="corruption")
report.plot_curves(by_severity, x="severity", hue="run", row="dataset", col="metric", sharey=False)

# %% mystnb={"image": {"alt": "Heat map of a metric, with a column for each run and a row for each corruption."}}
by_corruption = analysis.average_estimates(leading, over="severity")
for _, group in by_corruption.groupby(["dataset", "metric"], sort=False):
    display(report.plot_heatmap(group, x="run", y="corruption", col="dataset"))

# %% [markdown]
# ## OOD detection
#
# The other CIFAR dataset looks like the training images but has other classes, which makes it hard to
# detect. The paper names no OOD score, so we use the maximum softmax probability (MSP). OOD samples are
# the positive class. AUPR is weighted to the sizes of the complete datasets, so its chance level is 50
# against the other CIFAR dataset and 72 against SVHN. The n counts inliers and outliers.

# %%
detection = analysis.compute_ood_metrics(records, ["auroc", "aupr"], score=["msp", "entropy"])
for name, group in detection.groupby("recipe", sort=False):
    columns = ["score", "metric"]
    display(report.show_estimates(group, index=["run", "dataset"], columns=columns, caption=name))

# %%
ood_differences = analysis.compute_differences(detection.query("score == 'msp'"), "is_baseline")
for name, group in ood_differences.groupby("recipe", sort=False):
    caption = f"{name}. Each run minus the baseline, with MSP as the score."
    columns = ["dataset", "metric"]
    display(report.show_estimates(group, index="run", columns=columns, caption=caption))

# %% [markdown]
# AUROC measures how far the OOD samples' scores lie to the left of the test images' scores. A log-odds
# of 0 is a confidence of 50%. At most six runs are drawn.

# %% mystnb={"image": {"alt": "Histograms of the top class's log-odds on the test set and on each OOD dataset, with a panel for each run."}}
tested = records.query("recipe == @recipe and role in ['clean', 'ood']")
tested = tested[tested["run"].isin(tested["run"].unique()[:6])]
scores = analysis.load_predictions(tested, columns=["log_odds"])
report.plot_histograms(
    scores, x="log_odds", hue="dataset", col="run", col_wrap=2, xlabel="Log-odds of the top class"
)

# %% [markdown]
# ## Do feature-based OOD scores change the ranking?
#
# MSP sees only the logits. Two other scores use the embedding that enters the classifier. *Mahalanobis*
# is the distance to the nearest class mean, and *kNN* the distance to the 50th nearest training image.
# Both are fitted on training images, and never on the images that they score. A difference that changes
# its sign from one score to another is a property of the score, and not of the architecture.

# %%
by_score = analysis.compute_ood_metrics(records, "auroc", score=["msp", "mahalanobis", "knn"])
by_score = by_score[by_score.groupby(["recipe", "run"])["score"].transform("nunique") > 1]
score_differences = analysis.compute_differences(by_score, baseline="is_baseline")
tables = {"AUROC (%)": by_score, "AUROC minus the baseline's (points)": score_differences}
for title, frame in tables.items():
    for name, group in frame.groupby("recipe", sort=False):
        caption = f"{name}. {title}, with 95% confidence intervals."
        index = ["run", "dataset"]
        display(report.show_estimates(group, index=index, columns="score", caption=caption))

# %% tags=["hide-input"]
cnns = score_differences.query("family != 'ViT'")
winners = cnns.fillna({"better": "neither"}).groupby(["recipe", "run", "dataset"])["better"]
reversal_count = sum({"candidate", "baseline"} <= set(sides) for _, sides in winners)
finding = "**Not run:** no stored CNN and ViT that share a recipe have feature-based scores."
if len(cnns):
    finding = (
        f"The score changes the outcome of {(winners.nunique() > 1).sum()} of the {len(winners)} "
        f"comparisons with the baseline, and in {reversal_count} it reverses a significant "
        "difference (not corrected for multiple comparisons)."
    )
Markdown(finding)

# %% [markdown]
# Every new run stores both scores, so this command adds a pair:
#
# ```sh
# papermill notebooks/cifar_finetune.py -p model vit_b16,convnext_b -p recompute true
# ```
#
# ## Variation between seeds
#
# Every interval above is over test images, for one trained model. A seed changes the new head, the order
# of the images and their flips. `-p seed 0,1,2` trains three, and these intervals are over seeds.

# %%
repeated = all_seeds[all_seeds.groupby(["recipe", "run"])["seed"].transform("nunique") > 1]
repeated = repeated.query("role != 'shift'")
per_seed = [
    analysis.compute_classification_metrics(repeated, ["accuracy", "ece"], bins=config.bins),
    analysis.compute_ood_metrics(repeated, "auroc"),
]
for name, group in analysis.summarize_seeds(pd.concat(per_seed)).groupby("recipe", sort=False):
    caption = (
        f"{name}. Means over seeds, in percent, with 95% confidence intervals. n counts seeds."
    )
    columns = ["dataset", "metric"]
    display(report.show_estimates(group, index="run", columns=columns, caption=caption))

# %% tags=["hide-input"]
# These tables appear only with `-p lr pick`, and with your own dataset.
trials = analysis.compute_classification_metrics(stored.query("role == 'held_out'"), "accuracy")
if len(trials):
    caption = "Learning-rate trials, on held-out training images."
    display(report.show_estimates(trials, index=["recipe", "run", "seed"], caption=caption))
if config.is_user_dataset and len(tested):
    own = analysis.load_predictions(records.query("recipe == @recipe and role == 'clean'"))
    own["Class"] = own["label"].map(dict(enumerate(config.task.test.user_split.layout.classes)))
    counts = own.groupby(["Class", "run"])["is_correct"].agg(lambda x: f"{x.sum()} of {len(x)}")
    display(report.show_table(counts.unstack(), caption="Correct test images of each class."))

# %% [markdown]
# ## Published and reproduced values
#
# Only the paper's own checkpoint, with its whole recipe and on a whole dataset, fills a cell of its
# Tables 4 and 5. The paper reports only the better of its two learning rates. The
# [scorecard](scorecard.ipynb) lists the other cells, with the command that fills each.

# %%
cells = analysis.merge_published(pd.concat([estimates, detection]), table=[4, 5])
report.show_published(cells.query("is_reproduced"), index=["task", "model", "dataset", "metric"])

# %% [markdown]
# ## Verdict
#
# [One rule](verdicts.ipynb) judges each claim on each kind of evidence.

# %%
summary = claims.summarize_verdicts(claims.judge_claims(config, chapter="cifar_finetune"))
report.show_verdicts(summary)

# %% tags=["headline", "hide-input"]
accuracies = estimates.query("role == 'clean' and metric == 'accuracy'")
if config.is_user_dataset and len(accuracies):
    best_run = accuracies.loc[accuracies["value"].idxmax()]
    headline = (
        f"**On your dataset, the most accurate run reaches {report.format_estimate(best_run)}%** "
        f"(n = {best_run['n']:,}), which reproduces nothing in the paper."
    )
else:
    best = claims.select_best_evidence(summary).loc[8]
    answer = {
        "supported": "Yes on CIFAR-10: the CNN is competitive there, and less so on CIFAR-100",
        "contradicted": "Not as the paper found: our runs contradict its claim",
        "inconclusive": "Our runs do not decide it",
    }.get(best["verdict"], "No stored pair of runs tests it")
    headline = f"**{answer}** ({best['evidence'] or 'not tested'})"
    pairs = differences.query("recipe == @recipe and role == 'clean' and metric == 'accuracy'")
    pairs = pairs.query("family not in ['ViT', 'Other']").nlargest(1, "value")
    for pair in pairs.itertuples():
        headline += (
            f"; on {pair.task_label}, after {pair.epochs} epochs on {pair.train_images:,} images, "
            f"the accuracy of {pair.model_label} minus that of {pair.baseline_label} is "
            f"{report.format_estimate(pair)} points (uncorrected 95% interval)"
        )
    headline += "."
Markdown(headline)

# %% [markdown]
# ## Run it yourself
#
# This runs the paper's recipe on a GPU, and a short one on a CPU:
#
# ```sh
# papermill notebooks/cifar_finetune.py -p model vit_l16
# ```
#
# This trains on your own dataset. [Fine-tuning](../book/finetuning.md) covers the parameters, resuming
# and the saved weights.
#
# ```sh
# papermill notebooks/cifar_finetune.py -p model resnet18 -p dataset path/to/directory
# ```
#
# All 12 checkpoints at both learning rates take GPU-days:
#
# ```sh
# papermill notebooks/cifar_finetune.py -f params/paper.yml -p model all -p lr both
# ```
