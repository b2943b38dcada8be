"""Shipped results against fresh computations on real images. Skipped without those images."""

import numpy as np
import pytest
import torch

from paperlib import jobs
from paperlib.catalog.imagenet import PROXY_BENCHMARK
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.catalog.preprocessing import MODES
from paperlib.catalog.registry import CATALOG
from paperlib.compute.classifier import TimmClassifier
from paperlib.compute.cuda import CudaOptions
from paperlib.compute.device import select_device
from paperlib.compute.inference import iterate_outputs
from paperlib.compute.models import load_pretrained, load_with_new_head
from paperlib.compute.training import BatchLoader, StepRunner
from paperlib.config import FinetuneConfig, load_config
from paperlib.jobs.records import score_imagenet_logits
from paperlib.store.items import RecordKey
from paperlib.store.store import open_store


@pytest.fixture
def store(real_data, monkeypatch):
    monkeypatch.setenv("PAPERLIB_DATA", str(real_data))
    return open_store(CATALOG)


def find_weights(store, model):
    return store.data.find_weights(model) or pytest.skip(f"{model.name}'s weights are absent")


@pytest.mark.parametrize("name", ["resnet50", "vit_b16", "convnext_b"])
def test_rows_of_shipped_records_are_reproduced(name, store):
    spec = IMAGENET_MODELS[name]
    model = load_pretrained(spec, find_weights(store, spec))
    classifier = TimmClassifier(model, select_device("float32"))
    for dataset in PROXY_BENCHMARK.roles:
        for mode in MODES:
            key = RecordKey.for_pretrained(spec, dataset, mode, dataset.size)
            shipped = store.find_largest_record(key, source="shipped")  # both digests must match
            images, rows = store.data.open_images(key.images, key.preprocessing), [133, -1]
            (outputs,) = iterate_outputs(classifier, [images.load(rows)], key.preprocessing)
            spaces = score_imagenet_logits(dataset, images.ids[rows], outputs["logits"])
            expected = shipped.load_columns()
            for column, values in spaces[dataset.spaces[0]].items():
                np.testing.assert_allclose(values, expected[column][rows], atol=2e-3)


def test_first_step_of_a_shipped_run_is_reproduced(store):
    (job,) = jobs.plan_finetuning(load_config(FinetuneConfig, scale="quick")).jobs
    run, device = job.run, select_device("float32")
    assert job.get_status(store) == "shipped"
    model = load_with_new_head(run.model, find_weights(store, run.model), 10, run.training.seed)
    images = store.data.open_images(run.training_slice, run.preprocessing)
    batch = BatchLoader(images, run.training, device).load_batch(0)
    transform = StepRunner(model, run, device, CudaOptions()).transform
    with torch.no_grad():
        logits = model(transform(batch.pixels, batch.flip_mask))
    loss = torch.nn.functional.cross_entropy(logits, batch.labels)
    assert loss.item() == pytest.approx(store.find_run(run).loss[0], abs=1e-4)
