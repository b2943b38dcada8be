"""Compare optimized inference with a plain float32 timm loop, on real weights and images.

    python tests/parity.py MODEL [--precision auto ...] [--emulate]

It takes minutes, so pytest does not run it. It fails if top-1 agreement is below 99%, or if
accuracy or ECE differs by more than 0.5 points.
"""

from contextlib import nullcontext

import click
import numpy as np
import timm
import torch
from support import plain_loop
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from paperlib import stats
from paperlib.catalog.datasets import DatasetSlice
from paperlib.catalog.imagenet import IMAGENET_SAMPLE, IMAGENET_VAL_5K
from paperlib.catalog.labels import get_label_space
from paperlib.catalog.registry import CATALOG
from paperlib.compute.classifier import TimmClassifier
from paperlib.compute.device import select_device
from paperlib.compute.inference import run_inference
from paperlib.compute.models import load_pretrained
from paperlib.store.store import open_store

DATASETS = {dataset.name: dataset for dataset in (IMAGENET_VAL_5K, IMAGENET_SAMPLE)}


class Float32Accumulation(TorchDispatchMode):
    """Multiplies 16-bit inputs in float32 and rounds the result, as matrix units do.

    On a CPU without such units, torch's own 16-bit kernels are many times slower.
    """

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        is_attention = name.startswith("_scaled_dot_product")
        if not (is_attention or name in ("addmm", "mm", "bmm", "convolution")):
            return operation(*args, **kwargs)
        result = operation(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        dtype = args[0].dtype
        return (result[0].to(dtype), *result[1:]) if is_attention else result.to(dtype)


def compute_accuracy_and_ece(columns):
    is_correct = stats.get_correctness(columns)
    ece = stats.compute_ece(stats.get_confidence(columns), is_correct)
    return np.array([100 * is_correct.mean(), ece])


@click.command(help=__doc__)
@click.argument("name", type=click.Choice(list(CATALOG.imagenet_models)))
@click.option("--precision", "precisions", multiple=True, default=["auto"])
@click.option("--emulate", is_flag=True, help="Emulate 16-bit hardware on a CPU.")
@click.option("--dataset", type=click.Choice(list(DATASETS)), default=IMAGENET_VAL_5K.name)
@click.option("--images", "image_count", default=1433, help="The size of the subset.")
def check_parity(name, precisions, emulate, dataset, image_count):
    spec, data = CATALOG.imagenet_models[name], open_store(CATALOG).data
    images = data.open_images(DatasetSlice(DATASETS[dataset], image_count), spec.paper)
    labels = get_label_space("imagenet").get_labels(images.ids)
    reference = timm.create_model(spec.checkpoint, pretrained=True).to(select_device().kind)
    logits = plain_loop.compute_logits(reference, images.paths, "paper")
    expected = stats.compute_columns(logits, labels)
    if emulate:
        torch.set_num_threads(1)  # the dispatch mode does not reach other threads
    has_passed = True
    for precision in precisions:
        device = select_device(precision, spec.family)
        classifier = TimmClassifier(load_pretrained(spec, data.require_weights(spec)), device)
        with Float32Accumulation() if emulate and precision != "float32" else nullcontext():
            logits = run_inference(classifier, images, spec.paper)["logits"]
        actual = stats.compute_columns(logits, labels)
        agreement = 100 * np.mean(actual["prediction"] == expected["prediction"])
        accuracy, ece = compute_accuracy_and_ece(actual) - compute_accuracy_and_ece(expected)
        print(
            f"{name}, {device.precision} on {device.description}, n = {len(images)}: agreement "
            f"{agreement:.2f}%, accuracy {accuracy:+.2f}, ECE {ece:+.2f}, top logit within "
            f"{np.abs(actual['max_logit'] - expected['max_logit']).max():.1e}",
            flush=True,
        )
        has_passed &= agreement >= 99 and max(abs(accuracy), abs(ece)) <= 0.5
    raise SystemExit(not has_passed)


if __name__ == "__main__":
    check_parity()
