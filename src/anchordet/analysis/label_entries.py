"""Split a label file into its boxes' entries, as written, so that a report can quote them."""

import json
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple
from urllib.parse import unquote

from anchordet.data.record import FileReadError
from anchordet.data.text_files import MAX_DATASET_BYTES, read_bytes, read_lines
from anchordet.data.xml_files import read_xml

CVAT_SHAPES = ("box", "polygon", "ellipse", "mask", "cuboid")
CVAT_FIELDS = re.compile(r"[xy](tl|tr|bl|br)\d?|points|[cr][xy]|left|top|width|height|rotation")
JSON_LINES_FIELDS = {"bbox", "bboxes", "boxes", "box"}
JSON_FIELDS = ("bbox", "points", "vertices", "x", "y", "width", "height", "radiusX", "radiusY", "rotation")


class LabelEntry(NamedTuple):
    format: str
    location: str  # within the file, such as "line 3"
    text: str
    image_keys: tuple[str, ...] = ()  # in a file of many images: the strings, one of which names the entry's image


def read_label_entries(path: str) -> list[LabelEntry]:
    """In file order. Empty if the file has an unknown structure, or changed after the dataset was read."""
    readers = {".xml": _read_xml, ".json": _read_json, ".jsonl": _read_json_lines, ".txt": _read_text}
    reader = (readers | dict.fromkeys((".csv", ".tsv"), _read_table)).get(PurePath(path).suffix.lower())
    try:
        return list(reader(path)) if reader else []
    except (FileReadError, ValueError, KeyError, TypeError, AttributeError):
        return []


def _read_text(path: str) -> Iterator[LabelEntry]:
    for line_number, line in enumerate(read_lines(path), 1):
        if line and not line.startswith("#"):
            yield LabelEntry("text", f"line {line_number}", line)


def _read_table(path: str) -> Iterator[LabelEntry]:
    for line_number, line in enumerate(read_lines(path, MAX_DATASET_BYTES), 1):
        cells = tuple(cell.strip(' "') for cell in re.split(r"[,;\t|]", line))
        yield LabelEntry("table", f"line {line_number}", line, cells)


def _read_xml(path: str) -> Iterator[LabelEntry]:
    root = read_xml(path, MAX_DATASET_BYTES)
    if root.tag == "annotations":
        for shape in root.iter(*CVAT_SHAPES):
            text = " ".join(f'{key}="{value}"' for key, value in shape.items() if CVAT_FIELDS.fullmatch(key))
            image_name = shape.getparent().get("name") or f"frame_{int(shape.get('frame', 0)):06}"  # in a video's track
            if shape.get("outside") != "1":
                yield LabelEntry("cvat", f"line {shape.sourceline}", text, (image_name,))
        return
    for element in (child for child in root if child.tag.lower() == "object"):
        shapes = {child.tag.lower(): child for child in element}
        shape = shapes.get("robndbox", shapes.get("bndbox", shapes.get("polygon", element)))
        text = " ".join(f"{field.tag}={(field.text or '').strip()}" for field in shape.iter() if not len(field))
        yield LabelEntry("voc", f"line {shape.sourceline}", text)


def _read_json(path: str) -> Iterator[LabelEntry]:
    document = json.loads(read_bytes(path, MAX_DATASET_BYTES))
    if "shapes" in document:
        for index, shape in enumerate(document["shapes"]):
            yield LabelEntry("labelme", f"shapes[{index}]", _format_fields(shape))
    elif "images" in document:
        names = {str(image["id"]): str(image.get("file_name") or image["coco_url"]) for image in document["images"]}
        for index, item in enumerate(document["annotations"]):
            location = f"annotation id {item['id']}" if "id" in item else f"annotations[{index}]"
            text = _format_fields(item) or f'"segmentation": {json.dumps(item.get("segmentation"))}'
            yield LabelEntry("coco", location, text, (names.get(str(item["image_id"]), ""),))
    else:
        for index, task in enumerate(document if isinstance(document, list) else [document]):
            fields = (value if isinstance(value, list) else [value] for value in task.get("data", task).values())
            image_keys = tuple(unquote(item) for items in fields for item in items if isinstance(item, str))
            location = f"task id {task['id']}" if "id" in task else f"task [{index}]"
            for region in _find_regions(task.get("annotations") or task):
                yield LabelEntry("label_studio", location, _format_fields(region), image_keys)


def _read_json_lines(path: str) -> Iterator[LabelEntry]:
    """Hugging Face's `metadata.jsonl`: a line for each image, with `objects.bbox`."""
    for line_number, line in enumerate(read_lines(path, MAX_DATASET_BYTES), 1):
        entry = json.loads(line or "{}")
        objects = entry.get("objects") or entry
        image_keys = tuple(str(entry[key]) for key in entry if key.endswith("file_name"))
        for item in objects if isinstance(objects, list) else [objects]:
            for key in item.keys() & JSON_LINES_FIELDS:
                for box in [item[key]] if isinstance(objects, list) else item[key]:
                    yield LabelEntry("huggingface", f"line {line_number}", json.dumps({key: box})[1:-1], image_keys)


def _find_regions(node: Any) -> Iterator[dict[str, Any]]:
    """Label Studio's shapes, at any depth. Skips the `prediction` that an annotation started from."""
    if isinstance(node, list):
        for item in node:
            yield from _find_regions(item)
    elif isinstance(node, dict) and node.keys() & {"x", "points", "vertices"}:
        yield node
    elif isinstance(node, dict):
        yield from _find_regions([value for key, value in node.items() if key != "prediction"])


def _format_fields(item: dict[str, Any]) -> str:
    keys = [key for key in JSON_FIELDS if item.get(key) not in (None, []) and (key != "rotation" or item[key])]
    return json.dumps({key: item[key] for key in keys})[1:-1]
