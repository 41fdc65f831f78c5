"""Tests of `anchordet.data.formats.label_studio`."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from tests.data.builders import (
    REGION,
    make_percent_region,
    make_task,
    read_objects,
)
from tests.helpers import (
    DOG_BOX,
    collect_problems,
    get_ids,
    load_data,
    read_records,
    write_file,
    write_image,
)


def encode_bitmask(box):
    (mask := Image.new("RGBA", (64, 48))).paste("black", box)
    mask.save(buffer := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def test_label_studio_vectors_and_bitmasks_are_objects():
    write_image("a.jpg")
    vertices = [{"x": x, "y": y} for x, y in ((25, 50), (75, 50), (50, 75))]
    curved = [vertices[0] | {"isBezier": True, "controlPoint2": {"x": 25, "y": 0}}, *vertices[1:]]
    values = [{"vertices": points, "closed": True, "vectorlabels": ["dog"]} for points in (vertices, curved)]
    write_file(
        "all.json",
        json.dumps([make_task(*values, {"imageDataURL": encode_bitmask(DOG_BOX), "bitmasklabels": ["cat"]})]),
    )
    straight, bezier, bitmask = read_objects()["a"]
    assert (straight, bitmask) == (("dog", 16, 24, 48, 36), ("cat", *DOG_BOX))
    # With the default handle (60, 50) of the other end, y has its extremum at t = 1/3.
    assert bezier[2] == pytest.approx(24 * (1 - 4 / 9), abs=0.02)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"rle": [1, 2], "brushlabels": ["dog"]}, "BRUSH_TO_COCO"),
        ({"imageDataURL": "data:image/png;base64,AA", "bitmasklabels": ["dog"]}, "not a readable PNG"),
        ({"spline": [1], "splinelabels": ["dog"]}, "no shape that anchordet reads"),
    ],
)
def test_an_unreadable_label_studio_region_is_a_problem(value, cause):
    write_image("a.jpg")
    write_file("all.json", json.dumps([make_task(value)]))
    assert cause in collect_problems()[0]


def test_an_unannotated_task_is_unlabelled_and_an_empty_annotation_is_background():
    tasks = [
        {"image": f"{name}.jpg", "annotation_id": value} for name, value in zip("abcd", (None, "", 7, 8), strict=True)
    ]
    tasks[3]["label"] = [REGION | {"original_width": 64}]
    for item in tasks:
        write_image(item["image"])
    write_file("all.json", json.dumps(tasks))
    assert read_objects() == {"c": [], "d": [("dog", *DOG_BOX)]}


def write_two_image_task(data, targets):
    for name in "ab":
        write_image(f"{name}.jpg")
    document = make_task(REGION, make_percent_region(0, 0, 32, 24, rectanglelabels=["cat"])) | {"data": data}
    for result, target in zip(document["annotations"][0]["result"], targets, strict=True):
        result |= target
    write_file("all.json", json.dumps([document]))


TWO_IMAGES = {"a": [("cat", 0, 0, 32, 24)], "b": [("dog", *DOG_BOX)]}


@pytest.mark.parametrize(
    ("data", "targets"),
    [
        ({"before": "a.jpg", "after": "b.jpg"}, [{"to_name": "after"}, {"to_name": "before"}]),
        ({"image1": "a.jpg", "image2": "b.jpg"}, [{"to_name": "img-2"}, {"to_name": "img-1"}]),
        ({"pages": ["a.jpg", "b.jpg"]}, [{"item_index": 1}, {"item_index": 0}]),
    ],
)
def test_each_region_goes_to_its_own_image_of_a_task(data, targets):
    write_two_image_task(data, targets)
    assert read_objects() == TWO_IMAGES


def test_the_interface_resolves_image_tags_and_orders_the_classes():
    write_two_image_task({"rgb": "a.jpg", "thermal": "b.jpg"}, [{"to_name": "right"}, {"to_name": "left"}])
    assert "labelling interface" in collect_problems()[0]
    images = '<Image name="left" value="$rgb"/><Image name="right" value="$thermal"/>'
    labels = '<RectangleLabels name="l" toName="left"><Label value="dog"/><Label value="cat"/></RectangleLabels>'
    write_file("interface.xml", f"<View>{images}{labels}</View>")
    assert read_objects() == TWO_IMAGES
    assert load_data().label_map.names == ["dog", "cat"]


def test_a_tasks_reference_image_is_not_background():
    write_two_image_task({"thumbnail": "a.jpg", "image": "b.jpg"}, [{"to_name": "img"}] * 2)
    assert get_ids(read_records()) == ["b"]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_a_bezier_segment_follows_prev_point_id_and_has_a_default_handle(order):
    write_image("a.jpg")
    vertices = [
        {"id": "a", "prevPointId": "c", "x": 25, "y": 50, "isBezier": True, "controlPoint2": {"x": 25, "y": 0}},
        {"id": "b", "prevPointId": "a", "x": 75, "y": 90},
        {"id": "c", "prevPointId": "b", "x": 25, "y": 60},
    ]
    region = {"vertices": [vertices[index] for index in order], "closed": True, "vectorlabels": ["dog"]}
    write_file("all.json", json.dumps([make_task(region)]))
    t = np.linspace(0, 1, 1001)
    curve_y = 50 * (1 - t) ** 3 + 78 * 3 * t**2 * (1 - t) + 90 * t**3  # the default handle is at 90 - 0.3 * 40
    assert read_records()[0].boxes[0, 1] == pytest.approx(curve_y.min() * 0.48, abs=0.01)
