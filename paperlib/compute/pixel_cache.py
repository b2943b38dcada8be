"""Decoded images, kept on disk for the next model."""

import shutil
import tempfile
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

MAX_FREE_SPACE_FRACTION = 0.5


class PixelCache:
    """Chunks of pixels in an anonymous file, which even a terminated process does not leave."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        self._capacity = MAX_FREE_SPACE_FRACTION * shutil.disk_usage(directory).free
        self._offsets: dict[Hashable, int] = {}
        self._size = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._offsets

    def read(self, key: Hashable) -> NDArray[np.uint8]:
        self._file.seek(self._offsets[key])
        pixels: NDArray[np.uint8] = np.load(self._file)
        return pixels

    def write(self, key: Hashable, pixels: NDArray[np.uint8]) -> None:
        """Store `pixels` if there is space."""
        if self._size + pixels.nbytes > self._capacity:
            return
        try:
            self._file.seek(self._size)
            np.save(self._file, pixels)
        except OSError:  # a quota can be below the free space, and the records need it more
            self._offsets, self._capacity = {}, 0
            with suppress(OSError):
                self._file.truncate(0)
        else:
            self._offsets[key], self._size = self._size, self._file.tell()

    def close(self) -> None:
        self._file.close()
