"""Classifiers that transformers saved, against its own pipeline."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from timm.data import ImageNetInfo
from torch import nn

import paperlib
from paperlib.compute import models
from paperlib.data.decoding import load_pixels
from tests.support.user_models import CLASS_NAMES, write_photos

VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VIT |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.3}
SQUARE = {"height": 32, "width": 32}
ARCHITECTURES = {
    "vit": ("ViTForImageClassification", VIT, "ViTImageProcessor", {"size": SQUARE}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "ConvNextImageProcessor",
        {"size": {"shortest_edge": 32}, "crop_pct": 0.8},
    ),
    "deit": (
        "DeiTForImageClassificationWithTeacher",
        VIT,
        "DeiTImageProcessor",
        {"size": {"height": 40, "width": 40}, "crop_size": SQUARE},
    ),
    "bgr": (
        "ViTForImageClassification",
        VIT,
        "MobileViTImageProcessor",
        {"size": {"shortest_edge": 40}, "crop_size": SQUARE},
    ),
}


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos()


def save_classifier(architecture, class_names):
    model_name, arguments, processor_name, options = ARCHITECTURES[architecture]
    model_class = getattr(transformers, model_name)
    torch.manual_seed(0)
    model = model_class(
        model_class.config_class(**arguments, id2label=dict(enumerate(class_names)))
    )
    processor = getattr(transformers, processor_name)(**options)
    model.save_pretrained("saved")
    processor.save_pretrained("saved")
    return model.eval(), processor


def compute_pipeline_logits(predictions):
    pipeline = transformers.pipeline("image-classification", "saved", device="cpu")
    paths = [f"photos/{image_id}" for image_id in predictions.ids]
    rows = pipeline(paths, function_to_apply="none", top_k=1000)
    scores = [{item["label"]: item["score"] for item in row} for row in rows]
    return [[row[name] for name in predictions.classes] for row in scores]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_equal_those_of_the_pipeline(architecture):
    model, processor = save_classifier(architecture, sorted(CLASS_NAMES, reverse=True))
    predictions = paperlib.predict("saved", "photos", precision="float32")
    assert predictions.labels[::3].tolist() == [2, 1, 0]
    np.testing.assert_allclose(predictions.logits, compute_pipeline_logits(predictions), atol=1e-4)
    from_module = paperlib.predict(model, "photos", preprocessing=processor)
    np.testing.assert_allclose(from_module.logits, predictions.logits, atol=1e-4)
    assert from_module.classes == predictions.classes


def test_embeddings_are_the_input_of_the_classifier():
    model, _ = save_classifier("resnet", CLASS_NAMES)
    predictions = paperlib.predict("saved", "photos", precision="float32", embeddings=True)
    logits = model.classifier(torch.tensor(predictions.embeddings)).detach()
    np.testing.assert_allclose(logits, predictions.logits, atol=1e-5)
    save_classifier("deit", CLASS_NAMES)
    with pytest.raises(paperlib.PaperlibError, match="has no embeddings"):
        paperlib.predict("saved", "photos", embeddings=True)


def test_wrapped_state_dict_replaces_the_weights_and_the_head():
    model, processor = save_classifier("vit", list("abcde"))
    model.classifier = nn.Linear(16, 3)
    torch.save({"state_dict": nn.ModuleDict({"model": model}).state_dict()}, "w.ckpt")
    predictions = paperlib.predict("saved", "photos", checkpoint="w.ckpt", precision="float32")
    expected = paperlib.predict(model, "photos", preprocessing=processor)
    np.testing.assert_allclose(predictions.logits, expected.logits, atol=1e-4)


def test_model_without_a_trained_head_is_refused():
    model, _ = save_classifier("vit", CLASS_NAMES)
    model.vit.save_pretrained("saved")
    with pytest.raises(paperlib.PaperlibError, match=r"lack classifier\.bias"):
        paperlib.predict("saved", "photos")


@pytest.mark.parametrize(("architecture", "family"), [("vit", "ViT"), ("resnet", "Other")])
def test_chapter_gets_the_processors_preprocessing_and_imagenets_order(architecture, family):
    names = ImageNetInfo().label_descriptions()
    model, processor = save_classifier(architecture, [names[1], names[0], *names[2:]])
    spec = models.describe_model("saved")
    models.check_imagenet_model(spec)
    assert (spec.library, spec.family, spec.label) == ("transformers", family, "saved")
    path = min(Path("photos").glob("*/*"))
    expected = processor(str(path), return_tensors="pt")["pixel_values"]
    actual = (load_pixels(path, spec.native) / 255 - spec.native.mean) / spec.native.std
    np.testing.assert_allclose(actual, expected[0].permute(1, 2, 0), atol=2.01 / 255 / 0.5)
    loaded = models.load_pretrained(spec, Path(spec.weights_path))
    torch.testing.assert_close(loaded(expected)[:, :3], model(expected).logits[:, [1, 0, 2]])
    assert models.load_with_new_head(spec, Path(spec.weights_path), 5)(expected).shape == (1, 5)


def test_chapter_refuses_other_classes_and_other_preprocessing():
    save_classifier("vit", [f"species {index}" for index in range(1000)])
    with pytest.raises(paperlib.PaperlibError, match="are not ImageNet-1K's"):
        models.describe_model("saved")
    write_photos("wnids", ["n01443537"], 1)
    with pytest.raises(paperlib.PaperlibError, match="n01443537 is not a class of the checkpoint"):
        paperlib.predict("saved", "wnids")
    save_classifier("bgr", ImageNetInfo().label_descriptions())
    with pytest.raises(paperlib.PaperlibError, match="is not a resize and a square crop"):
        models.describe_model("saved")
