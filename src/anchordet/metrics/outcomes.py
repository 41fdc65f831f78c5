"""The outcome of each target and detection as a function of the score threshold."""

from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from anchordet.metrics.error_analysis import ErrorAnalysis

# The error kinds name columns of images.csv.
OUTCOME_KINDS = ("true positive", "class", "location", "duplicate", "background", "low score", "missed")
TRUE_POSITIVE = OUTCOME_KINDS.index("true positive")


@dataclass(frozen=True)
class Outcomes:
    """N confusion matrix entries. Each applies where `min_threshold` < score threshold <= `max_threshold`."""

    kind: NDArray[np.int64]  # index into OUTCOME_KINDS
    image: NDArray[np.int64]
    target_label: NDArray[np.int64]  # -1 for a detection without a target
    predicted_label: NDArray[np.int64]  # -1 for a target without a detection
    target_index: NDArray[np.int64]  # the target, or the one nearest to a false positive; -1 for none
    detection_index: NDArray[np.int64]  # the detection, or the one nearest to a false negative; -1 for none
    min_threshold: NDArray[np.float64]
    max_threshold: NDArray[np.float64]

    def __getitem__(self, indices: NDArray) -> "Outcomes":
        return Outcomes(*(getattr(self, field.name)[indices] for field in fields(self)))

    @property
    def is_true_positive(self) -> NDArray[np.bool_]:
        return self.kind == TRUE_POSITIVE

    @property
    def is_false_positive(self) -> NDArray[np.bool_]:
        return ~self.is_true_positive & (self.predicted_label >= 0)

    @property
    def is_false_negative(self) -> NDArray[np.bool_]:
        """A misclassified target is both a false negative and a false positive."""
        return ~self.is_true_positive & (self.target_label >= 0)

    def select_at_threshold(self, threshold: float) -> NDArray[np.bool_]:
        """Return the (N,) mask of the entries that apply at the score `threshold`."""
        return (self.min_threshold < threshold) & (threshold <= self.max_threshold)

    def find_threshold_ranges(self, thresholds: NDArray) -> NDArray[np.int64]:
        """Return the (2, N) start and stop indices of the ascending `thresholds` at which each entry applies."""
        return np.searchsorted(thresholds, np.array([self.min_threshold, self.max_threshold]), "right")

    def count_by_threshold(
        self, mask: NDArray[np.bool_], thresholds: NDArray, groups: NDArray | None = None, group_count: int = 1
    ) -> NDArray[np.int64]:
        """Return the (`group_count`, S) counts of the entries in the (N,) `mask` at S ascending `thresholds`.

        `groups` holds the (N,) group ids. By default all entries are in group 0.
        """
        width = len(thresholds) + 1
        offsets = 0 if groups is None else groups[mask] * width
        starts, stops = (
            np.bincount(offsets + bounds, minlength=group_count * width)
            for bounds in self[mask].find_threshold_ranges(thresholds)
        )
        return (starts - stops).reshape(group_count, width).cumsum(1)[:, :-1]


def compute_outcomes(analysis: ErrorAnalysis) -> Outcomes:
    """List the outcomes of `analysis`. As the threshold rises, a target is detected, then misclassified, then missed.

    Difficult targets and ignored detections have no entry.
    """
    detections, targets, matches = analysis.detections, analysis.targets, analysis.matches
    errors = analysis.classify_errors()
    scores = np.append(detections.score, -np.inf)  # index -1 stands for no detection
    labels = np.append(detections.label, -1)
    objects = np.flatnonzero(~targets.difficult)
    matched = analysis.find_best_detections(matches.is_true_positive, matches.target_index)[objects]
    confused = analysis.find_best_detections(errors["class"], analysis.nearest_target)[objects]
    mislocated = analysis.find_best_detections(errors["location"], matches.target_index)[objects]

    # A false negative has the first of these kinds for which it has a detection.
    candidates = {"low score": matched, "class": confused, "location": mislocated}
    has_candidate = [indices >= 0 for indices in candidates.values()]
    miss_kinds = np.select(has_candidate, [*map(OUTCOME_KINDS.index, candidates)], OUTCOME_KINDS.index("missed"))
    nearest_detections = np.select(has_candidate, [*candidates.values()], -1)
    miss_thresholds = np.maximum(scores[matched], scores[confused])

    false_positives = np.flatnonzero(matches.is_false_positive)
    error_kinds = np.select([*errors.values()], [*map(OUTCOME_KINDS.index, errors)])
    nearest_targets = np.select(
        [errors["class"], errors["background"]], [analysis.nearest_target, -1], matches.target_index
    )
    # A misclassified detection has an entry of its own only while another detection matches its target.
    max_thresholds = scores.copy()
    max_thresholds[confused] = np.minimum(scores[confused], scores[matched])

    image, label = targets.image[objects], targets.label[objects]
    class_kind = OUTCOME_KINDS.index("class")
    blocks: list[tuple] = [  # in the order of the fields of Outcomes
        (TRUE_POSITIVE, image, label, label, objects, matched, -np.inf, scores[matched]),
        (class_kind, image, label, labels[confused], objects, confused, scores[matched], scores[confused]),
        (miss_kinds, image, label, -1, objects, nearest_detections, miss_thresholds, np.inf),
        (
            error_kinds[false_positives],
            detections.image[false_positives],
            -1,
            labels[false_positives],
            nearest_targets[false_positives],
            false_positives,
            -np.inf,
            max_thresholds[false_positives],
        ),
    ]
    outcomes = Outcomes(*map(np.concatenate, zip(*(np.broadcast_arrays(*block) for block in blocks), strict=True)))
    return outcomes[outcomes.min_threshold < outcomes.max_threshold]
