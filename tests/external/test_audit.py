"""The audit notebook and the functions behind it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from bs4 import BeautifulSoup
from PIL import Image
from torchvision.datasets import ImageFolder

import paperlib
from paperlib import analysis
from paperlib.config import InferenceConfig, load_config
from paperlib.external.audit import AuditConfig, run_audit
from paperlib.paths import PARAMS
from tests.support.user_models import (
    CLASS_NAMES,
    TINY_CNN,
    compute_reference_logits,
    create_tiny_model,
    run_notebook_cells,
    write_photos,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_report(**parameters):
    run_notebook_cells("audit", report="report.html", **parameters)
    return BeautifulSoup(Path("report.html").read_text(encoding="utf-8"), "html.parser")


def test_report_is_self_contained_and_shows_the_worst_mistakes_with_names_as_text():
    write_photos(image_count=12)
    model, checkpoint = create_tiny_model(), "<img src=x onerror=1>$a_^$.pt"
    torch.save(model.state_dict(), checkpoint)
    paperlib.save(paperlib.predict(create_tiny_model(seed=1), "photos", ood="photos"), "b.npz")
    page = write_report(
        model=TINY_CNN,
        checkpoint=checkpoint,
        images="photos",
        ood="photos",
        against="b.npz",
        precision="float32",
    )
    assert all(image["src"].startswith("data:image/") for image in page.select("img"))
    assert not page.select("script, link, [onerror]")
    assert len(page.select("body > img")) == 3
    confidence, predicted = torch.tensor(compute_reference_logits(model)).softmax(1).max(1)
    samples = ImageFolder("photos").samples
    rows = [row for row in confidence.argsort(descending=True) if predicted[row] != samples[row][1]]
    expected = [samples[row][0].removeprefix("photos/") for row in rows]
    assert [image["alt"] for image in page.select("figure img")] == expected
    assert CLASS_NAMES[1] in page.get_text()
    assert "Paired differences" in page.get_text()


def test_report_of_a_small_table_has_no_images_to_show():
    Path("table.csv").write_text("label,prediction,confidence\na,a,0.9\nb,a,0.7\nb,b,0.6\n")
    page = write_report(predictions="table.csv")
    assert "The 1 most confident of 1 mistakes" in page.get_text()
    assert not page.select("figure")


def test_example_agrees_with_the_chapter_and_is_compared_with_every_record(no_weights):
    audit = run_audit(load_config(AuditConfig, model="vit_b16"))
    records = analysis.load_records(load_config(InferenceConfig, scale="quick"))
    records = records.query("dataset == 'imagenet_val' and not is_alias")
    chapter = analysis.compute_classification_metrics(records, ["ece"])
    expected = chapter.query("model == 'vit_b16' and preprocessing == 'native'").iloc[0]
    actual = audit.scoring.get_estimates("ViT-B/16").loc["ece"]
    assert actual[["value", "low", "high"]].tolist() == expected[["value", "low", "high"]].tolist()
    accuracy = analysis.compute_classification_metrics(audit.load_peers(), ["accuracy"])
    values = accuracy.set_index("model")["value"]
    assert len(values) == len(records) + 1
    assert values.iloc[0] == values["ViT-B/16, native preprocessing"]
    assert values.iloc[0] > values["ViT-B/16, standard preprocessing"]


def test_directory_has_peers_only_while_it_is_an_exact_copy(real_data, monkeypatch):
    shutil.copytree(real_data / "nips2017", "copy")
    monkeypatch.setattr(
        "paperlib.compute.user_inference.UserModel.run_source",
        lambda self, images, *_: {"logits": -np.ones((len(images), 1000), np.float32)},
    )
    torch.save(create_tiny_model(class_count=1000).state_dict(), "w.pt")
    config = load_config(AuditConfig, model=TINY_CNN, checkpoint="w.pt", images="copy")
    assert len(run_audit(config).load_peers()) > 10
    path = min(Path("copy").glob("*/*"))
    path.chmod(0o644)
    Image.new("RGB", (9, 9)).save(path)
    assert len(run_audit(config).load_peers()) == 1


@pytest.mark.parametrize("images", ["all", 1000])
def test_images_parameter_is_never_read_as_absent(images):
    with pytest.raises(paperlib.PaperlibError, match=f"{images} is neither a directory nor"):
        run_audit(load_config(AuditConfig, images=images))


def test_scale_file_selects_the_example():
    parameters = yaml.safe_load((PARAMS / "paper.yml").read_bytes())
    assert load_config(AuditConfig, **parameters).images == "imagenet_val"


def test_evaluate_gives_the_chapters_estimates(monkeypatch):
    from paperlib import jobs

    config = load_config(InferenceConfig, scale="smoke", draws=2000)
    plan = jobs.plan_inference(config, roles=("clean", "shift", "ood"))
    jobs.run_jobs(plan)
    records = analysis.load_records(config).query(
        "model == 'smoke_vit' and preprocessing == 'paper'"
    )
    shift = analysis.compute_classification_metrics(records.query("dataset == 'smoke_noisy'"))
    detection = analysis.compute_ood_metrics(records, ["auroc"])
    monkeypatch.setenv("PAPERLIB_DATA", str(plan.store.data.path))
    monkeypatch.setenv("PAPERLIB_STORE", "other_store")
    for expected, images in [
        (shift, {"images": "smoke_noisy"}),
        (detection, {"images": "smoke_clean", "ood": "smoke_outliers"}),
    ]:
        actual = paperlib.evaluate("smoke_vit", **images, preprocessing="paper")
        columns = ["value", "low", "high", "n"]
        assert len(expected)
        np.testing.assert_allclose(
            actual.loc[expected["metric"], columns].astype(float), expected[columns], rtol=1e-5
        )
