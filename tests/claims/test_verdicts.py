import pytest

from paperlib import claims, report
from paperlib.catalog.cifar import CIFAR10, CIFAR100
from paperlib.catalog.imagenet import IMAGENET, IMAGENET_A, IMAGENET_R
from paperlib.catalog.models import IMAGENET_MODELS
from paperlib.claims.rules import Verdict
from paperlib.config import InferenceConfig, load_config
from paperlib.errors import PaperlibError
from tests.support.paper_store import write_finetuning_runs, write_imagenet_records, write_snapshots

SUPPORTED, CONTRADICTED, INCONCLUSIVE, NOT_TESTED = Verdict
MATCHED_BITS = [IMAGENET_MODELS[f"bit_r{size}"] for size in ("50x3", "101x3", "152x2", "152x4")]
VIT = IMAGENET_MODELS["vit_b16"]
pytestmark = pytest.mark.usefixtures("no_weights")


@pytest.fixture
def no_shipped_records(monkeypatch):
    monkeypatch.setattr("paperlib.store.store.SHIPPED", None)


def judge_chapter(chapter):
    config = load_config(InferenceConfig, scale="quick", compute=False, draws=200)
    return claims.judge_claims(config, chapter)


def get_verdicts(number):
    """Return the verdicts of the reproduction and of the first related experiment of our own."""
    summary = claims.summarize_verdicts(judge_chapter(claims.CLAIMS[number].chapter))
    rows = summary[(summary["claim"] == number) & ~summary["evidence"].str.contains("timm")]
    verdicts = rows.groupby("kind")["verdict"].first()
    return [verdicts.get(kind, NOT_TESTED) for kind in ("reproduced", "related")]


@pytest.mark.usefixtures("no_shipped_records")
def test_published_tables_alone_reproduce_nothing():
    verdicts = judge_chapter(None)
    summary = claims.summarize_verdicts(verdicts).set_index(["kind", "claim"])["verdict"]
    assert set(summary["reproduced"]) == {NOT_TESTED}
    assert summary["related", 1] == CONTRADICTED  # timm's values reverse ImageNet-R
    assert summary["published"][[2, 6, 13]].tolist() == [INCONCLUSIVE, SUPPORTED, NOT_TESTED]
    published = verdicts.query("kind == 'published'").groupby(["claim", "quantity"], sort=False)
    counts = published["is_as_claimed"].agg(["sum", "size"])
    assert counts.loc[[3]].to_numpy().tolist() == [[9, 9], [4, 9]]
    assert counts.loc[[9]].iloc[0].tolist() == [2, 6]


@pytest.mark.usefixtures("no_shipped_records")
def test_one_model_is_a_partial_reproduction_and_counts_once():
    write_imagenet_records(VIT)
    assert get_verdicts(4) == [INCONCLUSIVE, NOT_TESTED]


@pytest.mark.usefixtures("no_shipped_records")
@pytest.mark.parametrize(
    ("cnn_count", "change", "expected"),
    [(4, 3, SUPPORTED), (4, -2, INCONCLUSIVE), (1, 3, INCONCLUSIVE), (1, -8, CONTRADICTED)],
)
def test_a_reproduction_reaches_each_verdict(cnn_count, change, expected):
    write_imagenet_records(VIT, datasets=(IMAGENET_R, IMAGENET_A))
    for cnn in MATCHED_BITS[:cnn_count]:
        write_imagenet_records(cnn, datasets=(IMAGENET_R, IMAGENET_A), change=change)
    assert get_verdicts(1) == [expected, NOT_TESTED]


@pytest.mark.usefixtures("no_shipped_records")
@pytest.mark.parametrize("deviation", [{"count": 5000}, {"mode": "native"}])
def test_a_subset_or_another_preprocessing_is_not_a_reproduction(deviation):
    for model in (VIT, *MATCHED_BITS):
        write_imagenet_records(model, datasets=(IMAGENET, IMAGENET_R, IMAGENET_A), **deviation)
    reproduced, related = get_verdicts(1)
    assert reproduced == NOT_TESTED != related


@pytest.mark.usefixtures("no_shipped_records")
@pytest.mark.parametrize(
    ("training", "expected"),
    [
        ({}, [CONTRADICTED, NOT_TESTED]),
        ({"train_images": 5000}, [NOT_TESTED, CONTRADICTED]),
        ({"epochs": 2}, [NOT_TESTED, NOT_TESTED]),
    ],
)
def test_only_the_full_recipe_reproduces_and_a_short_run_is_no_evidence(training, expected):
    for model, change in ((VIT, 0), (MATCHED_BITS[1], -3)):
        for task in (CIFAR10, CIFAR100):
            write_finetuning_runs(model, task, [0.001], corrupted=False, change=change, **training)
    assert get_verdicts(8) == expected


@pytest.mark.usefixtures("no_shipped_records")
def test_appendix_c_is_supported_if_it_is_as_the_paper_describes():
    write_snapshots(IMAGENET_MODELS["vit_l16"])
    assert get_verdicts(12) == [INCONCLUSIVE, NOT_TESTED]
    assert get_verdicts(13) == [SUPPORTED, NOT_TESTED]
    write_snapshots(MATCHED_BITS[1], seed=1)
    assert get_verdicts(12) == [SUPPORTED, NOT_TESTED]


def test_proxy_datasets_are_used_only_for_claims_that_no_real_dataset_tests():
    for model in (VIT, MATCHED_BITS[1]):
        write_imagenet_records(model, datasets=(IMAGENET, IMAGENET_R))
    verdicts = judge_chapter(None)
    proxy_claims = set(verdicts.loc[verdicts["evidence"].str.startswith("proxy"), "claim"])
    assert proxy_claims & {1, 2, 4, 5} == {4, 5}  # those on ImageNet-O


def test_the_best_evidence_is_never_the_papers_own_table():
    summary = claims.summarize_verdicts(judge_chapter("imagenet_o"))
    best = claims.select_best_evidence(summary)
    assert summary.query("claim == 6 and kind == 'published'")["verdict"].item() == SUPPORTED
    assert best["verdict"][[4, 6]].tolist() == [SUPPORTED, NOT_TESTED]


def test_comparison_tables_state_what_each_interval_is_corrected_for():
    verdicts = judge_chapter("imagenet_shift").query("claim == 1 and kind == 'published'")
    first_row = report.show_comparisons(verdicts).data.iloc[0]
    assert first_row["Estimate [95% interval]"].startswith("3.16 [")  # 46.38 - 43.22
    assert first_row["Bonferroni-corrected"].endswith("for 8 comparisons")


def test_judge_claims_rejects_an_unknown_chapter():
    with pytest.raises(PaperlibError, match=r"chapter 'shift'.*imagenet_shift"):
        judge_chapter("shift")
