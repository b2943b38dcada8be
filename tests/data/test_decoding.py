"""Decoding single files, and chunks of them in parallel."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from paperlib.catalog.preprocessing import PAPER
from paperlib.data import loader
from paperlib.data.decoding import (
    check_headers,
    decode_image,
    decode_oriented_image,
    load_pixels,
    resize_and_crop,
)
from paperlib.errors import PaperlibError

SMALL = replace(PAPER, resize=10, crop=8)


def create_palette_image():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


def test_cmyk_red_is_decoded_as_red(tmp_path):
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "a.jpg", quality=100)
    assert decode_image(tmp_path / "a.jpg").getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_empty_or_truncated_file_is_named(fraction, tmp_path):
    file = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(file, "JPEG")
    (tmp_path / "bad.jpg").write_bytes(file.getvalue()[: int(fraction * file.tell())])
    with pytest.raises(PaperlibError, match=r"Cannot decode .*bad\.jpg"):
        decode_image(tmp_path / "bad.jpg")


@pytest.mark.parametrize(
    ("image", "name", "options", "expected"),
    [
        (Image.new("L", (4, 4), 77), "grey.png", {}, (77, 77, 77)),
        (Image.new("1", (4, 4), 1), "bits.bmp", {}, (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "print.jpg", {}, (255, 0, 0)),
        (create_palette_image(), "palette.gif", {}, (10, 20, 30)),
        (create_palette_image(), "clear.png", {"transparency": 1}, (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 51)), "faint.png", {}, (255, 204, 204)),
        (Image.new("LA", (4, 4), (0, 0)), "hidden.png", {}, (255, 255, 255)),
        *(
            (Image.fromarray(np.full((4, 4), 257 * 90, np.uint16)), name, {}, (90, 90, 90))
            for name in ("deep.png", "deep.tif", "deep.pgm")
        ),
    ],
)
def test_user_image_is_decoded_as_a_viewer_shows_it(image, name, options, expected, tmp_path):
    image.save(tmp_path / name, **options)
    assert decode_oriented_image(tmp_path / name).getpixel((1, 1)) == expected


def test_exif_orientation_applies_only_to_user_images(tmp_path):
    path, exif = tmp_path / "phone.jpg", Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(path, exif=exif)
    assert (decode_oriented_image(path).size, decode_image(path).size) == ((4, 8), (8, 4))


@pytest.mark.parametrize(
    ("mode", "size", "file_format", "cause"),
    [
        ("1", (9500, 9500), "PNG", "80 megapixels"),
        ("1", (14000, 14000), "PNG", "80 megapixels"),
        ("L", (1, 500), "PNG", "aspect ratio of 100 to 1"),
        ("F", (4, 4), "TIFF", "no fixed range"),
        ("RGB", (4, 4), "EPS", "it is not a JPEG"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_image_over_a_limit_is_rejected_from_its_header(mode, size, file_format, cause, tmp_path):
    Image.new(mode, size).save(tmp_path / "odd.png", file_format)
    with pytest.raises(PaperlibError, match=rf"odd\.png.*{cause}"):
        check_headers([tmp_path / "odd.png"])


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_resize_and_crop_matches_torchvision(crop_mode):
    from torchvision.transforms import functional

    generator = np.random.default_rng(0)
    for height, width, resize in generator.integers(24, 90, (40, 3)).tolist():
        image = Image.fromarray(generator.integers(256, size=(height, width, 3), dtype=np.uint8))
        size = [resize, resize] if crop_mode == "squash" else resize
        expected = functional.center_crop(functional.resize(image, size), 21)
        preprocessing = replace(PAPER, resize=resize, crop=21, crop_mode=crop_mode)
        np.testing.assert_array_equal(resize_and_crop(image, preprocessing), expected)


@pytest.fixture
def files(tmp_path):
    generator, files = np.random.default_rng(0), {}
    for index in range(70):
        files[f"a/{index}.png"] = path = tmp_path / f"{index}.png"
        Image.fromarray(generator.integers(256, size=(12, 15, 3), dtype=np.uint8)).save(path)
    return files


@pytest.mark.parametrize("use_processes", [False, True])
def test_chunks_equal_sequential_decoding(use_processes, files, monkeypatch):
    monkeypatch.setattr(loader, "MIN_IMAGES_FOR_PROCESSES", 1)
    expected = np.stack([load_pixels(path, SMALL) for path in files.values()])
    files["a/25.png"].unlink()  # a skipped chunk is not read
    for source in (loader.open_files(files, SMALL), loader.ImageSource([*files], None, expected)):
        chunks = list(source.iter_chunks(20, skip={1}, use_processes=use_processes))
        assert [len(chunk) for chunk in chunks] == [20, 20, 10]
        np.testing.assert_array_equal(np.concatenate(chunks), expected[np.r_[:20, 40:70]])
        np.testing.assert_array_equal(source.load([9, 2, 9]), expected[[9, 2, 9]])


def test_chunks_before_an_undecodable_file_are_yielded(files):
    files["a/45.png"].write_bytes(b"")
    chunks = loader.open_files(files, SMALL).iter_chunks(20)
    assert [len(next(chunks)), len(next(chunks))] == [20, 20]
    with pytest.raises(PaperlibError, match=r"45\.png: it is empty"):
        next(chunks)
