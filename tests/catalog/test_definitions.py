from collections import Counter
from dataclasses import replace

import pytest

from paperlib.catalog.cifar import CIFAR10, CIFAR10_CLASSES, CIFAR10_MAPPING, SVHN_SAMPLE
from paperlib.catalog.labels import NO_LABEL, get_label_space
from paperlib.catalog.models import IMAGENET_MODELS, PAPER_MODELS, PRETRAINED_MODELS
from paperlib.catalog.preprocessing import PAPER, Preprocessing
from paperlib.catalog.published import get_published_value
from paperlib.catalog.training import TrainingConfig
from paperlib.errors import PaperlibError


@pytest.mark.parametrize(
    ("space", "index_sum"),
    [("imagenet_a", 102_178), ("imagenet_r", 86_135), ("imagenet_o", 134_542)],
)
def test_class_subsets_match_their_authors_lists(space, index_sum):
    indices = [index for (index,) in get_label_space(space).members]
    assert (len(indices), sum(indices)) == (200, index_sum)


def test_labels_come_from_the_wnid_and_not_from_the_directory_order():
    assert get_label_space("imagenet").get_labels(["n01498041/a.jpg", "x/a.jpg"]) == [6, NO_LABEL]
    assert get_label_space("imagenet_a").get_labels(["n01498041/a.jpg"]) == [0]


def test_cifar10_mapping_covers_224_classes_and_no_deer():
    counts = Counter(CIFAR10_CLASSES[label] for label in CIFAR10_MAPPING.wide if label != NO_LABEL)
    assert (counts.total(), counts["dog"], counts["deer"]) == (224, 118, 0)
    assert [dataset.size for dataset in CIFAR10.mapped[:4:2]] == [224 * 50, 224 * 5]


def test_every_paper_model_has_a_row_in_table_1():
    values = [get_published_value(1, m.label, "imagenet_a", "", "accuracy") for m in PAPER_MODELS]
    assert len(values) == 17
    assert None not in values


@pytest.mark.parametrize(
    "name", ["bit_r50x3_21k", "bit_r50x3", "vit_b16", "convnext_b", "resnet50"]
)
def test_native_preprocessing_matches_timm(name):
    import timm

    model = PRETRAINED_MODELS[name]
    config = timm.models.get_pretrained_cfg(model.checkpoint)
    size = config.input_size[-1]
    assert model.native == Preprocessing(
        int(size / config.crop_pct), size, config.interpolation, config.mean, config.std
    )


def test_equal_preprocessings_are_one_mode():
    assert IMAGENET_MODELS["swsl_resnet50"].distinct_modes == ("paper",)
    assert IMAGENET_MODELS["convnext_b"].distinct_modes == ("paper", "native")
    assert IMAGENET_MODELS["vit_b16"].distinct_modes == ("paper", "native", "renormalised")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"crop": 384}, "resize=256 and crop=384.*padding"),
        ({"interpolation": "cubic"}, "interpolation 'cubic'.*bicubic"),
        ({"std": (1, 1, 0)}, "positive std"),
        ({"mean": (0.5,)}, "three values"),
    ],
)
def test_preprocessing_rejects_invalid_fields(changes, message):
    with pytest.raises(PaperlibError, match=message):
        replace(PAPER, **changes)


def test_learning_rate_drops_tenfold_at_epochs_20_and_40():
    training = TrainingConfig(0.001)
    assert (training.steps_per_epoch, training.step_count) == (391, 23_460)
    rates = [training.get_learning_rate(step) for step in (7819, 7820, 15_639, 15_640)]
    assert rates == pytest.approx([1e-3, 1e-4, 1e-4, 1e-5])


def test_a_proxy_is_weighted_to_the_size_of_the_official_ood_dataset():
    assert CIFAR10.get_outlier_fraction(SVHN_SAMPLE) == 26_032 / 36_032
    assert CIFAR10.get_outlier_fraction(CIFAR10.near_ood) == 0.5
