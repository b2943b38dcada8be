"""Finding stored items whose inputs match the weights and images on this machine."""

import glob
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from paperlib.catalog.datasets import DatasetSlice
from paperlib.catalog.models import ModelSpec
from paperlib.catalog.registry import Catalog
from paperlib.catalog.training import RunSpec
from paperlib.data.directory import DataDirectory
from paperlib.errors import CorruptFileError, warn_once
from paperlib.fileio import get_file_state, hash_value
from paperlib.paths import SHIPPED, get_data_directory, get_store_directory
from paperlib.store import schema
from paperlib.store.files import Record, open_arrays, read_header, read_record, write_model
from paperlib.store.items import Provenance, RecordKey, SnapshotManifest, StoredRun

type Source = Literal["any", "user", "shipped"]


class Store:
    """The user's stored items, and the compact ones that ship with the package.

    A corrupt item is skipped with a warning. So is a stale one, whose weights or images differ from
    those in `data`. An input that is absent cannot differ.
    """

    def __init__(
        self, directory: Path, data_directory: Path, catalog: Catalog, shipped: Path | None = None
    ) -> None:
        self.directory = directory
        self.catalog = catalog
        self.shipped = shipped
        self.data = DataDirectory(data_directory, cache_directory=directory / "digests")

    def is_user_path(self, path: Path) -> bool:
        """Return whether `path` belongs to the user's items rather than to the shipped ones."""
        return not (self.shipped and path.is_relative_to(self.shipped))

    # Records

    def get_record_path(self, key: RecordKey) -> Path:
        """Return the path of the user's record for `key`."""
        return self.directory / schema.get_record_directory(key) / schema.get_record_filename(key)

    def list_record_files(
        self, key: RecordKey, run_directory: Path | None = None, source: Source = "any"
    ) -> list[tuple[int, Path]]:
        """Return the image count and path of each file for `key`, without opening any.

        `key.image_count` is ignored. The largest count comes first, and for equal counts the
        user's file. Only `run_directory` is searched if it is given.
        """
        directories = [
            root / schema.get_record_directory(key, is_compact=root == self.shipped)
            for root in self._get_roots(source)
        ]
        pattern = f"{glob.escape(schema.get_record_stem(key))}-*.npz"
        files = []
        for directory in [run_directory] if run_directory else directories:
            for path in directory.glob(pattern):
                suffix = path.stem.rpartition("-")[2]
                if suffix.isdigit():
                    files.append((int(suffix), path))
        return sorted(files, key=lambda file: -file[0])

    def has_record_file(
        self, key: RecordKey, run_directory: Path | None = None, source: Source = "any"
    ) -> bool:
        """Return whether a file's name promises at least `key.image_count` images."""
        files = self.list_record_files(key, run_directory, source)
        return bool(files) and files[0][0] >= key.image_count

    def iter_records(
        self, key: RecordKey, run: StoredRun | None = None, source: Source = "any"
    ) -> Iterator[Record]:
        """Yield the valid records for `key`, in the order of `list_record_files`.

        A key that has a `run` needs the stored `run`, so that two trainings are never mixed.
        """
        for count, path in self.list_record_files(key, run.directory if run else None, source):
            with skip_corrupt_file():
                record = _read_record_cached(
                    path, replace(key, image_count=count), get_file_state(path)
                )
                if self._is_record_current(record, run):
                    yield record

    def find_largest_record(
        self, key: RecordKey, run: StoredRun | None = None, source: Source = "any"
    ) -> Record | None:
        """Return the first of `iter_records`, or None."""
        return next(self.iter_records(key, run, source), None)

    def has_record(
        self, key: RecordKey, run: StoredRun | None = None, source: Source = "any"
    ) -> bool:
        """Return whether a valid record has at least `key.image_count` images."""
        record = self.find_largest_record(key, run, source)
        return record is not None and record.key.image_count >= key.image_count

    def find_pretrained_records(
        self, keys: Sequence[RecordKey], source: Source = "any"
    ) -> list[Record]:
        """Return the largest record of each key, except those with other weights than the first."""
        candidates = (self.find_largest_record(key, source=source) for key in keys)
        records: list[Record] = []
        for record in filter(None, candidates):
            first = records[0] if records else record
            if record.provenance.weights_digest == first.provenance.weights_digest:
                records.append(record)
            else:
                _warn_stale(record.key.title, f"the weights used for {first.key.dataset.label}")
        return records

    # Runs

    def get_run_directory(self, spec: RunSpec, is_replay: bool = False) -> Path:
        """Return the directory of the user's finished run."""
        return self.directory / schema.get_run_directory(spec, is_replay)

    def get_partial_directory(self, spec: RunSpec, is_replay: bool = False) -> Path:
        """Return the directory that holds the attempts at an unfinished run."""
        directory = self.get_run_directory(spec, is_replay)
        return directory.with_name(directory.name + schema.PARTIAL_SUFFIX)

    def find_run(
        self, spec: RunSpec, is_replay: bool = False, source: Source = "any"
    ) -> StoredRun | None:
        """Return the user's run for `spec`, else the shipped one, else None."""
        for root in self._get_roots(source):
            if run := self.read_run(root / schema.get_run_directory(spec, is_replay)):
                return run
        return None

    def list_runs(self, is_replay: bool = False, source: Source = "any") -> list[StoredRun]:
        """Return the finished runs on the catalog's tasks. A user's run hides the shipped one."""
        parents = [schema.REPLAYS_DIRECTORY if is_replay else schema.RUNS_DIRECTORY]
        parents += [f"{schema.USER_RUNS_DIRECTORY}/{name}" for name in self.catalog.tasks]
        runs: dict[RunSpec, StoredRun] = {}
        for root in self._get_roots(source):
            for parent in parents:
                for path in sorted((root / parent).glob(f"*/*/{schema.HISTORY_FILENAME}")):
                    run = self.read_run(path.parent)
                    # Under another name, it is unfinished or has another TRAINING_VERSION.
                    if run and path.parent == root / schema.get_run_directory(run.spec, is_replay):
                        runs.setdefault(run.spec, run)
        return list(runs.values())

    def read_run(self, directory: Path) -> StoredRun | None:
        """Return the run in `directory`, or None if it is unfinished, corrupt or stale."""
        path = directory / schema.HISTORY_FILENAME
        if not path.exists():
            return None
        run = None
        with skip_corrupt_file(), open_arrays(path) as arrays:
            header = read_header(arrays, path)
            provenance = schema.parse_provenance(header["provenance"])
            if spec := self._parse_run_spec(header):
                history = arrays["loss"], arrays["accuracy"]
                run = StoredRun(spec, directory, provenance, header["weights_digest"], *history)
        return run if run and self._is_run_current(run.spec, run.provenance) else None

    def has_weights(self, run: StoredRun) -> bool:
        """Return whether the run's final weights are present and unmodified."""
        path = run.directory / schema.WEIGHTS_FILENAME
        return path.exists() and self.data.hash_weights(path) == run.weights_digest

    # Snapshot manifests

    def list_manifests(
        self, source: Source = "any", check_inputs: bool = True
    ) -> list[SnapshotManifest]:
        """Return the manifests, the user's first. Without `check_inputs`, nothing is hashed."""
        manifests = []
        for root in self._get_roots(source):
            pattern = f"{schema.SNAPSHOTS_DIRECTORY}/*/*{schema.MANIFEST_SUFFIX}"
            for path in sorted(root.glob(pattern)):
                manifest = self._read_manifest(path)
                # Under another name, it has another TRAINING_VERSION.
                if not manifest or path != root / schema.get_manifest_path(manifest):
                    continue
                if not check_inputs or self._is_run_current(manifest.run, manifest.provenance):
                    manifests.append(manifest)
        return manifests

    # Models outside the catalog

    def save_model(self, model: ModelSpec) -> None:
        """Register an ImageNet-1K model, so that its records can be found without torch."""
        write_model(self.directory, model)

    def list_models(self) -> dict[str, ModelSpec]:
        """Return the catalog's ImageNet-1K models, then the registered ones, by name."""
        models = dict(self.catalog.imagenet_models)
        for root in self._get_roots("any"):
            for path in sorted((root / schema.MODELS_DIRECTORY).glob("*.json")):
                try:
                    model = schema.parse_model(json.loads(path.read_bytes()))
                except (ValueError, KeyError) as error:
                    warn_once(f"{path} is corrupt ({error}). Name the model again to restore it.")
                else:
                    models.setdefault(model.name, model)
        return models

    # Staleness

    def hash_slices(self, slices: Sequence[DatasetSlice]) -> str | None:
        """Return the `images_digest` of a record of `slices`, or None if any is absent."""
        digests = [self.data.hash_images(images) for images in slices]
        if not all(digests):
            return None
        return digests[0] if len(digests) == 1 else hash_value(digests)

    def find_stale_input(
        self, provenance: Provenance, model: ModelSpec | None, slices: Sequence[DatasetSlice]
    ) -> str | None:
        """Name the input on this machine that differs from `provenance`, or return None.

        The inputs are the pretrained weights of `model`, if given, and the images of `slices`.
        """
        path = self.data.find_weights(model) if model else None
        if path and self.data.hash_weights(path) != provenance.weights_digest:
            return f"the weights in {path}"
        if not provenance.images_digest:  # a manifest of step 0 alone
            return None
        if self.hash_slices(slices) not in (None, provenance.images_digest):
            return f"the images of {', '.join(images.dataset.label for images in slices)}"
        return None

    def _is_record_current(self, record: Record, run: StoredRun | None) -> bool:
        key = record.key
        if run and record.provenance.weights_digest != run.weights_digest:
            return _warn_stale(key.title, "the run's final weights")
        model = None if key.run or key.snapshot_digest else key.model
        defect = self.data.find_defect(key.dataset) if model else None
        if defect:  # the images are here, and cannot be the ones that it used
            warn_once(defect)
            return False
        stale_input = self.find_stale_input(record.provenance, model, record.load_slices())
        return _warn_stale(key.title, stale_input) if stale_input else True

    def _is_run_current(self, spec: RunSpec, provenance: Provenance) -> bool:
        stale_input = self.find_stale_input(provenance, spec.model, [spec.training_slice])
        return _warn_stale(spec.title, stale_input) if stale_input else True

    def _get_roots(self, source: Source) -> list[Path]:
        roots = {"user": self.directory, "shipped": self.shipped}
        return [root for name, root in roots.items() if root and source in ("any", name)]

    def _parse_run_spec(self, header: schema.Json) -> RunSpec | None:
        if header["dataset"] not in self.catalog.tasks:
            return None
        model = schema.parse_model(header["model"])
        return RunSpec(
            self.catalog.pretrained_models.get(model.name, model),
            self.catalog.tasks[header["dataset"]],
            schema.parse_training(header["recipe"]),
            schema.parse_preprocessing(header["preprocessing"]),
        )

    def _read_manifest(self, path: Path) -> SnapshotManifest | None:
        with skip_corrupt_file(), open_arrays(path) as arrays:
            header = read_header(arrays, path)
            digests = {int(step): digest for step, digest in header["digests"].items()}
            provenance = schema.parse_provenance(header["provenance"])
            if spec := self._parse_run_spec(header):
                return SnapshotManifest(spec, provenance, digests, header["replayed"])
        return None


def open_store(catalog: Catalog) -> Store:
    """Open the store that PAPERLIB_STORE and PAPERLIB_DATA name.

    The smoke catalog has a separate store and data directory, so that it never passes for a result.
    """
    if catalog.is_smoke:
        directory = get_store_directory() / "smoke"
        return Store(directory, directory / "data", catalog)
    return Store(get_store_directory(), get_data_directory(), catalog, SHIPPED)


@contextmanager
def skip_corrupt_file() -> Iterator[None]:
    """Turn a CorruptFileError into a warning."""
    try:
        yield
    except CorruptFileError as error:
        warn_once(f"{error} It counts as not run.")


@lru_cache(maxsize=1 << 14)
def _read_record_cached(path: Path, key: RecordKey, _state: tuple[int, ...]) -> Record:
    return read_record(path, key)


def _warn_stale(title: str, stale_input: str) -> Literal[False]:
    warn_once(f"Skipping the stale result of {title}: {stale_input} differ from those it used.")
    return False
