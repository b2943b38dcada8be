from pathlib import Path

import pytest

from paperlib.catalog.labels import get_label_space
from paperlib.errors import PaperlibError
from paperlib.external.class_lists import ClassList, read_class_list
from paperlib.external.labels import label_directories


def get_labels(directories, output_count, listed=None, head=None):
    lists = [names and ClassList.from_names("the list", names) for names in (listed, head)]
    labelling = label_directories(directories, Path("root"), output_count, *lists)
    return list(labelling.labels.values()), len(labelling.space.names)


def test_each_rule_gives_its_labels():
    renditions = list(get_label_space("imagenet_r").names)
    assert get_labels(["cat", "dog"], 2) == ([0, 1], 2)
    assert get_labels(["10", "2"], 11) == ([10, 2], 11)
    assert get_labels(["n01443537", "N01498041"], 1000) == ([1, 6], 1000)
    assert get_labels(["n01443537", "n01498041"], 2) == ([0, 1], 2)
    assert get_labels(renditions, 1000) == (list(range(200)), 200)
    assert get_labels(renditions, 1000, head=get_label_space("imagenet").names)[1] == 200
    assert get_labels(["Cat", "dog"], 3, ["dog", "emu", "cat"]) == ([2, 0], 3)
    assert get_labels(["n01498041"], 1000, ["n01498041 stingray", "n01443537 goldfish"]) == ([0], 2)
    assert get_labels(["10", "2"], 2, head=["10", "2"]) == ([0, 1], 2)
    assert get_labels(["a", "b"], 2, ["a", "b"], head=["b", "a"]) == ([1, 0], 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((["cat", "dog"], 1000), "1,000 outputs, which do not fit the 2 class directories"),
        ((["1", "2"], 2), "root/2 is out of range"),
        ((["n01443537", "n99999999"], 1000), "root/n99999999 is not a class of ImageNet"),
        ((["cat", "emu"], 2, ["cat", "dog"]), "root/emu is not a class of the list"),
        ((["cat", "emu"], 2, None, ["cat", "dog"]), "root/emu is not a class"),
        ((["cat"], 2, ["cat", "cat"]), "is listed 2 times"),
        ((["cat"], 3, ["cat", "dog"]), "3 outputs, which do not fit the 2 classes"),
    ],
)
def test_head_that_does_not_fit_is_refused(arguments, cause):
    with pytest.raises(PaperlibError, match=cause):
        get_labels(*arguments)


def test_class_list_is_read_as_people_save_it(tmp_path):
    path = tmp_path / "classes.txt"
    path.write_bytes("name\r\n\r\n crème brûlée \r\n".encode("utf-16"))
    assert read_class_list(path).names == ("name", "crème brûlée")
    path = tmp_path / "classes.csv"
    path.write_text("index,class\n0.0,horse\n1.0,dog\n")
    assert read_class_list(path).names == ("horse", "dog")
    path.write_text(
        "My classes\nWNIDs;Folder\nn02389026;horse\n;\nn02676566, n03272010;guitar\n"
        "n02085620 - n02113978;dog\n"
    )
    labelling = label_directories(["guitar", "horse"], tmp_path, 1000, read_class_list(path))
    assert labelling.labels == {"guitar": 1, "horse": 0}
    assert labelling.space.members == ((339,), (402, 546), tuple(range(151, 269)))
