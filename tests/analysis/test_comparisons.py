"""Paired differences, and the alignment of their images."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from paperlib import analysis
from paperlib.analysis.views import align_ids
from paperlib.catalog.imagenet import IMAGENET, IMAGENET_A
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.catalog.preprocessing import ALL_MODES
from paperlib.errors import PaperlibError, UnpairedError
from tests.support.records import write_pretrained_record

VIT, BIT, IG = (IMAGENET_MODELS[n] for n in ("vit_b16", "bit_r50x3", "ig_resnext101_32x8d"))


def write_correctness(model, mode, margin, count=300, **options):
    """Write an ImageNet record, and return 100 for each correct image and 0 for the others."""
    seed = 3 * list(IMAGENET_MODELS).index(model.name) + ALL_MODES.index(mode)
    logits, labels = write_pretrained_record(
        model, IMAGENET, count, margin, mode=mode, seed=seed, **options
    )
    return 100.0 * (logits.argmax(axis=1) == labels)


def compute_accuracies(config):
    records = analysis.load_records(config, modes=ALL_MODES)
    return analysis.compute_classification_metrics(records, "accuracy")


def create_accuracies(**correctness):
    """Return in-memory accuracies, from each model's ids and whether each is correct."""
    records = [
        analysis.create_record({"label": np.ones(len(ids)), "prediction": hits}, [*ids], model=name)
        for name, (ids, hits) in correctness.items()
    ]
    return analysis.compute_classification_metrics(pd.concat(records), "accuracy")


def test_subset_is_paired_with_the_same_images_of_a_larger_record(config):
    vit, bit = write_correctness(VIT, "paper", 6, 1000), write_correctness(BIT, "paper", 3, 200)
    (row,) = analysis.compute_differences(compute_accuracies(config)).itertuples()
    each = bit - vit[:200]
    assert (row.model, row.baseline, row.n, row.better) == (BIT.name, VIT.name, 200, "baseline")
    assert (row.value, row.baseline_value) == pytest.approx((each.mean(), vit[:200].mean()))
    mcnemar = stats.binomtest(np.sum(each > 0), np.sum(each != 0)).pvalue
    assert row.p_value == pytest.approx(mcnemar, rel=1e-6)


def test_difference_of_published_cells_is_published(config):
    write_pretrained_record(VIT, IMAGENET_A, 100)
    write_pretrained_record(BIT, IMAGENET_A, 100)
    differences = analysis.compute_differences(compute_accuracies(config))
    assert differences["published"].tolist() == pytest.approx([24.01 - 24.12])


def test_different_copies_of_a_dataset_are_not_paired(config, caplog):
    write_correctness(VIT, "paper", 4, images_digest="one copy")
    write_correctness(BIT, "paper", 4, images_digest="another")
    assert analysis.compute_differences(compute_accuracies(config)).empty
    assert "different copies" in caplog.text
    with pytest.raises(UnpairedError, match="BiT-R50x3 on ImageNet and ViT-B/16 on ImageNet"):
        analysis.compute_differences(compute_accuracies(config), errors="raise")


def test_rows_are_paired_by_id_and_not_by_position():
    estimates = create_accuracies(a=("abcd", [1, 1, 0, 0]), b=("dcb", [0, 0, 1]))
    (row,) = analysis.compute_differences(estimates, None).itertuples()
    assert (row.model, row.baseline, row.n, row.value, row.p_value) == ("b", "a", 3, 0, 1)
    counts = analysis.count_transitions(analysis.compute_differences(estimates, None)).iloc[0]
    assert counts[["kept", "lost", "gained"]].tolist() == [1, 0, 0]


def test_partly_overlapping_images_are_refused():
    estimates = create_accuracies(a=("abc", [1, 1, 0]), b=("bcd", [1, 1, 0]))
    with pytest.raises(UnpairedError, match="lacks 'd'"):
        analysis.compute_row_difference(estimates.iloc[1], estimates.iloc[0])


