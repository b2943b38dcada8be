"""Checkpoints as timm, Lightning, torchvision and paperlib write them."""

import json
import os
from argparse import Namespace
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import yaml
from safetensors.torch import save_file
from timm.models._hub import save_for_hf
from timm.utils import CheckpointSaver, ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torchvision import transforms

import paperlib
from paperlib.catalog.labels import get_label_space
from paperlib.compute import models
from paperlib.compute.adapters import find_imagenet_order
from paperlib.compute.checkpoint_files import read_checkpoint
from tests.support.user_models import (
    CLASS_NAMES,
    TINY_CNN,
    TINY_VIT,
    compute_reference_logits,
    create_timm_transform,
    create_tiny_model,
    run_evaluate,
    write_photos,
)

# The defaults of the options of timm's train.py that concern inference.
TIMM_ARGUMENTS = {
    **dict.fromkeys(["gp", "img_size", "in_chans", "input_size", "crop_pct", "mean", "std"]),
    **{"interpolation": "", "train_interpolation": "random", "class_map": "", "model_kwargs": {}},
}


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos()


def predict(model, **options):
    return paperlib.predict(model, "photos", precision="float32", **options)


def assert_logits(predictions, model, transform=None):
    expected = compute_reference_logits(model, transform)
    np.testing.assert_allclose(predictions.logits, expected, atol=2e-5)


def save_with_timm(model, name, ema_model=None, **arguments):
    Path("run").mkdir(exist_ok=True)
    saver = CheckpointSaver(
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        Namespace(**TIMM_ARGUMENTS | arguments, model=name),
        model_ema=ema_model and ModelEmaV3(ema_model),
        checkpoint_dir="run",
    )
    saver.save_checkpoint(0, metric=1.0)
    return "run/model_best.pth.tar"


@pytest.mark.parametrize(
    "name", [TINY_CNN, TINY_VIT, "test_nfnet", "deit_tiny_distilled_patch16_224"]
)
def test_state_dict_gives_the_logits_of_timms_own_loop(name):
    model = create_tiny_model(name)
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    torch.save({"state_dict": state, "args": Namespace(lr=1), "epoch": 3}, "last.pth.tar")
    assert_logits(predict(name, checkpoint="last.pth.tar"), model)


@pytest.mark.parametrize(
    ("name", "constructor", "arguments"),
    [
        (TINY_CNN, {}, {"img_size": 32, "mean": [0.0], "std": [1.0]}),
        (TINY_CNN, {"global_pool": "max"}, {"gp": "max"}),
        (TINY_CNN, {"act_layer": "gelu"}, {"model_kwargs": {"act_layer": "gelu"}}),
        (TINY_CNN, {}, {"input_size": [3, 32, 48], "interpolation": "nearest"}),
        (TINY_CNN, {}, {"img_size": 32, "crop_pct": 1.15}),
        (TINY_VIT, {"img_size": 64}, {"img_size": 64, "crop_pct": 0.8}),
        (TINY_VIT, {"img_size": 32}, {"input_size": [3, 32, 32], "model_kwargs": {"img_size": 32}}),
    ],
)
def test_timm_arguments_determine_the_model_and_preprocessing(name, constructor, arguments):
    model = create_tiny_model(name, **constructor)
    path = save_with_timm(model, name, **arguments)
    transform = create_timm_transform(model, **arguments)
    assert_logits(predict(name, checkpoint=path), model, transform)
    assert_logits(predict(path), model, transform)


def test_settings_in_use_are_printed():
    model = create_tiny_model(global_pool="max")
    path = save_with_timm(model, TINY_CNN, model, gp="max", img_size=32, mean=[0], std=[1])
    output = run_evaluate(f"{path} photos").stdout
    assert "test_resnet (global_pool='max'), EMA weights (--no-ema" in output
    assert "from args in model_best.pth.tar (bilinear to 33, crop 32, mean (0.0, 0.0," in output


def test_ema_weights_are_the_default_and_a_flag_selects_the_others():
    model, average = create_tiny_model(), create_tiny_model(seed=1)
    path = save_with_timm(model, TINY_CNN, average)
    assert_logits(predict(path), average)
    run_evaluate(f"{path} photos --no-ema --precision float32 --save plain.npz")
    assert_logits(paperlib.load("plain.npz"), model)
    torch.save(model.state_dict(), "plain.pt")
    assert (
        "has no EMA weights"
        in run_evaluate(f"{TINY_CNN} photos --checkpoint plain.pt --ema").stderr
    )


