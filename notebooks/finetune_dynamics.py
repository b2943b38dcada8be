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
# # What does fine-tuning forget?
#
# ## What the paper found
#
# Appendix C follows two models through their first two epochs on CIFAR-10. It tests them on CIFAR-10, on
# the ImageNet photographs of the same classes, and on those photographs reduced to 32 pixels and enlarged
# again. Accuracy rises sharply on CIFAR-10 and falls on ImageNet, from which it conjectures:
#
# > the fine-tuning procedure is specialising on features specific to CIFAR-10, that do not
# > generalise well to ImageNet.
#
# It leaves two questions open: whether the images that are correct at epoch 0 stay correct, and what
# happens within the first epoch.

# %% tags=["parameters"]
model = "vit_l16"  # a name or a timm id, or several with commas between
snapshot_steps = None  # further snapshots within the first epoch, as in "5,10,25"
last_epoch = 2  # 0 evaluates the pretrained checkpoint, and trains nothing
seed = 0
preprocessing = "paper"  # "paper" (standard), "native" or "both"
bins = 15  # of ECE and AdaECE
scale = None  # "paper" (default on a GPU), "quick" or "smoke"
precision = "auto"  # or "float32", "bfloat16", "float16"
compute = True  # False only reads stored records
recompute = False  # True evaluates the snapshots again
# The scale sets the rest, as for cifar_finetune.py.
lr = None
batch_size = None
train_images = None
images = None  # the most images of each dataset, or "all"
draws = None  # bootstrap resamples

# %%
import numpy as np
import pandas as pd
from IPython.display import Markdown, display

from paperlib import analysis, claims, jobs, report
from paperlib.catalog.cifar import CIFAR10_MAPPING, MAPPING_FIT_IMAGE_COUNT
from paperlib.config import SnapshotConfig, load_config
from paperlib.jobs.records import map_imagenet_logits
from paperlib.stats import get_confidence

config = load_config(SnapshotConfig, globals())
jobs.run_jobs(jobs.plan_snapshots(config, experiment="snapshot"))

# %%
report.show_table(
    analysis.load_published(table=3)
    .query("metric == 'accuracy'")
    .assign(epoch=lambda frame: report.get_labels(frame, "epoch"))
    .pivot_table("published", ["model_label", "dataset_label"], "epoch", sort=False)
    .rename_axis(["Model", "Dataset"]),
    caption="Published accuracy (%), from the paper's Table 3.",
)

# %% [markdown]
# ## What was run
#
# A *snapshot* is a model's weights after some steps of [fine-tuning](cifar_finetune.ipynb). ImageNet has
# no deer, so CIFAR-10's deer are omitted, which leaves nine tenths of its images. Predicting *deer*
# counts as an error. The paper's epoch has 50,000 images, and a run with fewer fills none of its cells.

# %%
records = analysis.load_records(config, "snapshot").query("not is_alias")
settings = ["lr", "seed", "batch_size", "optimizer", "weight_decay", "preprocessing"]
variant_counts = records.groupby(["model", "train_images"])[settings].nunique().max()
varying = [name for name in settings if variant_counts[name] > 1]
records["run"] = report.get_labels(records, ["model", "train_images", *varying])
report.show_provenance(records, by="dataset")

# %%
report.show_provenance(records, by="model")

# %% [markdown]
# ## Mapping ImageNet labels to CIFAR-10
#
# Before fine-tuning, a model predicts one of ImageNet's 1,000 classes. The paper does not say how it
# turns that into one of CIFAR-10's, and the choice matters. Our *label mapping* assigns 224 ImageNet
# classes to nine CIFAR-10 classes. It is model-labelled: a language model chose each class's subtree of
# WordNet. There are two ways to apply it. Take a model that is torn between two breeds of dog:

# %%
probabilities = np.full(1000, 1e-12)
probabilities[[281, 162, 254, 0]] = [0.35, 0.3, 0.25, 0.1]  # tabby cat, beagle, pug, tench
mapping, class_names = np.array(CIFAR10_MAPPING.wide), CIFAR10_MAPPING.names  # -1 is unmapped

