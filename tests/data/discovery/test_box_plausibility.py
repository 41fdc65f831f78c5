"""Boxes in a wrong convention are reported with their cause, in every format."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from anchordet.data.discovery.box_plausibility import diagnose_boxes
from anchordet.data.discovery.dataset_index import DatasetIndex
from anchordet.data.record import Annotation
from tests.data.builders import (
    SIZE,
    encode_boxes,
    read_boxes,
    sample_boxes,
    write_dataset,
)
from tests.helpers import (
    collect_problems,
    load_data,
)

OWN_CONVENTIONS = {"voc": "xyxy", "kitti": "xyxy", "coco": "xywh", "csv": "xywh", "hf": "xywh", "yolo": "cxcywh"}
CAUSES = {"xyxy": "likely corners", "xywh": "top left corner", "cxcywh": "start with their centre"}


@pytest.mark.parametrize("convention", CAUSES)
@pytest.mark.parametrize("format", OWN_CONVENTIONS)
def test_each_convention_is_read_or_reported_in_each_format(format, convention):
    boxes = sample_boxes()
    write_dataset(format, encode_boxes(boxes, convention))
    if convention == OWN_CONVENTIONS[format]:
        np.testing.assert_allclose(read_boxes(), boxes, atol=1)
        return
    (problem,) = collect_problems()
    assert CAUSES[convention] in problem
    assert f"data.box_format={convention}" in problem
    np.testing.assert_allclose(read_boxes(box_format=convention), boxes, atol=1e-3)


@pytest.mark.parametrize("convention", ["xywh", "cxcywh"])
@pytest.mark.parametrize("format", ["csv", "yolo"])
def test_contrast_distinguishes_centres_from_corners_far_from_the_edges(format, convention):
    boxes = sample_boxes(18, sides=(14, 24), margin=30)
    write_dataset(format, encode_boxes(boxes, convention))
    for index, part in enumerate(np.array_split(boxes.astype(int), 3)):
        image = Image.open(f"images/{index}.jpg")
        for box in part.tolist():
            image.paste("red", box)
        image.save(f"images/{index}.jpg")
    is_named = [CAUSES[convention] in problem for problem in collect_problems()]
    assert is_named == ([] if convention == OWN_CONVENTIONS[format] else [True])


def test_corners_are_detected_when_no_box_passes_the_edge():
    corners = np.random.default_rng(0).uniform(0.25, 0.5, (30, 2)) * SIZE
    write_dataset("yolo", np.hstack([corners, corners + 20]))
    assert "likely corners" in collect_problems()[0]


@pytest.mark.parametrize(
    ("cause", "transform"),
    [
        ("percentages", lambda boxes: boxes * 100 / np.tile(SIZE, 2)),
        ("x and y are likely swapped", lambda boxes: boxes[:, [1, 0, 3, 2]]),
        ("another size", lambda boxes: boxes * 2),
    ],
)
@pytest.mark.parametrize("format", ["voc", "csv"])
def test_wrong_units_and_axes_are_reported(format, cause, transform):
    write_dataset(format, encode_boxes(transform(sample_boxes()), OWN_CONVENTIONS[format]))
    (problem,) = collect_problems()
    assert cause in problem


def test_naming_the_formats_own_convention_accepts_the_boxes_with_a_note():
    write_dataset("csv", np.array([[300, 100, 40, 40]] * 6))
    assert "centre" in collect_problems()[0]
    index = DatasetIndex(Path.cwd(), box_format="xywh")
    assert index.read_records("all")[0].boxes[0].tolist() == [300, 100, 320, 140]
    assert "was clipped" in index.notes[0].cause


def test_box_format_is_a_data_key():
    boxes = sample_boxes()
    write_dataset("yolo", boxes)
    data = load_data(".", "data.box_format=xyxy")
    assert sum(record.boxes.sum() for record in data.train + data.val) == pytest.approx(boxes.sum())


@given(st.integers(0, 10_000), st.integers(1, 300), st.sampled_from([(4, 12), (20, 70), (150, 230)]), st.booleans())
@pytest.mark.parametrize("convention", CAUSES)
def test_correct_boxes_give_no_false_positive(convention, seed, count, sides, has_overhangs):
    boxes = sample_boxes(count + 100 * has_overhangs, seed, sides, margin=-sides[0] // 5 * has_overhangs)
    raw_boxes = dict(enumerate(map(tuple, encode_boxes(boxes, convention))))
    assert diagnose_boxes([Annotation("a", raw_boxes=raw_boxes, box_format=convention)], [(320, 240)]) is None
