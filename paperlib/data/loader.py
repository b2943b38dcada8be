"""Ordered images of any dataset, and their parallel decoding."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paperlib.catalog.preprocessing import Preprocessing
from paperlib.data.decoding import Pixels, load_pixels

type Indices = Sequence[int] | NDArray[np.integer[Any]]

TASK_SIZE = 16  # images that a worker decodes per task
PREFETCH_CHUNK_COUNT = 2
MAX_PHOTO_WORKERS = 8  # decoding one of a user's photographs may take a gigabyte
MIN_IMAGES_FOR_PROCESSES = 2_000  # fewer do not amortise the start of the workers


@dataclass(frozen=True, eq=False)
class ImageSource:
    """Images in a fixed order: either an array `pixels`, or `paths` that `load_file` decodes."""

    ids: NDArray[np.str_]
    labels: NDArray[np.int64] | None = None  # None if the ids' class directories determine them
    pixels: Pixels | None = field(default=None, repr=False)  # may be memory-mapped
    paths: Sequence[Path] | None = field(default=None, repr=False)
    load_file: Callable[[Path], Pixels] | None = None
    max_workers: int | None = None  # None means one per CPU

    def __len__(self) -> int:
        return len(self.ids)

    def load(self, indices: Indices) -> Pixels:
        """Return the images at `indices` as a new array of shape (len(indices), side, side, 3)."""
        if self.pixels is not None:
            return np.asarray(self.pixels[np.asarray(indices, np.intp)])
        with _open_executor(self.max_workers) as executor:
            return np.concatenate(list(self._submit(executor, indices)))

    def iter_chunks(
        self, chunk_size: int, skip: Container[int] = (), use_processes: bool = False
    ) -> Iterator[Pixels]:
        """Yield consecutive chunks of `chunk_size` images, while the next ones are being decoded.

        Args:
            chunk_size: The number of images in every chunk but the last.
            skip: The zero-based indices of chunks that are neither decoded nor yielded.
            use_processes: Decode a large dataset in worker processes. Use it with a GPU, where
                threads would contend for the GIL with the kernel launches.
        """
        chunks = [
            range(start, min(start + chunk_size, len(self)))
            for index, start in enumerate(range(0, len(self), chunk_size))
            if index not in skip
        ]
        if self.pixels is not None:
            yield from map(self.load, chunks)
            return
        use_processes = use_processes and sum(map(len, chunks)) >= MIN_IMAGES_FOR_PROCESSES
        with _open_executor(self.max_workers, use_processes) as executor:
            pending = (self._submit(executor, chunk) for chunk in chunks)
            for parts in prefetch(pending, PREFETCH_CHUNK_COUNT):
                yield np.concatenate(list(parts))

    def _submit(self, executor: Executor, indices: Indices) -> Iterator[Pixels]:
        assert self.paths is not None
        assert self.load_file is not None
        tasks = batched([self.paths[index] for index in indices], TASK_SIZE)
        return executor.map(partial(_load_files, self.load_file), tasks)


def open_files(
    files: Mapping[str, Path],
    preprocessing: Preprocessing,
    is_oriented: bool = False,
    labels: Iterable[int] | None = None,
    downscaled_size: int | None = None,
) -> ImageSource:
    """Return the ImageSource of `files`, which maps ids to paths. A user's files `is_oriented`."""
    return ImageSource(
        np.array(list(files)),
        None if labels is None else np.fromiter(labels, np.int64),
        paths=list(files.values()),
        load_file=partial(
            load_pixels,
            preprocessing=preprocessing,
            is_oriented=is_oriented,
            downscaled_size=downscaled_size,
        ),
        max_workers=MAX_PHOTO_WORKERS if is_oriented else None,
    )


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], max_workers: int | None = MAX_PHOTO_WORKERS
) -> Iterator[R]:
    """Yield `function(item)` in order, with a bounded number of results computed ahead."""
    with _open_executor(max_workers) as executor:
        futures = (executor.submit(function, item) for item in items)
        for future in prefetch(futures, 4 * _count_workers(max_workers)):
            yield future.result()


def prefetch[T](items: Iterable[T], count: int) -> Iterator[T]:
    """Yield `items`, while evaluating the iterable `count` items ahead."""
    queue: deque[T] = deque()
    for item in items:
        queue.append(item)
        if len(queue) > count:
            yield queue.popleft()
    yield from queue


def _load_files(load_file: Callable[[Path], Pixels], paths: Iterable[Path]) -> Pixels:
    return np.stack([load_file(path) for path in paths])


def _count_workers(max_workers: int | None) -> int:
    from joblib import cpu_count  # unlike os.cpu_count, it respects affinity and cgroup quotas

    return int(min(cpu_count(), max_workers) if max_workers else cpu_count())


@contextmanager
def _open_executor(max_workers: int | None, use_processes: bool = False) -> Iterator[Executor]:
    if use_processes:
        # Its workers are spawned without importing __main__, and are reused by the next dataset.
        from joblib.externals.loky import get_reusable_executor

        yield get_reusable_executor(_count_workers(max_workers))
        return
    executor = ThreadPoolExecutor(_count_workers(max_workers))
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)
