"""Synthetic records of the paper's size, with about its published values. None is a result."""

from itertools import product

import numpy as np
from scipy.special import ndtri

from paperlib import analysis
from paperlib.catalog.cifar import CIFAR10
from paperlib.catalog.imagenet import IMAGENET, IMAGENET_A, IMAGENET_O, IMAGENET_R
from paperlib.catalog.labels import EMBEDDING, HEAD, MAPPING_RULES, NO_LABEL
from paperlib.catalog.models import IMAGENET_MODELS, PAPER_MODELS, PAPER_PRETRAINED_MODELS
from paperlib.catalog.published import get_published_value
from paperlib.catalog.registry import CATALOG
from paperlib.catalog.training import PAPER_LEARNING_RATES
from paperlib.fileio import hash_value
from paperlib.paths import get_store_directory
from paperlib.stats.scores import compute_columns
from paperlib.store.files import write_manifest
from paperlib.store.items import RecordKey, SnapshotManifest
from paperlib.store.scaling import SCALED_COLUMNS
from tests.support.records import PROVENANCE, define_run, write_columns, write_training_history

PAPER_DATASETS = (IMAGENET, IMAGENET_R, IMAGENET_A, IMAGENET_O)
TABLE_3_MODELS = (IMAGENET_MODELS["bit_r101x3"], IMAGENET_MODELS["vit_l16"])
TEMPERATURE = 1.2
DEER = 4


def write_paper_store():
    """Write the records of 17 classifiers, 48 fine-tuning runs and 2 snapshot manifests."""
    for model, mode in product(PAPER_MODELS, ("native", "paper")):
        write_imagenet_records(model, mode)
    for model, task in product(PAPER_PRETRAINED_MODELS, CATALOG.tasks.values()):
        write_finetuning_runs(model, task, distinct_parts=True)
    for model in TABLE_3_MODELS:
        write_snapshots(model)


def write_imagenet_records(model, mode="paper", datasets=PAPER_DATASETS, change=0.0, count=None):
    """Write one model's records. `change` is added to its accuracy on the shifted datasets."""
    timm = analysis.load_timm_published().set_index(["model", "dataset"])["published"]
    for dataset in datasets:
        image_count, name = count or dataset.size, model.name + mode
        if dataset == IMAGENET_O:
            setting = "positive=ood;imbalanced"
            auroc = get_published_value(2, model.label, dataset.name, setting, "auroc")
            columns = _simulate_outliers(name, image_count, auroc)
        else:
            accuracy = get_published_value(1, model.label, dataset.name, "", "accuracy")
            if mode != "paper":
                accuracy = timm[model.name, dataset.name]
            if dataset != IMAGENET:
                accuracy += change
            columns = _simulate_columns(name, image_count, accuracy)
        spaces = {dataset.spaces[0]: columns}
        if dataset == IMAGENET:  # a fifth of its classes are ImageNet-O's
            labels = np.where(np.arange(image_count) % 5, NO_LABEL, columns["label"])
            spaces["imagenet_o"] = columns | {"label": labels}
        write_columns(RecordKey.for_pretrained(model, dataset, mode, image_count), spaces)


def write_finetuning_runs(
    model,
    task,
    rates=PAPER_LEARNING_RATES,
    corrupted=True,
    change=0.0,
    distinct_parts=False,
    **training,
):
    """Write one model's runs. `change` is added to each accuracy. `training` edits the recipe."""
    published_run = define_run(model.name, task.name)
    setting = f"start={model.start};lr={published_run.training.learning_rate:g}"
    datasets = [task.test, task.near_ood, task.far_ood[0]]
    if corrupted:
        datasets.append(task.corrupted)
    for rate in rates:
        run = published_run.replace_training(learning_rate=rate, **training)
        write_training_history(run, 2.3 / (1 + np.arange(run.training.step_count) * rate * 10))
        for dataset in datasets:
            metric = "auroc" if dataset in task.ood else "accuracy"
            value = get_published_value(
                task.table, model.published_label, dataset.name, setting, metric
            )
            if dataset in task.ood:
                columns = _simulate_outliers(run.title, dataset.size, value)
            else:
                accuracy = value + change - (0 if run == published_run else 0.6)
                columns = _simulate_columns(run.title, dataset.size, accuracy, margin=5)
            for part in dataset.parts or [dataset]:
                write_columns(RecordKey.for_run(run, part, dataset.size), {HEAD: columns})
                if distinct_parts:  # otherwise their calibration statistics would merge into one
                    columns = {name: np.roll(column, 10) for name, column in columns.items()}


