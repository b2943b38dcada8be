"""Generating the smoke scale's data directory."""

from pathlib import Path

from paperlib.catalog.labels import IMAGENET_CLASS_COUNT
from paperlib.config import Config, InferenceConfig
from paperlib.data.weights import get_local_weights_path
from paperlib.fileio import create_staging_directory
from paperlib.jobs.job import convert_os_error
from paperlib.store import schema
from paperlib.store.store import Store, open_store


def prepare_smoke_data(store: Store, extra_names: tuple[str, ...] = ()) -> None:
    """Write the smoke scale's images and weights, unless they exist.

    Args:
        store: A store of the smoke catalog.
        extra_names: Which of the catalog's extra datasets to write as well.
    """
    from paperlib.data import smoke

    directory = store.data.path
    if not directory.exists():
        with create_staging_directory(directory) as staging_directory:
            if not directory.exists():  # another process may have held the lock
                _write_images_and_weights(store, staging_directory)
                staging_directory.rename(directory)
    for name, dataset in store.catalog.extra_datasets.items():
        if name in extra_names:
            smoke.write_extra_dataset(dataset, directory)


def open_prepared_store(config: Config) -> Store:
    """Open the store, after generating any smoke data that `config` computes with."""
    store = open_store(config.catalog)
    if config.catalog.is_smoke and config.compute:
        with convert_os_error(store):
            prepare_smoke_data(store, config.extra if isinstance(config, InferenceConfig) else ())
    return store


def _write_images_and_weights(store: Store, directory: Path) -> None:
    from paperlib.compute.models import save_weights
    from paperlib.compute.smoke import fit_smoke_model
    from paperlib.data import smoke

    digits = smoke.write_file_datasets(directory)
    smoke.write_array_datasets(directory)
    for model in {**store.catalog.imagenet_models, **store.catalog.pretrained_models}.values():
        metadata = schema.serialize_weights_metadata(model, model.paper, IMAGENET_CLASS_COUNT)
        path = get_local_weights_path(model, directory)
        save_weights(fit_smoke_model(model, digits), path, metadata)
