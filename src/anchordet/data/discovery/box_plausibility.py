"""Detect boxes that were written in another convention than their format defines. One check serves all formats.

A single box seldom shows this, so the check takes all the boxes of a label file, or of a directory of label files.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from anchordet.data.discovery.box_alignment import MAX_IMAGES, is_alternative_better_aligned
from anchordet.data.record import Annotation

PIXEL_TOLERANCE = 1.5
OVERHANG_FRACTION = 0.1  # of a box's own side; a box that passes the image's edge by more is invalid
FIT_FRACTION = 0.02  # the same, for a convention that is proposed as the cause
MIN_DISTINCT_BOXES = 10  # for evidence from the distribution of the boxes, when none is invalid
_DESCRIPTIONS = {
    "xyxy": "x1, y1, x2, y2",
    "xywh": "left, top, width, height",
    "cxcywh": "centre x, centre y, width, height",
}
_CAUSES = {
    "xyxy": "are likely corners",
    "xywh": "likely start with their top left corner, then give their size",
    "cxcywh": "likely start with their centre, then give their size",
}


def convert_to_corners(values: NDArray, box_format: str) -> NDArray:
    """Return (N, 4) `values` in `box_format` as x1, y1, x2, y2. A negative size gives swapped corners."""
    first, second = values[:, :2], values[:, 2:]
    if box_format == "xywh":
        return np.hstack([first, first + second])
    return np.hstack([first - second / 2, first + second / 2]) if box_format == "cxcywh" else values


def apply_box_format(annotation: Annotation, box_format: str | None) -> Annotation:
    """Return a copy of `annotation` whose `raw_boxes` are read as `box_format`."""
    if box_format is None or box_format == annotation.box_format or not annotation.raw_boxes:
        return annotation
    corners = convert_to_corners(np.array(list(annotation.raw_boxes.values())), box_format)
    boxes = list(annotation.boxes)
    for index, (x1, y1, x2, y2) in zip(annotation.raw_boxes, corners.tolist(), strict=True):
        boxes[index] = (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))
    return replace(annotation, boxes=boxes, box_format=box_format)


def diagnose_boxes(
    annotations: Sequence[Annotation], sizes: Sequence[tuple[int, int]], box_format: str | None = None
) -> str | None:
    """Return the likely cause and its remedy if the boxes are implausible, else None.

    `sizes` are the (width, height) that each annotation's coordinates refer to. `box_format` is `data.box_format`;
    naming the file's own convention there turns the check off.
    """
    own_format = next((annotation.box_format for annotation in annotations if annotation.raw_boxes), None)
    box_lists = [list(annotation.raw_boxes.values()) if own_format else annotation.boxes for annotation in annotations]
    counts = list(map(len, box_lists))
    if not sum(counts) or box_format == (own_format or "xyxy"):
        return None
    image_sizes = np.repeat(np.array(sizes, float), counts, axis=0)
    is_normalised = np.repeat([annotation.is_normalised for annotation in annotations], counts)
    values = np.array([box for boxes in box_lists for box in boxes], float)
    values[is_normalised] *= np.tile(image_sizes, 2)[is_normalised]
    is_finite = np.isfinite(values).all(1)  # other boxes are reported with their image
    if not is_finite.any():
        return None
    values, image_sizes = values[is_finite], image_sizes[is_finite]
    current = (own_format and box_format) or own_format or "xyxy"
    alternatives = [name for name in _DESCRIPTIONS if name != current] if own_format else []
    cause = None if is_normalised.any() else _diagnose_units(values, image_sizes, current)
    if cause := cause or _diagnose_convention(values, image_sizes, current, alternatives):
        return f"{cause}. {_format_opt_out(own_format or 'xyxy')}"
    return None


def diagnose_alignment(
    annotations: Sequence[Annotation], sizes: Sequence[tuple[int, int]], images: Sequence[str]
) -> str | None:
    """Return the cause and its remedy if `images` show that centres and top left corners were confused."""
    items = [item for item in zip(annotations, sizes, images, strict=True) if item[0].raw_boxes]
    if not items or (own_format := items[0][0].box_format) == "xyxy":
        return None
    alternative = "xywh" if own_format == "cxcywh" else "cxcywh"
    samples = []
    misfit_count = box_count = 0
    for annotation, size, image in items[:: max(len(items) // MAX_IMAGES, 1)]:
        values = np.array(list(annotation.raw_boxes.values())) / (1 if annotation.is_normalised else size * 2)
        current_boxes, alternative_boxes = (convert_to_corners(values, name) for name in (own_format, alternative))
        misfit_count += int(_find_overhangs(alternative_boxes * (size * 2), np.array(size), OVERHANG_FRACTION).sum())
        box_count += len(values)
        samples.append((image, current_boxes, alternative_boxes))
    # Most correct datasets have boxes at an edge, which exclude the alternative without decoding any image.
    if box_count < MIN_DISTINCT_BOXES or misfit_count > 0.02 * box_count or not is_alternative_better_aligned(samples):
        return None
    return (
        f"the boxes {_CAUSES[alternative]}: they enclose objects only when read that way. "
        f"Read them with {_format_setting(alternative)}. {_format_opt_out(own_format)}"
    )


def _format_setting(box_format: str) -> str:
    return f"data.box_format={box_format} ({_DESCRIPTIONS[box_format]})"


def _format_opt_out(own_format: str) -> str:
    return f"If they are right as {_DESCRIPTIONS[own_format]}, set data.box_format={own_format}"


def _diagnose_units(values: NDArray, image_sizes: NDArray, box_format: str) -> str | None:
    if values.max() <= 1.01 and (values % 1).any() and image_sizes.min() > 8:
        return "the boxes lie within one pixel, so they are likely fractions of the image, not pixels"
    max_corner = convert_to_corners(values, box_format)[:, 2:].max(0)
    has_enough_boxes = len(np.unique(values, axis=0)) >= MIN_DISTINCT_BOXES
    if (
        has_enough_boxes
        and (np.median(image_sizes, axis=0) >= 150).all()
        and ((max_corner > 70) & (max_corner <= 100.5)).all()
    ):
        return "no box reaches past 100 on either axis, so they are likely percentages of the image, not pixels"
    return None


def _diagnose_convention(values: NDArray, image_sizes: NDArray, box_format: str, alternatives: list[str]) -> str | None:
    box_count = len(values)
    corners = convert_to_corners(values, box_format)
    overhangs = _find_overhangs(corners, image_sizes, OVERHANG_FRACTION)
    invalid_count = int((overhangs | _find_swapped(corners)).sum())

    def is_consistent(candidate: NDArray) -> bool:
        misfits = _find_overhangs(candidate, image_sizes, FIT_FRACTION) | _find_swapped(candidate)
        return bool(misfits.sum() <= min(0.02 * box_count, invalid_count / 10))

    evidence = f"{invalid_count:,} of {box_count:,} pass their image's edge or have a negative size"
    if invalid_count >= max(2, box_count / 10) or invalid_count >= max(3, box_count / 100):
        if fitting := [name for name in alternatives if is_consistent(convert_to_corners(values, name))]:
            remedy = " or ".join(map(_format_setting, fitting))
            return f"the boxes {_CAUSES[fitting[0]]}: {evidence}. Read them with {remedy}"
        if invalid_count >= box_count / 10 and is_consistent(corners[:, [1, 0, 3, 2]]):
            return f"x and y are likely swapped, or the images were rotated after labelling: {evidence}"
    if "xyxy" in alternatives and _is_size_tied_to_position(values, image_sizes):
        remedy = _format_setting("xyxy")
        return f"the boxes {_CAUSES['xyxy']}: each one's size grows with its position. Read them with {remedy}"
    if overhangs.sum() >= max(5, box_count / 2):
        return f"the boxes are likely for images of another size, or in other units: {evidence}"
    return None


def _find_overhangs(corners: NDArray, image_sizes: NDArray, fraction: float) -> NDArray[np.bool_]:
    low, high = np.minimum(corners[:, :2], corners[:, 2:]), np.maximum(corners[:, :2], corners[:, 2:])
    return (np.maximum(-low, high - image_sizes) > np.maximum(PIXEL_TOLERANCE, fraction * (high - low))).any(1)


def _find_swapped(corners: NDArray) -> NDArray[np.bool_]:
    return (corners[:, 2:] < corners[:, :2]).any(1)


def _is_size_tied_to_position(values: NDArray, image_sizes: NDArray) -> bool:
    """Whether the last two numbers follow the first two with a slope near 1, as the second corner of a box does."""
    if len(np.unique(values, axis=0)) < MIN_DISTINCT_BOXES or not (values[:, 2:] > values[:, :2]).all():
        return False
    first, second = values[:, :2] / image_sizes, values[:, 2:] / image_sizes
    return bool(((second - first).std(0) < first.std(0) / 2).all() and (first.std(0) > 0.01).all())
