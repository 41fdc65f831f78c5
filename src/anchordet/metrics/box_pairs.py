"""Find the overlapping pairs among thousands of boxes without building their IoU matrix."""

import numpy as np
from numpy.typing import NDArray

from anchordet.metrics.iou import compute_iou

CHUNK_SIZE = 256  # boxes whose candidate pairs are in memory at once


def find_overlapping_pairs(boxes: NDArray, min_iou: float) -> tuple[NDArray[np.int64], NDArray]:
    """Return the (P, 2) index pairs of the (N, 4) `boxes` with IoU > `min_iou`, lower index first, and their (P,) IoUs.

    Sweep and prune: the right box of such a pair starts within the first `1 - min_iou` of the left box's width.
    """
    order = np.argsort(boxes[:, 0], kind="stable")
    boxes = boxes[order]
    ends = np.searchsorted(boxes[:, 0], boxes[:, 2] - min_iou * (boxes[:, 2] - boxes[:, 0]), "right")
    candidate_counts = (ends - np.arange(len(boxes)) - 1).clip(0)
    pairs = [np.zeros((0, 2), np.int64)]
    ious = [np.zeros(0, np.float32)]
    for start in range(0, len(boxes), CHUNK_SIZE):
        counts = candidate_counts[start : start + CHUNK_SIZE]
        left = np.repeat(start + np.arange(len(counts)), counts)
        right = left + 1 + np.arange(len(left)) - np.repeat(counts.cumsum() - counts, counts)
        overlap_in_y = (boxes[left, 1] < boxes[right, 3]) & (boxes[right, 1] < boxes[left, 3])
        left, right = left[overlap_in_y], right[overlap_in_y]
        chunk_ious = compute_iou(boxes[left], boxes[right])
        pairs.append(np.stack([left, right], 1)[chunk_ious > min_iou])
        ious.append(chunk_ious[chunk_ious > min_iou])
    return np.sort(order[np.concatenate(pairs)], 1), np.concatenate(ious)