def test_timm_checkpoint_implies_timms_class_order_or_its_class_map():
    write_photos("numbered", ["c2", "c10", "C3"], 3)
    path = save_with_timm(create_tiny_model(), TINY_CNN)
    assert paperlib.predict(path, "numbered").classes == ("c2", "C3", "c10")
    Path("map.txt").write_text("c10\nc2\nC3\n")
    path = save_with_timm(create_tiny_model(), TINY_CNN, class_map="map.txt")
    assert paperlib.predict(path, "numbered").classes == ("c10", "c2", "C3")


def test_args_yaml_describes_a_bare_state_dict_next_to_it():
    model = create_tiny_model(global_pool="max")
    arguments = TIMM_ARGUMENTS | {"model": TINY_CNN, "gp": "max", "img_size": 32}
    Path("args.yaml").write_text(yaml.safe_dump(arguments))
    torch.save(model.state_dict(), "clean.pth")
    assert_logits(predict("clean.pth"), model, create_timm_transform(model, img_size=32))


@pytest.mark.parametrize("is_safetensors", [True, False])
def test_timm_hub_export_is_read_with_its_config(is_safetensors):
    model = create_tiny_model(TINY_VIT, img_size=32, global_pool="max")
    data_config = {"input_size": (3, 32, 32), "mean": (0.1, 0.2, 0.3), "crop_mode": "squash"}
    names = sorted(CLASS_NAMES, reverse=True)
    save_for_hf(model, "export", {"label_names": names}, None, is_safetensors, data_config)
    (weights,) = set(Path("export").iterdir()) - {Path("export/config.json")}
    for predictions in (predict("export"), predict(TINY_VIT, checkpoint=weights)):
        assert_logits(predictions, model, create_timm_transform(model, **data_config))
        assert predictions.labels[::3].tolist() == [2, 1, 0]


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "resnet18", "squeezenet1_1"])
def test_torchvision_reference_checkpoint_is_built_by_torchvision(name):
    torch.manual_seed(0)
    model, average = (torchvision.models.get_model(name, num_classes=3).eval() for _ in range(2))
    arguments = Namespace(model=name, val_resize_size=40, val_crop_size=32, interpolation="bicubic")
    entries = {"model": model.state_dict(), "model_ema": AveragedModel(average).state_dict()}
    torch.save(entries | {"args": arguments, "epoch": 0}, "checkpoint.pth")
    transform = transforms.Compose(
        [
            transforms.Resize(40, transforms.InterpolationMode.BICUBIC),
            transforms.CenterCrop(32),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    assert_logits(predict("checkpoint.pth"), average, transform)
    assert_logits(predict("checkpoint.pth", ema=False), model, transform)


@dataclass
class DataConfig:
    root: Path
    image_size: int
    mean: tuple


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrapper", ["none", "compile", "parallel", "average"])
def test_lightning_checkpoint_loads_with_its_hyperparameters(wrapper):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging

    class Classifier(lightning.LightningModule):
        def __init__(self, model_name, class_names, data):
            super().__init__()
            self.save_hyperparameters()
            self.model = create_tiny_model(model_name)
            self.criterion = nn.CrossEntropyLoss(torch.ones(3))

        def training_step(self, batch):
            return self.criterion(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    names = sorted(CLASS_NAMES, reverse=True)
    module = Classifier(TINY_CNN, names, DataConfig(Path("data"), 32, (0.1, 0.2, 0.3)))
    model = module.model
    if wrapper == "compile":
        module.model = torch.compile(model, backend="eager", disable=False)
    elif wrapper == "parallel":
        module.model = nn.DataParallel(model)
    callbacks = [
        ModelCheckpoint(".", "last"),
        *([WeightAveraging()] if wrapper == "average" else []),
    ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        callbacks=callbacks,
    )
    batch = torch.rand(3, 3, 32, 32), torch.arange(3)
    with torch.compiler.set_stance("force_eager"):
        trainer.fit(module.train(), iter([batch, batch, batch]))  # it leaves any average in `model`
    predictions = predict("last.ckpt")
    transform = create_timm_transform(model, img_size=32, mean=(0.1, 0.2, 0.3))
    assert_logits(predictions, model.eval(), transform)
    assert predictions.classes == tuple(names)
    if wrapper == "average":
        assert not np.allclose(
            predict("last.ckpt", ema=False).logits, predictions.logits, atol=1e-4
        )


@pytest.mark.parametrize(
    "entries",
    [
        {"config": {"data": {"mean": [51, 102, 153], "std": 127.5, "interpolation": 3}}},
        {"mean": torch.tensor([0.2, 0.4, 0.6]).view(3, 1, 1), "interpolation": "BICUBIC"},
    ],
)
def test_settings_are_read_in_other_units_and_types(entries):
    model = create_tiny_model()
    torch.save({"model": model.state_dict(), **entries}, "w.pt")
    transform = create_timm_transform(model, mean=(0.2, 0.4, 0.6), interpolation="bicubic")
    assert_logits(predict(TINY_CNN, checkpoint="w.pt"), model, transform)


def test_pytorch_example_checkpoint_gets_that_scripts_preprocessing():
    state = nn.DataParallel(torchvision.models.resnet18(num_classes=3)).state_dict()
    torch.save({"arch": "resnet18", "state_dict": state, "best_acc1": torch.tensor(1.0)}, "w.pt")
    assert "bilinear to 256, crop 224" in predict("w.pt").about["preprocessing"]


def test_ema_attribute_of_a_wrapper_is_selected():
    model, average = create_tiny_model(), create_tiny_model(seed=1)
    wrapper = nn.ModuleDict({"net": model, "model_ema": ModelEmaV3(average)})
    torch.save({"state_dict": wrapper.state_dict()}, "w.ckpt")
    assert_logits(predict(TINY_CNN, checkpoint="w.ckpt"), average)
    assert_logits(predict(TINY_CNN, checkpoint="w.ckpt", ema=False), model)


def test_vit_with_another_image_size_runs_by_either_route():
    model = create_tiny_model(TINY_VIT, img_size=64)
    torch.save(model.state_dict(), "w.pt")
    transform = create_timm_transform(model, img_size=64)
    assert_logits(predict(TINY_VIT, checkpoint="w.pt"), model, transform)
    assert_logits(predict(model), model, transform)
    assert "crop 64" in predict(model, preprocessing="paper").about["preprocessing"]


def test_flags_set_the_preprocessing_of_a_file_without_metadata():
    model = create_tiny_model()
    torch.save(model.state_dict(), "w.pt")
    flags = "--mean 0.1,0.2,0.3 --std 0.5 --image-size 40 --precision float32 --save out.npz"
    run_evaluate(f"{TINY_CNN} photos --checkpoint w.pt {flags}")
    transform = create_timm_transform(model, img_size=40, mean=(0.1, 0.2, 0.3), std=(0.5,))
    assert_logits(paperlib.load("out.npz"), model, transform)


@pytest.mark.parametrize("filename", ["model.safetensors", "epoch-2.safetensors"])
def test_format_1_run_gives_its_classes_and_preprocessing_to_every_snapshot(filename):
    preprocessing = paperlib.Preprocessing(40, 32, "bilinear", (0.1, 0.2, 0.3), (1, 1, 1))
    header = {"preprocessing": asdict(preprocessing), "classes": sorted(CLASS_NAMES, reverse=True)}
    state = create_tiny_model().state_dict()
    save_file(state, "model.safetensors", {"paperlib": json.dumps(header)})
    save_file(state, "epoch-2.safetensors")
    predictions = predict(TINY_CNN, checkpoint=filename)
    expected = predict(create_tiny_model(), preprocessing=preprocessing)
    np.testing.assert_allclose(predictions.logits, expected.logits, atol=1e-5)
    assert (predictions.labels == 2 - expected.labels).all()


@pytest.mark.parametrize(
    "entry",
    [
        {"class_to_idx": dict(zip(sorted(CLASS_NAMES), (2, 0, 1), strict=True))},
        {"classes": np.array(sorted(CLASS_NAMES))[[1, 2, 0]]},
    ],
)
def test_class_names_in_a_checkpoint_determine_the_labels(entry):
    torch.save({"model": create_tiny_model().state_dict(), "best": np.float64(1), **entry}, "w.pt")
    assert predict(TINY_CNN, checkpoint="w.pt").labels[::3].tolist() == [2, 0, 1]


class CallsOnLoad:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_objects_next_to_the_weights_are_never_called():
    entries = {"model": create_tiny_model().state_dict(), "x": CallsOnLoad(open, "ran", "w")}
    torch.save(entries, "w.pt")
    assert read_checkpoint(Path("w.pt")).state.keys() == entries["model"].keys()
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("create_contents", "cause"),
    [
        (lambda: {"state_dict": CallsOnLoad(os.mkdir, "ran")}, "w.pt is not plain weights"),
        (lambda: {"state_dict": CallsOnLoad(open, "ran", "w")}, "is not plain weights"),
        (create_tiny_model, "w.pt is not plain weights"),
        (lambda: create_tiny_model(TINY_VIT).state_dict(), "w.pt does not fit test_resnet"),
        (lambda: {"epoch": 3}, "is not a state dict"),
        (
            lambda: create_tiny_model(class_count=4).state_dict(),
            "4 outputs, which do not fit the 3",
        ),
        (lambda: create_tiny_model(class_count=1).state_dict(), "has a head with 1 outputs"),
        (
            lambda: create_tiny_model().state_dict() | {"fc.bias": torch.full([3], torch.nan)},
            ".png are not finite",
        ),
        (
            lambda: nn.ModuleDict({"a": create_tiny_model(), "b": nn.Linear(3, 3)}).state_dict(),
            "w.pt does not fit test_resnet",
        ),
        (
            lambda: {
                "state_dict": create_tiny_model().state_dict(),
                "args": Namespace(**TIMM_ARGUMENTS, model="resnet50"),
            },
            "was trained as resnet50, according to args in w.pt",
        ),
        (
            lambda: {"model": create_tiny_model().state_dict(), "config": {"mean": "imagenet"}},
            "The settings saved in or next to w.pt cannot be read",
        ),
    ],
)
def test_invalid_checkpoint_is_refused_in_one_line(create_contents, cause):
    torch.save(create_contents(), "w.pt")
    result = run_evaluate(f"{TINY_CNN} photos --checkpoint w.pt --json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in result.stderr.splitlines()[-1]
    assert not Path("ran").exists()


@pytest.mark.parametrize("filename", ["w.pt", "w.safetensors"])
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_truncated_checkpoint_is_refused_in_one_line(filename, fraction):
    (torch.save if filename == "w.pt" else save_file)(create_tiny_model().state_dict(), filename)
    os.truncate(filename, int(fraction * Path(filename).stat().st_size))
    with pytest.raises(paperlib.PaperlibError, match=f"{filename} cannot be read as weights"):
        predict(TINY_CNN, checkpoint=filename)


def test_text_file_is_not_taken_for_a_pickled_object():
    Path("w.pt").write_text("version 1 of a Git LFS pointer")
    with pytest.raises(paperlib.PaperlibError, match="is not a checkpoint, or has the format"):
        read_checkpoint(Path("w.pt"))


def test_imagenet_order_is_found_from_any_spelling():
    names = torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]
    wnids = get_label_space("imagenet").names
    assert find_imagenet_order(names) == find_imagenet_order(wnids) == list(range(1000))
    assert find_imagenet_order([names[1], names[0], *names[2:]])[:3] == [1, 0, 2]
    assert find_imagenet_order(sorted(map(str, range(1000))))[10] == 2
    assert find_imagenet_order([f"species {index}" for index in range(1000)]) is None


def test_chapter_loads_a_checkpoint_with_its_settings_in_imagenet_order():
    model = create_tiny_model(class_count=1000, global_pool="max")
    wnids = get_label_space("imagenet").names
    Path("map.txt").write_text("\n".join([*wnids[1:], wnids[0]]))
    path = save_with_timm(model, TINY_CNN, gp="max", img_size=32, mean=[0], class_map="map.txt")
    spec = models.describe_model(path)
    models.check_imagenet_model(spec)
    assert spec.native == replace(spec.native, resize=33, crop=32, mean=(0, 0, 0))
    assert spec.parameter_count == sum(weight.numel() for weight in model.parameters())
    inputs = torch.rand(2, 3, 32, 32)
    loaded = models.load_pretrained(spec, Path(spec.weights_path))
    torch.testing.assert_close(loaded(inputs), model(inputs).roll(1, dims=1))
    assert models.load_with_new_head(spec, Path(spec.weights_path), 5)(inputs).shape == (2, 5)
