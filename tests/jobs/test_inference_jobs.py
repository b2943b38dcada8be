"""Inference at the smoke scale: reuse, stale inputs, interruptions and extra datasets."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

from paperlib.catalog import smoke
from paperlib.catalog.labels import get_label_space
from paperlib.catalog.preprocessing import MODES
from paperlib.compute.inference import CHUNK_SIZES
from paperlib.compute.models import load_pretrained
from paperlib.data import loader
from paperlib.errors import MissingInputError, PaperlibError
from paperlib.jobs.records import score_imagenet_logits
from paperlib.stats.scores import compute_columns
from paperlib.store.items import RecordKey
from tests.support.jobs import open_smoke_store, read_files, run_inference, scale_weights
from tests.support.plain_loop import compute_relative_error, normalize_pixels

pytestmark = pytest.mark.usefixtures("smoke_directory")

CLEAN = smoke.BENCHMARK.clean[0]
KEY = RecordKey.for_pretrained(smoke.VIT, CLEAN, "paper", CLEAN.size)
IMAGE_COUNT = 2 * 3 * CLEAN.size  # models, datasets, images


def run_clean(**parameters):
    return run_inference(["clean"], [smoke.VIT], **parameters)


def load_logits(key=KEY):
    return open_smoke_store().find_largest_record(key).load_array("logits")


def list_clean_files():
    return list(open_smoke_store().data.select_files(KEY.images).values())


def load_model(spec):
    return load_pretrained(spec, open_smoke_store().data.find_weights(spec))


def test_records_are_reused_across_chapters(pop_image_count, capsys):
    run_inference()
    assert pop_image_count() == IMAGE_COUNT
    capsys.readouterr()
    run_inference()
    assert pop_image_count() == 0
    assert "your store: smoke_vit on smoke_clean, smoke_noisy" in capsys.readouterr().out
    run_inference(["clean", "ood"])
    assert pop_image_count() == 2 * CLEAN.size


@pytest.mark.parametrize(
    "change", [{"recompute": True}, {"preprocessing": "native"}, {"precision": "float16"}]
)
def test_changed_parameter_computes_again(change, pop_image_count):
    run_clean(precision="float32")
    pop_image_count()
    run_clean(**change)
    assert pop_image_count() == CLEAN.size


def test_records_are_found_without_images_or_weights(smoke_directory):
    run_clean()
    shutil.rmtree(smoke_directory / "data")
    plan = run_clean(compute=False)
    assert plan.jobs[0].get_status(plan.store) == "stored"


def test_subset_is_served_by_a_larger_record(pop_image_count):
    run_clean(images=100)
    assert (pop_image_count(), len(load_logits())) == (100, 100)
    run_clean()
    run_clean(images=120)
    assert (pop_image_count(), len(load_logits())) == (150, 150)


def test_changed_image_invalidates_the_record(caplog):
    path = list_clean_files()[0]
    Image.new("RGB", (36, 36), "black").save(path, "BMP")
    run_clean()
    logits, status = load_logits(), path.stat()
    Image.new("RGB", (36, 36), "white").save(path, "BMP")  # the same size, and next the same mtime
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not open_smoke_store().has_record(KEY)
    assert "the images of Smoke clean differ" in caplog.text
    run_clean()
    assert np.flatnonzero((load_logits() != logits).any(axis=1)).tolist() == [0]


def test_incomplete_dataset_is_named_and_never_evaluated(caplog, pop_image_count):
    list_clean_files()[0].unlink()
    run_inference()
    assert pop_image_count() == IMAGE_COUNT - 2 * CLEAN.size
    assert caplog.text.count("149 images") == 1


def test_changed_weights_invalidate_only_their_records(pop_image_count):
    run_inference()
    scale_weights(smoke.VIT, 0.5)
    assert not open_smoke_store().has_record(KEY)
    pop_image_count()
    run_inference()
    assert pop_image_count() == IMAGE_COUNT / 2


def test_missing_weights_do_not_stop_other_models(monkeypatch, caplog):
    def fail_download(*_):
        raise MissingInputError("The download failed.")

    monkeypatch.setattr("paperlib.data.weights.download_weights", fail_download)
    open_smoke_store().data.find_weights(smoke.VIT).unlink()
    plan = run_inference()
    assert [job.get_status(plan.store) for job in plan.jobs] == ["missing", "stored"]
    assert caplog.text.count("The download failed") == 1


def test_truncated_record_is_named_and_recomputed(caplog):
    path = run_clean().store.get_record_path(KEY)
    expected = read_files(path.parent)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    run_clean()
    assert read_files(path.parent) == expected
    assert f"{path} is corrupt" in caplog.text


@pytest.mark.parametrize("truncate_chunk", [False, True])
def test_corrupt_image_stops_the_run_and_finished_chunks_survive(
    truncate_chunk, smoke_directory, pop_image_count, monkeypatch
):
    monkeypatch.setitem(CHUNK_SIZES, "cuda", 128)
    record_path = run_clean().store.get_record_path(KEY)
    expected, path = load_logits(), list_clean_files()[-1]
    record_path.unlink()
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(PaperlibError, match=path.name):
        run_clean()

    path.write_bytes(content)
    (chunk_path,) = smoke_directory.glob("records/*/*.partial/*/*.npz")
    if truncate_chunk:
        chunk_path.write_bytes(chunk_path.read_bytes()[:5000])
    pop_image_count()
    run_clean()
    assert pop_image_count() == (150 if truncate_chunk else 22)
    np.testing.assert_array_equal(load_logits(), expected)
    assert not list(smoke_directory.glob("records/*/*.partial"))


def test_newer_format_is_refused_and_not_overwritten():
    path = run_clean().store.get_record_path(KEY)
    with np.load(path) as arrays:
        np.savez(path, **dict(arrays) | {"header": json.dumps({"format": 2})})
    content = path.read_bytes()
    with pytest.raises(PaperlibError, match=r"format 2.*Upgrade"):
        run_clean()
    assert path.read_bytes() == content


@pytest.mark.parametrize(("free_space_fraction", "decoding_count"), [(0.5, 1), (0, 2)])
def test_two_models_share_decoded_images_if_there_is_space(
    free_space_fraction, decoding_count, monkeypatch
):
    paths, load_pixels = [], loader.load_pixels

    def record_call(path, **options):
        paths.append(path)
        return load_pixels(path, **options)

    monkeypatch.setattr("paperlib.compute.pixel_cache.MAX_FREE_SPACE_FRACTION", free_space_fraction)
    monkeypatch.setattr(loader, "load_pixels", record_call)
    store = run_inference(["clean"], preprocessing="both", precision="float32").store
    assert len(paths) == decoding_count * len(MODES) * CLEAN.size
    for mode in MODES:
        key = RecordKey.for_pretrained(smoke.CNN, CLEAN, mode, CLEAN.size)
        pixels = store.data.open_images(key.images, key.preprocessing).load(range(CLEAN.size))
        expected = load_model(smoke.CNN)(normalize_pixels(pixels, key.preprocessing))
        assert compute_relative_error(load_logits(key), expected.detach().numpy()) < 1e-4


def test_scoring_in_blocks_equals_scoring_at_once(monkeypatch):
    logits = np.random.default_rng(0).normal(size=(150, 1000)).astype(np.float32)
    ids = np.array([f"{smoke.WNIDS[index % 5]}/{index}.png" for index in range(150)])
    space = get_label_space("imagenet_o")
    expected = compute_columns(logits[:, np.ravel(space.members)], space.get_labels(ids))
    monkeypatch.setattr("paperlib.stats.scores.BLOCK_ELEMENTS", 64_000)
    for name, column in score_imagenet_logits(CLEAN, ids, logits)["imagenet_o"].items():
        np.testing.assert_allclose(column, expected[name], rtol=1e-6)


@torch.no_grad()
def test_extra_datasets_agree_with_their_authors_loops(smoke_directory):
    plan = run_inference(models=[smoke.VIT], extra="imagenet_c,imagenet_9", precision="float32")
    keys = [key for key in plan.jobs[0].keys if key.dataset.is_cropped]
    assert len(keys) == 75 + 3
    model, wnids = load_model(smoke.VIT), np.array(get_label_space("imagenet").names)
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    transform = transforms.Compose([transforms.ToTensor(), normalize])
    for key in keys[::11] + keys[-3:]:
        images = datasets.ImageFolder(smoke_directory / "data" / key.dataset.directory, transform)
        logits = model(torch.stack([image for image, _ in images])).numpy()
        predictions = wnids[logits.argmax(1)]
        if key.dataset.variant:
            predictions = [{90: "01_bird", 397: "08_fish"}.get(top) for top in logits.argmax(1)]
        is_correct = predictions == np.array(images.classes)[images.targets]
        columns = plan.store.find_largest_record(key).load_columns()
        np.testing.assert_allclose(load_logits(key), logits, atol=1e-3)
        np.testing.assert_array_equal(columns["prediction"] == columns["label"], is_correct)


def test_user_shift_and_ood_directories_get_records(smoke_directory, tmp_path, capsys):
    shift = shutil.copytree(smoke_directory / "data/smoke_clean", tmp_path / "My shift")
    ood = shutil.copytree(smoke_directory / "data/smoke_outliers", tmp_path / "wild")
    plan = run_inference(["clean", "shift", "ood"], [smoke.VIT], extra=shift, ood=ood)
    assert "My shift" in capsys.readouterr().out
    records = {key.dataset.label: plan.store.find_largest_record(key) for key in plan.jobs[0].keys}
    np.testing.assert_equal(records["My shift"].load_columns(), records[CLEAN.label].load_columns())
    assert set(records["wild"].load_columns()["label"]) == {-1}
