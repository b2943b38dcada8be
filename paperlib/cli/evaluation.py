"""The `evaluate` command."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from paperlib.cli.scoring import (
    bins_option,
    json_option,
    ood_score_option,
    print_scoring,
    single_option,
    trust_option,
)


@click.command()
@click.argument("model")
@click.argument("images")
@single_option("--checkpoint", metavar="FILE", help="Your weights for the architecture MODEL.")
@click.option(
    "--ema/--no-ema",
    default=None,
    help="Use the checkpoint's EMA weights, or its plain ones. By default EMA, if it has both.",
)
@single_option("--classes", metavar="FILE", help="The head's class names, one on each line.")
@single_option("--ood", metavar="IMAGES", help="OOD images: a dataset's name, or a directory.")
@ood_score_option
@single_option("--reference", metavar="IMAGES", help="Training images, to fit the OOD score on.")
@click.option(
    "--preprocessing",
    type=click.Choice(["native", "paper"], case_sensitive=False),
    default="native",
    show_default=True,
    help="The checkpoint's own, or the paper's.",
)
@click.option(
    "--mean", metavar="R,G,B", help="The normalization mean: one or three values, 0 to 1."
)
@click.option("--std", metavar="R,G,B", help="The normalization standard deviation, likewise.")
@click.option("--image-size", type=int, metavar="PIXELS", help="The side of the model's input.")
@click.option(
    "--limit", type=click.IntRange(1), metavar="N", help="A seeded subset of each dataset."
)
@click.option("--precision", default="auto", show_default=True, help="Or float32, for example.")
@bins_option
@single_option(
    "--save",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the predictions to this .npz or .csv file, for `paperlib score`.",
)
@click.option("--embeddings", is_flag=True, help="Keep the embeddings in the file of --save.")
@trust_option
@json_option
def evaluate(
    model: str,
    images: str,
    ood: str | None,
    ood_score: str,
    reference: str | None,
    classes: str | None,
    limit: int | None,
    bins: int,
    save: Path | None,
    embeddings: bool,
    as_json: bool,
    **model_options: Any,
) -> None:
    """Run a model on labelled images, and score it.

    MODEL is a name such as vit_b16, a timm id, a hub id, a saved model's directory or a checkpoint
    file. IMAGES is a dataset's name such as imagenet_r, or a directory with a subdirectory for each
    class.
    """
    from paperlib.catalog.registry import CATALOG
    from paperlib.errors import PaperlibError
    from paperlib.external import evaluation, formats, scoring
    from paperlib.store.store import open_store

    options = scoring.ScoringOptions(bins, ood_score, model_options["trust_class_order"])
    options.check_inputs("evaluate", ood is not None, reference is not None)
    if embeddings and not save:
        raise click.UsageError("--embeddings needs --save with an .npz file.")
    if save:
        paths = [model, images, ood, reference, classes, model_options["checkpoint"]]
        formats.check_output_path(save, paths, ood is not None, embeddings)
    model_options["embeddings"] = embeddings or options.needs_embeddings
    store = open_store(CATALOG)
    with redirect_stdout(sys.stderr):  # downloads report their progress
        inputs = evaluation.open_inputs(images, ood, classes, limit, store)
        inputs.require_labels()
        reference_inputs = reference and evaluation.open_inputs(
            reference, None, classes, limit, store
        )
        predictions = evaluation.run_model(model, inputs, **model_options)
        reference_predictions = None
        if reference_inputs:
            class_list = reference_inputs.class_list or inputs.class_list
            reference_inputs = replace(reference_inputs, class_list=class_list)
            reference_predictions = evaluation.run_model(model, reference_inputs, **model_options)
    save_error = None
    try:
        if save:
            formats.save_predictions(predictions, save)
    except PaperlibError as error:  # such as a full disk. The metrics are still printed
        save_error = error
    result = scoring.score_predictions(
        predictions, reference=reference_predictions, options=options
    )
    print_scoring(result, as_json)
    if save_error:
        raise save_error
