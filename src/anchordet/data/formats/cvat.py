"""CVAT for images 1.1 and CVAT for video 1.1: one XML file for many images or frames."""

import re
from bisect import bisect_left, bisect_right
from functools import cache
from itertools import pairwise
from typing import Any

from anchordet.data.formats.label_file import LabelFile
from anchordet.data.formats.shapes import (
    capture_errors,
    enclose_coordinates,
    enclose_ellipse,
    enclose_points,
    enclose_rotated_box,
    parse_size,
    skip_shape,
)
from anchordet.data.paths import get_stem
from anchordet.data.record import Annotation, Box, ClassList, FileReadError

SUFFIXES = (".xml",)
_FRAME_STEM = re.compile(r"frame_(\d{1,9})", re.IGNORECASE)


def matches_format(file: LabelFile) -> bool:
    return file.xml.tag == "annotations" and any(child.tag in ("image", "meta", "track") for child in file.xml)


def _make_class_list(root: Any) -> ClassList:
    """Return the declared labels, without image tags and the keypoints of skeletons."""
    labels = (label for label in root.iterfind("meta//labels/label") if label.findtext("type") != "tag")
    names = (label.findtext("name") for label in labels if not label.findtext("parent"))
    return ClassList(tuple(dict.fromkeys(filter(None, names))))


def read_annotations(file: LabelFile) -> list[Annotation]:
    class_list = _make_class_list(file.xml)
    if file.xml.find("track") is not None:
        return _read_video(file, class_list)
    annotations = []
    for image in file.xml.iterfind("image"):
        annotation = Annotation(
            file.path,
            image.get("name", ""),
            parse_size(image.get("width"), image.get("height")),
            is_multi_image=True,
            subset=image.get("subset", ""),
            class_list=class_list,
        )
        for shape in image:
            if shape.tag != "tag":
                _add_shape(annotation, shape.get("label"), shape)
        annotations.append(annotation)
    return annotations


def _read_video(file: LabelFile, class_list: ClassList) -> list[Annotation]:
    """Return an annotation for each frame that has a shape or an image."""
    path, root = file.path, file.xml
    if len(root.findall("meta/project/tasks/task")) > 1:
        raise FileReadError(path, "the frames of several tasks share their names; export it as 'CVAT for images 1.1'")
    images = [image for image in file.context.images if image.startswith(f"{file.directory}/")] or file.context.images
    stems = {int(match[1]): stem for stem in map(get_stem, images) if (match := _FRAME_STEM.fullmatch(stem))}
    if not stems:
        cause = "there are no images such as frame_000000.png; export with 'Save images', or as 'CVAT for images 1.1'"
        raise FileReadError(path, f"this is CVAT for video, but {cause}")
    size = parse_size(root.findtext("meta//original_size/width"), root.findtext("meta//original_size/height"))
    subset = root.findtext("meta//subset") or ""

    @cache
    def get_annotation(frame: int) -> Annotation:
        stem = stems.get(frame, f"frame_{frame:06}")
        return Annotation(path, stem, size, is_multi_image=True, subset=subset, class_list=class_list)

    try:
        start = int(root.findtext("meta//start_frame") or 0)
        stop = int(root.findtext("meta//stop_frame") or max(stems))
        step = re.search(r"step\s*=\s*([1-9]\d*)", root.findtext("meta//frame_filter") or "")
        # The annotated range. A frame in it that has an image and no shape is background.
        frame_range = range(start, stop + 1, int(step[1]) if step else 1)
        frames = sorted(frame for frame in stems if frame in frame_range)
        tracks = [
            (track.get("label"), {int(shape.get("frame", "")): shape for shape in track if shape.tag != "attribute"})
            for track in root.iterfind("track")
        ]
    except ValueError as error:
        raise FileReadError(path, f"a frame number is not an integer: {error}") from error
    visible_frames = set()
    for label, shapes in tracks:
        boxes = {frame: _add_shape(get_annotation(frame), label, shape) for frame, shape in sorted(shapes.items())}
        visible_frames |= {frame for frame, shape in shapes.items() if shape.get("outside") != "1"}
        # CVAT's exports list every frame of a track. Files of keyframes only are interpolated as CVAT does.
        for (first, first_box), (last, last_box) in pairwise(boxes.items()):
            for frame in frames[bisect_right(frames, first) : bisect_left(frames, last)] if first_box else ():
                with capture_errors(get_annotation(frame)):
                    fraction = (frame - first) / (last - first)
                    end_box = last_box or _parse_box(shapes[last])
                    get_annotation(frame).add_object(label, _interpolate_box(first_box, end_box, fraction))
    return [get_annotation(frame) for frame in sorted({*frames, *visible_frames})]


def _interpolate_box(first: Any, last: Any, fraction: float) -> Box:
    x1, y1, x2, y2 = (start + fraction * (end - start) for start, end in zip(first, last, strict=True))
    return x1, y1, x2, y2


def _add_shape(annotation: Annotation, label: str | None, shape: Any) -> Box | None:
    """Add the bounding box of `shape` to `annotation`. Return it, or None if the shape is skipped or invalid."""
    with capture_errors(annotation, f"line {shape.sourceline}: "):
        if shape.get("outside") == "1":
            return None
        if box := _parse_box(shape):
            annotation.add_object(label, box)
            return box
        skip_shape(annotation, shape.tag)
    return None


def _parse_box(shape: Any) -> Box | None:
    def parse_numbers(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    rotation = float(shape.get("rotation") or 0)
    if shape.tag == "box":
        return enclose_rotated_box(
            enclose_coordinates(parse_numbers("xtl", "xbr"), parse_numbers("ytl", "ybr")), rotation
        )
    if shape.tag == "polygon":
        return enclose_points([point.split(",") for point in shape.attrib["points"].split(";")])
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = parse_numbers("cx", "cy", "rx", "ry")
        return enclose_ellipse(x, y, radius_x, radius_y, rotation)
    if shape.tag == "mask":
        left, top, width, height = parse_numbers("left", "top", "width", "height")
        return left, top, left + width, top + height
    if shape.tag == "cuboid":
        return enclose_coordinates(
            *(parse_numbers(*(key for key in shape.attrib if key.startswith(axis))) for axis in "xy")
        )
    return None
