"""ImageNet's 1,000 classes, and the smaller label spaces that some datasets are scored in."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from paperlib.paths import TABLES

NO_LABEL = -1
IMAGENET_CLASS_COUNT = 1000
HEAD = "head"  # the label space of a fine-tuned model's own outputs
EMBEDDING = "embedding"  # the group of columns that describes a snapshot's embeddings
TOP_CLASS_SPACES = ("imagenet_9",)  # scored by the class that contains the 1,000-way prediction
# Their columns in imagenet_classes.csv hold a class name. The other columns hold 0 or 1.
POOLED_SPACES = ("pacs", "cifar10", "cifar10_narrow", *TOP_CLASS_SPACES)
# The ways to read an ImageNet-1K head as a classifier of coarser classes (Appendix C).
MAPPING_RULES = ("top1", "narrow", "sum")


@dataclass(frozen=True)
class LabelSpace:
    """Class `names[k]` consists of the ImageNet class indices `members[k]`."""

    names: tuple[str, ...]
    members: tuple[tuple[int, ...], ...]

    def get_labels(self, image_ids: Iterable[str]) -> list[int]:
        """Return the label of each id `<class name>/<file name>`, or NO_LABEL."""
        labels = {name: label for label, name in enumerate(self.names)}
        return [labels.get(image_id.partition("/")[0], NO_LABEL) for image_id in image_ids]

    def map_classes(self, class_indices: Iterable[int]) -> list[int]:
        """Return the label that contains each ImageNet class index, or NO_LABEL."""
        labels = {index: label for label, group in enumerate(self.members) for index in group}
        return [labels.get(index, NO_LABEL) for index in class_indices]


@dataclass(frozen=True)
class LabelMapping:
    """For each ImageNet class, the index of its class in `names`, or NO_LABEL."""

    names: tuple[str, ...]
    wide: tuple[int, ...]  # used by the rules "top1" and "sum"
    narrow: tuple[int, ...]  # used by the rule "narrow"

    @property
    def mapped_labels(self) -> list[int]:
        """The labels that contain an ImageNet class. Images of the others are excluded."""
        return sorted(set(self.wide) - {NO_LABEL})

    def get_labels(self, image_ids: Iterable[str]) -> list[int]:
        """Return the mapped label of each ImageNet id `<wnid>/<file name>`, or NO_LABEL."""
        return [self.wide[index] for index in get_label_space("imagenet").get_labels(image_ids)]


@cache
def get_label_space(name: str) -> LabelSpace:
    """Return the label space "imagenet", or the one in column `name` of imagenet_classes.csv."""
    members: dict[str, list[int]] = {}
    for index, row in enumerate(_read_class_table()):
        if name in POOLED_SPACES:
            if row[name]:
                members.setdefault(row[name], []).append(index)
        elif name == "imagenet" or row[name] == "1":
            members[row["wnid"]] = [index]
    names = tuple(sorted(members))
    return LabelSpace(names, tuple(tuple(members[name]) for name in names))


def select_label_space(wnids: Iterable[str]) -> str:
    """Return "imagenet_a" or "imagenet_r" for exactly that dataset's classes, else "imagenet"."""
    names = tuple(sorted(wnids))
    candidates = ("imagenet_a", "imagenet_r")
    return next((name for name in candidates if get_label_space(name).names == names), "imagenet")


def find_wnids(name: str) -> list[str]:
    """Return the classes that `name` may mean: as a wnid, a class index or an English name.

    A wnid may have other text around it. Of a list of synonyms with commas, the first is used.
    """
    rows = _read_class_table()
    if name.isdecimal():
        return [row["wnid"] for row in rows[int(name) : int(name) + 1]]
    match = re.search(r"(?<![a-z0-9])n[0-9]{8}(?![0-9])", name.lower())
    key = match[0] if match else _normalize_class_name(name.partition(",")[0])
    return list(_index_classes().get(key, ()))


def get_class_description(name: str) -> str:
    """Return the English name of the wnid `name`. Any other name is returned unchanged."""
    return next((row["words"] for row in _read_class_table() if row["wnid"] == name), name)


def read_label_mapping(names: tuple[str, ...], wide: str, narrow: str) -> LabelMapping:
    """Return the mapping to `names` in the columns `wide` and `narrow` of imagenet_classes.csv."""

    def read_column(column: str) -> tuple[int, ...]:
        rows = _read_class_table()
        return tuple(names.index(row[column]) if row[column] else NO_LABEL for row in rows)

    return LabelMapping(names, read_column(wide), read_column(narrow))


def _normalize_class_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


@cache
def _index_classes() -> dict[str, list[str]]:
    wnids: dict[str, list[str]] = {}
    for row in _read_class_table():
        for key in (row["wnid"], _normalize_class_name(row["words"])):
            wnids.setdefault(key, []).append(row["wnid"])
    return wnids


@cache
def _read_class_table() -> list[dict[str, str]]:
    with (TABLES / "imagenet_classes.csv").open() as file:
        return list(csv.DictReader(file))
