"""The optimized inference loop against plain timm, on the fastest device present."""

import errno
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_sample_image
from torchvision import transforms

from paperlib.catalog import smoke
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.catalog.preprocessing import MODES, PAPER
from paperlib.compute.classifier import TimmClassifier
from paperlib.compute.device import Device, select_device
from paperlib.compute.inference import run_inference
from paperlib.compute.memory import convert_out_of_memory
from paperlib.compute.models import build_model, describe_model, load_pretrained
from paperlib.compute.pixel_cache import PixelCache
from paperlib.compute.transforms import InputTransform, upscale_pixels
from paperlib.data.decoding import load_pixels
from paperlib.data.loader import ImageSource, open_files
from paperlib.errors import JobFailedError
from tests.support import plain_loop
from tests.support.plain_loop import (
    ONE_OF_EACH_FAMILY,
    compute_relative_error,
    create_random_model,
    normalize_pixels,
)

CPU = Device("cpu", "float32", "CPU")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    china, flower = (Image.fromarray(load_sample_image(f"{n}.jpg")) for n in ("china", "flower"))
    china.save(directory / "wide.jpg")
    flower.resize((301, 450)).convert("L").save(directory / "tall_grey.jpg")
    flower.resize((97, 90)).convert("RGBA").save(directory / "small.png")
    return sorted(directory.iterdir())


def open_paths(paths, preprocessing):
    return open_files({f"{i}/{path.name}": path for i, path in enumerate(paths)}, preprocessing)


def generate_images(count, size=32):
    pixels = np.random.default_rng(0).integers(256, size=(count, size, size, 3), dtype=np.uint8)
    return ImageSource(np.arange(count).astype(str), pixels=pixels)


def test_parity_models_cover_every_family():
    families = {IMAGENET_MODELS[name].family for name in ONE_OF_EACH_FAMILY}
    assert families == {model.family for model in IMAGENET_MODELS.values()}


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_logits_match_a_plain_float32_loop(name, photos, tmp_path):
    spec = IMAGENET_MODELS[name]
    model = create_random_model(spec.checkpoint)
    save_file(model.state_dict(), tmp_path / "weights")
    expected = plain_loop.compute_logits(model, photos, "paper")
    # Each precision that some device selects. Emulated mixed precision is slow: one image.
    cases = [("float32", 3, 1e-4), ("float16", 1, 3e-2)]
    if spec.family != "BiT":
        cases.append(("bfloat16", 1, 3e-2))
    for precision, count, tolerance in cases:
        model = load_pretrained(spec, tmp_path / "weights")
        classifier = TimmClassifier(model, select_device(precision))
        logits = run_inference(classifier, open_paths(photos[:count], PAPER), PAPER)["logits"]
        assert compute_relative_error(logits, expected[:count]) < tolerance, precision
        # The logits of a 16-bit head would survive this rounding.
        assert (torch.from_numpy(logits).bfloat16().float().numpy() != logits).mean() > 0.9
        assert (logits.astype(np.float16) != logits).mean() > 0.9


@pytest.mark.parametrize("name", ["swin_tiny_patch4_window7_224", "resnetblur50"])
def test_model_with_unsaved_buffers_runs_under_its_native_preprocessing(name, photos, tmp_path):
    spec = describe_model(name)
    model = create_random_model(spec.checkpoint)
    save_file(model.state_dict(), tmp_path / "weights")
    loaded = load_pretrained(spec, tmp_path / "weights")
    classifier = TimmClassifier(loaded, select_device("float32"), embeddings=True)
    outputs = run_inference(classifier, open_paths(photos[:1], spec.native), spec.native)
    expected = plain_loop.compute_logits(model, photos[:1], "native")
    assert compute_relative_error(outputs["logits"], expected) < 1e-4
    assert outputs["embedding"].shape == (1, model.num_features)