top1 = mapping[probabilities.argmax()], probabilities.max()
sums = np.bincount(mapping[mapping >= 0], probabilities[mapping >= 0])
summed = sums.argmax(), sums.max() / sums.sum()

expected = map_imagenet_logits(CIFAR10_MAPPING, np.log(probabilities)[None])
for rule, (prediction, confidence) in {"top1": top1, "sum": summed}.items():
    assert prediction == expected[rule]["prediction"].item()
    assert np.isclose(confidence, get_confidence(expected[rule]).item())
    print(f"{rule}: {class_names[prediction]}, with confidence {confidence:.0%}")

# %% [markdown]
# The *top-1 mapping* maps the most probable class and keeps its probability, so a model that is sure of
# *dog* but not of the breed looks unsure. An unmapped class is an error. *Summed probabilities* add up
# within each CIFAR-10 class and are renormalised. That is closer to the new head, which also chooses
# among CIFAR-10's classes. The *narrow* mapping takes only airliners as airplanes, and no boats as ships.
#
# ## Epoch 0 needs no training
#
# We chose the top-1 rule and the mapping because they fit the paper's ViT-L/16 values on 900 CIFAR-10
# images, so agreement on those proves little. The other 8,100 had no part in the choice, although they
# come from the same dataset. Neither had the ImageNet images. Dogs and birds are four fifths of those, so
# the table also gives the mean accuracy over classes.

# %%
start = records.query("step == 0").drop_duplicates(["model", "dataset", "preprocessing"])
start = start[start["status"] != "proxy"]
cifar = start.query("model == 'vit_l16' and dataset == 'cifar10' and preprocessing == 'paper'")
fitted = analysis.select_images(cifar, slice(MAPPING_FIT_IMAGE_COUNT))
others = analysis.select_images(cifar, slice(MAPPING_FIT_IMAGE_COUNT, None))
parts = [fitted.assign(images="used for the choice"), others.assign(images="not used")]
report.show_estimates(
    analysis.compute_classification_metrics(
        pd.concat(parts), ["accuracy", "ece"], rule=["top1", "narrow", "sum"], bins=config.bins
    ),
    index=["images", "rule"],
    caption="ViT-L/16 at epoch 0 on CIFAR-10. Percent, with 95% confidence intervals.",
)

# %%
metrics = ["accuracy", "balanced_accuracy", "ece"]
report.show_estimates(
    analysis.compute_classification_metrics(start, metrics, rule=["top1", "sum"], bins=config.bins),
    index=["model", "dataset", "rule", *{"preprocessing"}.intersection(varying)],
    caption="Every model at epoch 0. Percent, with 95% confidence intervals.",
)

# %% [markdown]
# ## Accuracy and calibration during the first epochs
#
# Epoch 0 is the pretrained head under the top-1 mapping. Training begins with a random head, so a run
# with snapshots within its first epoch shows accuracy collapse before it recovers. The biased ImageNet
# sample is shown only for runs that were tested on no other ImageNet images.

# %% mystnb={"image": {"alt": "Accuracy and ECE on CIFAR-10 and ImageNet images against the epoch, with intervals and a row for each run."}}
trained = records[records.groupby(["run", "dataset"])["step"].transform("max") > 0]
is_real_imagenet = (trained["status"] != "proxy") & trained["dataset"].str.contains("mapped")
has_real_imagenet = is_real_imagenet.groupby(trained["run"]).transform("any")
trained = trained[(trained["status"] != "proxy") | ~has_real_imagenet]

estimates = analysis.compute_classification_metrics(
    trained, ["accuracy", "ece"], rule=["top1", "sum"], bins=config.bins
)
report.plot_curves(
    estimates.query("rule != 'sum'"),
    x="epoch",
    hue="dataset",
    row="run",
    col="metric",
    sharey=False,
)

# %% [markdown]
# ## How much of the change is the label mapping?
#
# The change from epoch 0 to 1 mixes two effects: the training, and the replacement of the mapping by a
# head with ten outputs. Measured from the summed probabilities, mostly the training remains. These paired
# intervals are not corrected for multiple comparisons, whereas those of the [verdict](#verdict) are.

