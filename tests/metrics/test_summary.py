import pytest

from anchordet.metrics.summary import compute_metrics, format_scores
from tests.metrics.helpers import make_table, sample_scene


@pytest.mark.parametrize("protocol", ["voc07", "coco"])
def test_map_is_zero_without_detections(protocol):
    assert compute_metrics(*sample_scene(0, detection_count=0), "ab", 4, protocol, True)["map"] == 0


def test_ap50_95_averages_over_iou_thresholds():
    detections = make_table((0, 0, 72, 1))  # a true positive at IoU 0.5 to 0.7
    scores = compute_metrics(detections, make_table((0, 0, 100, 1)), ["dog"], 1, "voc07", proposals=False)
    assert (scores["ap50"], scores["ap50_95"]) == (1, 0.5)
    assert (scores["class_ap50"], scores["class_ap50_95"]) == ({"dog": 1}, {"dog": 0.5})


def test_class_precision_and_recall_use_model_threshold_or_best_f1():
    targets = make_table((0, 0, 10, 1), (0, 20, 10, 1), (1, 40, 10, 1))
    detections = make_table((0, 0, 10, 0.9), (0, 90, 10, 0.8), (2, 90, 10, 0.7), (0, 20, 10, 0.3), (1, 40, 10, 0.2))
    scores = compute_metrics(detections, targets, "abc", 1, "voc07", False, threshold=0.5)
    assert scores["class_precision"] == {"a": 0.5, "b": None, "c": 0}
    assert scores["class_recall"] == {"a": 0.5, "b": 0, "c": None}
    assert scores["f1"] == {"threshold": 0.5, "f1": 1 / 3, "precision": 1 / 3, "recall": 1 / 3}
    scores = compute_metrics(detections, targets, "abc", 1, "voc07", False)
    assert "f1" not in scores
    assert scores["class_precision"] == {"a": 2 / 3, "b": 1, "c": 0}
    assert scores["class_recall"] == {"a": 1, "b": 1, "c": None}


@pytest.mark.parametrize(
    ("monitor", "expected"),
    [
        (None, "mAP 0.1000, AP50 0.2000, AP50-95 0.3000"),
        ("val/ap50_95", "AP50-95 0.3000, mAP 0.1000, AP50 0.2000"),
        ("val/recall_300", "recall@300 0.4000, mAP 0.1000, AP50 0.2000, AP50-95 0.3000"),
    ],
)
def test_formatted_scores_start_with_monitored_metric(monitor, expected):
    assert format_scores({"map": 0.1, "ap50": 0.2, "ap50_95": 0.3, "recall": {"300": 0.4}}, monitor) == expected
