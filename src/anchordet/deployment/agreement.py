"""How closely an exported file's detections follow its checkpoint's."""

from collections.abc import Sequence

import numpy as np

from anchordet.inference.prediction import Prediction, convert_to_table
from anchordet.metrics.overlaps import find_best_overlaps

TOP_K = 5  # the best detections of each image


def compute_agreement(
    expected: Sequence[Prediction], actual: Sequence[Prediction], iou: float, score_gap: float
) -> float | None:
    """Return the fraction of each side's `TOP_K` detections that the other side has too; None if there are none.

    Two detections agree if they have the same class, an IoU of at least `iou`, and scores within `score_gap`.
    """
    image_indices = range(len(expected))
    class_count = len(expected[0].classes)
    agreements = []
    for queries, references in ((expected, actual), (actual, expected)):
        query = convert_to_table([prediction[:TOP_K] for prediction in queries], image_indices)
        reference = convert_to_table(references, image_indices)
        indices, ious = find_best_overlaps(
            query, query.image * class_count + query.label, reference, reference.image * class_count + reference.label
        )
        agreements.extend((ious >= iou) & (np.abs(query.score - np.append(reference.score, 0)[indices]) <= score_gap))
    return float(np.mean(agreements)) if agreements else None
