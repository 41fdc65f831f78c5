"""Detect at every level of an image pyramid, in tiles, with no limit on the number of boxes."""

from typing import Any, NamedTuple

import numpy as np

from anchordet.data.transforms.image_pyramid import downscale_images
from anchordet.data.transforms.resizing import Shape
from anchordet.inference.overflow import Columns, add_overflow, convert_to_array, sort_detections, stack_detections
from anchordet.inference.prediction import RawOutput
from anchordet.inference.runtimes.engine import Engine
from anchordet.inference.tiling import detect_in_tiles
from anchordet.metrics.iou import compute_area, compute_intersection, compute_iou

MIN_SCORE = 0.1  # evaluation uses the network's top `keep` boxes, and all others with at least this score
# A box's longer side at the finer of two adjacent levels, in multiples of the training crop size.
MIN_COARSE_SIDE = 0.75  # the coarse level's shorter boxes are dropped
MIN_FRAGMENT_SIDE = 0.4  # a shorter box inside a coarse box is a separate object
SAME_OBJECT_IOU = 0.5
FRAGMENT_OVERLAP = 0.8  # the minimum fraction of a fragment's area inside the coarse box
MIN_COARSE_SCORE_RATIO = 0.6  # a coarse box suppresses a fragment if it has this fraction of the fragment's score


class PyramidDetector(NamedTuple):
    """Multi-scale detection on resized images, shared by validation and `Detector`."""

    engine: Engine
    min_score: float = MIN_SCORE

    def detect_objects(self, pixels: Any, max_shape: Shape | None = None) -> RawOutput:
        """Detect in `pixels`, an (N, height, width, 3) array or tensor. No engine input exceeds `max_shape`."""
        crop_config = self.engine.config.get("windows") or {}
        crop_size = crop_config.get("size")
        output = detect_in_tiles(self._run_engine, pixels, crop_size, max_shape)
        scales = crop_config.get("coarse_scales") or ()
        for finer_scale, scale in zip((1.0, *scales), scales, strict=False):
            coarse_pixels = downscale_images(convert_to_array(pixels), scale, self.engine.resize.stride)
            coarse_output = detect_in_tiles(self._run_engine, coarse_pixels, crop_size, max_shape)
            extent = np.array([pixels.shape[2], pixels.shape[1]]) * finer_scale / crop_size
            images = zip(zip(*output, strict=True), zip(*coarse_output, strict=True), strict=True)
            output = stack_detections([merge_levels(fine, coarse, extent) for fine, coarse in images])
        return output

    def _run_engine(self, pixels: Any) -> RawOutput:
        settings = {} if self.engine.max_detections else self.engine.postprocessor_config
        return add_overflow(self.engine.run(pixels), settings, self.min_score)


def merge_levels(fine: Columns, coarse: Columns, extent: np.ndarray) -> Columns:
    """Merge one image's detections from two levels. `extent` is the fine level's (width, height) / crop size."""
    boxes, scores, labels = (np.concatenate(pair) for pair in zip(fine, coarse, strict=True))
    sides = ((boxes[:, 2:] - boxes[:, :2]) * extent).max(1)
    is_coarse = np.arange(len(scores)) >= len(fine[1])
    scores[is_coarse & (sides < MIN_COARSE_SIDE)] = 0
    fine_indices = np.flatnonzero(~is_coarse & (sides >= MIN_FRAGMENT_SIDE) & (scores > 0))
    for index in np.flatnonzero(is_coarse & (scores > 0)):
        candidates = fine_indices[(labels[fine_indices] == labels[index]) & (scores[fine_indices] > 0)]
        fine_boxes, fine_scores = boxes[candidates], scores[candidates]
        is_same = compute_iou(boxes[index], fine_boxes) > SAME_OBJECT_IOU
        is_inside = compute_intersection(boxes[index], fine_boxes) > FRAGMENT_OVERLAP * compute_area(fine_boxes)
        # The fine level detects only fragments of an object that is longer than a crop.
        is_fragment = is_inside & (sides[index] > 1) & (scores[index] >= MIN_COARSE_SCORE_RATIO * fine_scores)
        is_better = is_same & ~is_fragment & (fine_scores >= scores[index])
        scores[index if is_better.any() else candidates[is_same | is_fragment]] = 0
    return sort_detections((boxes, scores, labels))
