from anchordet.metrics import overlaps
from anchordet.metrics.metric import DetectionMetric
from anchordet.metrics.summary import compute_metrics
from tests.metrics.helpers import sample_scene


def test_result_is_independent_of_chunk_size_and_update_order(monkeypatch):
    detections, targets = sample_scene(1)
    expected = compute_metrics(detections, targets, "abc", 4, "voc07", False)
    assert expected["ap"]["c"] is None
    monkeypatch.setattr(overlaps, "MAX_CHUNK_PAIRS", 7)
    metric = DetectionMetric("abc")
    for image in (2, 0, 3, 1):
        metric.update(detections[detections.image == image], targets[targets.image == image], 1)
    assert (metric.compute()["ap"], metric.compute()["images"]) == (expected["ap"], 4)
