"""Counting parameters and multiply-adds."""

from paperlib.catalog.models import IMAGENET_MODELS, PATCH_32_MODELS
from paperlib.catalog.smoke import SMOKE_CATALOG
from paperlib.paths import TABLES

SIZES_PATH = TABLES / "sizes.csv"  # shipped, since counting needs torch


def recount_model_sizes() -> str:
    """Count every architecture again, and print which counts differ from the shipped table.

    Returns:
        The text for paperlib/tables/sizes.csv: model, parameters and multiply_adds.
    """
    from paperlib.compute.models import measure_model

    groups = (IMAGENET_MODELS, PATCH_32_MODELS, SMOKE_CATALOG.imagenet_models)
    rows = {}
    for group in groups:
        for model in group.values():
            parameter_count, multiply_adds = measure_model(model)
            rows[model.name] = f"{model.name},{parameter_count},{multiply_adds}"
    shipped_rows = SIZES_PATH.read_text().splitlines()
    differing = ", ".join(name for name, row in rows.items() if row not in shipped_rows)
    print(f"Counted {len(rows)} architectures. Unlike the shipped counts: {differing or 'none'}.")
    return "\n".join(["model,parameters,multiply_adds", *rows.values(), ""])
