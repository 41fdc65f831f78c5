"""`LabelFile`, the input of every format module."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from anchordet.data.paths import find_split_keyword, get_basename, get_directory, get_stem, has_content_keyword
from anchordet.data.record import ClassList, FileReadError
from anchordet.data.text_files import MAX_DATASET_BYTES, read_bytes, read_lines, read_prefix, read_text
from anchordet.data.xml_files import MAX_XML_BYTES, read_xml

MAX_CLASS_ID = 65_535


class ExcludedFileError(Exception):
    """The file holds no labels, which is not a problem. The message is the status that `check` counts it under."""


@dataclass
class ClassIdMap:
    """Class names by integer id. If `names` is empty, each class is named by its id."""

    names: Mapping[int, str]

    def get_name(self, class_id: float) -> str:
        """Raise ValueError if `class_id` is not a declared id."""
        if not float(class_id).is_integer() or class_id < 0 or (self.names and int(class_id) not in self.names):
            raise ValueError(f"class {class_id:g} is not one of the {len(self.names)} listed")
        if class_id > MAX_CLASS_ID:
            raise ValueError(f"class {class_id:.0f} is over the limit of {MAX_CLASS_ID:,}")
        if not (name := self.names.get(int(class_id), str(int(class_id)))).strip():
            raise ValueError(f"the name of class {class_id:g} is empty in the class list")
        return name

    @cached_property
    def class_list(self) -> ClassList:
        """The names, indexed by class id. An id without a name is named by its digits."""
        last_id = max((class_id for class_id in self.names if class_id <= MAX_CLASS_ID), default=-1)
        names = tuple(self.names.get(class_id) or str(class_id) for class_id in range(last_id + 1))
        return ClassList(names, is_nameless=not self.names)


@dataclass
class DatasetContext:
    """The other files of a dataset, for the formats that depend on them. Paths are absolute, with forward slashes."""

    root: str
    images: Sequence[str]
    json_file_count: int
    interfaces: Mapping[str, Any]  # Label Studio's labelling interfaces, by path
    get_class_id_map: Callable[[str], ClassIdMap]  # for a directory, from data.yaml and the class lists


@dataclass(eq=False)
class LabelFile:
    """A candidate label file. Each view of its content is parsed once, on first use, and may raise FileReadError."""

    path: str
    context: DatasetContext
    has_image: bool  # an image has the same stem
    is_in_label_directory: bool = False  # for .txt files: false where numeric rows are more likely logs or results
    has_keypoints: bool = False  # for .txt files: the values after a YOLO box are keypoints, not polygon vertices

    @property
    def directory(self) -> str:
        return get_directory(self.path)

    def get_class_id_map(self) -> ClassIdMap:
        """Return the class names that data.yaml or a class list declares for this file's directory."""
        return self.context.get_class_id_map(self.directory)

    @cached_property
    def text(self) -> str:
        return read_text(self.path, MAX_DATASET_BYTES)

    @cached_property
    def lines(self) -> list[str]:
        """Stripped lines, including blank ones."""
        return read_lines(self.path)

    @property
    def first_line(self) -> str:
        """The first line that is neither blank nor a `#` comment, or an empty string."""
        return next((line for line in self.lines if line and not line.startswith("#")), "")

    @cached_property
    def xml(self) -> Any:
        """The root element."""
        is_multi_image = not self.has_image and b"<annotations" in read_prefix(self.path)
        return read_xml(self.path, MAX_DATASET_BYTES if is_multi_image else MAX_XML_BYTES)

    @cached_property
    def json(self) -> Any:
        """The document. None if it is invalid, and neither the path nor the content suggests a label file."""
        content = read_bytes(self.path, MAX_DATASET_BYTES)
        try:
            document = json.loads(content)
        except (ValueError, RecursionError) as error:
            if not (self.has_image or self._has_label_path() or re.search(rb'"(annotations|images|shapes)"', content)):
                return None
            cause = f"broken JSON: {error}" if content.strip() else "the file is empty"
            raise FileReadError(self.path, cause) from error
        if not document and find_split_keyword(get_stem(self.path)):
            raise FileReadError(self.path, "it has no labelled image")
        return document

    def _has_label_path(self) -> bool:
        stem = get_stem(self.path)
        parent_name = "" if self.directory == self.context.root else get_basename(self.directory)
        return bool(find_split_keyword(stem)) or has_content_keyword(stem) or has_content_keyword(parent_name)
