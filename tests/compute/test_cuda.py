"""The CUDA path against a plain timm loop in eager float32. Most of these tests need a GPU."""

import copy
import warnings
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

from paperlib.catalog.cifar import CIFAR10
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.catalog.training import RunSpec, TrainingConfig
from paperlib.compute import cuda
from paperlib.compute.classifier import TimmClassifier
from paperlib.compute.device import FAST_CUDA_VARIABLE, Device, has_supported_gpu, select_device
from paperlib.compute.inference import run_inference
from paperlib.compute.training import (
    BatchLoader,
    StepRunner,
    create_optimizer,
    sample_batch,
    train_model,
)
from paperlib.data.loader import ImageSource, open_files
from paperlib.errors import JobFailedError

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

SPEC = IMAGENET_MODELS["vit_b16"]
PREPROCESSING = SPEC.get_upscaling("paper")
CPU = Device("cpu", "float32", "CPU")
GRAPH = cuda.CudaOptions(graph=True)
ARCHITECTURES = {
    "vit": ("vit_tiny_patch16_224", {"depth": 3}),
    "bit": ("resnetv2_50x1_bit", {"zero_init_last": False}),
    "resnet": ("resnet18", {"layers": (1, 1, 1, 1)}),
    "convnext": ("convnext_atto", {"depths": (1, 1, 1, 1), "ls_init_value": 0.1}),
}


@pytest.fixture(autouse=True)
def enable_fast_cuda(monkeypatch):
    monkeypatch.setenv(FAST_CUDA_VARIABLE, "1")


def create_model(name):
    torch.manual_seed(0)
    architecture, arguments = ARCHITECTURES[name]
    model = timm.create_model(architecture, num_classes=10, **arguments)
    if name == "bit":  # timm's constructor fixes the depth
        for stage in model.stages:
            stage.blocks = stage.blocks[:1]
    return model


def create_images(count):
    random = np.random.default_rng(0)
    labels = random.integers(10, size=count)
    colors = random.integers(64, 192, size=(10, 1, 1, 3))
    pixels = colors[labels] + random.integers(-64, 64, size=(count, 32, 32, 3))
    return ImageSource(np.arange(count).astype(str), labels, pixels.astype(np.uint8))


def define_run(**changes):
    """Two epochs of six full batches and one partial batch."""
    training = TrainingConfig(0.001, epochs=2, batch_size=16, train_images=105)
    return RunSpec(SPEC, CIFAR10, replace(training, **changes), PREPROCESSING)


def transform_with_pillow(pixels):
    images = [Image.fromarray(image).resize((224, 224), Image.BILINEAR) for image in pixels]
    inputs = (np.stack(images) / 255 - PREPROCESSING.mean) / PREPROCESSING.std
    return torch.from_numpy(inputs).float().permute(0, 3, 1, 2)


def flatten_weights(model):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def train_plainly(model, run, device="cuda"):
    images, losses = create_images(run.training.train_images), []
    optimizer = create_optimizer(model.to(device).train(), run.training)
    for step in range(run.training.step_count):
        indices, flip_mask = (tensor.numpy() for tensor in sample_batch(run.training, step))
        pixels = images.pixels[indices]
        pixels[flip_mask] = pixels[flip_mask, :, ::-1]
        optimizer.zero_grad()
        with cuda.configure_cudnn():
            logits = model(transform_with_pillow(pixels).to(device))
            loss = cross_entropy(logits, torch.from_numpy(images.labels[indices]).to(device))
            loss.backward()
        optimizer.param_groups[0]["lr"] = run.training.get_learning_rate(step)
        optimizer.step()
        losses.append(loss.item())
    return losses


def train(model, run, directory, options, device=None):
    images = create_images(run.training.train_images)
    paths = directory / "checkpoint.pt", directory / "log.csv"
    return train_model(model, images, run, device or select_device(), *paths, options=options)


def assert_same_training(model, losses, run, name, device="cuda"):
    reference = create_model(name)
    initial_weights = flatten_weights(reference)
    assert losses == pytest.approx(train_plainly(reference, run, device), rel=0.01)
    updates = [(flatten_weights(m) - initial_weights).numpy() for m in (model, reference)]
    assert compute_relative_error(*updates) < 0.05


