import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from paperlib.catalog.cifar import CIFAR10
from paperlib.catalog.imagenet import IMAGENET_A, IMAGENET_SAMPLE, IMAGENET_VAL_5K
from paperlib.catalog.labels import get_label_space
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.catalog.registry import CATALOG
from paperlib.catalog.training import RunSpec, TrainingConfig
from paperlib.errors import PaperlibError
from paperlib.paths import SHIPPED
from paperlib.stats import scores
from paperlib.store import schema
from paperlib.store.export import export_store
from paperlib.store.files import write_record
from paperlib.store.items import Provenance, RecordKey
from paperlib.store.scaling import load_scaled_records
from paperlib.store.store import Store, open_store

VIT = IMAGENET_MODELS["vit_b16"]
MODEL = replace(VIT, name="tiny", label="Tiny", checkpoint="tiny.test")
QUICK_RUN = RunSpec(
    VIT, CIFAR10, TrainingConfig(0.0001, 0, 2, 16, 2000), VIT.get_upscaling("paper")
)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store", tmp_path / "data", CATALOG, tmp_path / "shipped")


def add_record(store, dataset=IMAGENET_A, count=100, weights_digest="w"):
    """Store overconfident logits. Return the key, the logits and the 1,000-way labels."""
    space = get_label_space(dataset.spaces[0])
    ids = np.array(sorted(f"{space.names[index % 200]}/{index}.jpg" for index in range(count)))
    labels = np.array(get_label_space("imagenet").get_labels(ids))
    random = np.random.default_rng(count)
    logits = 3 * random.standard_normal((count, 1000), dtype=np.float32)
    logits[np.arange(count), labels] += 10
    columns = scores.compute_columns(
        scores.restrict_logits(logits, space.members), space.get_labels(ids)
    )
    key = RecordKey.for_pretrained(MODEL, dataset, "paper", count)
    provenance = Provenance(weights_digest, None, "images", "float32", "test", {})
    spaces = {dataset.spaces[0]: columns}
    write_record(store.get_record_path(key), key, provenance, ids, spaces, logits=logits)
    return key, logits, labels


def rewrite_arrays(path, **changes):
    with np.load(path) as arrays:
        np.savez(path, **dict(arrays) | changes)


def test_paths_match_format_1():
    key = RecordKey.for_pretrained(VIT, IMAGENET_SAMPLE, "paper", 1433)
    assert schema.get_record_filename(key) == "imagenet_val-cf035b8f9ae5-1433.npz"
    assert str(schema.get_run_directory(QUICK_RUN)) == "finetuned/vit_b16/cifar10-a7431dc0b2db"


@pytest.mark.parametrize("changes", [{"optimizer": "adamw"}, {"weight_decay": 0.01}])
def test_a_new_option_changes_the_path_and_survives_a_round_trip(changes):
    run = QUICK_RUN.replace_training(**changes)
    assert schema.get_run_directory(run) != schema.get_run_directory(QUICK_RUN)
    assert schema.parse_training(schema.serialize_training(run.training)) == run.training


def test_every_shipped_run_and_manifest_is_found(no_weights):
    store = open_store(CATALOG)
    assert len(store.list_runs()) == len(list(SHIPPED.glob("finetuned/*/*/training.npz"))) > 0
    assert len(store.list_manifests()) == len(list(SHIPPED.glob("snapshots/*/*.series.npz"))) > 0


def test_the_largest_record_wins_and_the_users_wins_a_tie(store):
    key, *_ = add_record(store, count=200)
    store.save_model(MODEL)
    export_store(store, store.shipped)
    assert store.is_user_path(store.find_largest_record(key).path)
    store.get_record_path(key).unlink()
    add_record(store, count=100)
    record = store.find_largest_record(key)
    assert (record.key.image_count, store.is_user_path(record.path)) == (200, False)
    assert not store.has_record(key, source="user")


def test_a_record_of_other_weights_is_skipped(store, caplog):
    key, *_ = add_record(store)
    assert store.has_record(key)
    path = store.data.path / "weights" / f"{MODEL.checkpoint}.safetensors"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"other weights")
    assert not store.has_record(key)
    assert f"the weights in {path} differ" in caplog.text


def test_records_of_different_weights_are_never_combined(store):
    clean, *_ = add_record(store, IMAGENET_VAL_5K)
    shifted, *_ = add_record(store, weights_digest="other")
    assert [record.key for record in store.find_pretrained_records([clean, shifted])] == [clean]


@pytest.mark.parametrize("fault", ["truncated", "zeroed", "pickled", "misnamed", "short column"])
def test_a_corrupt_record_is_named_and_skipped(fault, store, caplog):
    key, *_ = add_record(store)
    path = store.get_record_path(key)
    content = path.read_bytes()
    if fault == "truncated":
        path.write_bytes(content[: len(content) // 2])
    elif fault == "zeroed":
        start = content.index(b"imagenet_a.log_odds") + 300
        path.write_bytes(content[:start] + bytes(50) + content[start + 50 :])
    elif fault == "pickled":
        rewrite_arrays(path, id=np.array([object()] * 100))
    elif fault == "misnamed":
        shutil.move(store.get_record_path(add_record(store, IMAGENET_VAL_5K)[0]), path)
    else:
        rewrite_arrays(path, **{"imagenet_a.label": np.zeros(99)})
    assert store.find_largest_record(key) is None
    assert f"{path} is corrupt" in caplog.text


def test_a_newer_format_is_refused(store):
    key, *_ = add_record(store)
    rewrite_arrays(store.get_record_path(key), header=json.dumps({"format": 2}))
    with pytest.raises(PaperlibError, match=r"format 2.*Upgrade"):
        store.find_largest_record(key)


def test_export_drops_logits_and_applies_the_clean_temperature(store):
    _, clean_logits, clean_labels = add_record(store, IMAGENET_VAL_5K, 400)
    key, logits, labels = add_record(store)
    store.save_model(MODEL)
    assert len(export_store(store, store.shipped)) == 2

    def compute_nll(values, targets):
        return -log_softmax(values.astype(float), axis=1)[np.arange(len(targets)), targets]

    expected_temperature = minimize_scalar(
        lambda value: compute_nll(clean_logits / value, clean_labels).mean(), bounds=(0.1, 10)
    ).x
    exported = store.find_largest_record(key, source="shipped")
    columns = exported.load_columns()
    assert exported.array_names == ()
    np.testing.assert_allclose(columns["temperature"], expected_temperature, rtol=1e-3)
    classes = [index for (index,) in get_label_space("imagenet_a").members]
    expected_nll = compute_nll(
        logits[:, classes] / expected_temperature, np.searchsorted(classes, labels)
    )
    np.testing.assert_allclose(columns["scaled_nll"], expected_nll, atol=1e-2)
    shutil.rmtree(store.directory)
    assert store.list_models()["tiny"] == MODEL


def test_scaled_records_need_the_clean_logits(store):
    records = [store.find_largest_record(add_record(store)[0])]
    assert load_scaled_records(store, records, IMAGENET_VAL_5K) == []
    records.append(store.find_largest_record(add_record(store, IMAGENET_VAL_5K, 400)[0]))
    shifted, clean = load_scaled_records(store, records, IMAGENET_VAL_5K)
    assert len(np.unique(shifted.load_columns()["temperature"])) == 1
    assert len(np.unique(clean.load_columns()["temperature"])) == 2  # one for each half


@pytest.mark.parametrize("subdirectory", [".", "records"])
def test_export_refuses_to_write_into_the_store(store, subdirectory):
    with pytest.raises(PaperlibError, match="inside your store"):
        export_store(store, store.directory / subdirectory)
