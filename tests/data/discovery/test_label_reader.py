"""Every format gives the same boxes, and reports invalid files."""

import json
import tempfile
from math import cos, radians, sin

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.builders import (
    HEIGHT,
    REGION,
    WIDTH,
    make_coco,
    make_cvat,
    make_labelme,
    make_percent_region,
    make_task,
)
from tests.helpers import DOG_BOX, collect_problems, make_voc_xml, read_records, write_file, write_image


def compute_rotated_corners(box, angle):
    """Clockwise from the top left, after a clockwise turn about the centre."""
    x1, y1, x2, y2 = box
    centre, c, s = np.array([x1 + x2, y1 + y2]) / 2, cos(radians(angle)), sin(radians(angle))
    return (np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]]) - centre) @ np.array([[c, s], [-s, c]]) + centre


def encode_rotated_box(box, angle):
    x1, y1, x2, y2 = box
    w, h, points = x2 - x1, y2 - y1, compute_rotated_corners(box, angle)
    attribute = f"<attributes><attribute><name>rotation</name><value>{angle}</value></attribute></attributes>"
    rolabel = f"<cx>{x1 + w / 2}</cx><cy>{y1 + h / 2}</cy><w>{w}</w><h>{h}</h><angle>{radians(angle)}</angle>"
    return [
        ("a.xml", make_voc_xml(("dog", x1 + 1, y1 + 1, x2, y2)).replace("</object>", f"{attribute}</object>")),
        ("a.xml", f"<annotation><object><name>dog</name><robndbox>{rolabel}</robndbox></object></annotation>"),
        ("all.json", make_coco({"bbox": [x1, y1, w, h], "attributes": {"rotation": angle}})),
        ("all.json", make_coco({"segmentation": [points.ravel().tolist()]})),
        ("all.xml", make_cvat(f'<box label="dog" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}" rotation="{angle}"/>')),
        ("all.xml", make_cvat(f'<polygon label="dog" points="{";".join(f"{x},{y}" for x, y in points)}"/>')),
        ("a.json", make_labelme({"shape_type": "polygon", "points": points.tolist()})),
        (
            "all.json",
            json.dumps([make_task(make_percent_region(*points[0], w, h, rotation=angle, rectanglelabels=["dog"]))]),
        ),
        ("all.json", json.dumps([make_task({"points": (points * 100 / [WIDTH, HEIGHT]).tolist(), "labels": ["dog"]})])),
        ("all.csv", f"file,label,xmin,ymin,xmax,ymax,rotation\na.jpg,dog,{x1},{y1},{x2},{y2},{angle}"),
        ("a.txt", "0 " + " ".join(map(str, (points / [WIDTH, HEIGHT]).ravel()))),
    ]


@given(st.integers(20, 28), st.integers(14, 20), st.integers(2, 16), st.integers(2, 12), st.integers(0, 359))
def test_a_rotated_box_becomes_its_bounding_box_in_every_format(x, y, width, height, angle):
    box = (x, y, x + width, y + height)
    expected = [*compute_rotated_corners(box, angle).min(0), *compute_rotated_corners(box, angle).max(0)]
    for name, content in encode_rotated_box(box, angle):
        with tempfile.TemporaryDirectory() as root:
            write_image(f"{root}/images/a.jpg")
            write_file(f"{root}/classes.txt", "dog")
            write_file(f"{root}/{name}", content)
            (record,) = read_records(root)
        assert (record.names, record.boxes[0].tolist()) == (("dog",), pytest.approx(expected, abs=1e-3)), content


