"""The training loop against plain torch, torchvision and Pillow."""

import copy
import errno
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torchvision import transforms

from paperlib.catalog import smoke
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.catalog.training import RunSpec, TrainingConfig
from paperlib.compute import cuda, training, training_state
from paperlib.compute.device import select_device
from paperlib.compute.models import build_model
from paperlib.compute.training import sample_batch
from paperlib.compute.transforms import InputTransform
from paperlib.data.loader import ImageSource
from paperlib.errors import JobFailedError

GENERATOR = np.random.default_rng(0)
PIXELS = GENERATOR.integers(256, size=(44, 32, 32, 3), dtype=np.uint8)
IMAGES = ImageSource(np.arange(44).astype(str), GENERATOR.integers(5, size=44), PIXELS)
only_on_cpu = pytest.mark.skipif(select_device().kind != "cpu", reason="needs determinism")


def define_run(spec, **changes):
    config = TrainingConfig(0.01, epochs=2, batch_size=20, train_images=44)
    return RunSpec(spec, smoke.TASK, replace(config, **changes), spec.get_upscaling("paper"))


def create_model(spec):
    torch.manual_seed(0)
    return build_model(spec, 5)


def train_model(model, run, directory, precision="float32", callbacks=None):
    paths = directory / "checkpoint.pt", directory / "log.csv"
    return training.train_model(model, IMAGES, run, select_device(precision), *paths, callbacks)


def transform_with_pillow(pixels, is_flipped, preprocessing):
    image = transforms.Resize(preprocessing.crop)(Image.fromarray(pixels))
    tensor = transforms.ToTensor()(image.transpose(Image.FLIP_LEFT_RIGHT) if is_flipped else image)
    return transforms.Normalize(preprocessing.mean, preprocessing.std)(tensor)


def test_upscaling_on_the_device_gives_pillows_pixels():
    preprocessing, device = IMAGENET_MODELS["vit_b16"].get_upscaling("paper"), select_device()
    pixels = torch.tensor(PIXELS[:8], device=device.kind).permute(0, 3, 1, 2)
    flip_mask = torch.arange(8, device=device.kind) % 2 == 1
    inputs = InputTransform(preprocessing, device)(pixels, flip_mask).cpu()
    expected = [transform_with_pillow(PIXELS[i], i % 2, preprocessing) for i in range(8)]
    torch.testing.assert_close(inputs, torch.stack(expected), rtol=0, atol=1e-5)


def test_schedule_equals_multistep_lr_over_60_epochs():
    config, optimizer = TrainingConfig(0.001), torch.optim.SGD([torch.zeros(1)], 0.001)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [20, 40], 0.1)
    expected = []
    for _ in range(60):
        expected += schedule.get_last_lr() * len(range(0, 50_000, 128))
        optimizer.step()
        schedule.step()
    assert list(map(config.get_learning_rate, range(config.step_count))) == pytest.approx(expected)


def test_each_epoch_has_every_image_once_in_a_new_order_with_half_flipped():
    config = TrainingConfig(0.1, train_images=1000)
    indices, flip_masks = zip(*(sample_batch(config, step) for step in range(16)), strict=True)
    first, second = torch.cat(indices[:8]).tolist(), torch.cat(indices[8:]).tolist()
    assert sorted(first) == sorted(second) == list(range(1000))
    assert first != second
    assert 450 < torch.cat(flip_masks[:8]).sum() < 550
    assert sample_batch(replace(config, seed=1), 0)[0].tolist() != first[:128]


