"""Confidence intervals of scores, by a paired bootstrap over images. Shapes use I images and R resamples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anchordet.metrics.table import BoxTable
from anchordet.metrics.voc import IOUS_50_TO_95, DetectionMatches, match_at_thresholds

RESAMPLE_COUNT = 1000
CHUNK_SIZE = 250  # resamples whose precision-recall curves are in memory at once
MAX_WEIGHT_COUNT = 1 << 25  # image weights in memory at once, which limits R for large I
MIN_IMAGES = 10  # with fewer images, the bootstrap distribution is too coarse for a verdict


def compare_models(
    scores: Sequence[dict[str, Any]], detections: Sequence[BoxTable], targets: BoxTable, class_count: int
) -> list[dict[str, Any]]:
    """Return, for each model, the 95% `intervals` of its scores and its `gains` over the first model.

    `scores` holds each model's result of `compute_metrics`, and `detections` each model's boxes. All models get the
    same resamples, so the variance that they share cancels in a gain.
    """
    image_count = scores[0]["images"]
    sample_keys = {"map": scores[0]["protocol"], "ap50": "voc12", "ap50_95": "ap50_95"}
    if sample_keys["map"] == "coco":  # faster-coco-eval's matches cannot be reweighted
        del sample_keys["map"]
    samples = [_bootstrap_scores(table, targets, class_count, image_count) for table in detections]
    results: list[dict[str, Any]] = []
    for model_scores, sample in zip(scores, samples, strict=True):
        gains = {}
        for key, sample_key in sample_keys.items() if results else ():
            low, high = _compute_interval(sample[sample_key] - samples[0][sample_key])
            verdict = "better" if low > 0 else "worse" if high < 0 else "within noise"
            gains[key] = {
                "value": model_scores[key] - scores[0][key],
                "interval": [low, high],
                "verdict": verdict if image_count >= MIN_IMAGES else "too few images to tell",
            }
        intervals = {key: _compute_interval(sample[sample_key]) for key, sample_key in sample_keys.items()}
        results.append({"intervals": intervals, "gains": gains})
    return results


def _bootstrap_scores(
    detections: BoxTable, targets: BoxTable, class_count: int, image_count: int
) -> dict[str, NDArray[np.float64]]:
    """Score `RESAMPLE_COUNT` resamples in batches. The seed is fixed, so that the results of two models are paired."""
    rng = np.random.default_rng(0)
    batch_size = max(1, MAX_WEIGHT_COUNT // image_count)
    batches = []
    for start in range(0, RESAMPLE_COUNT, batch_size):
        size = min(batch_size, RESAMPLE_COUNT - start)
        weights = torch.from_numpy(rng.multinomial(image_count, np.full(image_count, 1 / image_count), size).T).float()
        batches.append(compute_resampled_scores(detections, targets, class_count, weights))
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def compute_resampled_scores(
    detections: BoxTable, targets: BoxTable, class_count: int, weights: Tensor
) -> dict[str, NDArray[np.float64]]:
    """Return the (R,) scores `voc07`, `voc12` and `ap50_95`. NaN for a resample without targets.

    `weights` is (I, R): how often each image occurs in each resample.
    """
    counted = targets[~targets.difficult]
    target_counts = _build_count_matrix(counted.label, counted.image, class_count, len(weights)) @ weights
    map_by_iou: list[Tensor] = []
    for matches in match_at_thresholds(IOUS_50_TO_95, detections, targets, class_count):
        class_ap = [
            _compute_class_ap(matches, detections, label, weights, target_counts[label], with_voc07=not map_by_iou)
            for label in np.unique(counted.label).tolist()
        ]
        map_by_iou.append(torch.stack(class_ap).nanmean(0))
    ap50_95 = torch.stack([values[0] for values in map_by_iou]).mean(0)
    scores = {"voc07": map_by_iou[0][1], "voc12": map_by_iou[0][0], "ap50_95": ap50_95}
    return {name: values.double().numpy() for name, values in scores.items()}


def _build_count_matrix(groups: NDArray, images: NDArray, group_count: int, image_count: int) -> Tensor:
    """Return the sparse (`group_count`, `image_count`) counts of the (group, image) pairs."""
    indices = torch.from_numpy(np.stack([groups, images]))
    shape = (group_count, image_count)
    return torch.sparse_coo_tensor(indices, torch.ones(len(groups)), shape, check_invariants=False).coalesce()


def _compute_class_ap(
    matches: DetectionMatches,
    detections: BoxTable,
    label: int,
    weights: Tensor,
    target_counts: Tensor,
    with_voc07: bool,
) -> Tensor:
    """Return the (1, R) all-point AP of the class `label`. `with_voc07` adds a second row with the 11-point AP.

    Copies of an image have identical matches, so the counts are weighted instead of matching each resample.
    """
    indices = matches.ranked_indices[label]
    indices = indices[matches.is_true_positive[indices] | matches.is_false_positive[indices]]
    is_true_positive = matches.is_true_positive[indices]
    images = detections.image[indices]
    if not (point_count := int(is_true_positive.sum())):
        return (0 / target_counts).expand(1 + with_voc07, -1)
    # The curve has a point at each true positive. Each detection is assigned to the first point at or after it.
    points = np.cumsum(is_true_positive) - is_true_positive
    on_curve = points < point_count
    detection_counts = _build_count_matrix(points[on_curve], images[on_curve], point_count, len(weights))
    chunks = []
    for chunk_weights, totals in zip(weights.split(CHUNK_SIZE, 1), target_counts.split(CHUNK_SIZE), strict=True):
        point_weights = chunk_weights[images[is_true_positive]].T.contiguous()
        true_positives = point_weights.cumsum(1)
        precision = true_positives / (detection_counts @ chunk_weights).T.contiguous().cumsum(1).clamp(min=1)
        envelope = precision.flip(1).cummax(1).values.flip(1)
        values = [(point_weights * envelope).sum(1) / totals]
        if with_voc07:
            recall_points = torch.searchsorted(10 * true_positives, totals[:, None] * torch.arange(11))
            voc07 = torch.nn.functional.pad(envelope, (0, 1)).gather(1, recall_points).mean(1)
            values.append(voc07.where(totals > 0, torch.nan))
        chunks.append(torch.stack(values))
    return torch.cat(chunks, 1)


def _compute_interval(values: NDArray[np.float64]) -> list[float]:
    return np.nanpercentile(values, [2.5, 97.5]).tolist()
