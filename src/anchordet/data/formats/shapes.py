"""Axis-aligned bounding boxes of shapes, and the other helpers that format modules share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import cos, hypot, isfinite, radians, sin
from typing import Any

from anchordet.data.record import Annotation, Box


def enclose_coordinates(xs: Sequence[float], ys: Sequence[float]) -> Box:
    """Return the bounding box of the points (`xs`, `ys`). Raise ValueError if there is none."""
    if not xs or len(xs) != len(ys):
        raise ValueError("a shape needs points, each with an x and a y")
    if not isfinite(sum(xs) + sum(ys)):
        raise ValueError("a box has a coordinate that is not a finite number")
    return min(xs), min(ys), max(xs), max(ys)


def enclose_points(points: Sequence[Sequence[Any]]) -> Box:
    return enclose_coordinates([float(point[0]) for point in points], [float(point[1]) for point in points])


def enclose_rotated_box(box: Box, degrees: float, pivot: tuple[float, float] | None = None) -> Box:
    """Return the bounding box of `box` rotated clockwise about `pivot`, which defaults to its centre."""
    if not degrees:
        return box
    x1, y1, x2, y2 = box
    pivot_x, pivot_y = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cosine, sine = cos(radians(degrees)), sin(radians(degrees))
    corners = [(x - pivot_x, y - pivot_y) for x in (x1, x2) for y in (y1, y2)]
    return enclose_coordinates(
        [pivot_x + x * cosine - y * sine for x, y in corners], [pivot_y + x * sine + y * cosine for x, y in corners]
    )


def enclose_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Box:
    """Return the bounding box of the ellipse with centre (`x`, `y`), rotated by `degrees`."""
    cosine, sine = cos(radians(degrees)), sin(radians(degrees))
    half_width, half_height = hypot(radius_x * cosine, radius_y * sine), hypot(radius_x * sine, radius_y * cosine)
    return x - half_width, y - half_height, x + half_width, y + half_height


def parse_xywh(values: Sequence[Any]) -> tuple[Box, Box]:
    """Return the corners of a `bbox` of left, top, width and height, and its `values` as floats."""
    if len(values) != 4:
        raise ValueError(f"a 'bbox' needs four numbers, but is {values}")
    x, y, width, height = map(float, values)
    return enclose_coordinates([x, x + width], [y, y + height]), (x, y, width, height)


def parse_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Return (width, height), or None if either is missing, invalid or not positive."""
    try:
        size = round(float(width)), round(float(height))
    except (TypeError, ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None


def skip_shape(annotation: Annotation, shape: str) -> None:
    annotation.note = f"a shape of the kind '{shape}' encloses no area, and is left out"


@contextmanager
def capture_errors(annotation: Annotation, prefix: str = "") -> Iterator[None]:
    """Store the first parse error in `annotation.error`, after `prefix`, so that other images are still read."""
    try:
        yield
    except KeyError as error:
        annotation.error = annotation.error or f"{prefix}the field {error} is missing"
    except (ValueError, OverflowError) as error:
        annotation.error = annotation.error or f"{prefix}{error}"
    except (TypeError, AttributeError, IndexError) as error:
        annotation.error = annotation.error or f"{prefix}a field is of the wrong type: {error}"
