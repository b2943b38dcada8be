"""Reporting how a user's images were used in fine-tuning, and the results on them."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, cast

from paperlib.config import FinetuneConfig
from paperlib.data.image_folder import normalize_filename
from paperlib.data.user_datasets import UserSplitSpec
from paperlib.data.user_split import IMAGES_PER_TEST_IMAGE, UserSplit
from paperlib.errors import format_names
from paperlib.fileio import atomic_write, format_csv
from paperlib.jobs.job import convert_os_error
from paperlib.store import schema
from paperlib.store.items import StoredRun
from paperlib.store.store import Store

if TYPE_CHECKING:
    import pandas as pd

MIN_RELIABLE_TEST_IMAGE_COUNT = 100
MAX_FITTED_LOSS_FRACTION = 0.5  # of the loss at chance level


def report_images(config: FinetuneConfig, store: Store) -> None:
    """Print how many images have each use, and list every file in images.csv."""
    task = config.task
    split = cast(UserSplitSpec, task.test).user_split
    layout = split.layout
    print(f"{_format_path(layout.root)} has {len(layout.classes):,} classes.", end=" ")
    if layout.test_directory:
        print(f"The test images are those in {_format_path(layout.test_directory)}.")
    else:
        print(f"It has no test directory, so one in {IMAGES_PER_TEST_IMAGE} is a test image.")
    if layout.unused_paths:
        print(f"Not read: {format_names([_format_path(path) for path in layout.unused_paths])}.")
    for reason, images in split.excluded.items():
        names = [_format_path(image.path) for image in images]
        print(f"{len(images):,} left out ({reason}): {format_names(names)}.")

    uses = [("Training", task.train, "train_images"), ("Testing", task.test, "images")]
    if config.corruptions != "none":
        uses.append(("Corrupting", task.test, "corrupted_images"))
    uses += [("OOD", dataset, "outlier_images") for dataset in task.ood]
    for use, dataset, parameter in uses:
        count = dataset.limit_count(getattr(config, parameter))
        remedy = f" For the rest, pass `-p {parameter} all`." if count < dataset.size else ""
        print(f"{use}: {count:,} of {dataset.size:,} images.{remedy}")
    untested = set(layout.classes) - {image.class_name for image in split.images["test"]}
    if untested:
        print(f"Classes with no test image: {format_names(sorted(untested))}.")
    if task.test.size < MIN_RELIABLE_TEST_IMAGE_COUNT:
        print("With so few test images, the confidence intervals are wide and ECE is mostly noise.")
    path = _write_csv(_list_images(split), config, store, "images.csv")
    print(f"Each image and its use: {path}", flush=True)


def report_results(config: FinetuneConfig, store: Store) -> None:
    """Write the estimates of every run on the user's images to results.csv."""
    from paperlib import analysis

    results = analysis.format_results(analysis.compute_results(config, ["finetune"]))
    if len(results):
        results = results.drop(columns=["table", "scale", "published"])
        path = _write_csv(results, config, store, "results.csv")
        print(f"Every result on these images: {path}")


def warn_if_underfitted(stored: StoredRun) -> None:
    """Print a remedy if the last epoch's loss is close to that of chance level."""
    loss = stored.loss[-stored.spec.training.steps_per_epoch :].mean()
    chance_loss = math.log(stored.spec.task.train.class_count)
    if loss > MAX_FITTED_LOSS_FRACTION * chance_loss:
        print(
            f"It has not fitted its training images: the last epoch's loss is {loss:.2f}, and "
            f"chance level is {chance_loss:.2f}. Try more `epochs`, or another `lr` or `optimizer`."
        )


def _list_images(split: UserSplit) -> "pd.DataFrame":
    """List each use in its fixed order, of which a subset takes the first rows."""
    import pandas as pd

    groups = split.images | {f"left out: {why}": images for why, images in split.excluded.items()}
    rows = []
    for use, images in groups.items():
        rows += [(image.id, _format_path(image.path), image.class_name, use) for image in images]
    return pd.DataFrame(rows, columns=["id", "file", "class", "use"])


def _write_csv(frame: "pd.DataFrame", config: FinetuneConfig, store: Store, filename: str) -> Path:
    path = store.directory / schema.USER_RUNS_DIRECTORY / config.task.name / filename
    with convert_os_error(store), atomic_write(path) as file:
        file.write(format_csv(frame).encode())
    return path


def _format_path(path: Path) -> str:
    return normalize_filename(str(path))
