"""labelme's JSON: one file for each image."""

from math import dist
from typing import Any

from anchordet.data.formats.label_file import LabelFile
from anchordet.data.formats.shapes import (
    capture_errors,
    enclose_coordinates,
    enclose_ellipse,
    enclose_points,
    parse_size,
    skip_shape,
)
from anchordet.data.record import ANY_CLASS, CROWD, Annotation, Box

SUFFIXES = (".json",)
_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_GROUPABLE_SHAPES = ("polygon", "mask")  # any other shape is a whole object, whatever its `group_id`


def matches_format(file: LabelFile) -> bool:
    return isinstance(file.json, dict) and "shapes" in file.json


def read_annotations(file: LabelFile) -> list[Annotation]:
    document = file.json
    size = parse_size(document.get("imageWidth"), document.get("imageHeight"))
    annotation = Annotation(file.path, str(document.get("imagePath") or ""), size)
    box_indices: dict[tuple[str, Any], int] = {}  # by label and `group_id`
    with capture_errors(annotation):
        for shape in document["shapes"]:
            shape_type = shape.get("shape_type") or "polygon"
            label = shape["label"]
            group = (label, shape.get("group_id"))
            if shape_type in _SHAPES_WITHOUT_AREA:
                skip_shape(annotation, shape_type)
            elif label == "__ignore__":
                annotation.add_object(ANY_CLASS, _parse_box(shape_type, shape["points"]), CROWD)
            elif group in box_indices and shape_type in _GROUPABLE_SHAPES:  # another part of an occluded object
                corners = [*annotation.boxes[box_indices[group]], *_parse_box(shape_type, shape["points"])]
                annotation.boxes[box_indices[group]] = enclose_coordinates(corners[::2], corners[1::2])
            elif label != "_background_":
                if group[1] is not None and shape_type in _GROUPABLE_SHAPES:
                    box_indices[group] = len(annotation.boxes)
                annotation.add_object(label, _parse_box(shape_type, shape["points"]))
    return [annotation]


def _parse_box(shape_type: str, points: Any) -> Box:
    if shape_type == "circle":
        centre, boundary_point = points
        return enclose_ellipse(centre[0], centre[1], dist(centre, boundary_point), dist(centre, boundary_point))
    x1, y1, x2, y2 = enclose_points(points)
    return (x1, y1, x2 + 1, y2 + 1) if shape_type == "mask" else (x1, y1, x2, y2)  # a mask's corners are inclusive
