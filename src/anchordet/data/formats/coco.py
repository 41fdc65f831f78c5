"""COCO JSON: one file for many images, with boxes as x, y, width and height in pixels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from anchordet.data.classes import is_background
from anchordet.data.formats.label_file import ExcludedFileError, LabelFile
from anchordet.data.formats.shapes import (
    capture_errors,
    enclose_coordinates,
    enclose_rotated_box,
    parse_size,
    parse_xywh,
)
from anchordet.data.paths import get_basename
from anchordet.data.record import CROWD, PLAIN, Annotation, ClassList, FileReadError, Record

SUFFIXES = (".json",)
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def matches_format(file: LabelFile) -> bool:
    if get_basename(file.path).startswith(_OTHER_TASK_PREFIXES) and file.context.json_file_count > 1:
        raise ExcludedFileError("for another COCO task")
    return isinstance(file.json, dict) and len({"images", "annotations", "categories"} & file.json.keys()) > 1


def _make_class_list(document: Any) -> ClassList:
    """Return the categories in id order, without an unused background class or Roboflow's unused supercategory."""
    used_ids = {str(item.get("category_id")) for item in document.get("annotations") or []}
    parents = {str(category.get("supercategory")) for category in document["categories"]}
    categories = [
        (str(category["id"]), name)
        for category in document["categories"]
        if isinstance(name := category["name"], str | int | float) and str(name).strip()
        if str(category["id"]) in used_ids
        or not (is_background(str(name)) or (name in parents and category.get("supercategory") != name))
    ]
    if not all(coco_id.removeprefix("-").isdecimal() for coco_id, _ in categories):
        return ClassList(tuple(str(name) for _, name in categories))
    by_id = sorted({(int(coco_id), str(name)) for coco_id, name in categories})
    return ClassList(tuple(name for _, name in by_id), tuple(coco_id for coco_id, _ in by_id))


def read_annotations(file: LabelFile) -> list[Annotation]:
    path, document = file.path, file.json
    if "annotations" not in document:
        raise ExcludedFileError("listing images without their labels")
    names: dict[str, Any] = {}
    for category in document["categories"]:
        if names.setdefault(str(category["id"]), category["name"]) != category["name"]:
            raise FileReadError(path, f"two categories have the id {category['id']}")
    objects = defaultdict(list)
    for item in document.get("annotations") or []:
        objects[str(item["image_id"])].append(item)

    annotations: dict[str, Annotation] = {}
    class_list = _make_class_list(document)
    # Label Studio applies EXIF rotation for display, but exports the size of the unrotated pixels.
    is_upright = (
        isinstance(info := document.get("info"), dict) and "label studio" in str(info.get("contributor")).lower()
    )
    for image in document["images"]:
        if (image_id := str(image["id"])) in annotations:
            raise FileReadError(path, f"two images have the id {image_id}")
        annotations[image_id] = annotation = Annotation(
            path,
            str(image.get("file_name") or image["coco_url"]),
            parse_size(image.get("width"), image.get("height")),
            is_multi_image=True,
            class_list=class_list,
            box_format="xywh",
            is_upright=is_upright,
        )
        with capture_errors(annotation):
            for item in objects.pop(image_id, []):
                if str(item["category_id"]) not in names:
                    raise ValueError(f"the category {item['category_id']} is not in 'categories'")
                _add_object(annotation, names[str(item["category_id"])], item)
    orphan_errors = (f"boxes belong to image id {image_id}, which is not in 'images'" for image_id in objects)
    return [*annotations.values(), *(Annotation(path, is_multi_image=True, error=error) for error in orphan_errors)]


def _add_object(annotation: Annotation, name: object, item: Any) -> None:
    kind = CROWD if _is_crowd(item) else PLAIN
    segmentation = item.get("segmentation")
    if not item.get("bbox") and isinstance(segmentation, list) and segmentation:
        values = [float(value) for polygon in segmentation for value in polygon]
        return annotation.add_object(name, enclose_coordinates(values[::2], values[1::2]), kind)
    box, raw_box = parse_xywh(item["bbox"])
    degrees = _get_rotation(item)
    annotation.add_object(name, enclose_rotated_box(box, degrees), kind, None if degrees else raw_box)


def _get_attributes(item: Any) -> dict[str, Any]:
    return attributes if isinstance(attributes := item.get("attributes"), dict) else {}


def _is_crowd(item: Any) -> bool:
    """CVAT, recognised by its attribute `occluded`, sets `iscrowd` on every RLE mask, crowd or not."""
    attributes = _get_attributes(item)
    if "occluded" in attributes and isinstance(item.get("segmentation"), dict):
        return any(str(attributes.get(key)).lower() in ("1", "true") for key in ("is_crowd", "iscrowd"))
    return bool(int(item.get("iscrowd") or 0))


def _get_rotation(item: Any) -> float:
    """Return the degrees to apply to `bbox`: 0 for a mask or a polygon, whose `bbox` includes the rotation."""
    degrees = float(_get_attributes(item).get("rotation") or item.get("rotation") or 0)
    if not degrees or not (segmentation := item.get("segmentation")):
        return degrees
    is_outline = isinstance(segmentation, dict) or sum(map(len, segmentation)) > 10  # more than a closed rectangle
    return 0 if is_outline else degrees


def build_document(
    records: Sequence[Record], file_names: Sequence[str], category_ids: Mapping[str, int]
) -> dict[str, Any]:
    """Return a COCO document for `records`. `file_names` has one entry per record; `category_ids` is keyed by class."""
    images: list[dict[str, Any]] = []
    objects: list[dict[str, Any]] = []
    for image_id, (record, file_name) in enumerate(zip(records, file_names, strict=True), 1):
        images.append({"id": image_id, "file_name": file_name, "width": record.width, "height": record.height})
        for name, (x1, y1, x2, y2) in zip(record.names, record.boxes.tolist(), strict=True):
            box = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
            ids = {"id": len(objects) + 1, "image_id": image_id, "category_id": category_ids[name]}
            objects.append(ids | {"bbox": box, "area": round(box[2] * box[3], 2), "iscrowd": 0, "segmentation": []})
    categories = [{"id": coco_id, "name": name, "supercategory": ""} for name, coco_id in category_ids.items()]
    return {"info": {}, "licenses": [], "images": images, "annotations": objects, "categories": categories}
