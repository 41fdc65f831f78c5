"""Rank likely label errors.

A detector memorises its training labels, including wrong ones, so its scores are combined with a leave-one-out
classifier on box features. Evidence is approximately log odds. Its weights were tuned on `benchmarks/wrong_labels.py`.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anchordet.analysis.leave_one_out import calibrate_logits, predict_leave_one_out
from anchordet.metrics.overlaps import compute_pair_ious, find_best_overlaps
from anchordet.metrics.table import BoxTable
from anchordet.metrics.voc import MATCH_IOU

CAUSES = ("missing", "wrong class", "badly placed", "spurious")
MAX_ISSUES = 1000
SCORE_SMOOTHING = 0.05  # added to scores, so that the ratio of two low ones means little
MAX_LOG_ODDS = 6  # caps a detection's evidence, since annotators omit some objects deliberately
MIN_MISPLACED_IOU = 0.2  # from this IoU up to MATCH_IOU, a label may be a misplaced one for the detection
CROWDED_LABEL_COUNT = 50  # labels per image; above this, the model seldom memorises an individual label


class LabelIssue(NamedTuple):
    cause: str
    image: int
    target_index: int  # into the targets; -1 for a missing label
    detection_index: int  # the detection that suggests the correct box, or -1
    suggested_label: int  # the predicted class; -1 for a spurious label


class _BoxFeatures(NamedTuple):
    """Boxes with their (boxes, channels) features."""

    table: BoxTable
    features: Tensor

    @property
    def log_sides(self) -> NDArray[np.float64]:
        return np.log((self.table.boxes[:, 2:] - self.table.boxes[:, :2]).clip(1))


def rank_label_issues(
    detections: BoxTable,
    targets: BoxTable,
    class_count: int,
    threshold: float,
    sizes: NDArray[np.int64],
    is_trained: NDArray[np.bool_],
    extract_features: Callable[[BoxTable], Tensor],
) -> list[LabelIssue]:
    """Return at most `MAX_ISSUES` issues, in descending order of evidence.

    Args:
        detections: The model's unfiltered detections.
        targets: The labels. A difficult one is never an issue, and its class id may be any number.
        class_count: The number of classes.
        threshold: The model's score threshold.
        sizes: (images, 2) widths and heights.
        is_trained: (images,) whether the model trained on each.
        extract_features: Maps a table of boxes to (boxes, channels) features.
    """
    label_indices = np.flatnonzero(~targets.difficult)
    if not len(label_indices):
        return []
    detection_indices, coverage = _find_unlabelled_detections(detections, targets, min(0.7 * threshold, 0.25))
    tables = labels, unlabelled, _ = (
        targets[label_indices],
        detections[detection_indices],
        _sample_background_boxes(targets[label_indices], targets, sizes),
    )
    features = extract_features(BoxTable.concatenate_tables([*tables])).split([len(table) for table in tables])
    label_features, unlabelled_features, background_features = map(_BoxFeatures, tables, features)
    scores = _gather_label_scores(labels, detections, class_count)
    # Memorisation masks errors in training images, most strongly in those with few labels.
    memorisation = is_trained * np.log1p(
        CROWDED_LABEL_COUNT / (1 + np.bincount(targets.image, minlength=len(is_trained)))
    )

    confidence = unlabelled.score.clip(0.01, 0.9)
    objectness = (
        2 * np.log(confidence / (1 - confidence))
        + _compute_label_log_odds(label_features, unlabelled_features)[len(labels) :]
    )
    objectness = MAX_LOG_ODDS * np.tanh(objectness / MAX_LOG_ODDS) + memorisation[unlabelled.image]

    # An undetected label that overlaps an unlabelled detection of its class is one misplaced box.
    nearest, iou = find_best_overlaps(
        unlabelled, unlabelled.image * class_count + unlabelled.label, labels, labels.image * class_count + labels.label
    )
    log_score_ratio = np.log(
        (unlabelled.score + SCORE_SMOOTHING) / (scores[nearest, unlabelled.label] + SCORE_SMOOTHING)
    )
    is_misplaced = (iou >= MIN_MISPLACED_IOU) & (log_score_ratio > np.log(2))

    logits = predict_leave_one_out(
        label_features.features,
        np.hstack([label_features.log_sides, _compute_cooccurrence(labels, class_count)]),
        labels.label,
        class_count,
    )
    logits = calibrate_logits(logits, labels.label)
    one_hot = np.eye(class_count, dtype=bool)[labels.label]
    # A detector may have learnt a wrong label, so only its scores for the other classes count.
    other_logits = np.where(one_hot, -np.inf, logits + 0.5 * np.log(2 * (scores + SCORE_SMOOTHING)))
    wrong_class = other_logits.max(1) - logits[one_hot] + memorisation[labels.image] - 2

    # A missed label is stronger evidence in a training image than in a new one.
    best_scores = scores.max(1)
    spurious = (0.5 + is_trained[labels.image]) * np.log(
        (_compute_expected_scores(best_scores, labels) + SCORE_SMOOTHING) / (best_scores + SCORE_SMOOTHING)
    ) - 4
    spurious += memorisation[labels.image] - _compute_label_log_odds(label_features, background_features)[: len(labels)]
    wrong_class[nearest[is_misplaced]] = spurious[nearest[is_misplaced]] = -np.inf

    return _merge_rankings(
        (
            np.where(is_misplaced, -np.inf, objectness - 3 * coverage),
            unlabelled.image,
            -1,
            detection_indices,
            unlabelled.label,
        ),
        (wrong_class, labels.image, label_indices, -1, other_logits.argmax(1)),
        (
            np.where(is_misplaced, objectness + log_score_ratio - 5, -np.inf),
            unlabelled.image,
            label_indices[nearest],
            detection_indices,
            unlabelled.label,
        ),
        (spurious, labels.image, label_indices, -1, -1),
    )


def _compute_label_log_odds(labels: _BoxFeatures, others: _BoxFeatures) -> NDArray[np.float32]:
    """Return, for `labels` and then `others`, the leave-one-out log odds that a box belongs to `labels`."""
    is_label = np.repeat([1, 0], [len(labels.table), len(others.table)])
    features, sides = torch.cat([labels.features, others.features]), np.vstack([labels.log_sides, others.log_sides])
    return np.diff(predict_leave_one_out(features, sides, is_label, 2))[:, 0]


def _sample_background_boxes(labels: BoxTable, targets: BoxTable, sizes: NDArray[np.int64]) -> BoxTable:
    """Return a sample of `labels`, translated at random to positions that match none of `targets`."""
    rng = np.random.default_rng(0)
    samples = labels[rng.permutation(len(labels))[: max(len(labels) // 4, 1000)]]
    sides = samples.boxes[:, 2:] - samples.boxes[:, :2]
    corner = rng.random(sides.shape) * (sizes[samples.image] - sides)
    samples = replace(samples, boxes=np.hstack([corner, corner + sides]))
    return samples[find_best_overlaps(samples, samples.image, targets, targets.image)[1] < MATCH_IOU]


def _find_unlabelled_detections(
    detections: BoxTable, targets: BoxTable, min_score: float
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the indices of unmatched detections after class-agnostic NMS, and the fraction that a label covers."""
    indices = np.flatnonzero(detections.score >= min_score)
    indices = indices[np.argsort(-detections.score[indices], kind="stable")]
    confident = detections[indices]
    is_unlabelled = np.ones(len(indices), bool)
    coverage = np.zeros(len(indices))
    for first, second, iou in compute_pair_ious(confident, confident.image, confident, confident.image):
        is_unlabelled[first[(iou >= MATCH_IOU) & (second < first)]] = False
    for first, second, iou in compute_pair_ious(confident, confident.image, targets, targets.image):
        is_unlabelled[first[iou >= MATCH_IOU]] = False
        areas = np.stack([confident[first].areas, targets[second].areas])
        intersection = iou / (1 + iou) * areas.sum(0)
        np.maximum.at(coverage, first, np.where(targets.crowd[second], iou, intersection / areas.min(0).clip(1e-6)))
    max_count = max(len(targets), MAX_ISSUES)  # bounds the cost for an inaccurate model
    return indices[is_unlabelled][:max_count], coverage[is_unlabelled][:max_count]


