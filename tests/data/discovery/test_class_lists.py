"""Tests of `anchordet.data.discovery.class_lists`."""

from pathlib import Path

import pytest

from anchordet import UserError
from tests.data.builders import write_yolo_pairs
from tests.helpers import read_records, write_file


def test_class_lists_must_agree():
    write_yolo_pairs("a")
    write_file("coco.yaml", "names: [person]")
    write_file("data.yaml", "names: [dog]")
    assert read_records()[0].names == ("dog",)
    write_file("classes.txt", "cat")
    with pytest.raises(UserError, match=r"data\.yaml.*classes\.txt"):
        read_records()
    assert read_records("data.yaml")[0].names == ("dog",)
    Path("classes.txt").unlink()
    Path("data.yaml").rename("mine.yaml")
    with pytest.raises(UserError, match=r"coco\.yaml.*mine\.yaml"):
        read_records()
