"""The scores of a split, in the layout of `metrics.json`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchordet.metrics.coco import compute_coco_ap
from anchordet.metrics.recall import compute_proposal_recall
from anchordet.metrics.table import BoxTable
from anchordet.metrics.voc import IOUS_50_TO_95, compute_f1, count_positives, find_best_f1, match_at_thresholds
from anchordet.system.errors import UserError

SCORE_TITLES = {"map": "mAP", "ap50": "AP50", "ap50_95": "AP50-95"}
PROTOCOL_DESCRIPTIONS = {
    "voc07": "voc07, at IoU 0.5",
    "voc12": "voc12, at IoU 0.5",
    "coco": "coco, over IoU 0.5 to 0.95",
}


def compute_metrics(
    detections: BoxTable,
    targets: BoxTable,
    classes: Sequence[str],
    image_count: int,
    protocol: str,
    proposals: bool,
    threshold: float | None = None,
) -> dict[str, Any]:
    """Score `detections` against `targets`.

    Args:
        classes: The class names, indexed by label.
        image_count: The number of scored images, including those without boxes.
        protocol: `voc07`, `voc12` or `coco`. It defines `map` and `ap`.
        proposals: Whether to add `recall` and `average_recall` by proposal count.
        threshold: The model's score threshold, which adds `f1`. `class_precision` and `class_recall` use it, or the
            threshold of `best_f1` if it is None.

    Returns:
        The fields of `metrics.json`. An undefined per-class value is None, and is excluded from the mean.
    """
    if targets.difficult.all():
        raise UserError("The split has no boxes to find: none of the model's classes, or only difficult ones.")

    def map_to_classes(values: NDArray) -> dict[str, float | None]:
        return {name: None if np.isnan(value) else value for name, value in zip(classes, values.tolist(), strict=True)}

    matches, *stricter_matches = match_at_thresholds(IOUS_50_TO_95, detections, targets, len(classes))
    ap_by_iou = np.stack([at_iou.compute_ap("voc12") for at_iou in (matches, *stricter_matches)])
    optional: dict[str, Any] = compute_proposal_recall(detections, targets) if proposals else {}
    if protocol == "coco":
        coco_ap = compute_coco_ap(detections, targets, len(classes))
        class_ap = coco_ap.mean(0)
        optional |= {"map_50": float(np.nanmean(coco_ap[0])), "map_75": float(np.nanmean(coco_ap[5]))}
    else:
        class_ap = matches.compute_ap(protocol)
    best_f1 = find_best_f1(detections, matches)
    if threshold is not None:
        optional["f1"] = compute_f1(detections, matches, threshold)
    true_positives, false_positives = count_positives(detections, matches, optional.get("f1", best_f1)["threshold"])
    with np.errstate(invalid="ignore"):  # 0 / 0 is NaN, which is reported as None
        return {
            "protocol": protocol,
            "images": image_count,
            "map": float(np.nanmean(class_ap)),
            "ap50": float(np.nanmean(ap_by_iou[0])),
            "ap50_95": float(np.nanmean(ap_by_iou, 1).mean()),
            "ap": map_to_classes(class_ap),
            "class_ap50": map_to_classes(ap_by_iou[0]),
            "class_ap50_95": map_to_classes(ap_by_iou.mean(0)),
            "class_precision": map_to_classes(true_positives / (true_positives + false_positives)),
            "class_recall": map_to_classes(true_positives / matches.target_counts),
            "objects": map_to_classes(matches.target_counts),
            "best_f1": best_f1,
            **optional,
        }


def get_scalar_scores(scores: Mapping[str, Any]) -> dict[str, float]:
    """Return the values in `scores` that `model.monitor` can name: `map`, `ap50`, `ap50_95` and any `recall_N`."""
    recalls = {f"recall_{count}": recall for count, recall in scores.get("recall", {}).items()}
    return {key: scores[key] for key in SCORE_TITLES} | recalls


def get_score_titles(monitor: str | None) -> dict[str, str]:
    """Return the display title by key of `get_scalar_scores`, starting with `monitor`, such as `val/ap50_95`."""
    key = (monitor or "map").removeprefix("val/")
    return {key: key.replace("recall_", "recall@")} | SCORE_TITLES


def format_scores(scores: Mapping[str, Any], monitor: str | None) -> str:
    """Format the main `scores` in one line that starts with the metric `monitor`."""
    values = get_scalar_scores(scores)
    return ", ".join(f"{title} {values[key]:.4f}" for key, title in get_score_titles(monitor).items() if key in values)
