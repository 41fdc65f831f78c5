"""Tests of `anchordet.data.formats.yolo`."""

import pytest

from anchordet.data.discovery.dataset_index import DatasetIndex
from tests.helpers import collect_problems, write_file, write_image


def test_yolo_backgrounds_polygons_and_pixels(tmp_path):
    for name in "abc":
        write_image(f"images/train/{name}.jpg")
    write_file("classes.txt", "cat\ndog\n")
    write_file("labels/train/a.txt", "1 0.25 0.25 0.5 0.25 0.5 0.75\n")
    write_file("labels/train/c.txt", "1 20 30 20 20\n")
    index = DatasetIndex(tmp_path)
    actual = {record.id: (record.names, record.boxes.tolist()) for record in index.read_records("train")}
    assert actual == {"a": (("dog",), [[16, 12, 32, 36]]), "b": ((), [])}
    assert "line 1" in index.problems[0].cause


@pytest.mark.parametrize("names", ["[cat, null]", "[cat, '']", "{0: cat, 1: ~}"])
def test_a_yolo_class_needs_a_name(names):
    write_image("a.jpg")
    write_file("a.txt", "1 0.5 0.5 0.2 0.2")
    write_file("data.yaml", f"names: {names}")
    assert "class 1 is empty" in collect_problems()[0]
