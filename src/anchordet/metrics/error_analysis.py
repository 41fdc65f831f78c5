"""Classify detection errors and measure the mAP that each kind costs, after TIDE (Bolya et al., 2020)."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from anchordet.metrics.overlaps import find_best_overlaps
from anchordet.metrics.table import BoxTable
from anchordet.metrics.voc import MATCH_IOU, DetectionMatches, match_detections

BACKGROUND_IOU = 0.1  # a false positive with a lower IoU is a background error
SIZE_RANGES = {"small": (0.0, 0.1), "medium": (0.1, 0.3), "large": (0.3, np.inf)}  # sqrt(box area / image area)


@dataclass
class ErrorAnalysis:
    """The errors among D `detections` of T `targets`, given their `matches` at IoU 0.5."""

    detections: BoxTable
    targets: BoxTable
    matches: DetectionMatches

    def __post_init__(self) -> None:
        objects = np.flatnonzero(~self.targets.crowd)
        nearest, self.nearest_iou = find_best_overlaps(
            self.detections, self.detections.image, self.targets[objects], self.targets.image[objects]
        )
        self.nearest_target = np.append(objects, -1)[nearest]  # (D,) the highest-IoU target of any class, or -1

    def classify_errors(self) -> dict[str, NDArray[np.bool_]]:
        """Return a (D,) mask for each error kind. The masks partition the false positives."""
        is_false_positive = self.matches.is_false_positive
        duplicate = is_false_positive & (self.matches.iou >= MATCH_IOU)
        wrong_class = is_false_positive & ~duplicate & (self.nearest_iou >= MATCH_IOU)
        location = is_false_positive & ~duplicate & ~wrong_class & (self.matches.iou >= BACKGROUND_IOU)
        background = is_false_positive & ~(duplicate | wrong_class | location)
        return {"class": wrong_class, "location": location, "duplicate": duplicate, "background": background}

    def find_best_detections(self, mask: NDArray[np.bool_], target_index: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the (T,) index of each target's top-scoring detection, or -1.

        Only detections in the (D,) `mask` count. The (D,) `target_index` assigns them to targets.
        """
        indices = np.flatnonzero(mask)
        indices = indices[np.argsort(-self.detections.score[indices], kind="stable")]
        assigned_targets, first_occurrences = np.unique(target_index[indices], return_index=True)
        best_detections = np.full(len(self.targets), -1)
        best_detections[assigned_targets] = indices[first_occurrences]
        return best_detections

    def compute_map_losses(self, threshold: float) -> dict[str, float]:
        """Return, for each error kind, the AP50 gained by correcting only that kind.

        Only "low score" depends on `threshold`: its correction raises the scores of true positives to `threshold`.
        """
        matches = self.matches
        errors = self.classify_errors()
        class_count = len(matches.target_counts)
        is_unmatched = ~self.targets.difficult
        is_unmatched[matches.target_index[matches.is_true_positive]] = False
        is_missed = is_unmatched.copy()
        corrected = {}
        for kind, target_index in (("class", self.nearest_target), ("location", matches.target_index)):
            # The top-scoring error on each unmatched target becomes a true positive. The other errors are removed.
            indices = self.find_best_detections(errors[kind] & is_unmatched[target_index], target_index)
            indices = indices[indices >= 0]
            is_missed[target_index[indices]] = False
            replacements = replace(self.targets[target_index[indices]], score=self.detections.score[indices])
            detections = BoxTable.concatenate_tables([self.detections[~errors[kind]], replacements])
            corrected[kind] = match_detections(detections, self.targets, class_count)
        for kind in ("duplicate", "background"):
            corrected[kind] = replace(matches, is_false_positive=matches.is_false_positive & ~errors[kind])
        raised_scores = np.where(matches.is_true_positive, self.detections.score.clip(threshold), self.detections.score)
        reranked = [indices[np.argsort(-raised_scores[indices], kind="stable")] for indices in matches.ranked_indices]
        corrected["low score"] = replace(matches, ranked_indices=reranked)
        missed_counts = np.bincount(self.targets.label[is_missed], minlength=class_count)
        corrected["missed"] = replace(matches, target_counts=matches.target_counts - missed_counts)
        return {kind: max(0.0, _compute_ap50(result) - _compute_ap50(matches)) for kind, result in corrected.items()}

    def compute_map_by_size(self, image_areas: NDArray) -> dict[str, tuple[int, float]]:
        """Return the target count and the AP50 for each of `SIZE_RANGES`, given each image's area in pixels.

        A true positive has the size of its target, and a false positive its own size.
        """
        target_sizes, detection_sizes = (
            np.sqrt(table.areas.clip(0) / image_areas[table.image]) for table in (self.targets, self.detections)
        )
        results = {}
        for name, (low, high) in SIZE_RANGES.items():
            in_range = (target_sizes >= low) & (target_sizes < high) & ~self.targets.difficult
            matches = replace(
                self.matches,
                is_true_positive=self.matches.is_true_positive & in_range[self.matches.target_index],
                is_false_positive=self.matches.is_false_positive & (detection_sizes >= low) & (detection_sizes < high),
                target_counts=np.bincount(self.targets.label[in_range], minlength=len(self.matches.target_counts)),
            )
            results[name] = int(in_range.sum()), _compute_ap50(matches)
        return results


def _compute_ap50(matches: DetectionMatches) -> float:
    """Return the mean all-point AP, or 0 without targets. The 11-point AP is too coarse for small gains."""
    return float(np.nanmean(matches.compute_ap("voc12"))) if matches.target_counts.any() else 0.0
