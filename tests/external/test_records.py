"""`paperlib score` on the store's own records."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import paperlib
from paperlib import PaperlibError, analysis
from paperlib.catalog import imagenet
from paperlib.catalog.labels import get_label_space
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.config import InferenceConfig, load_config
from paperlib.paths import SHIPPED
from paperlib.stats import scores
from paperlib.store.files import write_record
from paperlib.store.items import Provenance, RecordKey
from tests.support.predictions import get_error, get_json


def write_random_record(path, dataset, wnids, seed):
    logits = np.random.default_rng(seed).normal(size=(len(wnids), 1000)).astype(np.float32)
    ids = np.array([f"{wnid}/{index}.jpg" for index, wnid in enumerate(wnids)])
    spaces = {}
    for name in dataset.spaces:
        space = get_label_space(name)
        restricted = scores.restrict_logits(logits, space.members)
        spaces[name] = scores.compute_columns(restricted, space.get_labels(ids))
    key = RecordKey.for_pretrained(IMAGENET_MODELS["vit_b16"], dataset, "paper", len(ids))
    provenance = Provenance("weights", None, "images", "float32", "CPU", {})
    write_record(path, key, provenance, ids, spaces, logits=logits)
    return logits


def test_records_get_the_estimates_and_differences_of_the_chapters(no_weights):
    config = load_config(InferenceConfig, scale="quick", compute=False, model="vit_b16,resnet18")
    records = analysis.load_records(config, "imagenet").query(
        "preprocessing == 'paper' and model in ['vit_b16', 'resnet18'] "
        "and dataset in ['imagenet_val', 'caltech101_ood']"
    )
    paths = records.set_index(["model", "role"])["record"].map(lambda view: view.source.path)
    actual = get_json(
        f"{paths['resnet18', 'clean']} --ood {paths['resnet18', 'ood']} "
        f"--against {paths['vit_b16', 'clean']} --against-ood {paths['vit_b16', 'ood']}"
    )
    for estimates in (
        analysis.compute_classification_metrics(records, ["accuracy", "ece", "adaece", "nll"]),
        analysis.compute_ood_metrics(records, "auroc"),
    ):
        expected = {
            "estimate": estimates.query("model == 'resnet18'"),
            "difference": analysis.compute_differences(estimates, "model == 'vit_b16'"),
        }
        for kind, frame in expected.items():
            assert len(frame) == len(estimates) / 2 > 0
            for row in frame.itertuples():
                entry = actual.get(kind, actual)[row.metric]
                assert (entry["value"], entry["low"], entry["high"]) == (
                    row.value,
                    row.low,
                    row.high,
                )
    mixed = f"{paths['resnet18', 'clean']} --ood {paths['vit_b16', 'ood']}"
    assert "records of different weights" in get_error(mixed)
    assert "Pass it as --ood" in get_error(str(paths["vit_b16", "ood"]))


def test_imagenet_o_record_is_detected_within_its_200_classes(tmp_path):
    wnids = get_label_space("imagenet").names[::2]
    clean, ood, shift = (tmp_path / f"{name}.npz" for name in ("clean", "ood", "shift"))
    logits = write_random_record(clean, imagenet.IMAGENET, wnids, seed=0)
    outlier_logits = write_random_record(ood, imagenet.IMAGENET_O, ["other"] * 50, seed=1)
    space = get_label_space("imagenet_o")
    inlier_logits = logits[np.isin(wnids, space.names)]
    scored = np.r_[inlier_logits, outlier_logits][:, np.ravel(space.members)]
    expected = roc_auc_score(np.arange(len(scored)) < len(inlier_logits), scored.max(axis=1))
    actual = paperlib.score(clean, ood=ood, ood_score="max_logit")
    assert (actual.n["accuracy"], actual.n["auroc"]) == (500, len(scored))
    assert actual.value["auroc"] == pytest.approx(100 * expected)
    write_random_record(shift, imagenet.IMAGENET_A, get_label_space("imagenet_a").names, seed=2)
    assert paperlib.load(shift).logits.shape == (200, 200)
    assert "label space 'imagenet_a'" in get_error(f"{shift} --ood {ood}")
    with pytest.raises(PaperlibError, match="is not overwritten"):
        paperlib.save(paperlib.load(clean), shift)


def test_stored_file_without_predictions_is_named_as_such():
    history = next(SHIPPED.glob("finetuned/*/*/training.npz"))
    assert "a stored file without predictions" in get_error(str(history))
