import pandas as pd
import pytest

from paperlib import analysis
from paperlib.stats import compute_columns

PROXIES = [("proxy", role, f"proxy_{role}", "ViT") for role in ("clean", "shift", "ood")]
CLEAN_PAIR = [("real", "clean", "v", "ViT"), ("real", "clean", "v", "BiT")]
SHIFT_PAIR = [("real", "shift", "a", "ViT"), ("real", "shift", "a", "BiT")]
OOD_PAIR = [("real", "ood", "o", "ViT"), ("real", "ood", "o", "BiT")]


@pytest.mark.parametrize(
    ("real", "expected_roles"),
    [
        ([], ["clean", "shift", "ood"]),
        (SHIFT_PAIR[:1], ["clean", "shift", "ood"]),
        ([SHIFT_PAIR[0], ("real", "shift", "r", "BiT")], ["clean", "shift", "ood"]),
        (SHIFT_PAIR, ["clean", "ood"]),
        (SHIFT_PAIR + OOD_PAIR, ["clean"]),
        (CLEAN_PAIR + SHIFT_PAIR, ["clean", "ood"]),
        (CLEAN_PAIR + SHIFT_PAIR + OOD_PAIR, []),
    ],
)
def test_a_proxy_is_dropped_once_a_real_dataset_has_a_cnn_and_a_vit(real, expected_roles):
    records = pd.DataFrame(real + PROXIES, columns=["benchmark", "role", "dataset", "family"])
    remaining = analysis.drop_superseded_proxies(records.assign(status="official"))
    assert remaining.query("benchmark == 'proxy'")["role"].tolist() == expected_roles
    assert (remaining["benchmark"] == "real").sum() == len(real)


@pytest.mark.parametrize(("status", "expected"), [("user", ["sample"]), ("official", [])])
def test_only_a_users_ood_dataset_falls_back_to_the_clean_proxy(status, expected, caplog):
    columns = compute_columns([[2.0, 0.0], [0.0, 1.0]], [0, 1])
    clean = analysis.create_record(columns, model="m", dataset="sample", benchmark="proxy")
    ood = analysis.create_record(columns, model="m", role="ood", benchmark="real", status=status)
    estimates = analysis.compute_ood_metrics(pd.concat([clean, ood]), "auroc")
    assert estimates["inlier_dataset"].tolist() == expected
    assert ("no record on a clean dataset" in caplog.text) == (not expected)
