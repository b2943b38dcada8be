"""Reading and writing the `.npz` files of records, run histories and snapshot manifests."""

import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paperlib.catalog.datasets import DatasetSlice, JointDatasetSpec
from paperlib.catalog.labels import EMBEDDING
from paperlib.catalog.models import ModelSpec
from paperlib.errors import CorruptFileError, PaperlibError
from paperlib.fileio import atomic_write, hash_value
from paperlib.store import schema
from paperlib.store.items import Provenance, RecordKey, SnapshotManifest, StoredRun

type Columns = Mapping[str, NDArray[Any]]  # each has one value per image


@dataclass(frozen=True, eq=False)
class Record:
    """A handle to one model's per-image predictions on one dataset. It holds no arrays."""

    key: RecordKey
    path: Path
    provenance: Provenance
    column_names: Mapping[str, tuple[str, ...]]  # by label space
    array_names: tuple[str, ...]  # "logits" and "embedding", unless the record is compact
    ids_digest: str  # equal for records that have the same ids in the same order

    def load_ids(self) -> NDArray[np.str_]:
        """Return the image ids, of shape (image_count,)."""
        return self.load_array("id")

    def load_columns(
        self, space: str | None = None, names: Iterable[str] | None = None
    ) -> dict[str, NDArray[Any]]:
        """Return the columns `names`, or all, of `space`, or of the dataset's own label space."""
        space = space or self.key.dataset.spaces[0]
        with open_arrays(self.path) as arrays:
            return {name: arrays[f"{space}.{name}"] for name in names or self.column_names[space]}

    def load_spaces(self) -> dict[str, dict[str, NDArray[Any]]]:
        """Return every column, by label space."""
        return {space: self.load_columns(space) for space in self.column_names}

    def load_array(self, name: str) -> NDArray[Any]:
        """Return one of `array_names`, with a row for each image."""
        with open_arrays(self.path) as arrays:
            return arrays[name]

    def load_slices(self) -> tuple[DatasetSlice, ...]:
        """Return the images that it covers: one slice, or one per member of a joint dataset."""
        if not isinstance(self.key.dataset, JointDatasetSpec):
            return (self.key.images,)
        counts = np.bincount(self.load_columns(EMBEDDING, ["set"])["set"]).tolist()
        return tuple(map(DatasetSlice, self.key.dataset.members, counts))


@contextmanager
def open_arrays(path: Path) -> Iterator[Mapping[str, NDArray[Any]]]:
    """Open an `.npz` file. Any failure to decode it, in the body too, is a CorruptFileError."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            yield arrays
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError) as error:
        raise CorruptFileError(f"{path} is corrupt ({error}).") from error


def read_header(arrays: Mapping[str, NDArray[Any]], path: Path) -> schema.Json:
    """Return the JSON header of the open file at `path`."""
    header: schema.Json = json.loads(str(arrays["header"]))
    if header["format"] > schema.FORMAT_VERSION:
        raise PaperlibError(
            f"{path} has format {header['format']}, and this paperlib reads up to format "
            f"{schema.FORMAT_VERSION}. Upgrade paperlib."
        )
    return header


def read_record(path: Path, key: RecordKey) -> Record:
    """Verify every per-image column of the file at `path`, and return a handle to it."""
    with open_arrays(path) as arrays:
        header = read_header(arrays, path)
        ids = arrays["id"]
        is_declared = hash_value(header["declared"]) == hash_value(schema.serialize_key(key))
        if not is_declared or len(ids) != key.image_count:
            raise ValueError("its header does not match its file name")
        column_names: dict[str, tuple[str, ...]] = {}
        array_names = []
        for member in arrays:
            space, _, name = member.partition(".")
            if name:
                if len(arrays[member]) != len(ids):  # reading a member also checks its CRC
                    raise ValueError(f"{member} does not have {len(ids):,} rows")
                column_names[space] = (*column_names.get(space, ()), name)
            elif member not in ("header", "id"):
                array_names.append(member)
        provenance = schema.parse_provenance(header["provenance"])
    return Record(key, path, provenance, column_names, tuple(array_names), hash_value(ids.tolist()))


def write_record(
    path: Path,
    key: RecordKey,
    provenance: Provenance,
    ids: NDArray[np.str_],
    spaces: Mapping[str, Columns],
    **large_arrays: NDArray[np.float32],
) -> None:
    """Write a record. `large_arrays` are `logits` and `embedding`, which compact records omit."""
    header = {
        "declared": schema.serialize_key(key),
        "provenance": schema.serialize_provenance(provenance),
    }
    arrays: dict[str, NDArray[Any]] = {"id": ids, **large_arrays}
    for space, columns in spaces.items():
        arrays |= {f"{space}.{name}": column for name, column in columns.items()}
    # Logits hardly compress, and the attempt takes seconds.
    _write_arrays(path, header, arrays, compress=not large_arrays)


def write_history(run: StoredRun) -> None:
    """Write the file that marks the training in `run.directory` as finished."""
    header = schema.serialize_run(run.spec, run.provenance) | {"weights_digest": run.weights_digest}
    arrays = {"loss": run.loss, "accuracy": run.accuracy}
    _write_arrays(run.directory / schema.HISTORY_FILENAME, header, arrays)


def write_manifest(root: Path, manifest: SnapshotManifest) -> None:
    """Write `manifest` into the store or export at `root`."""
    header = schema.serialize_run(manifest.run, manifest.provenance)
    header |= {"digests": dict(manifest.digests), "replayed": manifest.is_replayed}
    _write_arrays(root / schema.get_manifest_path(manifest), header, {})


def write_model(root: Path, model: ModelSpec) -> None:
    """Write the definition of a model outside the catalog into the store or export at `root`."""
    with atomic_write(root / schema.MODELS_DIRECTORY / f"{model.name}.json") as file:
        file.write(json.dumps(schema.serialize_model(model)).encode())


def _write_arrays(path: Path, header: schema.Json, arrays: Columns, compress: bool = True) -> None:
    encoded_header = np.array(json.dumps({"format": schema.FORMAT_VERSION, **header}))
    save = np.savez_compressed if compress else np.savez
    with atomic_write(path) as file:
        save(file, allow_pickle=False, header=encoded_header, **arrays)
