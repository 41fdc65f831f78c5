"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with shapes in percent of the image."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, quote, urlsplit

from lxml import etree
from lxml.builder import E

from anchordet.data.formats.label_file import LabelFile
from anchordet.data.formats.label_studio_shapes import add_region, is_region
from anchordet.data.formats.shapes import capture_errors
from anchordet.data.images.decoding import IMAGE_SUFFIXES
from anchordet.data.paths import find_nearest_paths, get_basename, get_directory, get_location_key, split_words
from anchordet.data.record import Annotation, ClassList, FileReadError, Record
from anchordet.data.text_files import escape_for_xml, read_prefix
from anchordet.data.xml_files import MAX_XML_BYTES, read_xml

SUFFIXES = (".json",)
MODEL_VERSION = "anchordet"  # the `model_version` of the pre-labels that `predict` writes


def matches_format(file: LabelFile) -> bool:
    task = file.json[0] if isinstance(file.json, list) and file.json else file.json
    if not isinstance(task, dict):
        return False
    is_full_export = isinstance(task.get("data"), dict) and not {
        "annotations",
        "completions",
        "predictions",
    }.isdisjoint(task)
    return is_full_export or "annotation_id" in task or any(map(_is_region_list, task.values()))


@dataclass
class Interface:
    """A project's parsed labelling configuration (its <View>)."""

    fields: dict[str, str]  # the task's data field for the name of each <Image>, and of each control that labels it
    class_list: ClassList


def read_interfaces(xml_paths: Iterable[str]) -> dict[str, Interface]:
    """Return the labelling interfaces among `xml_paths`, by path."""
    interfaces = {}
    for path in xml_paths:
        with suppress(FileReadError):  # reported when the file is read as a label file
            if b"<View" in read_prefix(path) and (root := read_xml(path, MAX_XML_BYTES)).tag == "View":
                interfaces[path] = _parse_interface(root)
    return interfaces


def _find_interface(file: LabelFile) -> Interface | None:
    """Return the only interface in the file's directory, or else in the nearest ancestor that has any."""
    candidates = [path for path in file.context.interfaces if file.path.startswith(f"{get_directory(path)}/")]
    nearest = find_nearest_paths(file.directory, candidates)
    return file.context.interfaces[nearest[0]] if len(nearest) == 1 else None


def _parse_interface(root: Any) -> Interface:
    fields = {
        image.get("name"): image.get("value", image.get("valueList", "")).lstrip("$") for image in root.iter("Image")
    }
    controls = [element for element in root.iter() if element.get("toName", "") in fields]
    fields |= {control.get("name"): fields[control.get("toName")] for control in controls}
    names = (label.get("alias") or label.get("value") for control in controls for label in control.iter("Label"))
    return Interface(fields, ClassList(tuple(dict.fromkeys(filter(None, names)))))


def read_annotations(file: LabelFile) -> list[Annotation]:
    """Return one annotation per image and submitted annotation. Exported predictions and drafts are ignored."""
    interface = _find_interface(file)
    class_list = interface.class_list if interface else None
    field_annotations: list[tuple[str, Annotation]] = []
    labelled_fields = set()
    for task in file.json if isinstance(file.json, list) else [file.json]:
        images = _find_images(task.get("data", task))
        fields = list(dict.fromkeys(field for field, _ in images))
        for regions in _get_completed_regions(task):
            annotations = {
                key: Annotation(file.path, image, is_multi_image=True, class_list=class_list)
                for key, image in images.items()
            }
            for region in regions:
                field = _find_field(file.path, region, fields, interface)
                labelled_fields.add(field)
                with capture_errors(annotation := annotations[field, region.get("item_index") or 0]):
                    add_region(annotation, region)
            field_annotations += [
                (field if len(fields) > 1 else "", annotation) for (field, _), annotation in annotations.items()
            ]
    # An image field without a region in any task holds references or thumbnails, not background images.
    return [annotation for field, annotation in field_annotations if not field or field in labelled_fields]


def _is_region_list(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and "original_width" in item for item in value)


