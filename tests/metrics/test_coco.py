import numpy as np
import pytest
import torch
from torchmetrics.detection import MeanAveragePrecision

from anchordet.metrics.summary import compute_metrics
from tests.metrics.helpers import sample_scene


def split_by_image(table):
    return [
        {"boxes": torch.tensor(part.boxes), "labels": torch.tensor(part.label), "scores": torch.tensor(part.score)}
        for part in (table[table.image == image] for image in range(4))
    ]


def test_coco_map_equals_torchmetrics():
    detections, targets = sample_scene(3)
    reference = MeanAveragePrecision(  # COCO's exact thresholds: the defaults are rounded to float32
        iou_thresholds=np.linspace(0.5, 0.95, 10).tolist(),
        rec_thresholds=np.linspace(0, 1, 101).tolist(),
        backend="faster_coco_eval",
    )
    expected = reference(split_by_image(detections), split_by_image(targets))["map"].item()
    assert compute_metrics(detections, targets, "ab", 4, "coco", False)["map"] == pytest.approx(expected, abs=1e-5)
