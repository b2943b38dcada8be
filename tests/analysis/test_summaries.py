"""ImageNet-C, ImageNet-9 and rank correlations, against hand-computed values."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from paperlib import analysis
from paperlib.catalog.imagenet import IMAGENET, IMAGENET_9, IMAGENET_C, IMAGENET_R
from paperlib.catalog.models import IMAGENET_MODELS, PAPER_MODELS
from paperlib.catalog.published import PUBLISHED_TABLE
from paperlib.store.items import RecordKey
from tests.support.records import write_columns, write_pretrained_record

VIT, BIT = IMAGENET_MODELS["vit_b16"], IMAGENET_MODELS["bit_r50x1"]


def write_part(model, part, is_correct, ids=None):
    count = len(is_correct)
    columns = {
        "label": np.zeros(count, np.int32),
        "prediction": np.where(is_correct, 0, 1),
        "log_odds": np.full(count, special.logit(0.75)),
    }
    key = RecordKey.for_pretrained(model, part, "paper", count)
    return write_columns(key, {part.spaces[0]: columns}, ids)


def write_corruptions(model, get_correctness):
    return [write_part(model, part, get_correctness(part)) for part in IMAGENET_C.parts]


def write_variants(model, *correctness, offsets=(0, 0, 0)):
    for part, is_correct, offset in zip(IMAGENET_9.parts, correctness, offsets, strict=True):
        ids = [f"00_dog/fg_n1_{offset + i:03}_bg_{part.variant}" for i in range(len(is_correct))]
        write_part(model, part, is_correct, ids)


def test_imagenet_c_results_match_hand_computed_values(load_csv_rows):
    # One model is always wrong. The other is wrong only in fog, on `severity` images of 10.
    write_corruptions(BIT, lambda _: np.zeros(20, bool))
    write_corruptions(VIT, lambda p: np.arange(10) >= (p.severity if p.corruption == "fog" else 0))
    rows = load_csv_rows("imagenet").set_index(["model", "setting", "metric"]).sort_index()
    vit = rows.loc["ViT-B/16", "value"]
    assert len(vit) == 4 + 15
    assert vit["", "accuracy"] == pytest.approx(100 - 30 / 15)
    assert vit["corruption=fog", "accuracy"] == pytest.approx(70)
    assert vit["", "mce"] == pytest.approx(30 / 0.819324 / 15, abs=1e-4)
    # Pair by pair against a confidence of 75. Pooled, the errors would partly cancel to give 23.
    assert vit["", "ece"] == pytest.approx((70 * 25 + 15 + 5 + 5 + 15 + 25) / 75)
    bit = rows.loc["BiT-R50x1", "", "mce"]
    assert 100 < bit["value"] == bit["high"]
    difference = rows.loc["BiT-R50x1", "minus=ViT-B/16", "accuracy_gap"]
    assert (difference["value"], difference["n"]) == (-98, 10)


def test_corruptions_of_an_image_are_one_observation_and_all_are_required(config, caplog):
    paths = write_corruptions(VIT, lambda p: np.arange(150 if p.severity == 1 else 100) % 2 == 0)
    estimates = analysis.compute_classification_metrics(analysis.load_records(config), "accuracy")
    (row,) = analysis.average_estimates(estimates).itertuples()
    assert (row.n, row.scale) == (100, "quick")
    assert row.high - row.low == pytest.approx(2 * 1.96 * 5, rel=0.2)
    paths[40].unlink()
    assert analysis.load_records(config).empty
    assert "74 of the 75 records of ImageNet-C" in caplog.text


def test_background_gap_pairs_foregrounds(load_csv_rows):
    images = np.arange(100)
    write_variants(VIT, images < 90, images < 50, images < 50)
    write_variants(BIT, images < 90, images < 50, images < 60)
    rows = load_csv_rows("imagenet")
    assert set(rows["table"]) == {0}
    assert rows["published"].isna().all()
    bit, vit = rows.query("metric == 'background_gap'").itertuples()
    assert (vit.value, bit.value) == (0, -10)
    assert -20 < bit.low < bit.high < 0  # an unpaired interval would contain 0
    (row,) = rows.query("metric == 'background_gap_gap'").itertuples()
    assert (row.dataset, row.setting, row.value) == ("imagenet_9", "minus=ViT-B/16", -10)


def test_variants_with_different_foregrounds_have_no_background_gap(load_csv_rows, caplog):
    write_variants(VIT, *[np.ones(10, bool)] * 3, offsets=(0, 0, 1))
    assert "background_gap" not in set(load_csv_rows("imagenet")["metric"])
    assert "ImageNet-9 (mixed_rand) cover different images" in caplog.text


def test_published_correlations_match_scipy():
    table = pd.read_csv(PUBLISHED_TABLE).fillna("").query("table < 3")
    table = table.pivot(index="model", columns=["dataset", "setting", "metric"], values="value")
    published = analysis.load_published([1, 2])
    overall = analysis.compute_rank_correlations(published, "clean_accuracy", column="published")
    row = overall.query("metric == 'auroc' and positive == 'ood' and outlier_fraction < 0.5").iloc[
        0
    ]
    expected = stats.spearmanr(
        table["imagenet", "", "accuracy"], table["imagenet_o", "positive=ood;imbalanced", "auroc"]
    )
    assert (row["value"], row["n"]) == (pytest.approx(expected.statistic), 17)
    families = analysis.compute_rank_correlations(
        published, "parameters", by_family=True, column="published"
    ).query("dataset == 'imagenet_r' and metric == 'accuracy'")
    assert families["family"].tolist() == ["BiT", "IG", "SWSL"]
    bits = table[table.index.str.startswith("BiT")]
    expected = stats.spearmanr(bits["", "", "params_millions"], bits["imagenet_r", "", "accuracy"])
    assert families["value"].iloc[0] == pytest.approx(expected.statistic)


def test_model_without_a_clean_record_is_ranked_only_by_size(config):
    for rank, model in enumerate(sorted(PAPER_MODELS[:4], key=lambda m: m.parameter_count)):
        write_pretrained_record(model, IMAGENET, 200, margin=1 + rank)
        write_pretrained_record(model, IMAGENET_R, 200, margin=5 - rank)
    write_pretrained_record(PAPER_MODELS[5], IMAGENET_R, 200, margin=0)  # the largest model
    estimates = analysis.compute_classification_metrics(analysis.load_records(config), "accuracy")
    correlations = analysis.compute_rank_correlations(estimates)
    assert correlations["against"].tolist() == ["parameters", "multiply_adds", "clean_accuracy"]
    assert correlations["value"].tolist() == pytest.approx([-1, -1, -1])
    assert correlations["n"].tolist() == [5, 5, 4]
