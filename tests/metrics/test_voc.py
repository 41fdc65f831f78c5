from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anchordet.metrics.voc import find_best_f1, match_detections
from tests.metrics.helpers import compute_reference_iou, make_table, sample_scene


def compute_devkit_ap(detections, targets, label, protocol):
    detections = detections[detections.label == label]
    targets = targets[targets.label == label]
    target_count = (~targets.difficult).sum()
    matched = set()
    curve = []
    for index in np.argsort(-detections.score, kind="stable"):
        ious = {
            target: compute_reference_iou(detections.boxes[index], targets.boxes[target])
            for target in np.flatnonzero(targets.image == detections.image[index])
        }
        target = max(ious, key=ious.get, default=None)
        if ious.get(target, 0) >= 0.5:
            if targets.difficult[target]:
                continue
            matched.add(target)
        curve.append((len(matched) / target_count, len(matched) / (len(curve) + 1)))
    levels = np.arange(11) / 10 if protocol == "voc07" else np.arange(1, target_count + 1) / target_count
    return np.mean([max((precision for recall, precision in curve if recall >= level), default=0) for level in levels])


@given(st.integers(0, 10_000), st.sampled_from(["voc07", "voc12"]))
def test_ap_equals_reference_loop(seed, protocol):
    detections, targets = sample_scene(seed)
    expected = [compute_devkit_ap(detections, targets, label, protocol) for label in (0, 1)]
    assert match_detections(detections, targets, 2).compute_ap(protocol).tolist() == pytest.approx(expected)


def test_detections_in_crowd_region_are_ignored():
    is_crowd = np.array([False, True])
    targets = replace(make_table((0, 0, 10, 1), (0, 50, 100, 1)), difficult=is_crowd, crowd=is_crowd)
    detections = make_table((0, 60, 10, 0.9), (0, 80, 10, 0.8), (0, 0, 10, 0.7), (0, 300, 10, 0.1))
    matches = match_detections(detections, targets, 1)
    assert matches.is_true_positive.tolist() == [0, 0, 1, 0]
    assert matches.is_false_positive.tolist() == [0, 0, 0, 1]


def test_best_f1_threshold_keeps_true_positives_with_negative_scores():
    targets = make_table((0, 0, 10, 1), (0, 20, 10, 1))
    detections = make_table((0, 0, 10, 4), (0, 20, 10, -3), (0, 50, 10, -3.5))
    best = find_best_f1(detections, match_detections(detections, targets, 1))
    assert best == {"threshold": -3.25, "f1": 1, "precision": 1, "recall": 1}
