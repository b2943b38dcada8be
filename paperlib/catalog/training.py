"""The hyperparameters of fine-tuning, and the definition of one run."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from paperlib.catalog.datasets import DatasetSlice, Task
from paperlib.catalog.models import PAPER_PRETRAINED_MODELS, ModelSpec
from paperlib.catalog.preprocessing import MODES, Preprocessing
from paperlib.catalog.published import get_published_value

PAPER_LEARNING_RATES = (0.001, 0.0001)
# Epochs, whatever the run's length, so that a short run is the beginning of a long one.
MILESTONES = (20, 40)
LEARNING_RATE_DECAY = 0.1
MOMENTUM = 0.9
SNAPSHOT_EPOCHS = (1, 2)  # those of the paper's Appendix C


@dataclass(frozen=True)
class TrainingConfig:
    """Hyperparameters. The defaults are the paper's, with a batch size that it leaves open."""

    learning_rate: float
    seed: int = 0
    epochs: int = 60
    batch_size: int = 128
    train_images: int = 50_000
    held_out: int = 0  # further training images, reserved to select the learning rate
    optimizer: Literal["sgd", "adamw"] = "sgd"
    weight_decay: float = 0.0

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.train_images / self.batch_size)

    @property
    def step_count(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def budget(self) -> "TrainingConfig":
        """The fields that comparable runs share: all but the learning rate and the seed."""
        return replace(self, learning_rate=0, seed=0)

    @property
    def is_paper_budget(self) -> bool:
        return self.budget == TrainingConfig(learning_rate=0)

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate of the zero-based `step`."""
        epoch = step // self.steps_per_epoch
        decay_count = sum(epoch >= milestone for milestone in MILESTONES)
        return self.learning_rate * LEARNING_RATE_DECAY**decay_count

    def count_images_seen(self, step_count: int) -> int:
        """Return the number of images in the first `step_count` batches."""
        epoch, batch_index = divmod(step_count, self.steps_per_epoch)
        return epoch * self.train_images + batch_index * self.batch_size


@dataclass(frozen=True)
class RunSpec:
    """One fine-tuning run."""

    model: ModelSpec
    task: Task
    training: TrainingConfig
    preprocessing: Preprocessing

    @property
    def modes(self) -> list[str]:
        """The modes that mean its preprocessing: both, if the model's mean and std are standard."""
        return [mode for mode in MODES if self.model.get_upscaling(mode) == self.preprocessing]

    @property
    def training_slice(self) -> DatasetSlice:
        return DatasetSlice(self.task.train, self.training.train_images)

    @property
    def held_out_slice(self) -> DatasetSlice:
        return DatasetSlice(self.task.held_out, self.training.held_out, self.training.train_images)

    @property
    def title(self) -> str:
        """Its name in progress and error messages."""
        dataset = self.task.label if self.task.is_user_task else self.task.name
        parts = [f"{self.model.name} on {dataset}", f"lr {self.training.learning_rate:g}"]
        if self.training.optimizer != "sgd":
            parts.append(self.training.optimizer)
        if self.training.seed:
            parts.append(f"seed {self.training.seed}")
        if "paper" not in self.modes:
            parts.append("native")
        if self.training.held_out:
            parts.append("trial")
        return ", ".join(parts)

    @property
    def begins_as_published(self) -> bool:
        """Whether the paper's run of this model has the same first epochs, whatever the seed."""
        published = TrainingConfig(get_published_learning_rate(self.model, self.task))
        return replace(self.training, seed=0, epochs=published.epochs) == published

    def replace_training(self, **changes: object) -> "RunSpec":
        """Return this run with the given fields of `training` replaced."""
        return replace(self, training=replace(self.training, **changes))  # type: ignore[arg-type]

    def truncate_epochs(self, epochs: int = SNAPSHOT_EPOCHS[-1]) -> "RunSpec":
        """Return the run that consists of this run's first `epochs` epochs."""
        return self.replace_training(epochs=epochs)


def get_published_learning_rate(model: ModelSpec, task: Task) -> float:
    """Return the learning rate that the paper reports for `model`, or else its most common one."""
    if model in PAPER_PRETRAINED_MODELS:
        for rate in PAPER_LEARNING_RATES:
            setting = f"start={model.start};lr={rate:g}"
            if get_published_value(
                task.table, model.published_label, task.name, setting, "accuracy"
            ):
                return rate
    return PAPER_LEARNING_RATES[0]