@requires_gpu
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_compiled_and_graphed_training_matches_plain_float32(name, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("paperlib.catalog.training.MILESTONES", (1,))
    model, run = create_model(name), define_run()
    history = train(model, run, tmp_path, cuda.CudaOptions(compile=True, graph=True))
    assert "without torch.compile" not in caplog.text
    assert_same_training(model, history.loss, run, name)


@requires_gpu
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("first_device", [CPU, None], ids=["cpu", "cuda"])
def test_graphed_training_resumes_from_any_device(optimizer, first_device, tmp_path, monkeypatch):
    monkeypatch.setattr("paperlib.compute.training_state.MIN_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("paperlib.compute.training_state.MAX_SAVE_TIME_FRACTION", 1e9)
    run = define_run(optimizer=optimizer, learning_rate=1e-4, weight_decay=0.01)
    first_options = cuda.CudaOptions(graph=first_device is None)
    train(create_model("vit"), run.truncate_epochs(1), tmp_path, first_options, first_device)
    model = create_model("vit")
    history = train(model, run, tmp_path, GRAPH)
    assert len(history.devices) == 2
    assert_same_training(model, history.loss, run, "vit")


@requires_gpu
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("options", [cuda.CudaOptions(), GRAPH], ids=["eager", "graph"])
def test_step_does_not_synchronize_with_the_host(optimizer, options):
    run, device = define_run(optimizer=optimizer), select_device()
    runner = StepRunner(create_model("resnet"), run, device, options)
    runner.configure_optimizer()
    loader = BatchLoader(create_images(105), run.training, device)
    for step in range(4):
        runner.run_step(loader.load_batch(step), 0.001)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = runner.run_step(loader.load_batch(4), 0.001)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics.isfinite().all()
    runner.release_graph()


@requires_gpu
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_default_cuda_path_matches_plain_float32(name, tmp_path, monkeypatch):
    monkeypatch.delenv(FAST_CUDA_VARIABLE)
    model, run = create_model(name), define_run()
    assert_same_training(model, train(model, run, tmp_path, None).loss, run, name)
    assert_same_inference(name, gmacs=0)


@requires_gpu
def test_overflow_in_the_first_step_leaves_weights_and_momentum_unchanged():
    run, device, model = define_run(), select_device("float16"), create_model("vit")
    initial_weights = flatten_weights(model)
    runner = StepRunner(model, run, device, cuda.CudaOptions())
    runner.scaler = torch.amp.GradScaler(init_scale=1e30)
    runner.configure_optimizer()
    runner.run_step(BatchLoader(create_images(105), run.training, device).load_batch(0), 0.001)
    assert torch.equal(flatten_weights(model), initial_weights)
    assert not any(state["momentum_buffer"].any() for state in runner.optimizer.state.values())


@requires_gpu
def test_small_gpu_accumulates_gradients(tmp_path):
    model, run = create_model("vit"), define_run(batch_size=512, train_images=1100)
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 700_000_000  # the full batch needs about 2 GB
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    failure_count = torch.cuda.memory_stats().get("num_ooms", 0)
    try:
        history = train(model, run, tmp_path, GRAPH)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failure_count
    assert_same_training(model, history.loss, run, "vit")


@requires_gpu
def test_graphed_training_names_the_first_non_finite_step(tmp_path):
    model = create_model("vit")
    model.head.bias.data[0] = torch.nan
    with pytest.raises(JobFailedError, match="loss became nan at step 1 of 14"):
        train(model, define_run(), tmp_path, GRAPH)


@requires_gpu
@pytest.mark.parametrize("gmacs", [0, cuda.COMPILE_THRESHOLD_GMACS], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_inference_matches_plain_float32(name, gmacs):
    assert_same_inference(name, gmacs)


def assert_same_inference(name, gmacs):
    model, images = create_model(name).eval(), create_images(600)
    classifier = TimmClassifier(copy.deepcopy(model), select_device(), embeddings=True)
    classifier.prepare(gmacs, PREPROCESSING)
    outputs = run_inference(classifier, images, PREPROCESSING)
    assert classifier.compiler.is_enabled == bool(gmacs)
    with torch.no_grad(), cuda.configure_cudnn():
        batches = transform_with_pillow(images.pixels).split(100)
        expected = torch.cat([model.cuda()(batch.cuda()) for batch in batches]).cpu().numpy()
    assert compute_relative_error(outputs["logits"], expected) < 0.005
    assert len(outputs["embedding"]) == 600


@requires_gpu
def test_decoding_in_processes_keeps_the_image_order(tmp_path, monkeypatch):
    monkeypatch.setattr("paperlib.data.loader.MIN_IMAGES_FOR_PROCESSES", 0)
    images = create_images(1100)
    files = {image_id: tmp_path / f"{image_id}.png" for image_id in images.ids}
    for path, pixels in zip(files.values(), images.pixels, strict=True):
        Image.fromarray(pixels).save(path)
    classifier = TimmClassifier(create_model("vit"), select_device())
    expected = run_inference(classifier, images, PREPROCESSING)["logits"]
    actual = run_inference(classifier, open_files(files, PREPROCESSING), PREPROCESSING)["logits"]
    np.testing.assert_array_equal(actual, expected)


def test_patch_projection_equals_the_convolution():
    model, inputs = create_model("vit"), torch.randn(2, 3, 224, 224)
    expected = model.patch_embed(inputs)
    cuda.replace_patch_convolution(model)
    assert type(model.patch_embed.proj) is cuda.PatchProjection
    torch.testing.assert_close(model.patch_embed(inputs), expected)


def test_training_continues_eagerly_if_compilation_fails(tmp_path, monkeypatch, caplog):
    def fail_to_compile(*_):
        raise RuntimeError("no compiler")

    compile_function = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda *args, **_: compile_function(*args, backend=fail_to_compile)
    )
    model, run = create_model("vit"), define_run(batch_size=2, train_images=3, epochs=1)
    history = train(model, run, tmp_path, cuda.CudaOptions(compile=True), CPU)
    assert caplog.text.count("Continuing without torch.compile") == 1
    assert_same_training(model, history.loss, run, "vit", "cpu")


def test_only_long_jobs_of_supported_architectures_are_compiled():
    model, gpu = create_model("vit"), Device("cuda", "float16", "GPU", is_fast_cuda=True)
    full_recipe, quick_recipe = (3 * SPEC.gmacs * 3e6, 23_460), (3 * SPEC.gmacs * 4000, 250)
    assert cuda.select_cuda_options(model, gpu, *full_recipe) == cuda.CudaOptions(True, True)
    assert cuda.select_cuda_options(model, gpu, *quick_recipe) == GRAPH
    assert cuda.select_cuda_options(model, CPU, *full_recipe) == cuda.CudaOptions()
    assert cuda.select_cuda_options(torch.nn.Identity(), gpu, *full_recipe) == cuda.CudaOptions()


@pytest.mark.parametrize(("capability", "is_supported"), [((7, 0), False), ((7, 5), True)])
def test_gpu_below_the_builds_kernels_gets_one_line(capability, is_supported, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_100", "sm_75", "compute_120"])
    assert has_supported_gpu.__wrapped__() == is_supported
    assert len(caplog.messages) == (0 if is_supported else 1)
    if not is_supported:
        assert "compute capability 7.0" in caplog.text
        assert "needs 7.5" in caplog.text


@pytest.mark.parametrize(("value", "is_enabled"), [("", False), ("0", False), ("1", True)])
def test_fast_cuda_is_opt_in(value, is_enabled, monkeypatch):
    monkeypatch.setenv(FAST_CUDA_VARIABLE, value)
    monkeypatch.setattr("paperlib.compute.device.has_supported_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    options = cuda.select_cuda_options(create_model("vit"), select_device(), 1e9, 23_460)
    assert options == cuda.CudaOptions(is_enabled, is_enabled)


def test_old_driver_gets_one_line(monkeypatch, caplog):
    def report_old_driver():
        message = "CUDA initialization: The NVIDIA driver is too old (found version 12040). More."
        warnings.warn(message, stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", report_old_driver)
    assert not has_supported_gpu.__wrapped__()
    (message,) = caplog.messages
    assert "(The NVIDIA driver is too old (found version 12040)). Update the driver" in message
