"""Regenerate the inputs of the golden fixtures.

Stored items hold digests of these inputs, so every byte comes from SHAKE-128 and uncompressed PNG
blocks. No library version and no CPU can change it.
"""

import hashlib
import struct
import zlib
from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).with_name("fixtures")
TIMM_ID = "test_efficientnet.r160_in1k"  # outside the catalog, with 0.36 M parameters
INTERRUPTED_STEP = 7  # of 15, inside the second epoch
CLASS_NAMES = ("blue", "green", "red")
WNIDS = ("n01440764", "n01443537", "n01484850", "n01491361")  # ImageNet classes 0 to 3
DIRECTORY_RUN_PARAMETERS = {
    "model": TIMM_ID,
    "scale": "quick",
    "precision": "float32",
    "lr": 0.01,
    "epochs": 3,
    "batch_size": 8,
    "corruptions": "none",
    "draws": 100,
}


def generate_bytes(seed, shape):
    stream = hashlib.shake_128(seed.encode()).digest(int(np.prod(shape)))
    return np.frombuffer(stream, np.uint8).reshape(shape)


def write_png(path, pixels):
    """Write uint8 `pixels` of shape (height, width, 3) as one stored deflate block."""

    def encode_chunk(chunk_type, payload):
        checksum = struct.pack(">I", zlib.crc32(chunk_type + payload))
        return struct.pack(">I", len(payload)) + chunk_type + payload + checksum

    height, width, _ = pixels.shape
    scanlines = b"".join(b"\0" + row.tobytes() for row in pixels)
    block_header = struct.pack("<BHH", 1, len(scanlines), len(scanlines) ^ 0xFFFF)
    stream = b"\x78\x01" + block_header + scanlines + struct.pack(">I", zlib.adler32(scanlines))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + encode_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + encode_chunk(b"IDAT", stream)
        + encode_chunk(b"IEND", b"")
    )


def write_class_directories(directory):
    """Write 15 noisy images for each color, with no train/test split."""
    for class_index, class_name in enumerate(CLASS_NAMES):
        for image_index in range(15):
            pixels = generate_bytes(f"{class_name}/{image_index}", (32, 32, 3)) // 2
            pixels[..., 2 - class_index] += 8 * image_index
            write_png(directory / class_name / f"{image_index}.png", pixels)


def write_proxy_dataset(data_directory):
    """Write 400 images in the layout of `nips2017`."""
    for image_index in range(400):
        path = data_directory / "nips2017" / WNIDS[image_index % 4] / f"{image_index}.png"
        write_png(path, generate_bytes(f"nips2017/{image_index}", (4, 4, 3)))


def generate_logits(seed, labels, class_count):
    """Return float32 logits of shape (len(labels), class_count), mostly 0 so that they compress."""
    noise = generate_bytes(seed, (len(labels), 3)).astype(np.float32)
    logits = np.zeros((len(labels), class_count), np.float32)
    rows = np.arange(len(labels))
    logits[rows, noise[:, 0].astype(int) % class_count] += noise[:, 1] / 32
    logits[rows, labels] += noise[:, 2] / 23
    return logits


def list_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return sorted(path.relative_to(directory).as_posix() for path in paths)
