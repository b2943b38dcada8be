"""The 14 claims in our own words, each with the criterion that tests it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from paperlib.claims import finetuning, imagenet
from paperlib.claims.evidence import Evidence
from paperlib.claims.rules import Comparison


@dataclass(frozen=True)
class Claim:
    text: str
    source: str  # where the paper makes it
    chapter: str
    criterion: str
    list_comparisons: Callable[[Evidence], Iterator[Comparison]]
    is_existential: bool = False  # it states only that something can happen


CLAIMS = {
    1: Claim(
        "At equal clean accuracy, BiT matches or beats ViT under distribution shift.",
        "section 4.1",
        "imagenet_shift",
        "Each BiT within 1 point of a ViT's clean accuracy is at most 2 points behind it on each "
        "shift dataset.",
        imagenet.compare_shift_accuracy,
    ),
    2: Claim(
        "ViTs are better calibrated.",
        "section 4.1",
        "imagenet_shift",
        "Both ViTs have a lower ECE than every CNN on clean images, and than every BiT under "
        "distribution shift.",
        imagenet.compare_calibration,
    ),
    3: Claim(
        "Weakly supervised CNNs can be more robust than ViTs.",
        "section 4.1",
        "imagenet_shift",
        "At least one IG or SWSL model is more accurate than ViT-L/16 on both shift datasets. The "
        "paper does not say that all are.",
        imagenet.compare_weak_supervision,
        is_existential=True,
    ),
    4: Claim(
        "AUPR depends on the positive class and the class balance. AUROC does not.",
        "section 4.1",
        "imagenet_o",
        "Starting from OOD samples as the positive class at 5:1, every model's AUPR rises if "
        "either choice alone is changed: to in-distribution samples as the positive class, or to "
        "1:1. AUROC is independent of both by definition, so that half needs no test.",
        imagenet.compare_aupr_settings,
    ),
    5: Claim(
        "ImageNet-O is easier than reported, and BiT is close to ViT on it.",
        "section 4.1",
        "imagenet_o",
        "Every model's AUROC is above chance level, since the paper sets no higher threshold. The "
        "pairs of claim 1 are within 2 points of each other.",
        imagenet.compare_ood_difficulty,
    ),
    6: Claim(
        "The CNNs that are most robust to shift detect OOD samples worse than ViT-L/16.",
        "section 4.1",
        "imagenet_o",
        "Every IG and SWSL model has a lower AUROC than ViT-L/16.",
        imagenet.compare_ood_of_robust_cnns,
    ),
    7: Claim(
        "Parameter count is a poor basis for pairing models.",
        "Appendix D",
        "parameter_count",
        "At least one pair of models from different families, within 5% in parameter count, "
        "differs by more than 2 points of accuracy on every shift dataset.",
        imagenet.compare_equal_sizes,
        is_existential=True,
    ),
    8: Claim(
        "With one fine-tuning recipe, CNNs are competitive on CIFAR-10, and less so on CIFAR-100.",
        "sections 4.2 and 5",
        "cifar_finetune",
        "BiT-R101x3 is at most 1 point worse than ViT-B/16 in accuracy and ECE on CIFAR-10, and "
        "further behind in accuracy on CIFAR-100.",
        finetuning.compare_clean_results,
    ),
    9: Claim(
        "Fine-tuning from ImageNet-21k checkpoints helps CNNs but not ViTs.",
        "section 4.2",
        "cifar_finetune",
        "Every BiT is more accurate from its ImageNet-21k checkpoint than from its ImageNet-1K "
        "one, and no ViT gains 1 point. The paper itself notes BiT-R101x3 as an exception.",
        finetuning.compare_pretraining,
    ),
    10: Claim(
        "Under corruption, ViTs are more accurate and better calibrated.",
        "section 4.2",
        "cifar_finetune",
        "On CIFAR-C, every ViT has a higher accuracy and a lower ECE than the CNN with the best "
        "published value.",
        finetuning.compare_corruption_results,
    ),
    11: Claim(
        "CNNs are competitive at OOD detection, except for near-OOD samples after CIFAR-100.",
        "section 4.2",
        "cifar_finetune",
        "The CNN with the best published AUROC is at most 2 points behind every ViT against SVHN, "
        "and against CIFAR-100. Fine-tuned on CIFAR-100, it is behind every ViT against CIFAR-10.",
        finetuning.compare_ood_results,
    ),
    12: Claim(
        "Fine-tuning specialises a model to CIFAR's features.",
        "Appendix C",
        "finetune_dynamics",
        "Over the first epoch, accuracy rises on CIFAR-10 and falls on ImageNet. CIFAR-10 begins "
        "harder than ImageNet at 32 pixels, and ends easier. The label mapping of epoch 0 is a "
        "confounder.",
        finetuning.compare_first_epoch,
    ),
    13: Claim(
        "One epoch moves a ViT's embeddings far from the origin, and separates SVHN, which was "
        "mixed with CIFAR before.",
        "Appendix C",
        "embeddings",
        "A full epoch at least doubles each dataset's median norm, before or after the final "
        "LayerNorm. Under 90% of SVHN's images have their nearest neighbour in SVHN at epoch 0, "
        "and over 90% at epoch 1. The paper gives no numbers: we chose both thresholds after "
        "seeing our own runs.",
        finetuning.compare_embeddings,
    ),
    14: Claim(
        "The learning rate can reorder the models.",
        "section 4.2",
        "cifar_finetune",
        "At least one CNN and one ViT swap ranks when both change from one learning rate to the "
        "other. The paper also calls its recipe cheaper than BiT's. It has 60 epochs instead of "
        "about 102, but at 224 pixels instead of 128, which is 1.8 times as many pixels.",
        finetuning.compare_learning_rates,
        is_existential=True,
    ),
}
