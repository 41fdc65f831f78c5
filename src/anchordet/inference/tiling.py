"""Detect in an image that is too large for one forward pass, by running overlapping tiles and merging their boxes."""

from collections.abc import Callable
from itertools import product
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchordet.data.transforms.resizing import MAX_BATCH_PIXELS, Shape
from anchordet.inference.filtering import compute_keep_mask
from anchordet.inference.overflow import Columns, sort_detections, stack_detections
from anchordet.inference.prediction import RawOutput
from anchordet.metrics.box_pairs import find_overlapping_pairs

TILE_SIZE = 1280  # pixels along a side, without the margins
TILE_ALIGNMENT = 32  # the coarsest stride, so that a tile's feature grid matches the whole image's
SEAM_TOLERANCE = 16  # pixels by which two tiles may disagree on an object's centre
SAME_OBJECT_IOU = 0.5  # between the boxes of two tiles


class _Span(NamedTuple):
    """A tile along one axis. Its input is `start:end`, and it keeps the boxes centred in `core_start:core_end`."""

    start: int
    core_start: int
    core_end: int
    end: int


def detect_in_tiles(
    run: Callable[[Any], RawOutput], pixels: Any, max_object_size: int | None, max_shape: Shape | None = None
) -> RawOutput:
    """Return the equivalent of `run(pixels)`, in bounded memory. `pixels` is an (N, height, width, 3) array or tensor.

    An object of up to `max_object_size` pixels lies entirely in the tile that keeps its box. None disables tiling.
    `max_shape` limits a tile, for a static graph; tiles then overlap by at most half of it.
    """
    image_count, height, width, _ = pixels.shape
    is_too_large = max_shape is not None and (height > max_shape[0] or width > max_shape[1])
    if max_object_size is None or (image_count * height * width <= MAX_BATCH_PIXELS and not is_too_large):
        return run(pixels)
    images = (pixels[index : index + 1] for index in range(image_count))
    if height * width <= MAX_BATCH_PIXELS and not is_too_large:
        return stack_detections([[column[0] for column in run(image)] for image in images])
    max_height, max_width = max_shape or (None, None)
    spans = _compute_spans(width, max_object_size, max_width), _compute_spans(height, max_object_size, max_height)
    return stack_detections([_detect_tiled_image(run, image, *spans) for image in images])


def get_max_tile_shape(shape: Shape, max_object_size: int | None) -> Shape:
    """Return the largest (height, width) that `detect_in_tiles` passes to `run` for an image of `shape`."""
    if max_object_size is None or shape[0] * shape[1] <= MAX_BATCH_PIXELS:
        return shape
    height, width = (max(span.end - span.start for span in _compute_spans(side, max_object_size)) for side in shape)
    return height, width


def _compute_spans(length: int, max_object_size: int, max_length: int | None = None) -> list[_Span]:
    margin = TILE_ALIGNMENT * ceil(max_object_size / 2 / TILE_ALIGNMENT) + TILE_ALIGNMENT
    step = TILE_ALIGNMENT * ceil(length / ceil(length / TILE_SIZE) / TILE_ALIGNMENT)
    if max_length is not None:
        margin = min(margin, max_length // 4)
        step = length if length <= max_length else max_length - 2 * margin
    return [
        _Span(max(0, start - margin), start, start + step, min(length, start + step + margin))
        for start in range(0, length, step)
    ]


def _detect_tiled_image(
    run: Callable[[Any], RawOutput], image: Any, x_spans: list[_Span], y_spans: list[_Span]
) -> Columns:
    _, height, width, _ = image.shape
    tile_outputs = []
    for tile_index, (x, y) in enumerate(product(x_spans, y_spans)):
        boxes, scores, labels = (column[0] for column in run(image[:, y.start : y.end, x.start : x.end]))
        boxes = boxes * ([x.end - x.start, y.end - y.start] * 2) + [x.start, y.start] * 2
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        # Negative outside the tile's core. Only a box near a seam can have a duplicate; the others get the index -1.
        seam_distances = np.minimum(centres - [x.core_start, y.core_start], [x.core_end, y.core_end] - centres).min(1)
        tile_indices = np.where(seam_distances < SEAM_TOLERANCE, tile_index, -1)
        tile_outputs.append((boxes, scores * (seam_distances > -SEAM_TOLERANCE), labels, tile_indices))
    boxes, scores, labels, tile_indices = map(np.concatenate, zip(*tile_outputs, strict=True))
    scores[_find_seam_duplicates(boxes, scores, labels, tile_indices)] = 0
    return sort_detections((boxes / ([width, height] * 2), scores, labels))


def _find_seam_duplicates(boxes: NDArray, scores: NDArray, labels: NDArray, tile_indices: NDArray) -> NDArray:
    """Return the indices of the boxes that another tile detected with a higher score."""
    indices = np.flatnonzero((tile_indices >= 0) & (scores > 0))
    indices = indices[np.argsort(-scores[indices], kind="stable")]
    pairs = find_overlapping_pairs(boxes[indices], SAME_OBJECT_IOU)[0]
    better, worse = indices[pairs].T
    is_duplicate = (labels[better] == labels[worse]) & (tile_indices[better] != tile_indices[worse])
    return indices[~compute_keep_mask(pairs[is_duplicate], len(indices))]
