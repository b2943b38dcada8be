"""Which of a model's outputs each class directory corresponds to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paperlib.catalog.labels import (
    IMAGENET_CLASS_COUNT,
    LabelSpace,
    get_label_space,
    select_label_space,
)
from paperlib.errors import PaperlibError, format_names
from paperlib.external.class_lists import WNID, ClassList
from paperlib.external.text_tables import normalize_class_name
from paperlib.external.validation import TRUST_HINT, find_class_order, is_clear_gain

SPACE_TITLES = {"imagenet": "ImageNet", "imagenet_r": "ImageNet-R", "imagenet_a": "ImageNet-A"}
# Directories 0, 1, 2, ... are suspect if the head has at least this many outputs for each.
MIN_OUTPUTS_PER_DIRECTORY = 10
CHANCE_SIGNIFICANCE_LEVEL = 1e-3
MAX_LISTED_CLASS_COUNT = 30


@dataclass(frozen=True)
class Labelling:
    """The classes that are scored, and the label of each class directory among them."""

    space: LabelSpace  # its members are indexes of the model's outputs
    labels: dict[str, int]
    rule: str  # for the output
    is_by_index: bool = False  # the classes have no names
    is_assumed: bool = False  # nothing states the head's order

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return None if self.is_by_index else self.space.names


def label_directories(
    directories: Sequence[str],
    root: Path,
    output_count: int,
    class_list: ClassList | None = None,
    head_list: ClassList | None = None,
) -> Labelling:
    """Label class directories by the first rule of the manual that applies.

    Args:
        directories: Their names, in the order that is assumed if nothing states another.
        root: Their parent, for messages.
        output_count: The size of the model's head.
        class_list: The user's list.
        head_list: The names of the head's outputs, if the model has them.
    """
    is_complete = class_list and len(class_list.names) == output_count
    if class_list and is_complete and head_list and _contains(head_list, class_list.names):
        class_list = head_list
    if not class_list and head_list and _contains(head_list, directories):
        class_list = head_list
    is_imagenet_list = class_list and class_list.names == get_label_space("imagenet").names
    is_stated = class_list and not (class_list is head_list and is_imagenet_list)
    if has_wnids(directories, output_count) and not is_stated:
        return _label_by_wnid(directories, root)
    if class_list:
        return _label_by_list(directories, root, class_list, output_count)
    if all(name.isdecimal() for name in directories):
        return _label_by_number(directories, root, output_count)
    if head_list:
        return _label_by_list(directories, root, head_list, output_count)  # names the missing one
    if len(directories) != output_count:
        raise PaperlibError(
            f"The head has {output_count:,} outputs, which do not fit the {len(directories):,} "
            f"class directories of {root} ({format_names(directories)}). Name the directories by "
            "wnid or by output index, or give --classes with a list of the head's classes."
        )
    order = "sorted order" if list(directories) == sorted(directories) else "the dataset's order"
    rule = f"the classes in {order}, as torchvision numbers them: {format_names(directories)}"
    space = create_head_space(directories)
    return replace(_match_names(directories, root, space, rule, "the head"), is_assumed=True)


def has_wnids(directories: Sequence[str], output_count: int) -> bool:
    """Return whether the directories are named by wnid, for a head of ImageNet's size."""
    return output_count == IMAGENET_CLASS_COUNT and any(map(WNID.fullmatch, directories))


def label_by_index(output_count: int, rule: str) -> Labelling:
    """Return the labelling in which a label is the index of an output."""
    space = create_head_space([str(index) for index in range(output_count)])
    return Labelling(space, {}, rule, is_by_index=True)


def create_head_space(names: Sequence[str]) -> LabelSpace:
    """Return the label space in which each output is its own class."""
    return LabelSpace(tuple(names), tuple((index,) for index in range(len(names))))


def sort_directories(directories: Sequence[str], library: str) -> list[str]:
    """Return class directories in the order in which "torchvision" or "timm" numbers them."""

    def get_natural_key(name: str) -> list[int | str]:
        parts = re.split(r"(\d+)", name.lower())
        return [int(part) if part.isdecimal() else part for part in parts]

    return sorted(directories, key=get_natural_key) if library == "timm" else sorted(directories)


def check_labelling(
    labelling: Labelling, labels: NDArray[Any], predicted: NDArray[Any], model_name: str
) -> None:
    """Raise if the predictions show that `labelling` is not the head's own."""
    directories = {label: name for name, label in labelling.labels.items()}
    class_count, image_count = len(labelling.space.names), len(labels)
    correct_count = int((predicted == labels).sum())
    for order in _list_candidate_orders(labelling, labels, predicted):
        other_count = int(
            (np.array([order.get(k, -1) for k in labels.tolist()]) == predicted).sum()
        )
        if is_clear_gain(other_count, correct_count, image_count):
            raise PaperlibError(
                f"The class order does not fit the head of {model_name}: it gets {other_count:,} "
                f"images right with {_format_order(order, labelling)}, and {correct_count:,} as "
                f"they were labelled. Give --classes with a list in the head's order. {TRUST_HINT}"
            )
    numbers = sorted(directories)
    is_counted = numbers in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))
    is_sparse = 0 < len(numbers) * MIN_OUTPUTS_PER_DIRECTORY <= class_count
    if labelling.is_by_index and is_counted and is_sparse:
        from scipy.special import bdtrc

        p_value = bdtrc(correct_count - 1, image_count, 1 / class_count)
        if p_value > CHANCE_SIGNIFICANCE_LEVEL:
            raise PaperlibError(
                f"The directories {format_names(list(labelling.labels))} were read as outputs of "
                f"the {class_count:,}-class head of {model_name}, which then gets "
                f"{correct_count:,} of {image_count:,} images right: chance level. If the numbers "
                "are your own, give --classes with the columns folder and wnids, or a --checkpoint "
                f"that was trained on them. {TRUST_HINT}"
            )


