"""How well a model agrees with the labels, which bounds how far its label issues can be trusted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchordet.metrics.table import BoxTable
from anchordet.metrics.voc import match_detections

MIN_F1_BY_LEVEL = {"high": 0.8, "moderate": 0.5, "low": 0.0}
MIN_HELD_OUT_OBJECTS = 10  # with fewer, all images are scored


def measure_reliability(
    detections: BoxTable,
    targets: BoxTable,
    classes: Sequence[str],
    threshold: float,
    image_count: int,
    is_trained: NDArray[np.bool_] | None,
) -> dict[str, Any]:
    """Return precision, recall and F1 at `threshold`, overall and by class, and the level that the F1 implies.

    `trained` marks the training images, which are excluded if the others have enough objects; None if unknown.
    Targets whose label is not an index of `classes` are ignored.
    """
    targets = targets[targets.label < len(classes)]
    is_scored = np.ones(image_count, bool)
    if is_trained is not None and (~is_trained[targets.image] & ~targets.difficult).sum() >= MIN_HELD_OUT_OBJECTS:
        is_scored = ~is_trained
    detections = detections[is_scored[detections.image] & (detections.score >= threshold)]
    matches = match_detections(detections, targets[is_scored[targets.image]], len(classes))
    true_positives, false_positives = (
        np.bincount(detections.label[mask], minlength=len(classes))
        for mask in (matches.is_true_positive, matches.is_false_positive)
    )
    counts = np.stack([true_positives, false_positives, matches.target_counts], 1)
    overall = _compute_scores(*counts.sum(0).tolist())
    level = next(level for level, min_f1 in MIN_F1_BY_LEVEL.items() if overall["f1"] >= min_f1)
    trained_count = None if is_trained is None else int((is_scored & is_trained).sum())
    return overall | {
        "level": "moderate" if level == "high" and trained_count != 0 else level,  # memorised labels prove little
        "images": int(is_scored.sum()),
        "trained_on": trained_count,
        "classes": {
            name: _compute_scores(*class_counts) for name, class_counts in zip(classes, counts.tolist(), strict=True)
        },
    }


def _compute_scores(true_positives: int, false_positives: int, object_count: int) -> dict[str, Any]:
    """Precision is None without detections, and recall is None without objects."""
    detection_count = true_positives + false_positives
    return {
        "precision": true_positives / detection_count if detection_count else None,
        "recall": true_positives / object_count if object_count else None,
        "f1": 2 * true_positives / max(detection_count + object_count, 1),
    }
