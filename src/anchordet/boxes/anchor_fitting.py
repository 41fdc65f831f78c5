"""Fit an anchor generator's scales and ratios to a dataset's boxes."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from anchordet.boxes.anchors import AnchorGenerator, Level

COVERAGE_IOU = 0.5  # the IoU at which a box counts as having an anchor
MAX_SAMPLED_BOXES = 2000


def compute_coverage(anchors: AnchorGenerator, levels: Sequence[Level], image_size: int, boxes: Tensor) -> float:
    """Return the fraction of (G, 4) normalised `boxes` whose best anchor reaches `COVERAGE_IOU`."""
    return (anchors.compute_best_iou(levels, image_size, boxes) >= COVERAGE_IOU).float().mean().item()


def fit_anchors(anchors: AnchorGenerator, levels: Sequence[Level], image_size: int, boxes: Tensor) -> AnchorGenerator:
    """Fit to (G, 4) normalised `boxes` by coordinate descent with a decreasing step. The anchor count is fixed.

    Anchors are evaluated at their grid positions: clustering box sizes alone would choose
    anchors that fall between a coarse grid's objects.
    """
    boxes = boxes[torch.randperm(len(boxes), generator=torch.Generator().manual_seed(0))[:MAX_SAMPLED_BOXES]]
    scales = [list(values) for values in anchors.scales]
    ratios = [list(values) for values in anchors.ratios]
    fitted = replace(anchors, scales=scales, ratios=ratios)

    def compute_fitness() -> float:
        """Return the smoothed fraction of covered boxes, plus their mean IoU."""
        best_ious = fitted.compute_best_iou(levels, image_size, boxes)
        return (torch.sigmoid((best_ious - COVERAGE_IOU) * 30) + best_ious).mean().item()

    best_score = compute_fitness()
    for factor in (4, 2, 2, 1.4, 1.4, 1.2, 1.2, 1.1, 1.1, 1.05):
        for values in scales + ratios:
            for index, start in enumerate(values):
                for candidate in (start / factor, start * factor):
                    previous = values[index]
                    values[index] = round(candidate, 4)
                    if (score := compute_fitness()) > best_score:
                        best_score = score
                    else:
                        values[index] = previous
    return fitted
