"""Tests of `anchordet.data.formats.csv_table`."""

import numpy as np
import pytest

from tests.data.builders import SIZE, encode_boxes, read_boxes, sample_boxes, write_dataset
from tests.helpers import collect_problems, write_file, write_image


@pytest.mark.parametrize(
    ("header", "convention", "scale"),
    [
        ("x (%),y (%),width (%),height (%)", "xywh", 100 / SIZE),
        ("xmin_pct,ymin_pct,xmax_pct,ymax_pct", "xyxy", 100 / SIZE),
        ("x (centre),y (centre),w [px],h [px]", "cxcywh", (1, 1)),
    ],
)
def test_units_in_table_headers_are_applied(header, convention, scale):
    boxes = sample_boxes()
    write_dataset("csv", encode_boxes(boxes, convention) * np.tile(scale, 2), header)
    np.testing.assert_allclose(read_boxes(), boxes, atol=1e-3)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("x (mm),y (mm),w (mm),h (mm),note", "must be in pixels"),
        ("x (%),y (%),w,h,note", "only some"),
        ("cx,cy,w,h,angle", "angle column"),
        ("cx,cy,w,h,rotation", "radians"),
    ],
)
def test_ambiguous_table_headers_are_problems(header, cause):
    write_dataset("csv", np.c_[encode_boxes(sample_boxes(), "cxcywh"), np.linspace(-1.5, 1.5, 60)], header)
    (problem,) = collect_problems()
    assert cause in problem


def test_an_angle_beside_corners_does_not_rotate_but_a_rotation_in_radians_does():
    write_dataset("csv", np.array([[100, 100, 140, 120, np.pi / 2]] * 3), "xmin,ymin,xmax,ymax,angle")
    assert read_boxes()[0].tolist() == [100, 100, 140, 120]
    write_dataset("csv", np.array([[100, 100, 140, 120, np.pi / 2]] * 3), "xmin,ymin,xmax,ymax,rotation (rad)")
    assert read_boxes()[0].tolist() == pytest.approx([110, 90, 130, 130])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_only_a_label_table_must_be_utf8(encoding):
    write_image("a.jpg")
    write_file("boxes.csv", "file,class,x1,y1,x2,y2\r\na.jpg,café,1,2,3,4".encode(encoding))
    write_file("prices.csv", "item,price\r\ncafé,3".encode(encoding))
    assert collect_problems() == ["boxes.csv: not UTF-8 text; save it as UTF-8"]
