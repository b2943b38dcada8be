"""Synthetic predictions, and helpers that run `paperlib score` in this process."""

import json

import numpy as np
from click.testing import CliRunner
from scipy import special

from paperlib.cli.main import main

_generator = np.random.default_rng(0)
LABELS = _generator.integers(5, size=400)
LOGITS = 2 * _generator.normal(size=(400, 5)) + 3 * np.eye(5)[LABELS]
OTHER_LOGITS = LOGITS / 3 + _generator.normal(scale=0.2, size=(400, 5))
OUTLIER_LOGITS = 2 * _generator.normal(size=(100, 5))
CLEAN_CSV = "label,prediction,confidence\n0,0,0.9\n1,0,0.8\n2,2,0.55\n1,1,1.0\n"


def sample_calibrated(row_count=1000, class_count=10, scale=3, seed=0):
    """Return logits, their softmax, and labels drawn from it."""
    generator = np.random.default_rng(seed)
    logits = scale * generator.normal(size=(row_count, class_count))
    labels = (logits + generator.gumbel(size=logits.shape)).argmax(axis=1)
    return logits, special.softmax(logits, axis=1), labels


def run_score(arguments):
    return CliRunner().invoke(main, ["score", *arguments.split()], catch_exceptions=False)


def get_json(arguments):
    result = run_score(f"{arguments} --json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def get_error(arguments):
    """Return the message of a refusal, which is one line with exit status 1."""
    result = run_score(f"{arguments} --json")
    assert (result.exit_code, result.stdout) == (1, "")
    (message,) = result.stderr.splitlines()
    return message


def write_example_files():
    """Write a.npz, b.npz and ood.npz into the working directory."""
    np.savez("a.npz", logits=LOGITS, labels=LABELS)
    np.savez("b.npz", logits=OTHER_LOGITS, labels=LABELS)
    np.savez("ood.npz", logits=OUTLIER_LOGITS)
