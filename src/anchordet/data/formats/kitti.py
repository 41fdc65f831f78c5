"""KITTI text: a line for each object, with its class first and its corners in fields 5 to 8."""

import re
from math import pi

from anchordet.data.formats.label_file import LabelFile
from anchordet.data.formats.shapes import enclose_coordinates
from anchordet.data.record import ANY_CLASS, CROWD, Annotation, FileReadError

SUFFIXES = (".txt",)
_NUMBER_COUNT = 14  # after the class; a result file adds a score
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)


def matches_format(file: LabelFile) -> bool:
    fields = file.first_line.split() if file.is_in_label_directory else []
    try:
        numbers = [float(field) for field in fields[-_NUMBER_COUNT:]]
    except ValueError:
        return False
    # A YOLO polygon or pose row can have as many fields, but only fractions and visibilities of up to 2.
    return len(fields) > _NUMBER_COUNT and max(numbers) > 2 and not fields[0].endswith(":")


def _count_name_fields(fields: list[str]) -> int:
    """Return the number of leading `fields` that form the class name.

    A name may contain spaces and numbers, as `speed 30` does, and a score may follow the 14 numbers.
    """
    candidates = [
        count
        for count in (len(fields) - _NUMBER_COUNT, len(fields) - _NUMBER_COUNT - 1)
        if count > 0 and all(map(_NUMBER.fullmatch, fields[count:]))
    ]

    def count_invalid_fields(name_field_count: int) -> int:
        truncated, occluded, alpha, x1, y1, x2, y2 = map(float, fields[name_field_count : name_field_count + 7])
        checks = -1 <= truncated <= 2, occluded in range(-1, 4), abs(alpha) <= pi or alpha == -10, x1 <= x2, y1 <= y2
        return checks.count(False)

    return min(candidates, key=count_invalid_fields)  # ValueError if there is none


def read_annotations(file: LabelFile) -> list[Annotation]:
    annotation = Annotation(file.path)
    for line_number, line in enumerate(file.lines, 1):
        if not line:
            continue
        fields = line.split()
        try:
            name_field_count = _count_name_fields(fields)
            x1, y1, x2, y2 = map(float, fields[name_field_count + 3 : name_field_count + 7])
            box = enclose_coordinates([x1, x2], [y1, y2])
        except ValueError:
            raise FileReadError(
                file.path, f"line {line_number}: expected a class and 14 numbers, not '{line[:80]}'"
            ) from None
        if (name := " ".join(fields[:name_field_count])).lower() == "dontcare":
            annotation.add_object(ANY_CLASS, box, CROWD)
        else:
            annotation.add_object(name, box, raw_box=(x1, y1, x2, y2))
    return [annotation]
