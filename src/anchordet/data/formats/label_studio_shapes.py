"""The bounding box of each type of Label Studio region. Coordinates are percentages of the image."""

import base64
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from anchordet.data.formats.shapes import (
    enclose_coordinates,
    enclose_ellipse,
    enclose_points,
    enclose_rotated_box,
    parse_size,
    skip_shape,
)
from anchordet.data.images.decoding import MAX_PIXELS
from anchordet.data.record import Annotation, Box

_GEOMETRY_KEYS = {"x", "points", "vertices", "imageDataURL", "rle"}
_BEZIER_SAMPLES = 65
_DEFAULT_HANDLE_FRACTION = 0.3  # of the chord; where Label Studio's editor puts the handle of a non-Bezier vertex


def is_region(result: dict[str, Any]) -> bool:
    """Return False for a `result` that describes the whole image, such as a choice or a text."""
    has_labels = any(key.endswith("labels") for key in result)
    return not _GEOMETRY_KEYS.isdisjoint(result) or (has_labels and "original_width" in result)


def add_region(annotation: Annotation, region: dict[str, Any]) -> None:
    """Add the normalised bounding box of `region` to `annotation`. Raise ValueError for an unsupported region."""
    if "rle" in region:
        raise ValueError("brush masks are not read from this format; export the project as BRUSH_TO_COCO")
    if _GEOMETRY_KEYS.isdisjoint(region):
        raise ValueError(f"a region of type '{region.get('type', 'unknown')}' has no shape that anchordet reads")
    if "x" in region and "height" not in region and "radiusX" not in region:
        return skip_shape(annotation, "keypoint")
    if "vertices" in region and not region.get("closed", True):
        return skip_shape(annotation, "open vector")
    labels = next((value for key, value in region.items() if key.endswith("labels")), None)
    labels = region.get("choices") or [region.get("from_name")] if labels is None else labels
    if len(labels) != 1:
        raise ValueError(f"a region needs one label, but has {labels}")
    box = _get_bitmask_box(region["imageDataURL"]) if "imageDataURL" in region else _get_shape_box(region)
    if box is None:
        return skip_shape(annotation, "empty bitmask")
    annotation.is_normalised = True
    annotation.add_object(labels[0], box)


def _get_shape_box(region: dict[str, Any]) -> Box:
    """Return the normalised box. The original size is needed only to rotate with the correct aspect ratio."""
    size = parse_size(region.get("original_width"), region.get("original_height"))
    if size is None and region.get("rotation"):
        raise ValueError("a rotated box needs 'original_width' and 'original_height'")
    width, height = size or (1, 1)
    x1, y1, x2, y2 = _get_pixel_box(region, width / 100, height / 100)
    return x1 / width, y1 / height, x2 / width, y2 / height


def _get_pixel_box(region: dict[str, Any], x_scale: float, y_scale: float) -> Box:
    if "points" in region or "vertices" in region:
        points = region["points"] if "points" in region else _sample_vector(region["vertices"])
        return enclose_points([(x * x_scale, y * y_scale) for x, y in points])
    x, y = float(region["x"]) * x_scale, float(region["y"]) * y_scale
    rotation = float(region.get("rotation") or 0)
    if "radiusX" in region:
        return enclose_ellipse(x, y, region["radiusX"] * x_scale, region["radiusY"] * y_scale, rotation)
    box = enclose_coordinates([x, x + float(region["width"]) * x_scale], [y, y + float(region["height"]) * y_scale])
    return enclose_rotated_box(box, rotation, pivot=(x, y))


def _sample_vector(vertices: list[dict[str, Any]]) -> list[list[float]]:
    """Return (x, y) points along a closed path, as Label Studio's editor draws it.

    Each segment ends at a vertex and starts at its `prevPointId`, or else at the previous list item. A Bezier vertex
    has the incoming handle `controlPoint1` and the outgoing handle `controlPoint2`.
    """

    def parse_point(point: dict[str, Any]) -> NDArray:
        return np.array([float(point["x"]), float(point["y"])])

    def get_handle(vertex: dict[str, Any], key: str, neighbour: dict[str, Any]) -> NDArray:
        if vertex.get("isBezier") and vertex.get(key):
            return parse_point(vertex[key])
        return parse_point(vertex) + _DEFAULT_HANDLE_FRACTION * (parse_point(neighbour) - parse_point(vertex))

    t = np.linspace(0, 1, _BEZIER_SAMPLES)[:, None]
    weights = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    vertices_by_id = {vertex["id"]: vertex for vertex in vertices if vertex.get("id")}
    points = [parse_point(vertex).tolist() for vertex in vertices]
    for index, end in enumerate(vertices):
        start = vertices_by_id.get(end.get("prevPointId"), vertices[index - 1])
        if start.get("isBezier") or end.get("isBezier"):
            handles = get_handle(start, "controlPoint2", end), get_handle(end, "controlPoint1", start)
            points += (weights @ np.array([parse_point(start), *handles, parse_point(end)])).tolist()
    return points


def _get_bitmask_box(data_url: str) -> Box | None:
    """Return the normalised bounding box of the opaque pixels of a base64 PNG, or None if it has none."""
    try:
        mask = Image.open(BytesIO(base64.b64decode(data_url.rpartition(",")[2] + "==")), formats=["PNG"])
        if mask.width * mask.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        bounds = (mask.convert("RGBA").getchannel("A") if mask.has_transparency_data else mask).getbbox()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError("a bitmask's 'imageDataURL' is not a readable PNG; export the project again") from error
    if bounds is None:
        return None
    return bounds[0] / mask.width, bounds[1] / mask.height, bounds[2] / mask.width, bounds[3] / mask.height
