from types import SimpleNamespace

import pytest

from paperlib import config as config_module
from paperlib.catalog.cifar import CIFAR10, CIFAR100
from paperlib.catalog.models import PRETRAINED_MODELS
from paperlib.config import FinetuneConfig, InferenceConfig, SnapshotConfig, load_config
from paperlib.errors import PaperlibError


def test_load_config_parses_strings():
    config = load_config(
        InferenceConfig, scale="Quick ", compute="false", images="500", preprocessing="BOTH"
    )
    assert (config.scale, config.compute, config.images) == ("quick", False, 500)
    assert config.modes == ("paper", "native")


def test_load_config_reads_only_parameters_from_a_namespace():
    namespace = {"scale": "quick", "images": None, "bins": 10, "draws": 300, "np": object()}
    config = load_config(InferenceConfig, namespace, draws=500)
    assert (config.images, config.bins, config.draws) == (1000, 10, 500)


@pytest.mark.parametrize(
    ("config_type", "parameters", "message"),
    [
        (InferenceConfig, {"modle": "x"}, "parameter 'modle'.*model"),
        (InferenceConfig, {"scale": "tiny"}, "scale 'tiny'.*paper, quick, smoke"),
        (InferenceConfig, {"preprocessing": "timm"}, "preprocessing is 'timm'.*'native'"),
        (InferenceConfig, {"compute": "perhaps"}, "compute is 'perhaps'.*boolean"),
        (InferenceConfig, {"extra": "imagenet-9"}, "extra is .*'imagenet_c', 'imagenet_9'"),
        (InferenceConfig, {"ood": "no/such/path"}, "ood is 'no/such/path'.*existing directory"),
        (InferenceConfig, {"images": 0}, "images is 0.*100.*'all'"),
        (InferenceConfig, {"bins": 0}, "bins is 0.*from 1"),
        (InferenceConfig, {"model": ","}, "model is ','"),
        (InferenceConfig, {"compute": False, "recompute": True}, "Remove one"),
        (FinetuneConfig, {"lr": True}, "lr is True"),
        (FinetuneConfig, {"optimizer": "adam"}, "optimizer is 'adam'.*'sgd' or 'adamw'"),
        (FinetuneConfig, {"weight_decay": -1}, "weight_decay is -1.*from 0 to 1"),
        (FinetuneConfig, {"outliers": "."}, "outliers applies to your own directory"),
        (SnapshotConfig, {"lr": "pick"}, "lr is 'pick'"),
        (SnapshotConfig, {"dataset": "."}, "dataset is a directory"),
    ],
)
def test_load_config_names_an_invalid_parameter_and_its_values(config_type, parameters, message):
    with pytest.raises(PaperlibError, match=message):
        load_config(config_type, **parameters)


@pytest.mark.parametrize(
    ("status", "device_count", "expected"), [(0, 1, "paper"), (0, 0, "quick"), (100, 1, "quick")]
)
def test_default_scale_follows_the_cuda_driver(status, device_count, expected, monkeypatch):
    def count_devices(reference):
        reference._obj.value = device_count
        return 0

    driver = SimpleNamespace(cuInit=lambda _: status, cuDeviceGetCount=count_devices)
    monkeypatch.setattr(config_module, "find_library", lambda _: "libcuda")
    monkeypatch.setattr(config_module, "CDLL", lambda _: driver)
    assert config_module.get_default_scale.__wrapped__() == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("none", ()),
        (None, ()),
        ("ImageNet_9, imagenet_c,imagenet_9", ("imagenet_9", "imagenet_c")),
        (["imagenet_c"], ("imagenet_c",)),
    ],
)
def test_extra_accepts_text_or_a_list(value, expected):
    assert load_config(InferenceConfig, scale="quick", extra=value).extra == expected


def test_a_directory_name_may_contain_a_comma(tmp_path):
    directory = tmp_path / "cats, dogs"
    directory.mkdir()
    assert load_config(InferenceConfig, ood=str(directory)).ood == (str(directory),)


def test_model_names_fold_the_case_of_catalog_names_only():
    config = load_config(InferenceConfig, model="ViT_L16, Runs/Best.pt,vit_l16")
    assert config.model_names == ("vit_l16", "Runs/Best.pt")


@pytest.mark.parametrize(
    ("name", "task", "expected"),
    [
        ("vit_l16", CIFAR10, 0.0001),
        ("vit_l16", CIFAR100, 0.001),
        ("bit_r50x3_21k", CIFAR100, 0.0001),
        ("convnext_b", CIFAR10, 0.001),
    ],
)
def test_paper_scale_uses_the_published_learning_rate(name, task, expected):
    config = load_config(FinetuneConfig, scale="paper")
    assert config.get_learning_rates(PRETRAINED_MODELS[name], task) == (expected,)