@pytest.mark.parametrize(
    ("spec", "optimizer_name", "weight_decay"),
    [
        *((spec, "sgd", 0) for spec in (smoke.VIT, smoke.BIT, smoke.CNN)),
        (smoke.VIT, "sgd", 0.5),
        (smoke.CNN, "adamw", 0.5),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_final_weights_equal_a_plain_loops(
    spec, optimizer_name, weight_decay, tmp_path, monkeypatch
):
    """A batch of 20 is accumulated from 16 and 4 images, except with batch norm."""
    monkeypatch.setattr("paperlib.catalog.training.MILESTONES", (1,))
    rate = 0.003 if optimizer_name == "sgd" else 0.0001
    run = define_run(spec, learning_rate=rate, optimizer=optimizer_name, weight_decay=weight_decay)
    model = create_model(spec)
    plain, losses = copy.deepcopy(model).train(), []
    optimizer = torch.optim.SGD(plain.parameters(), rate, momentum=0.9, weight_decay=weight_decay)
    if optimizer_name == "adamw":
        plain.to(memory_format=torch.channels_last)  # Adam amplifies the rounding of a gradient
        optimizer = torch.optim.AdamW(plain.parameters(), rate, weight_decay=weight_decay)
    for step in range(6):
        indices, flip_mask = sample_batch(run.training, step)
        pairs = zip(PIXELS[indices], flip_mask, strict=True)
        inputs = torch.stack([transform_with_pillow(*pair, run.preprocessing) for pair in pairs])
        loss = torch.nn.functional.cross_entropy(
            plain(inputs), torch.tensor(IMAGES.labels[indices])
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.param_groups[0]["lr"] = rate if step < 3 else rate / 10
        optimizer.step()
        losses.append(loss.item())
    assert train_model(model, run, tmp_path).loss == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(model.cpu().state_dict(), plain.state_dict(), atol=2e-5, rtol=1e-3)
    log = pd.read_csv(tmp_path / "log.csv")
    assert log["loss"].tolist() == pytest.approx(losses, rel=1e-4)
    assert log["learning_rate"].tolist() == pytest.approx([rate] * 3 + [rate / 10] * 3)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_mixed_precision_update_is_close_to_float32s(precision, tmp_path):
    initial = torch.nn.utils.parameters_to_vector(create_model(smoke.VIT).parameters())
    updates = []
    for name in ("float32", precision):
        model = create_model(smoke.VIT)
        train_model(model, define_run(smoke.VIT), tmp_path, name)
        updates.append(torch.cat([p.cpu().flatten() for p in model.parameters()]) - initial)
    assert 0 < (updates[1] - updates[0]).norm() / updates[0].norm() < 0.03


def compute_gradients(spec, max_batch_size):
    model, device, run = create_model(spec), select_device("float32"), define_run(spec)

    def allocate_memory(_, inputs):
        if len(inputs[0]) > max_batch_size:
            raise torch.OutOfMemoryError

    next(model.children()).register_forward_pre_hook(allocate_memory)
    runner = training.StepRunner(model, run, device, cuda.CudaOptions())
    runner.run_step(training.BatchLoader(IMAGES, run.training, device).load_batch(0), 0.01)
    return [parameter.grad for parameter in model.parameters()]


def test_gradient_accumulation_gives_the_same_gradient(monkeypatch):
    monkeypatch.setitem(training.MAX_MICRO_BATCH_SIZE, select_device().kind, 512)
    torch.testing.assert_close(compute_gradients(smoke.VIT, 3), compute_gradients(smoke.VIT, 20))
    with pytest.raises(JobFailedError, match="Lower `batch_size`"):
        compute_gradients(smoke.CNN, 3)


def test_non_finite_weights_never_reach_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(training_state.Checkpoint, "is_due", True)
    model = create_model(smoke.VIT)
    model.head.bias.register_hook(lambda gradient: gradient * torch.inf)
    with pytest.raises(JobFailedError, match=r"weights stopped being finite at step \d of 6"):
        train_model(model, define_run(smoke.VIT), tmp_path)
    assert not (tmp_path / "checkpoint.pt").exists()


@only_on_cpu
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("corruption", [None, "zeros", "truncated"])
def test_resumed_run_has_identical_weights_and_log(
    optimizer, corruption, tmp_path, monkeypatch, caplog
):
    run = define_run(smoke.VIT, optimizer=optimizer, learning_rate=0.001)
    expected = create_model(smoke.VIT)
    train_model(expected, run, tmp_path / "uninterrupted")

    def set_checkpoint_due(is_due):
        return lambda: monkeypatch.setattr(training_state.Checkpoint, "is_due", is_due)

    def read_log_and_interrupt():
        assert pd.read_csv(tmp_path / "log.csv")["step"].tolist() == [1, 2, 3, 4]
        raise KeyboardInterrupt

    callbacks = {
        2: set_checkpoint_due(True),
        3: set_checkpoint_due(False),
        4: read_log_and_interrupt,
    }
    with pytest.raises(KeyboardInterrupt):
        train_model(create_model(smoke.VIT), run, tmp_path, callbacks=callbacks)
    path = tmp_path / "checkpoint.pt"
    content = bytearray(path.read_bytes())
    if corruption == "zeros":  # inside one tensor, so that torch.load accepts the file
        tensor = torch.load(path)["network"]["blocks.0.mlp.fc1.weight"]
        start = content.index(tensor.numpy().tobytes())
        content[start : start + 4096] = bytes(4096)
    path.write_bytes(content[:5000] if corruption == "truncated" else content)

    model, restarts = create_model(smoke.VIT), []
    train_model(model, run, tmp_path, callbacks={1: lambda: restarts.append(True)})
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert (tmp_path / "log.csv").read_text() == (tmp_path / "uninterrupted/log.csv").read_text()
    assert bool(restarts) == ("checkpoint.pt is corrupt" in caplog.text) == bool(corruption)


def test_full_disk_during_a_checkpoint_is_an_os_error(tmp_path, monkeypatch):
    class FullFile:
        size = 0

        def write(self, data):
            self.size += len(data)
            if self.size > 50_000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return len(data)

        def flush(self):
            pass

    monkeypatch.setattr(training_state.Checkpoint, "is_due", True)
    monkeypatch.setattr(training_state, "atomic_write", lambda _: nullcontext(FullFile()))
    with pytest.raises(OSError, match="No space left"):
        train_model(create_model(smoke.VIT), define_run(smoke.VIT), tmp_path)
