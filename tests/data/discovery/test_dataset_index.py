"""Tests of `anchordet.data.discovery.dataset_index`."""

from pathlib import Path

import pytest

from anchordet import UserError
from tests.data.builders import make_coco
from tests.helpers import DOG, collect_problems, load_data, read_records, write_file, write_image, write_pair


def test_nameless_yolo_labels_do_not_add_classes_to_named_ones():
    for directory in ("coco", "yolo"):
        write_image(f"{directory}/a.jpg")
    write_file("coco/all.json", make_coco({"bbox": [1, 2, 3, 4]}))
    write_file("yolo/a.txt", "0 0.5 0.5 0.2 0.2")
    (problem,) = collect_problems()
    assert "data.format=coco" in problem
    assert [record.names for record in read_records(format="coco")] == [("dog",)]
    write_file("yolo/classes.txt", "dog")
    assert [record.names for record in read_records()] == [("dog",)] * 2


def test_roots_may_be_files_and_lists_in_different_formats():
    for name in "abc":
        write_pair("first", name, DOG)
    write_image("second/images/a.jpg")
    write_file("second/annotations/boxes.json", make_coco({"bbox": [1, 2, 3, 4]}, names=["cat"]))
    write_file("second/annotations/boxes_old.json", make_coco({"bbox": [1, 2, 30, 4]}, names=["cow"]))
    with pytest.raises(UserError, match=r"boxes\.json.*boxes_old\.json"):
        load_data("[first,second]")
    data = load_data("[first,second/annotations/boxes.json]")
    assert (len({record.id for record in data.train + data.val}), data.classes) == (4, ["cat", "dog"])
    assert data.settings.root == [str(Path.cwd() / "first"), str(Path.cwd() / "second/annotations/boxes.json")]
