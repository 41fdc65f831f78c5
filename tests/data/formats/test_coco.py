"""Tests of `anchordet.data.formats.coco`."""

import json

import pytest
from PIL import Image

from anchordet.data.record import CROWD, PLAIN
from tests.data.builders import (
    make_coco,
    read_objects,
)
from tests.helpers import (
    DOG_BOX,
    get_ids,
    read_records,
    write_file,
    write_image,
    write_pair,
)


@pytest.mark.parametrize(("contributor", "expected"), [("Label Studio", DOG_BOX), ("", [8, 10, 28, 30])])
def test_label_studios_coco_boxes_are_upright_despite_the_stored_size(contributor, expected):
    (exif := Image.Exif())[0x0112] = 6
    write_image("a.jpg", exif=exif)
    write_file(
        "result.json",
        json.dumps(json.loads(make_coco({"bbox": [10, 20, 20, 20]})) | {"info": {"contributor": contributor}}),
    )
    assert read_objects() == {"a": [("dog", *expected)]}


def test_cvats_masks_are_objects_and_cocos_crowds_are_crowds():
    write_image("a.jpg")
    mask = {"bbox": [10, 20, 20, 20], "iscrowd": 1, "segmentation": {"counts": [1, 2], "size": [48, 64]}}
    attributes = {"occluded": False}, {"occluded": False, "rotation": 45}, {"occluded": False, "is_crowd": True}
    write_file("all.json", make_coco(*(mask | {"attributes": item} for item in attributes), mask))
    (record,) = read_records()
    assert (record.kinds.tolist(), record.boxes.tolist()) == ([PLAIN, PLAIN, CROWD, CROWD], [DOG_BOX] * 4)


def test_a_coco_list_of_images_does_not_make_them_background():
    write_pair(".", "a")
    write_image("later/b.jpg")
    write_file("todo.json", json.dumps({"images": [{"id": 1, "file_name": "b.jpg"}], "categories": []}))
    assert get_ids(read_records()) == ["a"]
