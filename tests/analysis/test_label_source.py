"""A report quotes a label as its file writes it, in every format."""

import json

import pytest

from anchordet.analysis.label_source import LabelSource
from anchordet.data.classes import filter_classes
from tests.helpers import make_voc_xml, read_records, write_file, write_image

# Both 100 x 50 images have a cat at (5, 5, 15, 15), then a dog at (20, 10, 60, 40).
IMAGE_NAMES = ("1.jpg", "11.jpg")
NEW_BOX = [10, 20, 30, 40]


def make_label_files(suffix, make_text):
    return {name.replace(".jpg", suffix): make_text(name) for name in IMAGE_NAMES}


def make_coco():
    images = [{"id": i, "file_name": name, "width": 100, "height": 50} for i, name in enumerate(IMAGE_NAMES)]
    annotations = [
        {"id": 10 * i + category, "image_id": i, "category_id": category, "bbox": box}
        for i in (1, 0)
        for category, box in ((1, [5, 5, 10, 10]), (2, [20, 10, 40, 30]))
    ]
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def make_cvat():
    boxes = '<box label="cat" xtl="5" ytl="5" xbr="15" ybr="15"/>\n'
    boxes += '<box label="dog" xtl="20.00" ytl="10" xbr="60" ybr="40"/>\n'
    images = "".join(f'<image name="{name}" width="100" height="50">\n{boxes}</image>\n' for name in IMAGE_NAMES)
    return f"<annotations>\n{images}</annotations>"


def make_label_studio():
    values = [
        {"x": 5, "y": 10, "width": 10, "height": 20, "rectanglelabels": ["cat"]},
        {"x": 20, "y": 20, "width": 40, "height": 60, "rectanglelabels": ["dog"]},
    ]
    result = [{"original_width": 100, "original_height": 50, "value": value} for value in values]
    annotations = [{"result": result, "prediction": {"result": result}}]
    return json.dumps(
        [
            {"id": 7 + i, "data": {"image": f"/data/local-files/?d={name}"}, "annotations": annotations}
            for i, name in enumerate(IMAGE_NAMES)
        ]
    )


def make_labelme(name):
    points = {"cat": [[5, 5], [15, 15]], "dog": [[60, 40], [20, 10]]}
    shapes = [{"label": label, "shape_type": "rectangle", "points": corners} for label, corners in points.items()]
    return json.dumps({"imagePath": name, "shapes": shapes})


KITTI = "cat 0 0 0 5 5 15 15 0 0 0 0 0 0 0\ndog 0 0 0 20 10 60 40 0 0 0 0 0 0 0"
CASES = {  # files, the quote of the first image's dog, and the start of NEW_BOX's text
    "voc": (
        make_label_files(
            ".xml", lambda _: make_voc_xml(("cat", 6, 6, 15, 15), ("dog", 21, 11, 60, 40), size=(100, 50))
        ),
        "line 4: xmin=21 ymin=11 xmax=60 ymax=40",
        "xmin=11 ymin=21 xmax=30 ymax=40",
    ),
    "yolo": (
        make_label_files(".txt", lambda _: "0 .1 .2 .1 .2\n\n1 0.40 0.5 0.4 0.6") | {"classes.txt": "cat\ndog"},
        "line 3: 1 0.40 0.5 0.4 0.6",
        "0.2000 0.6000 0.2000 0.4000 (cx cy width height, in fractions",
    ),
    "kitti": (make_label_files(".txt", lambda _: KITTI), f"line 2: {KITTI.splitlines()[1]}", "10.0 20.0 30.0 40.0 (x1"),
    "coco": (
        {"labels (1).json": make_coco()},
        'annotation id 2: "bbox": [20, 10, 40, 30]',
        '"bbox": [10.0, 20.0, 20.0, 20.0]',
    ),
    "cvat": ({"labels.xml": make_cvat()}, 'line 4: xtl="20.00" ytl="10" xbr="60" ybr="40"', 'xtl="10.0" ytl="20.0"'),
    "label_studio": (
        {"labels.json": make_label_studio()},
        'task id 7: "x": 20, "y": 20, "width": 40, "height": 60',
        '"x": 10.00, "y": 40.00, "width": 20.00, "height": 40.00',
    ),
    "labelme": (
        make_label_files(".json", make_labelme),
        'shapes[1]: "points": [[60, 40], [20, 10]]',
        '"points": [[10.0, 20.0], [30.0, 40.0]]',
    ),
    "huggingface": (
        {
            "metadata.jsonl": "\n".join(
                json.dumps(
                    {
                        "file_name": name,
                        "objects": {"bbox": [[5, 5, 10, 10], [20, 10, 40, 30]], "category": ["cat", "dog"]},
                    }
                )
                for name in IMAGE_NAMES
            )
        },
        'line 1: "bbox": [20, 10, 40, 30]',
        "[10.0, 20.0, 20.0, 20.0]",
    ),
    "csv": (
        {
            "labels.csv": "file,class,cx,cy,w,h\n"
            + "".join(f"{name},cat,10,10,10,10\n{name},dog,40,25,40,30\n" for name in IMAGE_NAMES)
        },
        "line 3: 1.jpg,dog,40,25,40,30",
        "20.0 30.0 20.0 20.0 (cx cy width height, in pixels",
    ),
}


def read_first_record(files):
    for name in IMAGE_NAMES:
        write_image(f"data/{name}", (100, 50))
    for name, text in files.items():
        write_file(f"data/{name}", text)
    return next(record for record in read_records("data") if record.id == "1")


@pytest.mark.parametrize("format_name", CASES)
def test_a_label_is_quoted_and_a_new_box_follows_the_files_convention(format_name):
    files, expected_quote, expected_box = CASES[format_name]
    record, source = read_first_record(files), LabelSource()
    assert source.quote_label(record, 1) == expected_quote
    assert source.quote_label(filter_classes(record, ["dog"]), 0) == expected_quote
    assert source.format_box(record, NEW_BOX).startswith(expected_box)


def test_a_rotated_box_is_quoted_before_its_rotation():
    record = read_first_record({"labels.xml": make_cvat().replace('ybr="40"', 'ybr="40" rotation="30"')})
    assert LabelSource().quote_label(record, 1) == 'line 4: xtl="20.00" ytl="10" xbr="60" ybr="40" rotation="30"'


def test_a_file_that_changed_gives_pixel_coordinates():
    record = read_first_record({"labels.json": make_coco()})
    write_file("data/labels.json", "{")
    assert LabelSource().quote_label(record, 1) == "20.0 10.0 60.0 40.0 (x1 y1 x2 y2, in pixels of the upright image)"
