"""Tests of `anchordet.data.formats.labelme`."""

import pytest

from tests.data.builders import make_labelme, read_objects
from tests.helpers import write_file, write_image


@pytest.mark.parametrize("shape_type", ["oriented_rectangle", "rotation", "rectangle"])
def test_grouped_labelme_rectangles_stay_separate(shape_type):
    write_image("a.jpg")
    shapes = (
        {"shape_type": shape_type, "group_id": 1, "points": [[x, 5], [x + 9, 5], [x + 9, 9], [x, 9]]} for x in (0, 30)
    )
    write_file("a.json", make_labelme(*shapes))
    assert read_objects() == {"a": [("dog", 0, 5, 9, 9), ("dog", 30, 5, 39, 9)]}
