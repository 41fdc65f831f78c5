"""Select the examples of the evaluation report: crops of each kind of error, and the images with the most errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from anchordet.evaluation.scoring import EvaluationInput
from anchordet.metrics.outcomes import OUTCOME_KINDS, Outcomes
from anchordet.metrics.recall import rank_within_groups
from anchordet.metrics.table import BoxTable
from anchordet.reports.cards import (
    FALSE_NEGATIVE_COLOUR,
    FALSE_POSITIVE_COLOUR,
    MAX_OVERLAYS,
    TARGET_COLOUR,
    TRUE_POSITIVE_COLOUR,
    BoxOverlay,
    Card,
)

WORST_IMAGE_COUNT = 12
MAX_EXAMPLES = 900
MAX_EXAMPLES_PER_GROUP = 24  # a group is one outcome kind in one cell of the confusion matrix
HIDDEN_RANK_PENALTY = 6  # added to the rank of an example that is hidden at the initial threshold


def cover_steps(groups: NDArray[np.int64], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> list[int]:
    """Return the fewest indices whose ranges `[start, stop)` cover, in each group, every step that any range covers."""
    order = np.argsort(groups, kind="stable")
    selected = []
    for indices in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        covered_until = 0
        while len(indices):
            candidates = indices[starts[indices] <= max(covered_until, int(starts[indices].min()))]
            selected.append(int(candidates[stops[candidates].argmax()]))
            covered_until = int(stops[selected[-1]])
            indices = indices[stops[indices] > covered_until]
    return selected


@dataclass
class ErrorExamples:
    evaluation: EvaluationInput
    targets: BoxTable
    outcomes: Outcomes
    thresholds: NDArray[np.float64]  # the score threshold at each slider step
    initial_threshold: float

    def select_crops(self, matrix_labels: Sequence[int]) -> tuple[list[Card], list[Card]]:
        """Return the cards in display order, and the subset that gives every count on the page an example.

        Groups are interleaved, the largest first, so that rare ones appear too. `matrix_labels` are the labels in the
        confusion matrix.
        """
        outcomes = self.outcomes[np.less(*self.outcomes.find_threshold_ranges(self.thresholds))]
        starts, stops = outcomes.find_threshold_ranges(self.thresholds)
        is_hidden = ~outcomes.select_at_threshold(self.initial_threshold)
        cells = (outcomes.target_label + 1) * (len(self.evaluation.classes) + 1) + outcomes.predicted_label + 1
        groups = np.unique(cells * len(OUTCOME_KINDS) + outcomes.kind, return_inverse=True)[1]
        # Detections rank by descending score, and undetected targets by ascending score.
        sort_key = np.where(outcomes.predicted_label < 0, outcomes.min_threshold, -outcomes.max_threshold)
        ranks = rank_within_groups(groups, sort_key, is_hidden)
        order = np.lexsort((groups, -np.bincount(groups, ~is_hidden)[groups], ranks + HIDDEN_RANK_PENALTY * is_hidden))

        in_matrix = np.isin(outcomes.target_label, matrix_labels) & np.isin(outcomes.predicted_label, matrix_labels)
        required = np.zeros(len(order), bool)
        for counter_ids, is_counted in (
            (cells, in_matrix),
            (outcomes.target_label, outcomes.is_false_negative),
            (outcomes.predicted_label, outcomes.is_false_positive),
            (outcomes.kind, ~outcomes.is_true_positive),
        ):
            indices = order[is_counted[order]]
            required[indices[cover_steps(counter_ids[indices], starts[indices], stops[indices])]] = True
        optional = (~required & (ranks < MAX_EXAMPLES_PER_GROUP))[order]
        selected = order[required[order] | (optional & (optional.cumsum() <= MAX_EXAMPLES - required.sum()))]
        cards = [self._build_crop_card(outcomes[index]) for index in selected]
        return cards, list(compress(cards, required[selected]))

    def select_worst_images(self, error_counts: NDArray[np.int64]) -> list[Card]:
        """Return whole-image cards for the images with the highest `error_counts`."""
        records = self.evaluation.records
        ranked = [i for i in np.argsort(-error_counts, kind="stable") if error_counts[i] and records[i].image]
        return [self._build_image_card(image) for image in ranked[:WORST_IMAGE_COUNT]]

    def _build_image_card(self, image: int) -> Card:
        record = self.evaluation.records[image]
        outcomes = self.outcomes[self.outcomes.image == image]
        is_hidden = ~outcomes.select_at_threshold(self.initial_threshold)
        indices = np.lexsort((-outcomes.max_threshold, outcomes.is_true_positive, is_hidden))[:MAX_OVERLAYS]
        overlays = [
            overlay for i in indices for overlay in self._build_overlays(outcomes[i], is_crop=False) if overlay.steps
        ] + [BoxOverlay(box, "", TARGET_COLOUR, dashed=True) for box in record.boxes[record.difficult].tolist()]
        counts = (
            outcomes.count_by_threshold(mask, self.thresholds)[0]
            for mask in (outcomes.is_false_positive, outcomes.is_false_negative)
        )
        captions = list(map("{} FP, {} FN at {:.3f}".format, *counts, self.thresholds))
        initial_step = np.searchsorted(self.thresholds, self.initial_threshold)
        return Card(record, captions[initial_step], overlays, captions_by_step=captions)

    def _build_crop_card(self, outcome: Outcomes) -> Card:
        overlays = self._build_overlays(outcome, is_crop=True)
        kind = OUTCOME_KINDS[int(outcome.kind)]
        target_name = overlays[0].text
        detection_text = overlays[-1].text
        if outcome.target_label < 0:
            caption = f"false positive {detection_text} ({kind})"
        elif outcome.predicted_label < 0:
            caption = f"false negative {target_name}" + (f" ({kind}: {detection_text})" if len(overlays) > 1 else "")
        elif outcome.is_true_positive:
            caption = f"true positive {detection_text}"
        else:
            caption = f"{target_name} predicted as {detection_text}"
        tags = f"cell{outcome.target_label}:{outcome.predicted_label} kind{outcome.kind}"
        if not outcome.is_true_positive:
            tags += f" error class{outcome.target_label} class{outcome.predicted_label}"
        steps = range(*outcome.find_threshold_ranges(self.thresholds))
        return Card(self.evaluation.records[outcome.image], caption, overlays, is_crop=True, tags=tags, steps=steps)

    def _build_overlays(self, outcome: Outcomes, is_crop: bool) -> list[BoxOverlay]:
        """Return the target and the detection of one `outcome`. A crop also shows the nearest counterpart, dashed."""
        detections, classes = self.evaluation.detections, self.evaluation.classes
        steps = None if is_crop else range(*outcome.find_threshold_ranges(self.thresholds))
        overlays = []
        if (index := outcome.target_index) >= 0 and (is_crop or outcome.is_false_negative):
            colour = FALSE_NEGATIVE_COLOUR if outcome.is_false_negative else TARGET_COLOUR
            text = classes[self.targets.label[index]]
            dashed = not outcome.is_false_negative
            overlays.append(BoxOverlay(self.targets.boxes[index].tolist(), text, colour, dashed, steps))
        if (index := outcome.detection_index) >= 0 and (is_crop or outcome.predicted_label >= 0):
            is_match = OUTCOME_KINDS[int(outcome.kind)] in ("true positive", "low score")
            colour = TRUE_POSITIVE_COLOUR if is_match else FALSE_POSITIVE_COLOUR
            text = f"{classes[detections.label[index]]} {detections.score[index]:.2f}"
            dashed = bool(outcome.predicted_label < 0)
            overlays.append(BoxOverlay(detections.boxes[index].tolist(), text, colour, dashed, steps))
        return overlays
