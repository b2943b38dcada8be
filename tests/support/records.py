"""Writes synthetic records to the store that PAPERLIB_STORE names. None of them is a result.

Tests that read them need the `no_weights` fixture: real weights would make them stale.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from paperlib.catalog.labels import HEAD, NO_LABEL, get_label_space
from paperlib.catalog.registry import CATALOG
from paperlib.catalog.training import RunSpec, TrainingConfig, get_published_learning_rate
from paperlib.paths import get_store_directory
from paperlib.stats.scores import compute_columns, restrict_logits
from paperlib.store import schema
from paperlib.store.files import write_history, write_record
from paperlib.store.items import Provenance, RecordKey, StoredRun

PROVENANCE = Provenance(
    "weights", None, "images", "float32", "synthetic", {"torch": "-", "timm": "-"}
)


@cache
def create_ids(count):
    return np.char.mod("%05d", np.arange(count))


def get_record_path(key):
    return (
        get_store_directory() / schema.get_record_directory(key) / schema.get_record_filename(key)
    )


def write_columns(key, spaces, ids=None, logits=None, **provenance):
    """Write the record of `key`, with `provenance` replacing fields of PROVENANCE."""
    path = get_record_path(key)
    ids = create_ids(key.image_count) if ids is None else np.asarray(ids)
    large_arrays = {} if logits is None else {"logits": logits}
    write_record(path, key, replace(PROVENANCE, **provenance), ids, spaces, **large_arrays)
    return path


def write_pretrained_record(
    model, dataset, count, margin=6.0, *, mode="paper", seed=0, temperature=1.0, **options
):
    """Write random logits whose true class is raised by about `margin`.

    Image i has class i modulo the class count, so a smaller `count` gives a nested subset.
    `options` are `with_logits` and fields of Provenance. Returns the logits, of shape
    (count, 1000), and the labels in the dataset's own label space.
    """
    generator, space = np.random.default_rng(seed), get_label_space(dataset.spaces[0])
    logits = generator.standard_normal((count, 1000), dtype=np.float32)
    labels = np.arange(count) % len(space.names)
    ids = [f"{space.names[label]}/{index:05}.jpg" for index, label in enumerate(labels)]
    if dataset.is_labelled:
        classes = [space.members[label][0] for label in labels]
        logits[np.arange(count), classes] += generator.normal(margin, 2, count)
    else:
        ids, labels = [f"ood/{index:05}.jpg" for index in range(count)], np.full(count, NO_LABEL)
    logits *= temperature
    spaces = {}
    for name in dataset.spaces:
        space = get_label_space(name)
        spaces[name] = compute_columns(
            restrict_logits(logits, space.members), space.get_labels(ids)
        )
    stored_logits = logits if options.pop("with_logits", False) else None
    key = RecordKey.for_pretrained(model, dataset, mode, count)
    write_columns(key, spaces, ids, stored_logits, **options)
    return logits.astype(np.float64), labels


def define_run(model_name, task_name="cifar10", **changes):
    """Return the paper's run of a model, with `changes` to its TrainingConfig."""
    model, task = CATALOG.pretrained_models[model_name], CATALOG.tasks[task_name]
    training = TrainingConfig(get_published_learning_rate(model, task))
    return RunSpec(model, task, replace(training, **changes), model.get_upscaling("paper"))


def write_training_history(run, loss):
    directory = get_store_directory() / schema.get_run_directory(run)
    loss = np.asarray(loss, dtype=np.float32)
    accuracy = 100 * np.exp(-loss)
    write_history(StoredRun(run, directory, PROVENANCE, PROVENANCE.weights_digest, loss, accuracy))


def write_run(run, counts, margin=3.0, id_prefix=""):
    """Write a finished run with `counts[dataset]` images of each dataset.

    Returns the logits and labels of each dataset.
    """
    write_training_history(run, np.linspace(2, 1, 9))
    generator, outputs = np.random.default_rng([run.training.seed, int(10 * margin)]), {}
    for dataset, count in counts.items():
        logits = generator.standard_normal((count, run.task.test.class_count), dtype=np.float32)
        labels = np.full(count, NO_LABEL)
        if dataset not in run.task.ood:
            labels = np.arange(count) % 10
            logits[np.arange(count), labels] += generator.normal(margin, 2, count)
        write_columns(
            RecordKey.for_run(run, dataset, count),
            {HEAD: compute_columns(logits, labels)},
            np.char.add(id_prefix, create_ids(count)),
            images_digest=f"{id_prefix}{count}",
        )
        outputs[dataset] = logits.astype(np.float64), labels
    return outputs