def write_snapshots(model, epoch_count=3, **training):
    """Write the records of Table 3 and Figure 1, for the epochs in `range(epoch_count)`."""
    run = define_run(model.name).truncate_epochs().replace_training(**training)
    steps = [epoch * run.training.steps_per_epoch for epoch in range(epoch_count)]
    manifest = SnapshotManifest(run, PROVENANCE, {step: f"{model.name}{step}" for step in steps})
    write_manifest(get_store_directory(), manifest)
    for epoch, step in enumerate(steps):
        records = {CIFAR10.joint_datasets[0]: {EMBEDDING: _simulate_embeddings(model.name, epoch)}}
        for dataset in (*CIFAR10.mapped[:2], CIFAR10.test):
            value = get_published_value(3, model.label, dataset.name, f"epoch={epoch}", "accuracy")
            simulated = _simulate_columns(model.name, dataset.size, value)
            columns = {name: simulated[name] for name in ("label", "prediction", "log_odds")}
            if dataset != CIFAR10.test:  # ImageNet has no deer
                for name in ("label", "prediction"):
                    columns[name] = np.where(columns[name] == DEER, 9, columns[name])
            records[dataset] = dict.fromkeys([HEAD] if step else MAPPING_RULES, columns)
        for dataset, spaces in records.items():
            write_columns(manifest.get_key(step, dataset, dataset.size), spaces)
    return manifest


def _create_generator(*names):
    return np.random.default_rng(int(hash_value(names)[:8], 16))


def _simulate_columns(name, count, accuracy, margin=3.0, labels=None):
    """Simulate a model whose hard images are the other models'. `margin` sets its confidence."""
    generator, rows = _create_generator(name, count, accuracy), np.arange(count)
    shared = _create_generator(count).standard_normal(count)
    is_correct = 0.9 * shared + 0.436 * generator.standard_normal(count) > -ndtri(accuracy / 100)
    classes, logits = rows % 10, generator.standard_normal((count, 10))
    margins = np.abs(generator.normal(np.where(is_correct, margin, margin / 3), 1.5))
    logits[rows, np.where(is_correct, classes, (classes + 1) % 10)] = logits.max(axis=1) + margins
    columns = compute_columns(logits, classes if labels is None else labels)
    scaled = compute_columns(logits / TEMPERATURE, columns["label"])
    columns |= {f"scaled_{name}": scaled[name] for name in SCALED_COLUMNS}
    return columns | {"temperature": np.full(count, TEMPERATURE, np.float32)}


def _simulate_outliers(name, count, auroc):
    return _simulate_columns(name, count, 50, 2.5 - (auroc - 60) / 16, np.full(count, NO_LABEL))


def _simulate_embeddings(name, epoch):
    """Simulate the paper's description: from epoch 1 on, larger norms and a separate SVHN."""
    sizes = [dataset.size for dataset in CIFAR10.joint_datasets[0].members]
    generator, members = _create_generator(name, epoch), np.repeat(range(3), sizes)
    count = len(members)
    labels, radii = np.arange(count) % 10, np.where(members == 0, 8 * epoch, 0)
    x, y = generator.normal([np.cos(labels * 0.63) * radii, np.sin(labels * 0.63) * radii])
    is_same_set = generator.random(count) < min(0.6 + 0.38 * epoch, 1)
    return {
        "label": labels,
        "set": members,
        "norm": generator.normal(10 + 20 * epoch - members, 1 + epoch),
        "neighbour_label": np.where(generator.random(count) < 0.8, labels, 0),
        "neighbour_set": np.where(is_same_set, members, 0),
        "x": x + np.where(members == 2, 20 * epoch, 0),
        "y": y,
    }
