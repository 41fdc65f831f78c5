"""Box lists: one JSON file that maps each image to rows of class, x1, y1, x2, y2. The example of docs/code.md."""

from anchordet.data.formats.label_file import LabelFile
from anchordet.data.formats.shapes import capture_errors, enclose_coordinates
from anchordet.data.record import Annotation

SUFFIXES = (".json",)


def matches_format(file: LabelFile) -> bool:
    return isinstance(file.json, dict) and "box_list" in file.json


def read_annotations(file: LabelFile) -> list[Annotation]:
    annotations = []
    for image, objects in file.json["box_list"].items():
        annotation = Annotation(file.path, image, is_multi_image=True)
        with capture_errors(annotation):  # a malformed object invalidates only this image
            for name, x1, y1, x2, y2 in objects:
                annotation.add_object(name, enclose_coordinates([x1, x2], [y1, y2]))
        annotations.append(annotation)
    return annotations
