"""Filter a network's detections by score, class, overlap and count."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchordet.inference.prediction import Prediction
from anchordet.metrics.box_pairs import find_overlapping_pairs
from anchordet.system.errors import UserError, make_choice_error

Threshold = float | Mapping[str, float] | None
SAME_OBJECT_IOU = 0.7  # two boxes of different classes with a higher IoU describe one object


class DetectionFilter:
    def __init__(
        self,
        model_classes: Sequence[str],
        model_threshold: float,
        model_iou: float,
        threshold: Threshold = None,
        classes: Collection[str] | None = None,
        iou: float | None = None,
        agnostic_nms: bool | None = None,
        max_detections: int | None = None,
        overlapping_classes: Collection[Sequence[str]] | None = None,
    ) -> None:
        """Validate the options of `Detector.predict` against the model's classes, score threshold and NMS threshold.

        `overlapping_classes` are the pairs of class names that share boxes in the training labels.
        """
        class_thresholds, threshold = (threshold, None) if isinstance(threshold, Mapping) else ({}, threshold)
        classes = model_classes if classes is None else [classes] if isinstance(classes, str) else list(classes)
        for name in (name for name in (*class_thresholds, *classes) if name not in model_classes):
            raise make_choice_error("class", str(name), model_classes)
        self.default_threshold = model_threshold if threshold is None else _validate_fraction("threshold", threshold)
        self.thresholds = np.array(
            [
                _validate_fraction("threshold", class_thresholds.get(name, self.default_threshold))
                if name in classes
                else np.inf
                for name in model_classes
            ],
            np.float32,  # the dtype of the scores, so that a score passes an equal threshold
        )
        if iou is not None and _validate_fraction("iou", iou) > model_iou:
            raise UserError(f"iou can be at most {model_iou}, the threshold of the model's own NMS, not {iou}.")
        if agnostic_nms not in (None, True, False):
            raise UserError(f"agnostic_nms must be True, False or None, not {agnostic_nms!r}.")
        is_integer = isinstance(max_detections, Integral) and not isinstance(max_detections, bool)
        if max_detections is not None and not (is_integer and max_detections > 0):
            raise UserError(f"max_detections must be a positive integer or None, not {max_detections!r}.")
        self.max_detections = max_detections

        self.overlapping_class_ids = [
            (model_classes.index(first), model_classes.index(second))
            for first, second in overlapping_classes or ()
            if first in model_classes and second in model_classes
        ]
        # For each pair of class ids, the IoU above which the lower score is suppressed.
        cross_class_iou = {None: SAME_OBJECT_IOU, True: model_iou if iou is None else iou, False: np.inf}[agnostic_nms]
        self.iou_limits = np.full((len(model_classes), len(model_classes)), float(cross_class_iou))
        for first, second in () if agnostic_nms else self.overlapping_class_ids:
            self.iou_limits[first, second] = self.iou_limits[second, first] = np.inf
        np.fill_diagonal(self.iou_limits, np.inf if iou is None else iou)

    def __call__(self, prediction: Prediction, threshold_factor: float = 1.0) -> Prediction:
        """Keep the detections with a score of at least `threshold_factor` times their class's threshold.

        NMS runs before the class filter, so an object of an excluded class is not reported as its second-best class.
        """
        thresholds = threshold_factor * self.thresholds
        prediction = suppress_overlaps(prediction[prediction.scores >= thresholds.min()], self.iou_limits)
        return prediction[np.flatnonzero(prediction.scores >= thresholds[prediction.class_ids])[: self.max_detections]]


def suppress_overlaps(prediction: Prediction, iou_limits: NDArray[np.float64]) -> Prediction:
    """Apply greedy NMS to `prediction`, which is in descending score order. `iou_limits` is (classes, classes)."""
    if len(prediction) < 2 or (min_limit := iou_limits.min()) >= 1:
        return prediction
    pairs, ious = find_overlapping_pairs(prediction.boxes, min_limit)
    is_conflict = ious > iou_limits[tuple(prediction.class_ids[pairs].T)]
    return prediction[compute_keep_mask(pairs[is_conflict], len(prediction))]


def compute_keep_mask(pairs: NDArray[np.int64], box_count: int) -> NDArray[np.bool_]:
    """Return greedy NMS's (`box_count`,) mask. `pairs` is (P, 2): the ranks of conflicting boxes, the better first."""
    is_kept = [True] * box_count
    for better, worse in pairs[np.argsort(pairs[:, 0])].tolist():
        if is_kept[better]:
            is_kept[worse] = False
    return np.array(is_kept, bool)


def _validate_fraction(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise UserError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)