# %%
changes = analysis.compute_differences(estimates, baseline="epoch == 0", candidate="epoch == 1")
for name, group in changes.groupby("run", sort=False):
    caption = f"{name}. Epoch 1 minus epoch 0 under each mapping, in points."
    index = ["dataset", "baseline_rule"]
    display(report.show_estimates(group, index=index, caption=caption))

# %% [markdown]
# ## Do correct predictions stay correct?
#
# An image is *kept* if it is correct at epochs 0 and 1, *lost* if only at epoch 0, and *gained* if only at
# epoch 1. One lost image settles the paper's question. The p-value is McNemar's exact test that losses and
# gains are equally likely. A loss need not be forgetting: the head is new, and after a short epoch it may
# not have learnt enough yet.

# %%
transitions = analysis.count_transitions(changes.query("baseline_rule == 'top1'"))
counts = transitions[["kept", "lost", "lost_to_unmapped", "gained"]].map("{:,}".format)
counts.columns = ["Kept", "Lost", "Lost as deer", "Gained"]
counts.insert(0, "Dataset and run", transitions["dataset_label"] + "\n" + transitions["run"])
counts["Lost (% of correct)"] = list(map(report.format_estimate, transitions.itertuples()))
counts["p"] = [f"{p:.3f}" if p >= 0.001 else "< 0.001" for p in transitions["p_value"]]
report.show_table(counts, caption="From epoch 0, under the top-1 mapping, to epoch 1.")

# %% [markdown]
# Here are the losses and gains of each class, for the run with the most training images.

# %%
run = next(iter(transitions["run"]), None)
predictions = analysis.load_predictions(trained.query("run == @run and epoch in [0, 1]"))
before, after = (predictions[predictions["epoch"] == epoch] for epoch in (0, 1))
pairs = before.merge(after, on=["dataset_label", "label", "id"], suffixes=("_0", "_1"))
pairs["lost"] = pairs["is_correct_0"] & ~pairs["is_correct_1"]
pairs["gained"] = pairs["is_correct_1"] & ~pairs["is_correct_0"]
sums = pairs.groupby(["label", "dataset_label"])[["lost", "gained"]].sum().astype(str)
by_class = (sums["lost"] + " lost, " + sums["gained"] + " gained").unstack("dataset_label")
by_class = by_class.rename(index=dict(enumerate(config.task.mapping.names))).rename_axis("Class")
report.show_table(by_class, caption=f"{run}. Numbers of images.")

# %% [markdown]
# ## Published and reproduced values
#
# Only the paper's own model on a whole dataset fills a cell of its Table 3, and after epoch 0 only with
# its recipe. The [scorecard](scorecard.ipynb) says what the other cells are waiting for.

# %%
paper_estimates = analysis.compute_classification_metrics(records.query("scale == 'paper'"))
cells = analysis.merge_published(paper_estimates, table=3)
report.show_published(cells.query("is_reproduced"), index=["model", "dataset", "metric", "epoch"])

# %% [markdown]
# ## Verdict
#
# [One rule](verdicts.ipynb) judges each claim on each kind of evidence.

# %%
summary = claims.summarize_verdicts(claims.judge_claims(config, chapter="finetune_dynamics"))
report.show_verdicts(summary)

# %% tags=["headline", "hide-input"]
best = claims.select_best_evidence(summary).loc[12]
answer = {
    "supported": "ImageNet accuracy: it falls in the first epoch, while CIFAR-10 accuracy rises",
    "contradicted": "Not what the paper conjectures: our runs contradict its specialisation claim",
    "inconclusive": "Our runs do not decide whether a model trades ImageNet accuracy for CIFAR-10's",
}.get(best["verdict"], "No stored run tests it")
Markdown(f"**{answer}** ({best['evidence'] or 'not tested'}).")

# %% [markdown]
# ## Run it yourself
#
# This evaluates epoch 0, and trains nothing:
#
# ```sh
# papermill notebooks/finetune_dynamics.py -p model vit_l16 -p last_epoch 0 -p images all
# ```
#
# This uses the snapshots of your own fine-tuning run, or else replays its first two epochs.
# [Fine-tuning](../book/finetuning.md#snapshots) covers the parameters.
#
# ```sh
# papermill notebooks/finetune_dynamics.py -p model vit_b16 -p snapshot_steps 5,10,25,50
# ```
