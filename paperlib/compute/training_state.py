"""The checkpoint that an interrupted training resumes from, and its CSV log."""

import logging
import pickle
import time
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from paperlib.catalog.training import TrainingConfig
from paperlib.fileio import atomic_write

MIN_SAVE_INTERVAL_SECONDS = 60.0
MAX_SAVE_TIME_FRACTION = 0.03
logger = logging.getLogger(__name__)


@dataclass
class History:
    """The field names are keys in the checkpoint file."""

    loss: list[float] = field(default_factory=list)  # one value per step
    accuracy: list[float] = field(default_factory=list)
    precisions: list[str] = field(default_factory=list)  # a run may resume on another machine
    devices: list[str] = field(default_factory=list)


class Checkpoint:
    """Saves and restores the `state_dict` of a model, an optimizer and a gradient scaler."""

    def __init__(self, path: Path, model: Any, optimizer: Any, scaler: Any) -> None:
        self.path = path
        self._components = {"network": model, "optimiser": optimizer, "scaler": scaler}
        self._next_save_time = time.monotonic() + MIN_SAVE_INTERVAL_SECONDS

    def restore(self) -> History:
        """Load the saved states. An absent or corrupt file gives an empty history."""
        if not self.path.exists():
            return History()
        try:
            with zipfile.ZipFile(self.path) as archive:  # torch.load does not verify the CRCs
                if archive.testzip():
                    raise zipfile.BadZipFile
            states = torch.load(self.path, "cpu", weights_only=True)
        except (zipfile.BadZipFile, RuntimeError, OSError, EOFError, pickle.UnpicklingError):
            logger.warning("%s is corrupt. Training restarts from step 0.", self.path)
            return History()
        for key, component in self._components.items():
            if states[key]:  # a gradient scaler has no state outside float16
                component.load_state_dict(states[key])
        return History(**states["history"])

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save_time

    def save(self, history: History) -> None:
        start_time = time.monotonic()
        states = {key: component.state_dict() for key, component in self._components.items()}
        with atomic_write(self.path) as file:
            try:
                torch.save(states | {"history": asdict(history)}, file)
            except RuntimeError as error:  # torch's zip writer masks a failed write
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise
        interval = (time.monotonic() - start_time) / MAX_SAVE_TIME_FRACTION
        self._next_save_time = start_time + max(MIN_SAVE_INTERVAL_SECONDS, interval)


def write_log(path: Path, training: TrainingConfig, history: History, start: int = 0) -> None:
    """Append the steps from index `start` to the CSV log. With `start` 0, replace the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a" if start else "w") as file:
        if not start:
            file.write("step,loss,accuracy,learning_rate\n")
        for index in range(start, len(history.loss)):
            values = history.loss[index], history.accuracy[index], training.get_learning_rate(index)
            file.write(f"{index + 1},{','.join(f'{value:.6g}' for value in values)}\n")