# After the catalog: a squashed image, and a crop fraction of 0.965 at 384 pixels.
@pytest.mark.parametrize(
    "name", [*IMAGENET_MODELS, "convnext_tiny.in12k_ft_in1k_384", "tf_efficientnet_b4.in1k"]
)
def test_inputs_equal_those_of_timms_transform(name, photos):
    spec = IMAGENET_MODELS.get(name) or describe_model(name)
    with torch.device("meta"):
        model = build_model(spec)  # also checks the parameter count
    if spec.url is None:
        assert model.pretrained_cfg["hf_hub_id"] == f"timm/{spec.checkpoint}"
    for mode in MODES:
        preprocessing = spec.get_preprocessing(mode)
        for path in photos:
            pixels = torch.tensor(load_pixels(path, preprocessing)).permute(2, 0, 1)
            expected = plain_loop.create_transform(model, mode)(Image.open(path).convert("RGB"))
            assert torch.equal(InputTransform(preprocessing, CPU)(pixels[None])[0], expected)


def test_normalized_white_depends_on_the_preprocessing():
    white, vit = torch.full((1, 3, 224, 224), 255, dtype=torch.uint8), IMAGENET_MODELS["vit_b16"]
    assert InputTransform(vit.paper, CPU)(white)[0, 0, 0, 0] == pytest.approx(2.249, abs=5e-4)
    assert InputTransform(vit.native, CPU)(white)[0, 0, 0, 0] == 1


def test_downscaling_and_upscaling_give_pillows_pixels(tmp_path):
    photo = Image.fromarray(generate_images(1, 400).pixels[0, :300])
    photo.save(tmp_path / "photo.png")
    steps = [transforms.Resize(256), transforms.CenterCrop(224), *map(transforms.Resize, (32, 224))]
    expected = transforms.PILToTensor()(transforms.Compose(steps)(photo))
    pixels = torch.tensor(load_pixels(tmp_path / "photo.png", PAPER, downscaled_size=32))
    assert torch.equal(upscale_pixels(pixels.permute(2, 0, 1)[None], 224)[0], expected.float())


@pytest.mark.parametrize("thread_count", [2, 3])
def test_threads_keep_the_row_order_and_the_thread_count(thread_count):
    model, images, original_count = (
        build_model(smoke.VIT),
        generate_images(45),
        torch.get_num_threads(),
    )
    with torch.no_grad():
        inputs = normalize_pixels(images.pixels, smoke.VIT.paper)
        logits, embeddings = model(inputs), model.forward_features(inputs)[:, 0]
    classifier = TimmClassifier(model, select_device("float32"), embeddings=True)
    torch.set_num_threads(thread_count)
    try:
        outputs = run_inference(classifier, images, smoke.VIT.paper)
        assert torch.get_num_threads() == thread_count
    finally:
        torch.set_num_threads(original_count)
    np.testing.assert_allclose(outputs["logits"], logits, atol=1e-5)
    np.testing.assert_allclose(outputs["embedding"], embeddings, atol=1e-5)