@pytest.mark.parametrize("seed", range(5))
def test_align_ids_matches_each_repeated_id_once(seed):
    generator = np.random.default_rng(seed)
    ids = generator.integers(20, size=60).astype(str)
    shared_ids = generator.permutation(ids)[:40]
    indexes = align_ids(ids, shared_ids)
    assert ids[indexes].tolist() == shared_ids.tolist()
    assert len(set(indexes) - {-1}) == 40


def test_baseline_resolves_the_callers_variables():
    name = 'model "a" of lr'  # noqa: F841
    estimates = create_accuracies(**{'model "a" of lr': ("ab", [1, 0]), "b": ("ab", [1, 1])})
    assert analysis.compute_differences(estimates, "model == @name")["value"].tolist() == [50]
    with pytest.raises(PaperlibError, match="names no key column"):
        analysis.compute_differences(estimates, "value > 60")


def test_unpaired_difference_compares_two_datasets(config):
    clean = write_correctness(VIT, "paper", 4)
    write_pretrained_record(VIT, IMAGENET_A, 400, margin=1)
    estimates = compute_accuracies(config)
    assert analysis.compute_differences(estimates, "role == 'clean'").empty
    row = analysis.compute_differences(estimates, "role == 'clean'", paired=False).iloc[0]
    assert (row["baseline_dataset"], row["baseline_value"]) == ("imagenet", clean.mean())
    fractions = estimates["value"] / 100
    margin = 196 * np.sqrt((fractions * (1 - fractions) / estimates["n"]).sum())
    assert (row["high"] - row["low"]) / 2 == pytest.approx(margin, rel=0.06)


def test_aligned_estimates_use_the_images_of_all_three_modes(config):
    paper, native = (write_correctness(BIT, mode, 4) for mode in ALL_MODES[:2])
    between = write_correctness(BIT, ALL_MODES[2], 5, count=150)
    aligned = analysis.align_estimates(compute_accuracies(config), "preprocessing")
    expected = [paper[:150].mean(), native[:150].mean(), between.mean()]
    assert aligned["value"].tolist() == pytest.approx(expected)
    assert aligned["n"].tolist() == [150] * 3


@pytest.mark.parametrize("is_reversed", [False, True])
def test_difference_of_differences_is_paired_by_image(is_reversed, config):
    vit_paper, vit_native = write_correctness(VIT, "paper", 2), write_correctness(VIT, "native", 8)
    bit_paper, bit_native = write_correctness(BIT, "paper", 4), write_correctness(BIT, "native", 5)
    write_correctness(IG, "paper", 12)  # its native preprocessing is the same record
    baselines = ["family == 'ViT'", "preprocessing == 'paper'"]
    changes = compute_accuracies(config)
    for baseline in reversed(baselines) if is_reversed else baselines:
        changes = analysis.compute_differences(changes, baseline)
    assert changes["model"].tolist() == [BIT.name, IG.name]
    for row, change in zip(changes.itertuples(), (bit_native - bit_paper, 0), strict=True):
        each = change - (vit_native - vit_paper)
        margin = 1.96 * stats.sem(each)
        assert (row.baseline, row.baseline_preprocessing) == (VIT.name, "paper")
        assert row.value == pytest.approx(each.mean())
        # The score interval contains the normal one, and widens it for skew.
        assert row.low <= each.mean() - margin + 1e-3
        assert row.high >= each.mean() + margin - 1e-3
        assert row.high - row.low < 1.25 * 2 * margin


def test_nll_difference_is_not_limited_to_a_percentage(config):
    write_pretrained_record(VIT, IMAGENET, 200, margin=2)
    write_pretrained_record(BIT, IMAGENET, 200, margin=2, temperature=500)
    estimates = analysis.compute_classification_metrics(analysis.load_records(config), "nll")
    row = analysis.compute_differences(estimates).iloc[0]
    assert 100 < row["low"] < row["value"] < row["high"]
    assert row["better"] == "baseline"