def _get_completed_regions(task: Any) -> list[list[dict[str, Any]]]:
    """Return the regions of each annotation, in JSON-MIN's flat form."""
    if "data" not in task:
        regions = [
            {"control": key} | region for key, value in task.items() if _is_region_list(value) for region in value
        ]
        is_unannotated = not regions and task.get("annotation_id") in (None, "")
        return [] if is_unannotated or task.get("was_cancelled") else [list(filter(is_region, regions))]
    submitted = [
        item for item in task.get("annotations") or task.get("completions") or [] if not item.get("was_cancelled")
    ]
    if not task.keys() & {"id", "annotations", "completions"}:  # every export has one; `predict` writes none
        submitted = [item for item in task.get("predictions") or [] if item.get("model_version") == MODEL_VERSION]
    region_lists = []
    for annotation in [item for item in submitted if item.get("ground_truth")] or submitted:
        # A shape and its label may be separate results that share an id.
        merged: dict[Any, dict[str, Any]] = {}
        for result_index, result in enumerate(annotation["result"]):
            if "value" in result:
                key = result.get("id", result_index), result.get("to_name"), result.get("item_index")
                merged.setdefault(key, {}).update(result | result["value"])
        region_lists.append(list(filter(is_region, merged.values())))
    return region_lists


def _find_images(data: dict[str, Any]) -> dict[tuple[str, int], str]:
    """Return the image paths in a task's `data`, by field name and list index (0 if the field is not a list)."""
    images: dict[tuple[str, int], str] = {}
    for field, value in data.items():
        for index, text in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(text, str) and (path := _parse_image_path(text)).lower().endswith(IMAGE_SUFFIXES):
                # Another field may repeat the image's file name.
                is_name = path == text == get_basename(path) and any(image.endswith(path) for image in images.values())
                if isinstance(value, list) or not is_name:
                    images[field, index] = path
    return images or {("image", 0): str(data.get("image", ""))}


def _parse_image_path(text: str) -> str:
    try:
        url = urlsplit(text)
    except ValueError:  # not a URL
        return text
    return parse_qs(url.query.replace("+", "%2B")).get("d", [url.path if url.scheme else text])[0]


def _find_field(path: str, region: dict[str, Any], fields: list[str], interface: Interface | None) -> str:
    """Return which of `fields` holds the image of `region`. An export names only the <Image> tag or the control."""
    if len(fields) == 1:
        return fields[0]
    tag = str(region.get("to_name") or region.get("control"))
    if interface and interface.fields.get(tag) in fields:
        return interface.fields[tag]
    if tag in fields:
        return tag
    # `img-left` and `image_left`, or `label2` and `image2`, share a word that no other field has.
    words = {field: set(split_words(field)) for field in fields}
    common_words = set.intersection(*words.values())
    matches = [field for field in fields if (words[field] - common_words) & set(split_words(tag))]
    if not matches and not get_location_key(tag):  # a generic name such as `img` means the field with a generic name
        matches = [field for field in fields if not get_location_key(field)]
    if len(matches) != 1:
        raise FileReadError(
            path,
            f"a task has several images ({', '.join(fields)}), and it is unclear which one the regions of '{tag}' "
            "are on. Save the project's labelling interface, its <View>, as an XML file beside the export",
        )
    return matches[0]


def build_tasks(records: Sequence[Record], paths: Sequence[str]) -> list[dict[str, Any]]:
    """Return one task per record, with its boxes as predictions for the interface of `build_interface`.

    `paths` are the images' paths relative to Label Studio's local files root.
    """

    def build_region(record: Record, index: int) -> dict[str, Any]:
        x1, y1, x2, y2 = (100 * record.normalised_boxes[index]).tolist()
        value = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rotation": 0}
        size = {"original_width": record.width, "original_height": record.height, "image_rotation": 0}
        names = {"id": f"box{index}", "type": "rectanglelabels", "from_name": "label", "to_name": "image"}
        return names | size | {"value": value | {"rectanglelabels": [escape_for_xml(record.names[index])]}}

    return [
        {
            "data": {"image": f"/data/local-files/?d={quote(path, errors='surrogateescape')}"},
            "predictions": [
                {
                    "model_version": MODEL_VERSION,
                    "result": [build_region(record, index) for index in range(len(record.names))],
                }
            ],
        }
        for record, path in zip(records, paths, strict=True)
    ]


def build_interface(classes: Sequence[str]) -> bytes:
    """Return the XML of a labelling interface with a rectangle label for each of `classes`."""
    labels = E.RectangleLabels(*(E.Label(value=escape_for_xml(name)) for name in classes), name="label", toName="image")
    return etree.tostring(E.View(E.Image(name="image", value="$image"), labels), encoding="utf-8", pretty_print=True)
