"""PASCAL VOC XML, as the devkit and labelling tools write it."""

from collections.abc import Iterable, Sequence
from math import degrees
from pathlib import Path
from typing import Any

from lxml import etree

from anchordet.data.formats.label_file import LabelFile
from anchordet.data.formats.shapes import enclose_coordinates, enclose_rotated_box, parse_size
from anchordet.data.record import DIFFICULT, PLAIN, Annotation, Box, FileReadError
from anchordet.data.text_files import escape_for_xml
from anchordet.data.xml_files import MAX_XML_BYTES, read_xml

SUFFIXES = (".xml",)
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_DIFFICULT_KINDS = {"": PLAIN, "0": PLAIN, "1": DIFFICULT, "false": PLAIN, "true": DIFFICULT, "unspecified": PLAIN}


def matches_format(file: LabelFile) -> bool:
    return file.has_image or file.xml.tag.lower().startswith("annotation")


def read_annotations(file: LabelFile) -> list[Annotation]:
    return [_parse_annotation(file.path, file.xml)]


def parse_file(path: str) -> Annotation:
    """Parse one VOC file outside a dataset."""
    return _parse_annotation(path, read_xml(path, MAX_XML_BYTES))


def _parse_annotation(path: str, root: Any) -> Annotation:
    if root.tag.lower() != "annotation":
        raise FileReadError(path, f"not a VOC annotation: the root tag is <{root.tag}>, not <annotation>")
    annotation = Annotation(path)
    for child in root:
        tag = child.tag.lower()
        if tag == "object":
            try:
                annotation.add_object(*_parse_object(child))
            except ValueError as error:
                raise FileReadError(path, f"line {child.sourceline}: {error}") from error
        elif tag == "filename":
            annotation.image = (child.text or "").strip()
        elif tag == "size":
            values = _get_child_texts(child)
            annotation.size = parse_size(values.get("width"), values.get("height"))
        elif tag == "objects":
            raise FileReadError(path, "<object> tags must be children of <annotation>, not of <objects>")
    return annotation


def _get_child_texts(element: Any) -> dict[str, Any]:
    return {child.tag.lower(): child.text for child in element}


def _parse_object(element: Any) -> tuple[str, Box, int, Box | None]:
    children: dict[str, Any] = {}
    for child in element:  # direct children only: a <part> has a name and a box of its own
        tag = child.tag.lower()
        if tag == "bndbox" and tag in children:
            raise ValueError("the object has more than one <bndbox>")
        children[tag] = child
    name, difficult = ((children[tag].text or "") if tag in children else "" for tag in ("name", "difficult"))
    if not name.strip():
        raise ValueError("the object has no <name>")
    kind = _DIFFICULT_KINDS.get(difficult.strip().lower().removesuffix(".0"))
    if kind is None:
        raise ValueError(f"<difficult> must be 0 or 1, not '{difficult}'")
    box, raw_box = _parse_box(children)
    return name, box, kind, raw_box


def _parse_box(children: dict[str, Any]) -> tuple[Box, Box | None]:
    """Return the bounding box, and the raw values if it is an unrotated <bndbox>."""
    if "robndbox" in children:  # roLabelImg: the centre, the sides and an angle in radians
        x, y, width, height, angle = _parse_numbers(children["robndbox"], ("cx", "cy", "w", "h", "angle"), "five")
        return enclose_rotated_box((x - width / 2, y - height / 2, x + width / 2, y + height / 2), degrees(angle)), None
    if "bndbox" in children:
        x1, y1, x2, y2 = _parse_numbers(children["bndbox"], _CORNER_TAGS, "four")
        box = min(x1, x2) - 1, min(y1, y2) - 1, max(x1, x2), max(y1, y2)
        rotation = _parse_rotation(children)
        return enclose_rotated_box(box, rotation), None if rotation else (x1, y1, x2, y2)
    if "polygon" in children:  # Roboflow's <x1>, <y1>, ... or LabelMe's <pt><x>, <y>
        tags = [(tag.tag.lower().rstrip("0123456789"), tag.text or "") for tag in children["polygon"].iter()]
        return enclose_coordinates(*([float(text) for tag, text in tags if tag == axis] for axis in "xy")), None
    raise ValueError("the object has no <bndbox>")


def _parse_numbers(element: Any, keys: Sequence[str], count_word: str) -> list[float]:
    values = _get_child_texts(element)
    try:
        return [float(values[key]) for key in keys]
    except (KeyError, TypeError, ValueError):
        actual = ", ".join(f"{key}={values.get(key) or 'nothing'}" for key in keys)
        raise ValueError(f"the box needs {count_word} numbers, such as 12 or 12.5, but has {actual}") from None


def _parse_rotation(children: dict[str, Any]) -> float:
    """Return the degrees of rotation about the centre, from CVAT's <attributes> or from a <rotation> tag."""
    for attribute in map(_get_child_texts, children.get("attributes", ())):
        if attribute.get("name") == "rotation":
            return float(attribute.get("value") or 0)
    tag = children.get("rotation")
    if tag is None and len(children["bndbox"]) > len(_CORNER_TAGS):
        tag = children["bndbox"].find("rotation")
    return 0 if tag is None else float(tag.text or 0)


def write_annotation(
    path: Path, image: Path, size: tuple[int, int], objects: Iterable[tuple[str, Sequence[float]]]
) -> None:
    """Write the result of `serialise_annotation` to `path`."""
    path.write_bytes(serialise_annotation(image, size, objects))


def serialise_annotation(image: Path, size: tuple[int, int], objects: Iterable[tuple[str, Sequence[float]]]) -> bytes:
    """Return the XML for an `image` of `size` (width, height). Each of `objects` is a class name and a pixel box.

    Corners are rounded to integers, which some labelling tools require.
    """

    def add_element(parent: Any, tag: str, **children: object) -> Any:
        element = etree.Element(tag) if parent is None else etree.SubElement(parent, tag)
        for key, value in children.items():
            etree.SubElement(element, key).text = escape_for_xml(str(value))
        return element

    root = add_element(None, "annotation", folder=image.parent.name, filename=image.name)
    add_element(root, "size", width=size[0], height=size[1], depth=3)
    for name, box in objects:
        x1, y1 = min(round(box[0]) + 1, size[0]), min(round(box[1]) + 1, size[1])
        element = add_element(root, "object", name=name, pose="Unspecified", truncated=0, difficult=0)
        add_element(element, "bndbox", xmin=x1, ymin=y1, xmax=max(round(box[2]), x1), ymax=max(round(box[3]), y1))
    return etree.tostring(root, encoding="utf-8", pretty_print=True)
