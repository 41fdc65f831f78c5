"""Box tables for the metric tests."""

from dataclasses import replace

import numpy as np
import torch
from torchvision.ops import box_iou

from anchordet.metrics.table import BoxTable


def sample_scene(seed, detection_count=120, target_count=25):
    """Return detections and targets of 2 classes in 4 images, on a coarse grid where ties and IoU 0.5 are common."""
    rng = np.random.default_rng(seed)

    def sample_table(box_count):
        corners = rng.integers(0, 3, (box_count, 2))
        boxes = 10 * np.hstack([corners, corners + rng.integers(2, 5, (box_count, 2))])
        images = np.sort(rng.integers(0, 4, box_count))
        return BoxTable.from_detections(images, rng.integers(0, 2, box_count), boxes, rng.random(box_count))

    return sample_table(detection_count), replace(sample_table(target_count), difficult=rng.random(target_count) < 0.2)


def make_table(*boxes):
    """Return (label, x1, width, score) `boxes` of height 10 in image 0."""
    label, x1, width, score = np.array(boxes, float).T
    return BoxTable.from_detections(0 * label, label, np.stack([x1, 0 * x1, x1 + width, 0 * x1 + 10], 1), score)


def compute_reference_iou(first_box, second_box):
    return box_iou(torch.tensor(first_box[None]), torch.tensor(second_box[None])).item()
