"""`predict` and `paperlib evaluate`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import PILToTensor, ToTensor

import paperlib
from paperlib import PaperlibError
from tests.support.user_models import (
    CLASS_NAMES,
    TINY_CNN,
    GreyLevelModel,
    compute_reference_logits,
    create_timm_transform,
    create_tiny_model,
    run_evaluate,
    write_grey_images,
    write_photos,
)


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos()
    torch.save(create_tiny_model().state_dict(), "w.pt")


def test_command_prints_json_and_saves_the_logits():
    flags = "--checkpoint w.pt --save out.npz --precision float32 --bins 3 --json"
    result = json.loads(run_evaluate(f"{TINY_CNN} photos {flags}").stdout)
    assert (result["accuracy"]["n"], result["bins"]) == (9, 3)
    saved = np.load("out.npz")
    expected = compute_reference_logits(create_tiny_model())
    np.testing.assert_allclose(saved["logits"], expected, atol=1e-5)
    assert saved["labels"].tolist() == ImageFolder("photos").targets


@pytest.mark.parametrize("crop_mode", ["squash", "border"])
def test_timm_module_gets_its_crop_mode(crop_mode):
    model = create_tiny_model()
    model.pretrained_cfg = model.pretrained_cfg | {"crop_mode": crop_mode}
    logits = paperlib.predict(model, "photos").logits
    np.testing.assert_allclose(logits, compute_reference_logits(model), atol=1e-5)
    assert not np.allclose(logits, compute_reference_logits(create_tiny_model()), atol=1e-5)


def test_module_runs_in_evaluation_mode_and_is_left_unchanged():
    module = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Dropout(), nn.Linear(10500, 3))
    module[2].eval()
    predictions = paperlib.predict(module, "photos", preprocessing=ToTensor(), embeddings=True)
    assert [part.training for part in module] == [True, True, False, True]
    assert not module[0].running_mean.any()
    assert not module[3]._forward_hooks
    expected = compute_reference_logits(module.eval(), ToTensor())
    np.testing.assert_allclose(predictions.logits, expected, atol=1e-5)
    expected = compute_reference_logits(module[:3], ToTensor())
    np.testing.assert_allclose(predictions.embeddings, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("module", "options", "cause"),
    [
        (nn.Flatten(), {}, "does not say how its images are prepared"),
        (nn.Identity(), {"preprocessing": "paper"}, r"returns \[4, 3, 224, 224\]"),
        (nn.Linear(5, 3), {"preprocessing": "paper"}, "failed on its input"),
        (nn.Flatten(), {"preprocessing": lambda image: image}, "has to return a tensor"),
        (nn.Flatten(), {"preprocessing": ToTensor(), "mean": 0.5}, "cannot modify a transform"),
        (GreyLevelModel(3), {"preprocessing": "paper", "embeddings": True}, "has no embeddings"),
        (GreyLevelModel(4), {"preprocessing": "paper"}, "4 outputs, which do not fit the 3"),
        (lambda images: images, {}, "The model is a function"),
    ],
)
def test_invalid_module_is_refused(module, options, cause):
    with pytest.raises(PaperlibError, match=cause):
        paperlib.predict(module, "photos", **options)


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel])
def test_wrapped_module_gives_the_plain_modules_logits(wrap):
    logits = paperlib.predict(wrap(create_tiny_model()), "photos").logits
    np.testing.assert_allclose(logits, compute_reference_logits(create_tiny_model()), atol=1e-5)


def test_forward_hook_sees_each_image_once():
    model, row_counts = create_tiny_model(), []
    model.fc.register_forward_hook(lambda _, __, output: row_counts.append(len(output)))
    paperlib.predict(model, "photos")
    assert sum(row_counts) == 9


def test_embeddings_are_timms_pre_logits_on_every_route():
    model = create_tiny_model()
    expected = compute_reference_logits(
        lambda inputs: model.forward_head(model.forward_features(inputs), pre_logits=True),
        create_timm_transform(model),
    )
    options = {"ood": "photos", "embeddings": True, "precision": "float32"}
    paperlib.predict(TINY_CNN, "photos", checkpoint="w.pt", precision="float32")  # fills the cache
    for predictions in (
        paperlib.predict(model, "photos", **options),
        paperlib.predict(TINY_CNN, "photos", checkpoint="w.pt", **options),
    ):
        np.testing.assert_allclose(predictions.embeddings, expected, atol=1e-5)
        np.testing.assert_allclose(predictions.outliers.embeddings, expected, atol=1e-5)


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("form", ["pil", "uint8", "float", "loader"])
def test_torch_dataset_gives_the_predictions_of_its_directory(form, is_named):
    model = create_tiny_model()
    transform = {"pil": None, "uint8": PILToTensor()}.get(form, create_timm_transform(model))
    images = ImageFolder("photos", transform)
    if form == "loader":
        images = DataLoader(images, batch_size=4, shuffle=True, drop_last=True)
    options = {"checkpoint": "w.pt", "precision": "float32"} if is_named else {}
    predictions = paperlib.predict(TINY_CNN if is_named else model, images, **options)
    expected = paperlib.predict(model, "photos")
    np.testing.assert_allclose(predictions.logits, expected.logits, atol=1e-5)
    pd.testing.assert_frame_equal(predictions.to_frame(), expected.to_frame(), atol=1e-5)


def test_dataset_subsets_and_class_names_follow_the_rules_of_a_directory():
    write_photos("wnids", ["n01443537", "n01498041"], 6)
    model, dataset = create_tiny_model(class_count=1000), ImageFolder("wnids")
    assert paperlib.predict(model, Subset(dataset, [5, 0])).labels.tolist() == [6, 1]
    limited = [paperlib.predict(model, source, limit=3).ids for source in (dataset, "wnids")]
    assert limited[0].tolist() == limited[1].tolist()


class Stream(IterableDataset):
    def __iter__(self):
        return ({"image": torch.full((3, 2, 2), k / 255), "label": k} for k in range(3))


def test_tensor_and_iterable_datasets_need_no_preprocessing():
    model, images = GreyLevelModel(3), torch.arange(3.0).view(3, 1, 1, 1) / 255
    sampled = DataLoader(TensorDataset(images, torch.arange(3)), 2, sampler=[2, 0, 1, 2])
    for source in (sampled, Stream(), DataLoader(Stream(), 2, drop_last=True)):
        predictions = paperlib.predict(model, source, ood=TensorDataset(images))
        assert (
            predictions.labels.tolist() == predictions.columns["prediction"].tolist() == [0, 1, 2]
        )
        assert predictions.outliers.labels.tolist() == [-1, -1, -1]
    for source, options, cause in [
        (TensorDataset(images, torch.arange(1, 4)), {}, "has the label 3"),
        (TensorDataset(images, torch.eye(3)), {}, "one class index"),
        (TensorDataset(images), {"preprocessing": "paper"}, "model's input as they are"),
        (images, {}, "The images are a Tensor"),
        (Stream(), {"limit": 2}, "Remove limit"),
    ]:
        with pytest.raises(PaperlibError, match=cause):
            paperlib.predict(model, source, **options)


def test_unlabelled_directory_gives_predictions_but_no_metrics():
    directory = f"photos/{min(CLASS_NAMES)}"
    predictions = paperlib.predict(create_tiny_model(), directory, classes=["a", "b", "c"])
    expected = compute_reference_logits(create_tiny_model())[:3].argmax(1)
    assert predictions.to_frame()["prediction"].tolist() == ["abc"[index] for index in expected]
    assert predictions.to_frame()["label"].isna().all()
    assert "has no labels" in run_evaluate(f"resnet50 {directory}").stderr


@pytest.mark.parametrize(
    ("order", "copy_count", "message"),
    [
        (sorted(map(str, range(12))), 2, "24 images right with the order 0, 1, 10, 11, 2, 3"),
        ([f"c{index}" for index in range(12)], 2, "24 images right with the order c0, c1, c2"),
        (
            ["horse", "guitar", "dog"],
            12,
            "36 images right with the order horse, guitar, dog, and 12",
        ),
    ],
)
def test_head_in_another_order_is_refused_with_the_order_that_fits(order, copy_count, message):
    write_grey_images("greys", order, copy_count)
    model, options = GreyLevelModel(len(order)), {"preprocessing": ToTensor()}
    with pytest.raises(PaperlibError, match=f"{message}.*--classes"):
        paperlib.predict(model, "greys", **options)
    assert paperlib.evaluate(model, "greys", classes=order, **options).value["accuracy"] == 100
    assert (
        paperlib.evaluate(model, "greys", trust_class_order=True, **options).value["accuracy"] < 34
    )


def test_numbered_directories_are_refused_only_at_chance_on_a_far_larger_head():
    write_grey_images("greys", "012", 4)
    options = {"preprocessing": ToTensor()}
    with pytest.raises(PaperlibError, match="0 of 12 images right: chance level"):
        paperlib.predict(GreyLevelModel(1000, offset=2000), "greys", **options)
    with pytest.raises(PaperlibError, match="12 images right with 0 as output 500, 1 as output"):
        paperlib.predict(GreyLevelModel(1000, offset=500), "greys", **options)
    assert paperlib.evaluate(GreyLevelModel(1000), "greys", **options).value["accuracy"] == 100


@pytest.mark.parametrize("class_names", ["abc", "012", "abcdefghij"])
def test_model_at_chance_level_is_not_refused(class_names):
    write_grey_images("greys", class_names, 12)
    dataset = ImageFolder("greys", ToTensor())
    for seed in range(20):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Flatten(), nn.Linear(48, len(class_names)))
        noise = TensorDataset(torch.randn(len(dataset), 48), torch.tensor(dataset.targets))
        noise.classes = list(class_names)
        assert len(paperlib.predict(model, noise)) == len(dataset)
    assert len(paperlib.predict(model, "greys", preprocessing=ToTensor())) == len(dataset)


def test_changed_weights_settings_or_images_never_get_cached_logits():
    def get_logits(**options):
        return paperlib.predict(TINY_CNN, "photos", checkpoint="w.pt", **options).logits

    first, state = get_logits(), create_tiny_model().state_dict()
    assert not np.allclose(get_logits(mean=0), first)
    torch.save({"model": state, "config": {"global_pool": "max"}}, "w.pt")
    assert not np.allclose(get_logits(), first)
    torch.save(state | {"fc.bias": state["fc.bias"] + 1}, "w.pt")
    second = get_logits()
    np.testing.assert_allclose(second, first + 1, atol=1e-5)
    Image.new("RGB", (70, 50)).save(min(Path("photos").glob("*/*")))
    assert np.flatnonzero((get_logits() != second).any(axis=1)).tolist() == [0]


def test_unwritable_cache_loses_no_result(caplog):
    Path("store").write_text("not a directory")
    result = run_evaluate(f"{TINY_CNN} photos --checkpoint w.pt --json")
    assert json.loads(result.stdout)["accuracy"]["n"] == 9
    assert [record.message[:15] for record in caplog.records] == ["Cannot write to"]


@pytest.mark.parametrize("flags", ["--save photos/classes.csv", "--ood photos --save out.csv"])
def test_save_never_loses_an_input_or_the_outliers(flags):
    contents = "\n".join(["folder", *CLASS_NAMES])
    Path("photos/classes.csv").write_text(contents)
    result = run_evaluate(f"{TINY_CNN} photos --checkpoint w.pt {flags}")
    assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
    assert Path("photos/classes.csv").read_text() == contents
    assert not Path("out.csv").exists()


@pytest.mark.parametrize(("fraction", "cause"), [(0, "it is empty"), (0.5, "truncated")])
def test_unreadable_image_stops_the_run(fraction, cause):
    path = max(Path("photos").glob("*/*"))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    result = run_evaluate(f"{TINY_CNN} photos --checkpoint w.pt")
    assert result.exit_code == 1
    assert str(path) in result.stderr.splitlines()[-1]
    assert cause in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("resnet5o photos", "such as resnet50"),
        ("resnet50 fotos", "one of imagenet, "),
        ("resnet50 imagenet_o", "ImageNet-O is not at"),
        ("resnet50 photos --save out.txt", "End its name with .npz"),
        ("resnet50 photos --mean 123.7,116.3,103.5", "Divide values for 8-bit pixels by 255"),
        ("resnet50 photos --std 0.5,0.5", "Give one number or three"),
        ("resnet50 photos --image-size 0", "image_size is 0"),
        ("resnet50 photos --bins 0", "bins is 0"),
        ("resnet50 photos --ema", "select weights of a checkpoint file"),
        ("w.pt photos", "w.pt does not name its architecture"),
        ("absent.pth photos", "There is no checkpoint file"),
    ],
)
def test_invalid_arguments_are_refused_in_one_line(arguments, cause):
    (line,) = run_evaluate(arguments).stderr.splitlines()
    assert cause in line


def test_names_stay_text_in_a_saved_table():
    predictions = paperlib.predict(create_tiny_model(), "photos")
    paperlib.save(predictions, "out.csv")
    assert set(pd.read_csv("out.csv").label) == {"'=1+1", *CLASS_NAMES[1:]}
    assert paperlib.compare("out.csv", predictions).value.abs().max() < 1e-6
