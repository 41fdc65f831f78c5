"""Matching, average precision and F1 by the rules of the PASCAL VOC devkit."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from anchordet.metrics.overlaps import find_best_overlaps
from anchordet.metrics.table import BoxTable

MATCH_IOU = 0.5
IOUS_50_TO_95 = np.arange(50, 100, 5) / 100
DEFAULT_THRESHOLD = 0.5  # the score threshold when no detection is a true positive


@dataclass(frozen=True)
class DetectionMatches:
    """The result of matching D detections of C classes. A detection with neither flag set is ignored."""

    ranked_indices: list[NDArray]  # for each class, its detection indices by descending score
    is_true_positive: NDArray[np.bool_]  # (D,)
    is_false_positive: NDArray[np.bool_]  # (D,)
    target_index: NDArray[np.int64]  # (D,) the highest-IoU target of the same class, or -1
    iou: NDArray[np.float64]  # (D,) with that target
    target_counts: NDArray[np.int64]  # (C,) targets that are not difficult

    def compute_pr_curve(self, label: int) -> tuple[NDArray, NDArray]:
        """Return the recall and the precision at each true positive of the class `label`."""
        indices = self.ranked_indices[label]
        is_true_positive = self.is_true_positive[indices]
        ranks = np.flatnonzero(is_true_positive[is_true_positive | self.is_false_positive[indices]])
        true_positive_counts = np.arange(1, len(ranks) + 1)
        return true_positive_counts / max(self.target_counts[label], 1), true_positive_counts / (ranks + 1)

    def compute_ap(self, protocol: str) -> NDArray[np.float64]:
        """Return the (C,) AP: 11-point for `protocol="voc07"`, otherwise all-point. NaN for a class without targets."""
        class_ap = np.full(len(self.target_counts), np.nan)
        for label in np.flatnonzero(self.target_counts):
            recall, precision = self.compute_pr_curve(int(label))
            envelope = np.maximum.accumulate(np.append(precision, 0)[::-1])[::-1]
            if protocol == "voc07":
                class_ap[label] = envelope[np.searchsorted(recall, np.arange(11) / 10)].mean()
            else:
                class_ap[label] = envelope.sum() / self.target_counts[label]
        return class_ap


def match_detections(detections: BoxTable, targets: BoxTable, class_count: int) -> DetectionMatches:
    """Match `detections` to `targets` at IoU 0.5."""
    return next(match_at_thresholds([MATCH_IOU], detections, targets, class_count))


def match_at_thresholds(
    iou_thresholds: Iterable[float], detections: BoxTable, targets: BoxTable, class_count: int
) -> Iterator[DetectionMatches]:
    """Yield the matches at each of `iou_thresholds`. A detection can only match its highest-IoU target of its class."""

    def find_best_targets(candidates: BoxTable) -> tuple[NDArray, NDArray]:
        detection_groups = detections.image * class_count + detections.label
        target_groups = candidates.image * class_count + candidates.label
        return find_best_overlaps(detections, detection_groups, candidates, target_groups)

    target_index, ious = find_best_targets(targets[~targets.crowd])
    target_index = np.append(np.flatnonzero(~targets.crowd), -1)[target_index]
    is_difficult = np.append(targets.difficult, False)[target_index]
    crowd_overlap = find_best_targets(targets[targets.crowd])[1] if targets.crowd.any() else np.zeros(len(detections))
    target_counts = np.bincount(targets.label[~targets.difficult], minlength=class_count)

    class_order = np.argsort(detections.label.astype(np.uint16), kind="stable")  # NumPy radix-sorts 16-bit keys
    class_indices = np.split(class_order, np.cumsum(np.bincount(detections.label, minlength=class_count))[:-1])
    ranked_indices = [indices[np.argsort(-detections.score[indices], kind="stable")] for indices in class_indices]
    order = np.concatenate(ranked_indices)
    for threshold in iou_thresholds:
        candidates = order[((ious >= threshold) & ~is_difficult)[order]]
        is_true_positive = np.zeros(len(detections), bool)
        is_true_positive[candidates[np.unique(target_index[candidates], return_index=True)[1]]] = True
        is_ignored = ((ious >= threshold) & is_difficult) | (crowd_overlap >= threshold)
        yield DetectionMatches(
            ranked_indices, is_true_positive, ~is_true_positive & ~is_ignored, target_index, ious, target_counts
        )


def count_positives(detections: BoxTable, matches: DetectionMatches, threshold: float) -> tuple[NDArray, NDArray]:
    """Return the (C,) counts of true positives and of false positives with a score of at least `threshold`."""
    true_positives, false_positives = (
        np.bincount(detections.label[mask & (detections.score >= threshold)], minlength=len(matches.target_counts))
        for mask in (matches.is_true_positive, matches.is_false_positive)
    )
    return true_positives, false_positives


def compute_f1(detections: BoxTable, matches: DetectionMatches, threshold: float) -> dict[str, float]:
    """Return `threshold`, and the micro-averaged `f1`, `precision` and `recall` at that score threshold."""
    true_positives, false_positives = (int(counts.sum()) for counts in count_positives(detections, matches, threshold))
    target_count = int(matches.target_counts.sum())
    return {
        "threshold": threshold,
        "f1": 2 * true_positives / max(true_positives + false_positives + target_count, 1),
        "precision": true_positives / max(true_positives + false_positives, 1),
        "recall": true_positives / max(target_count, 1),
    }


def find_best_f1(detections: BoxTable, matches: DetectionMatches) -> dict[str, float]:
    """Return `compute_f1` at the score threshold, shared by all classes, that maximises F1."""
    true_scores = np.sort(detections.score[matches.is_true_positive])[::-1]
    if not len(true_scores):
        return compute_f1(detections, matches, DEFAULT_THRESHOLD)
    false_scores = np.sort(detections.score[matches.is_false_positive])
    true_positives = np.searchsorted(-true_scores, -true_scores, side="right")
    false_positives = len(false_scores) - np.searchsorted(false_scores, true_scores)
    min_score = true_scores[
        (true_positives / (true_positives + false_positives + matches.target_counts.sum())).argmax()
    ]
    # Use the midpoint to the next lower score, so that rounding cannot drop the last true positive.
    next_score = detections.score[detections.score < min_score].max(initial=0 if min_score >= 0 else min_score - 1)
    return compute_f1(detections, matches, float(min_score + next_score) / 2)
