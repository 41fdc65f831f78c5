"""Recover the detections that a network's fixed-size output omits.

`PostProcessor` returns `keep` rows, and with `shortlist` it reads only the best anchors, so that its shapes are static.
Where either limit may have dropped a box, this module repeats its steps without limits. It needs no torch.
"""

from collections.abc import Mapping, Sequence
from math import exp
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchordet.inference.prediction import RawOutput
from anchordet.metrics.box_pairs import find_overlapping_pairs

POSTPROCESSOR_TARGET = "anchordet.boxes.PostProcessor"
VOTING_IOU = 0.5  # as in `boxes.refinement`, which imports torch
DECAY_SIGMA = 0.5
MIN_DECAY = exp(-1 / DECAY_SIGMA)  # the factor on a score at an IoU of 1
SAME_BOX_IOU = 0.99

type Columns = Sequence[NDArray[Any]]  # one image's (K, 4) boxes, (K,) scores and (K,) labels


def add_overflow(output: Sequence[Any], settings: Mapping[str, Any], min_score: float) -> RawOutput:
    """Return boxes, scores and labels with every detection that reaches `min_score`. Existing rows keep their values.

    `output` may have two more columns, the post-processor's input: (N, A, 4) boxes and (N, A, C) scores, as arrays or
    as tensors on any device. `settings` is the post-processor's config.
    """
    limited = output[:3]
    if len(output) == len(limited) or settings.get("_target_") != POSTPROCESSOR_TARGET:
        return limited
    all_boxes, all_scores = output[3:]
    keep = limited[1].shape[1]
    min_score = max(min_score, settings["threshold"])
    candidate_counts = np.array((all_scores >= min_score).sum((1, 2)).tolist())
    # If NMS stopped at `keep` above `min_score`, even the worst row has this score, or 0 if that is under `threshold`.
    lowest_score = min_score * (MIN_DECAY if settings.get("refine") else 1)
    is_full = (limited[1][:, -1] >= lowest_score) | (lowest_score <= settings["threshold"])
    may_overflow = is_full & (candidate_counts > keep)
    if settings.get("shortlist"):
        may_overflow |= candidate_counts > settings["shortlist"] * keep
    if not may_overflow.any():
        return limited
    images: list[Columns] = list(zip(*limited, strict=True))
    for index in np.flatnonzero(may_overflow).tolist():
        complete = postprocess_candidates(
            convert_to_array(all_boxes[index]), convert_to_array(all_scores[index]), settings, min_score
        )
        images[index] = _append_missing(images[index], complete, min(settings["iou"], SAME_BOX_IOU))
    return stack_detections(images)


def postprocess_candidates(boxes: NDArray, scores: NDArray, settings: Mapping[str, Any], min_score: float) -> Columns:
    """`PostProcessor` without `keep` and `shortlist`, on one image's (A, 4) `boxes` and (A, C) `scores`. Unsorted."""
    boxes = boxes.astype(np.float32).clip(0, 1)
    is_large_enough = (boxes[:, 2:] - boxes[:, :2]).min(1) > settings.get("min_size", 0)
    parts = [(boxes[:0], np.zeros(0, np.float32), np.zeros(0, np.int64))]
    for label in np.flatnonzero((scores >= min_score).any(0)):
        indices = np.flatnonzero((scores[:, label] > settings["threshold"]) & is_large_enough)
        indices = indices[np.argsort(-scores[indices, label], kind="stable")]
        class_scores = scores[indices, label].astype(np.float32)
        kept_boxes, kept_scores = _suppress_class(boxes[indices], class_scores, settings, min_score)
        is_kept = (kept_scores >= min_score) & (kept_scores > settings["threshold"])
        parts.append((kept_boxes[is_kept], kept_scores[is_kept], np.full(is_kept.sum(), label)))
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _suppress_class(
    boxes: NDArray, scores: NDArray, settings: Mapping[str, Any], min_score: float
) -> tuple[NDArray, NDArray]:
    """Greedy NMS on candidates in descending score order; with `refine`, box voting and score decay too."""
    x1, y1, x2, y2 = np.ascontiguousarray(boxes.T)
    areas = (x2 - x1) * (y2 - y1)
    weights = scores**2
    result = boxes.copy()
    is_suppressed = np.zeros(len(scores), bool)
    kept = []
    for index in range(np.count_nonzero(scores >= min_score)):
        if is_suppressed[index]:
            continue
        widths = np.minimum(x2, x2[index]) - np.maximum(x1, x1[index])
        intersections = np.maximum(widths, 0) * np.maximum(np.minimum(y2, y2[index]) - np.maximum(y1, y1[index]), 0)
        unions = areas + areas[index] - intersections
        is_suppressed |= intersections > settings["iou"] * unions
        kept.append(index)
        if settings.get("refine"):
            voters = np.flatnonzero(intersections > VOTING_IOU * unions)
            result[index] = weights[voters] @ boxes[voters] / weights[voters].sum()
    max_ious = np.zeros(len(kept), np.float32)
    if settings.get("refine"):
        pairs, ious = find_overlapping_pairs(result[kept], 0)
        np.maximum.at(max_ious, pairs[:, 1], ious)
    return result[kept].clip(max=1), scores[kept] * np.exp(-(max_ious**2) / DECAY_SIGMA)


def _append_missing(limited: Columns, complete: Columns, min_iou: float) -> Columns:
    """Add each row of `complete` that no row of `limited` matches in class, in IoU and in at least half its score."""
    boxes, scores, labels = (np.concatenate(pair) for pair in zip(limited, complete, strict=True))
    old, new = find_overlapping_pairs(boxes, min_iou)[0].T
    is_match = (old < len(limited[1])) & (new >= len(limited[1]))
    is_match &= (labels[old] == labels[new]) & (2 * scores[old] >= scores[new])
    scores[new[is_match]] = 0
    return sort_detections((boxes, scores, labels))


def sort_detections(columns: Columns) -> Columns:
    """Sort one image's rows by descending score, and drop those with a score of 0."""
    order = np.argsort(-columns[1], kind="stable")[: np.count_nonzero(columns[1])]
    return [column[order] for column in columns]


def stack_detections(images: Sequence[Columns]) -> RawOutput:
    """Stack each image's columns, padded with zeros to the largest row count."""
    shape = len(images), max(1, *(len(columns[1]) for columns in images))
    output: list[NDArray] = [np.zeros((*shape, 4), np.float32), np.zeros(shape, np.float32), np.zeros(shape, np.int64)]
    for index, columns in enumerate(images):
        for stacked, column in zip(output, columns, strict=True):
            stacked[index, : len(column)] = column
    return output


def convert_to_array(values: Any) -> NDArray[Any]:
    """Convert an array, or a tensor on any device, without importing torch."""
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()