@pytest.mark.parametrize("name", ["test_vit", "test_vit3", "test_convnext", "test_resnet"])
def test_embedding_is_the_input_of_timms_head(name):
    torch.manual_seed(0)
    model, images = timm.create_model(name).eval(), generate_images(5, 160)
    preprocessing = replace(PAPER, crop=160)
    inputs = normalize_pixels(images.pixels, preprocessing)
    with torch.no_grad():
        features = model.forward_features(inputs)
        expected = {
            "logits": model.forward_head(features),
            "embedding": model.forward_head(features, pre_logits=True),
        }
        if name == "test_convnext":
            expected["norm_before"] = features.mean((2, 3)).norm(dim=1)
        elif name == "test_vit":
            norm, model.norm = model.norm, torch.nn.Identity()
            expected["norm_before"] = model.forward_features(inputs)[:, 0].norm(dim=1)
            model.norm = norm
    classifier = TimmClassifier(model, select_device("float32"), embeddings=True, norms=True)
    outputs = run_inference(classifier, images, preprocessing)
    assert outputs.keys() == expected.keys()
    for key, array in outputs.items():
        np.testing.assert_allclose(array, expected[key], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("compiler", [None, "no-such-compiler"])
def test_long_job_gives_the_same_outputs_with_or_without_a_compiler(compiler, caplog):
    from torch._inductor import config as inductor

    if select_device().kind != "cpu" or not (compiler or shutil.which("g++")):
        pytest.skip("this tests compilation on a CPU, which needs a C++ compiler")
    model, images = build_model(smoke.BIT), generate_images(39)
    expected = model(normalize_pixels(images.pixels, smoke.BIT.paper)).detach().numpy()
    classifier = TimmClassifier(model, select_device("float32"), embeddings=True)
    original_count, eager_sizes = torch.get_num_threads(), []

    def run_eagerly(batch):
        eager_sizes.append(len(batch))
        return model.forward_features(batch)

    torch.set_num_threads(2)
    try:
        with inductor.patch({"cpp.cxx": (compiler,), "fx_graph_cache": False} if compiler else {}):
            classifier.prepare(1e9, smoke.BIT.paper)
        classifier.model = SimpleNamespace(
            forward_features=run_eagerly, forward_head=model.forward_head
        )
        with torch.compiler.set_stance("fail_on_recompile"):
            outputs = run_inference(classifier, images, smoke.BIT.paper)
    finally:
        torch.set_num_threads(original_count)
    assert compute_relative_error(outputs["logits"], expected) < 1e-4
    assert len(outputs["embedding"]) == 39
    assert sum(eager_sizes) == (39 if compiler else 3)
    assert ("without torch.compile" in caplog.text) == bool(compiler)


def test_non_finite_logits_are_never_stored(photos, tmp_path):
    model = build_model(smoke.VIT)
    model.head.bias.data[3] = torch.nan
    classifier, images = TimmClassifier(model, select_device()), open_paths(photos, smoke.VIT.paper)
    with pytest.raises(JobFailedError, match=r"small\.png are not finite"):
        run_inference(classifier, images, smoke.VIT.paper, resume_directory=tmp_path)
    assert not list(tmp_path.glob("*.npz"))


def test_unwritable_caches_do_not_lose_the_result(photos, tmp_path, monkeypatch, caplog):
    classifier = TimmClassifier(build_model(smoke.VIT), select_device("float32"))
    arguments = classifier, open_paths(photos * 200, smoke.VIT.paper), smoke.VIT.paper
    expected, cache = run_inference(*arguments), PixelCache(tmp_path)

    def fail_to_write(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "save", fail_to_write)
    monkeypatch.setattr(np, "savez", fail_to_write)
    outputs = run_inference(*arguments, resume_directory=tmp_path / "chunks", pixel_cache=cache)
    cache.close()
    np.testing.assert_array_equal(outputs["logits"], expected["logits"])
    assert caplog.text.count("No space left on device") == 1


@pytest.mark.parametrize(("feature", "expected"), [("avx2", "float32"), ("amx_bf16", "bfloat16")])
def test_cpu_gets_bfloat16_only_with_hardware_support(feature, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "A", feature: True})
    assert select_device().precision == expected
    assert select_device(family="BiT").precision == "float32"


@pytest.mark.parametrize("max_batch_size", [3, 0])
def test_out_of_memory_halves_the_batch_size(max_batch_size):
    model, device, sizes = build_model(smoke.VIT), select_device("float32"), []
    arguments = generate_images(132), smoke.VIT.paper
    expected = run_inference(TimmClassifier(model, device), *arguments)["logits"]

    def allocate_memory(_, inputs):
        sizes.append(len(inputs[0]))
        if sizes[-1] > max_batch_size:
            raise torch.OutOfMemoryError

    model.patch_embed.register_forward_pre_hook(allocate_memory)
    classifier = TimmClassifier(model, device)
    if not max_batch_size:
        with pytest.raises(JobFailedError, match="even one image"), convert_out_of_memory():
            run_inference(classifier, *arguments)
        return
    np.testing.assert_allclose(run_inference(classifier, *arguments)["logits"], expected, atol=1e-5)
    assert sizes[0] > max_batch_size
    assert sizes == sorted(sizes, reverse=True)  # the second chunk starts at the size that fitted
