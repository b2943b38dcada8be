"""From the `model` parameter to model specs."""

import os

from paperlib.catalog.models import PAPER_PRETRAINED_MODELS, PRETRAINED_MODELS, ModelSpec
from paperlib.catalog.registry import CATALOG
from paperlib.config import Config, FinetuneConfig
from paperlib.jobs.job import convert_os_error
from paperlib.store.store import Store, open_store


def resolve_models(config: Config) -> list[ModelSpec]:
    """Return the models that `config.model` names. The smoke scale substitutes its own.

    For inference, a model outside the catalog is checked and then registered in the store.
    """
    catalog = config.catalog
    is_finetuning = isinstance(config, FinetuneConfig)
    catalog_models = catalog.pretrained_models if is_finetuning else catalog.imagenet_models
    known_models = {**(PRETRAINED_MODELS if is_finetuning else CATALOG.imagenet_models)}
    known_models |= catalog_models
    models: list[ModelSpec] = []
    for name in config.model_names:
        if name == "all":
            models += PAPER_PRETRAINED_MODELS if is_finetuning else catalog_models.values()
        elif name in known_models:
            models.append(known_models[name])
        elif is_finetuning or catalog.is_smoke:
            from paperlib.compute.models import describe_model

            models.append(describe_model(name))
        else:
            models.append(_register_imagenet_model(name, open_store(catalog)))
    return list(catalog_models.values() if catalog.is_smoke else dict.fromkeys(models))


def _register_imagenet_model(name: str, store: Store) -> ModelSpec:
    for model in store.list_models().values():
        # A file or directory may have changed since it was registered.
        if model.checkpoint == name and not model.weights_path and not os.path.exists(name):
            return model
    from paperlib.compute.models import check_imagenet_model, describe_model

    model = PRETRAINED_MODELS.get(name) or describe_model(name)
    check_imagenet_model(model)
    if model.name not in store.catalog.imagenet_models:
        with convert_os_error(store):
            store.save_model(model)
    return model