def _gather_label_scores(labels: BoxTable, detections: BoxTable, class_count: int) -> NDArray[np.float64]:
    """Return (labels, classes): the highest score of the detections that match each label."""
    scores = np.zeros((len(labels), class_count))
    for first, second, iou in compute_pair_ious(detections, detections.image, labels, labels.image):
        first, second = first[iou >= MATCH_IOU], second[iou >= MATCH_IOU]
        np.maximum.at(scores, (second, detections.label[first]), detections.score[first])
    return scores


def _compute_cooccurrence(labels: BoxTable, class_count: int) -> NDArray[np.float64]:
    """Return (labels, classes): each class's fraction of the other labels in a label's image."""
    one_hot = np.eye(class_count)[labels.label]
    counts = np.zeros((labels.image.max() + 1, class_count))
    np.add.at(counts, labels.image, one_hot)
    return (counts[labels.image] - one_hot) / counts.sum(1, keepdims=True)[labels.image]


def _compute_expected_scores(scores: NDArray[np.float64], labels: BoxTable) -> NDArray[np.float64]:
    """Return each label's mean of `scores` over the other labels of its class and size octave."""
    octave = np.log2(labels.areas.clip(1)) // 2
    group = np.unique(labels.label * 64 + octave, return_inverse=True)[1]
    return (np.bincount(group, scores)[group] - scores + scores.mean()) / np.bincount(group)[group]


def _merge_rankings(*by_cause: tuple) -> list[LabelIssue]:
    """Merge each cause's columns: the evidence, then `LabelIssue`'s other fields. A label keeps its top cause."""
    ranked = []
    for cause, columns in zip(CAUSES, by_cause, strict=True):
        evidence, *fields = np.broadcast_arrays(*columns)
        indices = np.argsort(-evidence, kind="stable")[: min((evidence > 0).sum(), MAX_ISSUES)]
        # Subtracting log(rank) keeps one frequent cause from dominating the list.
        ranked += [
            (evidence[index] - np.log(rank), LabelIssue(cause, *(int(field[index]) for field in fields)))
            for rank, index in enumerate(indices, 1)
        ]
    issues: dict[tuple[int, int], tuple[float, LabelIssue]] = {}
    image_counts: Counter[int] = Counter()
    for weight, issue in sorted(ranked, key=lambda item: -item[0]):
        if (box := (issue.target_index, issue.detection_index if issue.target_index < 0 else -1)) not in issues:
            image_counts[issue.image] += 1  # likewise for several issues in one image
            issues[box] = np.log(image_counts[issue.image]) - weight, issue
    return [issue for _, issue in sorted(issues.values())[:MAX_ISSUES]]
