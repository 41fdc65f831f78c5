"""IoU between the detections and targets that share a group id, such as an image index. Vectorised over groups."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from anchordet.boxes.geometry import compute_area, compute_intersection
from anchordet.metrics.table import BoxTable

MAX_CHUNK_PAIRS = 1 << 20


def compute_pair_ious(
    detections: BoxTable, detection_groups: NDArray, targets: BoxTable, target_groups: NDArray
) -> Iterator[tuple[NDArray, NDArray, NDArray]]:
    """Yield chunks of (detection indices, target indices, IoUs), each (P,), for all pairs with equal group ids.

    `detection_groups` is (D,) and `target_groups` is (T,). Detection indices ascend, and none spans two chunks.
    For a crowd target, the denominator is the detection's area instead of the union.
    """
    target_order = np.argsort(target_groups, kind="stable")
    group_sizes = np.bincount(target_groups, minlength=detection_groups.max(initial=0) + 1)
    group_starts = (np.cumsum(group_sizes) - group_sizes)[detection_groups]
    pair_counts = group_sizes[detection_groups]
    chunk_starts = np.flatnonzero(np.diff(np.cumsum(pair_counts) // MAX_CHUNK_PAIRS)) + 1
    for chunk in np.split(np.arange(len(detections)), chunk_starts):
        counts = pair_counts[chunk]
        if not counts.any():
            continue
        detection_indices = np.repeat(chunk, counts)
        offsets = np.repeat(group_starts[chunk] - (np.cumsum(counts) - counts), counts)
        target_indices = target_order[offsets + np.arange(len(offsets))]
        detection_boxes = torch.from_numpy(detections.boxes.take(detection_indices, 0))
        target_boxes = torch.from_numpy(targets.boxes.take(target_indices, 0))
        intersection = compute_intersection(detection_boxes, target_boxes)
        target_only = (compute_area(target_boxes) - intersection) * torch.from_numpy(~targets.crowd[target_indices])
        ious = intersection / (compute_area(detection_boxes) + target_only)
        yield detection_indices, target_indices, ious.nan_to_num().numpy()


def find_best_overlaps(
    detections: BoxTable, detection_groups: NDArray, targets: BoxTable, target_groups: NDArray
) -> tuple[NDArray, NDArray]:
    """Return each detection's highest-IoU target within its group: (D,) indices, or -1 for none, and (D,) IoUs.

    Ties go to the lowest target index. The arguments are those of `compute_pair_ious`.
    """
    best_targets = np.full(len(detections), -1)
    best_ious = np.zeros(len(detections))
    for detection_indices, target_indices, ious in compute_pair_ious(
        detections, detection_groups, targets, target_groups
    ):
        np.maximum.at(best_ious, detection_indices, ious)
        best_pairs = np.flatnonzero(ious == best_ious[detection_indices])
        best_pairs = best_pairs[np.diff(detection_indices[best_pairs], prepend=-1) > 0]
        best_targets[detection_indices[best_pairs]] = target_indices[best_pairs]
    return best_targets, best_ious
