"""Tests of `anchordet.data.discovery.declared_splits`."""

import shutil
from pathlib import Path

import pytest

from anchordet import UserError
from tests.data.builders import write_yolo_pairs
from tests.helpers import collect_problems, get_ids, load_data, write_file, write_image, write_pair


@pytest.mark.parametrize("root", ["set", "set/data.yaml"])
@pytest.mark.parametrize(
    "lines",
    [
        "train: one.txt\nval: two.txt",
        "train: [images/x, images/y]\nval: images/test\ntest: images/none",
        "path: HERE/set\ntrain: [images/x, HERE/set/images/y]\nval: images/test",
        "path: /content/old\ntrain: ['C:\\old\\images\\x', ../images/y]\nval: /content/old/images/test/",
    ],
)
def test_data_yaml_defines_the_splits(lines, root):
    write_yolo_pairs("x/a", "y/b", "test/c", "train/unlisted", directory="set")
    write_file("set/one.txt", "./images/x/a.jpg\n/elsewhere/images/y/b.jpg\n")
    write_file("set/two.txt", "images\\test\\c.jpg\r\n")
    write_file("set/data.yaml", f"names: [dog]\n{lines.replace('HERE', str(Path.cwd()))}")
    data = load_data(root)
    assert (get_ids(data.train), get_ids(data.val)) == (["a", "b"], ["c"])


def test_data_yaml_paths_may_be_external_but_must_exist():
    write_yolo_pairs("train/a", "val/b", directory="datasets/pets")
    write_file("configs/pets.yaml", "names: [dog]\npath: ../datasets/pets\ntrain: images/train\nval: images/val")
    data = load_data("configs/pets.yaml")
    assert (get_ids(data.train), get_ids(data.val), data.classes) == (["a"], ["b"], ["dog"])
    shutil.rmtree("datasets/pets/images/val")
    with pytest.raises(UserError, match="'val: images/val' does not exist"):
        load_data("configs/pets.yaml")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train_set", "test_set"),
        ("Training Data", "TestingData"),
        ("01-train", "03-test"),
        ("cars_train", "cars_test"),
        ("trainset", "hold-out"),
        ("train", "test_night"),
        ("photos", "my_test_images"),
        ("train_data/train", "train_data/test-dev"),
    ],
)
def test_test_directory_name_variants_are_recognised(train, test):
    for index in range(8):
        write_pair(train, f"n{index}")
    write_pair(test, "secret")
    for keys in ([], ["data.train_split=all"]):
        data = load_data(".", *keys)
        assert get_ids(data.train + data.val) == [f"n{index}" for index in range(8)]
    data = load_data(".", "data.train_split=all+test")
    assert "secret" in get_ids(data.train + data.val)


def test_an_unlabelled_test_list_ignores_name_collisions():
    for name in "01":
        write_pair("training", name)
        write_image(f"testing/JPEGImages/{name}.jpg")
    for split, names in (("train", "0"), ("val", "1"), ("test", "0\n1")):
        write_file(f"ImageSets/{split}.txt", names)
    assert (get_ids(load_data().train), collect_problems()) == (["0"], [])


def test_evaluation_is_a_split_but_test_tubes_is_not():
    for directory in ("train", "evaluation"):
        write_pair(f"one/{directory}", directory)
    assert get_ids(load_data("one").val) == ["evaluation"]
    for directory in ("test_tubes", "beakers", "contest"):
        write_pair(f"two/{directory}", directory)
    assert len((data := load_data("two")).train + data.val) == 3
