"""The `metadata.jsonl` of a Hugging Face `imagefolder` dataset: one line per image, with COCO-style boxes."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

import yaml

from anchordet.data.formats.label_file import ClassIdMap, ExcludedFileError, LabelFile
from anchordet.data.formats.shapes import capture_errors, parse_size, parse_xywh
from anchordet.data.paths import get_basename, get_directory
from anchordet.data.record import CROWD, PLAIN, Annotation, FileReadError
from anchordet.data.text_files import read_prefix, read_text

SUFFIXES = (".jsonl",)
_BOX_KEYS = ("bbox", "bboxes", "boxes", "box")
_CLASS_KEYS = ("category_name", "categories", "category", "labels", "label", "classes", "class", "category_id")


def matches_format(file: LabelFile) -> bool:
    return get_basename(file.path).lower() == "metadata.jsonl" or b'file_name"' in read_prefix(file.path)


def read_annotations(file: LabelFile) -> list[Annotation]:
    """A row without `objects` is unlabelled, and gives no annotation."""
    path = file.path
    if not file.text.strip():
        raise FileReadError(path, "the file is empty")
    classes = _find_class_id_map(file)
    annotations = []
    uses_ids = False
    for line_number, line in enumerate(file.text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            image = row[next((key for key in ("file_name", *row) if key in row and key.endswith("file_name")), "")]
        except (ValueError, RecursionError) as error:
            raise FileReadError(path, f"line {line_number}: broken JSON: {error}") from error
        except (KeyError, TypeError, AttributeError) as error:
            raise FileReadError(path, f"line {line_number}: expected an object with a 'file_name'") from error
        objects = row.get("objects", row if _find_key(row, _BOX_KEYS) else None)
        if objects is None:
            continue
        size = parse_size(row.get("width"), row.get("height"))
        annotations.append(annotation := Annotation(path, str(image), size, is_multi_image=True, box_format="xywh"))
        with capture_errors(annotation, f"line {line_number}: "):
            for item in _transpose_columns(objects) if isinstance(objects, dict) else objects:
                uses_ids |= _add_object(annotation, item, classes)
    if not annotations:
        raise ExcludedFileError("listing images without their labels")
    for annotation in annotations:
        annotation.class_list = classes.class_list if uses_ids else None
    return annotations


def _find_class_id_map(file: LabelFile) -> ClassIdMap:
    """Use the class lists, else the nearest dataset card in the file's directory or its ancestors within the root."""
    classes = file.get_class_id_map()
    directory = file.directory
    while not classes.names and directory and f"{directory}/".startswith(f"{file.context.root}/"):
        if os.path.isfile(card := f"{directory}/README.md"):
            classes = ClassIdMap(_read_card_names(card))
        directory = get_directory(directory)
    return classes


def _find_key(item: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in item), None)


def _transpose_columns(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Convert a dict of lists, which is how `datasets` stores a sequence of objects, to a list of dicts."""
    keys = [key for key in (*_BOX_KEYS, *_CLASS_KEYS, "iscrowd") if isinstance(columns.get(key), list)]
    if any(columns.values()) and not set(keys) & set(_BOX_KEYS):
        raise ValueError("'objects' has no list called 'bbox'")
    if len({len(columns[key]) for key in keys}) > 1:
        raise ValueError(f"the lists {', '.join(keys)} differ in length")
    return [dict(zip(keys, values, strict=True)) for values in zip(*(columns[key] for key in keys), strict=True)]


def _add_object(annotation: Annotation, item: dict[str, Any], classes: ClassIdMap) -> bool:
    """Add `item` to `annotation`. Return whether its class is an integer id."""
    box, raw_box = parse_xywh(item[_find_key(item, _BOX_KEYS) or "bbox"])
    label = item[_find_key(item, _CLASS_KEYS) or "category"]
    is_id = isinstance(label, int | float)
    name = classes.get_name(label) if is_id else label
    annotation.add_object(name, box, CROWD if item.get("iscrowd") else PLAIN, raw_box)
    return is_id


def _read_card_names(path: str) -> dict[int, str]:
    """Return the class names that the YAML header of a dataset card (README.md) declares for the objects."""
    if not (header := re.match(r"---\s*\n(.*?)\n---", read_text(path), re.DOTALL)):
        return {}
    try:
        pending = [(yaml.load(header[1], yaml.BaseLoader), "")]
    except (yaml.YAMLError, RecursionError) as error:
        raise FileReadError(path, f"broken YAML: {' '.join(str(error).split())}") from error
    visited = set()
    candidates = {}
    while pending:
        node, feature = pending.pop()
        if id(node) in visited or not isinstance(node, dict | list):  # YAML aliases may form a cycle
            continue
        visited.add(id(node))
        if isinstance(node, dict):
            feature = f"{feature}/{node['name']}" if "name" in node else feature
            if isinstance(node.get("names"), dict | list) and feature.rpartition("/")[2] in _CLASS_KEYS:
                candidates[feature] = node["names"]
        pending += [(child, feature) for child in (node.values() if isinstance(node, dict) else node)]
    names = candidates[max(candidates, key=lambda feature: "/objects/" in feature)] if candidates else []
    items = names.items() if isinstance(names, dict) else enumerate(names)
    return {int(class_id): str(name) for class_id, name in items if str(class_id).isdecimal()}
