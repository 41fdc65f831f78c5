"""The table of label formats.

A format module defines:

    SUFFIXES                  the lower-case suffixes of its files
    matches_format(file)      whether a `LabelFile` with such a suffix is in this format
    read_annotations(file)    the file's `Annotation`s, one for each image
"""

from importlib import import_module
from types import ModuleType

# Keyed by the value of `data.format`. The first entry that matches a file reads it, so add new entries at the top.
FORMAT_MODULES = {
    "cvat": "anchordet.data.formats.cvat",
    "voc": "anchordet.data.formats.voc",
    "coco": "anchordet.data.formats.coco",
    "labelme": "anchordet.data.formats.labelme",
    "label_studio": "anchordet.data.formats.label_studio",
    "huggingface": "anchordet.data.formats.huggingface",
    "kitti": "anchordet.data.formats.kitti",
    "yolo": "anchordet.data.formats.yolo",
    "csv": "anchordet.data.formats.csv_table",
}


def import_formats() -> dict[str, ModuleType]:
    """Return each format's module by name, in order of precedence."""
    return {name: import_module(module_name) for name, module_name in FORMAT_MODULES.items()}


def list_label_suffixes() -> tuple[str, ...]:
    return tuple(dict.fromkeys(suffix for module in import_formats().values() for suffix in module.SUFFIXES))