def _list_candidate_orders(
    labelling: Labelling, labels: NDArray[Any], predicted: NDArray[Any]
) -> list[dict[int, int]]:
    """Return maps from label to output: the libraries' orders, then one fitted to the data."""
    orders = []
    if labelling.is_assumed:
        for library in ("torchvision", "timm"):
            names = sort_directories(list(labelling.labels), library)
            orders.append({labelling.labels[name]: index for index, name in enumerate(names)})
    if order := find_class_order(labels, predicted):
        orders.append(order)
    return orders


def _format_order(order: dict[int, int], labelling: Labelling) -> str:
    names = labelling.space.names
    unmatched_labels = set(range(len(names))) - order.keys()
    if len(unmatched_labels) == 1:  # the remaining class can only be the remaining output
        order = order | {min(unmatched_labels): min(set(range(len(names))) - set(order.values()))}
    if len(order) == len(names):
        ordered = [names[label] for label in sorted(order, key=order.__getitem__)]
        return f"the order {format_names(ordered, MAX_LISTED_CLASS_COUNT)}"
    moved = [f"{names[k]} as output {output}" for k, output in order.items() if k != output]
    return format_names(moved, MAX_LISTED_CLASS_COUNT)


def _contains(class_list: ClassList, names: Sequence[str]) -> bool:
    return set(map(normalize_class_name, names)) <= set(map(normalize_class_name, class_list.names))


def _label_by_number(directories: Sequence[str], root: Path, output_count: int) -> Labelling:
    labels = {name: int(name) for name in directories}
    for name, label in labels.items():
        if label >= output_count:
            raise PaperlibError(
                f"The directory {root / name} is out of range for a head with {output_count:,} "
                f"outputs. Number the directories from 0 to {output_count - 1}, or give --classes."
            )
    rule = f"each directory's number is its output, of {output_count:,}"
    is_assumed = len(directories) == output_count
    return replace(label_by_index(output_count, rule), labels=labels, is_assumed=is_assumed)


def _label_by_wnid(directories: Sequence[str], root: Path) -> Labelling:
    name = select_label_space(map(str.lower, directories))
    space, title = get_label_space(name), SPACE_TITLES[name]
    rule = f"by wnid, in {title}'s {len(space.names):,} classes"
    return _match_names(directories, root, space, rule, title)


def _label_by_list(
    directories: Sequence[str], root: Path, class_list: ClassList, output_count: int
) -> Labelling:
    class_count, source = len(class_list.names), class_list.source
    if class_count == output_count:
        space = create_head_space(class_list.names)
        rule = f"the head's {class_count:,} classes in the order of {source}"
    elif output_count == IMAGENET_CLASS_COUNT and class_list.wnids and class_count > 1:
        space = LabelSpace(class_list.names, _get_imagenet_members(class_list))
        rule = f"only the {class_count:,} classes of {source}, each from its ImageNet classes"
    else:
        raise PaperlibError(
            f"The head has {output_count:,} outputs, which do not fit the {class_count:,} classes "
            f"of {source}. List one name for each output, or for an ImageNet head give the "
            "columns folder and wnids."
        )
    return _match_names(directories, root, space, rule, source)


def _get_imagenet_members(class_list: ClassList) -> tuple[tuple[int, ...], ...]:
    unused = {wnid: index for index, wnid in enumerate(get_label_space("imagenet").names)}
    members = []
    for name, wnids in zip(class_list.names, class_list.wnids, strict=True):
        if invalid := [wnid for wnid in wnids or ["nothing"] if wnid not in unused]:
            raise PaperlibError(
                f"{class_list.source} gives {invalid[0]} for {name!r}, which is not one of "
                "ImageNet's 1,000 wnids or belongs to another class too. Correct that row."
            )
        members.append(tuple(unused.pop(wnid) for wnid in dict.fromkeys(wnids)))
    return tuple(members)


def _match_names(
    directories: Sequence[str], root: Path, space: LabelSpace, rule: str, source: str
) -> Labelling:
    """Match by exact spelling, or else by normalized spelling where that leaves one class."""
    labels_by_name: dict[str, list[int]] = {}
    for label, name in enumerate(space.names):
        labels_by_name.setdefault(normalize_class_name(name), []).append(label)
    labels = {}
    for directory in directories:
        similar = labels_by_name.get(normalize_class_name(directory), [])
        matches = [label for label in similar if space.names[label] == directory] or similar
        if len(matches) != 1:
            fault = f"is listed {len(matches)} times in" if matches else "is not a class of"
            raise PaperlibError(
                f"The directory {root / directory} {fault} {source}. Rename it or move it out, or "
                "give --classes with a list that has it once."
            )
        labels[directory] = matches[0]
    return Labelling(space, labels, rule)
