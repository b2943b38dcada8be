"""Write tests/golden/fixtures. This script imports the modules of commit 33b572f.

The fixtures freeze stored format 1, so never rewrite them with later code. With the interpreter of
a 33b572f installation, from this repository's root:

    python -P -m golden.write_fixtures DATA_DIRECTORY    # with PYTHONPATH=tests

DATA_DIRECTORY holds CIFAR-10, CIFAR-100 and SVHN. The tests do not need them.
"""

import dataclasses
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from . import inputs
from .inputs import FIXTURES, list_files

RECORD_MODEL = "bit_r50x1"


def run_command(*arguments):
    command = [Path(sys.executable).with_name("paperlib"), *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_pretrained_weights(data_directory):
    """Write random weights with three values for each tensor, so that they compress."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    state = timm.create_model(inputs.TIMM_ID).state_dict()
    for name, tensor in state.items():
        if tensor.ndim > 1:
            state[name] = (tensor / tensor.std()).round().clamp(-1, 1).add(0.0) * tensor.std()
    (data_directory / "weights").mkdir(parents=True)
    save_file(state, data_directory / "weights" / f"{inputs.TIMM_ID}.safetensors")


def write_records(data_directory):
    """Write records with constructed logits, under the digests of real input files."""
    from paperlib.classes import label_space
    from paperlib.imagesets import OFFICIAL, STAND_INS
    from paperlib.models import MODELS
    from paperlib.records import Key, Provenance, Record, write_record
    from paperlib.study import Study

    from paperlib import weights

    model, store = MODELS[RECORD_MODEL], Study.of_stored_results().store
    weights_path = weights.local_path(model, data_directory)
    weights_path.write_bytes(b"A placeholder: this file is digested and never loaded.")
    weights_digest = store.inputs.digest({"weights": weights_path})
    for dataset in (OFFICIAL.clean, *OFFICIAL.sets[2:], STAND_INS.shifted[1]):
        if dataset.name == "nips2017":
            key = Key(model, dataset, model.paper, dataset.size)
            files = store.inputs.files(key)
            image_ids, images_digest = list(files), store.inputs.digest(files)
        else:
            key = Key(model, dataset, model.paper, 100)
            wnids = label_space(dataset.spaces[-1]).names
            image_ids = sorted(f"{wnids[index]}/{index}.JPEG" for index in range(100))
            images_digest = "constructed"
        labels = np.array(label_space("imagenet").labels(image_ids))
        logits = inputs.generate_logits(dataset.name, labels, 1000)
        if not dataset.labelled:
            logits /= 2
        versions = {"torch": "none", "timm": "none"}
        provenance = Provenance(
            weights_digest, None, images_digest, "float32", "constructed", versions
        )
        record = Record.from_logits(key, provenance, image_ids, logits)
        write_record(store.path(key), record, logits=logits)


def write_cifar_run():
    from paperlib.cifar.study import FinetuneStudy
    from paperlib.snapshots.study import SnapshotStudy

    parameters = inputs.DIRECTORY_RUN_PARAMETERS | {
        "epochs": 2,
        "batch_size": 16,
        "train_images": 100,
        "images": 100,
        "outlier_images": 100,
    }
    FinetuneStudy(**parameters).finetune()
    SnapshotStudy(**parameters, snapshot_steps="3").dynamics()
    SnapshotStudy(**parameters).embeddings()


def write_directory_runs(store_directory, image_directory):
    """Finish seed 0, interrupt seed 1, and save what seed 1 gives without an interruption."""
    from paperlib.cifar.study import FinetuneStudy

    from paperlib.compute import checkpoint, finetune, train

    parameters = inputs.DIRECTORY_RUN_PARAMETERS | {"dataset": image_directory}
    FinetuneStudy(**parameters, seed=0).finetune()
    study = FinetuneStudy(**parameters, seed=1)
    study.finetune()
    run_directory = study.store.own / study.wanted()[0].folder
    (record_path,) = run_directory.glob("folder_*.npz")
    history, record = np.load(run_directory / "training.npz"), np.load(record_path)
    arrays = {"loss": history["loss"], "id": record["id"], "logits": record["logits"]}
    np.savez_compressed(FIXTURES / "uninterrupted_run.npz", **arrays)
    shutil.rmtree(run_directory)

    draw_batch, best_device = train.draw_batch, finetune.best_device

    def draw_batch_or_interrupt(recipe, step):
        if step == inputs.INTERRUPTED_STEP:
            raise KeyboardInterrupt
        return draw_batch(recipe, step)

    def get_marked_device(*arguments):
        # The history keeps this name, which distinguishes a resumed run from a restarted one.
        return dataclasses.replace(best_device(*arguments), description="golden device")

    with (
        mock.patch.object(train, "draw_batch", draw_batch_or_interrupt),
        mock.patch.object(finetune, "best_device", get_marked_device),
        mock.patch.object(checkpoint.Checkpoint, "is_due", True),
    ):
        try:
            FinetuneStudy(**parameters, seed=1).finetune()
        except KeyboardInterrupt:
            return record_path.relative_to(store_directory).as_posix()
    raise AssertionError("The run was not interrupted.")


def write_predictions(store_directory, image_directory):
    (weights_path,) = store_directory.glob("finetuned_folders/*/*/*/model.safetensors")
    for name in ("predictions.npz", "predictions.csv"):
        options = ["--checkpoint", weights_path, "--precision", "float32"]
        run_command("evaluate", inputs.TIMM_ID, image_directory, *options, "--save", name)
        shutil.copy(name, FIXTURES)
    labels = np.arange(200) % 5
    arrays = {"logits": inputs.generate_logits("candidate", labels, 5), "labels": labels}
    np.savez_compressed(FIXTURES / "candidate.npz", **arrays)
    arrays = {"logits": inputs.generate_logits("baseline", labels, 5) / 2, "labels": labels}
    np.savez_compressed(FIXTURES / "baseline.npz", **arrays)
    outlier_logits = inputs.generate_logits("ood", labels[:50], 5) / 3
    np.savez_compressed(FIXTURES / "ood.npz", logits=outlier_logits)
    os.chdir(FIXTURES)
    commands = [
        "predictions.npz",
        "predictions.csv",
        "candidate.npz --ood ood.npz --bins 10",
        "candidate.npz --against baseline.npz",
    ]
    outputs = {line: json.loads(run_command("score", *line.split(), "--json")) for line in commands}
    (FIXTURES / "score.json").write_text(json.dumps(outputs, indent=1) + "\n")


def write_archive(root):
    """Archive the store and the weights, without caches, locks and optional weights."""
    store_directory = root / "store"
    for name in ("digests", "evaluated", "scaled", "replays"):
        shutil.rmtree(store_directory / name, ignore_errors=True)
    for pattern in ("**/*.lock", "**/epoch-*.safetensors", "finetuned/**/*.safetensors"):
        for path in list(store_directory.glob(pattern)):
            path.unlink()
    names = [f"store/{name}" for name in list_files(store_directory)]
    names += [f"data/weights/{name}" for name in list_files(root / "data/weights")]
    with tarfile.open(FIXTURES / "store.tar.xz", "w:xz") as archive:
        for name in names:
            content = (root / name).read_bytes()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def main():
    source_directory = Path(sys.argv[1]).resolve()
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        data_directory, store_directory = root / "data", root / "store"
        os.environ["PAPERLIB_DATA"] = str(data_directory)
        os.environ["PAPERLIB_STORE"] = str(store_directory)
        os.environ["HF_HUB_CACHE"] = str(root / "hub")
        os.chdir(root)
        write_pretrained_weights(data_directory)
        for pattern in ("cifar*", "svhn"):
            for path in source_directory.glob(pattern):
                (data_directory / path.name).symlink_to(path)
        inputs.write_proxy_dataset(data_directory)
        inputs.write_class_directories(root / "colors")
        write_records(data_directory)
        write_cifar_run()
        resumed_record = write_directory_runs(store_directory, root / "colors")
        write_predictions(store_directory, root / "colors")
        write_archive(root)
        run_command("export", root / "export")
        paths = {
            "store": list_files(store_directory),
            "export": list_files(root / "export"),
            "resumed_record": resumed_record,
        }
        paths["store"] = [name for name in paths["store"] if not name.startswith("digests/")]
        (FIXTURES / "paths.json").write_text(json.dumps(paths, indent=1) + "\n")
        with tarfile.open(FIXTURES / "export.tar.xz", "w:xz") as archive:
            archive.add(root / "export", ".")
        header, *rows = run_command("results").splitlines()
        rows = [row for row in rows if row.split(",")[1] in (inputs.TIMM_ID, "BiT-R50x1")]
        (FIXTURES / "results.csv").write_text("\n".join([header, *rows]) + "\n")


if __name__ == "__main__":
    main()
