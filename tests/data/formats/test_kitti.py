"""Tests of `anchordet.data.formats.kitti`."""

import numpy as np
import pytest

from anchordet.data.record import CROWD
from anchordet.metrics.table import BoxTable
from anchordet.metrics.voc import match_detections
from tests.helpers import load_data, read_records, write_file, write_image


def test_dont_care_is_ignored_for_every_class_and_is_no_class():
    lines = [("car", "1 1 9 9"), ("van", "11 11 19 19"), ("DontCare", "30 20 60 40")]
    for split in ("training", "validation"):
        write_image(f"{split}/image_2/0.png")
        write_image(f"{split}/image_3/0.png")
        write_file(f"{split}/calib/0.txt", "P0: 721.5 0 609.5 0 0 721.5 172.8 0 0 0 1 0")
        write_file(f"{split}/label_2/0.txt", "".join(f"{name} 0 0 0 {box} 0 0 0 0 0 0 0\n" for name, box in lines))
    data = load_data()
    assert data.classes == ["car", "van"]
    assert "image_2" in data.train[0].image
    assert data.train[0].boxes[data.train[0].kinds == CROWD].tolist() == [[30, 20, 60, 40]]
    detections = BoxTable.from_detections(np.zeros(2), np.arange(2), np.array([[35, 25, 45, 35]] * 2), np.ones(2))
    matches = match_detections(detections, BoxTable.from_records(data.val, [0], data.classes), 2)
    assert (matches.is_false_positive.tolist(), matches.target_counts.tolist()) == ([False, False], [1, 1])


@pytest.mark.parametrize("score", ["", " 0.9"])
@pytest.mark.parametrize("name", ["speed 30", "lane 1", "zone 3b", "30", "traffic light", "car"])
@pytest.mark.parametrize("attributes", ["0.00 0 0", "-1 -1 -10"])
def test_a_kitti_class_may_hold_numbers(name, score, attributes):
    write_image("a.jpg")
    write_file("a.txt", f"{name} {attributes} 10 20 30 40 0 0 0 0 0 0 0{score}")
    (record,) = read_records()
    assert (record.names, record.boxes.tolist()) == ((name,), [[10, 20, 30, 40]])
