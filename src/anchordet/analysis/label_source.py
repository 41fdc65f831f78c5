"""Locate a label in its file, and express a box in that file's convention.

Records keep no source positions, which would cost memory in every run. The few files that a report shows are read
again, and an entry is identified by its numbers.
"""

import os
import re
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from anchordet.analysis.label_entries import LabelEntry, read_label_entries
from anchordet.data.record import Record

MAX_QUOTE_LENGTH = 300
SAMPLED_LABELS = 8  # of an image, to identify its convention
TOLERANCE = 0.05  # pixels; records hold float32
NUMBER_PATTERN = re.compile(r"(?<![\w.])-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")


class BoxConvention(NamedTuple):
    layout: str  # "corners", "xywh" or "centre"
    extent: int | None = None  # the value of the image's width and height; None: coordinates are pixels
    template: str = ""  # for the four values; by default they are listed with the layout's field names
    one_based: bool = False  # VOC's inclusive corners

    def get_scale(self, record: Record) -> NDArray[np.float64]:
        return self.extent / np.array([record.width, record.height] * 2) if self.extent else np.ones(4)

    def convert_box(self, box: Sequence[float], record: Record) -> NDArray[np.float64]:
        start, end = np.array(box[:2], float), np.array(box[2:], float)
        layouts = {
            "corners": (start + self.one_based, end),
            "xywh": (start, end - start),
            "centre": ((start + end) / 2, end - start),
        }
        return np.concatenate(layouts[self.layout]) * self.get_scale(record)

    def format_box(self, box: Sequence[float], record: Record) -> str:
        decimals = 0 if self.one_based else {None: 1, 100: 2, 1: 4}[self.extent]
        values = [f"{value:.{decimals}f}" for value in self.convert_box(box, record)]
        if self.template:
            return self.template.format(*values)
        fields = {"corners": "x1 y1 x2 y2", "xywh": "x y width height", "centre": "cx cy width height"}[self.layout]
        unit = {None: "pixels", 100: "percent", 1: "fractions"}[self.extent]
        return f"{' '.join(values)} ({fields}, in {unit} of the upright image)"


PIXEL_CORNERS = BoxConvention("corners")
CONVENTIONS = {  # by `LabelEntry.format`, the most common first
    "voc": [BoxConvention("corners", template="xmin={} ymin={} xmax={} ymax={}", one_based=True)],
    "cvat": [BoxConvention("corners", template='xtl="{}" ytl="{}" xbr="{}" ybr="{}"')],
    "coco": [BoxConvention("xywh", template='"bbox": [{}, {}, {}, {}]'), PIXEL_CORNERS],
    "huggingface": [BoxConvention("xywh", template="[{}, {}, {}, {}]")],
    "labelme": [BoxConvention("corners", template='"points": [[{}, {}], [{}, {}]]')],
    "label_studio": [
        BoxConvention("xywh", 100, '"x": {}, "y": {}, "width": {}, "height": {}'),
        BoxConvention("corners", 100),
    ],
    "text": [
        BoxConvention("centre", 1),
        BoxConvention("corners", 1),
        PIXEL_CORNERS,
    ],  # YOLO's boxes and polygons, KITTI
    "table": [BoxConvention(layout, extent) for extent in (None, 1, 100) for layout in ("corners", "xywh", "centre")],
}


class LabelSource:
    """Quotes label files. Each file is parsed once."""

    def __init__(self) -> None:
        self._read_entries = cache(read_label_entries)

    def quote_label(self, record: Record, index: int) -> str:
        """Return the location and text of `record.boxes[index]`, or its coordinates if its entry is ambiguous."""
        entries, box = self._get_entries(record), record.boxes[index].tolist()
        matches = [entry for entry in entries if _find_convention(entry, box, record)]
        # A rotated, clipped or rescaled box has other numbers than its entry, but readers keep the file's order.
        if len(entries) == len(record.boxes) and (entries[index] in matches or not matches):
            matches = [entries[index]]
        if len(matches) != 1:
            return self.format_box(record, box)
        text = matches[0].text
        return f"{matches[0].location}: {text if len(text) <= MAX_QUOTE_LENGTH else text[:MAX_QUOTE_LENGTH] + '...'}"

    def format_box(self, record: Record, box: Sequence[float]) -> str:
        """Return `box` in the convention of the image's labels, or of its file if the image has none."""
        entries = self._get_entries(record)
        for entry, label in product(entries[:SAMPLED_LABELS], record.boxes[:SAMPLED_LABELS].tolist()):
            if convention := _find_convention(entry, label, record):
                return convention.format_box(box, record)
        path = _split_source(record.file)[0]
        formats = [entry.format for entry in self._read_entries(path)[:1]]
        format_name = formats[0] if formats else {".xml": "voc", ".txt": "text"}.get(path[-4:].lower())
        # Labels that match no convention use other coordinates, such as those before EXIF rotation.
        convention = PIXEL_CORNERS if entries or not format_name else CONVENTIONS[format_name][0]
        return convention.format_box(box, record)

    def _get_entries(self, record: Record) -> list[LabelEntry]:
        path, image_name = _split_source(record.file)
        entries = self._read_entries(path)
        if not image_name:
            return entries
        exact = [entry for entry in entries if image_name in entry.image_keys]
        pattern = re.compile(rf"(^|[/=]){re.escape(unquote(image_name))}($|[?&])")  # within a URL
        return exact or [entry for entry in entries if any(map(pattern.search, entry.image_keys))]


def _split_source(source: str) -> tuple[str, str]:
    """Split `Record.file`, which is "PATH" or "PATH (IMAGE)". Either part may contain brackets itself."""
    if not os.path.isfile(source):
        for match in re.finditer(r" \(", source):
            if os.path.isfile(source[: match.start()]):
                return source[: match.start()], source[match.end() : -1]
    return source, ""


def _find_convention(entry: LabelEntry, box: Sequence[float], record: Record) -> BoxConvention | None:
    """Return a convention in which all four values of `box` occur among the entry's numbers."""
    numbers = np.array([np.inf, *map(float, NUMBER_PATTERN.findall(entry.text))])
    for convention in CONVENTIONS[entry.format]:
        errors = np.abs(convention.convert_box(box, record)[:, None] - numbers).min(1)
        if (errors <= TOLERANCE * convention.get_scale(record)).all():
            return convention
    return None
