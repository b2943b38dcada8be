"""Describing, building and loading models."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from paperlib.catalog import smoke
from paperlib.catalog.cifar import CIFAR10, CIFAR100
from paperlib.catalog.models import IMAGENET_MODELS, PAPER_PRETRAINED_MODELS, PATCH_32_MODELS
from paperlib.catalog.training import get_published_learning_rate
from paperlib.compute import models
from paperlib.errors import MissingInputError, PaperlibError
from paperlib.paths import TABLES

SIZES = pd.read_csv(TABLES / "sizes.csv", index_col="model")
SIZED_MODELS = {spec.name: spec for spec in (*IMAGENET_MODELS.values(), *PATCH_32_MODELS.values())}


def test_build_model_rejects_another_parameter_count():
    spec = replace(IMAGENET_MODELS["ig_resnext101_32x16d"], architecture="resnext101_32x8d")
    with torch.device("meta"), pytest.raises(MissingInputError, match="88,791,336 parameters"):
        models.build_model(spec)


def test_load_pretrained_rejects_missing_keys_and_truncated_files(tmp_path):
    state = models.build_model(smoke.VIT).state_dict()
    del state["head.bias"]
    save_file(state, tmp_path / "partial")
    (tmp_path / "truncated").write_bytes((tmp_path / "partial").read_bytes()[:1000])
    for name in ("partial", "truncated"):
        with pytest.raises(MissingInputError, match=f"{name} does not hold the weights"):
            models.load_pretrained(smoke.VIT, tmp_path / name)


def test_load_pretrained_reads_the_pth_file_of_a_url(tmp_path):
    model = models.build_model(smoke.CNN)
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    loaded = models.load_pretrained(replace(smoke.CNN, url="file:"), tmp_path / "weights.pth")
    assert torch.equal(loaded.fc.weight, model.fc.weight)


@pytest.mark.parametrize("spec", [smoke.VIT, smoke.BIT], ids=lambda spec: spec.name)
def test_new_head_is_timms_and_the_body_is_pretrained(spec, tmp_path):
    pretrained = models.build_model(spec).state_dict()
    save_file(pretrained, tmp_path / "weights")
    state = models.load_with_new_head(spec, tmp_path / "weights", 5, seed=3).state_dict()
    torch.manual_seed(3)
    for key, initial in models.build_model(spec, 5).state_dict().items():
        assert torch.equal(state[key], initial if key.startswith("head.") else pretrained[key])


def test_papers_pretrained_models_build_and_have_its_learning_rates():
    low_rates = []
    for spec in PAPER_PRETRAINED_MODELS:
        with torch.device("meta"):
            config = models.build_model(spec).pretrained_cfg  # also checks the parameter count
        assert config["hf_hub_id"] == f"timm/{spec.checkpoint}"
        assert spec.get_upscaling("native").mean == config["mean"]
        for task in (CIFAR10, CIFAR100):
            if get_published_learning_rate(spec, task) == 0.0001:
                low_rates.append((spec.name, task.table))
    expected = [("bit_r50x1", 5), ("vit_l16", 4), ("bit_r50x3_21k", 5), ("bit_r101x3_21k", 5)]
    assert low_rates == expected


def test_describe_model_pins_the_tag_and_lists_the_names_for_a_misspelling():
    assert models.describe_model("timm/resnet18.a1_in1k") == IMAGENET_MODELS["resnet18"]
    untagged = models.describe_model("resnet34")
    assert (untagged.checkpoint, round(untagged.gmacs, 1)) == ("resnet34.a1_in1k", 3.7)
    fixed = models.describe_model("vit_tiny_patch16_384")
    assert (fixed.family, fixed.get_upscaling("native").crop) == ("ViT", 384)
    with pytest.raises(PaperlibError, match=r"'vit_l61'.*vit_l16_21k.*timm"):
        models.describe_model("vit_l61")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vit_tiny_patch16_224.augreg_in21k", "21,843 outputs"),
        ("resnet50_clip_gap.openai", "has 0 outputs"),
        ("volo_d4_448.sail_in1k", "crop_pct=1.15"),
    ],
)
def test_check_imagenet_model_names_the_cause(name, message):
    with pytest.raises(PaperlibError, match=message):
        models.check_imagenet_model(models.describe_model(name))


@pytest.mark.parametrize(
    "name", ["bit_r50x1", "swsl_resnext50_32x4d", "vit_l32", "convnext_b", "resnet18"]
)
def test_shipped_sizes_equal_a_fresh_count(name):
    assert models.measure_model(SIZED_MODELS[name]) == tuple(SIZES.loc[name])


def test_shipped_sizes_agree_with_the_catalog():
    for name, spec in SIZED_MODELS.items():
        parameter_count, multiply_adds = SIZES.loc[name]
        assert (parameter_count, round(multiply_adds / 1e9, 1)) == (
            spec.parameter_count,
            spec.gmacs,
        )


@pytest.mark.parametrize("patch", [16, 32])
@pytest.mark.parametrize(("letter", "width", "depth"), [("b", 768, 12), ("l", 1024, 24)])
def test_shipped_vit_sizes_equal_the_closed_form(letter, width, depth, patch):
    patches, pixels = (224 // patch) ** 2, 3 * patch**2
    tokens = patches + 1
    embedding = (pixels + 1) * width + (tokens + 1) * width
    parameters = embedding + depth * (12 * width**2 + 13 * width) + 2 * width + 1000 * (width + 1)
    block = 12 * tokens * width**2 + 2 * tokens**2 * width
    multiply_adds = patches * pixels * width + depth * block + 1000 * width
    assert tuple(SIZES.loc[f"vit_{letter}{patch}"]) == (parameters, multiply_adds)
