"""YOLO text: a line of `class cx cy w h`, in fractions of the image, for each object."""

import re
from collections.abc import Sequence

from anchordet.data.formats.label_file import LabelFile
from anchordet.data.formats.shapes import enclose_coordinates
from anchordet.data.record import Annotation, Box, FileReadError, Record

SUFFIXES = (".txt",)
_LINE_PATTERN = re.compile(r"\d[\d.]*(?:[\s,;]+[-+\d.e]+){4,}", re.IGNORECASE)


def matches_format(file: LabelFile) -> bool:
    return file.is_in_label_directory and _LINE_PATTERN.match(file.first_line) is not None


def read_annotations(file: LabelFile) -> list[Annotation]:
    classes = file.get_class_id_map()
    annotation = Annotation(file.path, is_normalised=True, class_list=classes.class_list, box_format="cxcywh")
    for line_number, line in enumerate(file.lines, 1):
        if not line or line.startswith("#"):
            continue
        try:
            class_id, *values = map(float, line.split())
            box, raw_box = _parse_box(values, file.has_keypoints)
        except ValueError as error:
            cause = f"line {line_number}: expected 'class cx cy w h' in fractions of the image, not '{line[:80]}'"
            raise FileReadError(file.path, cause) from error
        try:
            name = classes.get_name(class_id)
        except ValueError as error:
            raise FileReadError(file.path, f"line {line_number}: {error}") from error
        if len(values) == 5 and not file.has_keypoints and not values[4].is_integer() and not 0 < values[4] < 1:
            cause = f"line {line_number}: the sixth number may be an angle; save rotated boxes as their four corners"
            raise FileReadError(file.path, cause)
        annotation.add_object(name, box, raw_box=raw_box)
    return [annotation]


def _parse_box(values: list[float], has_keypoints: bool) -> tuple[Box, Box | None]:
    """Return the bounding box of a row's `values`, and its raw values, which are None for a polygon."""
    # Keypoints follow the box as x, y and a visibility of 0, 1 or 2. A fifth value alone is a score or a track id.
    visibilities = set(values[6::3]) if len(values) % 3 == 1 else set()
    if has_keypoints or len(values) == 5 or (2 in visibilities and visibilities <= {0, 1, 2}):
        values = values[:4]
    if not all(-1 < value < 2 for value in values):
        raise ValueError("pixels, not fractions")
    if len(values) >= 6:  # a polygon, or the four corners of a rotated box
        return enclose_coordinates(values[::2], values[1::2]), None
    x, y, width, height = values
    box = x - abs(width) / 2, y - abs(height) / 2, x + abs(width) / 2, y + abs(height) / 2
    return box, (x, y, width, height)


def serialise_annotation(record: Record, classes: Sequence[str]) -> str:
    """Return the label file for `record`. A class id is the index of its name in `classes`."""
    objects = zip(record.names, record.normalised_boxes.tolist(), strict=True)
    return "".join(
        f"{classes.index(name)} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"
        for name, (x1, y1, x2, y2) in objects
    )
