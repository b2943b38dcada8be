"""Compare the compiled CPU path with a plain float32 loop, for one model of each family.

    python tests/compiled_parity.py [MODEL ...]

Weights and images are random. Compilation takes up to a minute a model, so pytest tries only one.
"""

import sys
from unittest.mock import patch

import numpy as np
import torch
from support import plain_loop

from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.compute.classifier import TimmClassifier
from paperlib.compute.cpu import MAX_WORKER_COUNT
from paperlib.compute.device import Device
from paperlib.compute.inference import iterate_outputs

TOLERANCE = 1e-4

if __name__ == "__main__":
    device, errors = Device("cpu", "float32", "CPU"), []
    shape = (MAX_WORKER_COUNT * device.batch_size, 224, 224, 3)
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    for spec in map(IMAGENET_MODELS.get, sys.argv[1:] or plain_loop.ONE_OF_EACH_FAMILY):
        model = plain_loop.create_random_model(spec.checkpoint)
        with torch.no_grad():
            expected = model(plain_loop.normalize_pixels(pixels[:8], spec.paper)).numpy()
        classifier = TimmClassifier(model, device)
        with patch("paperlib.compute.cpu.should_compile", return_value=True):
            classifier.prepare(0, spec.paper)
        classifier.model = None  # so that a fallback to eager execution fails
        with torch.compiler.set_stance("fail_on_recompile"):
            (outputs,) = iterate_outputs(classifier, [pixels], spec.paper)
        errors.append(plain_loop.compute_relative_error(outputs["logits"][:8], expected))
        print(f"{spec.name}: logits within {errors[-1]:.1e}", flush=True)
    sys.exit(int(max(errors) >= TOLERANCE))
