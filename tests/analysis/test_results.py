"""The published cells, the scorecard and the CSV."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from paperlib import analysis
from paperlib.catalog.imagenet import IMAGENET_A, IMAGENET_SAMPLE, IMAGENET_VAL_5K
from paperlib.catalog.labels import get_label_space
from paperlib.catalog.models import IMAGENET_MODELS, PAPER_MODELS
from paperlib.catalog.published import PUBLISHED_TABLE
from paperlib.store.export import export_store
from paperlib.store.store import open_store
from tests.support.paper_store import write_imagenet_records
from tests.support.records import write_pretrained_record

VIT, BIT = IMAGENET_MODELS["vit_b16"], IMAGENET_MODELS["bit_r50x3"]
CELL_KEYS = ["table", "model", "dataset", "setting", "metric", "preprocessing"]


def test_shipped_records_give_the_released_point_estimates(shipped_config):
    """released_results.csv has one row of each kind that the first release printed."""
    config = shipped_config.model_copy(update={"draws": 2000})
    rows = analysis.format_results(analysis.compute_results(config))
    assert ",".join(rows.columns) == (
        "table,model,dataset,setting,metric,value,low,high,n,preprocessing,scale,published"
    )
    assert not rows.duplicated(CELL_KEYS).any()
    expected = pd.read_csv(Path(__file__).with_name("released_results.csv")).fillna({"setting": ""})
    actual = expected[CELL_KEYS].merge(rows, how="left")[expected.columns]
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=0, atol=1.1e-4)
    paper_datasets = set(pd.read_csv(PUBLISHED_TABLE)["dataset"])
    assert set(rows.dropna(subset="published")["dataset"]) <= paper_datasets


def test_load_published_has_every_measurement_under_unique_keys():
    table = pd.read_csv(PUBLISHED_TABLE).query("metric != 'params_millions'")
    published = analysis.load_published()
    assert published["published"].tolist() == table["value"].tolist()
    assert len(published) == 583
    assert "value" not in published
    keys = [key for key in (*analysis.KEY_COLUMNS, "epoch") if key in published]
    assert not published.duplicated(keys).any()
    for number in (1, 2):
        names = analysis.load_published(number)["model"].unique()
        assert list(names) == [model.name for model in PAPER_MODELS]


def test_only_a_whole_official_dataset_reproduces_a_cell(config):
    logits, labels = write_pretrained_record(VIT, IMAGENET_A, IMAGENET_A.size)
    write_pretrained_record(BIT, IMAGENET_A, 1000)
    accuracy = np.mean(
        logits[:, np.ravel(get_label_space("imagenet_a").members)].argmax(1) == labels
    )
    scorecard = analysis.compute_scorecard(config)
    assert (len(scorecard), scorecard["is_reproduced"].sum()) == (583, 3)
    rows = scorecard.dropna(subset="value").query("metric == 'accuracy'").set_index("model")
    columns = ["n", "scale", "published", "is_reproduced", "contains_published"]
    assert rows.loc[VIT.name, "value"] == pytest.approx(100 * accuracy)
    assert rows.loc[VIT.name, columns].tolist() == [7500, "paper", 24.12, True, False]
    assert rows.loc[BIT.name, columns].tolist() == [1000, "quick", 24.01, False, False]


def test_scorecard_finds_the_published_accuracy_in_a_matching_interval(config):
    write_imagenet_records(VIT)
    rows = analysis.compute_scorecard(config).query("is_reproduced")
    assert rows["table"].value_counts().to_dict() == {1: 9, 2: 8}
    distances = (rows["value"] - rows["published"]).abs().to_numpy()
    half_widths = (rows["high"] - rows["low"]).to_numpy() / 2
    is_near, is_far = distances < 0.5 * half_widths, distances > 2 * half_widths
    assert set(rows["contains_published"][is_near]) == {True}
    assert set(rows["contains_published"][is_far]) == {False}


def test_other_models_datasets_and_preprocessings_fill_no_cell(config):
    namesake = replace(VIT, name="users_vit", checkpoint="users_vit")  # with the paper's label
    open_store(config.catalog).save_model(namesake)
    write_pretrained_record(namesake, IMAGENET_A, 100)
    write_pretrained_record(IMAGENET_MODELS["convnext_b"], IMAGENET_A, 100)
    write_pretrained_record(VIT, IMAGENET_A, 100, mode="native")
    write_pretrained_record(VIT, IMAGENET_SAMPLE, 100)
    write_pretrained_record(VIT, IMAGENET_VAL_5K, IMAGENET_VAL_5K.size)
    estimates = analysis.compute_classification_metrics(analysis.load_records(config), "accuracy")
    assert estimates["published"].isna().tolist() == [True] * 5
    assert set(estimates["scale"]) == {"quick"}


def test_users_record_replaces_a_shipped_one_of_equal_size(shipped_config):
    write_pretrained_record(VIT, IMAGENET_A, IMAGENET_A.size)
    records = analysis.load_records(shipped_config, modes=["paper"])
    devices = records.query("model == 'vit_b16' and dataset == 'imagenet_a'")["device"]
    assert devices.tolist() == ["synthetic"]


def test_equal_preprocessings_share_one_record(config, load_csv_rows):
    write_pretrained_record(IMAGENET_MODELS["swsl_resnet50"], IMAGENET_A, 100)
    records = analysis.load_records(config, modes=["paper", "native", "renormalised"])
    assert records[["preprocessing", "is_alias"]].values.tolist() == [
        ["paper", False],
        ["native", True],
    ]
    rows = load_csv_rows("imagenet")
    assert set(rows.query("preprocessing == 'native'")["table"]) == {1}
    assert not rows["setting"].str.contains("minus=paper").any()


def test_export_gives_the_results_of_the_users_records(config, tmp_path, monkeypatch):
    for dataset in (IMAGENET_VAL_5K, IMAGENET_A):
        write_pretrained_record(VIT, dataset, 200, with_logits=True)
    expected = analysis.format_results(analysis.compute_results(config))
    assert expected["setting"].str.startswith("temperature=fitted").any()
    export_store(open_store(config.catalog), tmp_path / "export")
    monkeypatch.setenv("PAPERLIB_STORE", str(tmp_path / "empty"))
    monkeypatch.setattr("paperlib.store.store.SHIPPED", tmp_path / "export")
    actual = analysis.format_results(analysis.compute_results(config))
    pd.testing.assert_frame_equal(actual, expected)


def test_timm_and_the_paper_agree_only_where_the_preprocessing_is_the_same():
    timm = analysis.load_timm_published().dropna(subset="paper_published")
    distances = (timm["published"] - timm["paper_published"]).abs().groupby(timm["model"]).max()
    pixels = timm.groupby("model")["pixels"].first()
    for model in PAPER_MODELS:
        assert (distances[model.name] <= 1) == (model.family in ("IG", "SWSL"))
        assert pixels[model.name] == model.native.crop
    assert distances[VIT.name] >= 43.107 - 24.12 - 1e-9


def test_one_published_parameter_count_is_an_erratum():
    sizes = analysis.load_model_sizes()
    is_wrong = (sizes["parameters"] / 1e6 - sizes["published_millions"]).abs() >= 1
    assert sizes.loc[is_wrong, "model_label"].tolist() == ["BiT-R152x2"]