ELLIPSE = {"x": 31.25, "y": 62.5, "radiusX": 15.625, "radiusY": 125 / 6, "ellipselabels": ["dog"]}
EQUIVALENT_FILES = {
    "labelme corners reversed": ("a.json", make_labelme({"shape_type": "rectangle", "points": [[30, 20], [10, 40]]})),
    "labelme circle": ("a.json", make_labelme({"shape_type": "circle", "points": [[20, 30], [26, 38]]})),
    "labelme parts of one object": (
        "a.json",
        make_labelme(*({"points": p, "group_id": 1} for p in ([[10, 20], [12, 22], [10, 25]], [[30, 40], [25, 30]]))),
    ),
    "labelme with a keypoint": (
        "a.json",
        make_labelme(
            {"shape_type": "mask", "points": [[10, 20], [29, 39]]}, {"shape_type": "point", "points": [[1, 1]]}
        ),
    ),
    "cvat ellipse": ("all.xml", make_cvat('<tag label="day"/><ellipse label="dog" cx="20" cy="30" rx="10" ry="10"/>')),
    "cvat mask": ("all.xml", make_cvat('<mask label="dog" rle="0, 400" left="10" top="20" width="20" height="20"/>')),
    "studio local file": ("all.json", json.dumps([make_task(REGION, image="/data/local-files/?d=my%20set/a.jpg")])),
    "studio signed address": ("all.json", json.dumps([make_task(REGION, image="s3://bucket/a.jpg?signature=x")])),
    "studio skipped task": ("all.json", json.dumps([make_task(REGION), make_task(image="b.jpg", was_cancelled=True)])),
    "studio ellipse": ("all.json", json.dumps([make_task(ELLIPSE)])),
    "studio minimal": ("all.json", json.dumps([{"image": "a.jpg", "label": [REGION | {"original_width": WIDTH}]}])),
    "tensorflow table": ("t.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,64,48,dog,10,20,30,40"),
    "spreadsheet": (
        "t.csv",
        "\ufeffMy boxes;;\r\n\r\nImage;Label;X min;Y min;X max;Y max\r\na.jpg;dog;10,0;20;30;40\r\n;;",
    ),
    "table of sides": ("t.tsv", "path\tx\ty\twidth\theight\tclass\nC:\\photos\\a.jpg\t10\t20\t20\t20\tdog"),
    "table of centres": ("t.csv", "image,class,x_center,y_center,w,h\na,dog,20,30,20,20"),
    "table of fractions": (
        "t.csv",
        f"ImageID,LabelName,XMin,XMax,YMin,YMax\na,dog,{10 / 64},{30 / 64},{20 / 48},{40 / 48}",
    ),
    "kitti": ("label_2/a.txt", "dog 0.00 0 -1.5 10.00 20.00 30.00 40.00 1.5 1.6 3.9 -0.6 1.7 46.7 -1.59\r\n"),
    "yolo keypoints": ("a.txt", f"0 {20 / 64} {30 / 48} {20 / 64} {20 / 48} 0.1 0.1 2 0.9 0.9 1"),
}


@pytest.mark.parametrize(("name", "content"), EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_format_variants_give_the_same_box(name, content):
    write_image("images/a.jpg")
    write_file("classes.txt", "dog")
    write_file(name, content)
    (record,) = read_records()
    assert (record.names, record.boxes[0].tolist()) == (("dog",), pytest.approx(DOG_BOX, abs=1e-3))


CONFLICTING_TASK = make_task(REGION)
CONFLICTING_TASK["annotations"] += make_task(REGION | {"x": 50})["annotations"]
INVALID_FILES = {
    "likely fractions": ("all.json", make_coco({"bbox": [0.1, 0.2, 0.3, 0.4]})),
    "likely corners": ("all.json", make_coco({"bbox": [30, 20, 60, 40]}, {"bbox": [40, 25, 55, 45]})),
    "start with their centre": ("all.json", make_coco({"bbox": [50, 30, 20, 20]}, {"bbox": [54, 10, 18, 8]})),
    "lie within one pixel": ("a.xml", make_voc_xml(("dog", 0.1, 0.2, 0.5, 0.6))),
    "class name is empty": ("all.json", make_coco({"bbox": [1, 2, 3, 4]}, names=[None])),
    "line 2: an object's class name": ("t.csv", "file,class,x1,y1,x2,y2\na.jpg,,1,2,3,4"),
    "thousands separator": ("t.csv", 'file,class,x1,y1,x2,y2\na.jpg,dog,1,2,"1,030",4'),
    "two different annotations": ("all.json", json.dumps([CONFLICTING_TASK])),
    "CVAT for video": ("all.xml", "<annotations><track/></annotations>"),
    "the file is empty": ("val.json", ""),
    "no labelled image": ("val.json", make_coco(images=[])),
    "may be an angle": ("a.txt", "0 0.5 0.5 0.2 0.2 -0.7"),
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_an_invalid_file_is_reported_with_its_cause(cause):
    write_image("a.jpg")
    write_file(*INVALID_FILES[cause])
    (problem,) = collect_problems()
    assert problem.startswith(INVALID_FILES[cause][0])
    assert cause in problem
